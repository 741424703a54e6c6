"""A kernel launch as data. The driver and the emulator execute the same description."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np

from gemm.contract import Device, Operands
from gemm_nvidia_common.compiler import Program

#: Element types of a tensor map, as the driver names them. "tfloat32" rounds fp32 values while it loads.
MapElement = Literal["uint8", "uint16", "uint32", "tfloat32"]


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
class TensorMap:
    """A tiled TMA descriptor. Axes are listed innermost first, and the innermost has no stride."""

    address: Address
    element: MapElement
    extents: tuple[int, ...]
    byte_strides: tuple[int, ...]
    box: tuple[int, ...]
    #: 0, 32, 64 or 128.
    swizzle_bytes: int = 0
    #: How much a miss in L2 fetches: 0, 64, 128 or 256.
    promotion_bytes: int = 0


@dataclass(frozen=True)
class Struct:
    """A C struct, or an array, passed by value. Each field is naturally aligned."""

    fields: tuple[Argument, ...]

    @classmethod
    def of(cls, *fields: Argument) -> Struct:
        return cls(fields)


#: A constant is a NumPy scalar, whose type gives its width.
Leaf = Address | Scalar | TensorMap | np.number[Any]
Argument = Leaf | Struct

TENSOR_MAP_BYTES = 128
TENSOR_MAP_ALIGNMENT = 64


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


def size_and_alignment(argument: Argument) -> tuple[int, int]:
    if isinstance(argument, Struct):
        alignment = max(size_and_alignment(field)[1] for field in argument.fields)
        end = offsets(argument.fields)[-1] + size_and_alignment(argument.fields[-1])[0]
        return end + -end % alignment, alignment
    if isinstance(argument, TensorMap):
        return TENSOR_MAP_BYTES, TENSOR_MAP_ALIGNMENT
    if isinstance(argument, Address):
        return 8, 8
    if isinstance(argument, Scalar):
        return (np.dtype(argument.type).itemsize,) * 2
    if isinstance(argument, np.number):
        return argument.itemsize, argument.itemsize
    raise TypeError(
        f"a kernel argument needs a width: pass a NumPy scalar such as np.int32, not {argument!r}"
    )


def offsets(fields: Sequence[Argument]) -> list[int]:
    """Where each field starts, when they are laid out as a C struct."""
    starts, end = [], 0
    for field in fields:
        size, alignment = size_and_alignment(field)
        starts.append(end + -end % alignment)
        end = starts[-1] + size
    return starts


def leaves(argument: Argument, base: int = 0) -> Iterator[tuple[int, Leaf]]:
    """Every field that is not itself a struct, with its offset in bytes."""
    if isinstance(argument, Struct):
        for offset, field in zip(offsets(argument.fields), argument.fields, strict=True):
            yield from leaves(field, base + offset)
    else:
        yield base, argument


def pack(
    argument: Argument, operands: Operands, encode_map: Callable[[TensorMap, int], bytes] | None = None
) -> bytes:
    """An argument's bytes for one call. `encode_map` is needed if it holds tensor maps."""
    packed = bytearray(size_and_alignment(argument)[0])
    for offset, leaf in leaves(argument):
        if isinstance(leaf, TensorMap):
            assert encode_map
            value = encode_map(leaf, leaf.address.resolve(operands))
        elif isinstance(leaf, Address):
            value = np.uint64(leaf.resolve(operands)).tobytes()
        elif isinstance(leaf, Scalar):
            with np.errstate(over="ignore"):
                value = leaf.type(getattr(operands, leaf.slot)).tobytes()
        else:
            value = leaf.tobytes()
        packed[offset : offset + len(value)] = value
    return bytes(packed)
