"""Kernels that lose or misplace a term, a tile or a batch."""

import numpy as np
from model_backend import TILE, Steps

from faulty_kernels.register import caught_by
from gemm.verification import round_to


@caught_by("edges")
class QuarterOfEachTile(Steps):
    def store(self, d, z):
        rows, columns = (np.arange(size) % TILE < TILE // 2 for size in d.shape[-2:])
        np.copyto(d, round_to(z, d.dtype), where=rows[:, None] & columns)


@caught_by("edges")
class DropsKRemainder(Steps):
    def product(self, a, b):
        whole = self.spec.k // 16 * 16
        return a[..., :whole] @ b[..., :whole, :]


@caught_by("exact")
class DropsOneTermOfALongK(Steps):
    def product(self, a, b):
        kept = np.arange(self.spec.k) != 5000
        return a[..., kept] @ b[..., kept, :]


@caught_by("edges")
class CountsSplitBoundaryTwice(Steps):
    def product(self, a, b):
        half = self.spec.k // 2
        return a[..., : half + 1] @ b[..., : half + 1, :] + a[..., half:] @ b[..., half:, :]


@caught_by("edges")
class SkipsEdgeTiles(Steps):
    def store(self, d, z):
        rows = max(TILE, self.spec.m // TILE * TILE)
        super().store(d[..., :rows, :], z[..., :rows, :])


@caught_by("edges")
class SwapsTwoColumns(Steps):
    def store(self, d, z):
        if self.spec.n > 30:
            z[..., [29, 30]] = z[..., [30, 29]]
        super().store(d, z)


@caught_by("edges")
class TransposesSquareB(Steps):
    def product(self, a, b):
        return a @ (b.swapaxes(-1, -2) if self.spec.k == self.spec.n else b)


@caught_by("large")
class WrongOnlyWhenLarge(Steps):
    """It keeps its name while small products go to a right fallback."""

    def store(self, d, z):
        (QuarterOfEachTile.store if min(self.spec.m, self.spec.n) >= 1000 else Steps.store)(self, d, z)


@caught_by("shapes")
class RepeatsFirstBatch(Steps):
    def product(self, a, b):
        return a @ (b[:1] if self.spec.batch else b)


@caught_by("shapes")
class DividesByK(Steps):
    def product(self, a, b):
        return a @ b * (self.spec.k // self.spec.k)
