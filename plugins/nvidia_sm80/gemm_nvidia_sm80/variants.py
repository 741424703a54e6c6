"""The distinct paths through the sm80 kernels, each with a recipe that takes it."""

from __future__ import annotations

import itertools
from typing import Any

from gemm import DType, Spec
from gemm.contract import Variant
from gemm_kit import variants_sharing
from gemm_nvidia_common import WEIGHT_RECIPES, Lowered
from gemm_nvidia_sm80.geometry import Geometry

#: It fits the smallest card.
_BASE: dict[str, Any] = {
    "tile_m": 64,
    "tile_n": 64,
    "warps_m": 2,
    "warps_n": 2,
    "step_bytes": 128,
    "stages": 3,
    "parts": 1,
    "store": "vector",
}


def _variants(names: str, dtype: DType, *, recipe: Any = None, **fields: Any) -> list[Variant]:
    config = _BASE | fields
    step_k = config["parts"] * config["step_bytes"] // dtype.itemsize
    return variants_sharing(names, dtype, config, (config["tile_m"], config["tile_n"], step_k), recipe)


def _specialist(
    names: str, dtype: DType, layout: str, config: dict[str, Any], aligned: bool = True
) -> list[Variant]:
    edges: dict[str, Any] = {"m_edges": (8,), "n_edges": (8,), "k_edges": (16,)}
    if config["kernel"] == "thin":
        edges["k_edges"] = (64, 256)
    return [
        Variant(name, dtype, layout=layout, config=config, aligned=aligned, **edges) for name in names.split()
    ]


#: Its teams span warps, in either order of the matrix.
_THIN: dict[str, Any] = {"kernel": "thin", "down": False, "threads": 128, "team": 64, "stages": 1, "parts": 1}
_TINY: dict[str, Any] = {"kernel": "tiny", "tile_m": 4, "tile_n": 4}

#: A piece of the weights is copied by one warp, by four, and by two.
_PACKED_TILES: list[dict[str, Any]] = [
    {"tile_m": 16, "tile_n": width, "warps_m": 1, "warps_n": 4} for width in (256, 64, 128)
]

VARIANTS = (
    *_variants(
        "mma-bf16 mma-a-k-major mma-b-k-major mma-shallow-stages mma-store-vector",
        DType.bf16,
        tile_m=128,
        tile_n=256,
        warps_n=4,
        step_bytes=64,
    ),
    *_variants("mma-fp16 mma-a-mn-major mma-b-mn-major", DType.fp16, recipe={"layout": "cr"}, tile_m=128),
    *_variants(
        "narrow-tile split-in-parts",
        DType.bf16,
        recipe={"layout": "cc"},
        tile_m=16,
        warps_m=1,
        warps_n=4,
        parts=3,
        store="direct",
    ),
    *_variants(
        "repack-shifted mma-store-direct two-stages",
        DType.fp16,
        recipe={"aligned": False},
        stages=2,
        store="direct",
    ),
    *_variants("mma-tf32", DType.fp32, recipe={"precision": "tf32"}),
    *_variants("mma-limbs", DType.fp32, limbs=True),
    *_variants("mma-int8 repack-gathered", DType.int8, recipe={"layout": "rr"}),
    *_variants("mma-fp8", DType.e4m3),
    *_variants("grouped", DType.bf16, recipe={"features": frozenset({"grouped"})}),
    *_variants("grouped-along-k", DType.bf16, recipe={"layout": "cr", "features": frozenset({"grouped_k"})}),
    *_variants("mma-fp8-fast", DType.e5m2, recipe={"precision": "fast"}),
    *_variants("block-scales", DType.e4m3, recipe={"features": frozenset({"block_scale"})}),
    *_variants(
        "mma-fp64 fp64-a-k-major fp64-b-mn-major fp64-store-vector", DType.fp64, recipe={"layout": "rr"}
    ),
    *_variants(
        "fp64-a-mn-major fp64-b-k-major fp64-store-direct",
        DType.fp64,
        recipe={"layout": "cc"},
        store="direct",
    ),
    *_variants(
        "fma-fp32 fma-a-k-major fma-b-mn-major fma-store-vector",
        DType.fp32,
        recipe={"layout": "rr"},
        tile_m=128,
        step_bytes=32,
    ),
    *_variants(
        "fma-a-mn-major fma-b-k-major fma-store-direct fma-wide-lanes",
        DType.fp32,
        recipe={"layout": "cc"},
        step_bytes=32,
        lanes_m=4,
        store="direct",
    ),
    *_specialist(
        "thin-fp32 thin-along-k thin-matrix-b thin-aligned", DType.fp32, "rc", _THIN | {"tile_m": 4}
    ),
    *_specialist(
        "thin-fp64 thin-across-lines thin-matrix-a", DType.fp64, "cr", _THIN | {"down": True, "tile_n": 8}
    ),
    *_specialist("thin-unaligned", DType.fp32, "rr", _THIN | {"tile_m": 8}, aligned=False),
    *_specialist("tiny-fp32 tiny-aligned", DType.fp32, "rr", _TINY),
    *_specialist(
        "tiny-fp64 tiny-unaligned", DType.fp64, "cc", _TINY | {"tile_m": 2, "tile_n": 2}, aligned=False
    ),
    *(
        variant
        for (names, (dtype, format)), tile in zip(WEIGHT_RECIPES.items(), itertools.cycle(_PACKED_TILES))
        for variant in _variants(names, dtype, recipe={"packed_b": format}, **tile)
    ),
)


def variants_of(spec: Spec, lowered: Lowered, geometry: Geometry) -> frozenset[str]:
    config, traits = geometry.config, geometry.traits
    core = "fp64" if traits.element_bytes == 8 else "mma" if traits.on_tensor_cores else "fma"
    is_fast = spec.precision == "fast" and not traits.promoted
    taken = {
        "fma-fp32" if core == "fma" else f"mma-{traits.kind}" + "-fast" * is_fast: True,
        f"{core}-a-{'k' if traits.a_k_major else 'mn'}-major": True,
        f"{core}-b-{'k' if traits.b_k_major else 'mn'}-major": True,
        f"{core}-store-{config.store}": True,
        "mma-shallow-stages": core == "mma" and config.step_bytes == 64,
        "fma-wide-lanes": config.lanes_m == 4,
        "narrow-tile": min(config.tile_m, config.tile_n) == 16,
        "block-scales": traits.block_scaled,
        "grouped": spec.has_row_groups,
        "grouped-along-k": spec.groups_along_k,
        "two-stages": config.stages == 2,
    }
    return lowered.variants(taken | dict.fromkeys(traits.weights.variants if traits.weights else (), True))
