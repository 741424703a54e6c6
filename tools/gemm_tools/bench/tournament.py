"""Finding the fastest of a backend's candidates for each case."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from gemm import DeviceError, GemmError, Plan
from gemm.contract import Device
from gemm_tools.bench.case import Case
from gemm_tools.bench.checking import Check, Inputs
from gemm_tools.bench.entrants import Entrant, Field
from gemm_tools.bench.heat import final, label, ranked
from gemm_tools.bench.pipeline import overlapped
from gemm_tools.bench.race import Race
from gemm_tools.bench.results import Timing
from gemm_tools.bench.rotation import Rotation

#: The leaders of the screening meet the untuned choice in a full race.
_FINALISTS = 3


@dataclass(frozen=True)
class Outcome:
    case: Case
    candidates: int = 0
    untuned: Timing | None = None
    winner: Timing | None = None
    #: The winner's configuration.
    config: Any = None
    refusal: str | None = None
    #: Wrong results and errors. One wrong candidate is a fault in the backend, so the case has no winner.
    failures: tuple[str, ...] = ()

    @property
    def gap(self) -> float | None:
        """How much longer the backend's own choice takes, as a share of the winner's time."""
        if self.untuned is None or self.winner is None or self.failures:
            return None
        return self.untuned.seconds / self.winner.seconds - 1


def tournament(cases: Sequence[Case], entrant: Entrant, race: Race, rounds: int) -> Iterator[Outcome]:
    """One checked outcome for each case, in order, as each is ready."""
    fields = entrant.build(cases, outputs=_FINALISTS + 1)
    jobs = [
        (case, field.error or partial(_measure, case, field, entrant.device, race, rounds))
        for case, field in zip(cases, fields, strict=True)
    ]
    for case, (outcome, failures) in zip(cases, overlapped(jobs, entrant.device, "tuning"), strict=True):
        if isinstance(outcome, DeviceError):
            yield Outcome(case, failures=(str(outcome),))
        elif isinstance(outcome, GemmError):
            yield Outcome(case, refusal=str(outcome))
        else:
            yield replace(outcome, failures=(*outcome.failures, *failures))


def _measure(
    case: Case, field: Field, device: Device, race: Race, rounds: int, data: Inputs, exact: Inputs
) -> tuple[Outcome, list[Check]]:
    rotation = Rotation(case, device, race)
    rotation.load(data.a, data.b)
    ranking = ranked(field.plans, rotation)
    finalists = list(dict.fromkeys([field.plans[0], *ranking[:_FINALISTS]]))
    timings, timed, _ = final(finalists, rotation, exact, rounds, runs=1)
    best = min(range(len(finalists)), key=lambda index: timings[index].seconds)

    failures = [str(error) for error in field.left_out if isinstance(error, DeviceError)]
    failures += _failures_on_exact_data(ranking, rotation, exact)
    outcome = Outcome(
        case, len(ranking), timings[0], timings[best], finalists[best].config, failures=tuple(failures)
    )
    return outcome, [partial(data.failures, timed)]


def _failures_on_exact_data(plans: Sequence[Plan], rotation: Rotation, exact: Inputs) -> Iterator[str]:
    """Each is checked at once, as the host may have no room for every candidate's output."""
    outputs, check = rotation.outputs(), exact.checker()
    for plan in plans:
        outputs.poison()
        if not (verdict := check(rotation.run_once(plan, outputs).to_numpy())):
            yield exact.failure(label(plan), verdict)
