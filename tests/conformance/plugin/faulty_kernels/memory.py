"""Kernels that misread a layout, or write where they should not."""

import ctypes
from dataclasses import replace

from model_backend import (
    Steps,
)

from faulty_kernels.register import caught_by
from gemm import Layout, Operand
from gemm.verification import widen


@caught_by("layouts")
class IgnoresOutputStrides(Steps):
    def view(self, slot, operands):
        layout = self.spec.d.layout
        if slot == "d" and layout.strides[-1] == 2:
            return Operand(self.spec.d.dtype, replace(layout, strides=(*layout.strides[:-1], 1))).view(
                operands.d
            )
        return super().view(slot, operands)


@caught_by("layouts")
class IgnoresPitch(Steps):
    def view(self, slot, operands):
        a = self.spec.a
        if slot == "a" and a.layout.order == "r" and not self.spec.batch:
            return Operand(a.dtype, Layout.dense(a.layout.shape)).view(operands.a)
        return super().view(slot, operands)


@caught_by("layouts")
class RoundsPointersDown(Steps):
    def view(self, slot, operands):
        return getattr(self.spec, slot).view(getattr(operands, slot) & ~15)


@caught_by("memory")
class WritesPastRowEnd(Steps):
    def run(self, operands):
        super().run(operands)
        d = self.spec.d
        if self.spec.n % 8 and d.layout.order == "r":
            ctypes.memset(operands.d + d.byte_span[1], 0, d.dtype.itemsize)


@caught_by("memory")
class ModifiesInput(Steps):
    def run(self, operands):
        super().run(operands)
        self.view("b", operands)[..., -1:, -1:] = 0


@caught_by("memory")
class AccumulatesIntoStaleOutput(Steps):
    def store(self, d, z):
        super().store(d, z + widen(d))


@caught_by("aliasing")
class ClearsOutputBeforeReadingC(Steps):
    def run(self, operands):
        self.view("d", operands)[...] = 0
        super().run(operands)
