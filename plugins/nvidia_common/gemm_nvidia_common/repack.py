"""The launch of `repack.cu`, which copies operands into scratch memory where TMA can address them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from gemm import Layout
from gemm.contract import Order
from gemm_kit import (
    Address,
    Launch,
    Product,
    Program,
    Struct,
    StructType,
    batch_axes,
    ceil_div,
    check_count,
    divisor,
    round_up,
)
from gemm_nvidia_common.card import SCRATCH_ALIGNMENT, VECTOR_BYTES, can_start_early
from gemm_nvidia_common.compiler import KERNELS

_SOURCE = KERNELS / "repack.cu"
_COPY = StructType(_SOURCE, "Copy")
_ARGUMENTS = {count: StructType(_SOURCE, "Arguments", GEMM_COPIES=count) for count in (1, 2)}

_THREADS = 256
_CACHE_LINE_BYTES = 128
#: The lines and vectors of a block's patch, for each method of copying.
_PATCHES = {"shifted": (32, 32), "gathered": (64, 8)}


@dataclass(frozen=True)
class _Copy:
    #: The source, turned so that its rows become the contiguous lines of the copy.
    lines: Layout
    itemsize: int
    source: Address
    destination: Address

    @property
    def method(self) -> str:
        return "shifted" if self.lines.strides[-1] == 1 else "gathered"

    @property
    def pitch_bytes(self) -> int:
        """TMA is fastest on lines that start a cache line. Short ones are padded less, to spare memory."""
        length = self.lines.columns * self.itemsize
        return round_up(length, _CACHE_LINE_BYTES if length >= 4 * _CACHE_LINE_BYTES else VECTOR_BYTES)

    @property
    def size(self) -> int:
        return math.prod(self.lines.shape[:-1]) * self.pitch_bytes

    @property
    def patches(self) -> tuple[int, int, int]:
        """Across a line, in a matrix, and in all."""
        patch_lines, patch_vectors = _PATCHES[self.method]
        across = ceil_div(self.lines.columns * self.itemsize, patch_vectors * VECTOR_BYTES)
        in_matrix = ceil_div(self.lines.rows, patch_lines) * across
        return across, in_matrix, in_matrix * math.prod(self.lines.batch)

    def argument(self) -> Struct:
        *batch_strides, line_stride, element_stride = self.lines.strides
        across, in_matrix, total = self.patches
        return _COPY(
            source=self.source,
            destination=self.destination,
            batch_strides=batch_axes(tuple(batch_strides), 0),
            line_stride=line_stride,
            element_stride=element_stride,
            pitch_vectors=self.pitch_bytes // VECTOR_BYTES,
            lines=self.lines.rows,
            length=self.lines.columns,
            matrix_patches=divisor(in_matrix),
            inner_batch=divisor(batch_axes(self.lines.batch, 1)[0]),
            line_patches=divisor(across),
            patches=total,
        )


class Repacking:
    """Copies of the operands named in `orders`, at the start of the scratch memory."""

    def __init__(self, product: Product, orders: Mapping[str, Order]) -> None:
        self._copies: list[_Copy] = []
        self.scratch_bytes = 0
        spec, addresses, layouts = product.spec, dict(product.addresses), {}
        for slot, order in orders.items():
            layout, itemsize = spec.operands[slot].layout, spec.operands[slot].dtype.itemsize
            lines = (layout if order == "r" else layout.transposed()).unbroadcast()
            copy = _Copy(lines, itemsize, addresses[slot], Address("scratch", self.scratch_bytes))
            self._copies.append(copy)
            self.scratch_bytes += round_up(copy.size, SCRATCH_ALIGNMENT)
            layouts[slot] = layout.repacked(order, copy.pitch_bytes // itemsize)
            addresses[slot] = copy.destination
        #: The same product, over the copies.
        self.result = replace(
            product, spec=spec.with_layouts(layouts) if layouts else spec, addresses=addresses
        )

    @property
    def methods(self) -> set[str]:
        """Which of "shifted" and "gathered" the copies use."""
        return {copy.method for copy in self._copies}

    def launches(self, target: str) -> list[Launch]:
        """A launch makes up to two copies, whose elements have one size."""
        by_size = [list(copies) for _, copies in itertools.groupby(self._copies, lambda copy: copy.itemsize)]
        return [_launch(copies[at : at + 2], target) for copies in by_size for at in range(0, len(copies), 2)]


def _launch(copies: Sequence[_Copy], target: str) -> Launch:
    parameters = {
        "GEMM_COPIED_BYTES": copies[0].itemsize,
        "GEMM_COPIES": len(copies),
        "GEMM_THREADS": _THREADS,
    }
    for method, (lines, vectors) in _PATCHES.items():
        parameters |= {f"GEMM_{method.upper()}_LINES": lines, f"GEMM_{method.upper()}_VECTORS": vectors}
    return Launch(
        Program.of(_SOURCE, "gemm_repack", target, parameters),
        grid=(check_count("the number of blocks", sum(copy.patches[-1] for copy in copies)), 1, 1),
        block=(_THREADS, 1, 1),
        arguments=(_ARGUMENTS[len(copies)](copies=[copy.argument() for copy in copies]),),
        starts_early=can_start_early(target),
    )
