"""Moving data between tensor memory and registers, and into it from shared memory.

Each moves at issue, under a stamp that stays in flight until a wait, or for a copy a commit, covers it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import lru_cache

import numpy as np

from gemm_emulator.clocks import Access
from gemm_emulator.cluster import Block
from gemm_emulator.decoder import Form, elements, instruction
from gemm_emulator.errors import Hazard, UnsupportedPtx
from gemm_emulator.instructions.convergence import WHOLE_WARPS, need_aligned
from gemm_emulator.instructions.descriptors import check_tcgen05, read_rows
from gemm_emulator.instructions.load_store import to_bytes
from gemm_emulator.instructions.tcgen05_memory import members_of, take_group_size
from gemm_emulator.instructions.transfers import for_each_lane
from gemm_emulator.lanes import WARP, WIDTH, by_warp, first, poison_of
from gemm_emulator.program import Action, Step
from gemm_emulator.scalars import B32, B64, Array
from gemm_emulator.tensor_memory import LANE_SHIFT, LANES, STRIP, Region
from gemm_emulator.warpgroup import Warpgroup

#: For each shape: the registers of one repetition, and the lane and column of thread t's register r.
_SHAPES: dict[str, tuple[int, Callable[[Array, Array], tuple[Array, Array]]]] = {
    "32x32b": (1, lambda t, r: (t, r)),
    "16x64b": (1, lambda t, r: (t // 4 + t % 2 * 8, t // 2 % 2 + 2 * r)),
    "16x128b": (2, lambda t, r: (t // 4 + r % 2 * 8, t % 4 + r // 2 * 4)),
    "16x256b": (4, lambda t, r: (t // 4 + r // 2 % 2 * 8, t % 4 * 2 + r % 2 + r // 4 * 8)),
}


def first_column(address: int, what: str) -> int:
    """Of something that spans all the lanes."""
    lane, column = divmod(address, 1 << LANE_SHIFT)
    if lane:
        raise Hazard("illegal instruction", f"{what} cannot start in lane {lane} of tensor memory")
    return column


def issue_to_tensor_cores(group: Warpgroup, lane: int, size: int) -> tuple[list[Block], Access]:
    """The blocks that an MMA or a copy acts on, and its access to their memory."""
    warp, clocks, blocks = group.warps(lane)[0], group.clocks, members_of(group, size)
    stamp = group.multiplies[first(lane) // WARP].time - group.pc
    for block in blocks:
        block.admit(clocks.wgmma + warp, stamp)
    return blocks, clocks.asynchronous([warp], clocks.wgmma + warp, stamp)


@lru_cache(maxsize=64)
def _cells(shape: str, registers: int) -> tuple[Array, Array]:
    """`[register, thread]` of the lanes and of the columns."""
    register, thread = np.indices((registers, WARP))
    return _SHAPES[shape][1](thread, register)


class _Fragment:
    """The cells that the registers of a load or store stand for."""

    def __init__(self, form: Form, where: str, registers: int) -> None:
        need_aligned(form)
        form.scalar("b32")
        shape, repeats = form.need(*_SHAPES), int(form.match(r"x(1|2|4|8|16|32|64|128)")[1])
        if registers != repeats * _SHAPES[shape][0]:
            raise UnsupportedPtx(f".{shape}.x{repeats} does not fill {registers} registers")
        self._operand = form.address(where)
        self._down, self._right = _cells(shape, registers)
        self._height, self._width = int(self._down.max()) + 1, int(self._right.max()) + 1

    def by_warp(
        self, group: Warpgroup, lanes: int
    ) -> Iterator[tuple[int, slice, Region, tuple[Array, Array]]]:
        """Each warp's number in its group, its threads, its region, and its cells by `[register, thread]`."""
        for number, part in by_warp(lanes):
            lane, column = divmod(group.uniform_address(self._operand, part), 1 << LANE_SHIFT)
            if lane % self._height or lane // WARP != number:
                reach = f"lanes {number * WARP} to {number * WARP + WARP - 1}"
                raise Hazard("out of bounds", f"this warp reaches {reach} of tensor memory, not {lane}")
            strips = slice(lane // STRIP, (lane + self._height) // STRIP)
            region = group.block.tensor_memory.region(column, self._width, strips)
            threads = slice(number * WARP, (number + 1) * WARP)
            yield number, threads, region, (lane + self._down, column + self._right)


def _complete(group: Warpgroup, number: int, *, stores: bool) -> None:
    """End a warp's loads, or its stores."""
    clocks, warp = group.clocks, group.first_warp + number
    if stores:
        clocks.learn(warp, clocks.tensor_stored + warp, group.tensor_stores[number].close())
    else:
        clocks.learn(warp, clocks.tensor_loaded + warp, group.tensor_loads[number].close())


@instruction("tcgen05.ld")
def _load(form: Form) -> Step:
    targets, where = form.expect(2)
    slots = [form.destination(part, B32) for part in elements(targets)]
    fragment = _Fragment(form, where, len(slots))

    def action(group: Warpgroup, lanes: int) -> None:
        memory = group.block.tensor_memory
        values, taints = np.zeros((2, len(slots), WIDTH), np.uint32)
        for number, threads, region, cells in fragment.by_warp(group, lanes):
            memory.load(group.first_warp + number, region, group.tensor_loads[number].time - group.pc)
            values[:, threads], taints[:, threads] = memory.cells[cells], memory.taint[cells]
            if "tcgen05.wait" in group.grid.excused:
                _complete(group, number, stores=False)
        is_clean = not taints.any()
        for slot, value, taint in zip(slots, values, taints, strict=True):
            group.write(slot, lanes, value, 0 if is_clean else poison_of(taint))

    return Step(action, WHOLE_WARPS)


@instruction("tcgen05.st")
def _store(form: Form) -> Step:
    where, origins = form.expect(2)
    slots = [form.source(part, B32) for part in elements(origins)]
    fragment = _Fragment(form, where, len(slots))

    def action(group: Warpgroup, lanes: int) -> None:
        memory = group.block.tensor_memory
        data, taint = to_bytes(group, lanes, slots, B32.size)
        for number, threads, region, cells in fragment.by_warp(group, lanes):
            memory.store(group.first_warp + number, region, group.tensor_stores[number].time - group.pc)
            memory.cells[cells] = data[threads].view(np.uint32).T
            memory.taint[cells] = 0 if taint is None else taint[threads].view(np.uint32).T
            if "tcgen05.wait" in group.grid.excused:
                _complete(group, number, stores=True)

    return Step(action, WHOLE_WARPS)


@instruction("tcgen05.wait::ld", "tcgen05.wait::st")
def _wait(form: Form) -> Step:
    need_aligned(form)
    stores = form.name.endswith("st")

    def action(group: Warpgroup, lanes: int) -> None:
        for number, _ in by_warp(lanes):
            _complete(group, number, stores=stores)

    return Step(action, WHOLE_WARPS)


@instruction("tcgen05.cp")
def _copy(form: Form) -> Action:
    """Each block of a pair copies from its own shared memory. Each warp's lanes get the same 32 rows."""
    size, shape = take_group_size(form), form.need("32x128b", "128x128b", "128x256b")
    rows, bits = map(int, shape.removesuffix("b").split("x"))
    if rows == WARP:
        form.need("warpx4")
    where, origin = form.expect(2)
    destination, source = form.address(where), form.source(origin, B64)

    def issue(group: Warpgroup, lane: int) -> None:
        column = first_column(group.uniform_address(destination, lane), "a copy")
        check_tcgen05(descriptor := group.uniform(source, lane, "a matrix descriptor"))
        blocks, access = issue_to_tensor_cores(group, lane, size)
        for block in blocks:
            memory = block.tensor_memory
            region = memory.region(column, bits // B32.bits)
            data, taint = read_rows(block.shared, access, descriptor, rows, bits // 8)
            memory.copy(group.warps(lane)[0], region, access.stamp)
            for cells, new in ((memory.cells, data), (memory.taint, taint)):
                copies = cells.reshape(LANES // rows, rows, -1)
                copies[:, :, region[1]] = 0 if new is None else new.view(np.uint32).reshape(rows, -1)

    return for_each_lane(issue)
