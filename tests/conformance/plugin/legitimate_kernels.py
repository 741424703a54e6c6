"""Right kernels that differ in their bits. A suite that fails one of these is unfair."""

from dataclasses import replace

import numpy as np
from model_backend import TILE, Config, Model, QueuedSteps, Steps, slabs

from gemm import DType, Unsupported
from gemm.verification import widen


class Sequential(Steps):
    dtypes = (DType.fp32, DType.fp64)
    features = ("batch_invariant",)

    def product(self, a, b):
        return sum(slabs(a, b, 1))


class Reversed(Steps):
    dtypes = (DType.fp32, DType.fp16)

    def product(self, a, b):
        return sum(slabs(a[..., ::-1], b[..., ::-1, :], 1))


class Blocked(Steps):
    dtypes = (DType.fp16, DType.fp32)

    def product(self, a, b):
        return sum(slabs(a, b, 64))


class SplitK(Steps):
    dtypes = (DType.bf16, DType.fp32)

    def product(self, a, b):
        return sum(slabs(a, b, self.spec.k // 7 + 1))


class Interleaved(Steps):
    """Each lane of a vector unit sums every eighth term."""

    dtypes = (DType.fp32, DType.bf16)

    def product(self, a, b):
        return sum(a[..., lane::8] @ b[..., lane::8, :] for lane in range(8))


class Wide(Steps):
    dtypes = (DType.fp32, DType.int8)

    def product(self, a, b):
        return widen(a) @ widen(b)


def truncating(a, b, block, fraction_bits):
    """A matrix unit: a block of products and the running sum are aligned to the largest, and cut short."""
    a, b = widen(a), widen(b)
    total = a[..., :0] @ b[..., :0, :]
    for k in range(0, a.shape[-1], block):
        terms = a[..., :, k : k + block, None] * b[..., None, k : k + block, :]
        terms = np.concatenate([terms, total[..., None, :]], -2)
        total = _cut(terms, np.abs(terms).max(-2, keepdims=True), fraction_bits).sum(-2)
        total = _cut(total, total, min(23, fraction_bits))
    return total.astype(np.float32)


def _cut(values, leader, fraction_bits):
    step = np.ldexp(1.0, np.frexp(leader)[1] - 1 - fraction_bits)
    return np.trunc(values / step) * step


class TruncatingByFours(Steps):
    dtypes = (DType.fp16,)

    def product(self, a, b):
        return truncating(a, b, 4, 23)


class TruncatingBySixteens(Steps):
    def product(self, a, b):
        return truncating(a, b, 16, 25)


class PromotedFp8(Steps):
    dtypes = (DType.e4m3, DType.e5m2)

    def product(self, a, b):
        starts = range(0, max(1, self.spec.k), 128)
        return sum(truncating(a[..., k : k + 128], b[..., k : k + 128, :], 32, 13) for k in starts)


class FastFp8(PromotedFp8):
    dtypes, precision = (DType.e4m3,), "fast"

    def product(self, a, b):
        return truncating(a, b, 32, 13) if self.spec.precision else super().product(a, b)


class Tf32Truncated(Steps):
    dtypes, precision, rounding = (DType.fp32,), "tf32", 0

    def product(self, a, b):
        if not self.spec.precision:
            return a @ b
        a, b = (((x.view(np.uint32) + self.rounding) & 0xFFFFE000).view(np.float32) for x in (a, b))
        return truncating(a, b, 8, 25)


class Tf32Rounded(Tf32Truncated):
    rounding = 0x1000


class Fussy(Model):
    """Like a vendor library, it takes only tidy operands, and says so."""

    def configs(self, spec, device, fixed):
        if spec.k == 0 or spec.n % 16 or not all(x.layout.order for x in (spec.a, spec.b, spec.d)):
            raise Unsupported("it needs K > 0, N a multiple of 16, and row- or column-major operands")
        return super().configs(spec, device, fixed)


class ChoosesBySize(Model):
    """Its fast kernel cannot be forced: it is taken up to one tile of rows."""

    def __init__(self, name):
        super().__init__(name)
        self.variants = tuple(replace(variant, config={}) for variant in self.variants)

    def configs(self, spec, device, fixed):
        return [Config(**fixed) if fixed else Config("fast" if spec.m <= TILE else "plain")]


KERNELS = (
    *(Sequential, Reversed, Blocked, SplitK, Interleaved, Wide, TruncatingByFours, TruncatingBySixteens),
    *(PromotedFp8, FastFp8, Tf32Truncated, Tf32Rounded),
)
LEGITIMATE = [Model(steps.__name__, steps) for steps in KERNELS]
PECULIAR = [Model("Queued", QueuedSteps), Fussy("Fussy"), ChoosesBySize("ChoosesBySize")]
