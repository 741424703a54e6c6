"""Seeded packed matrices for tests. Their planes are drawn directly, so every code and trait occurs."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from gemm.codec.planes import join, reordered
from gemm.dtypes import DType
from gemm.operands import Operand
from gemm.packing import PackedBytes, Packing
from gemm.runtime.built_plan import Plan

Array = NDArray[Any]
#: "exact" has small multiples of a power of two, whose sums are never rounded. "nonfinite" adds NaN scales.
Kind = Literal["exact", "nonfinite", "random"]

_EXACT_E4M3 = np.array([-3, -2, -1, 1, 2, 3], DType.e4m3.numpy).view(np.uint8)
_FINITE_E4M3 = np.array([code for code in range(256) if code & 0x7F != 0x7F], np.uint8)
_EXACT_SCALES = (0.5, 1.0, 2.0)
#: Neither is 1, and nor is their ratio, which changes from each matrix and each seed to the next.
_EXACT_FACTORS = {"multiplier": (2.0, 4.0), "divisor": (16.0, 8.0)}
#: For each format, the range of exponents from which a row's scales start. nvfp4's reach down to subnormals.
_EXPONENTS = {"int4": (-9, -1), "fp8": (-14, -6), "mxfp8": (-14, -6), "mxfp4": (-8, 0), "nvfp4": (-9, 7)}


def packed_data(operand: Operand, kind: Kind, seed: int = 0, *, is_b: bool) -> PackedBytes:
    """A packed factor's bytes on the host. Its values do not depend on the order of its planes."""
    packing, batch = operand.packing, operand.layout.batch
    assert packing
    random, planes = np.random.default_rng((seed, is_b)), {}
    for name, plane in packing.planes.items():
        shape = (*batch, *plane.shape)
        if name == "scales":
            values = (
                random.choice(_EXACT_SCALES, shape) if kind != "random" else _scales(packing, shape, random)
            )
            if kind == "nonfinite" and values.size:
                values[..., shape[-2] // 3, 0] = values[..., -1, -1] = np.nan
            planes[name] = values.astype(plane.dtype.numpy)
        elif name == "permutation":
            planes[name] = random.random(shape).argsort(-1).astype(np.int32)
        elif name in _EXACT_FACTORS:
            jitter = random.uniform(0.5, 1, shape) if kind == "random" else 1
            planes[name] = (np.resize(np.roll(_EXACT_FACTORS[name], seed), shape) * jitter).astype(np.float32)
        elif plane.dtype.bits == 4:
            planes[name] = random.integers(0, 16, shape, np.uint8)
        else:
            codes = _FINITE_E4M3 if kind == "random" else _EXACT_E4M3
            planes[name] = codes[random.integers(0, len(codes), shape, np.uint8)]
    as_codes = {name: x.view(np.uint8) if x.itemsize == 1 else x for name, x in planes.items()}
    return PackedBytes(join(as_codes, packing), packing, is_b)


def _scales(packing: Packing, shape: tuple[int, ...], random: np.random.Generator) -> Array:
    """Rows differ more than the blocks of one row, so that a small scale is not drowned by its neighbours."""
    starts = random.integers(*_EXPONENTS[packing.format.name], (*shape[:-1], 1))
    signs = random.choice((-1, 1), shape) if packing.format.name == "int4" else 1
    scales: Array = signs * np.exp2(starts + random.uniform(0, 2, shape))
    return scales


def order_in(plan: Plan, packing: Packing) -> Packing:
    """The order in which the plan's kernel reads such a matrix."""
    own = (operand.packing for operand in plan.spec.operands.values() if operand.packing)
    return next((each for each in own if each.public == packing.public), packing)


def as_planned(matrix: PackedBytes, plan: Plan) -> PackedBytes:
    wanted = order_in(plan, matrix.packing)
    return replace(matrix, data=reordered(matrix.data, matrix.packing, wanted), packing=wanted)
