"""The step for any instruction that makes one register from others, lane by lane."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

from gemm_emulator.decoder import Form
from gemm_emulator.lanes import EVERY_BYTE, poison_of, poisoned_lanes, taint_of
from gemm_emulator.program import Action
from gemm_emulator.scalars import Scalar
from gemm_emulator.warpgroup import Warpgroup

Compute = Callable[..., Any]
"""From the sources' unsigned bits to the result's. Predicates are sets of lanes."""
Spread = Callable[[list[Any], list[Any]], Any]
"""From the sources' values and taints to the result's taint."""


def elementwise(
    form: Form, result: Scalar, sources: Sequence[Scalar], compute: Compute, spread: Spread | None = None
) -> Action:
    """For the usual operands: the result, then the sources."""
    destination, *operands = form.expect(1 + len(sources))
    slots = [form.source(operand, scalar) for operand, scalar in zip(operands, sources, strict=True)]
    return assign(form, form.destination(destination, result), slots, compute, spread)


def assign(
    form: Form, destination: int, sources: Sequence[int], compute: Compute, spread: Spread | None = None
) -> Action:
    """Without `spread`, a lane's whole result is undefined if any byte of its sources is."""
    sizes = [form.size(slot) for slot in sources]
    pick = itemgetter(*sources) if len(sources) > 1 else itemgetter(slice(sources[0], sources[0] + 1))

    def action(group: Warpgroup, lanes: int) -> None:
        inputs = pick(group.values)
        poison = group.poison_in(sources, lanes)
        if poison and spread:
            taints = [
                taint_of(group.poison[slot], size)
                if size
                else poisoned_lanes(group.poison_in((slot,), lanes))
                for slot, size in zip(sources, sizes, strict=True)
            ]
            taint = spread(inputs, taints)
            poison = taint * EVERY_BYTE if isinstance(taint, int) else poison_of(taint)
        elif poison:
            poison = poisoned_lanes(poison) * EVERY_BYTE
        group.write(destination, lanes, compute(*inputs), poison)

    return action


def moving(compute: Compute, data: int) -> Spread:
    """For an instruction that only moves the bits of its first `data` sources, as the others direct.

    Compilers pack a defined half beside an undefined one and then use only the first.
    """

    def spread(values: list[Any], taints: list[Any]) -> Any:
        taint = compute(*taints[:data], *values[data:])
        for control in taints[data:]:
            taint = taint | -(control != 0).astype(taint.dtype)
        return taint

    return spread
