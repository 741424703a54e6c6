"""Finding an array's library among the plugins, and describing a call's arrays through it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from gemm.contract import ArrayLibrary, Description, Flaw, Recogniser
from gemm.dtypes import DType
from gemm.errors import GemmError, InvalidInput
from gemm.layout import Layout
from gemm.operands import ALL_ROLES, FURTHER_ROLES, POSITIONS, ROLES, Operand
from gemm.packing import parse_packing
from gemm.runtime.call import Call, Options
from gemm.runtime.registry import device_name, registry


@dataclass(frozen=True)
class Arrays:
    """The arrays of a call, without their data."""

    library: ArrayLibrary
    #: The first one. Results and scratch memory are made beside it.
    like: Description
    device: str
    operands: dict[str, Operand]

    def stream(self) -> Callable[[], int]:
        """A device's plugin may know a library's streams there better than the library does."""
        readers = registry().manager.hook.gemm_stream(library=self.library.name, device=self.device)
        return readers[0] if readers else self.library.stream(self.like)


def describe_all(call: Call) -> tuple[Arrays, list[int]]:
    """A call's arrays, and their addresses. An input that no layout describes is replaced by a copy."""
    given = call.given
    if given["a"] is None or given["b"] is None:
        raise InvalidInput("a and b must both be arrays, not None")
    library, found, addresses = library_of("a", given["a"]), {}, [0] * len(call.arrays)
    for name, array in given.items():
        argument, position = ALL_ROLES[name].argument, POSITIONS[name]
        if (other := library_of(argument, array)) is not library:
            raise InvalidInput(f"a is a {library.name} array and {argument} is a {other.name} one")
        call.arrays[position], found[name], addresses[position] = describe(argument, array)
        if found[name].device != found["a"].device:
            raise InvalidInput(f"a is on {found['a'].device} and {argument} is on {found[name].device}")
    if out := found.get("d"):
        if not out.writable:
            raise InvalidInput("out is read-only; leave out= off, and use the result")
        if out.operand.layout.may_overlap_itself:
            raise InvalidInput("out's elements may share memory with each other; pass a dense out")
    operands = {
        name: unpacked(name, description.operand, call.options) for name, description in found.items()
    }
    return Arrays(library, found["a"], device_name(found["a"].device), operands), addresses


def unpacked(name: str, stored: Operand, options: Options) -> Operand:
    """The operand that an array stands for: itself, or the packed matrices whose bytes it holds."""
    if not (text := options.packing_of(ALL_ROLES[name])):
        return stored
    packing = parse_packing(text)
    operand = Operand.packed(packing, batch := stored.layout.shape[:-1])
    if operand.layout.size and stored != Operand(DType.uint8, Layout.dense((*batch, packing.nbytes))):
        raise InvalidInput(f"{name}: a packed matrix has {packing.nbytes:,} bytes, dense and aligned to 16")
    return operand if name == "a" or options.b_is_transposed else operand.transposed()


def describe(argument: str, array: Any) -> tuple[Any, Description, int]:
    """The array, or a copy that has no flaw, with its description and its address."""
    library = library_of(argument, array)
    try:
        address, signature = library.inspect(array)
        found = library.describe(signature)
    except GemmError as error:
        raise type(error)(f"{argument}: {error}") from None
    if not isinstance(found, Flaw):
        return array, found, address
    if argument == "out":
        raise InvalidInput(f"out {found.reason}; pass a plain array")
    return describe(argument, found.copy(array))


def recogniser(library: ArrayLibrary, arrays: Sequence[Any]) -> Recogniser:
    """A library recognises a list with a place for each of `ROLES`, whose first are `a` and `b`.

    So any further arrays take a second turn, in the last places of such a list.
    """
    if len(arrays) == len(ROLES):
        return library.recogniser(arrays)

    def further(arrays: Sequence[Any]) -> list[Any]:
        return [*arrays[: len(ROLES) - len(FURTHER_ROLES)], *arrays[len(ROLES) :]]

    first, second = library.recogniser(arrays[: len(ROLES)]), library.recogniser(further(arrays))

    def recognise(arrays: Sequence[Any]) -> list[int] | None:
        if (addresses := first(arrays[: len(ROLES)])) and (more := second(further(arrays))):
            return addresses + more[-len(FURTHER_ROLES) :]
        return None

    return recognise


def obstacle(call: Call) -> str | None:
    """Why the call cannot go straight to a kernel, or None."""
    for name, array in call.given.items():
        argument = ALL_ROLES[name].argument
        if array is not None and (reason := library_of(argument, array).obstacle(array)):
            return f"{argument}: {reason}"
    return None


def to_numpy(argument: str, array: Any) -> NDArray[Any]:
    """The values of any array that gemm takes, on the host."""
    library = library_of(argument, array)
    try:
        return library.to_numpy(array)
    except GemmError as error:
        raise type(error)(f"{argument}: {error}") from None


def library_of(argument: str, array: Any) -> ArrayLibrary:
    try:
        return _library_for(type(array))  # type: ignore[arg-type]  # a type is hashable
    except GemmError as error:
        raise type(error)(f"{argument}: {error}") from None


@functools.cache
def _library_for(array_type: type) -> ArrayLibrary:
    """A plugin may refuse a type. Any other fault of its hook touches no other plugin's arrays."""
    found: list[ArrayLibrary] = []
    hooks = registry().manager.hook.gemm_arrays.get_hookimpls()
    faults = "" if hooks else "; no plugin for arrays is installed, so install gemm again with pip"
    for hook in hooks:
        try:
            found += filter(None, [hook.function(array_type)])  # type: ignore[list-item]
        except GemmError:
            raise
        except Exception as error:
            faults += f"; plugin {hook.plugin_name} failed: {type(error).__name__}: {error}"
    if not found:
        kinds = "a NumPy, PyTorch, CuPy, JAX or DLPack array"
        raise InvalidInput(f"expected {kinds}, not {array_type.__name__}{faults}")
    return max(found, key=lambda library: library.priority)
