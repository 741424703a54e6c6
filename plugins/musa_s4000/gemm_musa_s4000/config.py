"""The choices that make one MUSA kernel, and their order of preference."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from gemm import DType, Operand, Spec
from gemm_kit import ceil_div, cheapest, half, rule_checker

_require = rule_checker("musa")

#: Each side of tile, and its relative speed. Published kernels of 256 and 128 ran at 74 and 54 TFLOPS.
TILES = {256: 1.0, 128: 0.72, 64: 0.4}
STEP_K = 32

_SHARED_BYTES = 72 << 10
_ELEMENT_BYTES, _VECTOR_ELEMENTS = 2, 8
_BAND_LINES = 2048


@dataclass(frozen=True)
class Config:
    #: The side of a block's square tile: 256, 128 or 64. It has four times as many threads.
    tile: int
    #: The WMMA interface, or the compiler's builtin, which also takes bf16 and every order.
    mma: Literal["wmma", "builtin"]
    #: 1 prefetches through registers. 2 double-buffers with asynchronous copies.
    stages: int
    #: The height of a band of tiles.
    band: int
    #: Whether to try mcc's scheduling, load/store and addressing options.
    tuned: bool

    @property
    def threads(self) -> int:
        return self.tile * STEP_K // _VECTOR_ELEMENTS

    @property
    def shared_bytes(self) -> int:
        """A stage has a tile's lines of A and of B. WMMA's are padded by a vector."""
        pitch = STEP_K + (_VECTOR_ELEMENTS if self.mma == "wmma" else 0)
        return self.stages * 2 * self.tile * pitch * _ELEMENT_BYTES


def factor_lines(spec: Spec) -> tuple[Operand, Operand]:
    """A, and B (or a half of it) transposed, so that K runs along the rows of both."""
    return spec.a, half(spec, "b").transposed()


def k_major(spec: Spec) -> tuple[bool, bool]:
    """For A and for B, whether a thread's vector runs along K."""
    a, b = map(_is_k_major, factor_lines(spec))
    return a, b


def _is_k_major(lines: Operand) -> bool:
    layout = lines.layout
    if order := layout.direct_order(lines.dtype.itemsize):
        return order == "r"
    return abs(layout.strides[-1]) <= abs(layout.strides[-2])


def configs(spec: Spec, processors: int, fixed: Mapping[str, Any]) -> list[Config]:
    """Best first, by the waves that each needs. Asynchronous copies come last, as the least attested."""

    def priced(fields: Mapping[str, Any]) -> Iterator[tuple[Config, float]]:
        check(config := Config(**{"band": _BAND_LINES // max(fields["tile"], 1), **fields}), spec)
        yield config, cost(spec, config, processors)

    drafts = itertools.product(TILES, ("wmma", "builtin"), (1, 2))
    found = cheapest(
        ({"tile": t, "mma": mma, "stages": s, "tuned": True, **fixed} for t, mma, s in drafts), priced
    )
    return sorted(found, key=lambda config: config.stages)


def tiles(spec: Spec, config: Config) -> int:
    return math.prod((ceil_div(spec.m, config.tile), ceil_div(spec.sum_columns, config.tile), *spec.batch))


def cost(spec: Spec, config: Config, processors: int) -> float:
    return ceil_div(tiles(spec, config), processors) * config.tile**2 / TILES[config.tile]


def check(config: Config, spec: Spec) -> None:
    """The one legality check."""
    fits_wmma = spec.a.dtype is DType.fp16 and all(k_major(spec))
    _require(config.tile in TILES, "tile is 256, 128 or 64")
    _require(config.stages in (1, 2), "stages is 1 or 2")
    _require(config.band >= 1, "band is at least 1")
    _require(
        config.mma == "builtin" or fits_wmma, "wmma takes only fp16 in layout rc; mma=builtin takes the rest"
    )
    _require(
        config.shared_bytes <= _SHARED_BYTES,
        "two padded stages of that tile do not fit; mma=builtin needs no padding",
    )
