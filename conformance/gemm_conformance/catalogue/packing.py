"""The checks of packed formats, and what becomes of the other clauses' cases when a factor is packed."""

from __future__ import annotations

import itertools
from dataclasses import replace

from gemm.formats import PACKED_SCALES, TRAITS, packed_format, spelling
from gemm_conformance.case import Case
from gemm_conformance.catalogue import gating, serving
from gemm_conformance.catalogue.scope import Cases, Path, Scope

#: Data that needs B to match A, or that would make sums round, and what takes its place.
_DATA = {"cancellation": "integers", "selection": "integers", "subnormal": "signs"}


def cases(scope: Scope) -> Cases:
    """Each pair gets a few. The first pair with each format as B gets the rest too."""
    firsts = {path.small.packed_b: path for path in reversed(scope.packed_modes) if path.small.packed_b}
    for path in scope.packed_modes:
        for check in (_values, _blocks, _features) if path in firsts.values() else (_values,):
            found = itertools.islice(check(scope, path), 2 if scope.is_lean else None)
            yield from (replace(case, clause="formats") for case in found)
    for path in scope.variants:
        if path.small.is_packed and not scope.is_lean:
            yield from (replace(case, clause="formats") for case in _blocks(scope, path))


def _values(scope: Scope, path: Path) -> Cases:
    yield scope.widest(replace(path.small, data="normal", k=416))
    yield replace(path.small, data="nonfinite", k=157)


def _blocks(scope: Scope, path: Path) -> Cases:
    """Last blocks that are partial, and every kind of scale."""
    small = scope.widest(path.small)
    yield replace(small, m=3, n=131, k=2880)
    yield from (replace(small, m=1, n=n, k=k) for n, k in ((5, 1), (17, 33), (257, 129)))
    if small.variant:
        return
    name = small.packed_b
    if len(PACKED_SCALES[name]) == 1:  # the cases above had it
        return
    for index, scaling in enumerate(PACKED_SCALES[name]):
        # The bits of the index pick int4's traits, so that the scalings go through their combinations.
        has = [
            name == "int4" and scope.has(trait) and bool(index >> bit & 1) for bit, trait in enumerate(TRAITS)
        ]
        for format in dict.fromkeys([packed_format(name, scaling), packed_format(name, scaling, *has)]):
            yield replace(small, packed_b=spelling(format), n=136, k=300, data="normal")


def _features(scope: Scope, path: Path) -> Cases:
    small = path.small
    yield scope.fused(small) or small
    yield replace(small, batch=(2,))
    yield replace(small, batch=(2,), b="c:shared")
    yield replace(small, procedure="reuse")
    yield scope.widest(replace(small, m=16, n=48, k=8192))  # few tiles and a long K invite a split
    yield replace(small, data="normal", procedure="repeat", count=4, m=16, k=2048)
    yield replace(small, a="c:unaligned", d="c:odd")
    yield from (replace(small, k=0), replace(small, n=0))
    for check, count in ((gating.gates, 2), (serving.groups, 4), (serving.invariance, 2)):
        yield from itertools.islice(check(scope, path), count)


def fitted(case: Case) -> Case | None:
    """A packed factor has one layout, and scales of its own. None is for a case that then has no meaning."""
    if not case.is_packed:
        return case
    for name in "ab":
        if getattr(case, f"packed_{name}"):
            style = "shared" if getattr(case, name).endswith(":shared") else "padded"
            storage = f"{'r' if name == 'a' else 'c'}:{style}"
            case = replace(case, **{name: storage, f"scale_{name}": ""})  # type: ignore[arg-type]
    case = replace(case, data=_DATA.get(case.data, case.data))  # type: ignore[arg-type]
    return None if case.packing_flaw else case
