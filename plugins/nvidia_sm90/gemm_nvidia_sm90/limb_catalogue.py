"""The tilings for true fp32. It pays only for products that are large on every side, so they are few."""

from __future__ import annotations

from gemm_nvidia_sm90.catalogue import TO_FILL, Tiling

IN_LIMBS = (
    Tiling(False, 64, 64),
    Tiling(False, 64, 128),
    Tiling(False, 128, 64),
    Tiling(False, 128, 96),
    Tiling(False, 128, 128),
    Tiling(False, 128, 64, split=2),
    Tiling(False, 128, 64, split=4),
    Tiling(False, 128, 128, split=2),
    Tiling(False, 128, 128, parts=TO_FILL),
    Tiling(False, 128, 128, persistent=True),
    Tiling(False, 128, 160, persistent=True),
    Tiling(False, 128, 192, persistent=True),
    Tiling(False, 128, 192, persistent=True, stream_k=TO_FILL),
    Tiling(False, 256, 128, persistent=True),
)
