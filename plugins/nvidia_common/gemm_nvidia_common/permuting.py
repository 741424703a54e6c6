"""The launch of `permute.cu`, which stands in for repacking A when the weights are permuted."""

from __future__ import annotations

import math
from dataclasses import replace

from gemm import DType, Layout, Operand, Unsupported
from gemm_kit import (
    Address,
    Launch,
    Product,
    Program,
    StructType,
    batch_axes,
    ceil_div,
    check_count,
    round_up,
    strided_argument,
)
from gemm_nvidia_common.card import SCRATCH_ALIGNMENT
from gemm_nvidia_common.compiler import KERNELS

_SOURCE = KERNELS / "permute.cu"
_ARGUMENTS = StructType(_SOURCE, "Arguments")
_THREADS = 256
#: In elements, so that each row of the copy starts a cache line.
_PITCH = 64


class Permuting:
    """A copy of A for each matrix of weights, at the start of the scratch memory. Experts share one."""

    methods = frozenset({"permuted"})

    def __init__(self, product: Product) -> None:
        self._product, spec = product, product.spec
        if spec.b_up:
            raise Unsupported("on a GPU, a gate's halves must be one matrix if they are permuted (act-order)")
        self._batch = (1,) if spec.offsets else spec.batch
        copy = Layout.dense((*self._batch, spec.m, spec.k), pitch_multiple=_PITCH)
        size = math.prod(self._batch) * spec.m * round_up(spec.k, _PITCH) * spec.a.dtype.itemsize
        self.scratch_bytes = round_up(size, SCRATCH_ALIGNMENT)
        #: The same product, over the copy.
        self.result = replace(
            product,
            spec=spec.with_layouts({"a": copy.broadcast_to(spec.a.layout.shape)}),
            addresses={**product.addresses, "a": Address("scratch")},
        )

    def launches(self, target: str) -> list[Launch]:
        spec = self._product.spec
        assert spec.b.packing
        strides = (*(stride // DType.int32.itemsize for stride in spec.b.layout.strides[:-2]), 0, 1)
        permutation = Operand(DType.int32, Layout((*spec.batch, 1, spec.k), strides))
        row_blocks = ceil_div(spec.k, _THREADS)
        arguments = _ARGUMENTS(
            source=strided_argument(spec.a, Address("a")),
            destination=strided_argument(self.result.spec.a, Address("scratch")),
            permutation=strided_argument(
                permutation, Address("b", spec.b.packing.planes["permutation"].offset)
            ),
            offsets=Address("offsets") if spec.offsets else None,
            offset_stride=spec.offsets.layout.strides[0] if spec.offsets else 0,
            experts=spec.batch[0] if spec.offsets else 0,
            inner_batch=batch_axes(self._batch, 1)[0],
            rows=spec.m,
            row_blocks=row_blocks,
            k=spec.k,
        )
        blocks = check_count("the number of blocks", math.prod(self._batch) * spec.m * row_blocks)
        program = Program.of(_SOURCE, "gemm_permute", target, {"GEMM_THREADS": _THREADS})
        return [Launch(program, grid=(blocks, 1, 1), block=(_THREADS, 1, 1), arguments=(arguments,))]
