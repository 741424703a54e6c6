"""The launches of `sort_pairs.cu` and `move_pairs.cu`, which route tokens to experts and back."""

from __future__ import annotations

from gemm import Unsupported
from gemm.contract import Combine, RoutingStep, Sort, Spread
from gemm_kit import Address, Launch, Program, StructType, ceil_div, check_count, divisor, macros, round_up
from gemm_nvidia_common.card import VECTOR_BYTES, WARP_THREADS, can_start_early
from gemm_nvidia_common.compiler import KERNELS

_SORT, _MOVE = KERNELS / "sort_pairs.cu", KERNELS / "move_pairs.cu"
_SORT_ARGUMENTS, _MOVE_ARGUMENTS = StructType(_SORT, "Arguments"), StructType(_MOVE, "Arguments")

_MOST_WARPS = 32
#: A warp of the sort loads this many pairs at once.
_LEAST_RUN = 256
_MOVE_THREADS = 256


def routing_launch(step: RoutingStep, target: str) -> Launch:
    pairs = check_count("the number of tokens times top_k", step.tokens * step.top_k)
    return _sort(step, pairs, target) if isinstance(step, Sort) else _move(step, pairs, target)


def _sort(step: Sort, pairs: int, target: str) -> Launch:
    warps = min(ceil_div(pairs, _LEAST_RUN), _MOST_WARPS)
    arguments = _SORT_ARGUMENTS(
        choices=Address("a"),
        places=Address("d"),
        tokens=Address("rows"),
        offsets=Address("offsets"),
        pairs=pairs,
        experts=check_count("the number of experts", step.experts),
        run=round_up(ceil_div(pairs, warps), WARP_THREADS),
        top_k=divisor(step.top_k),
    )
    return Launch(
        Program.of(_SORT, "gemm_sort_pairs", target, {"GEMM_CHOICE": step.dtype}),
        grid=(step.experts + 1, 1, 1),
        block=(warps * WARP_THREADS, 1, 1),
        arguments=(arguments,),
        starts_early=can_start_early(target),
    )


def _move(step: Combine | Spread, pairs: int, target: str) -> Launch:
    if step.dtype.itemsize != 2:
        raise Unsupported(f"on a GPU, tokens are routed in fp16 and bf16, not in {step.dtype}")
    vectors, combines = step.width * step.dtype.itemsize // VECTOR_BYTES, isinstance(step, Combine)
    threads = check_count("the tokens' size", step.tokens * vectors) if combines else pairs * WARP_THREADS
    given = {slot: Address(slot) for slot in step.inputs | step.results}
    arguments = _MOVE_ARGUMENTS(
        **{slot: given.get(slot) for slot in ("a", "c", "d")},
        places=given["rows"],
        weights=given.get("scale_a"),
        dots=given.get("z_out"),
        tokens=step.tokens,
        pairs=pairs,
        top_k=divisor(step.top_k),
        vectors=divisor(vectors),
    )
    parameters = {
        "ELEMENT": step.dtype,
        "WEIGHT": step.weights or "Absent",
        "THREADS": _MOVE_THREADS,
        "COMBINES": combines,
        "HAS_DOTS": "z_out" in given,
    }
    return Launch(
        Program.of(
            _MOVE, "gemm_combine_pairs" if combines else "gemm_spread_pairs", target, macros(parameters)
        ),
        grid=(ceil_div(threads, _MOVE_THREADS), 1, 1),
        block=(_MOVE_THREADS, 1, 1),
        arguments=(arguments,),
        starts_early=can_start_early(target),
    )
