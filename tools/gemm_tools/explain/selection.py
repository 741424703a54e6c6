"""Choosing a backend and a configuration through dispatch, on a device or on a data sheet."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from gemm import GemmError, Unsupported
from gemm.cli.kit import Placement
from gemm.cli.output import as_options
from gemm.cli.placement import in_turn
from gemm.contract import Backend, Device
from gemm.diagnostics import DataSheet, Explains, Explanation
from gemm.runtime.config import Fixed, fixed_fields
from gemm.runtime.dispatch import Offer, Refusal, survey
from gemm.runtime.problem import Problem
from gemm.runtime.registry import registry
from gemm.spec import Spec
from gemm_tools.cards import cards_of, places

_RUNNERS_UP = 3


@dataclass(frozen=True)
class Selection:
    backend: Backend
    device: Device
    spec: Spec
    #: The chosen one and the runners-up, with their estimated costs if the backend gives them.
    configs: Sequence[Any]
    costs: Sequence[float]
    is_named: bool
    is_tuned: bool
    is_constrained: bool
    explanation: Explanation
    #: Why each other backend is not chosen, by name.
    others: dict[str, str]


def select(
    problem: Problem, backend: str | None, device: str | None, card: str | None, config: str | None
) -> Selection:
    fixed = fixed_fields(config or "")
    try:
        chosen = _first_offer(problem, places(backend, device, card, config), fixed)
    except Unsupported as refusal:
        raise Unsupported(as_options(str(refusal))) from None
    costs, explanation = _explained(chosen)
    return Selection(
        backend=chosen.backend,
        device=chosen.device,
        spec=chosen.spec,
        configs=chosen.configs,
        costs=costs,
        is_named=bool(backend),
        is_tuned=chosen.is_tuned,
        is_constrained=bool(fixed),
        explanation=explanation,
        others=dict(_others(problem, chosen)),
    )


def _first_offer(problem: Problem, placements: list[Placement], fixed: Fixed) -> Offer:
    refusals = []
    for one in in_turn(placements, problem.spec):
        (answer,) = survey(problem, [one.backend], one.device, fixed, 1 + _RUNNERS_UP)
        if isinstance(answer, Offer):
            return answer
        refusals.append(str(answer.error))
    raise Unsupported("; ".join(dict.fromkeys(refusals)))


def _explained(offer: Offer) -> tuple[list[float], Explanation]:
    backend, spec, device = offer.backend, offer.spec, offer.device
    if isinstance(backend, Explains):
        costs = [backend.cost(spec, config, device) for config in offer.configs]
        return costs, backend.explain(spec, offer.configs[0], device)
    kernel = offer.build()
    return [], Explanation(kernel.name, kernel.variants, kernel.scratch_bytes)


def _others(problem: Problem, chosen: Offer) -> Iterator[tuple[str, str]]:
    for entry in registry().entries:
        if entry.backend is None:
            yield entry.name, str(entry.reason)
        elif entry.backend is not chosen.backend:
            try:
                yield entry.name, _why_not(problem, entry.backend, chosen)
            except GemmError as refusal:
                yield entry.name, as_options(str(refusal))
            except Exception as error:
                yield entry.name, f"the plugin failed: {type(error).__name__}: {error}"


def _why_not(problem: Problem, backend: Backend, chosen: Offer) -> str:
    if backend.priority is None:
        return "it runs only when it is named"
    where: Device | str | None = None if chosen.device.name == "cpu" else chosen.device.name
    if isinstance(chosen.device, DataSheet):
        where = chosen.device
        if where not in cards_of(backend).values():
            return f"it does not run on the {chosen.device.description}"
    (answer,) = survey(problem, [backend], where, ())
    if isinstance(answer, Refusal):
        return as_options(str(answer.error))
    if reason := backend.gives_way(problem.spec, answer.device):
        return reason
    lead = backend.priority - (chosen.backend.priority or 0)
    rank = "a lower" if lead < 0 else "a higher" if lead else "the same"
    return f"it takes the product too, at {rank} priority ({backend.priority})"
