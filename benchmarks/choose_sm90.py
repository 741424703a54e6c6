"""Choose sm90's catalogue, and print it for `catalogue.py`.

python benchmarks/choose_sm90.py [TABLE ...]

By the cost model, it picks the tilings that lose the least time over random products of every kind.
"""

import functools
import itertools
import math
import multiprocessing
import random
import sys

import numpy as np
from fit_sm90 import LONG

from gemm_nvidia_common.data_sheets import SHEETS
from gemm_nvidia_sm90 import Sm90
from gemm_nvidia_sm90.candidates import estimates, feeds_for, ranked, sides_of
from gemm_nvidia_sm90.catalogue import TO_FILL, Tiling, catalogue_for
from gemm_nvidia_sm90.defaults import with_required
from gemm_nvidia_sm90.feeds import Feed
from gemm_tools.bench.case import Case
from gemm_tools.bench.entrants import Entrant

SEED = 11
#: For each table: its length, and each kind of product that it serves, with how many are drawn.
TABLES = {
    "_K_MAJOR": (
        144,
        ({}, 2400),
        ({"dtype": "int8"}, 100),
        ({"dtype": "tf32"}, 100),
        ({"batch": 32}, 150),
        ({"batch_invariant": True}, 150),
        ({"experts": 16}, 150),
    ),
    "_MN_MAJOR": (
        112,
        ({"layout": "rr"}, 800),
        ({"layout": "cr"}, 800),
        ({"layout": "rr", "batch": 32}, 150),
        ({"layout": "rr", "experts": 16}, 100),
    ),
    "_PROMOTED": (
        48,
        ({"dtype": "e4m3"}, 400),
        ({"dtype": "e4m3", "block_scaled": True}, 400),
        ({"dtype": "e4m3", "block_scaled": True, "experts": 16}, 150),
    ),
}
#: The tables for loads by threads, with the step of the sizes that each serves.
THREAD_TABLES = {"_PAIR": ("pair", 2), "_ELEMENT": ("element", 1)}
THREAD_LENGTH, THREAD_CASES = 14, 900
#: A larger tile has no room in the registers.
MOST_SUMS = 256 * 200
#: The powers of two between which the sizes of such a product lie, in any order.
LOPSIDED = ((5, 9), (5, 10), (14, 17.5))
#: So many products have sizes that are small multiples of powers of two, as most models do.
ROUND_SHARE = 0.3
WIDTHS = range(8, 257, 8)
CLUSTERS = ((1, 1), (2, 1), (1, 2), (4, 1), (1, 4), (2, 2), (4, 2), (2, 4))


def every_tiling():
    for swap, tile_m, tile_n in itertools.product((False, True), (64, 128, 192, 256), WIDTHS):
        if tile_m * tile_n > MOST_SUMS or (tile_m > 128 and tile_n < 32):
            continue
        plain = Tiling(swap, tile_m, tile_n)
        yield from (plain._replace(split=split, parts=TO_FILL) for split in (1, 2))
        yield plain._replace(split=8)
        for cluster_m, cluster_n in CLUSTERS:
            yield (shared := plain._replace(cluster_m=cluster_m, cluster_n=cluster_n))
            if cluster_m * cluster_n <= 4:
                yield shared._replace(split=2)
            if cluster_m * cluster_n <= 2:
                yield from (shared._replace(split=split) for split in (3, 4))
                yield from (shared._replace(persistent=True, stream_k=cut) for cut in (0, TO_FILL))
            else:
                yield shared._replace(persistent=True)


TILINGS = tuple(every_tiling())
PLACES = {tiling: place for place, tiling in enumerate(TILINGS)}
FOR_THREADS = tuple(
    one
    for one in TILINGS
    if one.cluster_m * one.cluster_n == 1 and one.tile_m <= 128 and not one.stream_k and one.tile_n % 32 == 0
)


def random_case(rng, kind):
    """Half are tokens against a layer. The rest have any sizes, and a few have one that dwarfs the others."""

    def size(least, step):
        most = 11 if "batch" in kind else 15 if rng.random() < 0.2 else 14
        drawn = 2 ** rng.uniform(least, most)
        unit = max(step, 2 ** (int(math.log2(drawn)) - rng.randrange(3))) if is_round else step
        return unit * max(1, round(drawn / unit))

    is_round = rng.random() < ROUND_SHARE
    step = 128 if "block_scaled" in kind else 64
    if rng.random() < 0.5 or "experts" in kind:
        rows = size(4, 8) if kind.get("layout") == "cr" else size(0, 1)
        return Case("random", rows, size(9, step), size(9, step), **kind)
    if "dtype" not in kind and rng.random() < 0.35:
        step = 8  # which leaves most matrices' lines across those of the cache
    sizes = [size(6, step) for _ in "mnk"]
    if "batch" not in kind and rng.random() < 0.15:
        sizes = [step * math.ceil(2 ** rng.uniform(*powers) / step) for powers in rng.sample(LOPSIDED, 3)]
    return Case("random", *sizes, **kind)


def times_of(case, card):
    """For each tiling, or infinity where it cannot do the product."""
    spec = Entrant(Sm90(), card).spec(case)
    required = with_required(spec, {})
    legal, work, times = estimates(spec, card, TILINGS, required)
    found = dict(zip(legal, np.where(work.is_possible, times, math.inf), strict=True))
    wanted = (tiling._replace(**required) for tiling in TILINGS) if required else TILINGS
    return np.array([found.get(tiling, math.inf) for tiling in wanted], np.float32)


def unaligned_case(rng, step):
    sizes = (step * round(2 ** rng.uniform(5, 14) / step) for _ in "mnk")
    return Case("random", *sizes, layout=rng.choice(("rc", "rr", "cr")))


def times_by_threads(case, card, load):
    """As `times_of`, but never more than the time with TMA, which would then be chosen."""
    spec = Entrant(Sm90(), card).spec(case)
    by_tma, _ = next(ranked(spec, card, catalogue_for(sides_of(spec, Feed())[0]), {}))
    times = np.full(len(TILINGS), by_tma)
    if Feed(load=load) in feeds_for(spec):
        legal, work, found = estimates(spec, card, FOR_THREADS, {"load": load})
        places = [PLACES[tiling] for tiling in legal]
        times[places] = np.minimum(times[places], np.where(work.is_possible, found, math.inf))
    return times.astype(np.float32)


def chosen(losses, count):
    """The columns whose row minima have the least sum: greedily, and then by exchanges."""

    useful = np.flatnonzero((losses < 0.03).sum(0) > 2)
    losses = losses[:, useful]

    def best_beside(others):
        return int(np.minimum(losses, losses[:, others].min(1, initial=math.inf)[:, None]).sum(0).argmin())

    columns = []
    for _ in range(count):
        columns.append(best_beside(columns))
    for _ in range(3 * count):
        columns = [*columns[1:], best_beside(columns[1:])]
    return useful[columns]


def print_table(name, tilings):
    """With a line for all the widths that are otherwise alike."""
    lines = {}
    for tiling in sorted(tilings, key=lambda one: (one.persistent, one.split > 1, one)):
        fields = {**Tiling._field_defaults, "swap": False}
        others = [f", {f}={v}" for f, v in tiling._asdict().items() if fields.get(f, v) != v]
        lines.setdefault((tiling.tile_m, "".join(others).replace("=-1", "=TO_FILL")), []).append(
            tiling.tile_n
        )
    print(f"{name} = (")
    for (tile_m, others), widths in lines.items():
        print(f"    *_tilings({tile_m}, {widths}{others}),")
    print(")")


def table_times(name):
    """The table's length, and each tiling's time on each of its random products."""
    rng, cards = random.Random(SEED), itertools.cycle((SHEETS["h100"], SHEETS["h200"]))
    if name in THREAD_TABLES:
        (load, step), length = THREAD_TABLES[name], THREAD_LENGTH
        cases = [unaligned_case(rng, step) for _ in range(THREAD_CASES)]
        timer = functools.partial(times_by_threads, load=load)
    else:
        (length, *kinds), timer = TABLES[name], times_of
        cases = [random_case(rng, kind) for kind, count in kinds for _ in range(count)]
    with multiprocessing.Pool() as pool:
        return length, np.array(pool.starmap(timer, zip(cases, cards, strict=False), chunksize=150))


def main() -> None:
    for name in sys.argv[1:] or [*TABLES, *THREAD_TABLES]:
        length, times = table_times(name)
        best = times.min(1, keepdims=True)
        gaps = np.minimum(times / best - 1, 2)
        # A large gap counts for more than several small ones, and so does a gap in a long product.
        columns = chosen((gaps + 10 * gaps**2) * np.where(best > LONG, np.float32(4), np.float32(1)), length)
        print_table(name, [TILINGS[column] for column in columns])
        left = gaps[:, columns].min(1)
        print(
            f"{name} loses {left.mean():.1%}, and {np.quantile(left, 0.99):.1%} at the 99th centile",
            file=sys.stderr,
        )


if __name__ == "__main__":
    main()
