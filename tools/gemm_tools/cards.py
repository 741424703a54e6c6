"""Where a command that only plans or compiles does so: on a device, or on an absent card's data sheet."""

from __future__ import annotations

import re
from collections.abc import Mapping

from gemm import InvalidInput, Unsupported
from gemm.cli.kit import Placement, place, placements
from gemm.contract import Backend, Device
from gemm.diagnostics import Explains
from gemm.runtime.config import fixed_fields
from gemm.runtime.dispatch import automatic_backends
from gemm.runtime.registry import find_backend, registry


def places(
    backend: str | None, device: str | None, card: str | None, config: str | None = None
) -> list[Placement]:
    """Best first. If a named backend's hardware is absent, its own card's data sheet stands in."""
    if card and device:
        raise InvalidInput("give --card for an absent card, or --device for one that is here")
    if card:
        return _on_card(_card_name(card), backend, config)
    if not backend:
        return placements(device, config)
    placement = place(backend, device)
    if placement.absence and (cards := cards_of(placement.backend)):
        return [Placement(placement.backend, next(iter(cards.values())))]
    return [placement]


def cards_of(backend: Backend) -> Mapping[str, Device]:
    return backend.cards() if isinstance(backend, Explains) else {}


def _card_name(text: str) -> str:
    known = sorted({name for backend in registry().backends for name in cards_of(backend)})
    if (name := re.sub(r"[\s_-]|nvidia", "", text.lower())) not in known:
        raise InvalidInput(f"unknown card {text!r}; choose from {', '.join(known)}")
    return name


def _on_card(card: str, backend: str | None, config: str | None) -> list[Placement]:
    if backend:
        named = find_backend(backend)
        if card not in (cards := cards_of(named)):
            others = ", ".join(cards) or "none"
            raise Unsupported(f"{named.name} has no plans for card {card}; it has for {others}")
        return [Placement(named, cards[card])]
    sheet = next(cards[card] for cards in map(cards_of, registry().backends) if card in cards)
    eligible = automatic_backends(sheet.name, fixed_fields(config or ""))
    if found := [Placement(one, cards_of(one)[card]) for one in eligible if card in cards_of(one)]:
        return found
    lack = "has those config fields" if config else "runs unless it is named"
    raise Unsupported(f"no backend for card {card} {lack}; name one with --backend")
