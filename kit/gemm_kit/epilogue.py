"""The host's side of `epilogue.cuh`."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from gemm import DType, Operand, Spec
from gemm.epilogue import Epilogue
from gemm.spec import ROLES
from gemm_kit.expressions import as_cpp
from gemm_kit.families import by_family
from gemm_kit.halves import TransposedGate, half, half_addresses, output_addresses, outputs, partner
from gemm_kit.launch import Address, Scalar, Struct
from gemm_kit.program import HEADERS
from gemm_kit.schedule import batch_axes, check_count
from gemm_kit.structs import StructType

_TERMS = {name: role for name, role in ROLES.items() if role.kind in ("addend", "scale")}
_SCALES = [name for name, role in _TERMS.items() if role.kind == "scale"]
_STRIDED = StructType(HEADERS / "strided.cuh", "Strided")
_ARGUMENTS = {
    real: StructType(HEADERS / "epilogue.cuh", "FormulaArguments", Real=name)
    for real, name in ((np.float32, "float"), (np.float64, "double"))
}
_GATE = StructType(HEADERS / "epilogue.cuh", "GateArguments")


@dataclass(frozen=True)
class Product:
    """A spec, and where the call's data for each of its operands will be.

    A backend rewrites the caller's product into the one that its kernel sees: transposed, or with an operand
    in scratch memory.
    """

    spec: Spec
    addresses: Mapping[str, Address]
    #: False for a product that only makes partial sums, which alpha must not scale.
    applies_alpha: bool = True

    @classmethod
    def of(cls, spec: Spec) -> Product:
        return cls(spec, {slot: Address(slot) for slot in spec.operands})

    def transposed(self) -> Product:
        spec = TransposedGate.of(self.spec) if self.spec.pairs_columns else self.spec.transposed()
        return Product(spec, {partner(slot): at for slot, at in self.addresses.items()}, self.applies_alpha)


def sum_type(spec: Spec) -> DType:
    return {DType.int8: DType.int32, DType.fp64: DType.fp64}.get(spec.a.dtype, DType.fp32)


def terms(spec: Spec) -> dict[str, Operand | None]:
    """The operands that the epilogue reads, or a half of each. Block scales are the mainloop's."""
    return {
        slot: None if getattr(spec, role.block, None) or not getattr(spec, slot) else half(spec, slot)
        for slot, role in _TERMS.items()
    }


def epilogue_parameters(spec: Spec, in_pairs: bool = True, swapped: bool = False) -> dict[str, object]:
    """`in_pairs` is false if a pair may start at an odd column, as it does under `write_one`.

    `swapped` says that `spec` is the transpose of the caller's, whose order of scaling is then kept.
    """
    return dict(_parameters(spec, in_pairs, swapped))


@by_family
def _parameters(spec: Spec, in_pairs: bool, swapped: bool) -> Mapping[str, object]:
    real = DType.fp64 if sum_type(spec) is DType.fp64 else DType.fp32
    swaps_scales = swapped and all(terms(spec)[slot] for slot in _SCALES)
    return {
        "GEMM_SUM": sum_type(spec),
        "GEMM_OUTPUT": spec.d.dtype,
        "GEMM_OUTPUT_PAIRED": in_pairs and all(map(_is_paired, outputs(spec))),
        "GEMM_HALVES": spec.halves,
        "GEMM_OUTPUTS": len(spec.epilogue.outputs),
        "GEMM_Z_IN": _term("z_in", spec.z_in and half(spec, "z_in"), in_pairs),
        **_formulas(spec.epilogue, real, swaps_scales),
        **{f"GEMM_{slot.upper()}": _term(slot, term, in_pairs) for slot, term in terms(spec).items()},
    }


def epilogue_arguments(product: Product) -> Struct:
    spec = product.spec
    real = np.float64 if sum_type(spec) is DType.fp64 else np.float32
    formula = _ARGUMENTS[real](
        d=strided_argument(spec.d, product.addresses["d"]),
        **{slot: strided_argument(term, product.addresses.get(slot)) for slot, term in terms(spec).items()},
        m=check_count("M", spec.m),
        n=check_count("N", spec.n),
        alpha=Scalar("alpha", real) if product.applies_alpha else 1,
        beta=Scalar("beta", real) if spec.c else 0,
    )
    fields = (formula, _gate_arguments(product)) if spec.pairs_columns else formula.fields
    return Struct(fields, "EpilogueArguments")


def _gate_arguments(product: Product) -> Struct:
    spec, addresses = product.spec, product.addresses
    present = terms(spec) | {"z_in": spec.z_in}
    ups = {slot: half_addresses(spec, addresses, slot)[-1] for slot, term in present.items() if term}
    _, *further = map(strided_argument, outputs(spec), output_addresses(spec, addresses))
    return _GATE(
        further=[*further, _absent(), _absent()][:2],
        z_in=strided_argument(spec.z_in, addresses.get("z_in")),
        **{f"{slot}_up": ups.get(slot) for slot in ("c", "bias", "scale_b", "z_in")},
    )


@functools.cache
def _formulas(epilogue: Epilogue, real: DType, swaps_scales: bool) -> Mapping[str, str]:
    other = {slot: ROLES[slot].partner for slot in _SCALES} if swaps_scales else {}
    loads = {slot: f"load({other.get(slot, slot)}, down, right)" for slot in (*_SCALES, "bias")}
    # In fp64, the inexact functions are the compiler's own, which branch on their argument.
    functions_branch = real is DType.fp64 and any(function.roundings for function in epilogue.functions)
    return {
        "GEMM_LINEAR": as_cpp(epilogue.linear, real, loads | {"c": "load_c(c, down, right)"}),
        "GEMM_FUNCTIONS_BRANCH": str(int(functions_branch)),
        "GEMM_ACTIVATION": ", ".join(as_cpp(output, real, {}) for output in epilogue.outputs),
    }


def _is_paired(operand: Operand) -> bool:
    layout, pair_bytes = operand.layout, 2 * operand.dtype.itemsize
    *outer_strides, column_stride = layout.strides
    is_even = all(count % 2 == 0 for count in (layout.columns, *outer_strides))
    return column_stride == 1 and is_even and layout.alignment >= pair_bytes


def _term(slot: str, operand: Operand | None, in_pairs: bool) -> str:
    if operand is None:
        return "Term<Absent, false, AlongRow::constant>"
    *_, row_stride, column_stride = operand.layout.strides
    along_row = (
        "constant" if column_stride == 0 else "paired" if in_pairs and _is_paired(operand) else "strided"
    )
    # C always has its rows checked, since that is also how it goes unread at beta = 0.
    varies_by_row = slot == "c" or row_stride != 0
    return f"Term<{operand.dtype}, {str(varies_by_row).lower()}, AlongRow::{along_row}>"


def strided_argument(operand: Operand | None, address: Address | None) -> Struct:
    """A `Strided`, which is all zeros for an operand that is absent."""
    return _strided(operand.layout.strides, address) if operand else _absent()


@functools.cache
def _absent() -> Struct:
    return _strided((0, 0), None)


@functools.lru_cache(maxsize=256)
def _strided(strides: tuple[int, ...], address: Address | None) -> Struct:
    *batch, row_stride, column_stride = strides
    return _STRIDED(
        data=address,
        batch_strides=batch_axes(tuple(batch), 0),
        row_stride=row_stride,
        column_stride=column_stride,
    )
