"""Checking the shapes of a call that has no groups, and broadcasting its operands to one batch."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from gemm.dtypes import DType
from gemm.epilogue import GATES
from gemm.errors import InvalidInput
from gemm.formats import Block
from gemm.layout import Layout
from gemm.operands import ALL_ROLES, ROLES, SCALES, UPS, Axis, Operand, Role
from gemm.runtime.call import Options
from gemm.spec import Spec, matrix_shape, product_sizes

BIASES = ("bias", UPS["bias"])
ALL_SCALES = [role for role in ALL_ROLES.values() if role.kind == "scale"]

#: A spec, and the shape that the caller sees its result in.
Shaped = tuple[Spec, tuple[int, ...]]


def plain_spec(given: dict[str, Operand], options: Options) -> Shaped:
    """Vectors become matrices, as in `numpy.matmul`."""
    a, b = given["a"].layout, given["b"].layout
    b = b.transposed() if options.b_is_transposed else b
    if not a.shape or not b.shape:
        raise InvalidInput(f"a and b need at least one axis each, and have shapes {a.shape} and {b.shape}")
    mismatch = f"cannot multiply shapes {a.shape} and {b.shape}"
    a_is_vector, b_is_vector = len(a.shape) == 1, len(b.shape) == 1
    a, b = a.with_axis(0) if a_is_vector else a, b.with_axis(1) if b_is_vector else b
    m, n, k = a.rows, b.columns, a.columns
    if b.rows != k:
        hint = "; transpose b if it is a weight stored as [N, K]" if b.columns == k else ""
        raise InvalidInput(f"{mismatch}: a has {k} columns and b has {b.rows} rows{hint}")
    try:
        batch = np.broadcast_shapes(a.batch, b.batch) if a.batch and b.batch else a.batch or b.batch
    except ValueError:
        raise InvalidInput(f"{mismatch}: their batch axes do not broadcast") from None
    lines = (*batch, *(() if a_is_vector else (m,)))
    sum_columns, d_columns = column_counts(given, options, n)
    sums_shape = (*lines, *(() if b_is_vector else (sum_columns,)))
    result_shape = (*lines, *(() if b_is_vector else (d_columns,)))

    def as_matrices(result: Layout) -> Layout:
        result = result.with_axis(-1) if b_is_vector else result
        return result.with_axis(-2) if a_is_vector else result

    d = output_of(given, options, result_shape)
    layouts = {"a": a.broadcast_to((*batch, m, k)), "b": b.broadcast_to((*batch, k, n))}
    if c := given.get("c"):
        layouts["c"] = as_matrices(_fitted("c", c.layout, sums_shape))
    if up := given.get("b_up"):
        if up.layout.shape != (shape := given["b"].layout.shape):
            raise InvalidInput(f"b_up has shape {up.layout.shape}, and b has shape {shape}")
        turned = up.layout.transposed() if options.b_is_transposed else up.layout
        layouts["b_up"] = turned.broadcast_to((*batch, k, n))
    for name in given.keys() & ("z_in", "z_out"):
        if (shape := given[name].layout.shape) != (wanted := (*lines, max(sum_columns, d_columns))):
            raise InvalidInput(f"{name} has shape {shape}, and should have {wanted}")
        layouts[name] = as_matrices(given[name].layout)
    for name in (name for name in BIASES if name in given):
        shape, columns = given[name].layout.shape, own_columns(name, given, sum_columns)
        if shape not in ((columns,), (1, columns)):
            count = f"{'2N' if columns > d_columns else 'N'} = {columns}"
            raise InvalidInput(f"{name} has shape {shape}, and should have {count} elements")
        layouts[name] = given[name].layout.broadcast_to((*batch, 1, columns))
    for role in (role for role in ALL_SCALES if role.name in given):
        sizes = product_sizes(m, own_columns(role.name, given, sum_columns), k)
        layouts[role.name] = _scale(role, given[role.name].layout, batch, sizes, getattr(options, role.block))

    fields: dict[str, Any] = {
        slot: given[slot] if layout is given[slot].layout else replace(given[slot], layout=layout)
        for slot, layout in layouts.items()
    }
    spec = Spec(
        d=Operand(d.dtype, as_matrices(d.layout)),
        activation=options.activation,
        precision=options.precision,
        batch_invariant=bool(options.batch_invariant),
        **{role.block: getattr(options, role.block) for role in SCALES},
        **fields,
    )
    return spec, result_shape


def column_counts(given: dict[str, Operand], options: Options, n: int) -> tuple[int, int]:
    """How many columns the sums have, and how many the result has, if b has n."""
    if options.activation not in GATES:
        if named := [name for name in given if name not in ROLES]:
            raise InvalidInput(f"{named[0]} is for a gate: {', '.join(GATES)}")
        return n, n
    if len(given["b"].layout.shape) < 2:
        raise InvalidInput(f"{options.activation} needs b as a matrix [K, 2N], not as a vector")
    if "z_in" in given:
        return n, 2 * n
    if "b_up" in given:
        return 2 * n, n
    if n % 2:
        raise InvalidInput(
            f"{options.activation} needs b as [K, 2N], with the gate's columns first, and b has {n} columns"
        )
    return n, n // 2


def own_columns(name: str, given: dict[str, Operand], sum_columns: int) -> int:
    """Those of a bias or a scale, whose halves may be two arrays."""
    return sum_columns // 2 if name in UPS.values() or UPS.get(name) in given else sum_columns


def output_of(given: dict[str, Operand], options: Options, shape: tuple[int, ...]) -> Operand:
    out_dtype = None if options.out_dtype is None else DType.parse(options.out_dtype)
    out = given.get("d")
    if out is None:
        return Operand(
            out_dtype or given["b" if given["a"].packing else "a"].dtype.default_output, Layout.dense(shape)
        )
    if out.layout.shape != shape:
        raise InvalidInput(f"out has shape {out.layout.shape}, and the result has shape {shape}")
    if out_dtype not in (None, out.dtype):
        raise InvalidInput(f"out is {out.dtype}, and out_dtype asks for {out_dtype}")
    return out


def _fitted(name: str, layout: Layout, shape: tuple[int, ...]) -> Layout:
    try:
        return layout.broadcast_to(shape)
    except InvalidInput:
        raise InvalidInput(f"{name} has shape {layout.shape}, which does not broadcast to {shape}") from None


def _scale(
    role: Role, layout: Layout, batch: tuple[int, ...], sizes: dict[Axis, int], block: Block | None
) -> Layout:
    name, given, wanted = role.argument, layout.shape, matrix_shape(role, sizes, block)
    if block:
        if given[-2:] != wanted:
            matrix = matrix_shape(ROLES[role.factor], sizes)
            raise InvalidInput(
                f"{name} has shape {given}; blocks of {block} over a {matrix} matrix need {wanted}"
            )
        return _fitted(name, layout, (*batch, *wanted))
    if layout.size == 1:
        layout = Layout((), (), layout.alignment)
    elif len(given) == 1:
        layout = layout.with_axis(role.axes.index(None))
    try:
        return layout.broadcast_to((*batch, *wanted))
    except InvalidInput:
        each = f"{'row' if role.spans('m') else 'column'} of {role.factor}"
        raise InvalidInput(
            f"{name} has shape {given}; give one value, or one for each {each} as shape {wanted}, "
            "or name a block with gemm.Scale"
        ) from None
