"""Kernels that round too much, or mishandle special values."""

import numpy as np
from model_backend import DEPTH, Steps, rounded, slabs

from faulty_kernels.register import caught_by
from gemm import DType
from gemm.verification import widen


@caught_by("exact")
class AccumulatesInFp16(Steps):
    dtypes = (DType.fp16,)

    def product(self, a, b):
        total = 0
        for slab in slabs(a, b, 16):
            total = rounded(total + slab, DType.fp16)
        return total


@caught_by("exact")
class StoresBf16PartialSums(Steps):
    def product(self, a, b):
        return sum(rounded(slab, DType.bf16) for slab in slabs(a, b, max(DEPTH, self.spec.k // 2)))


@caught_by("exact")
class Tf32ForFp32(Steps):
    dtypes = (DType.fp32,)

    def product(self, a, b):
        a, b = ((x.view(np.uint32) & 0xFFFFE000).view(np.float32) for x in (a, b))
        return a @ b


@caught_by("exact")
class Fp32ForFp64(Steps):
    dtypes = (DType.fp64,)

    def product(self, a, b):
        return widen(a.astype(np.float32) @ b.astype(np.float32))


@caught_by("exact")
class TruncatesOutput(Steps):
    def store(self, d, z):
        narrow = self.spec.d.dtype is DType.bf16
        super().store(d, (z.view(np.uint32) & 0xFFFF0000).view(np.float32) if narrow else z)


@caught_by("epilogue")
class RoundsBeforeEpilogue(Steps):
    def product(self, a, b):
        return rounded(a @ b, self.spec.d.dtype)


@caught_by("exact")
class AccumulatesInt8InFp32(Steps):
    dtypes = (DType.int8,)

    def product(self, a, b):
        return a @ b


@caught_by("exact")
class DecodesE5m2AsE4m3(Steps):
    dtypes = (DType.e5m2,)

    def view(self, slot, operands):
        array = super().view(slot, operands)
        return array.view(DType.e4m3.numpy) if slot in ("a", "b") else array


@caught_by("precision")
class Fp8WithoutPromotion(Steps):
    dtypes = (DType.e4m3,)

    def product(self, a, b):
        total = np.float32(0)
        for slab in slabs(a, b, 8):
            total = ((total + slab).view(np.uint32) & 0xFFFFFC00).view(np.float32)
        return total


@caught_by("specials")
class FlushesSubnormals(Steps):
    def product(self, a, b):
        return a @ np.where(np.abs(b) < np.finfo(np.float32).smallest_normal, 0, b)


@caught_by("specials")
class ReluSwallowsNan(Steps):
    def store(self, d, z):
        super().store(d, np.fmax(z, 0) if self.spec.activation == "relu" else z)


@caught_by("specials")
class GeluSwallowsNan(Steps):
    def store(self, d, z):
        super().store(d, np.fmax(z, -1) if self.spec.activation == "gelu" else z)


@caught_by("specials")
class MasksKRemainderByMultiplying(Steps):
    """It clamps the index of a term past K, and multiplies by zero, which turns an infinity into NaN."""

    def product(self, a, b):
        return a @ b + (0 * a[..., -1:] @ b[..., -1:, :] if self.spec.k % DEPTH else 0)
