"""The choices that make one sm90 kernel and its launch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from gemm_nvidia_common import Store

#: The fields that only a launch's arguments hold, each with its plainest value.
ARGUMENT_FIELDS = {"parts": 1, "band": 1, "down": False, "prefetch": 0, "start_early": False}
#: The fields of which a kernel's source and its variants depend only on whether they are 0.
SWITCH_FIELDS = ("stream_k", "lead")
Load = Literal["tma", "pair", "element"]


@dataclass(frozen=True)
class Config:
    """M, N, A and B here are the kernel's. With `swap`, they are the caller's N, M, B and A."""

    #: Compute Dᵀ = Bᵀ @ Aᵀ. A tile's width comes in steps of 8 and its height in steps of 64, so this puts
    #: the fine steps on the caller's M.
    swap: bool
    #: 64, 128, 192 or 256.
    tile_m: int
    #: A multiple of 8, up to 256.
    tile_n: int
    #: How deep a stage is, in units of 128 bytes of K.
    slabs: int
    stages: int
    #: Tiles of a cluster down M, which share B by multicast, and along N, which share A.
    cluster_m: int
    cluster_n: int
    #: Blocks of a cluster that divide one tile's K, and add their sums through shared memory.
    split: int
    #: Further parts that K is cut into. Their sums go to scratch memory, and a second launch adds them.
    parts: int
    #: Launch only as many blocks as run at once, and have each take several tiles.
    persistent: bool
    #: At 2, a block takes half an SM, so the next kernel in the stream can start beside it.
    blocks_per_sm: int
    #: How D is written: from shared memory by TMA or in vectors by threads, or directly from registers.
    store: Store
    #: Staging buffers of each consumer. With none, a block that has one tile stages it in the ring.
    buffers: int
    #: Slices of a finished tile that wait in registers, to be written during the next tile.
    held: int
    #: The width of a band of tiles, in clusters, and whether bands run down M instead of along N.
    band: int
    down: bool
    #: Steps by which each consumer finishes a tile ahead of the next, so that their epilogues take turns.
    lead: int
    #: Steps of K to draw into L2 while the kernel ahead in the stream is finishing.
    prefetch: int
    #: Copy A and B to aligned scratch memory even where TMA could address them as they are.
    repack: bool
    #: Programmatic dependent launch.
    start_early: bool
    #: Cut the tiles of a last wave that would leave SMs idle into pieces of this many steps of K. 0 does not.
    stream_k: int = 0
    #: What fills the ring: TMA, or threads that load pairs of elements, or single ones.
    load: Load = "tma"
