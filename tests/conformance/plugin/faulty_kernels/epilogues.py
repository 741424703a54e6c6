"""Kernels with a fault in alpha, beta, the bias, the activation or the scales."""

import numpy as np
from model_backend import BlockSteps, Steps

from faulty_kernels.register import caught_by
from gemm.verification import activate


@caught_by("epilogue")
class ReadsCAtBetaZero(Steps):
    def c_term(self, operands):
        return operands.beta * self.load("c", operands) if self.spec.c else 0


@caught_by("epilogue")
class TreatsBetaAsOne(Steps):
    def c_term(self, operands):
        return super().c_term(operands._replace(beta=float(operands.beta != 0)))


@caught_by("epilogue")
class ScalesBiasByAlpha(Steps):
    def bias(self, operands):
        return operands.alpha * super().bias(operands)


@caught_by("epilogue")
class BiasAlwaysAlongRows(Steps):
    """Right until a column-major output transposes the product."""

    def bias(self, operands):
        return np.resize(super().bias(operands), self.spec.n).astype(self.working)


@caught_by("epilogue")
class ActivatesBeforeAddingC(Steps):
    def epilogue(self, product, operands):
        z = self.scaled(product, operands) + self.bias(operands)
        return activate(z, self.spec.activation) + self.c_term(operands)


@caught_by("epilogue")
class AddsBiasOncePerSplit(Steps):
    def bias(self, operands):
        return super().bias(operands) * (2 if self.spec.k >= 2048 else 1)


@caught_by("epilogue")
class SkipsEpilogueAtEmptyK(Steps):
    def epilogue(self, product, operands):
        return super().epilogue(product, operands) if self.spec.k else product


@caught_by("scales")
class UsesFirstRowsScale(Steps):
    def load(self, slot, operands):
        values = super().load(slot, operands)
        return values[..., :1, :] if slot == "scale_a" else values


@caught_by("blocks")
class KeepsTheFirstScaleAlongK(BlockSteps):
    def spread(self, scales, block, shape):
        return super().spread(scales, (1, shape[1]) if block[0] == 1 else block, shape)


@caught_by("blocks")
class GivesAPartialBlockItsNeighboursScale(BlockSteps):
    def spread(self, scales, block, shape):
        columns = np.arange(shape[1]).clip(0, max(1, shape[1] // block[1]) * block[1] - 1)
        return super().spread(scales, block, shape)[..., columns]
