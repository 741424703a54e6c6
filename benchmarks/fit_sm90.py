"""Fit the rates of sm90's cost model to measured times, and print them for `cost.py`.

    python benchmarks/fit_sm90.py benchmarks/sm90_times.jsonl.gz [times.jsonl ...]

Each line of an input is JSON: a `card`, a `case`, and its `points`, each a configuration and its time in µs.
`sweep_sm90.py` writes such a file. Every third random shape is kept out of the fit, to judge it by.
"""

import dataclasses
import gzip
import json
import sys

import numpy as np
from scipy.optimize import least_squares

from gemm import Unsupported
from gemm_nvidia_common.data_sheets import SHEETS
from gemm_nvidia_sm90 import Sm90
from gemm_nvidia_sm90.candidates import legal_kernels, sides_of
from gemm_nvidia_sm90.catalogue import Tiling
from gemm_nvidia_sm90.cost import RATES, Rates, estimate
from gemm_nvidia_sm90.defaults import config_for
from gemm_nvidia_sm90.feeds import Feed
from gemm_nvidia_sm90.work import Kernels, Sizes, Work
from gemm_tools.bench.case import Case
from gemm_tools.bench.entrants import Entrant

H100 = SHEETS["h100"]
#: In µs. Longer products differ by less, and so weigh more.
LONG = 100


def tiling_of(config):
    return Tiling(*(config[name] for name in Tiling._fields))


def follows_rules(spec, config):
    """The model knows only the tiling, and takes the other fields to be those that the rules give."""
    try:
        ruled = config_for(spec, H100.card, tiling_of(config)._asdict() | Feed.of(config)._asdict())
    except Unsupported:
        return False
    return all(config[name] == getattr(ruled, name) for name in ("slabs", "stages"))


class Times:
    """The points of many shapes, end to end."""

    def __init__(self, records):
        tables, works, times, dram, self.cases = [], [], [], [], []
        for record in records:
            case = Case(**record["case"])
            spec = Entrant(Sm90(), H100).spec(case)
            points, found = [(c, us) for c, us in record["points"] if follows_rules(spec, c)], []
            for feed in dict.fromkeys(Feed.of(config) for config, _ in points):
                measured = {tiling_of(config): us for config, us in points if Feed.of(config) == feed}
                if kernels := legal_kernels(sides_of(spec, feed), H100, measured, feed._asdict()):
                    tables.append(Kernels.of(kernels, H100))
                    works.append(Work.of(Sizes.of(spec, feed), tables[-1]))
                    found += [measured[tiling] for tiling in kernels]
            if found:
                self.cases.append(case)
                times.append(found)
                dram += [SHEETS[record["card"]].roofline.bytes_per_second / 1e6] * len(found)
        self.kernels, self.work = Kernels(*np.hstack(tables)), Work(*np.hstack(works))
        self.times, self.dram, self.counts = np.hstack(times), np.array(dram), list(map(len, times))
        self.starts = np.cumsum([0, *self.counts[:-1]])
        self.best = self.by_shape(np.minimum, self.times)

    def by_shape(self, operation, values):
        """For each point, the operation over the values of its shape."""
        return np.repeat(operation.reduceat(values, self.starts), self.counts)

    def estimates(self, rates):
        return estimate(self.kernels, self.work, H100.card.sm_count, self.dram, rates)

    def errors(self, rates):
        """What counts is the order among each shape's fastest."""
        estimates, is_long = self.estimates(rates), self.best > LONG
        errors, gaps = np.log(estimates / self.times), self.times / self.best - 1
        stress = np.where(is_long, 4, 1)
        weights = (1 + gaps) ** -4 * stress
        bias = self.by_shape(np.add, errors * weights) / self.by_shape(np.add, weights)
        # The chance of being chosen, made smooth so that it has a gradient.
        chances = (self.by_shape(np.minimum, estimates) / estimates) ** np.where(is_long, 200, 60)
        regrets = 3 * stress * gaps * chances / self.by_shape(np.add, chances)
        return np.concatenate([weights * (errors - bias), regrets, bias[self.starts] / 2])

    def gaps(self, rates):
        """For each shape, how much longer the model's choice takes than the fastest."""
        estimates = self.estimates(rates)
        is_chosen = estimates == self.by_shape(np.minimum, estimates)
        return np.maximum.reduceat(is_chosen * self.times / self.best, self.starts) - 1


def fitted(times):
    start = np.array(dataclasses.astuple(RATES))

    def residuals(logs):
        return np.concatenate([times.errors(Rates(*start * np.exp(logs))), 0.06 * logs])

    best = least_squares(residuals, np.zeros(start.size), loss="soft_l1", f_scale=0.02, max_nfev=40)
    return Rates(*(float(f"{rate:.3g}") for rate in start * np.exp(best.x)))


def read(path):
    with (gzip.open if path.endswith(".gz") else open)(path, "rb") as lines:
        return [json.loads(line) for line in lines if line.strip()]


def main() -> None:
    records = [record for path in sys.argv[1:] for record in read(path)]
    drawn = dict.fromkeys(Case(**r["case"]) for r in records if r["case"]["group"] == "random")
    kept_out = set(list(drawn)[::3])
    seen, unseen = (
        Times(r for r in records if (Case(**r["case"]) in kept_out) == out) for out in (False, True)
    )
    rates = fitted(seen)
    print(rates)
    for name, times in (("fitted", seen), ("unseen", unseen)):
        before, after = (times.gaps(which).mean() for which in (RATES, rates))
        print(f"the mean gap on {len(times.cases)} {name} shapes goes from {before:.1%} to {after:.1%}")


if __name__ == "__main__":
    main()
