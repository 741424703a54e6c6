"""The operands of a product, as one table. Whatever treats them in turn is derived from it.

A and B are the *factors*, and C and the bias the *addends*. An operand's name is also called its *slot*.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gemm.dtypes import DType
from gemm.formats import Format
from gemm.layout import Layout
from gemm.packing import PackedBytes, Packing

#: An axis of the product, or None for one of size 1.
Axis = Literal["m", "n", "k", None]


class Role(NamedTuple):
    """The part that one operand plays."""

    #: Its field in a `Spec` and in `Operands`, and its keyword in a call.
    name: str
    argument: str
    #: Only a result is written.
    kind: Literal["factor", "result", "addend", "scale", "index", "saved"]
    #: What its rows and its columns run along. A scale of blocks has its factor's axes instead.
    axes: tuple[Axis, Axis]
    #: The role that it takes in Dᵀ = Bᵀ @ Aᵀ.
    partner: str
    #: For a scale: the factor that it scales, and the field that holds its block size.
    factor: str = ""
    block: str = ""

    def spans(self, axis: Axis) -> bool:
        return axis in ALL_ROLES[self.factor or self.name].axes


#: A call lists its arrays and their addresses in this order.
ROLES = {
    role.name: role
    for role in (
        Role("a", "a", "factor", ("m", "k"), partner="b"),
        Role("b", "b", "factor", ("k", "n"), partner="a"),
        Role("d", "out", "result", ("m", "n"), partner="d"),
        Role("c", "c", "addend", ("m", "n"), partner="c"),
        Role("bias", "bias", "addend", (None, "n"), partner="bias"),
        Role("scale_a", "scale_a", "scale", ("m", None), partner="scale_b", factor="a", block="block_a"),
        Role("scale_b", "scale_b", "scale", (None, "n"), partner="scale_a", factor="b", block="block_b"),
        Role("offsets", "offsets", "index", (None, None), partner="offsets"),
    )
}
#: Those that only a gated product has. `Spec` explains each.
GATE_ROLES = {
    role.name: role
    for role in (
        Role("b_up", "b_up", "factor", ("k", "n"), partner="b_up"),
        Role("bias_up", "bias_up", "addend", (None, "n"), partner="bias_up"),
        Role("scale_b_up", "scale_b_up", "scale", (None, "n"), "scale_b_up", factor="b", block="block_b"),
        Role("z_out", "z_out", "result", ("m", "n"), partner="z_out"),
        Role("z_in", "z_in", "saved", ("m", "n"), partner="z_in"),
    )
}
#: Only `gemm.torch` gives these. A call that has any lists them all, after the others.
FURTHER_ROLES = GATE_ROLES | {"rows": Role("rows", "rows", "index", ("m", None), partner="rows")}
ALL_ROLES = ROLES | FURTHER_ROLES
#: The operands whose up half may be an array of its own, with that array's name.
UPS = {name: f"{name}_up" for name in ROLES if f"{name}_up" in GATE_ROLES}
SLOTS = tuple(ALL_ROLES)
POSITIONS = {name: position for position, name in enumerate(SLOTS)}
ADDENDS, SCALES = ([role for role in ROLES.values() if role.kind == kind] for kind in ("addend", "scale"))


class Operands(NamedTuple):
    """One call's data: the address of each operand's first element (0 if absent), and the scalars.

    At `beta == 0`, C must not be read. D overlaps nothing else, except that it may be exactly C.
    """

    a: int
    b: int
    d: int
    c: int
    bias: int
    scale_a: int
    scale_b: int
    #: `Kernel.scratch_bytes` of uninitialised memory, aligned to 256 bytes, for this call alone.
    scratch: int
    alpha: float
    beta: float
    offsets: int = 0
    b_up: int = 0
    bias_up: int = 0
    scale_b_up: int = 0
    z_out: int = 0
    z_in: int = 0
    rows: int = 0


def taking_fields(run: Callable[[Operands, int], None]) -> Callable[[Sequence[Any], int], None]:
    """A kernel's `run`, for a caller that lists the fields of `Operands`."""
    return lambda fields, stream: run(Operands(*fields), stream)


@dataclass(frozen=True)
class Operand:
    """The type and layout of one array."""

    dtype: DType
    layout: Layout
    #: For a packed factor, where its bits lie. The layout then has the factor's shape, and its strides are
    #: the bytes from one matrix to the next, and zero within a matrix.
    packing: Packing | None = field(default=None, kw_only=True)

    @classmethod
    def packed(cls, packing: Packing, batch: tuple[int, ...] = ()) -> Operand:
        """Matrices of [rows, K], back to back."""
        strides = Layout.dense((*batch, packing.nbytes)).strides[:-1]
        layout = Layout((*batch, packing.rows, packing.columns), (*strides, 0, 0))
        return cls(packing.format.element, layout, packing=packing)

    @classmethod
    def factor(cls, name: str, format: Format, shape: tuple[int, ...]) -> Operand:
        """A packed "a" of [..., M, K], or a packed "b" of [..., K, N]."""
        if name == "a":
            return cls.packed(Packing(format, shape[-2], shape[-1]), shape[:-2])
        return cls.packed(Packing(format, shape[-1], shape[-2]), shape[:-2]).transposed()

    @property
    def stored(self) -> Operand:
        """The array in memory. For a packed factor that is uint8, as [..., packing.nbytes]."""
        if self.packing is None:
            return self
        shape, strides = (*self.layout.batch, self.packing.nbytes), (*self.layout.strides[:-2], 1)
        return Operand(DType.uint8, Layout(shape, strides))

    @property
    def nbytes(self) -> int:
        """Of its elements. A matrix that a batch shares counts once."""
        layout = self.layout.unbroadcast() if len(self.layout.shape) > 2 else self.layout
        if self.packing:
            return math.prod(layout.batch) * self.packing.nbytes
        return layout.size * self.dtype.itemsize

    @property
    def byte_strides(self) -> tuple[int, ...]:
        return tuple(stride * self.dtype.itemsize for stride in self.layout.strides)

    @property
    def byte_span(self) -> tuple[int, int]:
        """The lowest byte offset from the first element, and one past the highest."""
        if self.packing:
            return self.stored.byte_span
        low, high = self.layout.span
        return low * self.dtype.itemsize, high * self.dtype.itemsize

    def transposed(self) -> Operand:
        return Operand(self.dtype, self.layout.transposed(), packing=self.packing)

    def holding(self, array: Any, name: str) -> Any:
        """The argument `name` of a call, given the array that is `stored`."""
        return PackedBytes(array, self.packing, name != "a") if self.packing else array

    def repacked(self, packing: Packing) -> Operand:
        """A copy of a packed factor, in another order."""
        before = self.packing.nbytes if self.packing else 0
        strides = tuple(stride and stride // before * packing.nbytes for stride in self.layout.strides)
        return Operand(self.dtype, Layout(self.layout.shape, strides), packing=packing)

    def view(self, address: int) -> NDArray[Any]:
        """The operand at a host address, as a NumPy array that does not own its memory."""
        if self.packing:
            return self.stored.view(address)
        if self.layout.size == 0:
            return np.empty(self.layout.shape, self.dtype.numpy)
        interface = {
            "version": 3,
            "data": (address, False),
            "shape": self.layout.shape,
            "strides": self.byte_strides,
            "typestr": f"|V{self.dtype.itemsize}",
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface)).view(self.dtype.numpy)


@dataclass(frozen=True)
class Groups:
    """Consecutive ranges of one axis, whose ends are the operand `offsets`."""

    count: int
    axis: Axis = "m"

    def divides(self, role: Role) -> bool:
        """Whether each group takes its range of one matrix. Of any other operand, each has its own."""
        return role.spans(self.axis)


def row_ranges(offsets: NDArray[Any], rows: int) -> list[slice]:
    """Each group's rows, and last the rows that are in none, as `Spec` defines them for any offsets.

    For groups along K, these are the rows of B.
    """
    ends = np.maximum.accumulate(np.clip(offsets.reshape(-1), 0, rows)).tolist()
    return list(map(slice, [0, *ends], [*ends, rows]))
