"""From a layer's arrays to a `Packed`: what the schemes have in common."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemm.checkpoints.files import Layer
from gemm.codec.planes import join, split
from gemm.dtypes import DType
from gemm.errors import InvalidInput, Unsupported
from gemm.formats import PACKED_SCALES, Block, Scaling, block_counts, packed_format
from gemm.packed import Packed, placed
from gemm.packing import Packing

Array = NDArray[Any]

FLOATS = ("float16", "bfloat16", "float32")
E4M3, E8M0 = (DType.e4m3.value,), ("uint8", DType.e8m0.value)
#: One matrix, or one for each expert.
MATRICES = (2, 3)


def assembled(name: str, scaling: Scaling | None = None, **planes: Array | None) -> Packed:
    given = {plane: array for plane, array in planes.items() if array is not None}
    format = packed_format(name, scaling, "zero_points" in given, "permutation" in given)
    packing = Packing(format, *given["codes"].shape[-2:])
    return placed(join(given, packing), packing)


def counts(shape: tuple[int, ...], block: Block | None) -> tuple[int, ...]:
    """The shape of the scales of those matrices."""
    return (*shape[:-2], *(block_counts((shape[-2], shape[-1]), block) if block else (shape[-2], 1)))


def group_block(size: int) -> Block | None:
    if size < 1 and size != -1:
        raise InvalidInput(f"its group_size is {size}, and should be positive, or -1 for a row")
    return None if size == -1 else (1, size)


def one_each(layer: Layer, part: str, batch: tuple[int, ...]) -> Array:
    """A scale for each matrix, as fp32 [..., 1, 1]."""
    shapes = (*batch, 1, 1), (*batch, 1), batch
    return layer.read(part, FLOATS, *shapes).astype(np.float32)


def int4(
    codes: Array, scales: Array, block: Block | None, zero_points: Array | None, groups: Array | None = None
) -> Packed:
    """`groups` gives the group of each column. The columns are then sorted by it."""
    k, permutation = codes.shape[-1], None
    if groups is not None:
        size = block[1] if block else k
        permutation, in_order = np.argsort(groups, kind="stable"), np.arange(k) // min(size, k)
        if not np.array_equal(groups[permutation], in_order):
            raise InvalidInput(
                f"its g_idx should number groups of {size} columns from 0, but for a shorter last"
            )
        if np.array_equal(groups, in_order):
            permutation = None
        else:
            codes = codes.take(permutation, -1)
            permutation = np.broadcast_to(permutation.astype(np.int32), (*codes.shape[:-2], 1, k))
    own = _known_block("int4", block, k)
    return assembled(
        "int4",
        Scaling(DType.parse(scales.dtype), own),
        codes=codes,
        scales=_repeated(scales, block, own, codes.shape),
        zero_points=None if zero_points is None else _repeated(zero_points, block, own, codes.shape),
        permutation=permutation,
    )


def with_permutation(matrix: Packed) -> Packed:
    """In act-order, an expert that calibration never reached keeps its columns in order, and so has none."""
    format, (*batch, _, k) = matrix.packing.format, matrix.shape
    if format.permuted or format.name != "int4":
        return matrix
    in_order = np.broadcast_to(np.arange(k, dtype=np.int32), (*batch, 1, k))
    return assembled("int4", format.scales[0], **split(matrix.data, matrix.packing), permutation=in_order)


def fp8(codes: Array, scales: Array, block: Block | None) -> Packed:
    """With no block, `scales` has one for each row or for each matrix."""
    own = _known_block("fp8", block, codes.shape[-1])
    scales = scales if block else np.broadcast_to(scales, counts(codes.shape, None))
    scales = _repeated(scales.astype(np.float32), block, own, codes.shape)
    return assembled("fp8", Scaling(DType.fp32, own), codes=codes, scales=scales)


def mx(name: str, layer: Layer, codes: Array, part: str) -> Packed:
    return assembled(
        name, codes=codes, scales=layer.read(part, E8M0, counts(codes.shape, (1, 32))).view(np.uint8)
    )


def nvfp4(layer: Layer, codes: Array, plane: str, part: str) -> Packed:
    """The tensor `part` holds the matrix's "multiplier" or its "divisor"."""
    scales = layer.read("weight_scale", E4M3, counts(codes.shape, (1, 16))).view(np.uint8)
    if (scales & 0x80).any():
        raise InvalidInput("its weight_scale has a negative value, and NVFP4's scales have no sign")
    factor = one_each(layer, part, codes.shape[:-2])
    factors = {"multiplier": np.ones_like(factor), "divisor": np.ones_like(factor), plane: factor}
    return assembled("nvfp4", None, codes=codes, scales=scales, **factors)


def _known_block(name: str, block: Block | None, k: int) -> Block | None:
    """The format's largest block that lies within that one, whose scale it can then repeat."""
    blocks = [scaling.block for scaling in PACKED_SCALES[name]]
    if block is None or block in blocks:
        return block
    if block[1] >= k:
        return None
    if (part := (1, math.gcd(block[1], 128))) not in blocks:
        raise Unsupported(f"its groups have {block[1]} elements, and gemm reads only multiples of 32")
    return part


def _repeated(per_block: Array, block: Block | None, own: Block | None, shape: tuple[int, ...]) -> Array:
    if block is None or block == own:
        return per_block
    (n, k), width = shape[-2:], own[1] if own else shape[-1]
    rows, columns = np.arange(n) // min(block[0], n), np.arange(0, k, width) // min(block[1], k)
    return per_block.take(rows, -2).take(columns, -1)
