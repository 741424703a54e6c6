"""What every state space offers, and the two that no other thread can write: parameters and locals."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

import numpy as np

from gemm_emulator.errors import Hazard
from gemm_emulator.lanes import WIDTH
from gemm_emulator.scalars import Array

if TYPE_CHECKING:
    from gemm_emulator.warpgroup import Warpgroup


class Memory(Protocol):
    """Data and taints have a row of bytes for each of the `lanes`; a taint of None is all defined.

    A `strong` access is one that threads synchronise with: an atomic, or one with a memory order.
    """

    def load(
        self, group: Warpgroup, lanes: Array, offsets: Array, size: int, strong: bool
    ) -> tuple[Array, Array | None]: ...

    def store(
        self, group: Warpgroup, lanes: Array, offsets: Array, data: Array, taint: Array | None, strong: bool
    ) -> None: ...


def least(offsets: Array) -> int:
    """On so few values, `min` takes several times as long."""
    return int(offsets[offsets.argmin()])


def check_bounds(offsets: Array, size: int, start: int, end: int, name: str) -> tuple[int, int]:
    """The extent of an access, which must lie within `start` and `end`."""
    low, high = least(offsets), int(offsets[offsets.argmax()]) + size
    if low < start or high > end:
        offset = low if low < start else high - size
        raise Hazard(
            "out of bounds", f"{size} bytes at offset {offset - start} of {name}, which has {end - start}"
        )
    return low, high


def windows(data: Array, size: int) -> Array:
    """A view whose row `i` is the `size` bytes at offset `i`."""
    return np.ndarray((len(data) - size + 1, size), np.uint8, data, strides=(1, 1))


class ConstantMemory:
    """The kernel's parameters."""

    def __init__(self, data: bytes) -> None:
        self._data = np.frombuffer(data, np.uint8)

    def load(
        self, group: Warpgroup, lanes: Array, offsets: Array, size: int, strong: bool
    ) -> tuple[Array, None]:
        check_bounds(offsets, size, 0, len(self._data), "the parameters")
        return windows(self._data, size)[offsets], None

    def store(
        self, group: Warpgroup, lanes: Array, offsets: Array, data: Array, taint: Array | None, strong: bool
    ) -> None:
        raise Hazard("out of bounds", "a store to the kernel's parameters, which are read-only")


class LocalMemory:
    """The stack frames of a warpgroup's threads."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._data = np.full(WIDTH * size, 0xFF, np.uint8)
        self._taint = self._data.copy()

    def load(
        self, group: Warpgroup, lanes: Array, offsets: Array, size: int, strong: bool
    ) -> tuple[Array, Array | None]:
        index = self._index(lanes, offsets, size)
        taint = windows(self._taint, size)[index]
        return windows(self._data, size)[index], taint if np.count_nonzero(taint) else None

    def store(
        self, group: Warpgroup, lanes: Array, offsets: Array, data: Array, taint: Array | None, strong: bool
    ) -> None:
        size = data.shape[1]
        index = self._index(lanes, offsets, size)
        windows(self._data, size)[index] = data
        windows(self._taint, size)[index] = 0 if taint is None else taint

    def _index(self, lanes: Array, offsets: Array, size: int) -> Array:
        check_bounds(offsets, size, 0, self._size, "local memory")
        index: Array = lanes * self._size + offsets
        return index
