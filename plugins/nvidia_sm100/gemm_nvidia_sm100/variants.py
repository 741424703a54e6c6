"""The distinct paths through the sm100 kernel, each with a recipe that takes it."""

from __future__ import annotations

from typing import Any

from gemm import DType
from gemm.contract import Variant
from gemm_kit import variants_sharing
from gemm_nvidia_common import SWIZZLE_BYTES, output_order
from gemm_nvidia_sm100.geometry import TILE_M, Geometry
from gemm_nvidia_sm100.launches import kind_name
from gemm_nvidia_sm100.packed import ATOM_ROWS, PACKED_KINDS

_BASE: dict[str, Any] = {
    "swap": False,
    "pair": True,
    "tile_n": 64,
    "cluster_m": 2,
    "cluster_n": 1,
    "split": 1,
    "stages": 3,
    "parts": 1,
    "store": "tma",
}
_SINGLE: dict[str, Any] = {"pair": False, "cluster_m": 1}
_BLOCK_SCALED = {"features": frozenset({"block_scale"})}


def _variants(names: str, dtype: DType = DType.bf16, *, recipe: Any = None, **fields: Any) -> list[Variant]:
    config = _BASE | fields
    is_packed = recipe and "packed_a" in recipe
    kind = PACKED_KINDS[recipe["packed_a"], recipe["packed_b"]] if is_packed else None
    step_k = config["parts"] * config["split"] * (kind.step_k if kind else SWIZZLE_BYTES // dtype.itemsize)
    return variants_sharing(names, dtype, config, (TILE_M, config["tile_n"], step_k), recipe)


def _packed(a: str, b: str) -> dict[str, str]:
    return {"packed_a": a, "packed_b": b}


VARIANTS = (
    *_variants("mma-f16 pair a-k-major b-k-major store-tma", tile_n=256),
    *_variants(
        "a-mn-major b-mn-major pair-multicast-a narrow-last-slice",
        DType.fp16,
        recipe={"layout": "cr"},
        tile_n=96,
        cluster_n=2,
    ),
    *_variants("pair-multicast-b mma-f8f6f4", DType.e4m3, cluster_m=4),
    *_variants("single store-transposed", swap=True, tile_n=16, **_SINGLE),
    *_variants("single-multicast split-in-parts store-32-bit", pair=False, tile_n=32, cluster_n=2, parts=2),
    *_variants("repack-shifted store-vector", recipe={"aligned": False}, store="vector"),
    *_variants("store-vector-transposed", recipe={"aligned": False}, swap=True, store="vector", **_SINGLE),
    *_variants(
        "mma-i8 repack-gathered store-vector-32-bit", DType.int8, recipe={"layout": "rr"}, store="vector"
    ),
    *_variants("mma-tf32 store-direct", DType.fp32, recipe={"precision": "tf32"}, tile_n=32, store="direct"),
    *_variants("mma-limbs repack-limbs", DType.fp32, recipe={"layout": "rr"}, stages=4),
    *_variants("split-in-cluster", swap=True, tile_n=16, split=3, store="direct", **_SINGLE),
    *_variants("block-scales", DType.e4m3, recipe=_BLOCK_SCALED, tile_n=128),
    *_variants(
        "block-scales-by-column pair-split",
        DType.e4m3,
        recipe=_BLOCK_SCALED,
        swap=True,
        tile_n=32,
        split=2,
        store="direct",
    ),
    *_variants("grouped", recipe={"features": frozenset({"grouped"})}),
    *_variants("grouped-along-k", recipe={"layout": "cr", "features": frozenset({"grouped_k"})}, tile_n=128),
    *_variants("mma-mxf4nvf4 atoms-halved", recipe=_packed("nvfp4", "nvfp4"), tile_n=192),
    *_variants("mma-mxf4 one-accumulator", recipe=_packed("mxfp4", "mxfp4"), tile_n=256),
    *_variants("mma-mxf8f6f4 widened", recipe=_packed("mxfp8", "mxfp4"), swap=True, **_SINGLE),
)


def variants_of(geometry: Geometry) -> frozenset[str]:
    config, spec = geometry.config, geometry.spec
    staged, store = config.store != "direct", "store-vector" if config.store == "vector" else "store"
    taken = {
        "mma-limbs" if geometry.limbs > 1 else f"mma-{kind_name(geometry)}": True,
        "pair" if config.pair else "single": True,
        "a-k-major" if geometry.a.k_major else "a-mn-major": True,
        "b-k-major" if geometry.b.k_major else "b-mn-major": True,
        "pair-multicast-a": config.pair and geometry.a.sharers > 1,
        "pair-multicast-b": config.pair and geometry.b.sharers > 1,
        "single-multicast": not config.pair and config.cluster_m * config.cluster_n > 1,
        "pair-split" if config.pair else "split-in-cluster": config.split > 1,
        "block-scales-by-column" if geometry.column_run == 1 else "block-scales": geometry.is_promoted,
        "grouped": spec.has_row_groups,
        "grouped-along-k": spec.groups_along_k,
        "atoms-halved": geometry.kind and config.tile_n % ATOM_ROWS != 0,
        "one-accumulator": geometry.kind and geometry.accumulators == 1,
        "widened": geometry.kind and spec.a.dtype is not spec.b.dtype,
        f"store-{config.store}": True,
        f"{store}-transposed": staged and output_order(spec.d) == "c",
        f"{store}-32-bit": staged and spec.d.dtype.itemsize == 4,
        "narrow-last-slice": staged
        and config.tile_n // spec.halves * spec.d.dtype.itemsize % SWIZZLE_BYTES != 0,
    }
    return geometry.lowered.variants(taken)
