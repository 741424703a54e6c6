"""The least time that a product can take at a device's peak rates."""

from __future__ import annotations

from dataclasses import dataclass

from gemm.contract import Roofline
from gemm.spec import Spec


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
    seconds, limit = max((spec.flops / rate, "compute"), (traffic / peaks.bytes_per_second, "memory"))
    return Bound(spec.flops, traffic, rate, peaks.bytes_per_second, limit, seconds)
