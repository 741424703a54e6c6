"""The launch of `finish.cu`."""

from __future__ import annotations

import math

from gemm_kit import (
    Address,
    Launch,
    Product,
    Program,
    StructType,
    batch_axes,
    ceil_div,
    check_count,
    epilogue_arguments,
    epilogue_parameters,
)
from gemm_nvidia_common.card import can_start_early
from gemm_nvidia_common.compiler import KERNELS

_SOURCE = KERNELS / "finish.cu"
_ARGUMENTS = StructType(_SOURCE, "Arguments")
_THREADS = 256
#: From this many parts, several threads share the sum of each pair of columns, in a kernel of its own.
MANY_PARTS = 16
_SHARING_THREADS = 8


def finish_launch(product: Product, target: str, partials: Address, parts: int) -> Launch:
    """Sum `parts` dense copies of the sums, whose rows are padded to an even length, and apply the epilogue.

    Those of an int8 product are int32, and their total has 64 bits.
    """
    spec = product.spec
    pairs_per_row = ceil_div(spec.n, 2)
    pairs = check_count("the number of batches", math.prod(spec.batch)) * spec.m * pairs_per_row
    threads_per_pair = _SHARING_THREADS if parts >= MANY_PARTS else 1
    parameters = {"GEMM_THREADS": _THREADS, "GEMM_THREADS_PER_PAIR": threads_per_pair}
    arguments = _ARGUMENTS(
        epilogue=epilogue_arguments(product),
        partials=partials,
        pairs=pairs,
        parts=parts,
        pairs_per_row=pairs_per_row,
        inner_batch=batch_axes(spec.batch, 1)[0],
    )
    return Launch(
        Program.of(_SOURCE, "gemm_finish", target, epilogue_parameters(spec) | parameters),
        grid=(check_count("the number of blocks", ceil_div(pairs * threads_per_pair, _THREADS)), 1, 1),
        block=(_THREADS, 1, 1),
        arguments=(arguments,),
        starts_early=can_start_early(target),
    )
