"""The tilings that sm90 chooses among. Each is one kernel for a kind of product, whatever its sizes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from gemm_nvidia_sm90.geometry import Traits

#: In place of a count of parts, or of a piece's steps: as many as fill the card.
TO_FILL = -1


class Tiling(NamedTuple):
    """The fields of a `Config` that the cost model searches. Rules give the others."""

    swap: bool
    tile_m: int
    tile_n: int
    cluster_m: int = 1
    cluster_n: int = 1
    split: int = 1
    persistent: bool = False
    parts: int = 1
    stream_k: int = 0


def catalogue_for(traits: Traits) -> tuple[Tiling, ...]:
    if traits.promoted:
        return _PROMOTED
    return _K_MAJOR if traits.a_k_major and traits.b_k_major else _MN_MAJOR


def neighbours(tilings: Iterable[Tiling]) -> Iterator[Tiling]:
    """Those of nearly the same width, in any small cluster. `gemm tune` tries them."""
    for tiling in tilings:
        for tile_n in range(max(8, tiling.tile_n - 24), tiling.tile_n + 25, 8):
            for cluster_m, cluster_n in ((1, 1), (2, 1), (1, 2), (2, 2), (4, 1), (1, 4)):
                yield tiling._replace(tile_n=tile_n, cluster_m=cluster_m, cluster_n=cluster_n)


def _tilings(tile_m: int, widths: Iterable[int], swap: bool = False, **fields: Any) -> Iterator[Tiling]:
    return (Tiling(swap, tile_m, tile_n, **fields) for tile_n in widths)


# From benchmarks/choose_sm90.py.
_K_MAJOR = (
    *_tilings(64, [16, 24, 32, 48, 64, 80, 96, 112, 128, 160, 192, 224, 256]),
    *_tilings(64, [32, 96, 192], cluster_m=2, cluster_n=2),
    *_tilings(64, [128], parts=TO_FILL),
    *_tilings(64, [128, 192, 216, 256], cluster_m=4),
    *_tilings(128, [128, 144, 152, 192]),
    *_tilings(128, [192], cluster_m=4),
    *_tilings(192, [112, 128]),
    *_tilings(192, [128], cluster_m=2, cluster_n=2),
    *_tilings(192, [192], parts=TO_FILL),
    *_tilings(256, [128, 192]),
    *_tilings(256, [192], cluster_n=4),
    *_tilings(64, [8, 32, 72, 112, 136, 152, 176, 192, 208, 232], swap=True),
    *_tilings(64, [40], swap=True, cluster_n=2),
    *_tilings(64, [48, 80], swap=True, cluster_m=2, cluster_n=2),
    *_tilings(64, [96, 160], swap=True, cluster_m=4),
    *_tilings(64, [112], swap=True, parts=TO_FILL),
    *_tilings(128, [144, 160], swap=True),
    *_tilings(192, [80, 112, 144], swap=True, cluster_m=2, cluster_n=2),
    *_tilings(192, [96], swap=True, cluster_n=4),
    *_tilings(192, [144], swap=True, cluster_n=2),
    *_tilings(256, [160, 192], swap=True),
    *_tilings(64, [64, 128], cluster_m=2, split=4),
    *_tilings(64, [80, 144], cluster_m=2, cluster_n=2, split=2),
    *_tilings(64, [128, 256], cluster_m=4, split=2),
    *_tilings(192, [104], cluster_n=4, split=2),
    *_tilings(64, [8, 24], swap=True, split=4),
    *_tilings(64, [8, 16, 24, 48], swap=True, cluster_n=4, split=2),
    *_tilings(64, [16, 32], swap=True, split=8),
    *_tilings(64, [32, 48], swap=True, cluster_n=2, split=4),
    *_tilings(64, [32, 48, 80], swap=True, cluster_m=2, cluster_n=2, split=2),
    *_tilings(64, [80], swap=True, cluster_m=2, split=4),
    *_tilings(64, [96, 192], swap=True, cluster_m=4, split=2),
    *_tilings(64, [176, 256], persistent=True),
    *_tilings(64, [216], persistent=True, stream_k=TO_FILL),
    *_tilings(128, [120], persistent=True, stream_k=TO_FILL),
    *_tilings(128, [136, 160, 176, 192, 200, 208, 224, 232, 240, 248, 256], persistent=True),
    *_tilings(128, [200, 240], cluster_m=2, cluster_n=2, persistent=True),
    *_tilings(128, [240], cluster_m=2, persistent=True, stream_k=TO_FILL),
    *_tilings(128, [256], cluster_m=4, persistent=True),
    *_tilings(192, [144], persistent=True, stream_k=TO_FILL),
    *_tilings(192, [144, 160, 168, 184, 192, 200], persistent=True),
    *_tilings(192, [176], cluster_n=2, persistent=True),
    *_tilings(192, [192], cluster_m=2, cluster_n=2, persistent=True),
    *_tilings(256, [144, 192], cluster_n=2, persistent=True),
    *_tilings(256, [160, 168], persistent=True),
    *_tilings(256, [192], cluster_m=2, persistent=True),
    *_tilings(64, [240], swap=True, persistent=True),
    *_tilings(128, [152, 168, 176, 184, 200, 208, 216, 224, 232, 240, 248, 256], swap=True, persistent=True),
    *_tilings(128, [208, 224], swap=True, cluster_m=2, cluster_n=2, persistent=True),
    *_tilings(128, [240], swap=True, persistent=True, stream_k=TO_FILL),
    *_tilings(192, [136, 152, 160, 176, 184, 200], swap=True, persistent=True),
    *_tilings(192, [176], swap=True, cluster_m=2, cluster_n=2, persistent=True),
    *_tilings(256, [112, 184], swap=True, cluster_n=2, persistent=True),
    *_tilings(256, [120], swap=True, persistent=True),
    *_tilings(256, [152], swap=True, persistent=True, stream_k=TO_FILL),
    *_tilings(256, [160], swap=True, cluster_n=4, persistent=True),
    *_tilings(256, [184], swap=True, cluster_m=2, persistent=True),
    *_tilings(256, [192], swap=True, cluster_m=2, cluster_n=2, persistent=True),
)
_MN_MAJOR = (
    *_tilings(64, [64, 128, 192, 256]),
    *_tilings(64, [64], cluster_n=4),
    *_tilings(64, [64, 192], cluster_m=2, cluster_n=2),
    *_tilings(64, [128], parts=TO_FILL),
    *_tilings(64, [128, 192, 256], cluster_m=4),
    *_tilings(128, [128, 256]),
    *_tilings(128, [192], cluster_m=2),
    *_tilings(192, [128], parts=TO_FILL),
    *_tilings(192, [128, 192]),
    *_tilings(256, [176], cluster_n=2),
    *_tilings(64, [24, 72, 96, 136, 160, 176, 192, 232, 256], swap=True),
    *_tilings(64, [24], swap=True, cluster_n=4),
    *_tilings(64, [128], swap=True, parts=TO_FILL),
    *_tilings(64, [128, 192], swap=True, cluster_m=4),
    *_tilings(128, [112, 160], swap=True, cluster_m=4),
    *_tilings(128, [160], swap=True),
    *_tilings(128, [184], swap=True, cluster_m=2),
    *_tilings(192, [96, 112], swap=True),
    *_tilings(192, [96], swap=True, cluster_n=4),
    *_tilings(192, [104], swap=True, cluster_m=4),
    *_tilings(192, [160], swap=True, cluster_m=2, cluster_n=2),
    *_tilings(256, [88, 160, 192], swap=True),
    *_tilings(256, [144], swap=True, cluster_m=4),
    *_tilings(64, [64], split=8),
    *_tilings(64, [64], cluster_n=2, split=4),
    *_tilings(64, [64], cluster_n=4, split=2),
    *_tilings(64, [64], cluster_m=2, split=3),
    *_tilings(64, [64], cluster_m=2, cluster_n=2, split=2),
    *_tilings(64, [64, 192], cluster_m=4, split=2),
    *_tilings(64, [128], cluster_m=2, split=4),
    *_tilings(64, [8], swap=True, split=3),
    *_tilings(64, [8, 32, 40], swap=True, cluster_n=2, split=4),
    *_tilings(64, [24], swap=True, cluster_m=2, split=4),
    *_tilings(64, [32], swap=True, split=8),
    *_tilings(64, [32, 80, 192], swap=True, cluster_m=2, cluster_n=2, split=2),
    *_tilings(64, [128, 168], swap=True, cluster_m=4, split=2),
    *_tilings(128, [96, 136], swap=True, cluster_m=4, split=2),
    *_tilings(64, [192], persistent=True, stream_k=TO_FILL),
    *_tilings(64, [256], persistent=True),
    *_tilings(128, [192, 256], persistent=True),
    *_tilings(128, [224], cluster_m=4, persistent=True),
    *_tilings(128, [256], persistent=True, stream_k=TO_FILL),
    *_tilings(128, [256], cluster_m=2, persistent=True),
    *_tilings(192, [160, 192], persistent=True),
    *_tilings(192, [160], cluster_m=2, cluster_n=2, persistent=True),
    *_tilings(192, [192], cluster_n=2, persistent=True, stream_k=TO_FILL),
    *_tilings(192, [192], cluster_m=2, persistent=True, stream_k=TO_FILL),
    *_tilings(256, [192], persistent=True),
    *_tilings(256, [192], cluster_n=2, persistent=True),
    *_tilings(256, [192], cluster_m=2, cluster_n=2, persistent=True),
    *_tilings(64, [216], swap=True, persistent=True),
    *_tilings(128, [136, 192, 200, 208, 224, 232, 240, 248, 256], swap=True, persistent=True),
    *_tilings(128, [224], swap=True, cluster_m=4, persistent=True),
    *_tilings(128, [240], swap=True, cluster_m=2, persistent=True, stream_k=TO_FILL),
    *_tilings(128, [240], swap=True, cluster_m=2, cluster_n=2, persistent=True),
    *_tilings(192, [136, 144, 160, 176], swap=True, persistent=True),
    *_tilings(192, [144, 176], swap=True, cluster_m=2, cluster_n=2, persistent=True),
    *_tilings(192, [152, 184, 200], swap=True, cluster_m=2, persistent=True),
    *_tilings(192, [176], swap=True, persistent=True, stream_k=TO_FILL),
    *_tilings(192, [200], swap=True, cluster_m=2, persistent=True, stream_k=TO_FILL),
    *_tilings(256, [112], swap=True, persistent=True),
    *_tilings(256, [152, 176, 184], swap=True, cluster_m=2, persistent=True),
    *_tilings(256, [160], swap=True, persistent=True, stream_k=TO_FILL),
    *_tilings(256, [168, 184], swap=True, cluster_n=2, persistent=True),
    *_tilings(256, [176], swap=True, cluster_m=2, cluster_n=2, persistent=True),
)
_PROMOTED = (
    *_tilings(64, [32, 64, 96, 128, 152, 192]),
    *_tilings(128, [64, 80, 96, 128, 192]),
    *_tilings(128, [64, 88, 104], cluster_n=4),
    *_tilings(128, [128], cluster_m=4),
    *_tilings(192, [88]),
    *_tilings(256, [128]),
    *_tilings(64, [24, 72], swap=True),
    *_tilings(128, [80], swap=True, cluster_n=4),
    *_tilings(256, [64], swap=True),
    *_tilings(64, [32, 64], cluster_n=2, split=4),
    *_tilings(64, [40], split=8),
    *_tilings(64, [64, 72], cluster_n=4, split=2),
    *_tilings(64, [64], cluster_m=2, cluster_n=2, split=2),
    *_tilings(64, [128], cluster_m=2, split=2),
    *_tilings(64, [192], cluster_m=2, split=4),
    *_tilings(128, [160], cluster_n=2, split=4),
    *_tilings(64, [8], swap=True, split=3),
    *_tilings(64, [16], swap=True, split=8),
    *_tilings(64, [24], swap=True, split=4),
    *_tilings(64, [80], swap=True, cluster_m=4, split=2),
    *_tilings(128, [112, 128, 144, 160, 192], persistent=True),
    *_tilings(128, [192], persistent=True, stream_k=TO_FILL),
    *_tilings(256, [88, 128], persistent=True),
    *_tilings(128, [144, 160, 192], swap=True, persistent=True),
    *_tilings(256, [104, 112, 120], swap=True, persistent=True),
)
_VECTOR = _ELEMENT = tuple(
    Tiling(s, m, n, split=sp, persistent=p)
    for s in (False, True)
    for m, n in [
        (64, 32),
        (64, 64),
        (64, 96),
        (64, 128),
        (64, 192),
        (128, 64),
        (128, 96),
        (128, 128),
        (128, 160),
        (128, 192),
        (128, 256),
        (192, 192),
    ]
    for sp, p in [(1, m * n > 128 * 160), (2, False), (4, False), (8, False)]
    if sp == 1 or m * n <= (128 * 128 if sp == 2 else 64 * 128)
)
BY_THREADS = {"pair": _VECTOR, "element": _ELEMENT}
