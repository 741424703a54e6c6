"""Plain FP8 values with fp32 scales, by the operations of NumPy, PyTorch or JAX. This defines `quantize`."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np

from gemm.codec.decoding import LARGEST, NAN_CODES
from gemm.dtypes import FP32, DType
from gemm.errors import InvalidInput
from gemm.formats import Block, block_counts

#: Written ahead, since a compiler may make any number a symbol, which it cannot format.
_OUT_OF_RANGE = {
    target: "fp32 scales cannot restore x unless its largest magnitude is "
    f"from {FP32.least:.2g} up to {LARGEST[target] * FP32.most:.2g}"
    for target in (DType.e4m3, DType.e5m2)
}


def scaled(library: Any, x: Any, block: Block, target: DType, is_turned: bool = False) -> tuple[Any, Any]:
    """The values, which are column-major if `is_turned`, and the scales, in the order of `scales_lead`."""
    with np.errstate(all="ignore") if library is np else contextlib.nullcontext():
        if is_turned:
            values, scales = _by_rows(library, x.swapaxes(-1, -2), block[::-1], target)
            values, scales = values.swapaxes(-1, -2), scales.swapaxes(-1, -2)
        else:
            values, scales = _by_rows(library, x, block, target)
    if scales_lead(block):
        return values, library.moveaxis(_row_major(library, library.moveaxis(scales, -1, 0)), 0, -1)
    return values, _row_major(library, scales)


def scales_lead(block: Block) -> bool:
    """Whether the scales' last axis is their slowest. A batch's rows then fold into one matrix."""
    return block[0] <= block[1]


def _by_rows(library: Any, x: Any, block: Block, target: DType) -> tuple[Any, Any]:
    *batch, rows, columns = x.shape
    down, across = block_counts((rows, columns), block)
    height, width = max(1, min(block[0], rows)), max(1, min(block[1], columns))
    is_fp64 = DType.parse(x.dtype) is DType.fp64
    wide = x if is_fp64 else _cast(library, x, DType.fp32)
    if below := down * height - rows:
        wide = library.concatenate([wide, library.zeros_like(wide[..., :below, :])], axis=-2)
    if beside := across * width - columns:
        wide = library.concatenate([wide, library.zeros_like(wide[..., :beside])], axis=-1)
    blocks = wide.reshape(*batch, down, height, across, width)

    largest = LARGEST[target]
    is_finite = library.isfinite(blocks)
    peaks = library.amax(library.where(is_finite, abs(blocks), 0), (-3, -1))
    if is_fp64:
        _check_range(library, peaks, target)
    # Given a number as the divisor, a library may multiply by its rounded reciprocal.
    scales = library.clip(peaks / library.full_like(peaks, largest), FP32.least, None)
    scales = _cast(library, scales, DType.fp32)
    ratios = _cast(library, blocks / scales[..., None, :, None], DType.fp32)
    # e4m3 has no infinity, and libraries differ on what they put in its place.
    others = ratios if target is DType.e5m2 else float("nan")
    values = _cast(library, library.where(is_finite, library.clip(ratios, -largest, largest), others), target)
    if target is DType.e5m2:  # they also differ on which NaN they give
        codes = library.where(library.isnan(ratios), NAN_CODES[target], values.view(library.uint8))
        values = codes.view(values.dtype)
    values = values.reshape(*batch, down * height, across * width)[..., :rows, :columns]
    return _row_major(library, values), scales


def _check_range(library: Any, peaks: Any, target: DType) -> None:
    """One tiny block among ordinary ones merely underflows, so only the largest of all must be normal."""
    most, message = LARGEST[target] * FP32.most, _OUT_OF_RANGE[target]
    fits = (peaks <= most).all() & ((peaks >= FP32.least).any() | (peaks == 0).all())
    if library.__name__ == "torch" and library.compiler.is_compiling():
        library._assert_async(fits, message)
    elif not fits:
        raise InvalidInput(message)


def _cast(library: Any, x: Any, dtype: DType) -> Any:
    return x.to(getattr(library, dtype.value)) if library.__name__ == "torch" else x.astype(dtype.numpy)


def _row_major(library: Any, x: Any) -> Any:
    """A JAX array is never anything else."""
    return x.contiguous() if library.__name__ == "torch" else np.ascontiguousarray(x) if library is np else x
