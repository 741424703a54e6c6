"""The choices that make one MUSA kernel, and their order of preference."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from gemm import DType, Operand, Spec, Unsupported
from gemm_nvidia_common import ceil_div

#: Each side of tile, and its relative speed. Published kernels of 256 and 128 ran at 74 and 54 TFLOPS.
TILES = {256: 1.0, 128: 0.72, 64: 0.4}
STEP_K = 32

_SHARED_BYTES = 72 << 10
_VECTOR_ELEMENTS = 8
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
        return self.stages * 2 * self.tile * (STEP_K + _VECTOR_ELEMENTS * (self.mma == "wmma")) * 2


def is_k_major(by_k: Operand) -> bool:
    """For A, or B transposed: whether a thread's vector should run along K."""
    layout = by_k.layout
    if order := layout.direct_order(by_k.dtype.itemsize):
        return order == "r"
    return abs(layout.strides[-1]) <= abs(layout.strides[-2])


def configs(spec: Spec, processors: int, fixed: Mapping[str, Any]) -> list[Config]:
    """Best first, by the waves that each needs. Asynchronous copies come last, as the least attested."""
    found, refusal = [], None
    for tile, mma, stages in itertools.product(TILES, ("wmma", "builtin"), (1, 2)):
        fields: dict[str, Any] = {"tile": tile, "mma": mma, "stages": stages, "tuned": True, **fixed}
        config = Config(**{"band": _BAND_LINES // max(fields["tile"], 1), **fields})
        try:
            check(config, spec)
            found.append(config)
        except Unsupported as error:
            refusal = refusal or error
    if refusal and not found:
        raise refusal

    def rank(config: Config) -> tuple[int, float]:
        tiles = math.prod((ceil_div(spec.m, config.tile), ceil_div(spec.n, config.tile), *spec.batch))
        return config.stages, ceil_div(tiles, processors) * config.tile**2 / TILES[config.tile]

    return sorted(dict.fromkeys(found), key=rank)


def check(config: Config, spec: Spec) -> None:
    """The one legality check."""
    fits_wmma = spec.a.dtype is DType.fp16 and is_k_major(spec.a) and is_k_major(spec.b.transposed())
    rules = {
        "tile is 256, 128 or 64": config.tile in TILES,
        "stages is 1 or 2": config.stages in (1, 2),
        "band is at least 1": config.band >= 1,
        "wmma takes only fp16 in layout rc; mma=builtin takes the rest": config.mma == "builtin" or fits_wmma,
        "two padded stages of that tile do not fit; mma=builtin needs no padding": config.shared_bytes
        <= _SHARED_BYTES,
    }
    for rule, holds in rules.items():
        if not holds:
            raise Unsupported(f"musa cannot use this config: {rule}")
