"""Kernels with a fault in their groups, or in gathering rows."""

import numpy as np
from model_backend import DEPTH, TILE, GatherSteps, GroupSteps, RangeSteps

from faulty_kernels.register import caught_by
from gemm.verification import widen


@caught_by("groups")
class GivesATileOneGroup(GroupSteps):
    def owners(self, rows):
        return super().owners(rows - rows % TILE)


@caught_by("groups")
class MiscountsEmptyGroups(GroupSteps):
    def owners(self, rows):
        return np.where(
            rows < self.ends[-1], np.searchsorted(np.unique(self.ends), rows, "right"), len(self.ends)
        )


@caught_by("groups")
class LeavesSpareRows(GroupSteps):
    def spare(self, d):
        return widen(d, self.working)


@caught_by("groups")
class TrustsOffsets(GroupSteps):
    def clamped(self, offsets):
        return offsets


@caught_by("groups")
class RemembersOffsets(GroupSteps):
    def clamped(self, offsets):
        return vars(self).setdefault("first", super().clamped(offsets))


@caught_by("groups_along_k")
class ZeroesOneFactorsTail(RangeSteps):
    def range(self, a, b, start, end):
        terms = np.arange(start, min(end + (start - end) % DEPTH, len(b)))
        return np.where(terms < end, a[:, terms], 0) @ b[terms]


@caught_by("groups_along_k")
class StartsOnAWholeStep(RangeSteps):
    def range(self, a, b, start, end):
        return super().range(a, b, start - start % DEPTH, end)


@caught_by("groups_along_k")
class SkipsEmptyRanges(RangeSteps):
    def store(self, d, z):
        is_empty = np.diff([0, *self.ends])[:, None, None] == 0 if self.spec.offsets else False
        super().store(d, np.where(is_empty, widen(d, self.working), z))


@caught_by("groups_along_k")
class TrustsRanges(RangeSteps):
    def clamped(self, offsets):
        return offsets


@caught_by("gathering")
class WrapsIndices(GatherSteps):
    def sources(self, indices):
        return indices % self.spec.a.layout.rows


@caught_by("gathering")
class RemembersIndices(GatherSteps):
    def sources(self, indices):
        return vars(self).setdefault("first", super().sources(indices))
