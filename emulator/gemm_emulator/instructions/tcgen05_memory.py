"""Allocating tensor memory, and its fences."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from gemm_emulator import spaces
from gemm_emulator.cluster import Block
from gemm_emulator.decoder import Form, instruction
from gemm_emulator.errors import Hazard
from gemm_emulator.instructions.convergence import WHOLE_WARPS, need_aligned, need_full_warps
from gemm_emulator.lanes import WIDTH, by_warp
from gemm_emulator.program import Action, Gate, Step
from gemm_emulator.scalars import B32
from gemm_emulator.spaces import take_space
from gemm_emulator.tensor_memory import COLUMNS, EVERY_STRIP
from gemm_emulator.warpgroup import Warpgroup

_Part = Callable[[Warpgroup, int], None]


def take_group_size(form: Form) -> int:
    return int(form.match(r"cta_group::([12])")[1])


def members_of(group: Warpgroup, size: int) -> list[Block]:
    """The warpgroup's block, or the two of its pair."""
    leader = group.block.rank // size * size
    if len(blocks := group.cluster.blocks[leader : leader + size]) < size:
        raise Hazard("illegal instruction", f"{group.block} has no peer in its cluster to make a pair with")
    return blocks


def _collective(form: Form, size: int, on_arrival: _Part | None, on_leaving: _Part) -> list[Step]:
    """A warp of each block of a pair takes part. A card may or may not make the first wait for the second.

    So here it always waits, which finds the deadlocks, and learns nothing by it, which finds the races.
    """
    need_aligned(form)
    name = form.name

    def arrive(group: Warpgroup, lanes: int) -> None:
        need_full_warps(lanes)
        for _, part in by_warp(lanes):
            if on_arrival:
                on_arrival(group, part)
            group.block.collectives[name] += 1

    def ready(group: Warpgroup, lanes: int) -> int:
        own = group.block.collectives[name]
        return lanes if all(block.collectives[name] >= own for block in members_of(group, size)) else 0

    def leave(group: Warpgroup, lanes: int) -> None:
        for _, part in by_warp(lanes):
            on_leaving(group, part)

    gate = Gate(ready, lambda group, lanes: f"the peer block's {name}")
    return [Step(arrive, WHOLE_WARPS), Step(leave, gate)]


def _column_count(group: Warpgroup, slot: int, lanes: int) -> int:
    count = group.uniform(slot, lanes, "the number of columns")
    if count & count - 1 or not 32 <= count <= COLUMNS:
        raise Hazard("tensor memory", f"{count} columns are not a power of two from 32 to 512")
    return count


@instruction("tcgen05.alloc")
def _allocate(form: Form) -> list[Step]:
    size, space = take_group_size(form), take_space(form, "shared")
    form.scalar("b32")
    where, amount = form.expect(2)
    operand, columns = form.address(where), form.source(amount, B32)

    def reserve(group: Warpgroup, lanes: int) -> None:
        for block in members_of(group, size):
            block.check_started(group, group.warps(lanes))
        group.block.tensor_memory.allocate(_column_count(group, columns, lanes))

    def report(group: Warpgroup, lanes: int) -> None:
        memory, warp = group.block.tensor_memory, group.warps(lanes)[0]
        memory.allocator = group.clocks.read + warp, int(group.clocks.stamp(warp, group.pc))
        address = np.full((WIDTH, 1), [*memory.allocations][-1], np.uint32).view(np.uint8)
        spaces.store(group, lanes & -lanes, space, group.address(operand, lanes), address, None)
        group.clocks.tick([warp])

    return _collective(form, size, reserve, report)


@instruction("tcgen05.dealloc")
def _free(form: Form) -> list[Step]:
    size = take_group_size(form)
    form.scalar("b32")
    address, columns = (form.source(operand, B32) for operand in form.expect(2))

    def free(group: Warpgroup, lanes: int) -> None:
        first, count = group.uniform(address, lanes, "an address"), _column_count(group, columns, lanes)
        own, warp = group.block.tensor_memory, group.warps(lanes)[0]
        if own.allocations.get(first) != count:
            raise Hazard("tensor memory", f"{own} has no allocation of {count} columns at {first:#x}")
        for memory in (block.tensor_memory for block in members_of(group, size)):
            if not memory.allocator or memory.allocator[1] > group.clocks.now[warp, memory.allocator[0]]:
                raise Hazard("race", f"nothing orders this freeing after the allocation of {memory}")
            memory.check_idle(warp, (EVERY_STRIP, slice(first, first + count)))
        del own.allocations[first]

    return _collective(form, size, None, free)


@instruction("tcgen05.relinquish_alloc_permit")
def _relinquish(form: Form) -> list[Step]:
    def forbid(group: Warpgroup, lanes: int) -> None:
        group.block.tensor_memory.may_allocate = False

    return _collective(form, take_group_size(form), None, forbid)


@instruction("tcgen05.fence::before_thread_sync")
def _fence_before(form: Form) -> Action:
    return lambda group, lanes: group.clocks.fence_tensor_before(group.warps(lanes))


@instruction("tcgen05.fence::after_thread_sync")
def _fence_after(form: Form) -> Action:
    return lambda group, lanes: group.clocks.fence_tensor_after(group.warps(lanes))
