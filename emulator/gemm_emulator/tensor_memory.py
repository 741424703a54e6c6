"""One block's tensor memory: its cells, who owns its columns, and races between MMAs and loads."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from gemm_emulator.errors import Hazard
from gemm_emulator.scalars import Array

if TYPE_CHECKING:
    from gemm_emulator.cluster import Block

LANES, COLUMNS = 128, 512
LANE_SHIFT = 16
"""An address is `lane << 16 | column`."""

Region = tuple[slice, slice]
"""Which of the two halves of each warp's 32 lanes, and which columns."""


class TensorMemory:
    def __init__(self, block: Block) -> None:
        self.block = block
        self.cells = np.full((LANES, COLUMNS), 0xFFFFFFFF, np.uint32)
        self.undefined = np.ones((LANES, COLUMNS), np.bool_)
        self.allocations: dict[int, int] = {}
        """The number of columns from each first one."""
        self._last_count = COLUMNS
        self.may_allocate = True
        self.allocator: tuple[int, int] | None = None
        """The agent and the stamp of the last allocation."""
        self._writer = np.zeros((2, COLUMNS), np.intp)
        self._written = np.zeros((2, COLUMNS), np.int64)
        self._accumulator = np.zeros((2, COLUMNS), np.int64)
        self._loaded: dict[int, Array] = {}
        """By warp, the stamp of its last load of each column."""

    def __str__(self) -> str:
        return f"the tensor memory of {self.block}"

    def allocate(self, count: int) -> None:
        """At the highest place that has room, which shows up a kernel that takes its address for 0."""
        if not self.may_allocate:
            raise Hazard("tensor memory", f"{self.block} has relinquished its right to allocate")
        if count > self._last_count:
            raise Hazard("tensor memory", f"{count} columns are more than the allocation before had")
        for first in range(COLUMNS - count, -1, -count):
            if all(first >= start + n or start >= first + count for start, n in self.allocations.items()):
                self.allocations[first] = self._last_count = count
                self.undefined[:, first : first + count] = True
                return
        raise Hazard("deadlock", f"{self} has no {count} free columns")

    def region(self, first: int, count: int, half: int | None = None) -> Region:
        if not any(start <= first and first + count <= start + n for start, n in self.allocations.items()):
            raise Hazard(
                "out of bounds", f"columns {first} to {first + count - 1} of {self} are not allocated"
            )
        return slice(None) if half is None else slice(half, half + 1), slice(first, first + count)

    def load(self, warp: int, region: Region, stamp: int) -> None:
        self._check_writes(warp, region, "load from")
        self._loaded.setdefault(warp, np.zeros((2, COLUMNS), np.int64))[region] = stamp

    def multiply(self, warp: int, region: Region, stamp: int, accumulator: int) -> None:
        """One thread's MMAs follow one another if they have the same `accumulator`: its place and shape."""
        agent = self.block.cluster.clocks.wgmma + warp
        chained = (self._writer[region] == agent) & (self._accumulator[region] == accumulator)
        if not chained.all():
            self._check_writes(warp, region, "MMA into")
        self._check_loads(warp, region, "MMA into")
        self._writer[region], self._written[region], self._accumulator[region] = agent, stamp, accumulator

    def check_idle(self, warp: int, region: Region) -> None:
        """Freeing is synchronous, and so needs no fence."""
        self._check_writes(warp, region, "freeing of", fenced=False)
        self._check_loads(warp, region, "freeing of", fenced=False)

    def _check_writes(self, warp: int, region: Region, action: str, fenced: bool = True) -> None:
        writers = self._writer[region].ravel()
        self._check(warp, writers, writers, self._written[region].ravel(), action, "MMA", fenced)

    def _check_loads(self, warp: int, region: Region, action: str, fenced: bool = True) -> None:
        clocks = self.block.cluster.clocks
        for loader, stamps in self._loaded.items():
            agent = np.array([clocks.tensor_loaded + loader])
            passed = agent if loader == warp else agent - clocks.tensor_loaded + clocks.tensor_fenced
            self._check(warp, agent, passed, stamps[region].max().ravel(), action, "load", fenced)

    def _check(
        self, warp: int, agents: Array, passed: Array, stamps: Array, action: str, other: str, fenced: bool
    ) -> None:
        """`passed` are the agents as which those accesses are known once they have passed a fence."""
        cluster = self.block.cluster
        late = unordered = stamps > cluster.clocks.now[warp, agents]
        if fenced and "tcgen05.fence" not in cluster.grid.excused:
            late = unordered | (stamps > cluster.clocks.at_tensor_fence[warp, passed])
        if late.any():
            at = int(late.argmax())
            earlier = f"the {other} by {cluster.describe_access(int(agents[at]), int(stamps[at]))}"
            if unordered[at]:
                raise Hazard("race", f"nothing orders this {action} {self} after {earlier}")
            raise Hazard(
                "tensor memory", f"a tcgen05.fence is missing between this {action} {self} and {earlier}"
            )
