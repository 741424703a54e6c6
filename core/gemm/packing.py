"""Where the bits of a packed matrix lie.

A matrix of [rows, K] is one run of bytes, which holds a few planes: its elements, their scales and so on.
Every plane starts on 16 bytes. Numbers are little-endian, the first of two 4-bit ones is in the low half of
its byte, and all padding is zero. In the public order each plane is row-major. A backend may tile them.
"""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from gemm.dtypes import DType
from gemm.errors import InvalidInput
from gemm.formats import Block, Format, block_counts, listed, parse_format, spelling
from gemm.layout import MAX_ALIGNMENT

#: The most rows, and the most columns.
MAX_SIDE = 2**31 - 1


class PlaneOrder(NamedTuple):
    """An order of a plane's elements: `plane.reshape(-1, *rows, -1, *columns).transpose(axes)`.

    The plane is first padded to whole tiles, of `prod(rows)` by `prod(columns)` elements.
    """

    rows: tuple[int, ...]
    columns: tuple[int, ...]
    axes: tuple[int, ...]

    def padded(self, shape: tuple[int, int]) -> tuple[int, int]:
        tile = math.prod(self.rows), math.prod(self.columns)
        down, across = block_counts(shape, tile)
        return down * tile[0], across * tile[1]

    def digits(self, shape: tuple[int, int]) -> tuple[int, ...]:
        """The sizes of the axes, before they are transposed."""
        down, across = block_counts(shape, (math.prod(self.rows), math.prod(self.columns)))
        return (down, *self.rows, across, *self.columns)


class Plane(NamedTuple):
    """One array within a packed matrix."""

    dtype: DType
    #: Without padding.
    shape: tuple[int, int]
    order: PlaneOrder
    #: In bytes, from the start of the matrix.
    offset: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.order.padded(self.shape)) * self.dtype.bits // 8

    @property
    def end(self) -> int:
        """Where the next one starts."""
        return self.offset + self.nbytes + -self.nbytes % MAX_ALIGNMENT


@dataclass(frozen=True)
class Packing:
    """A packed matrix without its data. Its blocks run along its columns, which are a product's K."""

    format: Format
    rows: int
    columns: int
    #: The planes that are in a backend's own order, by name.
    orders: tuple[tuple[str, PlaneOrder], ...] = ()

    def __post_init__(self) -> None:
        if not (0 <= self.rows <= MAX_SIDE and 0 <= self.columns <= MAX_SIDE):
            raise InvalidInput(
                f"a packed matrix has up to {MAX_SIDE:,} rows and columns, not {self.rows} by {self.columns}"
            )
        for name, (rows, columns, axes) in self.orders:
            if name not in (contents := self._contents()):
                raise InvalidInput(f"{self.format} has no plane {name!r}, only {listed(contents)}")
            sizes = (*rows, *columns)
            if sorted(axes) != list(range(len(sizes) + 2)) or min(sizes, default=1) < 1:
                raise InvalidInput(f"the order of {name} needs positive sizes, and each of its axes once")
            if math.prod(sizes) * contents[name][0].bits % 8:
                raise InvalidInput(f"a tile of {name} must be a whole number of bytes")

    def _contents(self) -> dict[str, tuple[DType, tuple[int, int]]]:
        """A value is (code − zero point) · (scale · multiplier ÷ divisor), with each step in fp32."""
        format, shape = self.format, (self.rows, self.columns)
        scaling = format.scales[0]
        blocks = block_counts(shape, scaling.block) if scaling.block else (self.rows, 1)
        contents = {"codes": (format.element, shape), "scales": (scaling.dtype, blocks)}
        if format.zero_points:
            contents["zero_points"] = (DType.uint4, blocks)
        if len(format.scales) > 1:  # checkpoints have one or the other, and a reciprocal would be rounded
            contents["multiplier"] = contents["divisor"] = (DType.fp32, (1, 1))
        if format.permuted:  # column j of the other planes belongs at k = permutation[j]
            contents["permutation"] = (DType.int32, (1, self.columns))
        return contents

    @functools.cached_property
    def planes(self) -> Mapping[str, Plane]:
        """By name, in the order of their addresses."""
        planes, offset = {}, 0
        for name, (dtype, shape) in self._contents().items():
            row_bits = 8 * MAX_ALIGNMENT if name == "codes" else max(8, dtype.bits)
            order = dict(self.orders).get(name, PlaneOrder((), (row_bits // dtype.bits,), (0, 1, 2)))
            planes[name] = Plane(dtype, shape, order, offset)
            offset = planes[name].end
        return planes

    @property
    def block(self) -> Block:
        """The rows and columns that share a scale, which may be a whole row."""
        return self.format.scales[0].block or (1, max(self.columns, 1))

    @property
    def nbytes(self) -> int:
        return max(plane.end for plane in self.planes.values())

    @property
    def public(self) -> Packing:
        """The same matrix, with every plane row-major."""
        return self.in_order({})

    def in_order(self, orders: Mapping[str, PlaneOrder]) -> Packing:
        """The same matrix, with those planes in those orders and the rest row-major."""
        return replace(self, orders=tuple(sorted(orders.items())))

    @functools.cached_property
    def text(self) -> str:
        """All of it as a string, which is quick to look up, and which a tracer takes for a constant."""
        return json.dumps((spelling(self.format), self.rows, self.columns, self.orders))


@functools.lru_cache(maxsize=4096)
def parse_packing(text: str) -> Packing:
    format, rows, columns, orders = json.loads(text)
    packing = Packing(parse_format(format), rows, columns)
    return packing.in_order({name: PlaneOrder(*map(tuple, order)) for name, order in orders})


@dataclass(frozen=True, eq=False, repr=False)
class PackedBytes:
    """All that a call needs of a `gemm.Packed`."""

    #: uint8, as [..., packing.nbytes], in any kind of array. Nothing may write to it.
    data: Any
    packing: Packing
    is_transposed: bool = False
    #: `packing.text`, where a tracer can read it without running any code.
    text: str = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "text", self.packing.text)

    @property
    def T(self) -> PackedBytes:
        return PackedBytes(self.data, self.packing, not self.is_transposed)

    def beside(self, other: Any, backend: Any) -> PackedBytes:
        """The same matrix, in an array that can join `other`, which is the call's other factor."""
        return self
