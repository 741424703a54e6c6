"""Listing the configurations for a spec, best first."""

from __future__ import annotations

import contextlib
import heapq
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gemm import Spec, Unsupported
from gemm_kit import LISTED, LazyList, sum_type
from gemm_nvidia_common import NvidiaDevice, filling_parts, is_true_fp32
from gemm_nvidia_sm100.config import Config
from gemm_nvidia_sm100.cost import cycles
from gemm_nvidia_sm100.geometry import MAX_CLUSTER, TILE_M, Geometry, widths

_CLUSTER_FIELDS = ("pair", "cluster_m", "cluster_n")
_CLUSTERS = ((True, 2, 1), (True, 2, 2), (False, 1, 1), (False, 1, 2))
_SPLITS = (8, 6, 4, 3, 2)
#: A block's share of a split that was not asked for is at least this many steps.
_SPLIT_STEPS = 2


def configs(spec: Spec, device: NvidiaDevice, fixed: Mapping[str, Any]) -> Sequence[Config]:
    return LazyList(itertools.islice(_cheapest_first(spec, device, fixed), LISTED))


def _cheapest_first(spec: Spec, device: NvidiaDevice, fixed: Mapping[str, Any]) -> Iterator[Config]:
    """A draft costs no less once it is completed, so only those that come to the front need to be."""
    drafts: dict[Config, Geometry] = {}
    # By place in the search. Only the text is kept, as an exception would keep its callers' variables.
    refusals: dict[int, str] = {}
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
    """The fields of each tiling to try. Unless it is asked for, no cluster is taller or wider than D."""
    can_swap = not (spec.pairs_columns or spec.offsets or is_true_fp32(spec))
    swaps = [fixed["swap"]] if "swap" in fixed else [False, True] if can_swap else [False]
    tile_ns = [fixed["tile_n"]] if "tile_n" in fixed else widths(spec, fixed.get("split", 1))[::-1]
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
        if parts > 1:
            cuts.append({"parts": int(parts)})
    for cut in cuts:
        with contextlib.suppress(Unsupported):  # by a field that was fixed
            yield Geometry.draft(spec, device.card, {**fields, **cut})
