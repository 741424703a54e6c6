"""The host's side of `gather_warp.cuh`."""

from __future__ import annotations

import functools
from pathlib import Path

from gemm import DType, Spec, Unsupported
from gemm_kit import Product, Struct, StructType, check_count

_GATHER = StructType(Path(__file__).parent / "kernels" / "arguments.cuh", "Gather")


def check_gathering(spec: Spec) -> None:
    # Only TMA rounds fp32 values as it loads them.
    if spec.rows and (spec.a.dtype is DType.fp32 or spec.block_b or spec.b.packing):
        raise Unsupported("sm90 gathers no rows of fp32, nor any beside block scales or a packed matrix")


def gather_argument(product: Product) -> Struct:
    """A `Gather`, which is all zeros unless the product has `rows`."""
    a, rows = product.spec.a, product.spec.rows
    if not rows:
        return _absent()
    return _GATHER(
        a=product.addresses["a"],
        indices=product.addresses["rows"],
        index_stride=rows.layout.strides[-2],
        pitch_bytes=check_count("the pitch of a, in bytes", (a.layout.pitch("r") or 0) * a.dtype.itemsize),
        row_bytes=check_count("K, in bytes", a.layout.columns * a.dtype.itemsize),
        last_source=check_count("the number of a's rows", a.layout.rows) - 1,
    )


@functools.cache
def _absent() -> Struct:
    return _GATHER(a=None, indices=None, index_stride=0, pitch_bytes=0, row_bytes=0, last_source=0)
