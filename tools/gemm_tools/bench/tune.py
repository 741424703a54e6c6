"""`gemm tune`."""

import math
import random
import statistics
from collections.abc import Sequence
from dataclasses import asdict
from typing import Annotated

import typer

from gemm import InvalidInput, Unsupported
from gemm.cli.factors import dtype_for
from gemm.cli.kit import JsonFlag, json_text, note, progress_bar, say
from gemm.contract import NoConfig
from gemm.runtime.tuning import VARIABLE, tuning_path
from gemm_tools.bench import options
from gemm_tools.bench.case import Case
from gemm_tools.bench.entrants import Entrant, timed_placement
from gemm_tools.bench.race import RACE_NAMES, ROUNDS, race_on
from gemm_tools.bench.report import RowPrinter, case_names, microseconds
from gemm_tools.bench.suite import select_cases
from gemm_tools.bench.tournament import Outcome, tournament
from gemm_tools.bench.winners import check_storable, store_winner

REPORT_VERSION = 2

#: For `--random`: the range of M, that of N and K, and the step of those.
_ROWS, _WIDTHS, _WIDTH_STEP = (1, 8192), (512, 16384), 64


def tune(
    suite: options.Suite = None,
    backend: options.BackendName = None,
    device: options.DeviceName = None,
    group: options.Groups = None,
    shape: options.Shapes = None,
    dtype: options.DTypeName = None,
    layout: options.LayoutName = None,
    count: Annotated[
        int | None, typer.Option("--random", min=1, max=10_000, metavar="N", help="Draw N random shapes.")
    ] = None,
    seed: Annotated[
        int | None, typer.Option(metavar="S", help="For --random. By default, a fresh one.")
    ] = None,
    top: Annotated[
        int, typer.Option(min=0, metavar="N", help="Measure the N most promising candidates, or all with 0.")
    ] = 24,
    rounds: options.Rounds = ROUNDS,
    chain: options.Chain = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Measure, and store nothing.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Measure a backend's candidates for some shapes, verify each, and store the winners.

    Later calls with the same shapes, on the same kind of card, use them. GEMM_TUNING_FILE names the file.
    """
    if count and (suite or group or shape):
        raise InvalidInput("give --random, --shape or a suite, but only one of them")
    if seed is not None and not count:
        raise InvalidInput("--seed goes with --random")
    dtype = dtype_for(dtype, backend)
    if count:
        seed = random.randrange(1 << 32) if seed is None else seed
        cases = random_cases(count, seed, dtype or "bf16", layout or "rc")
    else:
        cases = select_cases(suite, group or (), shape or (), dtype, layout)
    placement = timed_placement(backend, device, cases)
    entrant = Entrant(placement.backend, placement.device, top=top or None)
    if entrant.backend.config_type is NoConfig:
        raise Unsupported(f"{entrant.backend.name} has nothing to configure, and so nothing to tune")
    path = None if dry_run else tuning_path()
    if path:
        check_storable(path)
    elif not dry_run:
        raise InvalidInput(f"{VARIABLE} turns tuning off; name a file in it, or give --dry-run")

    race = race_on(entrant.device, "chain" if chain else "interleaved")
    show = note if as_json else say
    printer = RowPrinter(cases, ["candidates", "untuned us", "tuned us", "gap"], "winner")
    drawn = f", shapes from seed {seed}" if count else ""
    title = f"Tuning {entrant.backend.name} on {entrant.device.description}, {RACE_NAMES[race]}{drawn}"
    show(f"{title}\n\n{printer.heading}")
    outcomes, stored = [], 0
    with progress_bar():
        for outcome in tournament(cases, entrant, race, rounds):
            outcomes.append(outcome)
            show(_outcome_text(outcome, printer))
            if path and outcome.gap is not None:
                store_winner(
                    path, entrant.spec(outcome.case), entrant.backend, entrant.device, outcome.config
                )
                stored += 1

    gaps = [outcome.gap for outcome in outcomes if outcome.gap is not None]
    if as_json:
        where = {"backend": entrant.backend.name, "device": entrant.device.name, "race": race}
        rows = [asdict(outcome) | {"gap": outcome.gap} for outcome in outcomes]
        figures = {"mean_gap": statistics.fmean(gaps) if gaps else None, "worst_gap": max(gaps, default=None)}
        report = {"version": REPORT_VERSION, **where, "card": entrant.device.description, "seed": seed}
        say(json_text(report | {"file": path, "stored": stored, **figures, "rows": rows}))
    else:
        storage = f"Winners stored in {path}: {stored}." if stored else "Nothing was stored."
        say("\n" + _closing(gaps, storage))
    if any(outcome.failures for outcome in outcomes):
        raise typer.Exit(1)
    if not gaps:
        raise Unsupported(f"nothing was tuned: {outcomes[0].refusal}")


def random_cases(count: int, seed: int, dtype: str, layout: str) -> list[Case]:
    """Any number of tokens against a layer of a plausible width. Each size is uniform in its logarithm."""
    generator = random.Random(seed)

    def draw(limits: tuple[int, int], step: int) -> int:
        return round(math.exp(generator.uniform(*map(math.log, limits))) / step) * step

    return [
        Case("random", draw(_ROWS, 1), draw(_WIDTHS, _WIDTH_STEP), draw(_WIDTHS, _WIDTH_STEP), dtype, layout)
        for _ in range(count)
    ]


def _outcome_text(outcome: Outcome, printer: RowPrinter) -> str:
    names = case_names(outcome.case)
    if outcome.failures:
        return printer.failed(outcome.case, outcome.failures)
    if outcome.winner is None:
        return printer.line(names, [], f"refused: {outcome.refusal}")
    times = map(microseconds, (outcome.untuned, outcome.winner))
    return printer.line(names, [str(outcome.candidates), *times, f"{outcome.gap:.1%}"], outcome.winner.config)


def _closing(gaps: Sequence[float], storage: str) -> str:
    if not gaps:
        return storage
    return (
        f"The untuned choice takes {statistics.fmean(gaps):.1%} longer than the winner on average, "
        f"and at most {max(gaps):.1%}.\n{storage}"
    )
