"""The numbers that a case multiplies."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from gemm import DType, Operand
from gemm.verification import PATTERNS, exact_operands, normal, round_to, row_ranges
from gemm.verification.exact import SCALES
from gemm.verification.packed_data import Kind, packed_data
from gemm_conformance.case import Case

Array = NDArray[Any]

#: The data that is held to the tight bound. All other data has one right answer.
RANDOM = ("normal", "positive", "wide")

#: Leaves room for alpha, beta and the scales, which are powers of two, and for integer addends.
_EPILOGUE_HEADROOM = 16


def factors(case: Case) -> tuple[Array, Array]:
    """A and B, with both of a gate's halves."""
    if case.halves == 2:
        return factors(replace(case, activation="", n=2 * case.n))
    if case.gathered_from:
        return factors(replace(case, gathered_from=0, m=case.gathered_from))
    if case.offsets and not case.groups_along_k:  # the groups' matrices are the columns of one
        a, b = factors(replace(case, offsets=(), n=len(case.offsets) * case.n))
        return a, b.reshape(case.k, len(case.offsets), case.n).swapaxes(0, 1)
    if case.data in PATTERNS:
        return _exact(case, case.data)
    random = np.random.default_rng(case.seed)
    shapes = (*case.batch, case.m, case.k), (*case.batch, case.k, case.n)
    if case.data in RANDOM:
        a, b = (_random(case, shape, random) for shape in shapes)
    elif case.data == "extreme":  # sums far past 2^24, where fp32 no longer holds every integer
        a, b = (random.integers(-128, -112, shape) for shape in shapes)
    elif case.data == "limits":  # each row and column is all −128 or all 127, for the largest sums
        a, b = (np.resize([-128, 127], side) for side in ((case.m, 1), (1, case.n)))
    elif case.data in ("nonfinite", "subnormal"):
        a, b = (signs.astype(np.float64) for signs in _exact(case, "signs"))
        (_plant_nonfinite if case.data == "nonfinite" else _make_subnormal)(case, a, b, random)
    else:
        a, b = _reported(case)
    a_dtype, b_dtype = case.dtype, case.dtype_b or case.dtype
    return np.broadcast_to(_as(a, a_dtype), shapes[0]), np.broadcast_to(_as(b, b_dtype), shapes[1])


def packed(case: Case, operand: Operand, name: str) -> Array:
    """The bytes of a packed factor, which take the place of its share of `factors`."""
    kind: Kind = "random" if case.data in RANDOM else "nonfinite" if case.data == "nonfinite" else "exact"
    data: Array = packed_data(operand, kind, case.seed + (name == "b_up"), is_b=name != "a").data
    return data


def addend(case: Case, shape: tuple[int, ...], dtype: DType) -> Array:
    """C or the bias."""
    random = np.random.default_rng((case.seed, *shape))
    if case.data == "ones":
        return np.ones(shape, dtype.numpy)
    if case.data in RANDOM:
        return normal(shape, dtype, seed=int(random.integers(2**31)), std=8)
    values = random.integers(-32, 33, shape).astype(np.float64)
    if case.data == "nonfinite" and values.size:
        values.flat[random.integers(values.size, size=2)] = np.nan, np.inf
    return _as(values, dtype)


def scale(case: Case, shape: tuple[int, ...], side: int) -> Array:
    """Powers of two other than 1, so that no scale can be left out unseen.

    A test of invariance needs scales that round, so that the order in which they apply shows.
    """
    choices = (0.3, 1.7, 2.9) if case.procedure == "invariance" and case.data in RANDOM else SCALES
    return np.random.default_rng((case.seed, side)).choice(np.array(choices, np.float32), shape)


def offsets(case: Case) -> Array:
    """Another seed moves them, which shows a kernel that has kept the old ones."""
    return np.array([end // (1 + case.seed) for end in case.offsets], np.int32)


def rows(case: Case) -> Array:
    """Indices in no order, among them the first and the last, and some beyond each."""
    indices = np.random.default_rng(case.seed).integers(0, case.gathered_from, case.m, np.int32)
    extremes = np.array([case.gathered_from - 1, 0, -1, case.gathered_from, 2**31 - 1, -(2**31)], np.int32)
    indices[::3][: len(extremes)] = extremes[: len(indices[::3])]
    return indices


def _exact(case: Case, pattern: str) -> tuple[Array, Array]:
    has_epilogue = case.c or case.bias or case.scale_a or case.scale_b
    return exact_operands(
        pattern,
        case.m,
        case.n,
        case.k,
        case.dtype,
        batch=case.batch,
        layout="rc" if case.b[0] == "c" else "rr",
        b_dtype=case.dtype_b,
        out_dtype=case.output,
        precision=case.precision or None,
        headroom=_EPILOGUE_HEADROOM if has_epilogue and pattern != "signs" else 1,
        seed=case.seed,
    )


def _random(case: Case, shape: tuple[int, ...], random: np.random.Generator) -> Array:
    values = random.standard_normal(shape)
    if case.data == "wide":  # twelve binades, within the range of every type
        return values * np.exp2(random.integers(-8, 4, shape))
    return np.abs(values) if case.data == "positive" else values


def _plant_nonfinite(case: Case, a: Array, b: Array, random: np.random.Generator) -> None:
    """At the ends of rows and columns, where a kernel that clamps or overruns an index would spread them."""
    if a.size and b.size:
        a[..., case.m // 2, -1], a[..., -1, 0] = np.nan, np.inf
        b[..., 0, case.n // 3], b[..., -1, -1] = np.nan, -np.inf
    # On either side of one group, whose own sums must stay finite.
    if case.groups_along_k and a.size and b.size:
        groups = row_ranges(offsets(case), case.k)[:-1]
        longest = max(groups, key=lambda terms: terms.stop - terms.start)
        a[:, longest.stop : longest.stop + 1], b[longest.stop : longest.stop + 1] = np.nan, np.nan
        a[:, longest.start - 1 : longest.start], b[longest.start - 1 : longest.start] = np.inf, np.inf


def _make_subnormal(case: Case, a: Array, b: Array, random: np.random.Generator) -> None:
    """One operand is subnormal: A for an even seed. Half of the results are too, and half are far larger."""
    limits = ml_dtypes.finfo(case.dtype.numpy)  # type: ignore[no-untyped-call]
    tiny, other = (b, a.swapaxes(-1, -2)) if case.seed % 2 else (a, b)
    tiny *= random.integers(1, 4, tiny.shape) * (float(limits.smallest_normal) / 4)
    other[..., ::2] *= 2.0 ** (limits.maxexp // 2)


def _reported(case: Case) -> tuple[Array, Array]:
    """The inputs of the public reports. Another seed gives another A."""
    if case.data == "ones":
        return np.array(1 + case.seed % 4), np.array(1)
    if case.data == "hundreds":
        return np.array(100), np.array(100)
    if case.data == "balance":  # 4095 ones, a zero and 4096 minus-ones
        return np.array(1), np.sign(case.k // 2 - 1 - np.arange(case.k))[:, None]
    identity = np.eye(case.k, case.n)
    if case.data == "identity":
        return np.array(4097), identity
    return (np.arange(case.m * case.k).reshape(case.m, case.k) + case.seed) % 7 + 1, identity


def _as(values: Array, dtype: DType) -> Array:
    return round_to(np.atleast_1d(values).astype(np.float64), dtype)
