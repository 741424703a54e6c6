"""Racing one backend against a peer over a list of cases."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from gemm import DeviceError, GemmError
from gemm.contract import Device
from gemm_tools.bench.case import Case
from gemm_tools.bench.checking import Check, Inputs
from gemm_tools.bench.entrants import Entrant, Field
from gemm_tools.bench.heat import final, ranked
from gemm_tools.bench.pipeline import overlapped
from gemm_tools.bench.race import Race
from gemm_tools.bench.results import Row, Timing
from gemm_tools.bench.rotation import Rotation

#: The peer is the fastest of this many of its configurations.
PEER_CONFIGS = 16


def benchmark(
    cases: Sequence[Case], entrant: Entrant, peer: Entrant | None, race: Race, rounds: int, runs: int
) -> Iterator[Row]:
    """One checked row for each case, in order, as each is ready."""
    # The backend, the peer's best and the peer's first each write outputs of their own.
    outputs = 3 if peer else 1
    fields = entrant.build(cases, outputs)
    rivals = peer.build([rival_case(x, peer) for x in cases], outputs) if peer else [Field() for _ in cases]
    jobs = [
        (case, field.error or partial(_measure, case, field, rival, entrant.device, race, rounds, runs))
        for case, field, rival in zip(cases, fields, rivals, strict=True)
    ]
    for case, (row, failures) in zip(cases, overlapped(jobs, entrant.device, "racing"), strict=True):
        row = _with_error(Row(case), row) if isinstance(row, GemmError) else row
        yield replace(row, failures=(*row.failures, *failures))


def rival_case(case: Case, peer: Entrant) -> Case:
    """A packed weight takes the place of a dense one, so a peer that lacks the format is raced on that."""
    dtype, _, packed_a, packed_b = case.factors
    if packed_a or not packed_b or (dtype.name, packed_b.name) in peer.backend.capabilities.packed:
        return case
    return replace(case, dtype=dtype.name)


def _measure(
    case: Case,
    ours: Field,
    peer: Field,
    device: Device,
    race: Race,
    rounds: int,
    runs: int,
    data: Inputs,
    exact: Inputs,
) -> tuple[Row, list[Check]]:
    rotation = Rotation(case, device, race)
    rotation.load(data.a, data.b)
    plans = [ours.plans[0]]
    if peer.plans:
        best, first = ranked(peer.plans, rotation)[0], peer.plans[0]
        # The best runs twice, and how far it is from itself shows the noise.
        plans += [best, best] if best is first else [best, first, best]
    timings, timed, exactly = final(plans, rotation, exact, rounds, runs)
    row = _with_error(_row(case, *timings), peer.error)
    return row, [partial(data.failures, timed), partial(exact.failures, exactly)]


def _row(case: Case, ours: Timing, *theirs: Timing) -> Row:
    if not theirs:
        return Row(case, ours)
    best, again = theirs[0], theirs[-1]
    first = theirs[1] if len(theirs) == 3 else best
    return Row(case, ours, best, first, again)


def _with_error(row: Row, error: GemmError | None) -> Row:
    if isinstance(error, DeviceError):
        return replace(row, failures=(str(error),))
    return replace(row, refusal=str(error)) if error else row
