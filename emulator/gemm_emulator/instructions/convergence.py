"""Gates for the instructions that threads must reach together."""

from __future__ import annotations

from gemm_emulator.decoder import Form
from gemm_emulator.errors import Hazard
from gemm_emulator.lanes import ALL, ONE_WARP, WARP, by_value, by_warp
from gemm_emulator.program import Gate
from gemm_emulator.scalars import B32
from gemm_emulator.warpgroup import Warpgroup


def _whole_warps(group: Warpgroup, lanes: int) -> int:
    for warp, _ in by_warp(group.alive & ~lanes):
        lanes &= ~(ONE_WARP << WARP * warp)
    return lanes


def _whole_warpgroup(group: Warpgroup, lanes: int) -> int:
    if group.alive != ALL:
        raise Hazard("illegal instruction", "it needs all 128 threads of a warpgroup, and some are absent")
    return lanes if lanes == ALL else 0


WHOLE_WARPS = Gate(_whole_warps, lambda group, lanes: "the rest of the warp")
WHOLE_WARPGROUP = Gate(_whole_warpgroup, lambda group, lanes: "the rest of the warpgroup")


def need_aligned(form: Form) -> None:
    form.need("sync")
    form.need("aligned")


def need_full_warps(lanes: int) -> None:
    if lanes.bit_count() != WARP * len(by_warp(lanes)):
        raise Hazard("illegal instruction", "it needs all 32 threads of a warp, and some are absent")


def teams(group: Warpgroup, lanes: int, membermask: int) -> list[tuple[int, int]]:
    """The sets of lanes that act together under a member mask: those present, and all that are named."""
    found = []
    for mask, same in by_value(group.defined(membermask, lanes, "a member mask"), lanes):
        for warp, present in by_warp(same):
            named = mask << WARP * warp & group.alive
            if present & ~named:
                raise Hazard(
                    "illegal instruction", f"a thread is missing from its own member mask {mask:#010x}"
                )
            found.append((present, named))
    return found


def members_gate(form: Form, operand: str) -> tuple[int, Gate]:
    """The slot of a member mask, and a gate that waits for the threads which it names."""
    membermask = form.source(operand, B32)

    def ready(group: Warpgroup, lanes: int) -> int:
        return sum(present for present, named in teams(group, lanes, membermask) if present == named)

    return membermask, Gate(ready, lambda group, lanes: "the other threads of the member mask")
