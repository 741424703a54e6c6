"""Cutting arrays into pieces that fit a cache, and working through them on every core."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import numpy as np

from gemm.plumbing.parallel import parallel_map

Item = TypeVar("Item")
Result = TypeVar("Result")

#: One slice for each axis.
Tile = tuple[slice, ...]

#: A tile's columns start on a multiple of this.
COLUMN_STEP = 128
_TILE_ELEMENTS = 1 << 17
_TILE_SIDE = 256
_MOST_THREADS = 16


def spans(size: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


def boxes(shape: Sequence[int], elements: int) -> list[Tile]:
    """Cover `shape` with boxes of at most `elements`, keeping the last axes whole for as long as they fit."""
    cuts = []
    for size in reversed(shape):
        step = max(1, min(size, elements))
        cuts.append(spans(size, step))
        elements //= step
    return list(itertools.product(*reversed(cuts)))


def tiles(shape: Sequence[int]) -> list[Tile]:
    """Cover a stack of matrices with tiles that are long both ways, so that either order reads well."""
    if len(shape) < 2 or math.prod(shape) <= _TILE_ELEMENTS:
        return boxes(shape, _TILE_ELEMENTS)
    *outer, columns = shape
    width = _TILE_ELEMENTS // min(outer[-1], _TILE_SIDE) // COLUMN_STEP * COLUMN_STEP
    heads = boxes(outer, _TILE_ELEMENTS // min(width, columns))
    return [(*head, span) for head in heads for span in spans(columns, width)]


def in_parallel(work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Map on every core, with NumPy's floating-point warnings off.

    `work` should not call BLAS, which has threads of its own.
    """

    def quietly(item: Item) -> Result:
        with np.errstate(all="ignore"):
            return work(item)

    return parallel_map(quietly, items, threads=_MOST_THREADS)
