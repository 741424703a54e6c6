"""The quick level on the emulator: few launches, and only two kernels for each variant."""

from __future__ import annotations

import itertools
from dataclasses import replace

from gemm import DType
from gemm_conformance.case import Case
from gemm_conformance.catalogue.battery import CHECKS
from gemm_conformance.catalogue.scope import ALIGNED, Cases, Path, Scope, aligned, inexact

#: The clauses of the battery that the preferred type gets, and how many of each one's first cases.
_SAMPLE = {
    "shapes": 7,
    "aliasing": 2,
    "epilogue": 7,
    "scales": 2,
    "specials": 3,
    "threads": 1,
    "streams": 1,
    "groups": 2,
    "groups_along_k": 1,
    "gathering": 1,
    "gates": 3,
    "invariance": 1,
}


def cases(scope: Scope) -> Cases:
    for path in scope.variants or scope.modes:
        if path.small.offsets:
            yield from _sample(scope, path, _grouped_clause(path.small), 5)
        else:
            yield from _sizes(path)
            yield from _values(scope, path)
            if path.small.scale_a:
                yield from _sample(scope, path, "blocks", 1)
    for mode in scope.modes[:1]:
        yield from _own_choice(scope, mode)


def _grouped_clause(case: Case) -> str:
    return "groups_along_k" if case.groups_along_k else "gathering" if case.gathered_from else "groups"


def _sample(scope: Scope, path: Path, clause: str, count: int) -> Cases:
    return (replace(case, clause=clause) for case in itertools.islice(CHECKS[clause](scope, path), count))


def _sizes(path: Path) -> Cases:
    small, (m_edges, n_edges, k_edges) = path.small, path.edges
    m, n, k = (max(1, edge - 1) for edge in (m_edges[0], n_edges[0], k_edges[-1]))
    yield replace(small, clause="edges", m=m, n=n, k=k)
    yield replace(small, clause="edges", m=m_edges[-1], n=n_edges[-1], k=k_edges[0])
    yield replace(small, clause="edges", m=m_edges[-1] + 1, n=n_edges[-1] + 1, k=k_edges[-1] + 1)
    yield replace(small, clause="shapes", m=5, n=ALIGNED, batch=(2,))
    if small.variant:  # twelve tiles are more than an emulated card runs at once
        yield replace(small, clause="large", m=3 * m_edges[-1] + ALIGNED, n=2 * n_edges[-1] + ALIGNED)


def _values(scope: Scope, path: Path) -> Cases:
    """These take one tile, and a full ring."""
    m_edges, n_edges, k_edges = path.edges
    tile = replace(path.small, m=m_edges[0], n=n_edges[0], k=max(128, aligned(k_edges[-1])))
    yield replace(tile, clause="exact", data="cancellation")
    yield replace(tile, clause="exact", data="selection")
    yield replace(tile, clause="memory", procedure="reuse", k=path.small.k)
    if tile.dtype is DType.int8:
        yield replace(tile, clause="exact", data="extreme", m=16, n=16, k=2048)
    else:
        yield replace(tile, clause="precision", data="normal")
        yield replace(tile, clause="specials", data="nonfinite", k=tile.k - 3)
    if fused := scope.fused(replace(tile, clause="epilogue")):
        yield replace(inexact(fused), c=fused.c and "d")
        yield replace(fused, beta=0.0, vectors="offset", k=path.small.k)


def _own_choice(scope: Scope, mode: Path) -> Cases:
    small = replace(mode.small, m=48, n=64, k=80)
    path = Path(small, ((32,), (32,), (32,)))
    for clause, count in _SAMPLE.items():
        yield from _sample(scope, path, clause, count)
    layouts = replace(small, clause="layouts")
    yield replace(layouts, a="r:unaligned", b="c:reversed", d="r:odd")
    yield replace(layouts, a="r:overlapping", b="c:repeated", d="r:offset")
    yield replace(layouts, a="c:spaced", b="r:offset", d="r:spaced")
    yield replace(layouts, a="r:shared", b="c:interleaved", d="c:padded", batch=(2,))
    yield replace(inexact(small), clause="determinism", procedure="repeat", count=2)
    yield replace(small, clause="large", m=256, n=128, k=64)
