"""How each of many kernels would divide a product. Every array has an element for each kernel."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gemm import Operand, Spec
from gemm_nvidia_common import LIMB_PRODUCTS, NvidiaDevice, Panel, filling_parts
from gemm_nvidia_sm90.catalogue import TO_FILL, Tiling
from gemm_nvidia_sm90.feeds import Feed
from gemm_nvidia_sm90.geometry import Geometry
from gemm_nvidia_sm90.jobs import MOST_OWNERS, SUM_BYTES

Array = NDArray[Any]

#: Of L2: a line, and the least that it moves.
LINE_BYTES, SECTOR_BYTES = 128, 32
#: Leaving a piece of a tile in scratch memory takes about as long as this many slabs.
_PIECE_SLABS = 8
#: So many threads share a row of a strip.
_LANES_ACROSS = 4


class Sizes(NamedTuple):
    """Of the caller's product."""

    m: int
    n: int
    k: int
    batches: int
    #: The bytes, up to a cache line, on which the lines of A and of B start.
    alignments: tuple[int, int]
    #: Of the copies that a first launch makes of them.
    repacked_bytes: int

    @classmethod
    def of(cls, spec: Spec, feed: Feed) -> Sizes:
        lowered = feed.lowered(spec)
        alignments = (_alignment(lowered.product.spec.a), _alignment(lowered.product.spec.b))
        return cls(spec.m, spec.sum_columns, spec.k, math.prod(spec.batch), alignments, lowered.scratch_bytes)


def _alignment(operand: Operand) -> int:
    pitch = max(map(abs, operand.layout.strides[-2:]))
    is_one_line = min(operand.layout.shape[-2:]) == 1
    return LINE_BYTES if is_one_line else math.gcd(pitch * operand.dtype.itemsize, LINE_BYTES)


def _box_alignment(panel: Panel) -> int:
    return LINE_BYTES if panel.k_major else math.gcd(panel.needed * panel.itemsize, LINE_BYTES)


class Kernels(NamedTuple):
    """What the cost model knows of some kernels, whatever the sizes."""

    #: As in `Tiling`.
    swap: Array
    tile_m: Array
    tile_n: Array
    cluster_m: Array
    cluster_n: Array
    split: Array
    persistent: Array
    parts: Array
    stream_k: Array
    #: The blocks of a cluster, and how many clusters run at once.
    cluster_blocks: Array
    resident: Array
    #: A step's elements of K, and its slabs.
    step_k: Array
    step_slabs: Array
    stages: Array
    #: How many times each slab is multiplied.
    passes: Array
    #: The lines of A and of B in a slab, and whether K is their contiguous axis.
    a_lines: Array
    b_lines: Array
    a_k_major: Array
    b_k_major: Array
    #: The bytes on which their boxes' rows start, if the matrices' own lines start on cache lines.
    a_alignment: Array
    b_alignment: Array
    input_bytes: Array
    #: As in `Geometry`, and whether they load single elements.
    loader_groups: Array
    loads_elements: Array
    #: For each sum.
    output_bytes: Array
    #: Each consumer's.
    strips: Array
    promoted: Array
    #: The block scales that a thread reads for a strip's columns, and whether the wgmmas wait for them.
    column_scales: Array
    reads_scales_late: Array
    #: Whether each row of the caller's A has block scales of its own.
    has_row_scales: Array
    stores_directly: Array
    stores_vectors: Array
    transposes: Array
    #: The share of a tile whose writing the next tile does not hide. Only TMA writes in the background.
    unheld: Array

    @classmethod
    def of(cls, kernels: Mapping[Tiling, Geometry], device: NvidiaDevice) -> Kernels:
        rows = [tiling._asdict() | _facts(geometry, device) for tiling, geometry in kernels.items()]
        return cls(*(np.array([row[name] for row in rows], float) for name in cls._fields))


def _facts(geometry: Geometry, device: NvidiaDevice) -> dict[str, float]:
    """One kernel's element of each field of `Kernels`, apart from those of its tiling."""
    config, traits, run = geometry.config, geometry.traits, geometry.scale_runs[1]
    return {
        "cluster_blocks": geometry.cluster_blocks,
        "resident": device.resident_clusters(geometry.cluster_blocks, 1),
        "step_k": geometry.step_k,
        "step_slabs": config.slabs * traits.limbs,
        "stages": config.stages,
        "passes": LIMB_PRODUCTS / traits.limbs if traits.limbs > 1 else 1,
        "a_lines": geometry.a.lines,
        "b_lines": geometry.b.lines,
        "a_k_major": geometry.a.k_major,
        "b_k_major": geometry.b.k_major,
        "a_alignment": _box_alignment(geometry.a),
        "b_alignment": _box_alignment(geometry.b),
        "input_bytes": traits.a_type.itemsize * traits.limbs,
        "loader_groups": geometry.loader_groups,
        "loads_elements": config.load == "element",
        "output_bytes": traits.output.itemsize * traits.outputs / traits.halves,
        "strips": geometry.strips,
        "promoted": traits.promoted,
        "column_scales": run and config.tile_n / max(run, _LANES_ACROSS),
        "reads_scales_late": any(traits.blocks) and not geometry.reads_scales_ahead,
        "has_row_scales": geometry.scale_runs[config.swap] == 1,
        "stores_directly": config.store == "direct",
        "stores_vectors": config.store == "vector",
        "transposes": traits.d_order == "c",
        "unheld": 1 - (config.store == "tma") * config.held / geometry.slices,
    }


class Work(NamedTuple):
    """What the cost model knows of the same kernels, for one product."""

    #: The kernel's own M and N, and its clusters' tiles, down and across.
    m: Array
    n: Array
    rows: Array
    columns: Array
    #: The bytes on which the rows of the kernel's own boxes of A and B start.
    a_alignment: Array
    b_alignment: Array
    #: As in `Config`, with those that were to fill the card filled in.
    parts: Array
    stream_k: Array
    #: False where K is too short to cut so, or cutting it would fill nothing.
    is_possible: Array
    #: Of A and B, of their copies, and of D.
    read_bytes: Array
    repacked_bytes: Array
    written_bytes: Array
    #: Over all batches and parts, and the slabs of each block's tile.
    clusters: Array
    tile_slabs: Array
    waves: Array
    #: The slabs of the busiest block, and the pieces that a tile of the last wave is cut into.
    slabs: Array
    pieces: Array

    @classmethod
    def of(cls, sizes: Sizes, kernels: Kernels) -> Work:
        m, n = np.where(kernels.swap, sizes.n, sizes.m), np.where(kernels.swap, sizes.m, sizes.n)
        rows = np.ceil(m / (kernels.tile_m * kernels.cluster_m))
        columns = np.ceil(n / (kernels.tile_n * kernels.cluster_n))
        tiles, steps = rows * columns * sizes.batches, np.ceil(max(sizes.k, 1) / kernels.step_k)

        fills = kernels.parts == TO_FILL
        filling = filling_parts(
            sizes.m, sizes.n, SUM_BYTES, steps // kernels.split, kernels.resident // tiles
        )
        filling *= sizes.batches == 1
        parts = np.where(fills, np.maximum(filling, 2), kernels.parts)
        clusters, ranges = tiles * parts, parts * kernels.split
        waves, tile_steps = np.ceil(clusters / kernels.resident), np.ceil(steps / ranges)

        last_tiles = clusters - (waves - 1) * kernels.resident
        evens = kernels.stream_k == TO_FILL
        stream_k = np.where(evens, _even_pieces(last_tiles, kernels.resident, steps), kernels.stream_k)
        last_steps, pieces = _last_wave(last_tiles, kernels.resident, tile_steps, stream_k)
        is_idle_cut = fills & (filling < 2) | evens & (stream_k >= steps - _PIECE_SLABS)
        inputs, outputs = (sizes.m + sizes.n) * sizes.k * sizes.batches, sizes.m * sizes.n * sizes.batches
        of_a, of_b = sizes.alignments
        return cls(
            m=m,
            n=n,
            rows=rows,
            columns=columns,
            a_alignment=np.minimum(np.where(kernels.swap, of_b, of_a), kernels.a_alignment),
            b_alignment=np.minimum(np.where(kernels.swap, of_a, of_b), kernels.b_alignment),
            parts=parts,
            stream_k=stream_k,
            is_possible=(ranges <= steps) & ~is_idle_cut,
            read_bytes=inputs * kernels.input_bytes,
            repacked_bytes=np.full_like(m, sizes.repacked_bytes, float),
            written_bytes=outputs * kernels.output_bytes,
            clusters=clusters,
            tile_slabs=tile_steps * kernels.step_slabs,
            waves=waves,
            slabs=((waves - 1) * tile_steps + last_steps) * kernels.step_slabs,
            pieces=pieces,
        )


def _even_pieces(tiles: Array, resident: Array, steps: Array) -> Array:
    """The length of piece at which the owners and helpers of `last_wave.cuh` finish together."""
    # Each further piece of a tile is another to add up.
    most_owners = min(max(math.isqrt(int(steps.max(initial=0)) // 2), 1), MOST_OWNERS)
    owners = np.minimum(resident // tiles, most_owners)
    helpers = resident - owners * tiles
    tails_each = np.ceil(tiles / np.maximum(helpers, 1))
    helped = np.ceil(tails_each * (steps + _PIECE_SLABS) / (1 + tails_each * owners))
    pieces: Array = np.minimum(np.ceil(steps / owners), np.where(helpers > 0, helped, steps))
    return pieces


def _last_wave(tiles: Array, resident: Array, steps: Array, stream_k: Array) -> tuple[Array, Array]:
    """The steps of its busiest block, and the pieces of each tile, as `Jobs` cuts them."""
    piece = np.where((stream_k > 0) & (tiles < resident), stream_k, steps)
    owners = np.minimum(np.minimum(resident // tiles, MOST_OWNERS), np.ceil(steps / piece))
    tail = np.maximum(steps - owners * piece, 0)
    tails_each, has_tail = np.ceil(tiles / np.maximum(resident - owners * tiles, 1)), tail > 0
    longest = np.maximum(np.minimum(piece, steps), tails_each * (tail + _PIECE_SLABS * has_tail))
    return longest, owners + has_tail
