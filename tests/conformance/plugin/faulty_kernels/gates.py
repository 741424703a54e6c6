"""Kernels with a fault in a gate or its gradient."""

import numpy as np
from model_backend import TILE, GateSteps, rounded, slabs

from faulty_kernels.register import caught_by
from gemm.verification import activate


@caught_by("gates")
class SwapsTheHalves(GateSteps):
    def gate(self, halves):
        return super().gate({"z": halves["up"], "up": halves["z"]})


@caught_by("gates")
class PairsNeighbouringColumns(GateSteps):
    def halves(self, z):
        return {"z": z[..., ::2], "up": z[..., 1::2]}


@caught_by("gates")
class PairsWithinEachTile(GateSteps):
    """Right while one tile holds both halves."""

    def halves(self, z):
        columns = np.arange(z.shape[-1])
        if len(columns) <= 2 * TILE:
            return super().halves(z)
        return super().halves(z[..., np.argsort(columns // TILE % 2, kind="stable")])


@caught_by("gates")
class GivesUpTheGatesBias(GateSteps):
    def bias(self, operands):
        return np.tile(super().bias(operands)[..., : self.spec.n], self.spec.halves) if self.spec.bias else 0


@caught_by("gates")
class GivesUpTheGatesScales(GateSteps):
    def load(self, slot, operands):
        values = super().load(slot, operands)
        return np.tile(values[..., : self.spec.n], self.spec.halves) if slot == "scale_b" else values


@caught_by("gates")
class RoundsBeforeTheGate(GateSteps):
    def gate(self, halves):
        return super().gate({name: rounded(half, self.spec.d.dtype) for name, half in halves.items()})


@caught_by("gates")
class GatesEachPartOfK(GateSteps):
    def run(self, operands):
        if self.spec.k < 2048 or self.spec.halves == 1:
            super().run(operands)
            return
        parts = slabs(self.load("a", operands), self.load("b", operands), self.spec.k // 2)
        with np.errstate(all="ignore"):
            self.store(self.view("d", operands), sum(self.epilogue(part, operands) for part in parts))


@caught_by("gates")
class HasOnlyOneGate(GateSteps):
    def gate(self, halves):
        return activate(halves["z"], "silu") * halves["up"]


@caught_by("gates")
class ReadsUpsBiasAtTheGates(GateSteps):
    def load_up(self, slot, operands):
        return super().load_up(slot, operands._replace(bias_up=operands.bias))


@caught_by("gates")
class SavesTheBareSums(GateSteps):
    def save(self, z, product, operands):
        super().save(product, product, operands)


@caught_by("gates")
class SwapsTheGradients(GateSteps):
    def gradients(self, upstream, halves):
        return super().gradients(upstream, halves)[::-1]


@caught_by("gates")
class LeavesUpOutOfTheGatesGradient(GateSteps):
    def gradients(self, upstream, halves):
        return super().gradients(upstream, halves | {"up": 1})
