"""The choices that make one sm80 kernel and its launch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Config:
    #: A block's tile. Each side is a power of two, from 16 to 256.
    tile_m: int
    tile_n: int
    #: The block's warps, down and across.
    warps_m: int
    warps_n: int
    #: How deep a stage is, in bytes of K: 32, 64 or 128.
    step_bytes: int
    stages: int
    #: Blocks that must fit on one SM, which bounds their registers and shared memory.
    blocks_per_sm: int
    #: Parts that K is cut into. Their sums go to scratch memory, and a second launch adds them.
    parts: int
    #: For true FP32, the rows of a warp's grid of lanes: 4 or 8. The tensor cores have 8.
    lanes_m: int
    #: Through shared memory in 16-byte vectors, or straight from registers.
    store: Literal["vector", "direct"]
    #: The width of a band of tiles, and whether bands run down M instead of along N.
    band: int
    down: bool
    #: Copy A and B to aligned scratch memory even where cp.async could read them as they are.
    repack: bool
    #: Programmatic dependent launch, on the cards that have it.
    start_early: bool
