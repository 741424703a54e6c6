"""The distinct paths through the MUSA kernel, each with a recipe that takes it."""

from __future__ import annotations

from typing import Any

from gemm import DType, Spec
from gemm.contract import Variant
from gemm_kit import variants_sharing
from gemm_musa_s4000.config import STEP_K, Config, factor_lines, k_major
from gemm_musa_s4000.launches import is_aligned


def _variants(names: str, dtype: DType, tile: int, mma: str, stages: int = 1, **recipe: Any) -> list[Variant]:
    return variants_sharing(
        names, dtype, {"tile": tile, "mma": mma, "stages": stages}, (tile, tile, STEP_K), recipe
    )


VARIANTS = (
    *_variants("wmma-fp16 tile-256 through-registers", DType.fp16, 256, "wmma"),
    *_variants("builtin-bf16 tile-128 a-k-major b-k-major", DType.bf16, 128, "builtin"),
    *_variants("builtin-fp16 tile-64 a-mn-major b-mn-major", DType.fp16, 64, "builtin", layout="cr"),
    *_variants("asynchronous", DType.bf16, 64, "builtin", 2, layout="rr"),
    *_variants("unaligned", DType.fp16, 64, "builtin", layout="cc", aligned=False),
)


def variants_of(spec: Spec, config: Config) -> frozenset[str]:
    names = {f"{config.mma}-{spec.a.dtype}", f"tile-{config.tile}"}
    names.add("asynchronous" if config.stages == 2 else "through-registers")
    if config.mma == "builtin":
        names |= {
            f"{slot}-{'k' if along_k else 'mn'}-major"
            for slot, along_k in zip("ab", k_major(spec), strict=True)
        }
    if not all(map(is_aligned, factor_lines(spec))):
        names.add("unaligned")
    return frozenset(names)
