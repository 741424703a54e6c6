"""Cluster launch control: a running cluster cancels one that has not started, and takes its work."""

from __future__ import annotations

import numpy as np

from gemm_emulator.decoder import Form, elements, instruction
from gemm_emulator.errors import Hazard
from gemm_emulator.instructions.mbarrier import find_mbarrier, multicast_mbarriers
from gemm_emulator.instructions.transfers import COMPLETES_BYTES, for_each_lane, send
from gemm_emulator.lanes import EVERY_BYTE, lanes_where
from gemm_emulator.program import Action
from gemm_emulator.ptx import halves_of
from gemm_emulator.scalars import B32, B64, PRED, Array
from gemm_emulator.shadow import Span
from gemm_emulator.spaces import check_alignment, find_shared, take_space
from gemm_emulator.warpgroup import Warpgroup

_RESPONSE_BYTES = 16
#: A response is opaque. Here it is x, y, z and success, scrambled so that no kernel reads it by luck.
_SCRAMBLE = np.uint32(0xA5A5A5A5)


@instruction("clusterlaunchcontrol.try_cancel.async")
def _try_cancel(form: Form) -> Action:
    space, multicasts = take_space(form, "shared"), form.flag("multicast::cluster::all")
    form.need(COMPLETES_BYTES)
    form.need("b128")
    operands = [form.address(operand) for operand in form.expect(2)]

    def issue(group: Warpgroup, lane: int) -> None:
        grid, cluster = group.grid, group.cluster
        if group.block.saw_failed_cancel:
            raise Hazard("illegal instruction", f"{group.block} has already seen a try_cancel fail")
        to, signal = (group.uniform_address(operand, lane) for operand in operands)
        check_alignment(to, _RESPONSE_BYTES)
        span = Span.contiguous(find_shared(group, space, to)[1], _RESPONSE_BYTES)
        barriers = [find_mbarrier(group, lane, space, signal)]
        if multicasts:
            barriers = list(multicast_mbarriers(group, lane, signal, (1 << len(cluster.blocks)) - 1).values())
        taken = grid.backlog.cancel(cluster.number)
        words = (0, 0, 0, 0) if taken is None else (*grid.block_index(taken, 0), 1)
        response = (np.array([words], np.uint32) ^ _SCRAMBLE).view(np.uint8)
        access = group.clocks.asynchronous(group.warps(lane))
        for barrier in barriers:
            send(group, lane, barrier.block, barrier, access, span, response, None)

    return for_each_lane(issue)


def _words(group: Warpgroup, halves: list[int], lanes: int) -> Array:
    """`[lane, word]` of a response."""
    held = np.stack([group.defined(half, lanes, "a response") for half in halves], axis=1)
    words: Array = held.view(np.uint32) ^ _SCRAMBLE
    return words


@instruction("clusterlaunchcontrol.query_cancel.is_canceled.pred.b128")
def _is_cancelled(form: Form) -> Action:
    target, response = form.expect(2)
    result, halves = form.destination(target, PRED), [form.source(half, B64) for half in halves_of(response)]

    def action(group: Warpgroup, lanes: int) -> None:
        succeeded = lanes_where(_words(group, halves, lanes)[:, 3] == 1)
        group.block.saw_failed_cancel |= bool(lanes & ~succeeded)
        group.write(result, lanes, succeeded)

    return action


@instruction(
    *(f"clusterlaunchcontrol.query_cancel.get_first_ctaid{axis}" for axis in ("", "::x", "::y", "::z"))
)
def _first_block(form: Form) -> Action:
    if "::" in form.name:
        axes = ["xyz".index(form.name[-1])]
    else:
        form.need("v4")
        axes = [0, 1, 2]
    form.scalar("b32")
    form.need("b128")
    targets, response = form.expect(2)
    slots = [form.destination(part, B32) for part in elements(targets)]
    halves = [form.source(half, B64) for half in halves_of(response)]

    def action(group: Warpgroup, lanes: int) -> None:
        words = _words(group, halves, lanes)
        for slot, axis in zip(slots, axes, strict=False):
            group.write(slot, lanes, words[:, axis].copy(), lanes_where(words[:, 3] != 1) * EVERY_BYTE)

    return action
