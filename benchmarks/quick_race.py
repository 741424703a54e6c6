"""gemm's untuned choice against cuBLASLt's best of 16, with a kernel between, in about a minute.

    python benchmarks/quick_race.py suite
    python benchmarks/quick_race.py random SEED

The first races the default suite's plain products. The second draws 100 in bf16, with M, N and K from 64 to
16,384, uniform in their logarithms. A third of those each have sizes that are multiples of 64, of 8 and of 1,
and a third each have the layouts rc, rr and cr.
"""

import itertools
import multiprocessing
import random
import statistics
import sys

import torch
from arena import Arena

from gemm_nvidia_common import compile_cubin
from gemm_nvidia_sm90 import Sm90
from gemm_tools.bench.case import Case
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


def main() -> None:
    match sys.argv[1:]:
        case ["suite"]:
            cases = suite()
        case ["random", seed] if seed.isdecimal():
            cases = list(drawn(int(seed)))
        case _:
            raise SystemExit(__doc__)
    with multiprocessing.get_context("fork").Pool() as pool:  # before CUDA starts
        pool.map(compile_ahead, cases, 1)
    print(torch.cuda.get_device_name())
    ratios = {}
    for case in cases:
        arena = Arena(case)
        plan = arena.plan("sm90")
        ours, *peers = arena.microseconds([plan, *arena.peers()], ROUNDS, RECORDING_SECONDS)
        ratios[case] = min(peers) / ours
        print(f"{case.shape:20}{case.layout}{ours:9.1f} µs{ratios[case]:7.3f}  {plan.kernel}", flush=True)
    for group in (*dict.fromkeys(case.group for case in cases), "all"):
        found = [ratio for case, ratio in ratios.items() if group in (case.group, "all")]
        print(
            f"{group}: the geometric mean of {len(found)} is {statistics.geometric_mean(found):.3f}, "
            f"the least {min(found):.3f}, and {sum(ratio < POOR for ratio in found)} are below {POOR}"
        )


if __name__ == "__main__":
    main()
