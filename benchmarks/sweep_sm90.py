"""Time sm90's candidates on the default suite and on random shapes, as JSON lines for `fit_sm90.py`.

python benchmarks/sweep_sm90.py RANDOM_SHAPES > times.jsonl
"""

import dataclasses
import json
import sys

from gemm.bench.checking import exact_inputs, random_inputs
from gemm.bench.entrants import Entrant
from gemm.bench.heat import final
from gemm.bench.rotation import Rotation
from gemm.bench.suite import DEFAULT_SUITE, read_suite
from gemm.bench.tune import random_cases
from gemm.registry import find_backend, open_device

CANDIDATES = 16
#: Not the seed of `gemm tune --random 40 --seed 1`, whose shapes judge the fit.
SEED = 7


def main() -> None:
    backend = find_backend("sm90")
    entrant = Entrant(backend, open_device(backend), CANDIDATES)
    cases = [*random_cases(int(sys.argv[1]), SEED, "bf16", "rc"), *read_suite(DEFAULT_SUITE)]
    for case in cases:
        [field] = entrant.build([case], CANDIDATES)
        if not field.plans:
            continue
        data, exact, rotation = random_inputs(case), exact_inputs(case), Rotation(case, entrant.device)
        rotation.load(data.a, data.b)
        timings, timed, exactly = final(field.plans, rotation, exact, rounds=12, runs=1)
        if failures := data.failures(timed) + exact.failures(exactly):
            raise SystemExit("\n".join(failures))
        points = zip(field.plans, timings, strict=True)
        times = [["model", dataclasses.asdict(plan.config), timing.seconds * 1e6] for plan, timing in points]
        print(json.dumps({"case": dataclasses.asdict(case), "points": times}), flush=True)


if __name__ == "__main__":
    main()
