"""When true FP32 turns a factor: a first launch transposes it, if it is K-major, into scratch memory.

That spares the main loop its 4-byte copies.
"""

from __future__ import annotations

from gemm import DType, Spec

#: By the number of K-major factors, the least lines of the other factor and the least operations that repay a
#: copy and its launch. The main loop loses far more to two such factors than to one.
_LEAST = {1: (2048, 1 << 33), 2: (1024, 1 << 30)}
#: No factor is turned if M, N or K is shorter than this.
_LEAST_SIDE = 256
#: Nor is one that would take more scratch memory than this.
_MOST_BYTES = 64 << 20


def can_turn(spec: Spec) -> bool:
    return spec.a.dtype is DType.fp32 and not (spec.precision or spec.pairs_columns or spec.offsets)


def turns(spec: Spec) -> list[str]:
    """The values of `turn` that products of this kind can get, at some size."""
    slots = _k_major(spec)
    return ["none", *slots, *["ab"] * (len(slots) == 2)]


def usual_turn(spec: Spec) -> str:
    """The default of `turn`."""
    if not (slots := _k_major(spec)) or min(spec.m, spec.n, spec.k) < _LEAST_SIDE:
        return "none"
    (lines, flops), other_lines = _LEAST[len(slots)], {"a": spec.n, "b": spec.m}
    repaid = [slot for slot in slots if other_lines[slot] >= lines and spec.flops >= flops]
    return "".join(slot for slot in repaid if spec.operands[slot].nbytes <= _MOST_BYTES) or "none"


def _k_major(spec: Spec) -> list[str]:
    orders = {"a": "r", "b": "c"} if can_turn(spec) else {}
    return [slot for slot, order in orders.items() if spec.operands[slot].layout.order == order]
