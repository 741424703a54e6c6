"""One cheap pass over a huge result, which finds the rows that deserve a closer look.

This is Freivalds' check, D @ x = A @ (B @ x), made for each group of 128 columns so that a fault is not lost
among the rounding errors of a long row. It only raises suspicion, and each row that it names is then held
to the real bound. So its tolerance can be that of well-behaved data: other data costs time, and no more.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemm.dtypes import DType
from gemm.verification import bounds
from gemm.verification.call import Call
from gemm.verification.conversion import Floats, roundoff, smallest, widen_tile
from gemm.verification.products import depths, panels, regions
from gemm.verification.region import Region
from gemm.verification.tiling import COLUMN_STEP, Tile, in_parallel, spans, tiles

_GROUP = COLUMN_STEP
#: A randomly signed sum of errors stays within this many times their norm.
_MARGIN = 4
#: Errors can cancel under one set of weights, and in every row at once if the rows are alike.
_PROBES = 3
#: However wide the bound, a larger error is suspect. Otherwise one huge value could excuse itself.
_WIDEST_ERROR = 1 / 16
#: The tolerance hides an element that is this many times smaller. A group with many such is suspect.
_DWARFED = 16
#: The sizes of columns are judged from at most this many rows, so many columns at a time.
_LEVEL_ROWS, _LEVEL_COLUMNS = 128, 4096


class Screen:
    def __init__(
        self, call: Call, exact: bool, random: np.random.Generator, right_rows: NDArray[Any]
    ) -> None:
        """`right_rows` are some rows of each matrix of a right result. They show each column's size."""
        self._call = call
        self._exact = exact and call.spec.a.dtype is not DType.fp64
        self._groups = -(-call.spec.n // _GROUP)
        # Weights of 11 bits keep integer sums exact in fp64, and seldom let two errors cancel.
        size = (_PROBES, call.spec.n)
        self._weights = random.integers(1024, 2048, size) * random.choice((-1, 1), size) / 2048
        #: Brings the columns to one size, so that the large do not hide the small.
        self._levels = np.ones(call.spec.n) if self._exact else _levels(right_rows)

    def suspicion(self, d: NDArray[Any]) -> Floats:
        """For each row, how far it is off as a share of the tolerance. Above 1 is suspect."""
        expected = self._folded_product

        def of_tile(tile: Tile) -> Floats:
            return self._suspicion(widen_tile(d[tile]), DType.parse(d.dtype), tile, expected[_folded(tile)])

        scores, pieces = np.zeros(d.shape[:-1]), tiles(d.shape)
        for tile, found in zip(pieces, in_parallel(of_tile, pieces), strict=True):
            np.maximum(scores[tile[:-1]], found, out=scores[tile[:-1]])
        return scores

    def _suspicion(self, got: Floats, out: DType, tile: Tile, expected: Floats) -> Floats:
        call, levels = self._call, self._levels[tile[-1]]
        got *= levels
        addends = [addend * levels for addend in call.addends(Region.of(tile))]
        product = got - sum(addends) if addends else got
        probed = np.abs(_probe(product, self._weights[:, tile[-1]]) - expected)
        residual, norm = probed.reshape(*probed.shape[:-1], -1, _PROBES).max(-1), _norm(got)

        if not self._exact:
            summation = min(bounds.random_error(call.spec), _WIDEST_ERROR)
            tolerance = _MARGIN * (
                roundoff(out) * norm
                + summation * (_norm(product) if addends else norm)
                + bounds.epilogue_error(call.spec) * sum(map(_norm, addends))
            )
            residual[_often_below(got, tolerance / _DWARFED)] = np.inf
            tolerance += _MARGIN * smallest(out) * _norm(levels)
        elif out.is_integer:
            tolerance = np.zeros_like(norm)
        else:
            if self._gives_integers:  # of which only those with more bits than the output holds are rounded
                norm = _norm(got * (np.abs(got) >= 1 / roundoff(out)))
            tolerance = _MARGIN * roundoff(out) * norm
        scores = np.where(residual == 0, 0.0, residual / tolerance)
        worst: Floats = np.where(np.isnan(scores) | ~np.isfinite(tolerance), np.inf, scores).max(-1)
        return worst

    @property
    def _gives_integers(self) -> bool:
        call = self._call
        return call.alpha.is_integer() and call.beta.is_integer() and not call.spec.is_scaled

    @functools.cached_property
    def _folded_product(self) -> Floats:
        """alpha · A @ (B @ x), with a column for each group and each set of weights."""
        call, spec, folded_b = self._call, self._call.spec, self._folded_b()
        product = np.zeros((*spec.batch, spec.m, _PROBES * self._groups))
        batch = tuple(slice(0, size) for size in spec.batch)
        for region in regions(batch, slice(0, spec.m), product.shape[-1], spec.k):
            total = region.take(product)
            for depth in depths(spec.k):
                [a] = panels(call, "a", Region(region.batch, region.rows, depth))
                total += a @ Region(region.batch, depth, region.columns).take(folded_b)
        product *= call.alpha
        return product

    def _folded_b(self) -> Floats:
        call, b = self._call, self._call.views["b"]
        batch = np.broadcast_shapes(b.shape[:-2], call.views.get("scale_b", b).shape[:-2])
        folded = np.empty((*batch, call.spec.k, _PROBES * self._groups))
        weights = self._weights * self._levels

        def fill(tile: Tile) -> None:
            region = Region.of(tile)
            values, scales = widen_tile(region.take(b)), call.scales("b", region)
            scaled = values if scales is None else values * scales
            folded[_folded(tile)] = _probe(scaled, weights[:, region.columns])

        in_parallel(fill, tiles((*batch, *b.shape[-2:])))
        return folded


def _levels(rows: NDArray[Any]) -> Floats:
    """For each column, a power of two near the inverse of its typical magnitude."""
    rows = rows.reshape(-1, rows.shape[-1])
    rows = rows[:: -(-len(rows) // _LEVEL_ROWS)]
    sizes = np.concatenate(
        [np.median(np.abs(widen_tile(rows[:, span])), 0) for span in spans(rows.shape[-1], _LEVEL_COLUMNS)]
    )
    known = np.isfinite(sizes) & (sizes > 0)
    sizes[~known] = np.median(sizes[known]) if known.any() else 1
    levels: Floats = np.ldexp(1.0, -np.frexp(sizes)[1])
    return levels


def _often_below(values: Floats, limits: Floats) -> NDArray[np.bool_]:
    """For each group of columns, whether over a third of its magnitudes lie below its limit."""
    starts = np.arange(0, values.shape[-1], _GROUP)
    widths = np.diff(starts, append=values.shape[-1])
    below = np.abs(values) < limits.repeat(widths, -1)
    often: NDArray[np.bool_] = np.add.reduceat(below, starts, -1, np.uint8) > widths // 3
    return often


def _folded(tile: Tile) -> Tile:
    """Where a tile's groups lie among the columns of a folded matrix."""
    return (*tile[:-1], slice(tile[-1].start // _GROUP * _PROBES, -(-tile[-1].stop // _GROUP) * _PROBES))


def _probe(values: Floats, weights: Floats) -> Floats:
    """The folds under every set of weights, with those of a group side by side."""
    return np.stack([_fold(values, some) for some in weights], -1).reshape(*values.shape[:-1], -1)


def _fold(values: Floats, weights: Floats) -> Floats:
    """The sum of values · weights over each group of columns."""
    whole = values.shape[-1] // _GROUP * _GROUP
    grouped = [x[..., :whole].reshape(*x.shape[:-1], whole // _GROUP, _GROUP) for x in (values, weights)]
    parts = [np.einsum("...w,...w->...", *grouped)]
    if whole < values.shape[-1]:
        parts.append(np.einsum("...w,...w->...", values[..., whole:], weights[..., whole:])[..., None])
    return np.concatenate(parts, -1)


def _norm(values: Floats) -> Floats:
    return np.sqrt(_fold(values, values))
