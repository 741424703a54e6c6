"""int8 products whose sums need 64 bits. The tensor cores have 32, so K is cut into runs that fit.

Each run is a plain int32 product into scratch memory, and `finish.cu` adds them up and applies the epilogue.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from gemm import DType, Layout, Operand, Spec, Unsupported
from gemm.spec import INT32_TERMS
from gemm_kit import Address, Launch, ceil_div, check_count, round_up
from gemm_nvidia_common.card import SCRATCH_ALIGNMENT
from gemm_nvidia_common.relocation import relocated

#: A run starts on a multiple of this, which keeps the operands' alignment and any kernel's steps whole.
_RUN_STEP = 1024
_LONGEST_RUN = INT32_TERMS // _RUN_STEP * _RUN_STEP


def has_wide_sums(spec: Spec) -> bool:
    return spec.d.dtype is DType.int64 or "wide_int8" in spec.features


def main_spec(spec: Spec) -> Spec:
    """The product that a backend's main kernel is given, and so is configured for."""
    return min(Runs(spec), key=lambda run: run.k) if has_wide_sums(spec) else spec


class Runs:
    """Runs of nearly equal length, so that one configuration suits them all."""

    def __init__(self, spec: Spec) -> None:
        if spec.offsets:
            raise Unsupported(f"on a GPU, grouped int8 takes K up to {INT32_TERMS:,}, and gives no int64")
        if spec.block_a or spec.block_b:
            raise Unsupported("on a GPU, int8 takes no block scales")
        self._spec = spec
        count = max(1, ceil_div(check_count("K", spec.k), _LONGEST_RUN))
        steps = ceil_div(spec.k, _RUN_STEP)
        #: Run i has the terms from edge i up to edge i + 1.
        self._edges = [min(spec.k, steps * index // count * _RUN_STEP) for index in range(count + 1)]
        shape = (*spec.batch, spec.m, spec.sum_columns)
        self._sums = Operand(DType.int32, Layout.dense(shape, pitch_multiple=2))
        self._sum_bytes = math.prod(shape[:-1]) * round_up(shape[-1], 2) * DType.int32.itemsize
        self.count = count
        #: Where the runs' sums end, and the scratch memory of a run's own launches begins.
        self.scratch_bytes = round_up(count * self._sum_bytes, SCRATCH_ALIGNMENT)

    def __iter__(self) -> Iterator[Spec]:
        return map(self.spec, range(self.count))

    def spec(self, index: int) -> Spec:
        a, up, k = self._spec.a, self._spec.b_up, self._edges[index + 1] - self._edges[index]

        def shortened(b: Operand) -> Operand:
            return replace(b, layout=replace(b.layout, shape=(*b.layout.batch, k, b.layout.columns)))

        return Spec(
            replace(a, layout=replace(a.layout, shape=(*a.layout.shape[:-1], k))),
            shortened(self._spec.b),
            replace(self._sums, layout=replace(self._sums.layout, alignment=self._sum_bytes)),
            b_up=up and shortened(up),
        )

    def placed(self, index: int, launch: Launch) -> Launch:
        """A launch for `spec(index)`, moved to where that run's operands lie. It leaves alpha to the end."""
        start = self._edges[index]
        origins = {
            "a": Address("a", start * self._spec.a.layout.strides[-1]),
            **{slot: Address(slot, start * self._spec.b.layout.strides[-2]) for slot in ("b", "b_up")},
            "d": Address("scratch", index * self._sum_bytes),
            "scratch": Address("scratch", self.scratch_bytes),
        }
        return relocated(launch, origins)
