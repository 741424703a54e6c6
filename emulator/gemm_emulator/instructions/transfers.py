"""Asynchronous work that one thread issues, and the writes that then complete on an mbarrier."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from gemm_emulator.barriers import Mbarrier
from gemm_emulator.clocks import Access
from gemm_emulator.cluster import Block, Transfer
from gemm_emulator.errors import Hazard
from gemm_emulator.lanes import members
from gemm_emulator.program import Action
from gemm_emulator.scalars import Array
from gemm_emulator.shadow import Span
from gemm_emulator.warpgroup import Warpgroup

COMPLETES_BYTES = "mbarrier::complete_tx::bytes"


def for_each_lane(issue: Callable[[Warpgroup, int], None]) -> Action:
    def action(group: Warpgroup, lanes: int) -> None:
        for number in members(lanes).tolist():
            issue(group, 1 << number)

    return action


def send(
    group: Warpgroup,
    lanes: int,
    block: Block,
    barrier: Mbarrier,
    access: Access,
    span: Span,
    data: Array,
    taint: Array | None,
    counted: int | None = None,
) -> None:
    """Write to the block later, and then count the bytes on the barrier: all, unless `counted` is given."""
    pc, previous_launch = group.pc, group.clocks.previous_launch
    previous_end = int(group.clocks.now[group.warps(lanes), previous_launch].max())
    block.shared.check_range(span.low, span.high)

    def land() -> None:
        stamp = barrier.time - pc
        block.admit(barrier.agent, stamp)
        barrier.block.admit(barrier.agent, stamp)
        if barrier.block.shared.mbarriers.get(barrier.offset) is not barrier:
            raise Hazard("barrier", f"{barrier} is overwritten or invalidated before this copy signals it")
        block.shared.write(replace(access, agent=barrier.agent, stamp=stamp), span, data, taint)
        barrier.pass_on(previous_launch, previous_end)
        barrier.expect_bytes(-(counted or data.size))

    group.cluster.transfers.append(Transfer(land, group, lanes, pc))
