"""`cvt`: between integers and floating-point formats."""

from __future__ import annotations

from typing import Any

import numpy as np

from gemm_emulator.decoder import Form, instruction
from gemm_emulator.floats import F32, F64, TO_INTEGER, sticky_sum
from gemm_emulator.instructions.elementwise import Compute, Spread, assign, moving
from gemm_emulator.instructions.floating import format_of, rectify, saturate, take_rounding
from gemm_emulator.program import Action
from gemm_emulator.scalars import UNSIGNED, Array, Scalar, nibbles

_INTEGRAL = ("rni", "rzi", "rmi", "rpi")


@instruction("cvt")
def _convert(form: Form) -> Action:
    result, source = form.scalar(), form.scalar()
    is_pair = result.name.endswith("x2")
    packs = is_pair and not source.name.endswith("x2")
    target, *operands = form.expect(3 if packs else 2)
    destination = form.destination(target, result, wider=True)
    sources = [form.source(operand, source, wider=True) for operand in operands]
    register = UNSIGNED[form.size(destination)]

    if source.is_integer and result.is_integer and not form.flag("sat"):

        def resize(a: Array) -> Array:
            return a.astype(source.dtype, copy=False).astype(result.dtype, copy=False).astype(register)

        return assign(form, destination, sources, resize, moving(resize, 1))

    read = _reader(form, source, result)
    write = _to_integer(result) if result.is_integer else _to_float(form, result)

    def pack(high: Array, low: Array) -> Array:
        return _pair(result, write(read(high)), write(read(low))).astype(register)

    def convert(a: Array) -> Array:
        bits: Array = write(read(a))
        return (_pair(result, bits[1::2], bits[::2]) if is_pair else bits).astype(register, copy=False)

    if packs:
        return assign(form, destination, sources, pack, _spread_pair(result, register))
    return assign(form, destination, sources, convert)


def _pair(result: Scalar, high: Array, low: Array) -> Array:
    pair: Array = high.astype(result.dtype) << result.bits // 2 | low
    return pair


def _spread_pair(result: Scalar, register: np.dtype[Any]) -> Spread:
    half = result.dtype.type((1 << result.bits // 2) - 1)
    return lambda _, taints: _pair(result, *(half * (taint != 0) for taint in taints)).astype(register)


def _reader(form: Form, source: Scalar, result: Scalar) -> Compute:
    """From a register to its values."""
    if source.is_integer:
        if result.is_integer:
            return lambda a: a.astype(source.dtype).astype(object)
        if source.size < 8 or format_of(result) is F64:
            return lambda a: a.astype(source.dtype).astype(np.float64)

        def sticky(a: Array) -> Array:
            low = a & np.uint64(0xFFFFFFFF)
            return sticky_sum((a - low).view(source.dtype).astype(np.float64), low.astype(np.float64))

        return sticky

    # `.ftz` applies to whichever side is fp32.
    number, flushes = format_of(source), "f32" in (source.name, result.name) and form.flag("ftz")
    integral = form.need(*_INTEGRAL) if result.is_integer else form.take(*_INTEGRAL)
    element = UNSIGNED[number.dtype.itemsize]

    def read(a: Array) -> Array:
        codes = a.astype(source.dtype, copy=False).view(element)
        values = number.widen(nibbles(codes) if source.name == "e2m1x2" else codes)
        if flushes:
            values = F32.flush(values)
        return TO_INTEGER[integral[:2]](values) if integral else values

    if result.is_integer:
        form.flag("sat")  # Such a conversion always saturates.
    return read


def _to_integer(result: Scalar) -> Compute:
    limits = np.iinfo(result.dtype)

    def write(values: Array) -> Array:
        if values.dtype == object:
            return np.asarray(np.clip(values, limits.min, limits.max).astype(result.dtype))
        # NaN becomes 0, except from or to 64 bits, where it becomes the top bit alone.
        invalid = np.array(1 << result.bits - 1 if 8 in (result.size, values.itemsize) else 0, np.uint64)
        values = values.astype(np.float64)
        inside = np.where(values >= limits.max, 0, np.maximum(values, limits.min)).astype(result.dtype)
        clamped = np.where(values >= limits.max, result.dtype.type(limits.max), inside)
        return np.where(values != values, invalid.astype(result.dtype), clamped)

    return write


def _to_float(form: Form, result: Scalar) -> Compute:
    number = format_of(result)
    rounding = take_rounding(form, number, "rna")
    finite = form.flag("satfinite")
    finish = saturate if form.flag("sat") else rectify if form.flag("relu") else None
    return lambda values: number.narrow(finish(values) if finish else values, rounding, finite=finite)
