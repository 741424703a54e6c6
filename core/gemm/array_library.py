"""The array contract: what gemm needs to know of an array library. `gemm.contract` gives its names."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from gemm.device import BUFFER_ALIGNMENT, Device
from gemm.dtypes import DType
from gemm.errors import GemmError, OutOfMemory
from gemm.operands import Operand

#: Gives new memory, as the array or other object that owns it, and its address.
Allocator = Callable[[], tuple[Any, int]]
#: Gives the addresses of a call's arrays if they are like those of an earlier call, and otherwise None. It is
#: known already that `a` and `b` have the same shapes, and that None stands in the same places.
Recogniser = Callable[[Sequence[Any]], list[int] | None]


class Description(NamedTuple):
    """An array, without its data."""

    operand: Operand
    #: A device's name.
    device: str
    writable: bool = True
    #: Whatever else the library needs, in order to make an array beside this one.
    place: Any = None


class Flaw(NamedTuple):
    """Why no layout describes an array, and the way to a copy that one does."""

    reason: str
    copy: Callable[[Any], Any]


class ArrayLibrary(Protocol):
    """A kind of array. Subclass it, and write `name` and the first five methods."""

    name: str
    #: Of the libraries that take a type, the highest gets it. The one for any DLPack producer has -1.
    priority: int = 0
    #: What its calls raise when memory runs out.
    out_of_memory: type[OutOfMemory] = OutOfMemory
    #: For arrays whose work `stream` does not order: a context for a launch on (device, inputs, output).
    ordering: Callable[[Device, list[Any], Any], AbstractContextManager[None]] | None = None

    def inspect(self, array: Any) -> tuple[int, Any]:
        """The first element's address, and a signature: the `Description`, or what `describe` decodes."""

    def allocator(self, shape: tuple[int, ...], dtype: DType, like: Description) -> Allocator:
        """A maker of dense, row-major, uninitialised arrays on the device of `like`."""

    def stream(self, like: Description) -> Callable[[], int]:
        """A reader of the caller's current stream on the device of `like`."""

    def to_numpy(self, array: Any) -> NDArray[Any]:
        """The values on the host, once all queued work is done. It may be a view."""

    def from_numpy(self, values: NDArray[Any], like: Any) -> Any:
        """A few values, as an array on the device of the array `like`."""

    def describe(self, signature: Any) -> Description | Flaw:
        """Only a first call comes here. Later ones compare signatures, which can be quicker to read."""
        description: Description = signature
        return description

    def recogniser(self, arrays: Sequence[Any]) -> Recogniser:
        """A test for arrays with the signatures of these. It keeps none of them."""
        inspect = self.inspect
        expected = [(at, type(x), inspect(x)[1]) for at, x in enumerate(arrays) if x is not None]

        def recognise(arrays: Sequence[Any]) -> list[int] | None:
            addresses = [0] * len(arrays)
            for position, kind, signature in expected:
                if type(array := arrays[position]) is not kind:
                    return None
                try:
                    addresses[position], found = inspect(array)
                except GemmError:  # which is reported as for a first call
                    return None
                if found != signature:
                    return None
            return addresses

        return recognise

    def obstacle(self, array: Any) -> str | None:
        """Why no kernel may run on the array unseen by its library, such as a gradient that it needs."""
        return None

    def written(self, arrays: tuple[Any, ...], /) -> None:
        """Hears that a kernel writes to the caller's `out`."""
        return

    def scratch(self, size: int, like: Description) -> Allocator:
        """A maker of aligned memory for one call. Its owner is dropped as soon as the work is queued."""
        allocate = self.allocator((size + BUFFER_ALIGNMENT,), DType.int8, like)

        def aligned() -> tuple[Any, int]:
            owner, address = allocate()
            return owner, address + -address % BUFFER_ALIGNMENT

        return aligned

    def host_view(self, array: Any) -> NDArray[Any] | None:
        """The values, if reading them stalls no device. Only such offsets are checked."""
        return None

    def as_input(self, values: NDArray[Any], like: Any) -> Any:
        """`from_numpy`, for values that join `like` in a call, and so must be of this library."""
        return self.from_numpy(values, like)

    def rearranged(self, array: Any, change: Callable[[Any], Any]) -> Any:
        """New bytes for a packed matrix. `change` makes them from the old ones, in NumPy or PyTorch."""
        return self.as_input(change(self.to_numpy(array)), array)

    def converted(self, array: Any, dtype: DType) -> Any:
        """Scales as fp32, or offsets as int32. Those are clamped, since a plain conversion would wrap."""
        values = self.to_numpy(array)
        values = np.clip(values.astype(np.int64), 0, 2**31 - 1) if dtype is DType.int32 else values
        return self.as_input(np.asarray(values, dtype.numpy), array)
