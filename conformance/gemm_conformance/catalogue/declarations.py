"""Cases that hold a backend to its word: each variant, configuration, type and feature that it declares."""

from __future__ import annotations

import dataclasses
import itertools
from dataclasses import replace
from typing import Any

from gemm import DType, Spec, Unsupported
from gemm.epilogue import FORMULAS, GATES
from gemm.formats import TRAITS
from gemm.runtime.problem import Problem
from gemm.spec import INT32_TERMS
from gemm.verification.example import shapes_near
from gemm_conformance.case import Case
from gemm_conformance.catalogue.deep_int8 import DEEP_K
from gemm_conformance.catalogue.scope import Cases, Scope, aligned, example_case, with_output
from gemm_conformance.certificate import Outcome
from gemm_conformance.trial import operands

#: Shapes at which backends tend to choose differently, as (m, n, k).
_REGIMES = (
    (8192, 8192, 8192),
    (16, 8192, 8192),
    (1024, 1024, 1024),
    (128, 128, 65536),
    (1, 4096, 4096),
    (128, 4096, 4096),
    (65536, 128, 128),
    (4099, 4099, 4099),
    (64, 64, 64),
)
_LAYOUTS = (("r", "c"), ("r", "r"), ("c", "r"), ("c", "c"))

_DEEP_INT8 = {"dtype": DType.int8, "precision": "", "m": 16, "n": 16, "k": DEEP_K, "data": "limits"}

#: What a call needs in order to use each feature. Where there are several forms, one that works is enough.
_FEATURE_FORMS: dict[str, list[dict[str, Any]]] = {
    "c": [{"c": "r:padded"}],
    "bias": [{"bias": True}],
    "scale": [{"scale_a": form, "scale_b": form} for form in ("vector", "one")],
    "block_scale": [
        {"scale_a": "block", "scale_b": form, "scale_order": order, "k": 512}
        for order in "rc"
        for form in ("tile", "block")
    ],
    "grouped": [{"offsets": (16, 48)}],
    "grouped_k": [{"offsets": (16, 48), "groups_along_k": True}],
    "gathered": [{"offsets": (16, 48), "gathered_from": 20}],
    "routing": [{"routing": "combine", "k": 2}],
    "mixed_fp8": [{"dtype": DType.e4m3, "dtype_b": DType.e5m2, "out_dtype": None, "precision": ""}],
    "wide_int8": [
        {**_DEEP_INT8, "out_dtype": output} for output in (DType.fp32, DType.int64, DType.bf16, DType.fp16)
    ],
    "batch_invariant": [{"batch_invariant": True}],
    **{name: [{"activation": name, "alpha": 0.25}] for name in FORMULAS},
    "separate_up": [{"activation": name, "alpha": 0.25, "separate_up": True} for name in GATES],
    "gate_gradient": [{"activation": name, "z": z} for name in GATES for z in ("in", "out")],
    **{trait: [{"packed_b": f"int4:{trait}"}] for trait in TRAITS},
    "tf32": [{"dtype": DType.fp32, "precision": "tf32", "out_dtype": None}],
    "fast": [{"dtype": dtype, "precision": "fast", "out_dtype": None} for dtype in (DType.e4m3, DType.e5m2)],
}


def claims(scope: Scope) -> Cases:
    """The cases that may not be refused, unless one of their `alternatives` is accepted."""
    for example in scope.examples:
        for name in sorted(example.variants):
            yield replace(example_case(example), data="integers", reaches=name)
    for dtype, outputs in scope.capabilities.dtypes.items():
        for output in outputs:
            yield with_output(Case("honesty", 48, 64, 80, dtype, data="integers", about="types"), output)
    for mode in scope.packed_modes:
        # Without invariance, the core would make a lone packed A the B of the transposed product.
        stays = not mode.small.packed_b and scope.has("batch_invariant")
        yield replace(mode.small, clause="honesty", about="packed", m=48, n=64, k=256, batch_invariant=stays)
    for feature in sorted(scope.capabilities.features):
        yield from itertools.islice(_feature_cases(feature, scope), 1)


def alternatives(case: Case, scope: Scope) -> Cases:
    """The case, and then others that test the same thing, should it be refused or miss its variant."""
    yield case
    if case.clause == "honesty":
        forms = list(_feature_cases(case.about, scope)) if case.about in _FEATURE_FORMS else [case]
        if case.about == "types" and case.dtype.is_fp8 and scope.has("mixed_fp8"):
            forms.append(replace(case, dtype_b=DType.e4m3 if case.dtype is DType.e5m2 else DType.e5m2))
        if case.about == "types" and case.dtype is DType.fp32 and scope.has("tf32"):
            forms.append(replace(case, precision="tf32"))  # there is no other way to declare tf32 alone
        yield from forms
        for form, (a, b) in itertools.product(forms, _LAYOUTS):
            yield replace(form, a=f"{a}:dense", b=f"{b}:dense", d="r:dense", m=256, n=256, k=max(256, form.k))
    example = scope.example(case.variant)
    if example is None or case.b == "a":
        return
    yield replace(case, n=aligned(case.n))
    yield replace(case, n=aligned(case.n), k=aligned(case.k))
    yield replace(case, m=aligned(case.m), n=aligned(case.n), k=aligned(case.k))
    if case.clause in ("edges", "shapes", "large") or case.batch > (3,) or case.k >= INT32_TERMS:
        return  # the size is what these test
    for m, n, k in shapes_near((case.m, case.n, case.k), example.recipe):
        yield replace(case, m=m, n=n, k=k)


def configurations(scope: Scope) -> tuple[list[Case], list[Outcome]]:
    """Build and run the configurations that the backend lists. Each costs a compile, so there is a budget."""
    budget = 4 if scope.is_lean else 64 if scope.is_thorough else 32
    listed = _listed(scope)
    seen: set[object] = set()

    def novelty(entry: tuple[Case, bool]) -> tuple[bool, ...]:
        """First choices come before the others, and a new value of any field before a new combination."""
        case, is_first_choice = entry
        is_new, has_new_value = case.config not in seen, not seen.issuperset(case.config.split(","))
        return is_first_choice and has_new_value, has_new_value, is_first_choice and is_new, is_new

    cases = []
    for _ in range(min(budget, len(listed))):
        case, _ = entry = max(listed, key=novelty)
        listed.remove(entry)
        seen |= {case.config, *case.config.split(",")}
        modest = replace(case, procedure="once", m=min(case.m, 272), n=min(case.n, 288), k=min(case.k, 1040))
        if not case.config:  # there is nothing to force
            cases.append(case)
        elif scope.device.emulated:  # it refuses to build for the largest sizes
            cases.append(modest)
        else:
            cases += [case, modest, replace(modest, data="cancellation")]
    if left := list({case.config: case for case, _ in listed if case.config not in seen}.values()):
        detail = f"{len(left)} more configurations are listed than this level builds"
        return cases, [Outcome(left[0], "skipped", detail=detail)]
    return cases, []


def config_text(config: Any) -> str:
    return ",".join(f"{field.name}={getattr(config, field.name)}" for field in dataclasses.fields(config))


def _listed(scope: Scope) -> list[tuple[Case, bool]]:
    """For each type and configuration, a call that it is listed for, and whether it is the first choice."""
    found: dict[object, tuple[Case, bool]] = {}
    modes = [*scope.modes, *(mode for mode in scope.packed_modes if mode.small.packed_b)]
    layouts = _LAYOUTS[:1] if scope.is_lean else _LAYOUTS
    for (a, b), (m, n, k), mode in itertools.product(layouts, _REGIMES, modes):
        case = replace(mode.small, procedure="plan", m=m, n=n, k=k, a=f"{a}:dense", b=f"{b}:dense")
        try:
            configs = [config_text(c) for c in scope.backend.configs(_spec(case, scope), scope.device, {})]
        except Unsupported:
            continue
        except Exception:  # planning the case meets the same error, and reports it
            configs = [""]
        for rank, config in enumerate(configs):
            key = (config, case.dtype, case.precision, config and (case.packed_a, case.packed_b))
            if key not in found or (rank == 0 and not found[key][1]):
                found[key] = replace(case, config=config), rank == 0
    return list(found.values())


def _spec(case: Case, scope: Scope) -> Spec:
    given = operands(case)
    spec = Spec(given["a"], given["b"], given["out"], precision=case.precision or None)
    return Problem(spec, (case.m, case.n)).in_order_of(scope.backend, scope.device).spec


def _feature_cases(feature: str, scope: Scope) -> Cases:
    for mode, form in itertools.product(scope.modes, _FEATURE_FORMS[feature]):
        case = replace(
            mode.small, **{"clause": "honesty", "about": feature, "m": 48, "n": 64, "k": 80, **form}
        )
        yield scope.floating(case) or case
