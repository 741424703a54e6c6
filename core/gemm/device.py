"""The device contract: what runs a backend's kernels. `gemm.contract` gives its names."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from gemm.operands import Operands, taking_fields

BUFFER_ALIGNMENT = 256


@dataclass(frozen=True)
class Roofline:
    """A device's peak rates."""

    #: Operations a second, by input type name, or "tf32".
    flops: Mapping[str, float]
    bytes_per_second: float


class Buffer(Protocol):
    """Device memory, aligned to 256 bytes, which is freed when the object is dropped."""

    @property
    def address(self) -> int: ...


class Device(Protocol):
    """Memory, streams and a clock. Work is queued on the calling thread's own stream."""

    #: "cpu", "emulator", or a kind and an index, such as "cuda:0" or "ascend910:3".
    name: str
    #: The product's name, for people.
    description: str
    driver: str
    emulated: bool
    roofline: Roofline | None
    #: The size of the last-level cache, which a benchmark's data must outgrow.
    cache_bytes: int

    def free_bytes(self) -> int: ...

    def allocate(self, size: int) -> Buffer:
        """Uninitialised memory. Raises `OutOfMemory`."""

    def upload(self, address: int, data: NDArray[np.uint8]) -> None:
        """Copy contiguous bytes in, after all queued work, and wait."""

    def download(self, address: int, data: NDArray[np.uint8]) -> None:
        """Copy contiguous bytes out, after all queued work, and wait."""

    def copy(self, destination: int, source: int, size: int) -> None:
        """Queue a copy within the device."""

    def fill(self, address: int, byte: int, size: int) -> None:
        """Queue setting `size` bytes to `byte`."""

    def stream(self) -> int:
        """The handle of the calling thread's stream."""

    def share(self, stream: int) -> Device:
        """The part of the device to which the calling thread's work on `stream` is confined, to plan for.

        A kernel that was built for any part must still be right on every other.
        """
        return self

    def shortcut(self, run: Callable[[Operands, int], None]) -> Callable[[Sequence[Any], int], None]:
        """A kernel's `run`, less any question that `share` has just answered by giving this same device.

        It takes the fields of `Operands` as a plain list, which is quicker to make and to read.
        """
        return taking_fields(run)

    def synchronize(self) -> None:
        """Wait for the work on every stream."""

    def record(self, work: Callable[[], object]) -> Callable[[], float]:
        """Capture what `work` queues. Each call of the result runs it, and gives the seconds that it took."""

    def queue_small_kernel(self) -> bool:
        """Queue a tiny ordinary kernel, as a model runs between its products. False if there is none."""
        return False
