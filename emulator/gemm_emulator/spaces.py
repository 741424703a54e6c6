"""Finds the memory behind an address."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from gemm_emulator.errors import Hazard
from gemm_emulator.lanes import ALL, members
from gemm_emulator.plain_memory import Memory, least
from gemm_emulator.scalars import Array
from gemm_emulator.shared_memory import OFFSET_MASK, RANK_SHIFT, SharedMemory

if TYPE_CHECKING:
    from gemm_emulator.decoder import Form
    from gemm_emulator.warpgroup import Warpgroup

WINDOW_SHIFT = 56
WINDOWS = {"global": 0, "const": 0, "shared": 0x71, "shared::cluster": 0x71, "local": 0x72, "param": 0x73}
"""The top byte of each space's generic addresses. No host address has one of the last three."""
_SPACE_OF_WINDOW = {0x71: "shared::cluster", 0x72: "local", 0x73: "param"}
_SPELLINGS = {"shared::cta": "shared", "param::entry": "param"}


def take_space(form: Form, *allowed: str) -> str:
    """Consume the next state space. Without one, addresses are generic."""
    allowed = allowed or tuple(WINDOWS)
    space = form.take(*allowed, *(long for long, short in _SPELLINGS.items() if short in allowed))
    return _SPELLINGS.get(space, space) if space else "generic"


def space_of(address: int) -> str:
    return _SPACE_OF_WINDOW.get(address >> WINDOW_SHIFT, "global")


def check_alignment(address: int, alignment: int, what: str = "the address") -> None:
    if address % alignment:
        raise Hazard("misaligned", f"{what} {address:#x} is not a multiple of {alignment}")


def find_shared(group: Warpgroup, space: str, address: int) -> tuple[SharedMemory, int]:
    """The block's memory that an address names, and the offset in it."""
    if space == "generic" and space_of(address) != "shared::cluster":
        raise Hazard("out of bounds", f"the generic address {address:#x} is not in shared memory")
    # Shared addresses have 32 bits, even in a wider register.
    rank, blocks = (address & 0xFFFFFFFF) >> RANK_SHIFT, group.cluster.blocks
    if rank >= len(blocks) or (space == "shared" and rank != group.block.rank):
        owner = "this block" if space == "shared" else "any block of the cluster"
        raise Hazard("out of bounds", f"the shared address {address:#x} does not belong to {owner}")
    return blocks[rank].shared, address & OFFSET_MASK


def _find(group: Warpgroup, space: str, address: int) -> tuple[Memory, int, int]:
    """The memory that holds an address, and the addresses at which it starts and ends."""
    start = 0
    if space == "generic":
        space = space_of(address)
        start = WINDOWS[space] << WINDOW_SHIFT
    if space in ("global", "const"):
        buffer = group.grid.memory.find(address)
        return buffer, buffer.start, buffer.end
    if space in ("local", "param"):
        memory: Memory = group.local if space == "local" else group.grid.parameters
        return memory, min(start, address), max(start + (1 << WINDOW_SHIFT), address + 1)
    shared, offset = find_shared(group, space, address)
    return shared, address - offset, address - offset + (1 << RANK_SHIFT)


def resolve(
    group: Warpgroup, lanes: int, space: str, addresses: Array, size: int
) -> Iterator[tuple[Memory, Array, Array]]:
    """Each memory that the lanes reach, with the numbers of those lanes and their offsets in it."""
    numbers = members(lanes)
    if lanes != ALL:
        addresses = addresses[numbers]
    if np.count_nonzero(addresses & (size - 1)):
        check_alignment(int(addresses[addresses & (size - 1) != 0][0]), size)
    while True:
        low = least(addresses)
        if low < 0:
            raise Hazard("out of bounds", f"the address {low % (1 << 64):#x} lies in no memory")
        memory, start, end = _find(group, space, low)
        inside = addresses < min(end, (1 << 63) - 1)
        if np.count_nonzero(inside) == len(inside):
            yield memory, numbers, addresses - start
            return
        yield memory, numbers[inside], addresses[inside] - start
        numbers, addresses = numbers[~inside], addresses[~inside]


def load(
    group: Warpgroup, lanes: int, space: str, addresses: Array, size: int, *, strong: bool = False
) -> tuple[Array, Array | None]:
    """A row of bytes for each of the 128 lanes, and their taint if any is undefined."""
    data = np.zeros((len(addresses), size), np.uint8)
    taint = None
    for memory, numbers, offsets in resolve(group, lanes, space, addresses, size):
        part, part_taint = memory.load(group, numbers, offsets, size, strong)
        if len(part) == len(data):
            return part, part_taint
        data[numbers] = part
        if part_taint is not None:
            taint = np.zeros_like(data) if taint is None else taint
            taint[numbers] = part_taint
    return data, taint


def store(
    group: Warpgroup,
    lanes: int,
    space: str,
    addresses: Array,
    data: Array,
    taint: Array | None,
    *,
    strong: bool = False,
) -> None:
    """The reverse of `load`."""
    for memory, numbers, offsets in resolve(group, lanes, space, addresses, data.shape[1]):
        memory.store(
            group, numbers, offsets, data[numbers], None if taint is None else taint[numbers], strong
        )
