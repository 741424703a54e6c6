"""What all the blocks of one launch have in common."""

from __future__ import annotations

import math
import random
from dataclasses import dataclass, field
from functools import cached_property

from gemm_emulator.backlog import Backlog
from gemm_emulator.clocks import step_of
from gemm_emulator.device import REGISTERS_PER_SM, Device, Dim3
from gemm_emulator.global_memory import GlobalMemory
from gemm_emulator.lanes import WARPS_PER_GROUP, WIDTH
from gemm_emulator.plain_memory import ConstantMemory
from gemm_emulator.program import Program
from gemm_emulator.ptx import Instruction, Variable
from gemm_emulator.scalars import Array
from gemm_emulator.signals import Knowledge
from gemm_emulator.statistics import Statistics


@dataclass
class Grid:
    program: Program
    device: Device
    shape: Dim3
    block: Dim3
    cluster: Dim3
    dynamic_shared_bytes: int
    parameters: ConstantMemory
    memory: GlobalMemory
    variables: dict[Variable, int]
    """The addresses of the module's global and constant variables."""
    chance: random.Random
    excused: frozenset[str]
    """Instructions whose absence is not reported."""
    starts_early: bool
    """Whether the launch ahead may still be running."""
    statistics: Statistics = field(default_factory=Statistics)
    flags: dict[int, Knowledge] = field(default_factory=dict)
    """What has been released at each global address."""
    parameter_loads: dict[tuple[int, int], list[Array]] = field(default_factory=dict)
    """What each load of parameters gives, by step and address."""
    effects: int = 0
    """Counts what could end another thread's spin: stores, mbarrier updates and exits."""

    @cached_property
    def threads(self) -> int:
        return math.prod(self.block)

    @cached_property
    def groups_per_block(self) -> int:
        return -(-self.threads // WIDTH)

    @cached_property
    def cluster_count(self) -> int:
        return math.prod(self.shape) // math.prod(self.cluster)

    @cached_property
    def backlog(self) -> Backlog:
        return Backlog(self.cluster_count, self.chance)

    @cached_property
    def resident_clusters(self) -> int:
        shared_bytes = self.program.static_shared_bytes + self.dynamic_shared_bytes
        return self.device.resident_blocks(self.threads, shared_bytes) // math.prod(self.cluster)

    @cached_property
    def registers_at_entry(self) -> int:
        """The most that ptxas can give each thread under the kernel's launch bounds."""
        directives = self.program.kernel.directives
        bound = math.prod(directives.get("maxntid") or directives.get("reqntid") or self.block)
        threads = (bound + -bound % WIDTH) * directives.get("minnctapersm", (1,))[0]
        return min(REGISTERS_PER_SM // threads // 8 * 8, *directives.get("maxnreg", (256,)))

    def block_index(self, cluster_number: int, rank: int) -> Dim3:
        index = []
        for blocks, per_cluster in zip(self.shape, self.cluster, strict=True):
            cluster_number, outer = divmod(cluster_number, blocks // per_cluster)
            rank, inner = divmod(rank, per_cluster)
            index.append(outer * per_cluster + inner)
        return index[0], index[1], index[2]

    def describe_warps(self, cluster_number: int, warps: list[int]) -> str:
        """Name some warps of one block, given their numbers in its cluster."""
        per_block = self.groups_per_block * WARPS_PER_GROUP
        numbers = ", ".join(str(warp % per_block) for warp in warps)
        block = self.block_index(cluster_number, warps[0] // per_block)
        return f"warp{'s' if len(warps) > 1 else ''} {numbers} of block {block}"

    def origin_of(self, stamp: int) -> Instruction:
        return self.program.origins[step_of(stamp)]
