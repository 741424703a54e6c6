"""The state of mbarriers, and of the barriers that count whole warps."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from gemm_emulator.clocks import TICK
from gemm_emulator.errors import Hazard
from gemm_emulator.lanes import WARP
from gemm_emulator.scalars import Array
from gemm_emulator.shared_memory import RANK_SHIFT

if TYPE_CHECKING:
    from gemm_emulator.cluster import Block

MAX_COUNT = (1 << 20) - 1


class Mbarrier:
    """A phase completes when its arrivals and its bytes are all in."""

    def __init__(self, block: Block, offset: int, count: int, warp: int, pc: int) -> None:
        if not 1 <= count <= MAX_COUNT:
            raise Hazard("barrier", f"an mbarrier's count must be from 1 to {MAX_COUNT}, not {count}")
        self.block, self.offset = block, offset
        self.count = self.pending = count
        self.bytes_pending = 0
        self.phase = 0
        self._clocks = clocks = block.cluster.clocks
        self.agent = clocks.mbarrier_agent(block.rank << RANK_SHIFT | offset)
        self._initialiser, self._initialised = warp, int(clocks.stamp(warp, pc))
        self._informed: set[int] = set()
        # An earlier mbarrier at this address had the same agent, whose time must not run back.
        self.time = int(clocks.now[:, self.agent].max()) + TICK
        """Of the writes that complete in this phase."""
        self._arrived = clocks.nothing()
        self.completed = clocks.nothing()
        """What a successful wait acquires."""

    def __str__(self) -> str:
        return f"the mbarrier at {self.offset:#x} in {self.block}"

    def describe_counts(self) -> str:
        return (
            f"in phase {self.phase} with {self.pending} of {self.count} arrivals "
            f"and {self.bytes_pending} bytes pending"
        )

    def check_initialised(self, warps: list[int]) -> None:
        clocks = self._clocks
        agents = [clocks.written + self._initialiser, clocks.initialised + self._initialiser]
        for warp in warps:
            if warp not in self._informed and clocks.now[warp, agents].max() < self._initialised:
                earlier = self.block.cluster.describe_access(agents[0], self._initialised)
                raise Hazard(
                    "race", f"nothing orders this use of {self} after its initialisation by {earlier}"
                )
            self._informed.add(warp)

    def arrive(self, count: int, vector: Array) -> None:
        if count > self.pending:
            raise Hazard("barrier", f"{count} arrivals are too many for {self}, {self.describe_counts()}")
        np.maximum(self._arrived, vector, out=self._arrived)
        self.pending -= count
        self._advance()

    def pass_on(self, agent: int, time: int) -> None:
        """Tell those who wait for this phase, without arriving."""
        self._arrived[agent] = max(self._arrived[agent], time)

    def expect_bytes(self, count: int) -> None:
        self.bytes_pending += count
        if abs(self.bytes_pending) > MAX_COUNT:
            raise Hazard("barrier", f"the byte count overflows in {self}, {self.describe_counts()}")
        self._advance()

    def _advance(self) -> None:
        self.block.cluster.grid.effects += 1
        if self.pending == 0 and self.bytes_pending == 0:
            self._arrived[self.agent] = self.time
            self.completed = self._arrived.copy()
            self.time += TICK
            self.phase += 1
            self.pending = self.count


@dataclass
class Meeting:
    """One use of a warp barrier."""

    vector: Array
    expected: int | None
    """A number of warps; None for all that have not exited."""
    warps: set[int] = field(default_factory=set)
    votes: list[bool] = field(default_factory=list)
    complete: bool = False


class WarpBarrier:
    """A named barrier of a block, or the barrier of a cluster."""

    def __init__(self, name: str, living: Callable[[], set[int]]) -> None:
        self.name = name
        self._living = living
        self._open: Meeting | None = None

    def arrive(self, warp: int, vector: Array, expected: int | None) -> Meeting:
        meeting = self._open = self._open or Meeting(vector, expected)
        if self._size(meeting.expected) != self._size(expected):
            sizes = f"{WARP * self._size(meeting.expected)} and {WARP * self._size(expected)}"
            raise Hazard("barrier", f"warps arrive at {self.name} with different thread counts: {sizes}")
        if warp in meeting.warps:
            raise Hazard("barrier", f"a warp arrives twice at {self.name}, {self.describe_counts(meeting)}")
        meeting.warps.add(warp)
        meeting.vector = np.maximum(meeting.vector, vector)
        self.settle()
        return meeting

    def settle(self) -> None:
        """Complete the meeting if nobody is missing, which an exit can also bring about."""
        if (meeting := self._open) is None:
            return
        if (
            meeting.warps >= self._living()
            if meeting.expected is None
            else len(meeting.warps) == meeting.expected
        ):
            meeting.complete = True
            self._open = None

    def describe_counts(self, meeting: Meeting) -> str:
        expected = meeting.expected or len(self._living() | meeting.warps)
        return f"where {len(meeting.warps)} of {expected} warps have arrived"

    def _size(self, expected: int | None) -> int:
        return len(self._living()) if expected is None else expected
