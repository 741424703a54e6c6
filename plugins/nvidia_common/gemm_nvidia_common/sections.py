"""Cutting D into sections that are computed in turn, so that the limbs of any one fit in bounded memory."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from gemm import Layout, Spec
from gemm_kit import Address, ceil_div, round_up
from gemm_nvidia_common.limbs import limb_bytes

MOST_LIMB_BYTES = 1 << 30
#: A section's sides are multiples of this, which keeps the operands' alignment and most tiles whole.
_SIDE_STEP = 256
#: The axis of each factor that is K, and so is never cut.
_DEPTH_AXES = {"a": -1, "b": -2}


class Sections:
    """Batches are cut first, and then the longer side. The product has no gate, experts or block scales."""

    def __init__(self, spec: Spec) -> None:
        self._whole, self._shape = spec, spec.d.layout.shape
        self._sizes = list(self._shape)
        #: Of the sections that are not cut short by an edge.
        self.largest = spec
        while limb_bytes(self.largest) > MOST_LIMB_BYTES and self._halve():
            self.largest = self._of_shape(self._sizes)

    @property
    def fit(self) -> bool:
        return limb_bytes(self.largest) <= MOST_LIMB_BYTES

    @property
    def typical(self) -> Spec:
        """Nearly the largest, with rows as ragged as the last one's. Its configuration suits them all."""
        *outer, n = self._sizes
        shortfall = -self._whole.n % _SIDE_STEP
        return self._of_shape((*outer, n - shortfall)) if n < self._whole.n else self.largest

    def __iter__(self) -> Iterator[tuple[Spec, dict[str, Address]]]:
        """Each one's product, and where its operands start."""
        starts = (range(0, end, size) for end, size in zip(self._shape, self._sizes, strict=True))
        for corner in itertools.product(*starts):
            sizes = [
                min(size, end - at) for size, end, at in zip(self._sizes, self._shape, corner, strict=True)
            ]
            origins = {slot: Address(slot, self._offset(slot, corner)) for slot in self._whole.operands}
            yield self._of_shape(sizes), {**origins, "scratch": Address("scratch")}

    def _halve(self) -> bool:
        *batch, m, n = sizes = self._sizes
        if max(batch, default=1) > 1:
            axis = next(axis for axis, size in enumerate(batch) if size > 1)
            sizes[axis] = ceil_div(sizes[axis], 2)
        elif max(m, n) > _SIDE_STEP:
            sizes[-2 if m >= n else -1] = round_up(ceil_div(max(m, n), 2), _SIDE_STEP)
        else:
            return False
        return True

    def _of_shape(self, sizes: Sequence[int]) -> Spec:
        layouts = {}
        for slot, operand in self._whole.operands.items():
            layout, shape = operand.layout, list(map(min, operand.layout.shape, sizes))
            if depth := _DEPTH_AXES.get(slot):
                shape[depth] = self._whole.k
            steps = (stride * operand.dtype.itemsize * size for stride, size in self._cuts(slot))
            layouts[slot] = Layout(tuple(shape), layout.strides, math.gcd(layout.alignment, *steps))
        return self._whole.with_layouts(layouts)

    def _cuts(self, slot: str) -> Iterator[tuple[int, int]]:
        """For each axis of D that is cut, the operand's stride and a section's size."""
        each = zip(self._strides(slot), self._sizes, self._shape, strict=True)
        return ((stride, size) for stride, size, whole in each if size < whole)

    def _offset(self, slot: str, corner: Sequence[int]) -> int:
        elements = sum(stride * at for stride, at in zip(self._strides(slot), corner, strict=True))
        return elements * self._whole.operands[slot].dtype.itemsize

    def _strides(self, slot: str) -> list[int]:
        """Along the axes of D."""
        strides = list(self._whole.operands[slot].layout.strides)
        if depth := _DEPTH_AXES.get(slot):
            strides[depth] = 0
        return strides
