"""The limits of a card, and the launches that its driver would refuse."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from gemm_emulator.errors import InvalidLaunch, UnsupportedPtx

if TYPE_CHECKING:
    from gemm_emulator.ptx import Kernel

Dim3 = tuple[int, int, int]

REGISTERS_PER_SM = 65536
RESERVED_SHARED_BYTES = 1024
_MAX_BLOCK = (1024, 1024, 64)
_MAX_GRID = (2**31 - 1, 65535, 65535)
_MAX_THREADS = 1024
_MAX_BLOCKS_PER_SM = 32
_MAX_STATIC_SHARED_BYTES = 48 * 1024


@dataclass(frozen=True)
class Device:
    """An emulated card. `sm_count` bounds how many blocks can wait for one another."""

    sm_count: int
    max_shared_bytes: int
    max_cluster_size: int = 1
    threads_per_sm: int = 2048
    banks: int = 32
    """Of shared memory, each 4 bytes wide. They affect only the count of conflicts."""

    @staticmethod
    def for_target(target: str, *, sm_count: int | None = None) -> Device:
        """The usual card for a PTX target such as `sm_90a`."""
        device = _DEVICES.get(target.rstrip("af"))
        if device is None:
            raise UnsupportedPtx(f"the target {target} is not modelled; these are: {', '.join(_DEVICES)}")
        return device if sm_count is None else replace(device, sm_count=sm_count)

    @property
    def shared_bytes_per_sm(self) -> int:
        return self.max_shared_bytes + RESERVED_SHARED_BYTES

    def resident_blocks(self, threads: int, shared_bytes: int) -> int:
        """How many blocks run at once. Registers would lower this, but only ptxas knows them."""
        by_shared = self.shared_bytes_per_sm // (shared_bytes + RESERVED_SHARED_BYTES)
        return self.sm_count * min(by_shared, self.threads_per_sm // threads, _MAX_BLOCKS_PER_SM)


_DEVICES = {
    "sm_80": Device(sm_count=108, max_shared_bytes=163 * 1024),
    "sm_86": Device(sm_count=84, max_shared_bytes=99 * 1024, threads_per_sm=1536),
    "sm_89": Device(sm_count=128, max_shared_bytes=99 * 1024, threads_per_sm=1536),
    "sm_90": Device(sm_count=132, max_shared_bytes=227 * 1024, max_cluster_size=8),
    "sm_100": Device(sm_count=148, max_shared_bytes=227 * 1024, max_cluster_size=8),
    "sm_103": Device(sm_count=148, max_shared_bytes=227 * 1024, max_cluster_size=8),
    "sm_110": Device(sm_count=20, max_shared_bytes=227 * 1024, max_cluster_size=8, threads_per_sm=1536),
    "sm_120": Device(sm_count=170, max_shared_bytes=99 * 1024, max_cluster_size=8, threads_per_sm=1536),
}


def check_shape(device: Device, kernel: Kernel, grid: Dim3, block: Dim3, cluster: Dim3) -> None:
    """Refuse a grid, block or cluster that the card or the kernel's directives rule out."""
    for name, shape, limit in (("grid", grid, _MAX_GRID), ("block", block, _MAX_BLOCK)):
        if not all(1 <= size <= most for size, most in zip(shape, limit, strict=True)):
            raise InvalidLaunch(f"the {name} {shape} is not between (1, 1, 1) and {limit}")
    most_threads = min(_MAX_THREADS, math.prod(kernel.directives.get("maxntid", (_MAX_THREADS,))))
    if math.prod(block) > most_threads:
        raise InvalidLaunch(f"the block {block} has more than the {most_threads} threads allowed")
    for name, directive, shape in (("block", "reqntid", block), ("cluster", "reqnctapercluster", cluster)):
        required = (*kernel.directives.get(directive, shape), 1, 1)[:3]
        if shape != required:
            raise InvalidLaunch(f"the kernel requires a {name} of {required}, not {shape}")
    most_blocks = min((device.max_cluster_size, *kernel.directives.get("maxclusterrank", ())))
    if min(cluster) < 1 or math.prod(cluster) > most_blocks:
        raise InvalidLaunch(f"the cluster {cluster} must have from 1 to {most_blocks} blocks")
    if any(size % step for size, step in zip(grid, cluster, strict=True)):
        raise InvalidLaunch(f"the grid {grid} is not a multiple of the cluster {cluster}")


def check_shared(device: Device, static_bytes: int, dynamic_bytes: int) -> None:
    """Refuse more shared memory than a block can have."""
    if static_bytes > _MAX_STATIC_SHARED_BYTES:
        raise InvalidLaunch(f"{static_bytes} bytes of static shared memory exceed {_MAX_STATIC_SHARED_BYTES}")
    if not 0 <= dynamic_bytes <= device.max_shared_bytes - static_bytes:
        raise InvalidLaunch(
            f"{static_bytes} static and {dynamic_bytes} dynamic bytes of shared memory "
            f"do not fit the card's {device.max_shared_bytes}"
        )
