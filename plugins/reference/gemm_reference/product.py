"""D = activation(alpha · (scaled A) @ (scaled B) + beta · C + bias), in NumPy."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from gemm import DType, Operand, OutOfMemory, Spec
from gemm.contract import Operands
from gemm.epilogue import GATES, Epilogue, epilogue_of
from gemm.spec import Block
from gemm.verification import dequantize, evaluate, round_to, row_ranges, widen

Array = NDArray[Any]
Blocks = tuple[Block | None, Block | None]

#: The operands whose rows groups divide.
_BY_ROW = ("a", "scale_a", "z_in", "z_out")
#: Sums that stay in the cache while K, or an epilogue, goes by.
_SUMS_AT_ONCE = 1 << 16
#: Elements of B that stay in the cache from their copy to their use, and a width that keeps BLAS busy.
_COPIED_AT_ONCE, _LEAST_COLUMNS = 1 << 17, 64
#: An alpha within this factor of 1 is ordinary: a sum leaves fp32's range only if its result nearly does.
_ORDINARY_ALPHA = 2.0**12


def run(spec: Spec, operands: Operands, stream: int) -> None:
    inputs = {slot: _view(op, getattr(operands, slot)) for slot, op in spec.operands.items() if slot != "d"}
    if operands.beta == 0:
        inputs.pop("c", None)
    d = spec.d.view(operands.d)
    try:
        with np.errstate(all="ignore"):  # overflow and NaN are results, as they are on a GPU
            _dequantize(spec, inputs)
            blocks = spec.block_a, _stack_halves(spec, inputs)
            if spec.rows:
                inputs["a"] = inputs["a"].take(
                    np.broadcast_to(inputs.pop("rows").ravel(), spec.m), -2, mode="clip"
                )
            of_groups = _multiply_ranges_of_k if spec.groups_along_k else _multiply_groups
            (of_groups if spec.offsets else _multiply)(spec, operands, inputs, d, blocks)
    except MemoryError as error:
        raise OutOfMemory(f"the host cannot hold this product's working copies: {error}") from None


def _dequantize(spec: Spec, inputs: dict[str, Array]) -> None:
    for slot, operand in spec.operands.items():
        if packing := operand.packing:
            shape = (*operand.layout.unbroadcast().batch, packing.rows, packing.columns)
            values = dequantize(inputs[slot], packing) if operand.layout.size else np.zeros(shape, np.float32)
            inputs[slot] = values if slot == "a" else values.swapaxes(-1, -2)


def _stack_halves(spec: Spec, inputs: dict[str, Array]) -> Block | None:
    """Put each up half that is an array of its own beside the gate's. It gives the block of B's scales."""
    block = spec.block_b
    if block and spec.scale_b_up:  # the gate's half may end within a block
        for slot in ("scale_b", "scale_b_up"):
            inputs[slot] = inputs[slot].repeat(block[1], -1)[..., : spec.n]
        block = (block[0], 1)
    for slot in ("b", "bias", "scale_b"):
        if f"{slot}_up" in inputs:
            inputs[slot] = np.concatenate([inputs[slot], inputs.pop(f"{slot}_up")], -1)
    return block


def _multiply_groups(
    spec: Spec, operands: Operands, inputs: dict[str, Array], d: Array, blocks: Blocks
) -> None:
    *groups, unused = row_ranges(inputs.pop("offsets"), spec.m)
    if spec.block_a:  # a group may start within a block
        inputs["scale_a"] = inputs["scale_a"].repeat(spec.block_a[0], -2)
    blocks = (spec.block_a and (1, spec.block_a[1]), blocks[1])
    for group, rows in enumerate(groups):
        own = {slot: x[0, rows] if slot in _BY_ROW else x[group % len(x)] for slot, x in inputs.items()}
        if rows.stop > rows.start:
            _multiply(spec, operands, own, d[0, rows], blocks)
    d[0, unused] = 0
    if spec.z_out:
        inputs["z_out"][0, unused] = 0


def _multiply_ranges_of_k(
    spec: Spec, operands: Operands, inputs: dict[str, Array], d: Array, blocks: Blocks
) -> None:
    for matrix, terms in zip(d, row_ranges(inputs["offsets"], spec.k), strict=False):
        _multiply(spec, operands, {"a": inputs["a"][0, :, terms], "b": inputs["b"][0, terms]}, matrix, blocks)


def _multiply(spec: Spec, operands: Operands, inputs: dict[str, Array], d: Array, blocks: Blocks) -> None:
    working = _working_type(spec, operands.alpha)

    if spec.a.dtype is DType.int8 and not any(blocks):
        # fp64 holds every sum of int8 products exactly, and BLAS is far faster than NumPy's integer loop.
        z = widen(inputs["a"]) @ widen(inputs["b"])
        if spec.d.dtype.is_integer:
            d[...] = z
            return
        z = z.astype(working) * inputs.get("scale_a", 1) * inputs.get("scale_b", 1)
    else:
        a = _scaled(widen(inputs["a"], working), inputs.get("scale_a"), blocks[0])
        b = _scaled(widen(inputs["b"], working), inputs.get("scale_b"), blocks[1])
        in_place = d.dtype == working and spec.d.layout.order == "r" and "c" not in inputs
        in_place = in_place and not spec.pairs_columns
        z = _in_order_of_k(a, b) if spec.batch_invariant else _by_blas(a, b, d if in_place else None)

    # The scales are in z already, and an alpha of 1 would only cost a pass.
    terms: dict[str, Any] = {slot: widen(inputs[slot], working) for slot in ("c", "bias") if slot in inputs}
    terms |= {"alpha": working(operands.alpha)} if operands.alpha != 1 else {}
    terms |= {slot: inputs[slot] for slot in ("z_in", "z_out") if slot in inputs}
    if terms or spec.activation:
        variables = {"sum": z, "beta": working(operands.beta), **terms}
        _finish(spec, epilogue_of(frozenset(terms), spec.activation), variables, d)
    elif z is not d:
        d[...] = round_to(z, spec.d.dtype)


def _finish(spec: Spec, epilogue: Epilogue, variables: dict[str, Any], d: Array) -> None:
    """Each step of an epilogue is a pass over its rows, so they are taken a cacheful at a time."""
    for rows in _bands(d):
        own = {name: x[..., rows, :] if x.ndim and x.shape[-2] > 1 else x for name, x in variables.items()}
        z, outputs = evaluate(epilogue.linear, own), [d[..., rows, :]]
        if spec.z_in:
            arguments = {"upstream": z, **_halves(widen(own["z_in"], z.dtype))}
            outputs = np.split(outputs[0], 2, -1)
        else:
            arguments = _halves(z) if spec.activation in GATES else {"z": z}
            outputs += np.split(own["z_out"], 2, -1) if spec.z_out else []
        for output, formula in zip(outputs, epilogue.outputs, strict=True):
            output[...] = round_to(evaluate(formula, arguments), d.dtype)


def _halves(z: Array) -> dict[str, Array]:
    return dict(zip(("z", "up"), np.split(z, 2, -1), strict=True))


def _bands(z: Array) -> list[slice]:
    height = max(1, _SUMS_AT_ONCE * z.shape[-2] // z.size)
    return [slice(top, top + height) for top in range(0, z.shape[-2], height)]


def _working_type(spec: Spec, alpha: float) -> Any:
    """A scaled operand, or a sum before alpha, may leave fp32's range although the result does not."""
    far_from_one = alpha != 0 and not 1 / _ORDINARY_ALPHA <= abs(alpha) <= _ORDINARY_ALPHA
    sum_may_leave = far_from_one and (spec.a.dtype in (DType.bf16, DType.fp32) or spec.formats.is_packed)
    wide = spec.a.dtype is DType.fp64 or spec.is_scaled or sum_may_leave
    return np.float64 if wide else np.float32


def _by_blas(a: Array, b: Array, out: Array | None) -> Array:
    """a @ b. A weight that is mapped from a file may not be aligned to its own elements, as BLAS needs.

    NumPy would copy and transpose all of it. Here it is copied as it lies, a cacheful of columns at a time.
    """
    a = a if a.flags.aligned else a.copy("K")
    if b.flags.aligned:
        return cast(Array, np.matmul(a, b, out=out))
    z = np.empty(_product_shape(a, b), a.dtype) if out is None else out
    width = max(a.shape[-2], _COPIED_AT_ONCE * b.shape[-1] // b.size, _LEAST_COLUMNS)
    for columns in (slice(left, left + width) for left in range(0, b.shape[-1], width)):
        np.matmul(a, b[..., columns].copy("K"), out=z[..., columns])
    return z


def _product_shape(a: Array, b: Array) -> tuple[int, ...]:
    return (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])


def _in_order_of_k(a: Array, b: Array) -> Array:
    """a @ b, one term at a time. BLAS picks its order by the shape, so a row's bits would depend on M."""
    b = np.ascontiguousarray(b)
    z = np.zeros(_product_shape(a, b), a.dtype)
    for band in _bands(z):
        sums, rows = z[..., band, :], a[..., band, :]
        for k in range(a.shape[-1]):
            sums += rows[..., k, None] * b[..., None, k, :]
    return z


def _view(operand: Operand, address: int) -> Array:
    """A batch that shares one matrix keeps one, so that it is converted once. NumPy broadcasts it again."""
    return replace(operand, layout=operand.layout.unbroadcast()).view(address)


def _scaled(matrix: Array, scale: Array | None, block: Block | None) -> Array:
    if scale is not None and block:
        rows, columns = (np.arange(size) // side for size, side in zip(matrix.shape[-2:], block, strict=True))
        scale = scale.take(rows, -2).take(columns, -1)
    scaled: Array = matrix if scale is None else matrix * scale
    # BLAS needs whole rows or whole columns, and NumPy before 2.3 falls back on a slow loop without them.
    return scaled if scaled.itemsize in scaled.strides[-2:] else np.ascontiguousarray(scaled)
