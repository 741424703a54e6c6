"""gemm's untuned choice against cuBLASLt's best of 16, with a kernel between, in about a minute.

    python benchmarks/quick_race.py
    python benchmarks/quick_race.py --random SEED

The first races the default suite's plain products. The second draws 100 in bf16, with M, N and K from 64 to
16,384, uniform in their logarithms. A third of those each have sizes that are multiples of 64, of 8 and of 1,
and a third each have the layouts rc, rr and cr.
"""

import argparse
import datetime
import importlib.metadata
import itertools
import multiprocessing
import random
from pathlib import Path

from arena import Arena

from gemm_nvidia_common import compile_cubin, open_cuda
from gemm_nvidia_sm90 import Sm90
from gemm_tools.bench.case import Case
from gemm_tools.bench.report import summary_text, title
from gemm_tools.bench.results import Results, Row, Timing
from gemm_tools.bench.suite import DEFAULT_SUITE, read_suite

ROUNDS, RECORDING_SECONDS = 9, 2e-3
STEPS, LAYOUTS = (64, 8, 1), ("rc", "rr", "cr")
COUNT, POOR = 100, 0.93
GROUPS = (
    *("square", "contest", "prefill", "input_grad", "weight_grad", "medium", "batched", "decode"),
    *("small", "small_grad", "fp8", "int8", "tf32", "awkward"),
)


def suite():
    return [case for case in read_suite(DEFAULT_SUITE) if case.group in GROUPS]


def drawn(seed):
    rng = random.Random(seed)
    for step, layout in itertools.islice(itertools.cycle(itertools.product(STEPS, LAYOUTS)), COUNT):
        sizes = (step * round(2 ** rng.uniform(6, 14) / step) for _ in "mnk")
        yield Case(f"multiples of {step}", *sizes, layout=layout)


def compile_ahead(case):
    backend, spec = Sm90(), case.problem().spec
    for card in backend.cards().values():
        for launch in backend.design(spec, backend.configs(spec, card, {})[0], card).launches:
            compile_cubin(launch.program)


def raced(case):
    arena = Arena(case)
    plan = arena.plan("sm90")
    ours, *peers = arena.microseconds([plan, *arena.peers()], ROUNDS, RECORDING_SECONDS)
    print(f"{case.shape:20}{case.layout}{ours:9.1f} µs{min(peers) / ours:7.3f}  {plan.kernel}", flush=True)
    return Row(case, Timing(plan.kernel, "", (ours / 1e6,)), Timing("cuBLASLt", "", (min(peers) / 1e6,)))


def results_of(cases):
    device = open_cuda("cuda:0")
    return Results(
        backend="sm90",
        against="cublas",
        device=device.name,
        card=device.description,
        driver=device.driver,
        gemm_version=importlib.metadata.version("gemm"),
        date=datetime.date.today().isoformat(),
        config="",
        tuned=False,
        race="interleaved",
        rounds=ROUNDS,
        rows=tuple(map(raced, cases)),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--random", type=int, metavar="SEED")
    parser.add_argument("--out", type=Path, help="store the results, for `gemm bench --from`")
    options = parser.parse_args()
    cases = suite() if options.random is None else list(drawn(options.random))
    with multiprocessing.get_context("fork").Pool() as pool:  # before CUDA starts
        pool.map(compile_ahead, cases, 1)
    results = results_of(cases)
    print(title(results), summary_text(results), sep="\n")
    print(f"{sum(row.ratio < POOR for row in results.rows)} shapes are below {POOR}.")
    if options.out:
        options.out.write_text(results.to_json(), "utf-8")


if __name__ == "__main__":
    main()
