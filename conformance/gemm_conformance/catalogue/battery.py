"""The checks that every path gets. A fault may lie in one kernel alone, so no path stands in for another."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import replace

from gemm import DType
from gemm.epilogue import ACTIVATIONS
from gemm_conformance.case import Case
from gemm_conformance.catalogue import experts, gating, serving
from gemm_conformance.catalogue.scope import ALIGNED, Cases, Path, Scope, inexact, styled

_OUTPUT_STYLES = ("dense", "odd", "offset", "halfway", "spaced", "reversed")
_INPUT_STYLES = (*_OUTPUT_STYLES, "mirrored", "repeated", "overlapping")
#: The clauses whose cases make sense with offsets: the others vary a batch, C or an alias.
_GROUPED = (
    "exact",
    "precision",
    "edges",
    "groups",
    "groups_along_k",
    "gathering",
    "gates",
    "specials",
    "memory",
    "determinism",
    "threads",
    "large",
)


def cases(scope: Scope) -> Cases:
    for path, (clause, check) in itertools.product([*scope.variants, *scope.modes], CHECKS.items()):
        if not path.small.offsets or clause in _GROUPED:
            yield from (replace(case, clause=clause) for case in check(scope, path))


def _exact(scope: Scope, path: Path) -> Cases:
    small, roomy = path.small, path.roomy
    yield replace(small, data="cancellation", k=max(roomy.k, 1024))
    yield replace(roomy, data="integers")
    yield replace(roomy, data="selection")
    yield replace(small, m=32, n=48, k=8192 + ALIGNED)
    if small.dtype is DType.int8:
        yield replace(small, m=32, n=48, k=4096, data="extreme")
    if scope.is_thorough:
        short_of_overflow = ALIGNED if small.dtype.is_integer else 0
        yield replace(small, m=32, n=16, k=131072 - short_of_overflow)
        yield replace(small, m=32, n=16, k=32768, data="cancellation")


def _precision(scope: Scope, path: Path) -> Cases:
    if not path.small.dtype.is_integer:
        yield replace(path.small, data="normal", k=max(path.roomy.k, 512))
        yield replace(path.small, data="positive", m=32, n=48, k=4096)
        yield replace(path.small, data="wide", k=128)


def _edges(scope: Scope, path: Path) -> Cases:
    offsets = (-1, 0, 1, -ALIGNED, ALIGNED)
    sizes = [
        [*(edge + offset for edge in edges for offset in offsets if edge + offset > 0), 2 * edges[-1] + 3]
        for edges in path.edges
    ]
    for step in range(max(map(len, sizes))):
        m, n, k = (axis[step % len(axis)] for axis in sizes)
        yield replace(path.small, m=m, n=n, k=k)
    if scope.is_thorough:
        yield from (replace(path.small, m=size) for size in sizes[0])
        yield from (replace(path.small, n=size) for size in sizes[1])
        yield from (replace(path.small, k=size) for size in sizes[2])


def _shapes(scope: Scope, path: Path) -> Cases:
    small = path.small
    yield replace(small, k=0)
    yield replace(small, m=1)
    yield replace(small, batch=(3,))
    yield replace(small, m=7, n=5, k=3)
    yield replace(small, n=1)
    yield replace(small, k=1)
    yield replace(small, m=1, n=1, k=1)
    yield replace(small, m=16, n=32, k=48, batch=(2, 3))
    if not small.variant:
        yield from (replace(small, m=0), replace(small, n=0), replace(small, batch=(0,)))


def _layouts(scope: Scope, path: Path) -> Cases:
    small = path.small
    if not small.variant:
        for a, b in ("rr", "cr", "cc"):
            yield replace(small, a=f"{a}:padded", b=f"{b}:padded")
            yield replace(small, a=f"{a}:dense", b=f"{b}:dense", d="c:dense", m=67, n=35, k=51)
    yield replace(small, d="c:padded")
    yield replace(small, a=styled(small.a, "dense"), b=styled(small.b, "dense"), d="r:dense")
    for style in _INPUT_STYLES:
        yield replace(small, a=styled(small.a, style), b=styled(small.b, style))
        if scope.is_thorough:
            yield from (replace(small, a=styled(small.a, style)), replace(small, b=styled(small.b, style)))
    yield from (replace(small, d=styled(small.d, style)) for style in _OUTPUT_STYLES)
    batched = replace(small, batch=(2,))
    yield replace(batched, a=styled(small.a, "shared"))
    yield replace(batched, b=styled(small.b, "shared"))
    for style in ("interleaved", "reversed"):
        yield replace(batched, a=styled(small.a, style), b=styled(small.b, style), d=styled(small.d, style))


def _aliasing(scope: Scope, path: Path) -> Cases:
    if scope.has("c") and (fused := scope.fused(path.roomy)):
        yield replace(fused, c="d")
    if path.small.a[0] != path.small.b[0]:
        yield replace(path.small, n=path.small.m, b="a")


def _epilogue(scope: Scope, path: Path) -> Cases:
    plain, fused = scope.floating(path.small), scope.fused(path.small)
    if plain is None or fused is None:
        return
    yield replace(fused, k=path.roomy.k)
    yield replace(fused, k=0)
    if fused.c:
        yield replace(fused, beta=0.0)
    yield replace(fused, d="c:padded")
    yield replace(fused, vectors="offset", c=fused.c and "r:unaligned")
    yield replace(fused, vectors="reversed", c=fused.c and "c:padded")
    yield replace(fused, c=fused.c and "r:repeated", batch=(2,))
    yield replace(fused, m=fused.m - 1, n=fused.n - 1, alpha=0.0)
    yield replace(fused, m=32, n=48, k=4096)  # few tiles and a long K invite a split
    yield replace(plain, alpha=-0.25)
    if not plain.dtype.is_integer:
        yield replace(fused, data="normal", alpha=0.7, beta=1.3)
    yield from _epilogue_parts(scope, plain, fused)


def _epilogue_parts(scope: Scope, plain: Case, fused: Case) -> Cases:
    """Each of these may be a kernel of its own."""
    if scope.has("c"):
        yield replace(plain, c="r:padded")
    if scope.has("bias"):
        yield replace(plain, bias=True)
    if (fused.c or fused.bias) and plain.output is not DType.fp32:
        yield replace(fused, fp32_addends=True)
    yield from _other_activations(scope, plain)


def _other_activations(scope: Scope, plain: Case) -> Cases:
    """Those that `Scope.fused` leaves out. A product with groups along K takes none."""
    for activation in () if plain.groups_along_k else ACTIVATIONS:
        if scope.has(activation) and activation != "relu":
            yield replace(plain, activation=activation, alpha=0.25, bias=scope.has("bias"))


def _scales(scope: Scope, path: Path) -> Cases:
    plain = scope.floating(path.small)
    if plain is None or not scope.has("scale"):
        return
    scaled = replace(plain, scale_a="vector", scale_b="vector")
    yield scaled
    yield replace(scaled, scale_a="one", scale_b="one")
    yield replace(scaled, d="c:padded")
    yield replace(scaled, vectors="spaced", batch=(2,), m=plain.m - 1)
    if not plain.variant:
        yield replace(scope.fused(plain) or plain, scale_b="vector")


def _specials(scope: Scope, path: Path) -> Cases:
    if not path.small.dtype.is_integer:
        yield replace(path.small, data="nonfinite", k=path.small.k - 3)
        yield from (replace(path.small, data="subnormal", seed=seed) for seed in (0, 1))
        yield replace(scope.fused(path.small) or path.small, data="nonfinite")
        yield from _other_activations(scope, replace(path.small, data="nonfinite"))


def _memory(scope: Scope, path: Path) -> Cases:
    yield replace(path.small, procedure="reuse", m=path.small.m - 3, n=path.small.n - 3)


def _determinism(scope: Scope, path: Path) -> Cases:
    yield replace(inexact(path.small), procedure="repeat", count=4, k=max(path.roomy.k, 1024))


def _threads(scope: Scope, path: Path) -> Cases:
    yield replace(path.small, procedure="threads", count=4, k=path.roomy.k)


def _streams(scope: Scope, path: Path) -> Cases:
    yield replace(path.small, procedure="replay", k=path.roomy.k)
    yield replace(path.small, procedure="queue", k=path.roomy.k)


def _large(scope: Scope, path: Path) -> Cases:
    small = path.small
    shapes = [(1040, 1056, max(272, path.roomy.k))]
    if not small.variant:
        shapes = [(1024, 1024, 1024), (16, 2048, 2048)]
        small = replace(small, a="r:dense", b="c:dense", d="r:dense")
    if scope.device.emulated:
        shapes = [(m // 2, n // 2, k) for m, n, k in shapes]
    elif scope.is_thorough:
        # More tiles than any card has multiprocessors, so that a persistent kernel goes round again.
        shapes += [(3088, 2592, path.roomy.k)] if small.variant else [(4096, 4096, 1024), (128, 1024, 16384)]
        if path == scope.modes[0]:
            shapes += [(4096, 4096, 4096), (1, 8192, 4096), (16384, 64, 2048), (2049, 4095, 1023)]
    yield from (replace(small, m=m, n=n, k=k) for m, n, k in shapes)
    if fused := scope.fused(small):
        m, n, _ = max(shapes[:3], key=lambda shape: shape[0] * shape[1])
        yield replace(fused, m=m, n=n, k=path.roomy.k)


def _limits(scope: Scope, path: Path) -> Cases:
    if not scope.is_thorough:
        return
    small = path.small
    yield replace(small, a=styled(small.a, "far"))
    yield replace(small, b=styled(small.b, "far"))
    yield replace(small, d="r:far")
    yield replace(inexact(path.roomy), procedure="repeat", count=200)
    if not small.variant:
        yield replace(small, batch=(3,), d="r:far")
        yield replace(small, batch=(3,), b=styled(small.b, "far"))
    if scope.capabilities.batch_axes:  # otherwise it is the core that counts batches
        yield replace(small, batch=(65539,), m=1, n=4, k=16)
    if path == scope.modes[0]:
        yield replace(small, procedure="tall", m=2**24 + 4099, n=128, k=32, a="r:dense", d="r:dense")


CHECKS: dict[str, Callable[[Scope, Path], Cases]] = {
    "exact": _exact,
    "precision": _precision,
    "edges": _edges,
    "shapes": _shapes,
    "layouts": _layouts,
    "aliasing": _aliasing,
    "epilogue": _epilogue,
    "scales": _scales,
    "blocks": serving.blocks,
    "groups": serving.groups,
    "groups_along_k": experts.groups_along_k,
    "gathering": experts.gathering,
    "gates": gating.gates,
    "specials": _specials,
    "memory": _memory,
    "determinism": _determinism,
    "invariance": serving.invariance,
    "threads": _threads,
    "streams": _streams,
    "large": _large,
    "limits": _limits,
}
