"""The mbarrier instructions."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from gemm_emulator.barriers import Mbarrier
from gemm_emulator.decoder import Address, Form, instruction
from gemm_emulator.errors import Hazard
from gemm_emulator.lanes import WIDTH, by_value, members
from gemm_emulator.program import Action, Gate, Step
from gemm_emulator.scalars import B32, B64, PRED
from gemm_emulator.shared_memory import OFFSET_MASK, RANK_SHIFT
from gemm_emulator.spaces import check_alignment, find_shared, take_space
from gemm_emulator.warpgroup import Warpgroup


def find_mbarrier(group: Warpgroup, lanes: int, space: str, address: int) -> Mbarrier:
    """The mbarrier at an address, which the lanes must know to be initialised."""
    memory, offset = find_shared(group, space, address)
    barrier = memory.mbarrier(offset)
    barrier.check_initialised(group.warps(lanes))
    return barrier


def multicast_mbarriers(
    group: Warpgroup, lanes: int, address: int, mask: int, pair_size: int = 1
) -> dict[int, Mbarrier]:
    """By each rank in the mask, its mbarrier at the same offset; or that of the same member of its pair."""
    member, offset = (address >> RANK_SHIFT) % pair_size, address & OFFSET_MASK
    owners = {rank: rank // pair_size * pair_size + member for rank in range(16) if mask >> rank & 1}
    return {
        rank: find_mbarrier(group, lanes, "shared::cluster", owner << RANK_SHIFT | offset)
        for rank, owner in owners.items()
    }


def mbarriers(group: Warpgroup, lanes: int, space: str, operand: Address) -> Iterator[tuple[Mbarrier, int]]:
    """Each mbarrier that the lanes name, with those lanes."""
    for base, same in by_value(group.defined(operand.base, lanes, "an address"), lanes):
        yield find_mbarrier(group, same, space, base + operand.offset), same


def _space(form: Form, *spaces: str) -> str:
    form.scalar("b64")
    return take_space(form, "shared", *spaces)


def _total(group: Warpgroup, slot: int, lanes: int) -> int:
    return sum(group.defined(slot, lanes, "a count")[members(lanes)].tolist())


@instruction("mbarrier.init")
def _initialise(form: Form) -> Action:
    space = _space(form)
    where, arrivals = form.expect(2)
    operand, count = form.address(where), form.source(arrivals, B32)

    def action(group: Warpgroup, lanes: int) -> None:
        for address, same in by_value(group.address(operand, lanes), lanes):
            check_alignment(address, 8)
            memory, offset = find_shared(group, space, address)
            memory.check_range(offset, offset + 8)
            expected = group.uniform(count, same, "an mbarrier's count")
            memory.mbarriers[offset] = Mbarrier(
                memory.block, offset, expected, group.warps(same)[0], group.pc
            )

    return action


@instruction("mbarrier.inval")
def _invalidate(form: Form) -> Action:
    space, operand = _space(form), form.address(form.expect(1)[0])

    def action(group: Warpgroup, lanes: int) -> None:
        for barrier, _ in mbarriers(group, lanes, space, operand):
            del barrier.block.shared.mbarriers[barrier.offset]

    return action


@instruction("mbarrier.expect_tx", "mbarrier.complete_tx")
def _expect_bytes(form: Form) -> Action:
    form.flag("relaxed")
    form.take("cta", "cluster")
    space, sign = _space(form, "shared::cluster"), 1 if form.name.endswith("expect_tx") else -1
    where, amount = form.expect(2)
    operand, count = form.address(where), form.source(amount, B32)

    def action(group: Warpgroup, lanes: int) -> None:
        for barrier, same in mbarriers(group, lanes, space, operand):
            if barrier.block is not group.block:
                barrier.block.admit_warps(group, group.warps(same))
            barrier.expect_bytes(sign * _total(group, count, same))

    return action


@instruction("mbarrier.arrive")
def _arrive(form: Form) -> Action:
    expects = form.flag("expect_tx")
    relaxed = form.take("release", "relaxed") == "relaxed"
    reaches_peers = form.take("cta", "cluster") == "cluster"
    space = _space(form, "shared::cluster")
    token, where, *rest = form.expect(2, 3)
    state, operand = form.destination(token, B64), form.address(where)
    amount = form.source(rest[0] if rest else "1", B32)

    def action(group: Warpgroup, lanes: int) -> None:
        for barrier, same in mbarriers(group, lanes, space, operand):
            warps, remote = group.warps(same), barrier.block is not group.block
            if remote:
                barrier.block.admit_warps(group, warps)
            # A release at block scope shows a peer none of the writes. It does tell it that the reads
            # are over, which is all that handing back a stage needs.
            if relaxed or (remote and not reaches_peers):
                vector = group.clocks.release_relaxed(warps, "cluster" if remote else "cta")
            else:
                vector = group.clocks.release(warps)
            if token != "_":
                group.write(state, same, np.full(WIDTH, barrier.phase, np.uint64))
            if expects:
                barrier.expect_bytes(_total(group, amount, same))
            barrier.arrive(same.bit_count() if expects or not rest else _total(group, amount, same), vector)

    return action


@instruction("mbarrier.try_wait", "mbarrier.test_wait")
def _wait(form: Form) -> Step:
    """A try_wait sleeps until its phase completes, so that a deadlock is seen as one and not as a spin."""
    by_parity, sleeps = form.flag("parity"), form.name.endswith("try_wait")
    form.flag("acquire")
    form.take("cta", "cluster")
    space = _space(form)
    result, where, awaited, *_ = form.expect(3, 4) if sleeps else form.expect(3)
    destination, operand = form.destination(result, PRED), form.address(where)
    phase = form.source(awaited, B32 if by_parity else B64)

    def waits(group: Warpgroup, lanes: int) -> Iterator[tuple[Mbarrier, int, bool]]:
        for barrier, same in mbarriers(group, lanes, space, operand):
            if barrier.block is not group.block:
                raise Hazard("barrier", f"only its own block can wait on {barrier}")
            for value, part in by_value(group.defined(phase, same, "a phase"), same):
                yield barrier, part, value & 1 != barrier.phase & 1

    def ready(group: Warpgroup, lanes: int) -> int:
        return (
            lanes if group.cluster.timing_out else sum(part for _, part, over in waits(group, lanes) if over)
        )

    def explain(group: Warpgroup, lanes: int) -> str:
        barrier = next(waits(group, lanes))[0]
        return f"{barrier}, which is {barrier.describe_counts()}"

    def action(group: Warpgroup, lanes: int) -> bool:
        passed = 0
        for barrier, part, over in waits(group, lanes):
            if over:
                group.clocks.acquire(group.warps(part), barrier.completed)
                passed |= part
        group.write(destination, lanes, passed)
        return passed != lanes

    return Step(action, Gate(ready, explain) if sleeps else None)
