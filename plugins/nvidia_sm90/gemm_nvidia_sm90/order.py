"""The order in which blocks take their tiles.

A GPC, which is a group of 16 or 18 SMs, fetches a line from L2 only once for those of its SMs that ask for it
at about the same time. Blocks with no cluster fill one GPC after another. So each run of that many tiles
should cover a square of D, which needs the fewest lines of A and B. Clusters are dealt to the GPCs in turn,
and share hardly anything beyond what they multicast.
"""

from __future__ import annotations

import functools
import math

from gemm import Spec
from gemm_nvidia_sm90.geometry import Geometry

#: Sharing is surest among about half of a GPC.
SHARING_BLOCKS = 9
#: Over several waves, a band is about this many lines wide: a square's side, for the tiles that run at once.
BAND_LINES = 2048

# The rule for an early start has rates of its own, which are an H100's. They are set by hand and are no part
# of the fit in `cost.py`, because the times that it is fitted to were taken under this rule.

#: Bytes in a µs: out of L2 to blocks that landed at random, counting each block's loads, and out of DRAM.
_SCATTERED_RATE, _DRAM_RATE = 12.7e6, 3e6
#: Of one SM's tensor cores, in a µs: elements of a tile, times bytes of K.
_TENSOR_RATE = 6.5e6
#: A little more than an early start saves, in µs.
_EARLY_GAIN = 1.5


def order_for(geometry: Geometry, spec: Spec) -> tuple[bool, int]:
    """`down` and `band`, for the product that the kernel sees."""
    config, (rows, columns) = geometry.config, geometry.grid(spec)
    if _is_placed_in_order(geometry, spec):
        return _compact(rows, columns, config.tile_m, config.tile_n)
    # Tiles that share the larger operand's lines run at the same time, if they are few enough.
    # Those of experts run along the features.
    down = config.swap if spec.has_row_groups else spec.sum_columns < min(spec.m, BAND_LINES + 1)
    lines = config.tile_n * config.cluster_n if down else config.tile_m * config.cluster_m
    return down, max(1, BAND_LINES // lines)


def needs_its_places(geometry: Geometry, spec: Spec) -> bool:
    """Whether an early start would cost more than it saves.

    Blocks that start early take whichever SMs fall idle, so neighbours no longer share their loads. That
    costs time only as far as it makes L2 slower than both the tensor cores and DRAM.
    """
    if not _is_placed_in_order(geometry, spec):
        return False
    config, line_bytes, batches = geometry.config, spec.k * spec.a.dtype.itemsize, math.prod(spec.batch)
    blocks = min(math.prod(geometry.grid(spec)) * batches, geometry.card.sm_count)
    m, n = spec.m, spec.sum_columns
    # Each one's time for one byte of K.
    l2 = blocks * (min(config.tile_m, m) + min(config.tile_n, n)) / _SCATTERED_RATE
    tensor, dram = config.tile_m * config.tile_n / _TENSOR_RATE, (m + n) * batches / _DRAM_RATE
    return (l2 - max(tensor, dram)) * line_bytes / config.parts > _EARLY_GAIN


def _is_placed_in_order(geometry: Geometry, spec: Spec) -> bool:
    """Whether neighbouring tiles run on neighbouring SMs."""
    is_one_wave = math.prod(geometry.grid(spec)) <= geometry.card.sm_count
    return is_one_wave and geometry.cluster_blocks == 1 and not spec.offsets


@functools.lru_cache(maxsize=4096)
def _compact(rows: int, columns: int, tile_m: int, tile_n: int) -> tuple[bool, int]:
    """The order in which the GPC that needs the most lines needs the fewest."""
    sides = {False: (rows, columns, tile_m, tile_n), True: (columns, rows, tile_n, tile_m)}
    # The two SMs of a TPC share most surely, so a band is an even number of tiles wide, or all of D.
    orders = {(down, min(band, sides[down][0])) for down in sides for band in (2, 4, 6)}
    return min(sorted(orders), key=lambda order: _most_lines(order[1], *sides[order[0]]))


def _most_lines(band: int, breadth: int, length: int, across: int, along: int) -> float:
    """The lines of A and B that a group of blocks which share must fetch.

    D is `breadth` tiles across the band and `length` tiles along it. `across` and `along` are a tile's sides.
    """

    def lines(width: int) -> float:
        steps = SHARING_BLOCKS / width
        return width * across * max(1, steps / length) + min(steps, length) * along + across / 2

    # A last band that is narrower counts as far as it fills a GPC.
    last = breadth % band or band
    return lines(band) + max(0, lines(last) - lines(band)) * min(1, last * length / (2 * SHARING_BLOCKS))
