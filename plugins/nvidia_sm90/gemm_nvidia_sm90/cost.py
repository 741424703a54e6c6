"""The cost model: the time of many tilings at once, from the sizes and the card's limits alone.

A mainloop takes about as long as the slowest of its resources. Around it come costs that nothing hides: the
launch, the end of each tile, the last tile's output, and the adding up of a split K.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gemm import Spec
from gemm_nvidia_sm90.geometry import MMA_ROWS, SWIZZLE_BYTES, THIN_SLAB_BYTES, Traits
from gemm_nvidia_sm90.jobs import MOST_OWNERS

Array = NDArray[Any]

#: A band of tiles is about this many rows of A: a square's side, for the tiles that run at once.
BAND_LINES = 2048
#: Leaving a piece of a tile in scratch memory takes about as long as this many slabs.
PIECE_SLABS = 8

_SUM_BYTES = 4
_GPC_SMS = 16


class Sizes(NamedTuple):
    """Of the product that the kernel sees."""

    m: int
    n: int
    k: int
    batches: int

    @classmethod
    def of(cls, spec: Spec) -> Sizes:
        return cls(spec.m, spec.n, spec.k, math.prod(spec.batch))


class Tilings(NamedTuple):
    """One element for each candidate, in the kernel's own M and N."""

    tile_m: Array
    tile_n: Array
    cluster_m: Array
    cluster_n: Array
    split: Array
    #: The lines of A and of B in a slab, and how many slabs the ring holds.
    a_lines: Array
    b_lines: Array
    ring_slabs: Array
    #: The share of a tile that a persistent block writes before it starts on the next.
    unheld: Array
    parts: Array
    #: How many of its clusters run at once.
    resident: Array
    stream_k: Array


@dataclass(frozen=True)
class Rates:
    """Fitted to the times of many tilings on many shapes, on an H100. Units are µs and bytes."""

    #: Tensor-core cycles in a µs, under the power cap.
    clock: float = 1370.0
    #: The clock rises by this much of the share of SMs that are idle.
    spare_power: float = 0.672
    #: The cycles that a promoted wgmma's additions and waits take, beside its own.
    promotion: float = 226.0
    #: With block scales on B, a slab takes this share more for each scale that a thread reads, or this share
    #: more if each column has its own.
    each_scale: float = 0.002
    scales_by_column: float = 0.5
    #: Bytes in a µs: through one SM's shared memory, into one SM, out of L2 in all, and as a share of
    #: DRAM's peak.
    shared: float = 274e3
    sm_feed: float = 102e3
    l2: float = 3.72e6
    dram: float = 1.01
    #: Into one SM, where K is cut into many ranges, so that nearly all that it loads must come from DRAM.
    cut_feed: float = 70e3
    #: DRAM is this much slower for each SM that does not draw on it, as a share of all SMs.
    idle: float = 0.404
    #: From a stage's release until it is full again.
    latency: float = 1.43
    #: The share of L2's time that adds to DRAM's.
    contention: float = 0.0789
    #: The same for each further block that a stage's release must reach.
    multicast_latency: float = 0.00837
    #: The producer's turn at one stage.
    turn: float = 0.192
    #: Tiles of 192 and of 256 rows take this much longer than their wgmmas, as they draw more power.
    rows_192: float = 0.000574
    rows_256: float = 0.0145
    #: A ring of under four slabs cannot ride out a miss in L2, and loses this share.
    shallow: float = 0.0199
    #: A slab in which TMA must zero-fill part of a box.
    fill: float = 1.04
    #: The share of their bytes that the larger and the smaller operand cost L2, when many clusters load them.
    merged_larger: float = 0.285
    merged_smaller: float = 0.123
    #: How sharply the slowest resource takes over from the others.
    sharpness: float = 11.9
    #: The share of L2's time that shows even when L2 is not the limit, as it draws on the same power.
    l2_power: float = 0.0238
    #: The further share of it that shows when neighbouring clusters multicast the same lines.
    crowded: float = 0.0267
    launch: float = 0.563
    #: For each block of a cluster beyond the first.
    cluster: float = 0.0401
    #: What a launch saves by starting beside the one before: on the same SMs, or on those that it left empty.
    early: float = 0.122
    half_empty: float = 0.0127
    #: The end of a tile, and what block scales add to it where they leave a consumer of two strips no slack.
    tile: float = 0.787
    scaled_tile: float = 0.8
    #: Bytes in a µs out of one SM: staged, and straight from registers.
    staged_store: float = 100e3
    direct_store: float = 27e3
    #: The cost of transposing an output, as a share of storing it.
    transposing: float = 0.0787
    #: The same for a tile whose rows end within a cache line.
    ragged: float = 0.144
    ragged_tile: float = 0.228
    #: A sum within a cluster, and one in a second launch: the time to start each, and its bytes in a µs.
    split: float = 0.171
    exchange: float = 17.8e3
    finish: float = 3.34
    partials: float = 1.17e6
    #: Adding up a tile's pieces: the time to start, and bytes in a µs through one SM.
    pieces: float = 3.33
    piece_bytes: float = 64.8e3


RATES = Rates()


def starts_beside(tile_m: Any, tile_n: Any, slabs: Any) -> Any:
    """Whether a block is so brief that it should take half an SM, and let the next launch start beside it."""
    return (tile_m == MMA_ROWS) & (tile_n <= 32) & (slabs <= 12)


def estimate(
    sizes: Sizes, traits: Traits, t: Tilings, sm_count: int, dram_bytes_per_us: float, rates: Rates = RATES
) -> Array:
    """The time of each tiling, in µs. Repacking is left out, since it is the same for all."""
    work = _Work.of(sizes, traits, t, sm_count)
    launch = rates.launch + rates.cluster * (t.cluster_m * t.cluster_n * t.split - 1)
    launch -= rates.early * np.where(starts_beside(t.tile_m, t.tile_n, work.tile_slabs), work.waves == 1, 0)
    launch -= rates.half_empty * (2 * work.tiles <= sm_count)
    mainloop = _mainloop(sizes, traits, t, work, dram_bytes_per_us, rates)
    time: Array = launch + mainloop + _tile_ends(sizes, traits, t, work, rates) + _sums(sizes, t, work, rates)
    return time


class _Work(NamedTuple):
    """How a tiling divides the product."""

    #: The clusters' tiles, down and across.
    rows: Array
    columns: Array
    #: Tiles of single blocks, over all batches and ranges of K, and the slabs of each.
    tiles: Array
    tile_slabs: Array
    waves: Array
    #: The slabs of the busiest block, and the pieces that a tile of the last wave is cut into.
    slabs: Array
    pieces: Array
    #: The share of SMs with nothing to do, on average.
    idle: Array

    @classmethod
    def of(cls, sizes: Sizes, traits: Traits, t: Tilings, sm_count: int) -> _Work:
        rows, columns = (
            np.ceil(sizes.m / (t.tile_m * t.cluster_m)),
            np.ceil(sizes.n / (t.tile_n * t.cluster_n)),
        )
        clusters = rows * columns * sizes.batches * t.parts
        tiles, waves = clusters * t.cluster_m * t.cluster_n * t.split, np.ceil(clusters / t.resident)
        tile_slabs = np.ceil(sizes.k / (traits.slab_k * t.split * t.parts))
        last_wave, pieces = _last_wave(clusters % t.resident, tile_slabs, t)
        slabs = (waves - 1) * tile_slabs + last_wave
        idle = 1 - tiles * tile_slabs / np.maximum(slabs, 1) / sm_count
        return cls(rows, columns, tiles, tile_slabs, waves, slabs, pieces, idle)


def _last_wave(tiles: Array, tile_slabs: Array, t: Tilings) -> tuple[Array, Array]:
    """The slabs of its busiest block, and the pieces of each tile, as `Jobs` cuts them."""
    piece = np.where((t.stream_k > 0) & (tiles > 0), t.stream_k, np.maximum(tile_slabs, 1))
    owners = np.minimum(
        np.minimum(t.resident // np.maximum(tiles, 1), MOST_OWNERS), np.ceil(tile_slabs / piece)
    )
    tail = np.maximum(tile_slabs - owners * piece, 0)
    tails_each = np.ceil(tiles / np.maximum(t.resident - owners * tiles, 1))
    return np.maximum(
        np.minimum(piece, tile_slabs), tails_each * (tail + PIECE_SLABS * (tail > 0))
    ), owners + (tail > 0)


def _mainloop(sizes: Sizes, traits: Traits, t: Tilings, work: _Work, dram_peak: float, rates: Rates) -> Array:
    slabs, strips = work.slabs, t.tile_m / MMA_ROWS

    # A wgmma takes N / 2 cycles, unless reading its operands from shared memory takes longer.
    strip_cycles = 4 * np.maximum(t.tile_n / 2, 16 + t.tile_n / 4)
    cycles = strips * strip_cycles
    if traits.promoted:
        cycles = np.maximum(cycles, np.where(t.tile_m == 256, 2, 1) * (strip_cycles + rates.promotion))
    if block := traits.blocks[1]:
        run = np.gcd(t.tile_n.astype(int), block[0])
        cycles *= 1 + np.where(run % 8, rates.scales_by_column, rates.each_scale * t.tile_n / run)
    tensor = slabs * cycles / rates.clock * (1 - rates.spare_power * work.idle)
    tensor *= 1 + rates.shallow * (t.ring_slabs < 4)
    if not traits.promoted:
        tensor *= 1 + rates.rows_192 * (t.tile_m == 192) + rates.rows_256 * (t.tile_m == 256)

    a_bytes, a_fills = _panel(sizes.m, t.tile_m, t.a_lines, t.cluster_n, traits.a_k_major)
    b_bytes, b_fills = _panel(sizes.n, t.tile_n, t.b_lines, t.cluster_m, traits.b_k_major)
    edge_tile = (a_fills + b_fills) * work.tile_slabs * rates.fill + tensor * (1 - 1 / work.waves)
    is_wide_split = t.split > 4
    feed = (
        slabs * (a_bytes + b_bytes) / np.where(is_wide_split | (t.parts > 1), rates.cut_feed, rates.sm_feed)
    )
    shared = slabs * (strips * (MMA_ROWS + t.tile_n) * SWIZZLE_BYTES + a_bytes + b_bytes) / rates.shared
    latency = rates.latency + rates.multicast_latency * (t.cluster_m * t.cluster_n - 1)
    ring = slabs * latency / (t.ring_slabs - 1)
    turns = slabs * rates.turn / np.where((t.a_lines + t.b_lines) * SWIZZLE_BYTES <= THIN_SLAB_BYTES, 2, 1)

    # L2 merges some of the requests of clusters that take the same lines, but a wide split leaves room
    # in a GPC for only two or three of them.
    neighbours = np.where(is_wide_split, _GPC_SMS / t.split, np.inf)
    a_merged, b_merged = (rates.merged_larger, rates.merged_smaller)[:: 1 if sizes.m > sizes.n else -1]
    a_loaded = a_bytes / t.cluster_n * (a_merged + (1 - a_merged) / np.minimum(work.columns, neighbours))
    b_loaded = b_bytes / t.cluster_m * (b_merged + (1 - b_merged) / np.minimum(work.rows, neighbours))
    l2 = work.tiles * work.tile_slabs * (a_loaded + b_loaded) / rates.l2

    moved = (
        sizes.m + sizes.n
    ) * sizes.k * traits.a_type.itemsize + sizes.m * sizes.n * traits.output.itemsize
    stream = sizes.batches * moved / (rates.dram * dram_peak)
    dram = stream * (1 + rates.idle * work.idle) + rates.contention * l2

    resources = np.stack([tensor, edge_tile, feed, shared, ring, turns, l2, dram])
    time: Array = np.linalg.norm(resources, rates.sharpness, axis=0)
    time += rates.l2_power * l2 + rates.crowded * _crowding(sizes, t, work) * l2 * (l2 / time)
    return time


def _crowding(sizes: Sizes, t: Tilings, work: _Work) -> Array:
    """Up to 1, where many neighbouring clusters all multicast the same lines."""
    runs_down = sizes.n < sizes.m and sizes.n <= BAND_LINES
    sharers, neighbours = (t.cluster_n, work.columns) if runs_down else (t.cluster_m, work.rows)
    crowding: Array = (sharers > 1) * (1 - 1 / neighbours) ** 2
    return crowding


def _tile_ends(sizes: Sizes, traits: Traits, t: Tilings, work: _Work, rates: Rates) -> Array:
    """The last tile's output is written in the open, and so is whatever an earlier one cannot hold."""
    is_transposed = traits.d_order == "c"
    is_direct = (t.split > 1) | (traits.stores == ("direct",)) | (is_transposed & (t.parts > 1))
    elements = np.minimum(t.tile_m, sizes.m) * np.minimum(t.tile_n, sizes.n) / t.split
    store = elements * np.where(t.parts > 1, _SUM_BYTES, traits.output.itemsize)
    store *= (1 + rates.transposing * is_transposed) / np.where(
        is_direct, rates.direct_store, rates.staged_store
    )
    is_ragged = (t.tile_n * traits.output.itemsize % SWIZZLE_BYTES != 0) & (not is_transposed)
    store *= 1 + rates.ragged * is_ragged
    end = (
        rates.tile
        + rates.ragged_tile * is_ragged
        + rates.scaled_tile * any(traits.blocks) * (t.tile_m == 256)
    )
    time: Array = work.waves * end + store * (1 + (work.waves - 1) * np.where(is_direct, 1, t.unheld))
    return time


def _sums(sizes: Sizes, t: Tilings, work: _Work, rates: Rates) -> Array:
    """Adding up ranges of K: in a cluster, where each wave starts anew, in a second launch, or in pieces."""
    tile_bytes = t.tile_m * t.tile_n * _SUM_BYTES
    exchange = tile_bytes * (1 - 1 / t.split) / rates.exchange
    in_cluster = work.waves * (rates.split + exchange) + (work.waves - 1) * rates.launch
    finish = rates.finish + t.parts * sizes.m * sizes.n * _SUM_BYTES / rates.partials
    pieces = rates.pieces + work.pieces * tile_bytes / rates.piece_bytes
    time: Array = (t.split > 1) * in_cluster + (t.parts > 1) * finish + (work.pieces > 1) * pieces
    return time


def _panel(size: int, tile: Array, lines: Array, sharers: Array, k_major: bool) -> tuple[Array, Array]:
    """The bytes of one operand in a slab, and a block's share of a box that straddles the edge."""
    if k_major:
        return np.minimum(lines, size * sharers) * SWIZZLE_BYTES, np.zeros_like(tile)
    last_tile_lines = (size - 1) % tile + 1
    straddles = (last_tile_lines < lines) & (last_tile_lines % MMA_ROWS != 0)
    return lines * SWIZZLE_BYTES, straddles / sharers
