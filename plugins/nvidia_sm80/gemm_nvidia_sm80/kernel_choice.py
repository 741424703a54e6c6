"""Which of the three kernels takes a product."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

from gemm import DType, Spec
from gemm_kit import LISTED, LazyList
from gemm_nvidia_common import Card, Design
from gemm_nvidia_sm80 import candidates, thin, tiny
from gemm_nvidia_sm80.config import Config, require


class Specialist(Protocol):
    """The module of a kernel for one family of shapes. It is right at other shapes too, only slower."""

    def suits(self, spec: Spec) -> bool: ...

    def configs(self, spec: Spec, card: Card, fixed: Mapping[str, Any]) -> Iterator[Config]: ...

    def design(self, spec: Spec, config: Config, card: Card) -> Design: ...


#: The first that suits a product takes it.
SPECIALISTS: Mapping[str, Specialist] = {"tiny": tiny, "thin": thin}
#: Fixing any of these names a kernel. Fixing another field, but for `start_early`, names the tiled one.
_OWN_FIELDS = {"team": "thin", "products": "tiny"}


def configs(spec: Spec, card: Card, fixed: Mapping[str, Any]) -> Sequence[Config]:
    name = fixed.get("kernel") or next((own for field, own in _OWN_FIELDS.items() if fixed.get(field)), "")
    if name in SPECIALISTS:
        require(
            _is_plain(spec),
            f"the {name} kernel is for true fp32 and fp64, with no gate, experts or batch_invariant",
        )
        return list(SPECIALISTS[name].configs(spec, card, fixed))
    if not (fixed.keys() <= {"start_early"} and (suited := specialists_for(spec))):
        return candidates.configs(spec, card, fixed)

    def listed() -> Iterator[Config]:
        for one in suited:
            yield from one.configs(spec, card, fixed)
        yield from candidates.configs(spec, card, fixed)

    return LazyList(itertools.islice(listed(), LISTED))


def specialists_for(spec: Spec) -> list[Specialist]:
    return [one for one in SPECIALISTS.values() if _is_plain(spec) and spec.k and one.suits(spec)]


def choices(spec: Spec, card: Card) -> Iterator[Mapping[str, Any]]:
    """The tiny kernel needs none, since a catalogue also plans tiny products of its kind."""
    yield from thin.choices(spec) if _is_plain(spec) else ()
    yield from candidates.choices(spec, card)


def _is_plain(spec: Spec) -> bool:
    is_wide = spec.a.dtype in (DType.fp32, DType.fp64) and not (spec.precision or spec.formats.is_packed)
    return is_wide and not (spec.pairs_columns or spec.offsets or spec.batch_invariant)
