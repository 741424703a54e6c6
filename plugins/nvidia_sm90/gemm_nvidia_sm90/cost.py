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
#: From this many steps on, a block with one tile stages its output in the ring.
SPENT_RING_STEPS = 24

_SUM_BYTES = 4
_GPC_SMS = 16
_WIDEST = 256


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
    #: How many it holds where there are no staging buffers.
    bare_ring_slabs: Array
    #: The share of a tile that a persistent block writes before it starts on the next.
    unheld: Array
    parts: Array
    #: How many of its clusters run at once.
    resident: Array
    stream_k: Array


@dataclass(frozen=True)
class Rates:
    """Fitted to the times of many tilings on many shapes, on an H100 and an H200. Units are µs and bytes."""

    #: Tensor-core cycles in a µs, under the power cap.
    clock: float = 1380.0
    #: The clock rises by this much of the share of SMs that are idle.
    spare_power: float = 0.14
    #: The cycles that a promoted wgmma's additions and waits take, beside its own.
    promotion: float = 253.0
    #: With block scales on B, a slab takes this share more for each scale that a thread reads, or this share
    #: more if each column has its own.
    each_scale: float = 0.0176
    scales_by_column: float = 0.494
    #: Bytes in a µs: through one SM's shared memory, into one SM, out of L2 in all, and as a share of
    #: DRAM's peak.
    shared: float = 287e3
    sm_feed: float = 149e3
    l2: float = 7.14e6
    dram: float = 1.08
    #: DRAM is this much slower for each SM that does not draw on it, as a share of all SMs.
    idle: float = 0.269
    #: The share of L2's time that adds to DRAM's.
    contention: float = 0.339
    #: From a stage's release until it is full again, and how much longer that takes once DRAM is saturated.
    latency: float = 1.43
    queueing: float = 0.498
    #: The producer's turn at one stage.
    turn: float = 0.187
    #: Tiles of 192 and of 256 rows take this much longer than their wgmmas, as they draw more power.
    rows_192: float = 0.0111
    rows_256: float = 0.0109
    #: So does a narrow tile, which reads A from shared memory more often: this much at half the full width.
    narrow: float = 0.006
    #: A ring of under four slabs cannot ride out a miss in L2, and loses this share.
    shallow: float = 0.0518
    #: A slab in which TMA must zero-fill part of a box.
    fill: float = 1.04
    #: How well a GPC merges loads of the same lines: of the operand that consecutive tiles share, and of the
    #: other one. Multicast loads merge only this share as well.
    mates_in_order: float = 0.733
    mates_across: float = 0.419
    multicast_mates: float = 0.127
    #: How sharply the slowest resource takes over from the others.
    sharpness: float = 11.0
    launch: float = 0.694
    #: For each block of a cluster beyond the first.
    cluster: float = 0.02
    #: What a launch saves by starting beside the one before, on the same SMs.
    early: float = 0.267
    #: The end of a tile, and what block scales add to it where they leave a consumer of two strips no slack.
    tile: float = 1.09
    scaled_tile: float = 0.121
    #: Bytes in a µs out of one SM: staged, and straight from registers.
    staged_store: float = 184e3
    direct_store: float = 22.2e3
    #: The cost of transposing an output, as a share of storing it.
    transposing: float = 0.47
    #: The same for a tile whose rows end within a cache line.
    ragged: float = 0.0694
    #: A sum within a cluster: the time to start it, and its bytes in a µs.
    split: float = 0.18
    exchange: float = 21e3
    #: The same for a sum in a second launch.
    finish: float = 1.76
    partials: float = 2.44e6
    #: Adding up a tile's pieces: the time to start, and bytes in a µs through one SM.
    pieces: float = 3.71
    piece_bytes: float = 55e3


RATES = Rates()


def starts_beside(tile_m: Any, tile_n: Any, slabs: Any) -> Any:
    """Whether a block is so brief that it should take half an SM, and let the next launch start beside it."""
    return (tile_m == MMA_ROWS) & (tile_n <= 32) & (slabs <= 12)


def runs_down(m: int, n: int, width: int) -> bool:
    """Whether consecutive tiles share A's lines. `width` is that of a whole row of tiles."""
    return m > n and width <= BAND_LINES


def estimate(
    sizes: Sizes, traits: Traits, t: Tilings, sm_count: int, dram_bytes_per_us: float, rates: Rates = RATES
) -> Array:
    """The time of each tiling, in µs. Repacking is left out, since it is the same for all."""
    work = _Work.of(sizes, traits, t, sm_count)
    launch = rates.launch + rates.cluster * (t.cluster_m * t.cluster_n * t.split - 1)
    launch -= rates.early * np.where(starts_beside(t.tile_m, t.tile_n, work.tile_slabs), work.waves == 1, 0)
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
    has_one_tile = (work.waves == 1) & (t.stream_k == 0) | (t.parts > 1)
    is_bare = (t.split > 1) | has_one_tile & (work.tile_slabs >= SPENT_RING_STEPS)
    ring_slabs = np.where(is_bare, t.bare_ring_slabs, t.ring_slabs)

    # A wgmma takes N / 2 cycles, unless reading its operands from shared memory takes longer.
    strip_cycles = 4 * np.maximum(t.tile_n / 2, 16 + t.tile_n / 4)
    cycles = strips * strip_cycles
    if traits.promoted:
        cycles = np.maximum(cycles, np.where(t.tile_m == 256, 2, 1) * (strip_cycles + rates.promotion))
    if block := traits.blocks[1]:
        run = np.gcd(t.tile_n.astype(int), block[0])
        cycles *= 1 + np.where(run % 8, rates.scales_by_column, rates.each_scale * t.tile_n / run)
    tensor = slabs * cycles / rates.clock * (1 - rates.spare_power * work.idle)
    tensor *= 1 + rates.narrow * (_WIDEST / np.maximum(t.tile_n, _WIDEST / 2) - 1)
    tensor *= 1 + rates.shallow * (ring_slabs < 4)
    if not traits.promoted:
        tensor *= 1 + rates.rows_192 * (t.tile_m == 192) + rates.rows_256 * (t.tile_m == 256)

    a_bytes, a_fills = _panel(sizes.m, t.tile_m, t.a_lines, t.cluster_n, traits.a_k_major)
    b_bytes, b_fills = _panel(sizes.n, t.tile_n, t.b_lines, t.cluster_m, traits.b_k_major)
    edge_tile = (a_fills + b_fills) * work.tile_slabs * rates.fill + tensor * (1 - 1 / work.waves)
    feed = slabs * (a_bytes + b_bytes) / rates.sm_feed
    shared = slabs * (strips * (MMA_ROWS + t.tile_n) * SWIZZLE_BYTES + a_bytes + b_bytes) / rates.shared
    turns = slabs * rates.turn / np.where((t.a_lines + t.b_lines) * SWIZZLE_BYTES <= THIN_SLAB_BYTES, 2, 1)

    a_share, b_share = _unmerged(sizes, t, work, rates)
    a_loaded, b_loaded = a_bytes / t.cluster_n * a_share, b_bytes / t.cluster_m * b_share
    l2 = work.tiles * work.tile_slabs * (a_loaded + b_loaded) / rates.l2

    moved = (
        sizes.m + sizes.n
    ) * sizes.k * traits.a_type.itemsize + sizes.m * sizes.n * traits.output.itemsize
    stream = sizes.batches * moved / (rates.dram * dram_peak)
    dram = stream * (1 + rates.idle * work.idle) + rates.contention * l2

    saturation = (stream / np.maximum(stream, tensor)) ** 4
    ring = slabs * (rates.latency + rates.queueing * saturation) / (ring_slabs - 1)

    resources = np.stack([tensor, edge_tile, feed, shared, ring, turns, l2, dram])
    time: Array = np.linalg.norm(resources, rates.sharpness, axis=0)
    return time


def _unmerged(sizes: Sizes, t: Tilings, work: _Work, rates: Rates) -> list[Array]:
    """For A and for B, the share of loads that reach L2. Each GPC merges those of the same lines.

    Clusters start on whichever SMs fall idle, so a GPC holds nearly a random sample of a wave's tiles.
    """
    at_once = np.minimum(work.rows * work.columns * sizes.batches * t.parts, np.maximum(t.resident, 1))
    down = runs_down(sizes.m, sizes.n, sizes.n)
    band_rows = at_once / np.minimum(work.columns, at_once) if down else BAND_LINES / t.tile_m / t.cluster_m
    rows = np.minimum(work.rows, band_rows)
    columns = np.minimum(work.columns, at_once / rows)
    # The chance that some other cluster of the wave is in the same GPC.
    chance = (_GPC_SMS / (t.cluster_m * t.cluster_n * t.split) - 1) / np.maximum(at_once - 1, 1)
    weights = (rates.mates_in_order, rates.mates_across)[:: 1 if down else -1]
    return [
        1 / (1 + weight * np.where(sharers > 1, rates.multicast_mates, 1) * chance * (readers - 1))
        for readers, sharers, weight in zip((columns, rows), (t.cluster_n, t.cluster_m), weights, strict=True)
    ]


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
    end = rates.tile + rates.scaled_tile * any(traits.blocks) * (t.tile_m == 256)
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
