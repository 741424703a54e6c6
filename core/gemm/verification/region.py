"""Naming a part of a stack of matrices."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemm.verification.tiling import Tile

#: Consecutive positions along an axis, or any others.
Positions = slice | NDArray[np.intp]
#: Single elements of a stack of matrices: their positions along each axis.
Elements = tuple[NDArray[np.intp], ...]


@dataclass(frozen=True)
class Region:
    """Some rows and columns of some matrices of a batch."""

    batch: Tile
    rows: Positions
    columns: slice

    @classmethod
    def of(cls, tile: Tile) -> Region:
        return cls(tile[:-2], tile[-2], tile[-1])

    @property
    def shape(self) -> tuple[int, ...]:
        axes = (*self.batch, self.rows, self.columns)
        return tuple(axis.stop - axis.start if isinstance(axis, slice) else len(axis) for axis in axes)

    def part(self, tile: Tile) -> Region:
        """A tile of this region, as a region of the whole."""
        batch = tuple(map(_within, self.batch, tile))
        rows = _within(self.rows, tile[-2]) if isinstance(self.rows, slice) else self.rows[tile[-2]]
        return Region(batch, rows, _within(self.columns, tile[-1]))

    def shifted(self, columns: int) -> Region:
        """The same rows, so many columns to the right."""
        return Region(self.batch, self.rows, slice(self.columns.start + columns, self.columns.stop + columns))

    def elements(self, at: tuple[Any, ...]) -> Elements:
        """Positions within this region, as positions in the whole."""
        axes = (*self.batch, self.rows, self.columns)
        return tuple(indices(axis)[positions] for axis, positions in zip(axes, at, strict=True))

    def take(self, array: NDArray[Any]) -> NDArray[Any]:
        """Its elements of `array`, in which a batch axis of size 1 is broadcast."""
        batch = (
            span if size > 1 else slice(None) for span, size in zip(self.batch, array.shape, strict=False)
        )
        return array[(*batch, self.rows, self.columns)]


def _within(outer: slice, inner: slice) -> slice:
    return slice(outer.start + inner.start, outer.start + inner.stop)


def indices(positions: Positions) -> NDArray[np.intp]:
    return np.arange(positions.start, positions.stop) if isinstance(positions, slice) else positions
