"""The distinct paths through the sm90 kernels, each with a recipe that takes it."""

from __future__ import annotations

import functools
from typing import Any

from gemm import DType, Spec
from gemm.contract import Variant
from gemm_kit import variants_sharing
from gemm_nvidia_common import SWIZZLE_BYTES, WEIGHT_RECIPES, Lowered
from gemm_nvidia_sm90.geometry import Geometry

_BASE: dict[str, Any] = {
    "swap": False,
    "tile_m": 128,
    "tile_n": 128,
    "slabs": 1,
    "stages": 3,
    "cluster_m": 1,
    "cluster_n": 1,
    "split": 1,
    "parts": 1,
    "stream_k": 0,
    "blocks_per_sm": 1,
    "persistent": True,
    "store": "tma",
    "load": "tma",
}


def _variants(names: str, dtype: DType = DType.bf16, *, recipe: Any = None, **fields: Any) -> list[Variant]:
    config = _BASE | fields
    step_k = config["split"] * config["parts"] * config["slabs"] * SWIZZLE_BYTES // dtype.itemsize
    return variants_sharing(names, dtype, config, (config["tile_m"], config["tile_n"], step_k), recipe)


def _using(*features: str) -> dict[str, Any]:
    return {"features": frozenset(features)}


def _packed(names: str, further: str = "", features: tuple[str, ...] = (), **fields: Any) -> list[Variant]:
    dtype, format = WEIGHT_RECIPES[names]
    recipe = {"packed_b": format, **_using(*features)}
    return _variants(f"{names} {further}", dtype, recipe=recipe, swap=True, **fields)


_THIN: dict[str, Any] = {"tile_m": 64, "tile_n": 16}
_SPLIT: dict[str, Any] = {"persistent": False, "store": "direct"}

VARIANTS = (
    *_variants(
        "mma-bf16 pipelined a-k-major b-k-major rows-128 multicast-b persistent store-tma "
        "held-slices taking-turns",
        tile_n=256,
        cluster_m=2,
        held=2,
        lead=2,
    ),
    *_variants(
        "mma-fp16 a-mn-major b-mn-major multicast-a multicast-both rows-192 narrow-last-slice one-tile",
        DType.fp16,
        recipe={"layout": "cr"},
        tile_m=192,
        tile_n=104,
        cluster_m=2,
        cluster_n=2,
        persistent=False,
    ),
    *_variants("store-transposed rows-256 one-buffer", swap=True, tile_m=256, tile_n=72, buffers=1),
    *_variants(
        "staged-in-ring multicast-to-four",
        recipe={"layout": "rr"},
        tile_n=232,
        cluster_m=4,
        persistent=False,
        buffers=0,
        lead=0,
    ),
    *_variants("repack-shifted store-vector", recipe={"aligned": False}, store="vector"),
    *_variants("store-vector-transposed", recipe={"aligned": False}, swap=True, tile_n=80, store="vector"),
    *_variants(
        "split-in-cluster rows-64 deep-stages two-blocks-per-sm",
        swap=True,
        tile_m=64,
        tile_n=16,
        slabs=2,
        split=3,
        blocks_per_sm=2,
        **_SPLIT,
    ),
    *_variants(
        "split-with-multicast split-in-parts inbox-in-ring",
        tile_n=96,
        cluster_m=2,
        split=2,
        parts=2,
        **_SPLIT,
    ),
    *_variants("load-pair", recipe={"layout": "rr"}, tile_n=72, load="pair"),
    *_variants(
        "load-pair-swapped", recipe={"layout": "rr"}, swap=True, tile_n=24, split=2, load="pair", **_SPLIT
    ),
    *_variants(
        "load-element",
        recipe={"layout": "rr", "aligned": False},
        tile_m=64,
        tile_n=72,
        store="vector",
        load="element",
    ),
    *_variants(
        "load-element-swapped",
        recipe={"layout": "rr", "aligned": False},
        swap=True,
        tile_n=24,
        split=2,
        load="element",
        **_SPLIT,
    ),
    *_variants("stream-k", tile_n=96, cluster_n=2, stream_k=1),
    *_variants("mma-fp8 promoted", DType.e4m3, tile_m=256, tile_n=64),
    *_variants(
        "mma-fp8-fast store-direct", DType.e5m2, recipe={"precision": "fast"}, tile_n=40, store="direct"
    ),
    *_variants("mma-int8 repack-gathered store-32-bit", DType.int8, recipe={"layout": "rr"}, tile_n=80),
    *_variants(
        "mma-tf32 store-vector-32-bit", DType.fp32, recipe={"precision": "tf32"}, tile_n=72, store="vector"
    ),
    *_variants("mma-limbs repack-limbs", DType.fp32, recipe={"layout": "rr"}, tile_n=96, stages=4),
    *_variants("block-scales", DType.e4m3, recipe=_using("block_scale"), tile_n=104, cluster_n=2),
    *_variants("block-scales-ahead", DType.e4m3, recipe=_using("block_scale"), tile_m=256, buffers=4),
    *_variants(
        "block-scales-by-column",
        DType.e4m3,
        recipe=_using("block_scale"),
        swap=True,
        tile_m=64,
        tile_n=24,
        slabs=2,
        split=2,
        **_SPLIT,
    ),
    *_variants("grouped", recipe=_using("grouped"), tile_n=96, cluster_n=2),
    *_variants(
        "grouped-along-n grouped-block-scales",
        DType.e4m3,
        recipe=_using("grouped", "block_scale"),
        swap=True,
        tile_n=40,
        cluster_n=2,
    ),
    *_variants("grouped-along-k", recipe={"layout": "cr", **_using("grouped_k")}, cluster_m=2),
    *_variants("gathered", recipe=_using("grouped", "gathered"), cluster_m=2),
    *_packed("int4-bf16", tile_n=256, cluster_m=2, held=1, lead=2),
    *_packed("int4-fp16 repack-permuted", "packed-grouped", ("grouped",), tile_n=32, slabs=2),
    *_packed("int4-split-scales int4-zero-points", "two-teams", slabs=4, split=2, **_THIN, **_SPLIT),
    *_packed("int4-wide-scales", **_THIN),
    *_packed("mxfp4-bf16", tile_m=256, tile_n=16, slabs=2),
    *_packed("mxfp4-fp16", **_THIN),
    *_packed("nvfp4-bf16", tile_n=16, slabs=2, split=2, **_SPLIT),
    *_packed("nvfp4-fp16", **_THIN),
    *_packed("fp8-weights", tile_m=192, tile_n=16, slabs=2),
    *_packed("mxfp8-weights", **_THIN),
)


def variants_of(spec: Spec, lowered: Lowered, kernel: Geometry) -> frozenset[str]:
    return lowered.variants(_taken(kernel, spec.precision == "fast"))


@functools.lru_cache(maxsize=4096)
def _taken(geometry: Geometry, is_fast: bool) -> dict[str, object]:
    config, traits = geometry.config, geometry.traits
    staged, is_wide = config.store != "direct", traits.output.itemsize == 4
    transposed = staged and traits.d_order == "c"
    multicast = config.cluster_m * config.cluster_n > 1
    kind = "fp8" if traits.a_type.is_fp8 else "tf32" if traits.a_type is DType.fp32 else traits.a_type
    taken = {
        "mma-fp8-fast" if is_fast else f"mma-{kind}": traits.limbs == 1,
        "mma-limbs": traits.limbs > 1,
        "promoted" if traits.promoted else "pipelined": True,
        "a-k-major" if traits.a_k_major else "a-mn-major": True,
        "b-k-major" if traits.b_k_major else "b-mn-major": True,
        f"rows-{config.tile_m}": True,
        "persistent" if config.persistent else "one-tile": True,
        "deep-stages": config.slabs > 1,
        "two-blocks-per-sm": config.blocks_per_sm > 1,
        "multicast-a": config.cluster_n > 1,
        "multicast-b": config.cluster_m > 1,
        "multicast-both": config.cluster_m > 1 and config.cluster_n > 1,
        "multicast-to-four": 4 in (config.cluster_m, config.cluster_n),
        "inbox-in-ring": config.split > 1 and not geometry.inbox_offset,
        "split-in-cluster": config.split > 1,
        "split-with-multicast": config.split > 1 and multicast,
        "block-scales": any(traits.blocks),
        "block-scales-ahead": geometry.reads_scales_ahead,
        "block-scales-by-column": geometry.scale_runs[1] == 1,
        "grouped": traits.has_row_groups,
        "grouped-along-n": traits.has_row_groups and config.swap,
        "grouped-along-k": traits.groups_along_k,
        "gathered": traits.gathers,
        "grouped-block-scales": bool(traits.most_experts) and any(traits.blocks),
        "stream-k": config.stream_k > 0,
        f"store-{config.store}": True,
        "store-vector-transposed" if config.store == "vector" else "store-transposed": transposed,
        "store-vector-32-bit" if config.store == "vector" else "store-32-bit": staged and is_wide,
        "narrow-last-slice": staged and geometry.tile_columns % geometry.slice_columns != 0,
        "held-slices": config.held > 0,
        "taking-turns": config.lead > 0 and geometry.consumers > 1 and not traits.promoted,
        "staged-in-ring": staged and config.buffers == 0,
        "one-buffer": config.persistent and config.buffers == 1,
    }
    taken[f"load-{config.load}" + "-swapped" * config.swap] = config.load != "tma"
    if weights := traits.weights:
        taken |= {"two-teams": geometry.teams > 1, "packed-grouped": bool(traits.most_experts)}
        taken |= dict.fromkeys(weights.variants, True)
    return {name: True for name, is_taken in taken.items() if is_taken}
