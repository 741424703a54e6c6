"""Holding each element of a result to its bound."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemm.dtypes import DType
from gemm.epilogue import Expression
from gemm.verification import bounds
from gemm.verification.call import Call
from gemm.verification.conversion import (
    Floats,
    largest,
    round_to,
    roundoff,
    smallest,
    widen_tile,
)
from gemm.verification.evaluation import evaluate
from gemm.verification.products import Sums
from gemm.verification.region import Region
from gemm.verification.slack import Argument, Slack, audit, far_out, look_closer
from gemm.verification.tiling import Tile, in_parallel, tiles
from gemm.verification.verdict import Bound

#: A sum is lopsided if it comes to this share of its terms' magnitudes. Its usual error is then generous.
_LOPSIDED = 1 / 8


@dataclass(frozen=True)
class Finding:
    """The worst of some elements, and totals over all of them."""

    worst: float = -1.0
    index: tuple[int, ...] = ()
    got: float = 0.0
    expected: float = 0.0
    allowed: float = 0.0
    count: int = 0
    overflowed: int = 0
    total_allowed: float = 0.0
    total_expected: float = 0.0

    def __add__(self, other: Finding) -> Finding:
        return replace(
            other if other.worst > self.worst else self,
            count=self.count + other.count,
            overflowed=self.overflowed + other.overflowed,
            total_allowed=self.total_allowed + other.total_allowed,
            total_expected=self.total_expected + other.total_expected,
        )

    @property
    def width(self) -> float:
        if not self.total_allowed:
            return 0.0
        return self.total_allowed / self.total_expected if 0 < self.total_expected < math.inf else math.inf


def examine(call: Call, d: NDArray[Any], region: Region, sums: Sequence[Sums], bound: Bound) -> Finding:
    """`sums` has those of each of the region's `Call.halves`."""

    def examine_tile(tile: Tile) -> Finding:
        part = region.part(tile)
        halves = zip(call.halves(part).items(), sums, strict=True)
        arguments = [Argument(call, name, half, own[tile]) for (name, half), own in halves]
        values = call.saved(part) | {one.name: one.value for one in arguments}
        comparisons = (
            _Comparison(call, d, part.shifted(index * call.spec.n), formula, values, arguments, bound)
            for index, formula in enumerate(call.epilogue.outputs)
        )
        return sum((one.finding() for one in comparisons), Finding())

    return sum(in_parallel(examine_tile, tiles(region.shape)), Finding())


class _Comparison:
    """One output of the epilogue over a region, beside what the result has there.

    An element's `share` is its error over what it is allowed, so up to 1 is right. The first estimate
    settles nearly all, and `finding` revises it for the rest.
    """

    def __init__(
        self,
        call: Call,
        d: NDArray[Any],
        region: Region,
        formula: Expression,
        values: dict[str, Floats],
        arguments: Sequence[Argument],
        bound: Bound,
    ) -> None:
        spec, out = call.spec, DType.parse(d.dtype)
        self.call, self.region, self.out = call, region, out
        self.formula, self.values, self.arguments = formula, values, arguments
        self.is_exact = bound == "exact"
        self.follows_the_data = not self.is_exact and bounds.follows_the_data(spec)
        self.got, self.expected = widen_tile(region.take(d)), evaluate(formula, values)

        # `relative` is the slack and the final rounding. `allowed` adds what underflow may lose.
        if self.is_exact and not bounds.activation_error(spec, formula):
            if not out.is_integer:
                self.expected = widen_tile(round_to(round_to(self.expected, bounds.working_type(spec)), out))
            self.allowed = self.relative = self.slack = np.zeros_like(self.got)
        else:
            self.slack = self.slacks.given([one.sums.usual for one in arguments])
            self.relative = self.slack + roundoff(out) * (np.abs(self.expected) + self.slack)
            self.allowed = self.relative + (smallest(out) / 2 + sum(one.underflow for one in arguments))

        self.error = np.abs(self.got - self.expected)
        self.share = np.where(self.error == 0, 0.0, self.error / self.allowed)
        #: Where the activation's arguments are finite, and where the bound is too.
        self.finite = functools.reduce(np.logical_and, map(np.isfinite, values.values()))
        self.ordinary = self.finite & np.isfinite(self.relative)

    @functools.cached_property
    def slacks(self) -> Slack:
        return Slack(self.call, self.formula, self.values, self.arguments)

    def finding(self) -> Finding:
        overflowed = 0
        if not (self.share <= 1).all() or not self.ordinary.all():
            self._judge_exceptions()
            overflowed = int(np.count_nonzero(self.finite & ~np.isfinite(self.got) & (self.share <= 1)))
        if self.follows_the_data and self.share.max() <= 1:
            self._audit_lopsided_sums()

        at = np.unravel_index(np.argmax(self.share), self.share.shape)
        return Finding(
            worst=float(self.share[at]),
            index=tuple(map(int, self.region.elements(at))),
            got=float(self.got[at]),
            expected=float(self.expected[at]),
            allowed=float(self.allowed[at]),
            count=self.share.size,
            overflowed=overflowed,
            total_allowed=float(self.relative.sum(where=self.ordinary)),
            total_expected=float(np.abs(self.expected).sum(where=self.ordinary)),
        )

    def _judge_exceptions(self) -> None:
        """Infinities, NaNs, and errors beyond the usual."""
        got, expected, u = self.got, self.expected, roundoff(self.out)
        # Rounding gives infinity from half a step above the largest value, so only the way there is an error.
        beyond = np.isinf(got) & self.ordinary & np.isfinite(expected)
        threshold = largest(self.out) * (1 + u / (2 - 2 * u))
        self.error = np.where(beyond, np.maximum(threshold - np.sign(got) * expected, 0), self.error)
        self.allowed = np.where(beyond, self.slack, self.allowed)
        self.share = share = np.where(self.error == 0, 0.0, self.error / self.allowed)
        share[~self.ordinary | np.isnan(share)] = np.inf
        share[_special_values_agree(self.formula, self.values, got, expected)] = 0
        if len(self.values) > 1:  # a gate
            share[self.slacks.has_open_infinity() & ~np.isfinite(expected) & ~np.isfinite(got)] = 0
        if not self.is_exact:
            self._excuse_overflow_on_the_way()
        if self.follows_the_data and np.isfinite(share).all():
            self._explain_unusual_errors()
        share[beyond] = np.where(share[beyond] <= 1, 0, np.inf)

    def _excuse_overflow_on_the_way(self) -> None:
        got = self.got
        excused, unbounded = np.any([_overflow_on_the_way(self.call, got, x) for x in self.arguments], 0)
        unbounded |= np.isinf(self.slack) & self.finite & np.isfinite(self.expected) & ~np.isnan(got)
        self.share[excused | unbounded] = 0
        self.relative = np.where(unbounded, np.inf, self.relative)
        self.ordinary |= unbounded
        self.finite |= unbounded

    def _explain_unusual_errors(self) -> None:
        unusual, rounded = np.nonzero(self.share > 1), 1 + roundoff(self.out)
        excess = (self.error - self.allowed)[unusual] / rounded
        more = look_closer(self.call, unusual, self.slacks, excess) * rounded
        self.allowed[unusual] += more
        self.relative[unusual] += more
        self.share[unusual] = self.error[unusual] / self.allowed[unusual]

    def _audit_lopsided_sums(self) -> None:
        each = [np.abs(one.sums.product) > _LOPSIDED * one.sums.magnitude for one in self.arguments]
        lopsided, rounded = np.any(each, 0) & (self.share > 0), 1 + roundoff(self.out)
        if lopsided.any():
            needed = np.where(lopsided, self.slack + (self.error - self.allowed) / rounded, 0)
            wrong, found = audit(self.call, self.slacks, self.slack, needed)
            self.allowed[wrong] -= (self.slack[wrong] - found) * rounded
            self.share[wrong] = self.error[wrong] / self.allowed[wrong]


def _special_values_agree(
    formula: Expression, values: dict[str, Floats], got: Floats, expected: Floats
) -> NDArray[np.bool_]:
    agree: NDArray[np.bool_] = (got == expected) | (np.isnan(got) & np.isnan(expected))
    # The formula has 0 · inf there, but may have a limit.
    undefined = np.any([np.isinf(x) for x in values.values()], 0) & np.isnan(expected)
    agree[undefined] |= got[undefined] == evaluate(formula, far_out(values, undefined))
    return agree


def _overflow_on_the_way(
    call: Call, got: Floats, argument: Argument
) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Where finite inputs may overflow in some order of summation: the elements that this explains, and
    those for which even fp64 overflows, so that nothing can be said.
    """
    spec, region, sums = call.spec, argument.region, argument.sums
    peak = np.maximum(argument.terms, max(1.0, abs(call.alpha)) * sums.magnitude)
    explained = ~np.isfinite(got) | ((got == 0) & (spec.activation is not None))
    limit = largest(bounds.working_type(spec)) / (1 + bounds.summation_error(spec, tight=False))
    excused = explained & np.isfinite(peak) & (peak >= limit)
    unbounded = np.zeros_like(excused)
    if spec.a.dtype is DType.fp64 and np.isinf(sums.magnitude).any():
        depth = slice(0, spec.k)
        rows = np.isfinite(Region(region.batch, region.rows, depth).take(call.views["a"]))
        columns = np.isfinite(Region(region.batch, depth, region.columns).take(call.views["b"]))
        unbounded = np.isinf(sums.magnitude) & rows.all(-1, keepdims=True) & columns.all(-2, keepdims=True)
    return excused, unbounded
