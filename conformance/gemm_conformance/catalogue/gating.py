"""The checks of gates: the forward, halves that are separate arrays, and the gradient."""

from __future__ import annotations

from dataclasses import replace

from gemm.epilogue import GATES
from gemm_conformance.case import Case, Scaling
from gemm_conformance.catalogue.scope import BLOCK_SCALES, Cases, Path, Scope, inexact, styled


def gates(scope: Scope, path: Path) -> Cases:
    plain = scope.floating(path.small)
    declared = [gate for gate in GATES if scope.has(gate)]
    if plain is None or not declared or plain.groups_along_k:
        return
    # With blocks, each half is whole blocks, as in checkpoints.
    bare = replace(plain, activation=declared[0], alpha=0.25, n=256 if plain.scale_b else plain.n)
    scales = scope.vector_scales
    scale_a: Scaling = "" if bare.gathered_from else bare.scale_a or scales
    fused = replace(bare, bias=scope.has("bias"), scale_a=scale_a, scale_b=bare.scale_b or scales)
    if scope.has("c") and not fused.offsets:
        fused = replace(fused, c=fused.d, beta=-0.5)
    forms = [fused, *_training(scope, fused)]
    yield from forms
    yield from (replace(inexact(bare), activation=gate) for gate in declared)
    yield replace(bare, m=bare.m - 1, n=plain.n - 1, k=bare.k - 3)
    yield replace(bare, n=path.roomy.n * 2, k=path.roomy.k)
    if not bare.dtype.is_integer:
        yield from (replace(bare, activation=gate, data="nonfinite") for gate in declared)
    # Few tiles and a long K invite a split.
    for form in forms[:1] if bare.variant else forms:
        yield replace(form, m=32, n=48 if bare.variant else 47, k=4096)
    if bare.variant:
        return
    for form in forms:
        yield replace(form, d="c:padded", b="r:dense", vectors="offset", n=form.n - 3)
        yield replace(form, batch=(2,), b=styled(form.b, "reversed"), vectors="reversed")
        yield replace(form, k=0)
    yield replace(fused, n=1)
    if scope.has("batch_invariant"):
        yield replace(inexact(bare), procedure="invariance", batch_invariant=True, k=2048)
    for form in forms if scope.has("grouped") else ():
        yield replace(form, c="", offsets=(3, 3, 14, form.m - 5))
    for form in forms if scope.has("block_scale") and bare.dtype.is_fp8 else ():
        yield from (replace(form, n=n, k=400, **BLOCK_SCALES) for n in (256, 200))


def _training(scope: Scope, fused: Case) -> Cases:
    """The forms that a differentiable MLP takes."""
    has_gradient = scope.has("gate_gradient")
    if has_gradient or scope.has("separate_up"):
        yield replace(fused, separate_up=scope.has("separate_up"), z="out" if has_gradient else "")
    if has_gradient:
        yield replace(fused, z="in")
