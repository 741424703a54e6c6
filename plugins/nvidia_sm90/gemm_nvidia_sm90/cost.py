"""The cost model: the time of many kernels at once, from the sizes and the card's limits alone.

A mainloop takes about as long as the slowest of its resources. Around it come costs that nothing hides: the
launch, the end of each tile, the last tile's output, and the adding up of a split K.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from gemm_nvidia_common import SWIZZLE_BYTES
from gemm_nvidia_sm90.geometry import MMA_ROWS
from gemm_nvidia_sm90.jobs import SUM_BYTES
from gemm_nvidia_sm90.order import SHARING_BLOCKS
from gemm_nvidia_sm90.work import LINE_BYTES, SECTOR_BYTES, Array, Kernels, Work


@dataclass(frozen=True)
class Rates:
    """Fitted to the times of many tilings on many shapes. Units are µs and bytes."""

    #: The launch, with the small kernel after it. More is added for each block that starts at once, for a
    #: block of several consumers, for a cluster, and for the loop over tiles or else each further wave.
    launch: float = 2.67
    block: float = 0.00388
    consumers: float = 0.52
    cluster: float = 0.257
    persistence: float = 0.294
    wave: float = 1.55

    #: Tensor-core cycles in a µs, under the power cap. It rises by `spare_power` of the share of idle SMs.
    clock: float = 1560.0
    spare_power: float = 0.242
    #: The cycles between one slab's wgmmas and the next's. Promoted ones also wait for their additions.
    gap: float = 6.25
    promotion: float = 111.0
    #: The further cycles for each block scale of a strip's columns, and if the wgmmas wait for the scales.
    column_scale: float = 4.58
    late_scales: float = 24.3
    #: The share that the loop takes longer if a tile's rows have block scales and nearly all lie beyond M.
    missing_rows: float = 0.365
    #: Bytes in a µs through an SM's shared memory.
    shared: float = 305e3
    #: TMA's time for one row of a box, which is what one instruction copies. A row takes longer if it
    #: crosses a cache line, and longer again if it splits sectors.
    row: float = 0.000709
    crossing: float = 0.00159
    splitting: float = 0.00109
    #: The same for threads that load pairs, and for those that load elements.
    pair_row: float = 0.00346
    element_row: float = 0.00411
    #: One warpgroup's step of elements, however few, and what such warpgroups add to the launch.
    element_step: float = 2.01
    loaders: float = 0.0916
    #: From a stage's release until it is full again.
    latency: float = 1.0
    #: Bytes in a µs out of L2, and the share more for a row that crosses a cache line, or splits sectors.
    l2: float = 10.4e6
    l2_crossing: float = 0.674
    l2_splitting: float = 0.056
    #: The share of a GPC's repeated loads that it merges, with no cluster and with one.
    merged: float = 0.777
    merged_in_clusters: float = 0.179
    #: DRAM's rate, as a multiple of the data sheet's. Its time grows by `idle` of the share of idle SMs, and
    #: by `contention` of L2's time.
    dram: float = 1.08
    idle: float = 0.156
    contention: float = 0.517
    #: What writing a byte costs beside reading one. L2 keeps many until the kernel has ended.
    written: float = 0.527
    #: How sharply the slowest resource takes over from the others.
    sharpness: float = 7.77

    #: The end of a tile, and bytes in a µs out of one SM: staged, and straight from registers.
    tile: float = 0.88
    staged_store: float = 89.2e3
    direct_store: float = 15.2e3
    #: A consumer's time to round one column of a strip.
    rounding: float = 0.00252
    #: The share that storing takes longer if it transposes, and if a tile's rows are not whole cache lines.
    transposing: float = 0.0926
    ragged: float = 0.471

    #: The share that it takes longer if threads copy the staged rows out.
    vector_store: float = 4.38

    #: Repacking: the time to start, its bytes in a µs, and how many of them L2 keeps for the product.
    repack: float = 3.28
    repacked: float = 2.22e6
    kept: float = 23e6

    #: A sum within a cluster: its bytes in a µs.
    exchange: float = 26.6e3
    #: A sum in a second launch: the time to start it, and its bytes in a µs.
    finish: float = 1.41
    partials: float = 2.29e6
    #: Adding up a tile's pieces: the time to start, and bytes in a µs through one SM.
    pieces: float = 2.97
    piece_bytes: float = 59.4e3


RATES = Rates()


def estimate(kernels: Kernels, work: Work, sm_count: int, dram_peak: Any, rates: Rates = RATES) -> Array:
    """In µs."""
    mainloop = _mainloop(kernels, work, sm_count, dram_peak, rates)
    times: Array = (
        _start(kernels, work, rates)
        + mainloop
        + _tile_ends(kernels, work, rates)
        + _sums(kernels, work, rates)
    )
    return times


def _start(kernels: Kernels, work: Work, rates: Rates) -> Array:
    times: Array = (
        rates.launch
        + rates.block * np.minimum(work.clusters, kernels.resident) * kernels.cluster_blocks
        + rates.consumers * (kernels.tile_m > MMA_ROWS)
        + rates.cluster * (kernels.cluster_blocks > 1)
        + rates.loaders * kernels.loader_groups
        + (work.repacked_bytes > 0) * rates.repack
        + work.repacked_bytes / rates.repacked
        + np.where(kernels.persistent, rates.persistence, rates.wave * (work.waves - 1))
    )
    return times


def _mainloop(kernels: Kernels, work: Work, sm_count: int, dram_peak: Any, rates: Rates) -> Array:
    # The blocks that load a slab at the same time, on average.
    busy = work.clusters * kernels.cluster_blocks * work.tile_slabs / work.slabs
    idle = 1 - busy / sm_count
    # A K-major box is cut short at the edge of its matrix.
    a_lines = np.where(
        kernels.a_k_major, np.minimum(kernels.a_lines, work.m * kernels.cluster_n), kernels.a_lines
    )
    b_lines = np.where(
        kernels.b_k_major, np.minimum(kernels.b_lines, work.n * kernels.cluster_m), kernels.b_lines
    )

    # Each resource's time for one slab.
    tensor = _slab_cycles(kernels, rates) / rates.clock * (1 - rates.spare_power * idle)
    read = kernels.passes * kernels.tile_m / MMA_ROWS * (MMA_ROWS + kernels.tile_n)
    shared = (read + a_lines + b_lines) * (SWIZZLE_BYTES / rates.shared)
    loads = a_lines / kernels.cluster_n * _row_time(kernels, work.a_alignment, rates)
    loads += b_lines / kernels.cluster_m * _row_time(kernels, work.b_alignment, rates)
    ring = rates.latency / ((kernels.stages - 1) * kernels.step_slabs)
    ring = np.where(kernels.loads_elements, rates.element_step / np.maximum(kernels.loader_groups, 1), ring)
    l2 = busy * _lines_from_l2(kernels, work, a_lines, b_lines, rates) * (SWIZZLE_BYTES / rates.l2)
    kept = work.repacked_bytes / (1 + (work.repacked_bytes / rates.kept) ** 2)
    dram = (
        (np.maximum(work.read_bytes - kept, 0) + rates.written * work.written_bytes)
        / work.slabs
        / (rates.dram * dram_peak)
    )
    dram = dram * (1 + rates.idle * idle) + rates.contention * l2

    resources = np.array(np.broadcast_arrays(tensor, shared, loads, ring, l2, dram))
    slab = (resources**rates.sharpness).sum(0) ** (1 / rates.sharpness)
    present = np.where(kernels.swap, work.n / kernels.tile_n, work.m / kernels.tile_m)
    missing = kernels.has_row_scales * np.maximum(1 - present, 0)
    times: Array = work.slabs * slab * (1 + rates.missing_rows * missing**2)
    return times


def _slab_cycles(kernels: Kernels, rates: Rates) -> Array:
    """A wgmma takes N / 2 cycles, unless reading its operands from shared memory takes longer."""
    strip = kernels.passes * np.maximum(2 * kernels.tile_n, MMA_ROWS + kernels.tile_n)
    strip = strip + rates.column_scale * kernels.column_scales + rates.late_scales * kernels.reads_scales_late
    unbroken = kernels.tile_m / MMA_ROWS * (strip + rates.gap)
    alone = kernels.strips * (strip + rates.promotion)
    cycles: Array = np.maximum(unbroken, kernels.promoted * alone)
    return cycles


def _row_time(kernels: Kernels, alignment: Array, rates: Rates) -> Array:
    by_tma = rates.row + _misalignment(alignment, rates.crossing, rates.splitting)
    by_threads = np.where(kernels.loads_elements, rates.element_row, rates.pair_row)
    return np.where(kernels.loader_groups, by_threads, by_tma)


def _misalignment(alignment: Array, crossing: float, splitting: float) -> Array:
    """A row's mean excess, given that of one which crosses a cache line and of one that splits sectors."""
    excess: Array = crossing * (1 - alignment / LINE_BYTES) + splitting * (alignment < SECTOR_BYTES)
    return excess


def _lines_from_l2(kernels: Kernels, work: Work, a_lines: Array, b_lines: Array, rates: Rates) -> Array:
    """For each block. A panel is shared by multicast, or else with the neighbours that `order.py` gives."""
    merged = np.where(kernels.cluster_blocks == 1, rates.merged, rates.merged_in_clusters)
    square = np.sqrt(SHARING_BLOCKS * kernels.tile_n / kernels.tile_m)
    high = np.minimum(np.maximum(square, SHARING_BLOCKS / work.columns), work.rows)
    wide = np.minimum(SHARING_BLOCKS / high, work.columns)

    def fetched(lines: Array, receivers: Array, neighbours: Array, alignment: Array) -> Array:
        share = np.where(receivers > 1, 1 / receivers, 1 - merged + merged / neighbours)
        excess = _misalignment(alignment, rates.l2_crossing, rates.l2_splitting)
        count: Array = lines * share * (1 + excess)
        return count

    of_a = fetched(a_lines, kernels.cluster_n, wide, work.a_alignment)
    both: Array = of_a + fetched(b_lines, kernels.cluster_m, high, work.b_alignment)
    return both


def _tile_ends(kernels: Kernels, work: Work, rates: Rates) -> Array:
    """The last tile's output is written in the open, and so is whatever an earlier one cannot hold."""
    elements = np.minimum(kernels.tile_m, work.m) * np.minimum(kernels.tile_n, work.n) / kernels.split
    is_ragged = kernels.tile_n * kernels.output_bytes % LINE_BYTES > 0
    store = elements * np.where(work.parts > 1, SUM_BYTES, kernels.output_bytes)
    store *= 1 + np.where(kernels.transposes, rates.transposing, rates.ragged * is_ragged)
    store *= 1 + rates.vector_store * kernels.stores_vectors
    store /= np.where(kernels.stores_directly, rates.direct_store, rates.staged_store)
    # Several consumers take turns, so that one rounds its sums while another multiplies.
    rounding = (
        rates.rounding
        * kernels.strips
        * kernels.tile_n
        / kernels.split
        * np.where(kernels.tile_m > MMA_ROWS, 1, work.waves)
    )
    times: Array = work.waves * rates.tile + rounding + store * (1 + (work.waves - 1) * kernels.unheld)
    return times


def _sums(kernels: Kernels, work: Work, rates: Rates) -> Array:
    """Adding up ranges of K: in a cluster, in a second launch, or in pieces."""
    tile_bytes = kernels.tile_m * kernels.tile_n * SUM_BYTES
    in_cluster = work.waves * tile_bytes * (1 - 1 / kernels.split) / rates.exchange
    finish = rates.finish + work.parts * work.m * work.n * (SUM_BYTES / rates.partials)
    pieces = rates.pieces + work.pieces * tile_bytes / rates.piece_bytes
    times: Array = in_cluster + (work.parts > 1) * finish + (work.pieces > 1) * pieces
    return times
