"""How an operand's values are stored, and which formats make a product."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gemm.dtypes import INPUTS, OUTPUTS, DType
from gemm.errors import InvalidInput

#: The flags of a `Format`, which only int4 may have.
TRAITS = ("zero_points", "permuted")

#: Rows and columns.
Block = tuple[int, int]


@dataclass(frozen=True)
class Scale:
    """fp32 scales, one for each `block` of (rows, columns) of an operand."""

    array: Any
    block: Block

    def __post_init__(self) -> None:
        block = tuple(self.block) if isinstance(self.block, (tuple, list)) else ()
        if len(block) != 2 or not all(isinstance(side, (int, np.integer)) and side > 0 for side in block):
            raise InvalidInput(f"a block is two positive sizes, such as (1, 128), not {self.block!r}")
        object.__setattr__(self, "block", (int(block[0]), int(block[1])))


class Scaling(NamedTuple):
    """One level of an operand's scales."""

    dtype: DType
    #: None if each scale covers all of K.
    block: Block | None = None


class Format(NamedTuple):
    """A value is its element times one scale from each level. The finest level comes first."""

    element: DType
    scales: tuple[Scaling, ...] = ()
    #: One of `PACKED`, for a matrix whose elements and scales share one array. Its blocks are of [rows, K].
    name: str = ""
    #: Whether each block has a number that is taken from its elements. Without one, int4's is 8.
    zero_points: bool = False
    #: Whether the blocks run along a permutation of K, as GPTQ's act-order makes them.
    permuted: bool = False

    @property
    def traits(self) -> list[str]:
        """Those that it has. Each is also a feature that a backend declares."""
        return [trait for trait in TRAITS if getattr(self, trait)]

    def __str__(self) -> str:
        if self.name:
            return self.name
        levels = (f" in blocks of {level.block}" if level.block else " with scales" for level in self.scales)
        return f"{self.element}{''.join(levels)}"


#: The packed formats, each as `pack` makes it by default.
PACKED = {
    name: Format(element, scales, name)
    for name, element, scales in (
        ("int4", DType.uint4, (Scaling(DType.bf16, (1, 128)),)),
        ("fp8", DType.e4m3, (Scaling(DType.fp32, (128, 128)),)),
        ("mxfp8", DType.e4m3, (Scaling(DType.e8m0, (1, 32)),)),
        ("mxfp4", DType.e2m1, (Scaling(DType.e8m0, (1, 32)),)),
        ("nvfp4", DType.e2m1, (Scaling(DType.e4m3, (1, 16)), Scaling(DType.fp32))),
    )
}
#: What can multiply a packed matrix, apart from another.
BESIDE_PACKED = (DType.fp16, DType.bf16, DType.fp32)

_GROUPS = ((1, 32), (1, 64), (1, 128), None)
#: The scales that a format may have in place of its default.
PACKED_SCALES = {
    **{name: format.scales[:1] for name, format in PACKED.items()},
    "int4": tuple(Scaling(dtype, block) for dtype in BESIDE_PACKED for block in _GROUPS),
    "fp8": tuple(Scaling(DType.fp32, block) for block in (*_GROUPS, (128, 128))),
}


def packed_format(
    name: str, scaling: Scaling | None = None, zero_points: bool = False, permuted: bool = False
) -> Format:
    """The format of that name, with `scaling` as its finest level."""
    if not isinstance(name, str) or name not in PACKED:
        raise InvalidInput(f"unknown format {name!r}; choose from {listed(PACKED)}")
    element, (default, *coarser) = PACKED[name].element, PACKED[name].scales
    scaling = scaling or default
    if scaling not in PACKED_SCALES[name]:
        blocks = dict.fromkeys(level.block or "a row" for level in PACKED_SCALES[name])
        raise InvalidInput(
            f"{name} has no {scaling.dtype} scales for blocks of {scaling.block or 'a row'}; "
            f"its blocks are {listed(blocks)}"
        )
    if (zero_points or permuted) and name != "int4":
        raise InvalidInput(f"only int4 has {'zero points' if zero_points else 'an order of K'}, not {name}")
    return Format(element, (scaling, *coarser), name, zero_points, permuted)


def spelling(format: Format) -> str:
    """All of a packed format as one word, such as "int4:bf16:1x128:zero_points"."""
    dtype, block = format.scales[0]
    return ":".join((format.name, dtype.name, f"{block[0]}x{block[1]}" if block else "row", *format.traits))


def parse_format(text: str) -> Format:
    """Read a `spelling`. Whatever it leaves out after the name is the default."""
    name, *words = text.split(":")
    dtype, block = packed_format(name).scales[0]
    for word in words:
        if word == "row" or re.fullmatch(r"[0-9]{1,9}x[0-9]{1,9}", word):
            rows, _, columns = word.partition("x")
            block = (int(rows), int(columns)) if columns else None
        elif word in DType.__members__:
            dtype = DType[word]
        elif word not in TRAITS:
            raise InvalidInput(
                f"cannot read {word!r} in {text}; a format's name may be followed by its scales' type, "
                "their block and its traits, as in int4:fp16:1x32:zero_points:permuted"
            )
    return packed_format(name, Scaling(dtype, block), *(trait in words for trait in TRAITS))


class Formats(NamedTuple):
    """Those of a product's factors and of its result."""

    a: Format
    b: Format
    d: Format

    def __str__(self) -> str:
        return f"{self.a} times {self.b} to {self.d}"

    @property
    def features(self) -> set[str]:
        a, b, _ = self
        used = {"block_scale" if level.block else "scale" for x in (a, b) if not x.name for level in x.scales}
        used |= {*a.traits, *b.traits}
        return used if a.element is b.element or self.is_packed else used | {"mixed_fp8"}

    @property
    def is_packed(self) -> bool:
        return bool(self.a.name or self.b.name)

    @property
    def pair(self) -> tuple[str, str]:
        """The names of the factors' packed formats, or else of their types."""
        return self.a.name or self.a.element.name, self.b.name or self.b.element.name

    def check(self) -> None:
        """Refuse those for which gemm defines no product, whichever backend is asked."""
        a, b, d = self.a.element, self.b.element, self.d.element
        for name, factor in (("a", self.a), ("b", self.b)):
            if factor.name:
                continue
            if self.is_packed and factor.element not in BESIDE_PACKED:
                raise InvalidInput(
                    f"{name} is {factor.element}; beside a packed matrix it must be one of "
                    f"{listed(BESIDE_PACKED)}, or packed too"
                )
            if self.is_packed and any(level.block for level in factor.scales):
                raise InvalidInput(f"beside a packed matrix, scale_{name} has no blocks; pack {name} instead")
            if factor.element not in INPUTS:
                known = listed(INPUTS)
                raise InvalidInput(f"{name}: {factor.element} is not an input type; gemm multiplies {known}")
            for level in factor.scales:
                if level.dtype is not DType.fp32:
                    raise InvalidInput(f"scale_{name} is {level.dtype}; scales are fp32, bf16, fp16 or e8m0")
        if a is not b and not (a.is_fp8 and b.is_fp8) and not self.is_packed:
            raise InvalidInput(f"a is {a} and b is {b}; convert one, since only FP8 types may mix")
        if d not in OUTPUTS:
            raise InvalidInput(f"{d} is not an output type; choose from {listed(OUTPUTS)}")
        if d.is_integer and a is not DType.int8:
            raise InvalidInput(f"an {d} output needs int8 inputs, not {a}")
        if d is DType.fp64 and a is not DType.fp64:
            raise InvalidInput(f"{a} is summed in 32 bits, so an fp64 output would mislead; ask for fp32")


def block_counts(shape: tuple[int, int], block: Block) -> tuple[int, int]:
    """How many blocks cover a matrix, down and across."""
    return -(-shape[0] // block[0]), -(-shape[1] // block[1])


def listed(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))
