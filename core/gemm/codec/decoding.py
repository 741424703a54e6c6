"""The values that a packed matrix stands for. Every product with one is defined on these."""

from __future__ import annotations

from typing import Any

import numpy as np

from gemm.codec.operations import (
    cast,
    columns_at,
    counted,
    looked_up,
    namespace,
    padded,
    reinterpreted,
    row_major,
)
from gemm.codec.planes import split
from gemm.dtypes import DType
from gemm.packing import Packing

#: The code of zero, where int4 has no zero points.
INT4_ZERO = 8
LARGEST = {DType.e2m1: 6.0, DType.e4m3: 448.0, DType.e5m2: 57344.0}
#: The code that gemm writes for a NaN. e2m1 has none.
NAN_CODES = {DType.e4m3: 0x7F, DType.e5m2: 0x7F, DType.e8m0: 0xFF}
FP32_MANTISSA_BITS = 23

#: The bits of each small float's mantissa, and its exponent's bias.
_MINIFLOATS = {DType.e2m1: (1, 1), DType.e4m3: (3, 7)}


def dequantize(data: Any, packing: Packing) -> Any:
    """The bytes [..., nbytes] as fp32 [..., rows, columns]."""
    planes, format = split(data, packing), packing.format
    with np.errstate(all="ignore"):
        elements = in_blocks(values_of(planes["codes"], format.element), packing)
        scales = values_of(planes["scales"], format.scales[0].dtype)
        if format.element is DType.uint4:
            elements -= spread(planes["zero_points"]) if format.zero_points else INT4_ZERO
        if "divisor" in planes:
            scales = scales * planes["multiplier"] / planes["divisor"]
        elements *= spread(scales)
    values = from_blocks(elements, packing)
    if format.permuted:
        return columns_at(values, planes["permutation"].argsort(-1))
    return row_major(values)


def in_blocks(matrices: Any, packing: Packing) -> Any:
    """As [..., blocks down, height, blocks across, width], with zeros to fill the last blocks."""
    down, across = packing.planes["scales"].shape
    height, width = packing.block
    whole = padded(matrices, down * height, across * width)
    return whole.reshape(*matrices.shape[:-2], down, height, across, width)


def from_blocks(blocks: Any, packing: Packing) -> Any:
    *batch, down, height, across, width = blocks.shape
    return blocks.reshape(*batch, down * height, across * width)[..., : packing.rows, : packing.columns]


def spread(per_block: Any) -> Any:
    """In a shape that broadcasts to that of `in_blocks`."""
    return per_block[..., None, :, None]


def values_of(plane: Any, dtype: DType) -> Any:
    """As fp32. A table of the small types' values is made on the plane's device, as a CUDA graph requires."""
    if dtype.bits > 8 or dtype is DType.uint4:
        return cast(plane, DType.fp32)
    codes = counted(2**dtype.bits, like=plane)
    table = _powers_of_two(codes) if dtype is DType.e8m0 else _minifloats(codes, dtype)
    return looked_up(table, plane)


def _powers_of_two(codes: Any) -> Any:
    """e8m0 is an fp32's exponent, but its 0 is half of its 1, and its last code is NaN."""
    library = namespace(codes)
    bits = library.where(codes == 0, 1 << (FP32_MANTISSA_BITS - 1), codes << FP32_MANTISSA_BITS)
    return library.where(codes == NAN_CODES[DType.e8m0], float("nan"), reinterpreted(bits, DType.fp32))


def _minifloats(codes: Any, dtype: DType) -> Any:
    library, (mantissa, bias), sign = namespace(codes), _MINIFLOATS[dtype], 1 << (dtype.bits - 1)
    magnitudes = codes & (sign - 1)
    exponents = (magnitudes >> mantissa).clip(1, None)
    steps = magnitudes - ((exponents - 1) << mantissa)
    values = cast(steps << exponents, DType.fp32) * 2.0 ** -(bias + mantissa)
    values = library.where(magnitudes == NAN_CODES[DType.e4m3], float("nan"), values)
    return library.where(codes >= sign, -values, values)
