"""Listing the configurations for a spec, best first."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from gemm import Spec, Unsupported
from gemm_nvidia_common import Card, NvidiaDevice, ceil_div
from gemm_nvidia_common.lowering import MAX_PARTIAL_BYTES, lower, partial_bytes
from gemm_nvidia_sm90.config import Config
from gemm_nvidia_sm90.cost import PIECE_SLABS, Array, Tilings, estimate
from gemm_nvidia_sm90.defaults import DRAFT, geometry_for, with_staging
from gemm_nvidia_sm90.geometry import CONSUMERS, MAX_CLUSTER, Geometry, Traits, traits_of
from gemm_nvidia_sm90.jobs import MOST_OWNERS

#: The fields that the cost model searches, beside `swap`, `parts` and `stream_k`, and their values.
_SHAPES: dict[str, Iterable[int]] = {
    "tile_m": CONSUMERS,
    "tile_n": range(8, 257, 8),
    "cluster_m": (1, 2),
    "cluster_n": (1, 2),
    "split": (1, 2, 3, 4, 6, 8),
}
_SEARCHED = (*_SHAPES, "parts", "stream_k")
#: A part of K is at least this many slabs for each block.
_PART_SLABS = 4
#: For a device that states no roofline: an H100's.
_DRAM_BYTES_PER_SECOND = 3.35e12


def configs(spec: Spec, device: NvidiaDevice, fixed: Mapping[str, Any], count: int = 24) -> list[Config]:
    found: list[Config] = []
    refusal = None
    for fields in _ranked(spec, device, fixed):
        try:
            found.append(geometry_for(spec, device, fields).config)
        except Unsupported as error:
            refusal = refusal or error
        if len(found) == count:
            break
    if refusal and not found:
        raise refusal
    return found or [geometry_for(spec, device, fixed).config]  # which names the rule that `fixed` breaks


def _ranked(spec: Spec, device: NvidiaDevice, fixed: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """The searched fields of each candidate, with the fixed ones, in order of estimated time."""
    dram = device.roofline.bytes_per_second if device.roofline else _DRAM_BYTES_PER_SECOND
    tables = [np.empty((0, 2 + len(_SEARCHED)))]
    for swap in [fixed["swap"]] if "swap" in fixed else (False, True):
        seen = lower(spec, swap, 1, fixed.get("repack", False)).product.spec
        traits = traits_of(seen)
        if fixed.get("store", "direct") in traits.stores:
            tilings = tilings_for(seen, traits, device, fixed)
            times = estimate(seen, traits, tilings, device.card.sm_count, dram / 1e6)
            fields = (getattr(tilings, name) for name in _SEARCHED)
            tables.append(np.stack([times, np.full_like(times, swap), *fields], axis=1))
    table = np.concatenate(tables)
    for _, swapped, *values in table[np.argsort(table[:, 0], kind="stable")]:
        yield {"swap": bool(swapped), **dict(zip(_SEARCHED, map(int, values), strict=True)), **fixed}


def tilings_for(spec: Spec, traits: Traits, device: NvidiaDevice, fixed: Mapping[str, Any]) -> Tilings:
    shapes = _shapes(traits, device.card, tuple(fixed.get(name) for name in _SHAPES))
    tile_m, tile_n, cluster_m, cluster_n, split = shapes.T[:5]
    by_size = np.array([device.resident_clusters(size, 1) for size in range(1, MAX_CLUSTER + 1)])
    resident = by_size[(cluster_m * cluster_n * split).astype(int) - 1]
    slabs = max(1, ceil_div(spec.k, traits.slab_k))
    clusters = np.ceil(spec.m / (tile_m * cluster_m)) * np.ceil(spec.n / (tile_n * cluster_n))

    parts, stream_k = (np.full_like(split, fixed.get(*field)) for field in (("parts", 1), ("stream_k", 0)))
    tables = [np.column_stack([shapes, parts, resident, stream_k])]
    if "parts" not in fixed and not spec.batch and not fixed.get("stream_k"):
        # K is cut into parts only to fill a card that the tiles alone would leave half empty.
        filling = np.minimum(resident // clusters, slabs // (_PART_SLABS * split))
        filling = np.minimum(filling, MAX_PARTIAL_BYTES // (2 * partial_bytes(spec, 1)))
        tables.append(np.column_stack([shapes, filling, resident, stream_k])[filling > 1])
    if "stream_k" not in fixed and fixed.get("persistent", True) and fixed.get("slabs", 1) == 1:
        pieces = _even_pieces(clusters * math.prod(spec.batch), np.maximum(resident, 1), slabs)
        tables.append(np.column_stack([shapes, parts, resident, pieces])[pieces < slabs - PIECE_SLABS])
    table = np.concatenate(tables)
    every = Tilings(*table.T)
    most_ranges = np.where(every.stream_k > 0, 1, slabs)
    return Tilings(
        *table[(every.parts >= 1) & (every.split * every.parts <= most_ranges) & (every.resident > 0)].T
    )


def _even_pieces(clusters: Array, resident: Array, slabs: int) -> Array:
    """The length of piece at which the last wave's owners and helpers finish together."""
    tiles = (clusters - 1) % resident + 1
    # Each further piece of a tile is another to add up.
    owners = np.minimum(resident // tiles, np.clip(math.isqrt(slabs // 2), 1, MOST_OWNERS))
    helpers = resident - owners * tiles
    tails_each = np.ceil(tiles / np.maximum(helpers, 1))
    helped = np.ceil(tails_each * (slabs + PIECE_SLABS) / (1 + tails_each * owners))
    pieces: Array = np.minimum(np.ceil(slabs / owners), np.where(helpers > 0, helped, slabs))
    return pieces


@functools.lru_cache(maxsize=256)
def _shapes(traits: Traits, card: Card, fixed: tuple[int | None, ...]) -> Array:
    """The leading fields of `Tilings` for each legal tile, cluster and split, whatever the sizes."""
    *tiles, splits = (
        every if one is None else [one] for every, one in zip(_SHAPES.values(), fixed, strict=True)
    )
    rows = []
    for tile_m, tile_n, cluster_m, cluster_n in itertools.product(*tiles):
        draft = replace(DRAFT, tile_m=tile_m, tile_n=tile_n, cluster_m=cluster_m, cluster_n=cluster_n)
        try:
            Geometry(traits, draft, card).check()
        except Unsupported:
            continue
        staged = with_staging(Geometry(traits, replace(draft, persistent=True, store=traits.stores[0]), card))
        ring = (staged.a.lines, staged.b.lines, max(2, staged.most_stages))
        rows += [
            (tile_m, tile_n, cluster_m, cluster_n, split, *ring, 1 - staged.config.held / staged.slices)
            for split in splits
            if 1 <= cluster_m * cluster_n * split <= MAX_CLUSTER
        ]
    return np.array(rows, np.float64).reshape(-1, len(Tilings._fields) - 3)
