"""The data that a case is run on, and checking what was made of it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from gemm.cli.job import routed_offsets
from gemm.verification import Expectation, Verdict, normal, verify
from gemm.verification.exact import exact_factors, poisoned
from gemm.verification.packed_data import packed_data
from gemm_tools.bench.case import Case

#: Each contestant's name, with the outputs that it wrote.
Outputs = Sequence[tuple[str, Sequence[NDArray[Any]]]]
#: Work for the host alone, which gives one message for each failure.
Check = Callable[[], list[str]]

#: Right outputs mostly have the same bits, so a few are remembered, and their twins need no second check.
_REMEMBERED = 4


@dataclass(frozen=True)
class Inputs:
    case: Case
    #: NumPy arrays, or packed matrices.
    a: Any
    b: Any
    bound: Literal["tight", "exact"]

    def checker(self) -> Callable[[NDArray[Any]], Verdict]:
        given: dict[str, Any] = {
            "a": self.a,
            "b": self.b,
            "bound": self.bound,
            **self.case.keywords(extra_inputs(self.case)),
        }
        given |= {"activation": self.case.activation or None, "precision": self.case.precision}
        judge = partial(verify, **given) if self.case.experts else Expectation(**given).check
        seen: list[tuple[NDArray[Any], Verdict]] = []

        def check(output: NDArray[Any]) -> Verdict:
            bits = output.view(f"u{output.itemsize}")
            for other, verdict in seen:
                if np.array_equal(bits, other):
                    return verdict
            verdict = judge(output)
            if len(seen) < _REMEMBERED:
                seen.append((bits, verdict))
            return verdict

        return check

    def failures(self, outputs: Outputs) -> list[str]:
        check = self.checker()
        wrong = [(name, next((v for v in map(check, arrays) if not v), None)) for name, arrays in outputs]
        return [self.failure(name, verdict) for name, verdict in wrong if verdict is not None]

    def failure(self, name: str, verdict: Verdict) -> str:
        return f"{name} is wrong on {'exact integers' if self.bound == 'exact' else 'random data'}: {verdict}"


def random_inputs(case: Case) -> Inputs:
    """What is timed. Zeros or small integers would draw less power, and so run at a higher clock."""
    a, b = (
        packed_data(operand, "random", is_b=side == 1)
        if operand.packing
        else normal(operand.layout.shape, operand.dtype, seed=side, order=case.layout[side])
        for side, operand in enumerate(case.operands[:2])
    )
    return Inputs(case, a, b, "tight")


def exact_inputs(case: Case) -> Inputs:
    """Data on which one lost term shows. At a long K, it hides within the rounding of random data."""
    return Inputs(case, *exact_factors(*case.operands), "exact")


def extra_inputs(case: Case) -> dict[str, NDArray[Any]]:
    """The bias, scales and offsets. They are exact, and so serve both kinds of data."""
    random, arrays = np.random.default_rng(0), {}
    for name, operand in case.extras.items():
        shape = operand.layout.shape
        if name == "offsets":
            values: NDArray[Any] = routed_offsets(case.k if case.along_k else case.m, case.experts, random)
        elif name == "bias":
            values = random.integers(-8, 9, shape)
        else:
            values = np.exp2(random.integers(-3, 0, shape))
        arrays[name] = poisoned(operand)
        arrays[name][...] = values
    return arrays
