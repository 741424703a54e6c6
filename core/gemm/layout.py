"""The layout contract: where an operand's elements lie, and what follows from that."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from gemm.errors import InvalidInput

__all__ = ["Layout", "Order"]

Order = Literal["r", "c"]

#: The widest alignment that a layout records, in bytes. No kernel gains from knowing more.
MAX_ALIGNMENT = 16


def alignment_of(*byte_offsets: int) -> int:
    """The largest power of two, up to `MAX_ALIGNMENT`, that divides every offset."""
    return math.gcd(MAX_ALIGNMENT, *byte_offsets)


@dataclass(frozen=True, init=False)
class Layout:
    """A shape, its strides in elements, and the alignment of the first element in bytes.

    A stride that is never stepped along is stored as zero, so equal memory gives equal layouts. The matrix
    properties read the last two axes; any before them are batches.
    """

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    alignment: int = MAX_ALIGNMENT

    def __init__(self, shape: Sequence[int], strides: Sequence[int], alignment: int = MAX_ALIGNMENT) -> None:
        if len(shape) != len(strides) or (least := min(shape) if len(shape) else 1) < 0:
            raise InvalidInput(f"shape {shape} and strides {strides} do not form a layout")
        if least <= 1:
            strides = [s if least and size > 1 else 0 for size, s in zip(shape, strides, strict=True)]
        alignment = alignment_of(alignment) if least else MAX_ALIGNMENT
        vars(self).update(shape=tuple(shape), strides=tuple(strides), alignment=alignment)

    @classmethod
    def dense(cls, shape: Sequence[int], order: Order = "r", pitch_multiple: int = 1) -> Layout:
        """Matrices back to back, each row (or column, for order "c") padded to `pitch_multiple` elements."""
        if order == "c" and len(shape) >= 2:
            return cls.dense((*shape[:-2], shape[-1], shape[-2]), "r", pitch_multiple).transposed()
        strides: list[int] = []
        step = 1
        for size in reversed(shape):
            strides.insert(0, step)
            step = step * size if len(strides) > 1 else -(-size // pitch_multiple) * pitch_multiple
        return cls(tuple(shape), tuple(strides))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def batch(self) -> tuple[int, ...]:
        return self.shape[:-2]

    @property
    def rows(self) -> int:
        return self.shape[-2]

    @property
    def columns(self) -> int:
        return self.shape[-1]

    @property
    def is_dense(self) -> bool:
        """Whether it has elements, and they lie in row-major order with no gaps."""
        step = 1
        for size, stride in zip(reversed(self.shape), reversed(self.strides), strict=True):
            if size > 1 and stride != step:
                return False
            step *= size
        return step > 0

    @property
    def span(self) -> tuple[int, int]:
        """The lowest offset from the first element, and one past the highest."""
        if self.size == 0:
            return 0, 0
        reaches = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0) + 1

    @property
    def may_overlap_itself(self) -> bool:
        """False when each element surely has an address of its own, as an output needs."""
        if self.size == 0:
            return False
        covered = 1
        for stride, size in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if size > 1 and stride < covered:
                return True
            covered += (size - 1) * stride
        return False

    def pitch(self, order: Order) -> int | None:
        """Elements from one row to the next (column, for "c"), or None if the matrix is not in that order.

        A single row has no pitch of its own, and is given one that suits any alignment.
        """
        across, along = (-2, -1) if order == "r" else (-1, -2)
        length, is_empty = self.shape[along], 0 in self.shape
        if length > 1 and self.strides[along] != 1 and not is_empty:
            return None
        if self.shape[across] == 1 or is_empty:
            return max(1, -(-length // MAX_ALIGNMENT)) * MAX_ALIGNMENT
        return self.strides[across] if self.strides[across] >= length else None

    @property
    def order(self) -> Order | None:
        """Row-major ("r"), column-major ("c"), or None for any other strides."""
        return "r" if self.pitch("r") else "c" if self.pitch("c") else None

    def is_direct(self, order: Order, itemsize: int, alignment: int = MAX_ALIGNMENT) -> bool:
        """Whether the matrix is in `order`, with every row (or column) starting on `alignment` bytes.

        Copy engines and vector loads take such an operand as it is. Any other needs repacking.
        """
        pitch, batch_strides = self.pitch(order), self.strides[:-2]
        if pitch is None or (batch_strides and min(batch_strides) < 0):
            return False
        return alignment_of(self.alignment, math.gcd(pitch, *batch_strides) * itemsize) >= alignment

    def direct_order(self, itemsize: int, alignment: int = MAX_ALIGNMENT) -> Order | None:
        """An order for which `is_direct` holds, or None if the operand needs repacking."""
        return next((order for order in _ORDERS if self.is_direct(order, itemsize, alignment)), None)

    def repacked(self, order: Order, pitch_multiple: int) -> Layout:
        """The layout of a dense, padded copy. A broadcast batch is copied once, and stays broadcast."""
        return Layout.dense(self.unbroadcast().shape, order, pitch_multiple).broadcast_to(self.shape)

    def unbroadcast(self) -> Layout:
        """The same memory, with each broadcast batch axis cut to size 1."""
        if all(self.strides[:-2]):
            return self
        batch = (size if stride else 1 for size, stride in zip(self.batch, self.strides, strict=False))
        return replace(self, shape=(*batch, self.rows, self.columns))

    def transposed(self) -> Layout:
        shape, steps = self.shape, self.strides
        return Layout(
            (*shape[:-2], shape[-1], shape[-2]), (*steps[:-2], steps[-1], steps[-2]), self.alignment
        )

    def with_axis(self, position: int) -> Layout:
        """The same memory with an axis of size 1 at `position`, as from `numpy.expand_dims`."""
        at = position % (len(self.shape) + 1)
        shape, strides = self.shape, self.strides
        return Layout((*shape[:at], 1, *shape[at:]), (*strides[:at], 0, *strides[at:]), self.alignment)

    def broadcast_to(self, shape: Sequence[int]) -> Layout:
        if shape == self.shape:
            return self
        added = len(shape) - len(self.shape)
        if added < 0 or any(own not in (1, new) for own, new in zip(self.shape, shape[added:], strict=True)):
            raise InvalidInput(f"shape {self.shape} does not broadcast to {tuple(shape)}")
        return Layout(tuple(shape), (0,) * added + self.strides, self.alignment)


_ORDERS: tuple[Order, Order] = ("r", "c")


def fold_batches(layouts: Sequence[Layout]) -> list[Layout]:
    """Give layouts that share a batch shape as few batch axes as their strides allow."""
    batch = layouts[0].batch
    axes: list[tuple[int, list[int]]] = []  # each axis' size, and every layout's stride along it
    for axis, size in enumerate(batch):
        strides = [layout.strides[axis] for layout in layouts]
        if axes and size > 1 and axes[-1][1] == [size * stride for stride in strides]:
            axes[-1] = (axes[-1][0] * size, strides)
        elif size != 1:
            axes.append((size, strides))
    return [
        Layout(
            (*(size for size, _ in axes), *layout.shape[-2:]),
            (*(strides[index] for _, strides in axes), *layout.strides[-2:]),
            layout.alignment,
        )
        for index, layout in enumerate(layouts)
    ]


def fold_into_rows(layout: Layout) -> Layout | None:
    """Merge the last batch axis into the rows, or give None if its stride does not continue theirs."""
    *outer, count, rows, columns = layout.shape
    *outer_strides, step, row_stride, column_stride = layout.strides
    if rows == 1:
        row_stride = step
    if count > 1 and step != rows * row_stride:
        return None
    return Layout(
        (*outer, count * rows, columns), (*outer_strides, row_stride, column_stride), layout.alignment
    )
