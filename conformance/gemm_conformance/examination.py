"""Running one case on a backend, and deciding what became of it."""

from __future__ import annotations

import math
import traceback
from dataclasses import replace

import gemm
from gemm.verification.plan import Plan
from gemm_conformance import quantizers
from gemm_conformance.case import Case
from gemm_conformance.catalogue.declarations import alternatives, config_text
from gemm_conformance.catalogue.scope import Scope
from gemm_conformance.certificate import Failure, Outcome
from gemm_conformance.procedures import PROCEDURES
from gemm_conformance.routing import run_step, step_of
from gemm_conformance.trial import options, phantoms

_TRACEBACK_FRAMES = 3

#: The worst error of each case that has passed in this process.
_passed: dict[tuple[Case, object], float] = {}


def examine(case: Case, scope: Scope) -> Outcome:
    outcome, is_running = Outcome(case, "passed"), False
    try:
        if case.procedure == "quantize":
            is_running = True
            return replace(outcome, kernel=quantizers.run(case, scope))
        if case.routing:
            kernel = scope.backend.build_routing(step_of(case), scope.device)
            outcome, is_running = replace(outcome, kernel=kernel.name), True
            return replace(outcome, worst=run_step(case, kernel, scope.device))
        chosen, plan = choose(case, scope)
        config, variants = config_text(plan.config), tuple(sorted(plan.variants))
        outcome = Outcome(chosen, "passed", kernel=plan.kernel, config=config, variants=variants)
        _check_variants(chosen, plan, scope)
        if chosen.could_overflow:
            raise Failure("wrong", "an int32 output that could overflow must be refused")
        if chosen.procedure == "plan":
            return outcome
        is_running = True
        return replace(outcome, worst=_run(replace(chosen, reaches=""), plan, scope))
    except Failure as failure:
        return replace(outcome, status="failed", fault=failure.fault, detail=str(failure))
    except (gemm.Unsupported, gemm.OutOfMemory) as refusal:
        return _refused(outcome, refusal)
    except Exception as error:
        # After a fault in a kernel, a driver fails every later call of the process.
        is_fatal = is_running and isinstance(error, gemm.DeviceError) and not scope.device.emulated
        frames = "".join(traceback.format_tb(error.__traceback__, -_TRACEBACK_FRAMES)).rstrip()
        detail = f"{type(error).__name__}: {error}\n{frames}"
        return replace(outcome, status="failed", fault="crash" if is_fatal else "error", detail=detail)


def choose(case: Case, scope: Scope) -> tuple[Case, gemm.Plan]:
    """The first form of the case that goes through its variants, or else the one that comes nearest."""
    example = scope.example(case.variant)
    wanted = frozenset({case.reaches} if case.reaches else example.variants if example else ())
    accepted, refusals = [], []
    for form in dict.fromkeys(alternatives(case, scope)):
        try:
            plan = Plan(**phantoms(form, scope.device), **options(form), **scope.forcing(form))
        except gemm.Unsupported as refusal:
            refusals.append(refusal)
            continue
        if wanted <= plan.variants:
            return form, plan
        accepted.append((form, plan))
    if not accepted:
        raise refusals[0]
    return max(accepted, key=lambda pair: len(wanted & pair[1].variants))


def _run(case: Case, plan: gemm.Plan, scope: Scope) -> float:
    """One run serves all the variants that share a recipe."""
    if (case, scope.backend) not in _passed:
        _passed[case, scope.backend] = PROCEDURES[case.procedure](case, plan, scope)
    return _passed[case, scope.backend]


def _check_variants(case: Case, plan: gemm.Plan, scope: Scope) -> None:
    if not math.prod((*case.batch, case.m, case.n)):  # the core runs no kernel
        return
    declared = {variant.name for variant in scope.backend.variants}
    if unknown := sorted(plan.variants - declared):
        raise Failure("dishonest", f"the kernel goes through undeclared variants: {', '.join(unknown)}")
    if case.reaches and case.reaches not in plan.variants:
        taken = ", ".join(sorted(plan.variants)) or "no variant"
        raise Failure(
            "unreached", f"the recipe of variant {case.reaches} never reaches it, and takes {taken}"
        )
    # A backend with no variants and nothing to configure has a single path, which needs no name.
    if not plan.variants and (declared or config_text(plan.config)):
        raise Failure(
            "dishonest", "the kernel belongs to no declared variant, so nothing forces a test of it"
        )


def _refused(outcome: Outcome, refusal: gemm.GemmError) -> Outcome:
    case, reason = outcome.case, str(refusal).strip()
    if not reason:
        return replace(outcome, status="failed", fault="dishonest", detail="it was refused with no reason")
    if case.reaches:
        detail = f"variant {case.reaches} was never reached, since its recipe is refused: {reason}"
        return replace(outcome, status="failed", fault="unreached", detail=detail)
    if case.clause == "honesty":
        detail = f"this is declared, but every form of it that was tried is refused: {reason}"
        return replace(outcome, status="failed", fault="dishonest", detail=detail)
    if isinstance(refusal, gemm.OutOfMemory):
        return replace(outcome, status="skipped", detail=reason)
    # Refusing an overlap is one of two right answers, and refusing an overflow is the only one.
    if (case.d == "a" and outcome.kernel) or case.could_overflow:
        return replace(outcome, detail=reason)
    return replace(outcome, status="refused", detail=reason)
