"""Up to four warps, whose registers are arrays of 128 lanes."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from gemm_emulator.clocks import AsyncGroups, Clocks
from gemm_emulator.errors import Hazard
from gemm_emulator.lanes import (
    EVERY_BYTE,
    LANE,
    UNDEFINED,
    WARP,
    WARPS_PER_GROUP,
    WIDTH,
    by_value,
    by_warp,
    flags,
)
from gemm_emulator.plain_memory import LocalMemory
from gemm_emulator.scalars import UNSIGNED, Array
from gemm_emulator.specials import SPECIALS

if TYPE_CHECKING:
    from gemm_emulator.cluster import Block, Cluster
    from gemm_emulator.decoder import Address
    from gemm_emulator.grid import Grid

TAG_SHIFT = 8 * WIDTH
"""Above its bytes, a poison can hold a tag: twice the number of the last wgmma to use the register,
plus one if that writes it. So the one test for poison also finds registers that are in flight."""


@dataclass
class TensorCoreQueue:
    """The wgmma operations of a warpgroup, numbered from 1."""

    issued: int = 0
    retired: int = 0
    groups: list[int] = field(default_factory=list)
    """The last operation of each group that is committed and not yet awaited."""
    retired_at_fence: int | None = None
    touched: set[int] = field(default_factory=set)
    """Operations whose results ordinary instructions have read since the last fence."""


class Warpgroup:
    """Values are never changed in place, so registers share arrays freely."""

    def __init__(self, block: Block, number: int) -> None:
        grid = block.cluster.grid
        self.block: Block = block
        self.cluster: Cluster = block.cluster
        self.grid: Grid = grid
        self.clocks: Clocks = block.cluster.clocks
        self.number = number
        self.first_warp = (block.rank * grid.groups_per_block + number) * WARPS_PER_GROUP
        """Warps are numbered throughout the cluster."""
        self.warp_of_lane = self.first_warp + LANE // WARP

        self.alive = (1 << min(WIDTH, grid.threads - number * WIDTH)) - 1
        self.paths = {0: self.alive}
        """The lanes that stand at each step."""
        self.pc = 0

        program = grid.program
        self.values = program.values.copy()
        self.poison = program.poison.copy()
        for (name, size), slot in program.specials.items():
            self.values[slot] = np.full(WIDTH, SPECIALS[name](self)).astype(UNSIGNED[size])
        for (variable, size), slot in program.symbols.items():
            self.values[slot] = np.full(WIDTH, block.address_of(variable), UNSIGNED[size])

        self.local = LocalMemory(program.local_bytes)
        self.tensor_cores = TensorCoreQueue()
        self.copies = [AsyncGroups() for _ in range(WARPS_PER_GROUP)]
        self.bulk_copies = [AsyncGroups() for _ in range(WARPS_PER_GROUP)]
        self.multiplies = [AsyncGroups() for _ in range(WARPS_PER_GROUP)]
        self.tensor_loads = [AsyncGroups() for _ in range(WARPS_PER_GROUP)]
        self.tensor_stores = [AsyncGroups() for _ in range(WARPS_PER_GROUP)]
        self.register_limit = grid.registers_at_entry
        self._polls: set[tuple[object, ...]] = set()

    def warps(self, lanes: int) -> list[int]:
        return [self.first_warp + warp for warp, _ in by_warp(lanes)]

    def describe(self, lanes: int) -> str:
        return self.cluster.describe_warps(self.warps(lanes))

    def poison_in(self, slots: Iterable[int], lanes: int) -> int:
        """The poison of some registers together. Every ordinary read of a register comes through here."""
        poison = 0
        for slot in slots:
            one = self.poison[slot]
            if one > UNDEFINED:
                self._check_read(one >> TAG_SHIFT)
            poison |= one
        return poison and poison & lanes * EVERY_BYTE

    def defined(self, slot: int, lanes: int, use: str = "an operand") -> Any:
        """The value of a register that decides what happens, and so may not be undefined."""
        if self.poison[slot] and self.poison_in((slot,), lanes):
            raise Hazard("uninitialised", f"{use} depends on data that was never written")
        return self.values[slot]

    def uniform(self, slot: int, lanes: int, use: str) -> int:
        """The value of an operand on which the lanes must agree."""
        value, same = next(by_value(self.defined(slot, lanes, use), lanes))
        if same != lanes:
            raise Hazard("illegal instruction", f"the threads disagree on {use}")
        return value

    def uniform_address(self, operand: Address, lanes: int) -> int:
        return self.uniform(operand.base, lanes, "an address") + operand.offset

    def address(self, operand: Address, lanes: int) -> Array:
        base: Array = self.defined(operand.base, lanes, "an address")
        if operand.offset:
            base = base + base.dtype.type(operand.offset % (1 << 8 * base.itemsize))
        return base.astype(np.int64)

    def write(self, slot: int, lanes: int, value: Any, poison: int = 0) -> None:
        old = self.poison[slot]
        if old > UNDEFINED:
            if old >> TAG_SHIFT + 1 > self.tensor_cores.retired:
                raise Hazard(
                    "accumulator", "a register is overwritten while a wgmma that uses it is in flight"
                )
            old &= UNDEFINED
        if lanes != self.alive:
            written = lanes * EVERY_BYTE
            if isinstance(value, int):
                value = value & lanes | self.values[slot] & ~lanes
            elif old | written != UNDEFINED:  # The other lanes have something to keep.
                value = np.where(flags(lanes), value, self.values[slot])
            poison = old & ~written | poison & written
        self.values[slot] = value
        self.poison[slot] = poison

    def copy(self, slot: int, lanes: int, source: int) -> None:
        """A `mov`. Compilers rename accumulators with it, and ptxas drops those, so it is not an access."""
        poison = self.poison[source]
        if poison <= UNDEFINED or not poison >> TAG_SHIFT & 1:
            self.write(slot, lanes, self.values[source], poison & UNDEFINED)
            return
        self.poison[slot] &= UNDEFINED
        self.write(slot, lanes, self.values[source], poison & UNDEFINED)
        self.poison[slot] |= poison & ~UNDEFINED

    def repeats_poll(self, lanes: int, *observed: Array) -> bool:
        """Whether these lanes have seen the same at this step before, which means that they spin."""
        poll = (self.pc, lanes, *(array.tobytes() for array in observed))
        repeated = poll in self._polls
        self._polls.add(poll)
        return repeated

    def _check_read(self, tag: int) -> None:
        if tag & 1:
            if tag >> 1 > self.tensor_cores.retired:
                raise Hazard(
                    "accumulator", "an accumulator is read before a wgmma.wait_group covers its wgmma"
                )
            self.tensor_cores.touched.add(tag >> 1)
