"""What an NVIDIA card offers a backend."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from gemm.contract import Device, Operands
from gemm_kit import Launch

WARP_THREADS = 32
#: The widest load or store, and the unit in which TMA addresses memory.
VECTOR_BYTES = 16
#: That of a call's scratch memory, which each array in it keeps.
SCRATCH_ALIGNMENT = 256
_LARGEST_CLUSTER = 8


@dataclass(frozen=True)
class Card:
    """The limits that configurations are chosen from."""

    capability: tuple[int, int]
    sm_count: int
    shared_bytes_per_block: int
    shared_bytes_per_sm: int
    #: The driver keeps this much of an SM's shared memory for each block.
    reserved_shared_bytes: int = 1024

    @property
    def target(self) -> str:
        return "sm_{}{}".format(*self.capability)

    @property
    def cluster_sizes(self) -> Sequence[int]:
        """Those of more than one block."""
        return range(2, _LARGEST_CLUSTER + 1) if self.capability >= (9, 0) else ()

    def shared_budget(self, blocks_per_sm: int) -> int:
        """The most shared memory that a block can ask for, if so many are to fit on one SM."""
        share = self.shared_bytes_per_sm // blocks_per_sm - self.reserved_shared_bytes
        return min(share, self.shared_bytes_per_block)

    def excluding_shared_bytes(self, blocks_per_sm: int) -> int:
        """The least that a block can ask for, if no more than so many are to fit on one SM."""
        return self.shared_budget(blocks_per_sm + 1) + 1


class NvidiaDevice(Device, Protocol):
    """A device that executes launches: a CUDA GPU, or the emulator."""

    card: Card

    def resident_clusters(self, cluster_size: int, blocks_per_sm: int) -> int:
        """How many clusters run at once, when an SM holds `blocks_per_sm` blocks."""

    def prepare(self, launches: Sequence[Launch]) -> Callable[[Operands, int], None]:
        """Compile the launches, and give the `Kernel.run` that queues them in order."""


def wait_parameters() -> dict[str, object]:
    """The macro of `ptx/mbarrier.cuh` that lifts the limit on waits, if the environment asks for that."""
    return {"GEMM_WAIT_TICKS": 0} if os.environ.get("GEMM_UNBOUNDED_WAITS") else {}


def can_start_early(target: str) -> bool:
    """Whether a target such as "sm_90a" has programmatic dependent launch."""
    return int(target.removeprefix("sm_").rstrip("af")) >= 90
