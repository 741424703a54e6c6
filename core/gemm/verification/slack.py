"""The *slack* of some elements: how far from their true values they may lie before the final rounding.

Each has a *usual* slack, which needs no explaining. Where the bound follows the data, an element that needs
more, or that uses much of it, is held to what its own terms can lose. docs/numerics.md derives both.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemm.epilogue import Expression, Variable, Z, derivative
from gemm.verification import bounds
from gemm.verification.call import Call
from gemm.verification.conversion import (
    Floats,
    smallest,
    smallest_normal,
)
from gemm.verification.evaluation import evaluate
from gemm.verification.losses import allowances
from gemm.verification.products import Sums
from gemm.verification.region import Elements, Region
from gemm.verification.sensitivity import largest_slope, magnitude, slopes_within

#: How many terms are looked at together.
_TERMS = 1 << 17
#: So many elements of a tile must explain their errors, if they use this share of their usual slack.
_AUDITED, _NOTABLE = 2, 1 / 512
#: An underflow that scales have magnified is excused up to this share of the terms' magnitudes.
_HARMLESS_UNDERFLOW = 2.0**-10
#: Stands in for an infinite argument. fp64 holds the product of two.
_FAR_OUT = 2.0**400


class Argument:
    """An argument of the activation: the linear part of the epilogue, on one sum of each of some elements."""

    def __init__(self, call: Call, name: str, region: Region, sums: Sums) -> None:
        self.name, self.region, self.sums, self._call = name, region, sums, call
        variables = call.variables(region) | {"sum": sums.product}
        self.value = evaluate(call.epilogue.linear, variables)
        self.terms: Floats = magnitude(call.epilogue.linear, variables)

    @functools.cached_property
    def underflow(self) -> Floats | float:
        return _underflow(self._call, self.region, self.sums)


class Slack:
    """That of one output of the epilogue, whose variables have these `values`."""

    def __init__(
        self, call: Call, formula: Expression, values: dict[str, Floats], arguments: Sequence[Argument]
    ) -> None:
        self.arguments, self._formula, self._values, self._alpha = arguments, formula, values, abs(call.alpha)
        self._of_terms = [bounds.epilogue_error(call.spec) * one.terms for one in arguments]
        if math.isinf(largest_slope(formula)):  # which can magnify even an underflow
            self._of_terms = [x + one.underflow for x, one in zip(self._of_terms, arguments, strict=True)]
        self._rate = bounds.activation_error(call.spec, formula)
        self._own = self._rate * magnitude(formula, values) if self._rate else None

    def given(self, sum_errors: Sequence[Floats], at: Any = ...) -> Floats:
        """For the elements that `at` picks, if each argument's sum over K may be off by so much."""
        radii = self._radii(sum_errors, at)
        if self._formula == Z:
            return radii["z"]
        slack = self._spread({name: x[at] for name, x in self._values.items()}, radii)
        return slack if self._own is None else slack + self._own[at]

    def has_open_infinity(self) -> NDArray[np.bool_]:
        """Where an infinity meets a factor that is within its error of zero, and so has no sure sign."""
        formula, values = self._formula, self._values
        at: NDArray[np.bool_] = np.any([np.isinf(x) for x in values.values()], 0)
        far, is_finite = far_out(values, at), {name: np.isfinite(x[at]) for name, x in values.items()}
        radii = self._radii([one.sums.usual[at] for one in self.arguments], at)
        slack = self._spread(far, {name: np.where(is_finite[name], x, 0) for name, x in radii.items()})
        slack += self._rate * magnitude(formula, far)
        matters = [is_finite[x] & (evaluate(derivative(formula, Variable(x)), far) != 0) for x in values]
        at[at.copy()] = np.any(matters, 0) & (np.abs(evaluate(formula, far)) <= slack)
        return at

    def _radii(self, sum_errors: Sequence[Floats], at: Any) -> dict[str, Floats]:
        each = zip(self.arguments, sum_errors, self._of_terms, strict=True)
        return {one.name: self._alpha * error + of_terms[at] for one, error, of_terms in each}

    def _spread(self, values: dict[str, Floats], radii: dict[str, Floats]) -> Floats:
        slopes = slopes_within(self._formula, values, radii)
        spread: Floats = functools.reduce(np.add, map(np.multiply, slopes, radii.values()))
        return spread


def look_closer(call: Call, unusual: Elements, slacks: Slack, excess: Floats) -> Floats:
    """How much more than the usual slack some elements may have, given the `excess` that each needs.

    The most unusual go first. One that is wrong settles the matter, and the rest are given the worst case.
    """
    usual = slacks.given([one.sums.usual[unusual] for one in slacks.arguments], unusual)
    most = slacks.given([one.sums.most[unusual] for one in slacks.arguments], unusual)
    needed = usual + excess
    granted, queue = most.copy(), np.argsort(usual / needed)
    count = 1
    while len(queue) and (needed <= granted).all():
        some, queue = queue[:count], queue[count:]
        count = max(1, min(4 * count, _TERMS // call.spec.k))
        at = tuple(positions[some] for positions in unusual)
        found = _explained(call, at, slacks, needed[some])
        granted[some] = np.fmin(most[some], np.maximum(usual[some], found))
    return granted - usual


def audit(call: Call, slacks: Slack, usual: Floats, needed: Floats) -> tuple[Elements, Floats]:
    """Hold the elements that need the most of their usual slack to their own terms.

    It gives those that fail, and the slack that they are due.
    """
    least = slacks.given([np.zeros(()) for _ in slacks.arguments])
    used = ((needed - least) / (usual - least)).ravel()
    worst = np.flatnonzero(used > _NOTABLE)
    if len(worst) > _AUDITED:
        worst = worst[np.argpartition(used[worst], -_AUDITED)[-_AUDITED:]]
    at = np.unravel_index(worst, needed.shape)
    found = _explained(call, at, slacks, needed[at]) if len(worst) else needed[at]
    wrong = found < needed[at]
    return tuple(positions[wrong] for positions in at), found[wrong]


def _explained(call: Call, at: Elements, slacks: Slack, needed: Floats) -> Floats:
    """The slack that some elements' own terms justify. The search ends once each has what it needs."""
    found = np.zeros_like(needed)
    most = [found for _ in slacks.arguments]
    each: Any = (allowances(call, one.region.elements(at)) for one in slacks.arguments)
    for by_one_order in itertools.zip_longest(*each, fillvalue=0.0):
        most = [np.maximum(known, new) for known, new in zip(most, by_one_order, strict=True)]
        found = slacks.given(most, at)
        if (needed <= found).all():
            break
    return found


def _underflow(call: Call, region: Region, sums: Sums) -> Floats | float:
    """What each element may lose below the working type's normal range, where the steps stop shrinking."""
    spec, scale_a, scale_b = call.spec, call.largest_scales("a", region), call.largest_scales("b", region)
    depths = [
        depth for depth in (spec.block_a and spec.block_a[1], spec.block_b and spec.block_b[0]) if depth
    ]
    # Every term is rounded before its scales apply, and each sum that is scaled between the two of them.
    scaled_sums = -(-spec.k // min(depths)) if depths else 1
    steps = (spec.k + 8) * scale_a * scale_b + scaled_sums * np.fmax(1, np.fmax(scale_a, scale_b))
    lost: Floats = smallest(bounds.working_type(spec)) * abs(call.alpha) * steps
    lost = np.where(np.isfinite(lost), lost, 0)
    if lost.max() > (normal := smallest_normal(bounds.working_type(spec))):
        lost = np.fmin(lost, np.fmax(normal, _HARMLESS_UNDERFLOW * abs(call.alpha) * sums.magnitude))
    return lost + 2 * smallest(bounds.working_type(spec))


def far_out(values: dict[str, Floats], at: Any) -> dict[str, Floats]:
    """The values that `at` picks, with a huge number for each infinity."""
    return {name: np.where(np.isinf(x[at]), np.sign(x[at]) * _FAR_OUT, x[at]) for name, x in values.items()}
