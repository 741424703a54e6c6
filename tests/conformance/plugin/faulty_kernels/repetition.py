"""Kernels that go wrong only when they run again, beside others, or at a huge size."""

import itertools
import time

import numpy as np
from model_backend import DEPTH, QueuedSteps, Steps, rounded, slabs

from faulty_kernels.register import caught_by
from gemm import DType
from gemm.verification import widen


@caught_by("memory")
class CachesByPointer(Steps):
    cached = None, None

    def load(self, slot, operands):
        if slot != "b":
            return super().load(slot, operands)
        if self.cached[0] != operands.b:
            self.cached = operands.b, super().load(slot, operands).copy()
        return self.cached[1]


@caught_by("memory")
class KeepsFirstAlpha(Steps):
    def scaled(self, product, operands):
        return super().scaled(
            product, operands._replace(alpha=vars(self).setdefault("alpha", operands.alpha))
        )


@caught_by("aliasing")
class ReappliesBetaWhileTuning(Steps):
    is_tuned = False

    def run(self, operands):
        for _ in range(1 if self.is_tuned else 3):
            super().run(operands)
        self.is_tuned = True


@caught_by("determinism")
class SumsInArrivalOrder(Steps):
    dtypes = (DType.fp32,)
    runs = itertools.count()

    def product(self, a, b):
        return sum(list(slabs(a, b, DEPTH))[:: 1 if next(self.runs) % 2 else -1])


@caught_by("invariance")
class SplitsKOnlyForFewRows(Steps):
    dtypes = (DType.fp32,)
    features = ("batch_invariant",)

    def product(self, a, b):
        return sum(
            rounded(slab, DType.fp32) for slab in slabs(widen(a), widen(b), 64 if self.spec.m < 16 else 256)
        )


@caught_by("threads")
class SharesScratch(Steps):
    def product(self, a, b):
        self.scratch = a @ b
        time.sleep(0.02)
        return self.scratch


@caught_by("limits", "full")
class WrapsOffsets(Steps):
    def load(self, slot, operands):
        operand = getattr(self.spec, slot)
        if slot != "a" or self.spec.batch or operand.layout.span[1] < 2**31:
            return super().load(slot, operands)
        rows = np.arange(self.spec.m)
        return super().load(slot, operands)[np.where(rows * operand.layout.strides[0] < 2**31, rows, 0)]


@caught_by("limits", "full")
class WrapsBatches(Steps):
    def store(self, d, z):
        super().store(*((d[:65535], z[:65535]) if self.spec.batch else (d, z)))


@caught_by("limits", "full")
class WrongOnceInAHundred(Steps):
    runs = 0

    def store(self, d, z):
        self.runs += 1
        super().store(d, z + (self.runs % 100 == 0))


@caught_by("streams")
class LaunchesOnDefaultStream(QueuedSteps):
    def launch(self, operands, stream):
        super().launch(operands, 0)


@caught_by("streams")
class KeepsFirstStream(QueuedSteps):
    def launch(self, operands, stream):
        super().launch(operands, vars(self).setdefault("stream", stream))
