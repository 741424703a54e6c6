"""What a layer of experts needs beyond groups of rows: groups along K, gathering and routing."""

from __future__ import annotations

import itertools
from dataclasses import replace

from gemm import DType
from gemm.epilogue import GATES
from gemm_conformance.case import Case
from gemm_conformance.catalogue.scope import (
    BAD_OFFSETS,
    TINY_GROUPS,
    TO_THE_END,
    UNEVEN_SIZES,
    Cases,
    Path,
    Scope,
    inexact,
    styled,
)


def groups_along_k(scope: Scope, path: Path) -> Cases:
    if not scope.has("grouped_k") or (path.small.variant and not path.small.groups_along_k):
        return
    # As a weight's gradient has them, each term of a sum is a row in memory.
    small = replace(path.small, groups_along_k=True, a=styled("c", path.small.a[2:]), b="r:padded")
    edge = path.edges[2][-1]
    uneven = replace(small, k=edge + 50, offsets=(0, 1, 1, 38, edge + 41, edge + 44))
    yield uneven if small.dtype.is_integer else replace(uneven, data="nonfinite")
    yield replace(small, offsets=BAD_OFFSETS)
    yield replace(small, k=3 * edge, offsets=(edge, 2 * edge - 1, 3 * edge), procedure="reuse")
    yield replace(inexact(scope.fused(uneven) or uneven), vectors="spaced")
    yield replace(small, m=16, n=16, k=60, offsets=TINY_GROUPS)
    yield replace(small, offsets=(5, 9), m=small.m - 1, n=small.n - 3)
    yield replace(small, offsets=(0, 0))
    yield replace(small, m=1, k=1, offsets=(1,))
    yield replace(uneven, a="r:padded", b="c:padded")
    yield replace(uneven, a="c:unaligned", b="r:odd", d="r:unaligned")
    yield replace(scope.widest(uneven), d="c:padded")
    yield replace(uneven, k=0)
    yield from scope.on_streams(uneven)
    if scope.is_thorough:
        yield replace(small, m=1040, n=1552, k=3700, offsets=tuple(itertools.accumulate(UNEVEN_SIZES)))
        yield replace(small, m=64, n=64, k=2100, offsets=tuple(range(0, 2000, 2)))


def gathering(scope: Scope, path: Path) -> Cases:
    if not scope.has("gathered") or (path.small.variant and not path.small.gathered_from):
        return
    edge = path.edges[0][-1]
    small = replace(path.small, gathered_from=37, offsets=(TO_THE_END,))
    uneven = replace(small, m=edge + 44, offsets=(0, 1, 1, 38, edge + 39, edge + 41))
    yield replace(uneven, procedure="reuse")
    yield replace(small, k=path.roomy.k - 3, gathered_from=3 * small.m, vectors="reversed")
    yield replace(small, m=1, gathered_from=1)
    if not small.dtype.is_integer:
        yield replace(uneven, data="nonfinite", k=small.k - 8)
    if (floating := scope.floating(uneven)) and scope.has(GATES[0]):
        gated = replace(floating, activation=GATES[0], alpha=0.25, bias=scope.has("bias"))
        yield replace(gated, z="out" if scope.has("gate_gradient") else "")
    yield inexact(scope.fused(uneven) or uneven)
    yield from (replace(uneven, a=storage) for storage in ("r:unaligned", "c:padded", "r:reversed"))
    yield replace(uneven, b="r:padded", d="c:padded")
    yield replace(uneven, k=0)
    yield from scope.on_streams(uneven)
    if scope.is_thorough:
        yield replace(small, m=4400, n=1040, k=2048, gathered_from=550, offsets=(0, 700, 703, 832, 4390))


def routing(scope: Scope) -> Cases:
    if not scope.has("routing"):
        return
    sort = Case("routing", 67, 6, 3, DType.int64, routing="sort", data="nonfinite")
    yield sort
    yield replace(sort, m=1, n=1, k=1, data="signs")
    yield replace(sort, m=1100, n=3, dtype=DType.int32)
    if not scope.device.emulated:
        yield from (replace(sort, m=m, n=n, k=8) for m, n in ((16, 128), (8191, 256), (300, 1024)))
    itemsizes = (2, 4, 8) if scope.is_on_cpu else (2,)
    floats = [mode.small.dtype for mode in scope.modes if mode.small.dtype.itemsize in itemsizes]
    for dtype in list(dict.fromkeys(floats))[: 1 if scope.is_lean else None]:
        combine = Case("routing", 5, 1048, 3, dtype, dtype_b=DType.fp32, routing="combine", data="integers")
        for case in (combine, replace(combine, routing="dots")):
            yield from (case, replace(case, data="normal", dtype_b=dtype, k=9, n=72))
            yield replace(case, data="nonfinite", m=13, n=8, k=1)
            if scope.is_thorough:
                yield replace(case, m=2051, n=2880, k=4, data="normal")
        yield from (replace(combine, dtype_b=None), replace(combine, routing="spread", dtype_b=None))
        yield replace(combine, routing="spread", n=264)
