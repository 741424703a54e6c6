"""The spec contract: one product, described in full and without its data."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, Literal

from gemm.dtypes import DType
from gemm.epilogue import GATES, Activation, Epilogue, check_activation, epilogue_of
from gemm.errors import InvalidInput
from gemm.formats import Block, Format, Formats, Scaling, block_counts, listed
from gemm.layout import Layout, alignment_of
from gemm.operands import (
    ADDENDS,
    ALL_ROLES,
    FURTHER_ROLES,
    GATE_ROLES,
    ROLES,
    SCALES,
    SLOTS,
    UPS,
    Axis,
    Groups,
    Operand,
    Role,
)

__all__ = ["ALL_ROLES", "INT32_TERMS", "ROLES", "Block", "Operand", "Precision", "Spec"]

Precision = Literal["tf32", "fast"]

PRECISIONS: tuple[Precision, ...] = ("tf32", "fast")

#: The most products of int8 values whose sum int32 surely holds. The largest product is −128 · −128.
INT32_TERMS = (2**31 - 1) // 128**2
#: The refusal of an integer output from a product that has an epilogue.
INT32_EPILOGUE = (
    "int8 with a scale or an epilogue goes on in fp32, and needs a floating out_dtype such as fp32 or bf16"
)


@dataclass(frozen=True)
class Spec:
    """D = activation(alpha · (scale_a · A) @ (scale_b · B) + beta · C + bias).

    Every operand has the same batch axes, followed by two matrix axes, and broadcasts by strides of zero:

    - `a` is [m, k] and `b` is [k, n]; `d` and `c` are [m, n];
    - `bias` is [1, n], or [m, 1] in a transposed product;
    - `scale_a` is [m, 1] and `scale_b` is [1, n]. With `block_a` or `block_b`, a scale instead has one
      element for each block of its operand.

    With `offsets`, the product is grouped. There is one batch axis, along which `a` and `d` are broadcast,
    and matrix g computes only the rows from where group g - 1 ended up to `offsets[g]`. An offset below an
    earlier one, or above m, counts as that one. Rows that are in no group are set to zero.

    With `groups_along_k`, the offsets divide K in that way instead, and `a` and `b` are the broadcast ones.
    Matrix g of D is the sum over its group alone, whatever the other terms hold, and so is zero for an empty
    group. The epilogue is only alpha.

    A gate makes each element of D from two sums. `b`, `c`, `bias` and `scale_b` then have 2n columns: the
    gate's half, and then the up half. The core never transposes a gated product.

    A factor with a `packing` stands for its dequantised values. The packing's columns are K, so its rows are
    those of `a`, or the columns of `b`.

    alpha and beta are arguments of each call.
    """

    a: Operand
    b: Operand
    d: Operand
    c: Operand | None = None
    bias: Operand | None = None
    scale_a: Operand | None = None
    scale_b: Operand | None = None
    block_a: Block | None = None
    block_b: Block | None = None
    activation: Activation | None = None
    precision: Precision | None = None
    batch_invariant: bool = False
    #: int32, and [1, 1] for each group.
    offsets: Operand | None = None
    #: Up halves that are arrays of their own. `b`, `bias` or `scale_b` is then the gate's half alone, and has
    #: the same type, shape and strides. With `b_up` and no activation, D is the two halves side by side.
    b_up: Operand | None = None
    bias_up: Operand | None = None
    scale_b_up: Operand | None = None
    #: [m, 2n], of D's type. A gate also writes its two arguments here, for its gradient to read.
    z_out: Operand | None = None
    #: [m, 2n], of D's type. It makes the product, which is [m, n], the gradient of a gate's result. D is then
    #: [m, 2n]: the gradients of the gate's two arguments, whose values these are.
    z_in: Operand | None = None
    groups_along_k: bool = False
    #: int32, and [m, 1], for groups of rows. Row i of the product is then made from row `rows[i]` of `a`,
    #: which has at least one. An index that is out of range counts as the nearest that is in range.
    rows: Operand | None = None

    def __post_init__(self) -> None:
        self._check_gate()
        self._check_groups()
        self._check_shapes()
        self._check_packings()
        self._check_dtypes()
        self._check_options()

    def __hash__(self) -> int:
        """A plan looks its spec up many times, and this much tells most specs apart."""
        a, b = self.a.layout, self.b.layout
        return hash((a.shape, a.strides, b.shape, b.strides, self.a.dtype, self.d.dtype, self.activation))

    @cached_property
    def m(self) -> int:
        return self.d.layout.rows

    @cached_property
    def n(self) -> int:
        return self.d.layout.columns // self.halves_in("d")

    @cached_property
    def halves(self) -> int:
        """The sums that go into each element: two for a gate, and otherwise one."""
        return 2 if self.b_up or (self.activation in GATES and not self.z_in) else 1

    @cached_property
    def sum_columns(self) -> int:
        """Those of the product A @ B, in both halves."""
        return self.halves * self.n

    def halves_in(self, name: str) -> int:
        """How many runs of n columns lie side by side in an operand."""
        if name == "d":
            return 2 if self.z_in or (self.b_up and not self.activation) else 1
        if name in ("z_in", "z_out"):
            return 2
        is_alone = name in FURTHER_ROLES or (name in UPS and getattr(self, UPS[name]))
        return 1 if is_alone or not ROLES[name].spans("n") else self.halves

    @cached_property
    def k(self) -> int:
        return self.a.layout.columns

    @cached_property
    def batch(self) -> tuple[int, ...]:
        return self.d.layout.batch

    @property
    def groups(self) -> Groups | None:
        return Groups(math.prod(self.batch), "k" if self.groups_along_k else "m") if self.offsets else None

    @property
    def has_row_groups(self) -> bool:
        return self.offsets is not None and not self.groups_along_k

    @cached_property
    def formats(self) -> Formats:
        given = self.operands
        levels = {
            role.factor: (Scaling(given[role.name].dtype, getattr(self, role.block)),)
            for role in SCALES
            if role.name in given
        }
        return Formats(
            *(
                packing.format
                if (packing := given[name].packing)
                else Format(given[name].dtype, levels.get(name, ()))
                for name in Formats._fields
            )
        )

    @property
    def is_scaled(self) -> bool:
        return any(getattr(self, role.name) for role in SCALES)

    @cached_property
    def pairs_columns(self) -> bool:
        """Whether any operand has two halves."""
        return self.activation in GATES or self.b_up is not None

    @property
    def flops(self) -> int:
        return 2 * (1 if self.groups else math.prod(self.batch)) * self.m * self.sum_columns * self.k

    @cached_property
    def operands(self) -> Mapping[str, Operand]:
        """The operands that are present, by name."""
        return {slot: operand for slot in SLOTS if (operand := getattr(self, slot)) is not None}

    @cached_property
    def epilogue(self) -> Epilogue:
        """What turns a sum over K into an element of D. Scales of blocks are part of the sum."""
        roles = (
            *ADDENDS,
            *(scale for scale in SCALES if not getattr(self, scale.block)),
            *GATE_ROLES.values(),
        )
        terms = {role.name for role in roles if getattr(self, role.name)}
        return epilogue_of(frozenset({"alpha", *terms}), self.activation)

    @cached_property
    def features(self) -> frozenset[str]:
        """What a backend must declare in order to be given this spec."""
        used = {
            **{role.name: getattr(self, role.name) for role in ADDENDS},
            "batch_invariant": self.batch_invariant,
            "grouped": self.has_row_groups,
            "grouped_k": self.groups_along_k,
            "gathered": self.rows,
            "separate_up": self.b_up,
            "gate_gradient": self.z_in or self.z_out,
            "wide_int8": self.a.dtype is DType.int8 and self.k > INT32_TERMS,
        }
        named = self.formats.features | {name for name, present in used.items() if present}
        return frozenset(named | {name for name in (self.activation, self.precision) if name})

    @cached_property
    def family(self) -> Hashable:
        """The same object for specs that differ only in M, as the calls of one layer do.

        M is then above 1, and has the same common factor with 16. A is row-major, and D is too.
        What `transposed` makes of a family is a family too, whose members differ in N.
        """
        has_relatives = self.m > 1 and not self.rows and self.a.layout.order == self.d.layout.order == "r"
        if not has_relatives:
            return _family(self)
        fields = self._fields
        for name, operand in self.operands.items():
            if ALL_ROLES[name].spans("m"):
                layout = operand.layout
                others = (layout.batch, layout.columns, layout.strides, layout.alignment)
                fields[name] = (operand.dtype, operand.packing, *others)
        return _family((alignment_of(self.m), *fields.values()))

    def transposed(self) -> Spec:
        """Dᵀ = Bᵀ @ Aᵀ, over the same memory. A and B change places, with their scales.

        Groups of rows become groups of columns. The core never gives a backend such a spec.
        """
        if self.pairs_columns:
            raise InvalidInput("a gate pairs columns, so its product has no transpose")
        if self.rows:
            raise InvalidInput("a product that gathers rows has no transpose")
        changes: dict[str, Any] = dict.fromkeys(ROLES)
        changes |= {ROLES[name].partner: operand.transposed() for name, operand in self.operands.items()}
        for role in SCALES:
            block = getattr(self, role.block)
            changes[ROLES[role.partner].block] = block and block[::-1]
        changes |= {"m": self.n, "n": self.m, "family": _family((self.family, "transposed"))}
        return _unchecked(self._fields | changes)

    def with_layouts(self, layouts: dict[str, Layout]) -> Spec:
        changes: dict[str, Any] = {
            slot: replace(getattr(self, slot), layout=layout) for slot, layout in layouts.items()
        }
        return replace(self, **changes)

    @property
    def _fields(self) -> dict[str, Any]:
        attributes = vars(self)
        return {name: attributes[name] for name in self.__dataclass_fields__}

    def _check_gate(self) -> None:
        if (self.z_in or self.z_out) and self.activation not in GATES:
            raise InvalidInput(f"z_in and z_out are for a gate: {listed(GATES)}")
        if self.z_in and (self.z_out or self.b_up):
            raise InvalidInput("a gate's gradient takes neither z_out nor b_up")
        if self.b_up and self.activation not in (None, *GATES):
            raise InvalidInput(f"b_up is for a gate: {listed(GATES)}")
        for name, up_name in UPS.items():
            gate, up = getattr(self, name), getattr(self, up_name)
            if up and not (gate and self.b_up):
                raise InvalidInput(f"{up_name} needs {name} and b_up")
            if up and (up.dtype, up.layout.strides) != (gate.dtype, gate.layout.strides):
                raise InvalidInput(
                    f"{up_name} is {up.dtype} with strides {up.layout.strides}, and must be like {name}, "
                    f"which is {gate.dtype} with strides {gate.layout.strides}"
                )
        for name in ("z_in", "z_out"):
            if (z := getattr(self, name)) and z.dtype is not self.d.dtype:
                raise InvalidInput(f"{name} is {z.dtype}; it must have the output's type ({self.d.dtype})")

    def _check_groups(self) -> None:
        if (self.groups_along_k or self.rows) and not self.offsets:
            raise InvalidInput("groups_along_k and rows need offsets")
        if self.groups_along_k:
            given = [name for name in self.operands if name not in ("a", "b", "d", "offsets")]
            given += ["activation"] * bool(self.activation)
            given += ["packed factor"] * bool(self.a.packing or self.b.packing)
            if given:
                raise InvalidInput(f"a product with groups along K takes no {given[0]}")
        if self.rows and (self.scale_a or self.a.packing or not self.a.layout.rows):
            raise InvalidInput("rows needs an a that has at least one row, and is neither scaled nor packed")
        if self.rows and self.rows.dtype is not DType.int32:
            raise InvalidInput(f"rows is {self.rows.dtype}; it must be int32")

    def _check_shapes(self) -> None:
        if any(len(operand.layout.shape) < 2 for operand in self.operands.values()):
            raise InvalidInput("each operand of a spec has at least two axes")
        m, n, k, batch, is_paired = self.m, self.n, self.k, self.batch, self.pairs_columns
        for name, operand in self.operands.items():
            sizes = product_sizes(m, n * self.halves_in(name) if is_paired else n, k)
            rows, columns = matrix_shape(role := ALL_ROLES[name], sizes, getattr(self, role.block, None))
            rows = operand.layout.rows if name == "a" and self.rows else rows
            shape, wanted = operand.layout.shape, (*batch, rows, columns)
            is_transposed_bias = name == "bias" and not is_paired and shape == (*batch, m, 1)
            if shape != wanted and not is_transposed_bias:
                raise InvalidInput(f"{name} has shape {shape}, and should have {wanted}")

    def _check_packings(self) -> None:
        for name, operand in self.operands.items():
            if not (packing := operand.packing):
                continue
            if ALL_ROLES[name].kind != "factor":
                raise InvalidInput(f"only a factor can be packed, not {name}")
            sides = operand.layout.shape[-2:]
            if (packing.rows, packing.columns) != (sides if name == "a" else sides[::-1]):
                raise InvalidInput(f"{name} has shape {sides}, which is not that of its packing")
            if getattr(self, f"scale_{name}"):
                raise InvalidInput(f"{name} is packed, and has its own scales; leave scale_{name} off")
        if self.b_up and self.b_up.packing != self.b.packing:
            raise InvalidInput("b_up must be packed just as b is")

    def _check_dtypes(self) -> None:
        self.formats.check()
        d = self.d.dtype
        if d.is_integer and (self.activation or any(getattr(self, role.name) for role in ADDENDS + SCALES)):
            raise InvalidInput(INT32_EPILOGUE)
        for name in (role.name for role in ADDENDS):
            if (operand := getattr(self, name)) and operand.dtype not in (d, DType.fp32):
                raise InvalidInput(f"{name} is {operand.dtype}; it must have the output's type ({d}) or fp32")
        if self.offsets and self.offsets.dtype is not DType.int32:
            raise InvalidInput(f"offsets is {self.offsets.dtype}; it must be int32 or int64")

    def _check_options(self) -> None:
        check_activation(self.activation)
        if self.precision not in (None, *PRECISIONS):
            raise InvalidInput(f"unknown precision {self.precision!r}; choose from {listed(PRECISIONS)}")
        for dtype in (self.a.dtype, self.b.dtype):
            if self.precision == "tf32" and dtype is not DType.fp32:
                raise InvalidInput(f'precision="tf32" is for fp32 inputs, not {dtype}')
            if self.precision == "fast" and not dtype.is_fp8:
                raise InvalidInput(f'precision="fast" is for FP8 inputs, not {dtype}')
        if any(getattr(self, role.block) and not getattr(self, role.name) for role in SCALES):
            raise InvalidInput("a block size needs a scale to go with it")


def _unchecked(attributes: Mapping[str, Any]) -> Spec:
    """A spec that is known to be valid. `attributes` has its fields, and any cached properties that hold."""
    spec = object.__new__(Spec)
    vars(spec).update(attributes)
    return spec


@lru_cache(maxsize=4096)
def _family(description: Hashable) -> Hashable:
    """Stands for the description, and is quicker to hash."""
    return object()


def with_rows(spec: Spec, m: int) -> Spec:
    """The member of its family that has m rows. Only A and D may run along M. Nothing is worked out again."""
    assert min(m, spec.m) > 1
    assert alignment_of(m) == alignment_of(spec.m)
    changes = {}
    for name, operand in (("a", spec.a), ("d", spec.d)):
        layout = operand.layout
        shape = (*layout.batch, m, layout.columns)
        changes[name] = Operand(operand.dtype, Layout(shape, layout.strides, layout.alignment))
    known = {"m": m, "operands": {**spec.operands, **changes}, "family": spec.family}
    return _unchecked(vars(spec) | changes | known)


def product_sizes(m: int, n: int, k: int) -> dict[Axis, int]:
    return {"m": m, "n": n, "k": k, None: 1}


def matrix_shape(role: Role, sizes: dict[Axis, int], block: Block | None = None) -> tuple[int, int]:
    """An operand's rows and columns, in a product of these sizes."""
    down, across = ROLES[role.factor].axes if block else role.axes
    return block_counts((sizes[down], sizes[across]), block or (1, 1))
