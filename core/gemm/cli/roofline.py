"""The least time that a product can take at a device's peak rates."""

from __future__ import annotations

from dataclasses import dataclass

from gemm.contract import Roofline
from gemm.dtypes import DType
from gemm.spec import Spec

#: Tensor cores can make a product of true fp32 from so many of bf16.
_BF16_PRODUCTS = 6


@dataclass(frozen=True)
class Bound:
    flops: int
    bytes: int
    peak_flops: float
    peak_bytes: float
    #: "compute" or "memory".
    limit: str
    least_seconds: float


def bound(spec: Spec, traffic: int, peaks: Roofline | None) -> Bound | None:
    """`traffic` is in bytes. There is none if the device states no rate for the type."""
    rate = peaks and peaks.flops.get("tf32" if spec.precision == "tf32" else spec.a.dtype.name)
    if not peaks or not rate:
        return None
    if spec.a.dtype is DType.fp32 and not spec.precision:
        rate = max(rate, peaks.flops.get("bf16", 0) / _BF16_PRODUCTS)
    seconds, limit = max((spec.flops / rate, "compute"), (traffic / peaks.bytes_per_second, "memory"))
    return Bound(spec.flops, traffic, rate, peaks.bytes_per_second, limit, seconds)
