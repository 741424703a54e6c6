"""Exchanges between the lanes of a warp."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from gemm_emulator.decoder import Form, instruction
from gemm_emulator.floats import F32
from gemm_emulator.instructions.convergence import members_gate, teams
from gemm_emulator.instructions.floating import take_extreme
from gemm_emulator.lanes import (
    EVERY_BYTE,
    LANE,
    WARP,
    WIDTH,
    by_warp,
    first,
    flags,
    lanes_where,
    poison_of,
    taint_of,
)
from gemm_emulator.program import Action, Step
from gemm_emulator.scalars import B32, PRED, Array
from gemm_emulator.warpgroup import Warpgroup

_IN_WARP = LANE % WARP
_REDUCTIONS: dict[str, Any] = {"add": np.add, "min": np.minimum, "max": np.maximum}
_REDUCTIONS |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}


@instruction("shfl.sync")
def _shuffle(form: Form) -> Step:
    mode = form.need("up", "down", "bfly", "idx")
    results, *operands, membermask = form.expect(5)
    value, _, in_range = results.partition("|")
    destination = form.destination(value, form.scalar("b32"))
    predicate = form.destination(in_range or "_", PRED)
    source, distance, bounds = (form.source(operand, B32) for operand in operands)

    def action(group: Warpgroup, lanes: int) -> None:
        b, c = group.defined(distance, lanes) & 31, group.defined(bounds, lanes)
        segment = c >> 8 & 31
        lowest = _IN_WARP & segment
        limit = lowest | c & 31 & ~segment
        if mode == "idx":
            partner = lowest | b & ~segment
        else:
            partner = _IN_WARP - b if mode == "up" else _IN_WARP + b if mode == "down" else _IN_WARP ^ b
        valid = partner >= limit if mode == "up" else partner <= limit
        origin = np.where(valid, LANE - _IN_WARP + partner, LANE)
        poison = lanes_where(~flags(lanes)[origin]) * EVERY_BYTE
        if group.poison_in((source,), lanes):
            poison |= poison_of(taint_of(group.poison[source], 4)[origin])
        group.write(destination, lanes, group.values[source][origin], poison)
        group.write(predicate, lanes, lanes_where(valid))

    return Step(action, members_gate(form, membermask)[1])


def _per_lane(values: dict[int, int]) -> Array:
    """Give each set of lanes its value."""
    result = np.zeros(WIDTH, np.uint32)
    for lanes, value in values.items():
        result[flags(lanes)] = value & 0xFFFFFFFF
    return result


def _within_warp(lanes: int, team: int) -> int:
    return (lanes & team) >> first(team) // WARP * WARP


@instruction("vote.sync")
def _vote(form: Form) -> Step:
    mode = form.need("all", "any", "uni", "ballot")
    target, vote, mask = form.expect(3)
    destination = form.destination(target, form.scalar("b32" if mode == "ballot" else "pred"))
    source, flip = form.predicate(vote)
    membermask, gate = members_gate(form, mask)

    def action(group: Warpgroup, lanes: int) -> None:
        ayes = group.defined(source, lanes, "a vote") ^ flip
        voters = [team for team, _ in teams(group, lanes, membermask)]
        if mode == "ballot":
            group.write(destination, lanes, _per_lane({team: _within_warp(ayes, team) for team in voters}))
            return
        all_ = sum(team for team in voters if ayes & team == team)
        any_ = sum(team for team in voters if ayes & team)
        group.write(destination, lanes, {"all": all_, "any": any_, "uni": all_ | lanes & ~any_}[mode])

    return Step(action, gate)


def _take_reduction(form: Form) -> Callable[[Array], Any]:
    """From the bits of a team's registers to those of the result."""
    operation, scalar = form.need(*_REDUCTIONS), form.scalar("u32", "s32", "b32", "f32")
    if scalar.is_integer:
        return lambda bits: _REDUCTIONS[operation].reduce(bits.view(scalar.dtype))
    extreme = take_extreme(form, operation)
    return lambda bits: F32.narrow(extreme(*F32.widen(bits)[:, None]))[0]


@instruction("redux.sync")
def _reduce(form: Form) -> Step:
    reduce = _take_reduction(form)
    target, operand, mask = form.expect(3)
    destination, source = form.destination(target, B32), form.source(operand, B32)
    membermask, gate = members_gate(form, mask)

    def action(group: Warpgroup, lanes: int) -> None:
        values = group.defined(source, lanes)
        totals = {team: int(reduce(values[flags(team)])) for team, _ in teams(group, lanes, membermask)}
        group.write(destination, lanes, _per_lane(totals))

    return Step(action, gate)


@instruction("elect.sync")
def _elect(form: Form) -> Step:
    results, mask = form.expect(2)
    lane, _, is_leader = results.partition("|")
    destination, predicate = form.destination(lane, B32), form.destination(is_leader, PRED)
    membermask, gate = members_gate(form, mask)

    def action(group: Warpgroup, lanes: int) -> None:
        leaders = {team: first(team) for team, _ in teams(group, lanes, membermask)}
        group.write(predicate, lanes, sum(1 << leader for leader in leaders.values()))
        if lane != "_":
            group.write(destination, lanes, _per_lane({team: at % WARP for team, at in leaders.items()}))

    return Step(action, gate)


@instruction("activemask")
def _active_mask(form: Form) -> Action:
    destination = form.destination(form.expect(1)[0], form.scalar("b32"))
    return lambda group, lanes: group.write(
        destination, lanes, _per_lane({part: part >> WARP * warp for warp, part in by_warp(lanes)})
    )


@instruction("bar.warp.sync")
def _synchronize_warp(form: Form) -> Step:
    _, gate = members_gate(form, form.expect(1)[0])
    return Step(lambda group, lanes: group.clocks.tick(group.warps(lanes)), gate)
