"""The best tiling, or winner, for each M of one layer. The cost model is asked about a run of Ms at once."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from gemm_kit import round_up
from gemm_nvidia_sm90.catalogue import Tiling
from gemm_nvidia_sm90.work import Array, Work

#: Every side of a tile is a multiple of the step. So above a few rows, a step's sizes are estimated as one.
_STEP, _EXACT_ROWS = 8, 64
#: So many sizes take about three times as long to estimate as one.
_RUN = 32
_MOST_RUNS = 64

#: For a column of sizes, as `candidates.estimates` gives them.
Estimates = Callable[[Array], tuple[list[Tiling], Work, Array]]


def modelled_rows(m: int) -> int:
    """The M that the cost model is asked about in place of this one."""
    return round_up(m, _step(m))


def _step(m: int) -> int:
    return 1 if m <= _EXACT_ROWS else _STEP


class Winners:
    def __init__(self) -> None:
        self._is_new = True
        #: The tilings, and for each size of the run, the best one's position and its counts.
        self._runs: dict[tuple[int, int], tuple[list[Tiling], Array]] = {}

    def at(self, m: int, estimates: Estimates) -> Tiling | None:
        """None if no tiling is possible, and at the first asking, since many a product has only one M."""
        if self._is_new:
            self._is_new = False
            return None
        step = _step(m)
        run, place = divmod((m - 1) // step, _RUN)
        if not (found := self._runs.get((step, run))):
            if len(self._runs) >= _MOST_RUNS:
                self._runs.clear()
            sizes = step * (run * _RUN + np.arange(1.0, _RUN + 1))
            found = self._runs[step, run] = _best(*estimates(sizes[:, None]))
        legal, table = found
        index, parts, stream_k = table[place].tolist()
        return None if index < 0 else legal[index]._replace(parts=parts, stream_k=stream_k)


def _best(legal: list[Tiling], work: Work, times: Array) -> tuple[list[Tiling], Array]:
    table = np.full((_RUN, 3), -1)
    if legal:
        chosen = np.arange(_RUN), np.where(work.is_possible, times, np.inf).argmin(1)
        indices = np.where(work.is_possible[chosen], chosen[1], -1)
        table[:] = np.stack([indices, work.parts[chosen], work.stream_k[chosen]], 1)
    return legal, table
