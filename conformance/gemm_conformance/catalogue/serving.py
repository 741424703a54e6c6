"""The checks of what models need when they are served: block scales, groups and batch invariance."""

from __future__ import annotations

import itertools
from dataclasses import replace

from gemm_conformance.catalogue.scope import (
    BAD_OFFSETS,
    BLOCK_SCALES,
    TINY_GROUPS,
    UNEVEN_SIZES,
    Cases,
    Path,
    Scope,
    inexact,
    styled,
)


def blocks(scope: Scope, path: Path) -> Cases:
    plain = scope.floating(path.small)
    if not scope.has("block_scale") or plain is None or (plain.variant and not plain.dtype.is_fp8):
        return
    scaled = replace(plain, n=272, k=400, **BLOCK_SCALES)
    yield scaled
    yield replace(scaled, scale_b="block", m=plain.m - 1, k=385)
    if not plain.dtype.is_fp8:
        return
    yield replace(scaled, scale_order="c", vectors="dense", k=512, data="normal")
    yield replace(scaled, scale_order="c", vectors="dense", m=path.edges[0][-1] + 4)
    yield replace(scaled, d="c:padded", batch=(2,))
    yield replace(scaled, scale_a="tile", m=272, vectors="reversed")
    yield replace(scaled, scale_b=scope.vector_scales)
    yield replace(scaled, scale_a="", vectors="spaced", m=1)
    yield replace(scope.fused(scaled) or scaled, k=path.roomy.k + 1024)
    yield replace(scaled, procedure="reuse")


def groups(scope: Scope, path: Path) -> Cases:
    small = path.small
    if not scope.has("grouped") or (small.variant and not small.offsets) or small.groups_along_k:
        return
    edge, m = path.edges[0][-1], path.roomy.m
    uneven = replace(small, m=edge + 44, offsets=(0, 1, 1, 38, edge + 39, edge + 44, edge + 44))
    yield uneven
    yield replace(small, offsets=BAD_OFFSETS)
    yield replace(small, offsets=(5, 9), n=small.n - 3)
    fused = scope.fused(uneven)
    if fused:
        yield replace(inexact(fused), vectors="offset")
    yield replace(small, m=3 * edge, offsets=(edge, 2 * edge - 1, 3 * edge), procedure="reuse")
    yield replace(small, offsets=(0, 0))
    yield replace(small, m=1, offsets=(1,))
    yield replace(small, n=16, k=32, m=60, offsets=TINY_GROUPS)
    if fused and scope.has("scale") and not (small.scale_a or small.gathered_from):
        yield replace(fused, scale_a="vector", scale_b="vector")
        yield replace(fused, scale_a="one", scale_b="one", bias=False)
    if fused and scope.has("block_scale") and small.dtype.is_fp8 and not small.gathered_from:
        yield replace(uneven, scale_a="tile", scale_b="tile", k=272)
        yield replace(uneven, n=272, k=400, **BLOCK_SCALES)
    yield replace(uneven, a="c:padded", b="r:padded")
    yield replace(uneven, a=styled(small.a, "unaligned"), b=styled(small.b, "odd"), d="r:unaligned")
    yield replace(uneven, d="c:padded")
    yield replace(uneven, k=0)
    if not small.dtype.is_integer:
        yield replace(uneven, data="nonfinite")
    yield from scope.on_streams(uneven)
    if scope.is_thorough:
        sizes = (*UNEVEN_SIZES, *UNEVEN_SIZES[:2])
        yield replace(small, m=4400, n=1040, offsets=tuple(itertools.accumulate(sizes)))
        yield replace(small, m=m + 2000, n=64, offsets=tuple(range(0, 2000, 2)))


def invariance(scope: Scope, path: Path) -> Cases:
    if not scope.has("batch_invariant"):
        return
    # Few tiles and a long K invite a split.
    random = replace(
        inexact(path.small), procedure="invariance", batch_invariant=True, m=path.roomy.m, k=2048
    )
    yield random
    if random.variant:
        return
    if fused := scope.fused(replace(random, k=400)):
        rounded = fused if fused.dtype.is_integer else replace(fused, alpha=0.7, beta=1.3)
        # An fp32 output hides no difference in the last bit.
        yield scope.widest(replace(rounded, scale_a=scope.vector_scales, scale_b=scope.vector_scales))
    if scope.has("block_scale") and random.dtype.is_fp8:
        yield scope.widest(replace(random, **BLOCK_SCALES))
    yield scope.widest(replace(random, m=70, n=40, k=1100, a="c:dense", d="c:dense"))
    if scope.is_thorough and not scope.is_on_cpu:
        yield from (
            scope.widest(replace(random, m=m, n=n, k=k))
            for m, n, k in ((2100, 4096, 4096), (300, 256, 16384))
        )
