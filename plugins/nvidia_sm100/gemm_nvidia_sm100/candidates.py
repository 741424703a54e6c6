"""Listing the configurations for a spec, best first.

The estimate rests on a B200's published rates. No card has checked it, and `gemm tune` will do better.
"""

from __future__ import annotations

import contextlib
import heapq
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gemm import Spec, Unsupported
from gemm_kit import LISTED, LazyList, ceil_div, sum_type
from gemm_nvidia_common import (
    LIMB_PRODUCTS,
    SWIZZLE_BYTES,
    NvidiaDevice,
    filling_parts,
    is_true_fp32,
    likely_depth,
    likely_load,
)
from gemm_nvidia_sm100.config import Config
from gemm_nvidia_sm100.geometry import MAX_CLUSTER, TILE_M, Geometry, widths
from gemm_nvidia_sm100.packed import ATOM_BYTES

_CLUSTER_FIELDS = ("pair", "cluster_m", "cluster_n")
_CLUSTERS = ((True, 2, 1), (True, 2, 2), (False, 1, 1), (False, 1, 2))
_SPLITS = (8, 6, 4, 3, 2)
#: A block's share of a split that was not asked for is at least this many steps.
_SPLIT_STEPS = 2

#: Bytes in a cycle, for one SM: out of its shared memory, in and out of L2, to a peer, and its share of DRAM.
_SHARED, _L2, _PEER, _DRAM = 128, 90, 32, 28
#: Cycles: for one turn of the producer, for a stage to be refilled, for a split's blocks to hear from one
#: another, and to start a kernel.
_TURN, _REFILL, _EXCHANGE, _LAUNCH = 200, 1500, 1000, 3000
#: Cycles that the tensor cores lose to the copy of an atom of scales. This one is a guess.
_ATOM_COPY = 8
#: Stores that TMA does not make take this many times as long.
_STORE_COSTS = {"tma": 1, "vector": 2, "direct": 4}
#: The share of L2's time that shows even when L2 is not the limit.
_TRAFFIC = 0.1
#: How sharply the slowest resource takes over from the others.
_SHARPNESS = 6


def configs(spec: Spec, device: NvidiaDevice, fixed: Mapping[str, Any]) -> Sequence[Config]:
    return LazyList(itertools.islice(_cheapest_first(spec, device, fixed), LISTED))


def _cheapest_first(spec: Spec, device: NvidiaDevice, fixed: Mapping[str, Any]) -> Iterator[Config]:
    """A draft costs no less once it is completed, so only those that come to the front need to be."""
    drafts: dict[Config, Geometry] = {}
    refusals: dict[int, str] = {}  # an exception itself would keep its callers' variables
    for fields in _searched(fixed, spec):
        try:
            drafts |= {draft.config: draft for draft in _with_cuts(spec, device, fields)}
        except Unsupported as error:
            refusals.setdefault(len(drafts), str(error))
    queue = sorted(
        (cycles(draft, device), place, False, draft) for place, draft in enumerate(drafts.values())
    )
    is_served = False
    while queue:
        _, place, is_complete, geometry = heapq.heappop(queue)
        if is_complete:
            is_served = True
            yield geometry.config
            continue
        try:
            geometry = geometry.completed(fixed)
            heapq.heappush(queue, (cycles(geometry, device), place, True, geometry))
        except Unsupported as error:
            refusals.setdefault(place, str(error))
    if not is_served:
        raise Unsupported(refusals[min(refusals)])


def choices(spec: Spec) -> Iterator[dict[str, Any]]:
    """The fields of each kernel that `configs` can put first. Any number of parts has the same kernel."""
    cuts = (
        [(1, 1)]
        if spec.batch_invariant or spec.offsets
        else [(1, 1), (1, 2), *((split, 1) for split in _SPLITS)]
    )
    for cluster, (split, parts) in itertools.product(_CLUSTERS, cuts):
        shape = dict(zip(_CLUSTER_FIELDS, cluster, strict=True))
        yield from _searched({**shape, "split": split, "parts": parts}, spec)


def _searched(fixed: Mapping[str, Any], spec: Spec) -> Iterator[dict[str, Any]]:
    """Unless it is asked for, no cluster is taller or wider than D."""
    swaps, tile_ns = (
        [fixed[name]] if name in fixed else every
        for name, every in (
            ("swap", (False,) if spec.pairs_columns or spec.offsets or is_true_fp32(spec) else (False, True)),
            ("tile_n", widths(spec, fixed.get("split", 1))[::-1]),
        )
    )
    is_asked = any(name in fixed for name in _CLUSTER_FIELDS)
    clusters = _CLUSTERS[:1] if all(name in fixed for name in _CLUSTER_FIELDS) else _CLUSTERS
    for swap, cluster, tile_n in itertools.product(swaps, clusters, tile_ns):
        (m, n), (_, down, across) = (spec.n, spec.m) if swap else (spec.m, spec.sum_columns), cluster
        if is_asked or ((down == 1 or m > TILE_M) and (across == 1 or n > tile_n)):
            yield {
                "swap": swap,
                "tile_n": tile_n,
                **dict(zip(_CLUSTER_FIELDS, cluster, strict=True)),
                **fixed,
            }


def _with_cuts(spec: Spec, device: NvidiaDevice, fields: Mapping[str, Any]) -> Iterator[Geometry]:
    """The whole of K, and then the cuts that fill a card which the tiles alone would leave half empty."""
    whole = Geometry.draft(spec, device.card, fields)
    if not (resident := device.resident_clusters(whole.cluster_blocks, 1)):
        raise Unsupported(f"a cluster of {whole.cluster_blocks} blocks does not fit on {device.description}")
    yield whole
    if spec.batch_invariant or spec.offsets or not whole.jobs:
        return
    config, steps = whole.config, whole.steps // (whole.config.split * whole.config.parts)
    cuts: list[dict[str, int]] = []
    if "split" not in fields and config.tile_n in widths(spec, split=2):
        most = min(MAX_CLUSTER // whole.cluster_blocks, steps // _SPLIT_STEPS)
        fitting = (
            {"split": split}
            for split in _SPLITS
            if split <= most and whole.jobs <= device.resident_clusters(split * whole.cluster_blocks, 1)
        )
        cuts += itertools.islice(fitting, 1)
    if "parts" not in fields and not spec.batch:
        parts = filling_parts(
            spec.m, spec.sum_columns, sum_type(spec).itemsize, steps, resident // whole.jobs
        )
        cuts += [{"parts": int(parts)}] * bool(parts > 1)
    for cut in cuts:
        with contextlib.suppress(Unsupported):  # by a field that was fixed
            yield Geometry.draft(spec, device.card, {**fields, **cut})


def cycles(geometry: Geometry, device: NvidiaDevice) -> float:
    config, spec, a, b = geometry.config, geometry.spec, geometry.a, geometry.b
    waves = ceil_div(geometry.likely_jobs, device.resident_clusters(geometry.cluster_blocks, 1))
    (m, matrices), k = likely_load(spec), likely_depth(spec)
    steps = waves * ceil_div(k, geometry.step_k * config.parts * config.split)
    mma_steps, steps = steps * (LIMB_PRODUCTS if geometry.limbs > 1 else 1), steps * geometry.limbs
    loaded = (min(a.lines, spec.m) / a.sharers + min(b.lines, spec.sum_columns) / b.sharers) * SWIZZLE_BYTES
    atoms_bytes = geometry.stage_atoms * ATOM_BYTES
    loaded += atoms_bytes
    stored = min(TILE_M, m) * min(config.tile_n // spec.halves, spec.n) * spec.d.dtype.itemsize
    stored *= len(spec.epilogue.outputs)
    store = stored / config.split * _STORE_COSTS[config.store] / _L2
    line_bits = m * spec.a.dtype.bits + spec.sum_columns * spec.b.dtype.bits
    streamed = matrices / config.parts * line_bits * k / 8
    dram = _DRAM * device.card.sm_count
    # A writer takes one instruction for each sum, or two if each column has its own scale.
    promotion = geometry.is_promoted * (config.tile_n * (1 + (geometry.column_run == 1)) + _TURN / 2)
    # A step has four MMAs of N / 2 cycles.
    multiplying = mma_steps * (2 * config.tile_n + geometry.stage_atoms * _ATOM_COPY)
    resources = (
        multiplying + (geometry.accumulators == 1) * (waves - 1) * store,
        mma_steps * (geometry.stage_bytes + atoms_bytes) / _SHARED,
        steps * loaded / _L2,
        steps * max(_TURN, _REFILL / config.stages),
        streamed / dram,
        steps * promotion + waves * store,
    )
    overlapped: float = sum(time**_SHARPNESS for time in resources) ** (1 / _SHARPNESS)
    exchange = (config.split > 1) * waves * (_EXCHANGE + geometry.staging_bytes / _PEER)
    finish = (config.parts > 1) * (_LAUNCH + spec.d.layout.size * spec.d.dtype.itemsize / dram)
    return overlapped + _TRAFFIC * steps * loaded / _L2 + store + exchange + finish
