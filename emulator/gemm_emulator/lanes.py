"""Sets of lanes, and which of their bytes are undefined, as Python integers.

The 128 threads of a warpgroup are the lanes of one array. A set of lanes, like a predicate, has one
bit for each. A register's *poison* is eight such sets side by side, one for each byte of its value.
A *taint* is the same knowledge as an array, with 0xFF in place of each undefined byte.
"""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from gemm_emulator.scalars import Array

WIDTH = 128
WARP = 32
WARPS_PER_GROUP = WIDTH // WARP
ALL = (1 << WIDTH) - 1
ONE_WARP = (1 << WARP) - 1
EVERY_BYTE = sum(1 << (WIDTH * byte) for byte in range(8))
"""Times a set of lanes, the poison of all their bytes."""
UNDEFINED = ALL * EVERY_BYTE
LANE = np.arange(WIDTH)


@lru_cache(maxsize=4096)
def flags(lanes: int) -> Array:
    """The set as 128 booleans."""
    packed = np.frombuffer(lanes.to_bytes(WIDTH // 8, "little"), np.uint8)
    return np.unpackbits(packed, bitorder="little").view(np.bool_)


@lru_cache(maxsize=4096)
def members(lanes: int) -> Array:
    """The set as lane numbers."""
    return np.flatnonzero(flags(lanes))


def lanes_where(condition: Array) -> int:
    return _packed(condition.astype(np.bool_, copy=False).tobytes())


@lru_cache(maxsize=4096)
def _packed(booleans: bytes) -> int:
    return int.from_bytes(
        np.packbits(np.frombuffer(booleans, np.bool_), bitorder="little").tobytes(), "little"
    )


def first(lanes: int) -> int:
    return (lanes & -lanes).bit_length() - 1


@lru_cache(maxsize=4096)
def by_warp(lanes: int) -> tuple[tuple[int, int], ...]:
    """Each warp that has lanes in the set, with those lanes."""
    parts = ((warp, lanes & ONE_WARP << WARP * warp) for warp in range(WARPS_PER_GROUP))
    return tuple((warp, part) for warp, part in parts if part)


def by_value(values: Array, lanes: int) -> Iterator[tuple[int, int]]:
    """Each value that the lanes hold, with the lanes that hold it."""
    raw = values.tobytes()
    if lanes and raw[values.itemsize :] == raw[: -values.itemsize]:  # All alike, as they mostly are.
        yield int(values[0]), lanes
        return
    while lanes:
        value = values[first(lanes)]
        same = lanes & lanes_where(values == value) if lanes & (lanes - 1) else lanes
        yield int(value), same
        lanes ^= same


def poisoned_lanes(poison: int) -> int:
    for shift in (4 * WIDTH, 2 * WIDTH, WIDTH):
        poison |= poison >> shift
    return poison & ALL


def taint_of(poison: int, size: int) -> Array:
    packed = np.frombuffer((poison & UNDEFINED).to_bytes(WIDTH, "little"), np.uint8)
    planes = np.unpackbits(packed, bitorder="little").reshape(8, WIDTH)[:size]
    return (np.ascontiguousarray(planes.T) * np.uint8(0xFF)).view(f"u{size}").ravel()


def poison_of(taint: Array) -> int:
    planes = np.ascontiguousarray(taint).view(np.uint8).reshape(WIDTH, -1).T
    return lanes_where(planes.ravel() != 0)
