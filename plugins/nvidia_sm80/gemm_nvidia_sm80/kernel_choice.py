"""Which of the three kernels takes a product."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

from gemm import DType, Spec, Unsupported
from gemm_kit import LISTED, LazyList
from gemm_nvidia_common import Card, Design
from gemm_nvidia_sm80 import candidates, thin, tiny
from gemm_nvidia_sm80.config import Config, require


class Specialist(Protocol):
    """The module of a kernel for one family of shapes. It is right at other shapes too, only slower."""

    #: The field of `Config` that only this kernel uses. Fixing it selects the kernel.
    OWN_FIELD: str

    def suits(self, spec: Spec) -> bool:
        """Whether it should take the product by default."""

    def configure(self, spec: Spec, card: Card, fixed: Mapping[str, Any]) -> Config:
        """Fill in the fields that are not given, by rule, and check the whole."""

    def design(self, spec: Spec, config: Config, card: Card) -> Design: ...


#: The first that suits a product takes it.
SPECIALISTS: Mapping[str, Specialist] = {"tiny": tiny, "thin": thin}


def configs(spec: Spec, card: Card, fixed: Mapping[str, Any]) -> Sequence[Config]:
    """Fixing any field but `start_early` selects the tiled kernel, unless the fields select another."""
    implied = (name for name, one in SPECIALISTS.items() if fixed.get(one.OWN_FIELD))
    name = fixed.get("kernel") or next(implied, "")
    if name in SPECIALISTS:
        require(
            _is_plain(spec),
            f"the {name} kernel is for true fp32 and fp64, with no gate, experts or batch_invariant",
        )
        return list(_configs_of(SPECIALISTS[name], spec, card, fixed))
    if not (fixed.keys() <= {"start_early"} and (suited := specialists_for(spec))):
        return candidates.configs(spec, card, fixed)

    def listed() -> Iterator[Config]:
        for one in suited:
            yield from _configs_of(one, spec, card, fixed)
        yield from candidates.configs(spec, card, fixed)

    return LazyList(itertools.islice(listed(), LISTED))


def specialists_for(spec: Spec) -> list[Specialist]:
    return [one for one in SPECIALISTS.values() if _is_plain(spec) and spec.k and one.suits(spec)]


def choices(spec: Spec, card: Card) -> Iterator[Mapping[str, Any]]:
    """The tiny kernel needs none, since a catalogue also plans tiny products of its kind."""
    yield from thin.choices(spec) if _is_plain(spec) else ()
    yield from candidates.choices(spec, card)


def _configs_of(specialist: Specialist, spec: Spec, card: Card, fixed: Mapping[str, Any]) -> Iterator[Config]:
    """Its rule's choice, and then those with its own field halved and doubled, for `gemm tune` to try."""
    yield (best := specialist.configure(spec, card, fixed))
    if (field := specialist.OWN_FIELD) not in fixed:
        for value in (getattr(best, field) // 2, getattr(best, field) * 2):
            with contextlib.suppress(Unsupported):
                yield specialist.configure(spec, card, {**fixed, field: value})


def _is_plain(spec: Spec) -> bool:
    """Whether the thin and the tiny kernel can take it."""
    is_wide = spec.a.dtype in (DType.fp32, DType.fp64) and not (spec.precision or spec.formats.is_packed)
    return is_wide and not (spec.pairs_columns or spec.offsets or spec.batch_invariant)
