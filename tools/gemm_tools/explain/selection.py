"""Choosing a backend and a configuration through dispatch, on a device or on a data sheet."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from gemm import GemmError, InvalidInput, Unsupported
from gemm.cli.kit import Placement, place, placements
from gemm.cli.output import as_options
from gemm.cli.placement import in_turn
from gemm.contract import Backend, Device
from gemm.diagnostics import DataSheet, Explains, Explanation
from gemm.runtime.config import Fixed, fixed_fields
from gemm.runtime.dispatch import Offer, Refusal, automatic_backends, survey
from gemm.runtime.problem import Problem
from gemm.runtime.registry import find_backend, registry
from gemm.spec import Spec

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
        places = _places(backend, device, card and _card_name(card), config)
        chosen = _first_offer(problem, places, fixed)
    except Unsupported as refusal:
        raise Unsupported(as_options(str(refusal))) from None
    costs, explanation = _explained(chosen)
    return Selection(
        chosen.backend,
        chosen.device,
        chosen.spec,
        chosen.configs,
        costs,
        bool(backend),
        chosen.is_tuned,
        bool(fixed),
        explanation,
        dict(_others(problem, chosen)),
    )


def _first_offer(problem: Problem, places: list[Placement], fixed: Fixed) -> Offer:
    refusals = []
    for one in in_turn(places, problem.spec):
        (answer,) = survey(problem, [one.backend], one.device, fixed, 1 + _RUNNERS_UP)
        if isinstance(answer, Offer):
            return answer
        refusals.append(str(answer.error))
    raise Unsupported("; ".join(dict.fromkeys(refusals)))


def _places(backend: str | None, device: str | None, card: str | None, config: str | None) -> list[Placement]:
    if card and backend:
        if card not in (cards := _cards(named := find_backend(backend))):
            raise Unsupported(
                f"{named.name} has no plans for card {card}; it has for {', '.join(cards) or 'none'}"
            )
        return [Placement(named, cards[card])]
    if card:
        sheet = next(cards[card] for cards in map(_cards, registry().backends) if card in cards)
        eligible = automatic_backends(sheet.name, fixed_fields(config or ""))
        if found := [Placement(one, _cards(one)[card]) for one in eligible if card in _cards(one)]:
            return found
        raise Unsupported(f"no backend for card {card} has those config fields; name one with --backend")
    if backend is None:
        return placements(device, config)
    placement = place(backend, device)
    if placement.absence and (cards := _cards(placement.backend)):
        return [Placement(placement.backend, next(iter(cards.values())))]
    return [placement]


def _cards(backend: Backend) -> dict[str, Device]:
    return dict(backend.cards()) if isinstance(backend, Explains) else {}


def _card_name(text: str) -> str:
    known = sorted({name for backend in registry().backends for name in _cards(backend)})
    if (name := re.sub(r"[\s_-]|nvidia", "", text.lower())) not in known:
        raise InvalidInput(f"unknown card {text!r}; choose from {', '.join(known)}")
    return name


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
        if where not in _cards(backend).values():
            return f"it does not run on the {chosen.device.description}"
    (answer,) = survey(problem, [backend], where, ())
    if isinstance(answer, Refusal):
        return as_options(str(answer.error))
    if reason := backend.gives_way(problem.spec, answer.device):
        return reason
    is_lower = backend.priority < (chosen.backend.priority or 0)
    return f"it takes the product too, at a {'lower' if is_lower else 'higher'} priority ({backend.priority})"
