"""Floating-point arithmetic. Approximate instructions give the correctly rounded result."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce

import numpy as np

from gemm_emulator.decoder import Form, instruction
from gemm_emulator.floats import F64, FORMATS, Format, fused_multiply_add, sticky_sum
from gemm_emulator.instructions.elementwise import Compute, elementwise
from gemm_emulator.program import Action
from gemm_emulator.scalars import Array, Scalar

FLOATS = ("f16", "f16x2", "bf16", "bf16x2", "f32", "f32x2", "f64")


def applies(form: Form) -> bool:
    return any(qualifier in FLOATS for qualifier in form.qualifiers)


def format_of(scalar: Scalar) -> Format:
    return FORMATS[scalar.name.removesuffix("x2")]


def take_rounding(form: Form, number: Format, *further: str) -> str:
    """Results are worked out in float64, so that format itself can only be rounded to nearest."""
    directed = () if number is F64 else ("rz", "rm", "rp", *further)
    return form.take("rn", *directed) or "rn"


def saturate(values: Array) -> Array:
    return np.where(values > 0, np.minimum(values, 1), 0).astype(values.dtype)


def rectify(values: Array) -> Array:
    return np.where(values <= 0, 0, values).astype(values.dtype)


def take_extreme(form: Form, name: str) -> Compute:
    """`min` or `max` of any number of operands, under the form's qualifiers."""
    is_min, signs, magnitudes = name == "min", form.flag("xorsign"), form.flag("abs")
    smaller, larger = (np.minimum, np.maximum) if form.flag("NaN") else (np.fmin, np.fmax)
    choose = smaller if is_min else larger

    def of_two(a: Array, b: Array) -> Array:
        # -0 counts as less than +0.
        return np.where(a == b, np.where(np.signbit(a) == is_min, a, b), choose(a, b))

    def extreme(*operands: Array) -> Array:
        result = reduce(of_two, map(np.abs, operands) if magnitudes else operands)
        return (
            np.where(np.signbit(operands[0]) ^ np.signbit(operands[1]), -result, result) if signs else result
        )

    return extreme


# On float64 operands that came from a narrower format, these lose nothing that a final rounding sees.
_WIDE: dict[str, tuple[int, Compute]] = {
    "add": (2, sticky_sum),
    "sub": (2, lambda a, b: sticky_sum(a, -b)),
    "mul": (2, np.multiply),
    "fma": (3, lambda a, b, c: sticky_sum(a * b, c)),
    "div": (2, np.divide),
    "rcp": (1, np.reciprocal),
    "sqrt": (1, np.sqrt),
    "rsqrt": (1, lambda a: 1 / np.sqrt(a)),
    "ex2": (1, np.exp2),
    "lg2": (1, np.log2),
    "sin": (1, np.sin),
    "cos": (1, np.cos),
    "tanh": (1, np.tanh),
    "abs": (1, np.abs),
    "neg": (1, np.negative),
}
# When rounding down, terms that cancel give -0. Negating twice gives just that.
_DOWNWARD: dict[str, Compute] = {
    "add": lambda a, b: -sticky_sum(-a, -b),
    "sub": lambda a, b: -sticky_sum(-a, b),
    "fma": lambda a, b, c: -sticky_sum(-a * b, -c),
}
_NATIVE: dict[str, Compute] = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide}


@instruction("fma", "rcp", "sqrt", "rsqrt", "ex2", "lg2", "sin", "cos", "tanh")
def arithmetic(form: Form) -> Action:
    name = "fma" if form.name == "mad" else form.name
    scalar = form.scalar(*FLOATS)
    number = format_of(scalar)
    rounding = take_rounding(form, number)
    form.take("approx", "full")
    flushes = form.flag("ftz")
    count, function = (
        (len(form.expect(3, 4)) - 1, take_extreme(form, name)) if name in ("min", "max") else _WIDE[name]
    )
    finish: Callable[[Array], Array] | None = saturate if form.flag("sat") else None
    if name == "fma" and form.flag("relu"):
        finish = rectify

    native = number.dtype.itemsize >= 4 and rounding == "rn" and name in _NATIVE
    if native:
        function = _NATIVE[name]
    elif number is F64 and name == "fma":
        function = fused_multiply_add
    elif rounding == "rm":
        function = _DOWNWARD.get(name, function)
    element = np.dtype(f"u{number.dtype.itemsize}")

    def compute(*operands: Array) -> Array:
        values = [number.widen(bits.view(element)) for bits in operands]
        if flushes:
            values = [number.flush(value) for value in values]
        result = function(*(values if native else [value.astype(np.float64) for value in values]))
        if flushes:
            result = number.flush(result)
        return number.narrow(finish(result) if finish else result, rounding).view(operands[0].dtype)

    return elementwise(form, scalar, [scalar] * count, compute)


@instruction("copysign")
def _copy_sign(form: Form) -> Action:
    scalar = form.scalar("f32", "f64")
    sign = scalar.dtype.type(1 << scalar.bits - 1)
    return elementwise(form, scalar, [scalar, scalar], lambda a, b: a & sign | b & ~sign)
