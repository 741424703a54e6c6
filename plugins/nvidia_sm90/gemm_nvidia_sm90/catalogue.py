"""The tilings that sm90 chooses among. Each is one kernel for a kind of product, whatever its sizes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from gemm_nvidia_sm90.config import Load
from gemm_nvidia_sm90.traits import Traits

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


def catalogue_for(traits: Traits, load: Load = "tma") -> tuple[Tiling, ...]:
    """Loads by threads and promoted FP8 have tables of their own. The rest go by their operands' orders."""
    if load != "tma":
        return _PAIR if load == "pair" else _ELEMENT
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
    *_tilings(64, [16, 24, 32, 48, 64, 80, 96, 112, 128, 144, 160, 192, 232, 256]),
    *_tilings(64, [48, 64, 128, 192, 224], cluster_m=2, cluster_n=4),
    *_tilings(64, [64], parts=TO_FILL),
    *_tilings(64, [64, 128, 160, 192], cluster_m=4, cluster_n=2),
    *_tilings(64, [192], cluster_m=4),
    *_tilings(128, [128, 216], parts=TO_FILL),
    *_tilings(128, [168, 256]),
    *_tilings(192, [64], cluster_m=4, cluster_n=2),
    *_tilings(192, [80], cluster_m=2, cluster_n=4),
    *_tilings(192, [128, 192]),
    *_tilings(256, [192]),
    *_tilings(64, [8, 24, 40, 72, 88, 104, 128, 152, 168, 184, 200, 232, 256], swap=True),
    *_tilings(64, [32], swap=True, cluster_m=2, cluster_n=4),
    *_tilings(64, [96, 160], swap=True, parts=TO_FILL),
    *_tilings(64, [96, 184], swap=True, cluster_m=4, cluster_n=2),
    *_tilings(128, [136, 160], swap=True),
    *_tilings(192, [72, 96, 104], swap=True, cluster_m=4, cluster_n=2),
    *_tilings(192, [88], swap=True, cluster_n=2),
    *_tilings(192, [96, 112, 136, 152], swap=True),
    *_tilings(192, [112], swap=True, cluster_m=2, cluster_n=4),
    *_tilings(192, [144], swap=True, parts=TO_FILL),
    *_tilings(256, [88], swap=True, parts=TO_FILL),
    *_tilings(256, [136, 160, 192], swap=True),
    *_tilings(64, [8, 48], cluster_n=4, split=2),
    *_tilings(64, [40], cluster_n=2, split=4),
    *_tilings(64, [64], split=8),
    *_tilings(64, [64, 80, 128], cluster_m=2, split=4),
    *_tilings(64, [128], cluster_m=4, split=2),
    *_tilings(64, [8], swap=True, split=4),
    *_tilings(64, [16, 32], swap=True, split=8),
    *_tilings(64, [16, 32, 80], swap=True, cluster_m=2, split=4),
    *_tilings(64, [24], swap=True, cluster_n=4, split=2),
    *_tilings(64, [32], swap=True, cluster_n=2, split=4),
    *_tilings(64, [80], swap=True, cluster_m=2, cluster_n=2, split=2),
    *_tilings(64, [96], swap=True, cluster_m=4, split=2),
    *_tilings(192, [176], swap=True, split=8),
    *_tilings(128, [128, 144, 160, 176, 192, 200, 208, 216, 224, 232, 240, 248, 256], persistent=True),
    *_tilings(128, [192, 248], cluster_m=4, cluster_n=2, persistent=True),
    *_tilings(128, [208], cluster_m=2, cluster_n=4, persistent=True),
    *_tilings(128, [256], persistent=True, stream_k=TO_FILL),
    *_tilings(128, [256], cluster_m=2, persistent=True),
    *_tilings(192, [128, 152, 168, 200], persistent=True),
    *_tilings(192, [144, 184], cluster_m=2, cluster_n=4, persistent=True),
    *_tilings(192, [192], cluster_n=2, persistent=True),
    *_tilings(192, [200], persistent=True, stream_k=TO_FILL),
    *_tilings(256, [152], persistent=True),
    *_tilings(256, [168], cluster_n=2, persistent=True),
    *_tilings(
        128, [144, 152, 168, 176, 184, 200, 208, 216, 224, 232, 240, 248, 256], swap=True, persistent=True
    ),
    *_tilings(128, [176, 232], swap=True, persistent=True, stream_k=TO_FILL),
    *_tilings(128, [200, 240], swap=True, cluster_m=4, cluster_n=2, persistent=True),
    *_tilings(128, [208, 224, 248], swap=True, cluster_m=2, cluster_n=4, persistent=True),
    *_tilings(192, [120, 144, 168, 176, 184, 200], swap=True, persistent=True),
    *_tilings(192, [136, 160], swap=True, cluster_m=4, cluster_n=2, persistent=True),
    *_tilings(256, [168], swap=True, cluster_n=2, persistent=True),
)
_MN_MAJOR = (
    *_tilings(64, [64, 192], parts=TO_FILL),
    *_tilings(64, [64, 128, 192, 256]),
    *_tilings(64, [64], cluster_n=4),
    *_tilings(64, [64, 192, 256], cluster_m=2, cluster_n=4),
    *_tilings(64, [64, 160], cluster_m=4, cluster_n=2),
    *_tilings(64, [192], cluster_m=4),
    *_tilings(128, [128], parts=TO_FILL),
    *_tilings(128, [256]),
    *_tilings(192, [128], parts=TO_FILL),
    *_tilings(192, [128, 192]),
    *_tilings(256, [160, 192]),
    *_tilings(64, [24, 32, 80, 96, 104, 128, 152, 168, 192, 224, 256], swap=True),
    *_tilings(64, [32], swap=True, cluster_m=2, cluster_n=4),
    *_tilings(64, [96, 160], swap=True, cluster_m=4, cluster_n=2),
    *_tilings(64, [112, 192], swap=True, cluster_m=4),
    *_tilings(128, [160], swap=True),
    *_tilings(192, [88], swap=True, cluster_m=2, cluster_n=4),
    *_tilings(192, [96, 128, 160], swap=True),
    *_tilings(192, [104], swap=True, cluster_m=4, cluster_n=2),
    *_tilings(192, [112], swap=True, cluster_n=4),
    *_tilings(256, [96], swap=True, parts=TO_FILL),
    *_tilings(256, [96], swap=True, cluster_m=4, cluster_n=2),
    *_tilings(256, [160, 192], swap=True),
    *_tilings(64, [64], split=8),
    *_tilings(64, [64], cluster_n=2, split=4),
    *_tilings(64, [64], cluster_n=4, split=2),
    *_tilings(64, [64, 128, 192], cluster_m=2, split=4),
    *_tilings(64, [64, 128, 192], cluster_m=4, split=2),
    *_tilings(64, [8], swap=True, split=2),
    *_tilings(64, [16], swap=True, split=8),
    *_tilings(64, [16, 32, 192], swap=True, cluster_m=2, split=4),
    *_tilings(64, [24], swap=True, cluster_n=4, split=2),
    *_tilings(64, [24, 176], swap=True, cluster_m=4, split=2),
    *_tilings(64, [32], swap=True, cluster_n=2, split=4),
    *_tilings(64, [48], swap=True, cluster_m=2, cluster_n=2, split=2),
    *_tilings(128, [192, 256], persistent=True),
    *_tilings(128, [208], cluster_m=4, cluster_n=2, persistent=True),
    *_tilings(128, [256], persistent=True, stream_k=TO_FILL),
    *_tilings(128, [256], cluster_m=2, persistent=True),
    *_tilings(192, [112, 176], persistent=True),
    *_tilings(192, [192], cluster_n=2, persistent=True),
    *_tilings(256, [64], cluster_m=4, persistent=True),
    *_tilings(256, [192], cluster_n=2, persistent=True),
    *_tilings(128, [152, 176, 184, 200, 208, 224, 232, 240, 248, 256], swap=True, persistent=True),
    *_tilings(128, [200, 240], swap=True, cluster_m=4, cluster_n=2, persistent=True),
    *_tilings(128, [216], swap=True, cluster_n=4, persistent=True),
    *_tilings(128, [224], swap=True, cluster_m=4, persistent=True),
    *_tilings(128, [240], swap=True, cluster_m=2, persistent=True),
    *_tilings(128, [248], swap=True, cluster_m=2, cluster_n=4, persistent=True),
    *_tilings(128, [256], swap=True, persistent=True, stream_k=TO_FILL),
    *_tilings(192, [112, 120, 144, 176, 200], swap=True, persistent=True),
    *_tilings(192, [144, 168], swap=True, cluster_m=4, cluster_n=2, persistent=True),
    *_tilings(192, [152, 176, 184, 200], swap=True, cluster_m=2, persistent=True),
    *_tilings(192, [160], swap=True, persistent=True, stream_k=TO_FILL),
    *_tilings(192, [184], swap=True, cluster_n=2, persistent=True),
    *_tilings(256, [112], swap=True, persistent=True),
    *_tilings(256, [136, 168, 176, 184], swap=True, cluster_m=2, persistent=True),
    *_tilings(256, [160], swap=True, cluster_n=2, persistent=True),
)
_PROMOTED = (
    *_tilings(64, [64], parts=TO_FILL),
    *_tilings(64, [64, 80, 128, 192]),
    *_tilings(128, [64, 80, 96, 128]),
    *_tilings(128, [64], cluster_n=4),
    *_tilings(128, [64], cluster_m=4, cluster_n=2),
    *_tilings(128, [128], parts=TO_FILL),
    *_tilings(192, [96]),
    *_tilings(256, [128]),
    *_tilings(64, [8, 32], swap=True),
    *_tilings(128, [72], swap=True),
    *_tilings(256, [32, 96], swap=True),
    *_tilings(64, [32, 64, 96], split=8),
    *_tilings(64, [64], cluster_n=2, split=3),
    *_tilings(64, [64], cluster_n=4, split=2),
    *_tilings(64, [64], cluster_m=2, split=4),
    *_tilings(64, [80], cluster_m=2, cluster_n=2, split=2),
    *_tilings(128, [64], cluster_n=2, split=2),
    *_tilings(64, [8, 24], swap=True, split=4),
    *_tilings(64, [16], swap=True, split=3),
    *_tilings(64, [16], swap=True, split=8),
    *_tilings(64, [96], swap=True, cluster_n=2, split=4),
    *_tilings(128, [80], swap=True, cluster_m=2, split=4),
    *_tilings(128, [96], swap=True, cluster_m=2, cluster_n=2, split=2),
    *_tilings(128, [128, 160, 192], persistent=True),
    *_tilings(128, [192], persistent=True, stream_k=TO_FILL),
    *_tilings(192, [64], persistent=True),
    *_tilings(256, [112, 128], cluster_n=2, persistent=True),
    *_tilings(256, [128], persistent=True),
    *_tilings(128, [136, 152, 176, 200], swap=True, persistent=True),
    *_tilings(192, [88], swap=True, persistent=True),
    *_tilings(256, [80], swap=True, persistent=True),
)
_PAIR = (
    *_tilings(64, [64], parts=TO_FILL),
    *_tilings(64, [64]),
    *_tilings(128, [128, 160], parts=TO_FILL),
    *_tilings(128, [128]),
    *_tilings(64, [32, 128], swap=True),
    *_tilings(64, [64], split=4),
    *_tilings(64, [64], split=8),
    *_tilings(64, [96], swap=True, split=2),
    *_tilings(64, [128], swap=True, split=4),
    *_tilings(128, [160], swap=True, split=2),
    *_tilings(64, [128], persistent=True),
    *_tilings(128, [160], swap=True, persistent=True),
)
_ELEMENT = (
    *_tilings(64, [192]),
    *_tilings(64, [32, 96, 128, 192], swap=True),
    *_tilings(64, [64], split=8),
    *_tilings(64, [128], split=2, parts=TO_FILL),
    *_tilings(64, [128, 192], split=2),
    *_tilings(64, [32, 96], swap=True, split=2),
    *_tilings(64, [32], swap=True, split=3),
    *_tilings(64, [128], swap=True, split=4),
    *_tilings(64, [128], swap=True, split=8),
)
