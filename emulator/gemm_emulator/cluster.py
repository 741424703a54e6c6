"""Blocks, and the cluster in which they run together."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from gemm_emulator.barriers import Meeting, WarpBarrier
from gemm_emulator.clocks import Clocks
from gemm_emulator.errors import Hazard
from gemm_emulator.lanes import WARPS_PER_GROUP
from gemm_emulator.ptx import Variable
from gemm_emulator.shared_memory import RANK_SHIFT, SharedMemory
from gemm_emulator.signals import Signals
from gemm_emulator.tensor_memory import TensorMemory
from gemm_emulator.warpgroup import Warpgroup

if TYPE_CHECKING:
    from gemm_emulator.grid import Grid

_NAMED_BARRIERS = 16


class Transfer(NamedTuple):
    """An asynchronous write that has been issued. The scheduler picks when it lands."""

    land: Callable[[], None]
    group: Warpgroup
    lanes: int
    pc: int


class Block:
    def __init__(self, cluster: Cluster, rank: int) -> None:
        grid = cluster.grid
        self.cluster = cluster
        self.rank: int = rank
        self.index = grid.block_index(cluster.number, rank)
        self.shared = SharedMemory(self, grid.program.static_shared_bytes + grid.dynamic_shared_bytes)
        self.groups = [Warpgroup(self, number) for number in range(grid.groups_per_block)]
        self.warps = [warp for group in self.groups for warp in group.warps(group.alive)]
        self.living = set(self.warps)
        self.barriers = [
            WarpBarrier(f"barrier {number} of {self}", lambda: self.living)
            for number in range(_NAMED_BARRIERS)
        ]
        self.spare_registers = 0
        """What setmaxnreg has given up and not taken again, for each thread of one warpgroup."""
        self.collectives: Counter[str] = Counter()
        """How often a warp of it has reached each instruction that a pair executes together."""
        self.saw_failed_cancel = False
        self._visits: dict[int, int] = {}
        """The last stamp of each agent, other than the block's own warps, to use its shared memory."""

    def __str__(self) -> str:
        return f"block {self.index}"

    @cached_property
    def tensor_memory(self) -> TensorMemory:
        return TensorMemory(self)

    def address_of(self, variable: Variable) -> int:
        grid = self.cluster.grid
        if variable.space in ("global", "const"):
            return grid.variables[variable]
        return grid.program.offsets[variable] | (self.rank << RANK_SHIFT if variable.space == "shared" else 0)

    def admit(self, agent: int, stamp: int) -> None:
        """Note a use of shared memory that the block has to outlive."""
        if not self.living:
            raise Hazard("early exit", f"{self} has exited, and this reaches its shared memory")
        self._visits[agent] = max(stamp, self._visits.get(agent, 0))

    def admit_warps(self, group: Warpgroup, warps: list[int]) -> None:
        """The same for the warps of a peer, which must also know that this block has started."""
        self.check_started(group, warps)
        for warp in warps:
            self.admit(warp, int(group.clocks.stamp(warp, group.pc)))

    def check_started(self, group: Warpgroup, warps: list[int]) -> None:
        if not group.clocks.now[warps, self.warps[0] : self.warps[-1] + 1].any(axis=1).all():
            raise Hazard("race", f"nothing orders this use of the memory of {self} after its start")

    def retire(self, group: Warpgroup, lanes: int) -> None:
        """Let threads exit."""
        group.alive &= ~lanes
        self.cluster.grid.effects += 1
        self.living -= set(group.warps(lanes)) - set(group.warps(group.alive))
        for barrier in (*self.barriers, self.cluster.barrier):
            barrier.settle()
        if not self.living:
            if self.collectives and self.tensor_memory.allocations:
                raise Hazard("tensor memory", f"{self} exits without having freed its tensor memory")
            known = self.cluster.clocks.now[self.warps].max(axis=0)
            for agent, stamp in self._visits.items():
                if stamp > known[agent]:
                    visitor = self.cluster.describe_access(agent, stamp)
                    raise Hazard(
                        "early exit", f"{self} can exit while its shared memory is in use by {visitor}"
                    )


class Cluster:
    def __init__(self, grid: Grid, number: int) -> None:
        self.grid = grid
        self.number: int = number
        size = math.prod(grid.cluster)
        self.clocks = Clocks(size * grid.groups_per_block * WARPS_PER_GROUP, size)
        self.signals = Signals(self)
        self.blocks = [Block(self, rank) for rank in range(size)]
        self.groups = [group for block in self.blocks for group in block.groups]
        self.barrier = WarpBarrier(
            "the cluster barrier", lambda: set().union(*(b.living for b in self.blocks))
        )
        self.meetings: dict[tuple[int, bool], tuple[WarpBarrier, Meeting]] = {}
        """Where each warp has arrived and has yet to wait, by warp and by whether that is the cluster's."""
        self.transfers: list[Transfer] = []
        self.timing_out = False
        """Whether mbarrier.try_wait gives up at once, as it does when nothing else can happen."""

    def close(self) -> None:
        """Free the memory now. Its owners refer to one another, so the collector would take its time."""
        for part in (*self.blocks, self):
            vars(part).clear()

    def describe_warps(self, warps: list[int]) -> str:
        return self.grid.describe_warps(self.number, warps)

    def describe_access(self, agent: int, stamp: int) -> str:
        clocks, origin = self.clocks, self.grid.origin_of(stamp)
        if agent >= clocks.mbarriers:
            rank, offset = divmod(list(clocks.mbarrier_agents)[agent - clocks.mbarriers], 1 << RANK_SHIFT)
            sender = "commit" if origin.opcode.startswith("tcgen05") else "copy"
            return f"the {sender} that signals the mbarrier at {offset:#x} in {self.blocks[rank]}, {origin}"
        warp = agent % clocks.warps
        warps = list(range(warp, warp + WARPS_PER_GROUP)) if origin.opcode.startswith("wgmma") else [warp]
        return f"{self.describe_warps(warps)}, {origin}"
