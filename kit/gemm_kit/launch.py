"""A kernel launch as data. A driver and an emulator execute the same description."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np

from gemm.contract import Operands
from gemm_kit.program import Program


@dataclass(frozen=True)
class Address:
    """A pointer that is known only at the call: a field of `Operands`, plus an offset in bytes."""

    slot: str
    offset: int = 0

    def resolve(self, operands: Operands) -> int:
        base: int = getattr(operands, self.slot)
        return base + self.offset


@dataclass(frozen=True)
class Scalar:
    """The call's alpha or beta."""

    slot: Literal["alpha", "beta"]
    type: type[np.float32] | type[np.float64] = np.float32


@dataclass(frozen=True)
class Descriptor:
    """An argument that a device encodes from an address at each call. A subclass adds what it says of it."""

    address: Address
    #: The C++ type of the encoding, and its size and alignment in bytes.
    name: ClassVar[str]
    size: ClassVar[int]
    alignment: ClassVar[int]


@dataclass(frozen=True)
class Struct:
    """A C struct, or an array, passed by value. Each field is naturally aligned."""

    fields: tuple[Argument, ...]
    #: Its C++ type, if a `StructType` made it.
    name: str = ""
    #: As `alignas` gives it.
    least_alignment: int = 1

    @classmethod
    def of(cls, *fields: Argument) -> Struct:
        return cls(fields)

    @functools.cached_property
    def spans(self) -> tuple[range, ...]:
        """The bytes that each field takes."""
        spans, end = [], 0
        for size, alignment in map(_size_and_alignment, self.fields):
            start = end + -end % alignment
            spans.append(range(start, end := start + size))
        return tuple(spans)

    @functools.cached_property
    def alignment(self) -> int:
        return max([self.least_alignment, *(_size_and_alignment(field)[1] for field in self.fields)])

    @property
    def size(self) -> int:
        end = self.spans[-1].stop if self.fields else 0
        return end + -end % self.alignment

    @functools.cached_property
    def flattened(self) -> tuple[tuple[Any, ...], Hashable]:
        """Its leaves, and an outline of all that decides where they lie."""
        leaves: list[Any] = []
        outline: list[Any] = [self.least_alignment]
        for field in self.fields:
            if type(field) is Struct:
                inner, inner_outline = field.flattened
                leaves += inner
                outline.append(inner_outline)
            else:
                leaves.append(field)
                outline.append((Scalar, field.type) if type(field) is Scalar else type(field))
        return tuple(leaves), tuple(outline)

    def leaves(self, base: int = 0) -> Iterator[tuple[slice, Leaf]]:
        """Every field that is not itself a struct, with its bytes."""
        for span, field in zip(self.spans, self.fields, strict=True):
            if isinstance(field, Struct):
                yield from field.leaves(base + span.start)
            else:
                yield slice(base + span.start, base + span.stop), field


#: A constant is a NumPy scalar, whose type gives its width.
Leaf = Address | Scalar | Descriptor | np.number[Any]
Argument = Leaf | Struct


@dataclass(frozen=True)
class Launch:
    program: Program
    #: In blocks, whatever the cluster.
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    arguments: tuple[Argument, ...]
    cluster: tuple[int, int, int] = (1, 1, 1)
    shared_bytes: int = 0
    #: Lets the kernel start before the one ahead of it has ended (programmatic dependent launch). It must
    #: execute `griddepcontrol.wait` before it touches global memory.
    starts_early: bool = False


def _size_and_alignment(argument: Argument) -> tuple[int, int]:
    if isinstance(argument, Struct | Descriptor):
        return argument.size, argument.alignment
    if isinstance(argument, Address):
        return 8, 8
    if isinstance(argument, Scalar):
        return (np.dtype(argument.type).itemsize,) * 2
    if isinstance(argument, np.number):
        return argument.itemsize, argument.itemsize
    raise TypeError(
        f"a kernel argument needs a width: pass a NumPy scalar such as np.int32, not {argument!r}"
    )


def pack(argument: Argument, operands: Operands, encode: Callable[[Any, int], bytes] | None = None) -> bytes:
    """An argument's bytes for one call. `encode` is needed if it holds descriptors."""
    whole = Struct.of(argument)
    packed = bytearray(whole.size)
    for place, leaf in whole.leaves():
        if isinstance(leaf, Descriptor):
            assert encode
            value = encode(leaf, leaf.address.resolve(operands))
        elif isinstance(leaf, Address):
            value = np.uint64(leaf.resolve(operands)).tobytes()
        elif isinstance(leaf, Scalar):
            with np.errstate(over="ignore"):
                value = leaf.type(getattr(operands, leaf.slot)).tobytes()
        else:
            value = leaf.tobytes()
        memoryview(packed)[place] = value
    return bytes(packed)
