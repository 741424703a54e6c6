"""Time sm90's candidates on the default suite and on random shapes, as JSON lines for `fit_sm90.py`.

python benchmarks/sweep_sm90.py RANDOM_SHAPES > times.jsonl

The small kernel runs after each product, and cuBLASLt's best algorithm runs beside the candidates.
"""

import contextlib
import dataclasses
import itertools
import json
import multiprocessing
import os
import random
import sys

import torch
from arena import Arena
from choose_sm90 import FOR_THREADS, TILINGS

import gemm
from gemm_nvidia_common import compile_cubin
from gemm_nvidia_common.data_sheets import SHEETS
from gemm_nvidia_sm90 import Sm90
from gemm_nvidia_sm90.candidates import feeds_for, ranked
from gemm_nvidia_sm90.defaults import config_for
from gemm_tools.bench.case import Case
from gemm_tools.bench.entrants import Entrant
from gemm_tools.bench.suite import DEFAULT_SUITE, read_suite

LEADERS, CANDIDATES, ROUNDS, RECORDING_SECONDS = 11, 22, 6, 8e-4
#: So many of the leaders are drawn by lot, from the model's first so many.
LUCKY, LOTTERY = 4, 100
#: So many more run with each other way of feeding the kernel.
FED_OTHERWISE = 5
SEED = 7
TYPES = ("bf16", "fp16", "e4m3", "int8", "tf32")
H100 = SHEETS["h100"]


def cases(count):
    """A tenth as many again have block scales, and as many have few tiles and a deep K."""
    draw = random.Random(SEED).uniform
    deep = [
        Case("deep", *(64 * round(2 ** draw(*powers)) for powers in ((0, 4), (0, 4), (6, 11))))
        for _ in range(count // 10)
    ]
    scaled = [
        Case("scaled", *(128 * round(2 ** draw(*powers)) for powers in ((0, 6), (3, 7), (3, 7))), "e4m3")
        for _ in range(count // 10)
    ]
    suite = [
        case
        for case in read_suite(DEFAULT_SUITE)
        if case.dtype in TYPES and not (case.bias or case.activation or case.experts or case.batch_invariant)
    ]
    scaled = [dataclasses.replace(case, block_scaled=True) for case in scaled]

    def size(least, step):
        return step * max(1, round(2 ** draw(least, 14) / step))

    # Half are tokens against a layer, and half have any sizes and layout.
    layers = [Case("random", size(0, 1), size(9, 64), size(9, 64)) for _ in range(count // 2)]
    others = [
        Case(
            "random", *(size(6, (8, 8, 2, 1)[index % 4]) for _ in "mnk"), layout=("rc", "rr", "cr")[index % 3]
        )
        for index in range(count // 2)
    ]
    drawn = [*deep, *scaled, *layers, *others]
    random.Random(SEED).shuffle(drawn)  # so that a sweep which is cut short is still a fair sample
    return suite + drawn


def candidates(case):
    """The default, the model's leaders among all tilings, and its best of each other kind.

    So a kind that it underrates shows. They are compiled here, into the cache on disk.
    """
    spec = Entrant(Sm90(), H100).spec(case)
    chosen, kinds = [Sm90().configs(spec, H100, {})[0]], set()
    order = [tiling for _, tiling in ranked(spec, H100, TILINGS, {})]
    lucky = random.Random(repr(case)).choices(order[:LOTTERY], k=LUCKY)
    for t in [*order[: LEADERS - LUCKY], *lucky, *order]:
        kind = (t.tile_m, t.cluster_m, t.cluster_n, t.split, t.parts > 1, t.stream_k > 0, t.swap)
        if len(chosen) < LEADERS or kind not in kinds:
            with contextlib.suppress(gemm.Unsupported):
                config = config_for(spec, H100.card, t._asdict())
                chosen += [config] * (config not in chosen)
        kinds.add(kind)
        if len(chosen) == CANDIDATES:
            break
    for feed in feeds_for(spec)[1:]:
        for _, tiling in itertools.islice(ranked(spec, H100, FOR_THREADS, feed._asdict()), FED_OTHERWISE):
            with contextlib.suppress(gemm.Unsupported):
                config = config_for(spec, H100.card, tiling._asdict() | feed._asdict())
                chosen += [config] * (config not in chosen)
    for config in chosen:
        for launch in Sm90().design(spec, config, H100).launches:
            compile_cubin(launch.program)
    return chosen


def main() -> None:
    chosen = cases(int(sys.argv[1]))
    # The compilers are forked before CUDA starts, and give way to the thread that times.
    with multiprocessing.get_context("fork").Pool(max(1, os.cpu_count() - 1), os.nice, (10,)) as compilers:
        compiled = compilers.imap(candidates, chosen)
        card = next(name for name in SHEETS if name in torch.cuda.get_device_name().lower())
        for case, configs in zip(chosen, compiled, strict=True):
            arena = Arena(case)
            plans = [arena.plan("sm90", config) for config in configs]
            times = arena.microseconds([*plans, *arena.peers()], ROUNDS, RECORDING_SECONDS)
            points = list(zip(map(dataclasses.asdict, configs), times, strict=False))
            peer = min(times[len(configs) :], default=None)
            record = {"card": card, "case": dataclasses.asdict(case), "peer": peer, "points": points}
            print(json.dumps(record), flush=True)


if __name__ == "__main__":
    main()
