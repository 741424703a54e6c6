"""Choosing a format's scales for some values, and rounding each value to the nearest code."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from gemm.codec.decoding import (
    FP32_MANTISSA_BITS,
    INT4_ZERO,
    LARGEST,
    NAN_CODES,
    from_blocks,
    in_blocks,
    spread,
    values_of,
)
from gemm.codec.operations import cast, divided, namespace, padded, reinterpreted
from gemm.codec.planes import join
from gemm.dtypes import FP32, DType
from gemm.errors import InvalidInput
from gemm.formats import Format, listed
from gemm.packing import Packing

_SOURCES = {dtype.value: dtype for dtype in (DType.fp16, DType.bf16, DType.fp32, DType.fp64)}
#: Among the axes of `in_blocks`.
_WITHIN_A_BLOCK = (-3, -1)
#: The largest element, and half the step below it. Clipping from here costs no more than rounding does.
_REACH = {DType.e2m1: 7.0, DType.e4m3: 464.0}
_LEAST_E4M3 = 2.0**-9
#: A larger stack is packed a matrix at a time, since each step makes a copy in fp32.
_ELEMENTS_AT_ONCE = 1 << 24


def checked_source(function: str, x: Any) -> DType:
    """The type of an array that `quantize` or `pack` is given, which must hold matrices of floats."""
    name = str(getattr(x.dtype, "name", x.dtype)).removeprefix("torch.")
    if name not in _SOURCES or x.ndim < 2:
        known = listed(_SOURCES.values())
        raise InvalidInput(f"{function} takes a matrix of {known}, not {name} of shape {tuple(x.shape)}")
    return _SOURCES[name]


def quantize_stack(matrices: Any, packing: Packing) -> Any:
    """`quantize`, in bounded memory."""
    if matrices.ndim == 2 or math.prod(matrices.shape) <= _ELEMENTS_AT_ONCE:
        return quantize(matrices, packing)
    return namespace(matrices).stack([quantize_stack(matrix, packing) for matrix in matrices])


def quantize(matrices: Any, packing: Packing) -> Any:
    """Floats [..., rows, columns] as bytes [..., nbytes]. A block with an infinity or a NaN is all NaN."""
    library, format = namespace(matrices), packing.format
    with np.errstate(all="ignore"):
        blocks = in_blocks(cast(matrices, DType.fp32), packing)
        is_finite = library.isfinite(blocks)
        planes = _ENCODERS[format.name](library.where(is_finite, blocks, 0), format)
    is_sound = is_finite.all(-1).all(-2)
    nan = library.full_like(planes["scales"], NAN_CODES.get(format.scales[0].dtype, float("nan")))
    planes["scales"] = library.where(is_sound, planes["scales"], nan)
    planes["codes"] = from_blocks(planes["codes"], packing)
    return join(planes, packing)


def _int4(blocks: Any, format: Format) -> dict[str, Any]:
    """The 16 codes span 15 steps: from a block's least value to its largest, or else evenly around zero."""
    library, planes = namespace(blocks), {}
    if format.zero_points:
        low = library.amin(blocks, _WITHIN_A_BLOCK).clip(None, 0)
        step = divided(library.amax(blocks, _WITHIN_A_BLOCK).clip(0, None), 15.0) - divided(low, 15.0)
    else:
        step = divided(_peaks(blocks), 7.5)
    planes["scales"] = _rounded_up(step.clip(FP32.least, None), format.scales[0].dtype)
    scales = cast(planes["scales"], DType.fp32)
    zeros = (-low / scales).round() if format.zero_points else library.full_like(scales, INT4_ZERO)
    planes["zero_points"] = cast(zeros, DType.uint8)
    planes["codes"] = cast(((blocks / spread(scales)).round() + spread(zeros)).clip(0, 15), DType.uint8)
    return planes


def _fp8(blocks: Any, format: Format) -> dict[str, Any]:
    scales = divided(_peaks(blocks), LARGEST[DType.e4m3]).clip(FP32.least, None)
    return {"codes": _codes(blocks / spread(scales), DType.e4m3), "scales": scales}


def _mx(blocks: Any, format: Format) -> dict[str, Any]:
    """The scale is the least power of two that brings the block within reach. e8m0 is an fp32's exponent."""
    bits = reinterpreted(divided(_peaks(blocks), _REACH[format.element]), DType.int32)
    scales = cast((bits >> FP32_MANTISSA_BITS) + 1, DType.uint8)
    return {"codes": _codes(blocks / spread(values_of(scales, DType.e8m0)), format.element), "scales": scales}


def _nvfp4(blocks: Any, format: Format) -> dict[str, Any]:
    """The matrix's divisor gives the largest scale to its largest block."""
    library, peaks = namespace(blocks), _peaks(blocks)
    at_least_one = padded(peaks, max(peaks.shape[-2], 1), max(peaks.shape[-1], 1))
    peak = library.amax(at_least_one, (-2, -1))[..., None, None]
    divisor = divided(LARGEST[DType.e2m1] * LARGEST[DType.e4m3], peak).clip(None, 2.0**126)
    divisor = library.where(peak > 0, divisor, 1)
    scales = _codes((divided(peaks, LARGEST[DType.e2m1]) * divisor).clip(_LEAST_E4M3, None), DType.e4m3)
    codes = _codes(blocks / spread(values_of(scales, DType.e4m3) / divisor), DType.e2m1)
    return {"codes": codes, "scales": scales, "multiplier": library.ones_like(divisor), "divisor": divisor}


_ENCODERS = {"int4": _int4, "fp8": _fp8, "mxfp8": _mx, "mxfp4": _mx, "nvfp4": _nvfp4}


def _peaks(blocks: Any) -> Any:
    return namespace(blocks).amax(abs(blocks), _WITHIN_A_BLOCK)


def _rounded_up(positive: Any, dtype: DType) -> Any:
    """A scale that was rounded down would clip its block, and by much where fp16 is subnormal."""
    library, nearest = namespace(positive), cast(positive, dtype)
    above = library.nextafter(nearest, library.full_like(nearest, float("inf")))
    return library.where(cast(nearest, DType.fp32) < positive, above, nearest)


def _codes(values: Any, element: DType) -> Any:
    """The nearest, with ties to even."""
    values = values.clip(-LARGEST[element], LARGEST[element])
    if element is DType.e4m3:
        return reinterpreted(cast(values, element), DType.uint8)
    # PyTorch has no cast to e2m1, whose steps are 0.5 up to 2, then 1 up to 4, and then 2.
    library, size = namespace(values), abs(values)
    from_two = library.where(size < 4, size.round() + 2, (size * 0.5).round() + 4)
    codes = library.where(size < 2, (size * 2).round(), from_two)
    return cast(codes, DType.uint8) | cast(library.signbit(values), DType.uint8) << 3
