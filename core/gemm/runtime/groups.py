"""Checking the shapes of a grouped call, whose spec is a batch with a matrix for each group."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from gemm.errors import InvalidInput
from gemm.layout import Layout
from gemm.operands import Groups, Operand
from gemm.runtime.call import Options
from gemm.runtime.shapes import ALL_SCALES, BIASES, Shaped, column_counts, output_of, own_columns, plain_spec


def grouped_spec(given: dict[str, Operand], options: Options) -> Shaped:
    if "rows" in given:
        return _gathered(given, options)
    is_along_k = len(given["a"].layout.shape) == len(given["b"].layout.shape) == 2
    return _along_k(given, options) if is_along_k else _along_m(given, options)


def _along_m(given: dict[str, Operand], options: Options) -> Shaped:
    """Each group's product with all of A, as a batch whose matrices share one D."""
    shapes = {slot: operand.layout.shape for slot, operand in given.items()}
    a, b = shapes["a"], shapes["b"]
    if len(a) != 2 or len(b) != 3 or not b[0]:
        raise InvalidInput(
            f"groups need a as [M, K], and b as [G, K, N] with G ≥ 1 or as [K, N], not shapes {a} and {b}"
        )
    groups, (sum_columns, d_columns) = b[0], column_counts(given, options, b[2])
    if shapes["offsets"] != (groups,):
        raise InvalidInput(f"offsets has shape {shapes['offsets']}; give one end for each of {groups} groups")
    if "c" in given:
        raise InvalidInput("a grouped product takes no c")
    biases = {name: own_columns(name, given, sum_columns) for name in BIASES if name in given}
    for name, n in biases.items():
        if shapes[name] not in ((n,), (groups, n)):
            raise InvalidInput(f"{name} has shape {shapes[name]}, and should have {(groups, n)} or {(n,)}")

    def as_matrices(slot: str) -> Layout:
        """A first axis counts groups."""
        layout = given[slot].layout
        return layout.with_axis(1).with_axis(1) if len(layout.shape) == 1 else layout.with_axis(-2)

    d = output_of(given, options, (a[0], d_columns))
    batch = {slot: operand for slot, operand in given.items() if slot not in (*biases, "offsets")} | {"d": d}
    for name in batch.keys() & ("d", "z_in", "z_out"):
        layout = batch[name].layout
        batch[name] = replace(batch[name], layout=layout.broadcast_to((groups, *layout.shape)))
    for role in (role for role in ALL_SCALES if role.name in given):
        name, scale, n = role.name, shapes[role.name], own_columns(role.name, given, sum_columns)
        if Groups(groups).divides(role):
            if len(scale) > 2:
                raise InvalidInput(f"{name} has shape {scale}, and {role.factor} has only two axes")
        elif not getattr(options, role.block) and 0 < len(scale) < 3:
            if scale[0] not in (1, groups) or scale[1:] not in ((), (1,), (n,)):
                raise InvalidInput(
                    f"{name} has shape {scale}; give one value, or {(groups,)} or {(groups, n)}"
                )
            batch[name] = replace(given[name], layout=as_matrices(name))
    rest: dict[str, Any] = {"offsets": replace(given["offsets"], layout=as_matrices("offsets"))}
    for name, n in biases.items():
        rest[name] = replace(
            given[name], layout=given[name].layout.with_axis(-2).broadcast_to((groups, 1, n))
        )
    spec, _ = plain_spec(batch, options)
    return replace(spec, **rest), d.layout.shape


def _gathered(given: dict[str, Operand], options: Options) -> Shaped:
    """The grouped product of an A that has a row for each index."""
    a, rows = given["a"], given["rows"]
    if "offsets" not in given or [len(given[x].layout.shape) for x in ("a", "b", "rows")] != [2, 3, 1]:
        raise InvalidInput("rows is a vector, and goes with offsets, a as [T, K] and b as [G, K, N]")
    (m,), others = rows.layout.shape, {name: x for name, x in given.items() if name != "rows"}
    spec, result_shape = _along_m(
        others | {"a": Operand(a.dtype, Layout.dense((m, a.layout.columns)))}, options
    )
    batch = spec.batch
    a = replace(a, layout=a.layout.broadcast_to((*batch, *a.layout.shape)))
    rows = replace(rows, layout=rows.layout.with_axis(1).broadcast_to((*batch, m, 1)))
    return replace(spec, a=a, rows=rows), result_shape


def _along_k(given: dict[str, Operand], options: Options) -> Shaped:
    """A batch whose matrices share A and B, and each have a D."""
    offsets = given["offsets"]
    if len(shape := offsets.layout.shape) != 1 or not shape[0]:
        raise InvalidInput(f"offsets has shape {shape}; give one end for each of G ≥ 1 groups")
    if extra := [name for name in given if name not in ("a", "b", "d", "offsets")]:
        raise InvalidInput(
            f"with b as [K, N], groups run along K and take no {extra[0]}; experts are [G, K, N]"
        )
    batch = {name: x for name, x in given.items() if name != "offsets"}
    plain_spec({name: batch[name] for name in "ab"}, options)  # its errors name the caller's shapes
    batch["a"] = replace(a := given["a"], layout=a.layout.broadcast_to((*shape, *a.layout.shape)))
    spec, result_shape = plain_spec(batch, options)
    offsets = replace(offsets, layout=offsets.layout.with_axis(1).with_axis(1))
    return replace(spec, offsets=offsets, groups_along_k=True), result_shape
