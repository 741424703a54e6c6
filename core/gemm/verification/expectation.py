"""`verify`, and the reusable `Expectation` behind it."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemm.epilogue import Activation
from gemm.errors import InvalidInput
from gemm.runtime.problem import Problem
from gemm.spec import Precision, Spec
from gemm.verification.call import Call
from gemm.verification.data import checked_seed
from gemm.verification.elements import Finding, examine
from gemm.verification.groups import verify_groups
from gemm.verification.packed import best, readings
from gemm.verification.products import Sums, regions, sums
from gemm.verification.region import Positions, Region
from gemm.verification.screen import Screen
from gemm.verification.verdict import BOUNDS, Bound, Verdict

#: Up to this many multiply-adds, every element is checked. Comparing one costs as much as `_ELEMENT_WORK`.
_FULL_CHECK_WORK, _ELEMENT_WORK = 1 << 34, 512
#: How many rows are sampled behind Freivalds' check.
_SAMPLED_ROWS = 64
#: This many of the most suspect rows go first, so that a wrong result fails soon.
_PRIME_SUSPECTS = 256
#: The most that an `Expectation` keeps of its products.
_KEPT_BYTES = 1 << 30


def verify(
    d: Any,
    a: Any,
    b: Any,
    *,
    c: Any = None,
    alpha: float = 1.0,
    beta: float | None = None,
    bias: Any = None,
    activation: Activation | None = None,
    scale_a: Any = None,
    scale_b: Any = None,
    out_dtype: object = None,
    precision: Precision | None = None,
    bound: Bound = "general",
    every_element: bool | None = None,
    seed: int = 0,
    offsets: Any = None,
    out: Any = None,
    batch_invariant: bool = False,
    backend: object = None,
    device: object = None,
    config: object = None,
) -> Verdict:
    """Whether `d` is a right result of `matmul` with these arguments.

    The last five do not change what is right, and are taken so that one set of keywords serves both calls.

    Args:
        c: Its values from before the call. If the result overwrote it, pass a copy.
        bound: "general" holds on any data. "tight" is for independent random data, and "exact" for integers
            whose sums need no rounding, such as those of `exact_operands`.
        every_element: By default, a huge result is screened as a whole and sampled rows are checked in full.
            An activation rules the screen out, so every element is then checked regardless.
        seed: Chooses those rows, and the screen's weights.
        offsets: Makes it a check of `grouped_matmul`.
    """

    def verdict(call: Call) -> Verdict:
        if offsets is not None:
            shared = {"precision": precision, "bound": bound, "every_element": every_element, "seed": seed}
            return verify_groups(call, d, functools.partial(verify, activation=activation, **shared))  # type: ignore[arg-type]
        result, problem = call.result(d)
        if "c" in call.views and result.size and (c is d or c is out or _same_start(call.views["c"], result)):
            raise InvalidInput("the result has overwritten c; pass a copy of c that was made before the call")
        return _Checker(call, bound, every_element, seed, kept_bytes=0).check(result, problem)

    arrays = {"a": a, "b": b, "c": c, "bias": bias, "scale_a": scale_a, "scale_b": scale_b}
    options = {"activation": activation, "out_dtype": out_dtype, "precision": precision}
    return best(map(verdict, readings(**arrays, offsets=offsets, alpha=alpha, beta=beta, **options)))


def verify_gradient(
    d: Any, a: Any, b: Any, z_in: Any, *, bound: Bound = "general", **arguments: Any
) -> Verdict:
    """Whether `d` is right for a gate's gradient, as `Spec.z_in` defines it. The rest are `verify`'s."""
    calls = readings(a=a, b=b, **arguments, gate={"z_in": z_in})
    if arguments.get("offsets") is not None:
        shared: dict[str, Any] = {name: arguments.get(name) for name in ("activation", "precision")}

        def of_group(d: Any, **own: Any) -> Verdict:
            """The rows that are in no group come with no `z_in`, as a plain product."""
            return (verify_gradient if "z_in" in own else verify)(d, bound=bound, **shared | own)

        return best(verify_groups(call, d, of_group) for call in calls)
    return best(
        _Checker(x, bound, every_element=True, seed=0, kept_bytes=0).check(*x.result(d)) for x in calls
    )


class Expectation:
    """What `verify` would expect of these arguments, worked out once for any number of results.

    It copies `c`, which a call may overwrite. The other arrays must not change while it is in use.
    """

    def __init__(
        self,
        a: Any,
        b: Any,
        *,
        c: Any = None,
        alpha: float = 1.0,
        beta: float | None = None,
        bias: Any = None,
        activation: Activation | None = None,
        scale_a: Any = None,
        scale_b: Any = None,
        out_dtype: object = None,
        precision: Precision | None = None,
        bound: Bound = "general",
        every_element: bool | None = None,
        seed: int = 0,
    ) -> None:
        arrays = {"a": a, "b": b, "c": c, "bias": bias, "scale_a": scale_a, "scale_b": scale_b}
        options = {"activation": activation, "out_dtype": out_dtype, "precision": precision}
        calls = list(readings(**arrays, alpha=alpha, beta=beta, **options))
        for call in (call for call in calls if "c" in call.views):
            call.views["c"] = call.views["c"].copy("K")
        self._readings = [(x, _Checker(x, bound, every_element, seed, _KEPT_BYTES)) for x in calls]

    def check(self, d: Any) -> Verdict:
        return best(checker.check(*call.result(d)) for call, checker in self._readings)


class _Checker:
    def __init__(
        self, call: Call, bound: Bound, every_element: bool | None, seed: int, kept_bytes: int
    ) -> None:
        if bound not in BOUNDS:
            raise InvalidInput(f"unknown bound {bound!r}; choose from {', '.join(BOUNDS)}")
        self._call, self._bound, self._seed, spec = call, bound, checked_seed(seed), call.spec
        self._kept: dict[int, list[Sums]] = {}
        self._room = kept_bytes
        self._screens: dict[bool, Screen] = {}
        if every_element is None:
            work = spec.d.layout.size * (spec.k + _ELEMENT_WORK)
            every_element = work <= _FULL_CHECK_WORK or spec.m <= 2 * _SAMPLED_ROWS
        screened = not every_element and spec.activation is None
        self._sample = _sampled_rows(spec, np.random.default_rng(seed)) if screened else None

    def check(self, d: NDArray[Any], problem: Problem) -> Verdict:
        bound = "exact" if problem.spec.d.dtype.is_integer else self._bound
        found, method = Finding(worst=0.0), "every element"
        if d.size:
            with np.errstate(all="ignore"):
                found = self._examine_planned_rows(d, bound)
                screened = self._sample is not None and found.worst <= 1
                if screened:
                    found = self._examine_suspects(d, bound, found)
            if found.count < d.size:
                rows = f"{found.count // d.shape[-1]:,} of {d.size // d.shape[-1]:,} rows in full"
                method = f"the whole output by Freivalds' method, and {rows}" if screened else rows
        return Verdict(
            ok=found.worst <= 1,
            worst=found.worst,
            index=_callers_index(found.index, d.shape, problem.result_shape) if d.size else None,
            got=found.got,
            expected=found.expected,
            allowed=found.allowed,
            bound=bound,
            checked=found.count,
            size=d.size,
            method=method,
            width=found.width,
            overflowed=found.overflowed,
        )

    def _examine_planned_rows(self, d: NDArray[Any], bound: Bound) -> Finding:
        spec, found = self._call.spec, Finding()
        rows: Positions = slice(0, spec.m) if self._sample is None else self._sample
        batch = tuple(slice(0, size) for size in spec.batch)
        for number, region in enumerate(regions(batch, rows, spec.n, spec.k)):
            known = self._kept.get(number) or self._sums(region)
            if number not in self._kept and self._room >= (size := sum(half.nbytes for half in known)):
                self._kept[number], self._room = known, self._room - size
            found += examine(self._call, d, region, known, bound)
        return found

    def _examine_suspects(self, d: NDArray[Any], bound: Bound, found: Finding) -> Finding:
        exact = bound == "exact"
        if exact not in self._screens:
            random = np.random.default_rng([self._seed, 1])
            self._screens[exact] = Screen(self._call, exact, random, d[..., self._sample, :])
        suspicion = self._screens[exact].suspicion(d)
        suspicion[..., self._sample] = 0
        for region in _suspect_regions(self._call.spec, suspicion):
            if found.worst > 1 and region.columns.start == 0:
                break
            found += examine(self._call, d, region, self._sums(region), bound)
        return found

    def _sums(self, region: Region) -> list[Sums]:
        return [sums(self._call, half, self._bound) for half in self._call.halves(region).values()]


def _sampled_rows(spec: Spec, random: np.random.Generator) -> NDArray[np.intp]:
    """A row from each band, the first and the last, and those at which a 32-bit offset would wrap."""
    band = max(1, spec.m // _SAMPLED_ROWS)
    starts = np.arange(0, spec.m, band)
    rows = [0, spec.m - 1, *random.integers(starts, np.minimum(starts + band, spec.m))]
    all_rows = math.prod(spec.batch) * spec.m
    for length in filter(None, (spec.n, spec.k)):
        for bits in range(28, 33):  # 2^31 and 2^32, counted in elements or in bytes
            wraps = (1 << bits) // length
            rows += [row % spec.m for row in (wraps - 1, wraps, wraps + 1) if 0 <= row < all_rows]
    return np.unique(np.array(rows, np.intp))


def _suspect_regions(spec: Spec, suspicion: NDArray[np.float64]) -> Iterator[Region]:
    """The suspect rows of each matrix, the most suspect first."""
    for matrix in np.argwhere((suspicion > 1).any(-1)):
        scores = suspicion[tuple(matrix)]
        rows = np.flatnonzero(scores > 1)
        rows = rows[np.argsort(-scores[rows], kind="stable")]
        batch = tuple(slice(int(i), int(i) + 1) for i in matrix)
        for some in (rows[:_PRIME_SUSPECTS], rows[_PRIME_SUSPECTS:]):
            if len(some):
                yield from regions(batch, np.sort(some), spec.n, spec.k)


def _callers_index(index: tuple[int, ...], stack: tuple[int, ...], shape: tuple[int, ...]) -> tuple[int, ...]:
    """Drop the axes that a vector operand added."""
    return tuple(map(int, np.unravel_index(np.ravel_multi_index(index, stack), shape)))


def _same_start(first: NDArray[Any], second: NDArray[Any]) -> bool:
    return first.ctypes.data == second.ctypes.data
