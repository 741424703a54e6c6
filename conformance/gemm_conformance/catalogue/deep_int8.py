"""The checks of int8 sums at and beyond the limit of int32."""

from __future__ import annotations

from dataclasses import replace

from gemm import DType
from gemm.spec import INT32_TERMS
from gemm_conformance.case import Case
from gemm_conformance.catalogue.scope import ALIGNED, Cases, Scope, with_output

#: At this K, every sum of `limits` data is beyond int32.
DEEP_K = 140_000


def cases(scope: Scope) -> Cases:
    for path in [*scope.variants, *scope.modes]:
        if path.small.dtype is DType.int8 and not path.small.offsets and not path.small.scale_a:
            small = replace(path.small, clause="exact")
            yield from _at_the_limit(scope, small)
            if not scope.is_lean:
                yield from _wide(scope, small)


def _widened(scope: Scope, case: Case) -> list[Case]:
    """The case with each kind of output that holds any sum, as far as the backend has them."""
    has_int64 = DType.int64 in scope.capabilities.dtypes.get(DType.int8, ())
    forms = (scope.floating(case), with_output(case, DType.int64) if has_int64 else None)
    return [form for form in forms if form]


def _at_the_limit(scope: Scope, small: Case) -> Cases:
    """The deepest sum that int32 holds, and the first that it may not, which must be refused."""
    if small.output is DType.int32:
        limits = replace(small, m=ALIGNED, n=ALIGNED, data="limits")
        if not small.variant:
            yield replace(limits, k=INT32_TERMS + 1)
        if not scope.is_lean:
            yield replace(limits, k=INT32_TERMS)


def _wide(scope: Scope, small: Case) -> Cases:
    for case in _widened(scope, small):
        if scope.has("wide_int8"):
            deep = replace(case, m=ALIGNED, n=ALIGNED, k=DEEP_K, data="limits")
            yield deep
            yield replace(deep, k=INT32_TERMS + 1)
            yield replace(deep, data="signs")  # constant data hides a part of K that is read twice
            if not case.output.is_integer and (fused := scope.fused(replace(deep, data="signs"))):
                yield fused
        if case.output is DType.int64:
            yield replace(case, data="integers", m=case.m - 1, n=case.n - 1, batch=(2,))
            yield replace(case, d="c:unaligned")
            yield replace(case, k=0)
