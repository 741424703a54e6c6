"""Rules for the fields of a configuration that the cost model does not search.

Those that are compiled into a kernel never depend on the sizes, so that a tiling is one kernel for all sizes.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from gemm import Spec, Unsupported
from gemm_kit import ceil_div, with_defaults
from gemm_nvidia_common import PLAIN_FIELDS, SWIZZLE_BYTES, Card, is_true_fp32, likely_depth
from gemm_nvidia_sm90.config import Config
from gemm_nvidia_sm90.feeds import Feed
from gemm_nvidia_sm90.geometry import Geometry, check_shape
from gemm_nvidia_sm90.order import needs_its_places, order_for
from gemm_nvidia_sm90.packed_geometry import geometry_of
from gemm_nvidia_sm90.traits import SLICE_REGISTERS, Traits, traits_of

Fields = Mapping[str, Any]

#: The plainest legal configuration.
_DRAFT = Config(
    **PLAIN_FIELDS,
    swap=False,
    tile_m=128,
    tile_n=128,
    slabs=1,
    cluster_m=1,
    cluster_n=1,
    split=1,
    persistent=False,
    blocks_per_sm=1,
    buffers=0,
    held=0,
    lead=0,
    prefetch=0,
)

#: Slabs up to this size go two to a stage.
_THIN_SLAB_BYTES = 16 << 10
#: With no more rows or columns than this, a product streams its other operand from DRAM.
_STREAMING_LINES = 128
#: What all its blocks together then draw into L2, ahead of the wait for the kernel before.
PREFETCH_BYTES = 4 << 20
#: No block draws more slabs than this, and those of any other product draw this many steps.
_MOST_PREFETCH_SLABS, _PLAIN_PREFETCH_STEPS = 8, 2
#: A tile of so many steps has a lead of 3, and a shorter one of 2.
_LONG_TILE_STEPS = 12


def with_required(spec: Spec, fields: Fields) -> Fields:
    """Add the fields that the spec leaves no choice in.

    The tensor cores add an element's products in the order of K, whatever the tile. So a row's bits can only
    depend on M through the way in which K is cut up.
    """
    whole_k = {"split": 1, "parts": 1, "stream_k": 0}
    rules: list[tuple[str, object, Fields]] = [
        ("a grouped product", spec.offsets, {**whole_k, "persistent": True}),
        ("gathering", spec.rows, {"swap": False, "cluster_n": 1}),
        ("batch_invariant", spec.batch_invariant, whole_k),
        ("a packed matrix", spec.b.packing, {"swap": True, "cluster_n": 1}),
        ("a gate", spec.pairs_columns and not spec.b.packing, {"swap": False}),
        ("a gate", spec.halves == 2, {"split": 1}),
        ("true fp32", is_true_fp32(spec), {"swap": False, "slabs": 1}),
    ]
    for what, applies, required in rules:
        for name, value in required.items() if applies else ():
            if fields.get(name, value) != value:
                raise Unsupported(f"sm90 cannot use this config: {what} needs {name}={str(value).lower()}")
            fields = {**fields, name: value}
    return fields


def config_for(spec: Spec, card: Card, fields: Fields) -> Config:
    """Fill in the fields that are not given, and check the whole."""
    swap, parts = fields.get("swap", False), fields.get("parts", 1)
    seen = Feed.of(fields).lowered(spec, swap, parts).product.spec
    any_pieces = {"stream_k": 2} if fields.get("stream_k", 0) > 0 else {}  # they all make one kernel
    kernel = kernel_for(traits_of(seen, swap), card, tuple({**fields, **any_pieces}.items()))
    if spec.k and kernel.config.split * parts > ceil_div(spec.k, kernel.step_k):
        if "slabs" not in fields:
            return config_for(spec, card, {**fields, "slabs": 1})
        raise Unsupported(f"sm90 cannot use this config: K = {spec.k} is too short for split × parts")
    down, band = order_for(kernel, seen)
    start_early = fields["start_early"] if "start_early" in fields else not needs_its_places(kernel, seen)
    by_size = {
        "down": down,
        "band": band,
        "start_early": start_early,
        "prefetch": _prefetch(kernel, seen) if start_early else 0,
        "lead": _lead(kernel, seen),
    }
    return Config(**{**vars(kernel.config), **by_size, **fields})


@functools.lru_cache(maxsize=4096)
def kernel_for(traits: Traits, card: Card, given: tuple[tuple[str, Any], ...]) -> Geometry:
    """As `config_for`, but with only the rules that shape the kernel."""
    fields = dict(given)
    draft = replace(_DRAFT, **{"persistent": fields.get("stream_k", 0) > 0, **fields})
    check_shape(draft, traits)
    geometry = geometry_of(traits, draft, card)
    for rule in (_store, _depth, _staging, _whole_tile, _spent_ring, _stages):
        geometry = with_defaults(geometry, fields, **rule(geometry, fields))
    geometry.check()
    return geometry


def _with(geometry: Geometry, **fields: Any) -> Geometry:
    return replace(geometry, config=replace(geometry.config, **fields))


def _store(geometry: Geometry, given: Fields) -> Fields:
    """A split writes from registers, and so does a narrow tile that staging would have to transpose."""
    is_small = geometry.config.tile_n <= 16 and geometry.traits.d_order == "c"
    return {"store": "direct" if geometry.config.split > 1 or is_small else geometry.traits.stores[0]}


def _depth(geometry: Geometry, given: Fields) -> Fields:
    """A thin stage is made deeper: the producer has fewer turns to take, and DRAM serves longer runs."""
    can_deepen = not (geometry.config.stream_k or geometry.loader_groups)
    return {"slabs": 2 if geometry.stage_bytes <= _THIN_SLAB_BYTES and can_deepen else 1}


def _staging(geometry: Geometry, given: Fields) -> Fields:
    """Two buffers, unless the second would cost the ring its fourth stage. A tile holds all that it can.

    But beside block scales, the test for a held slice slows every step by a tenth or more.
    """
    if geometry.config.store == "direct":
        return {}
    single, double = (_with(geometry, buffers=count).most_stages for count in (1, 2))
    can_hold = max(0, _with(geometry, held=1).spare_registers // SLICE_REGISTERS + 1)
    least_stages = 3 if geometry.traits.can_load_saved else 4  # loading `z_in` takes two buffers
    holds = geometry.config.persistent and not any(geometry.traits.blocks)
    return {
        "buffers": 1 if double < min(least_stages, single) or geometry.slices == 1 else 2,
        "held": min(geometry.slices, can_hold) if holds else 0,
    }


def _whole_tile(geometry: Geometry, given: Fields) -> Fields:
    """A promoted sum frees each stage at once, so with long steps the ring needs only three stages.

    Where a fourth would leave room for only one buffer, its room is better spent on a buffer for each slice.
    """
    config, traits = geometry.config, geometry.traits
    is_cramped = config.persistent and config.buffers == 1
    has_long_steps = traits.promoted and geometry.strips == 2 and not traits.most_experts
    fits = _with(geometry, buffers=geometry.slices).most_stages >= max(3, config.stages)
    return {"buffers": geometry.slices} if is_cramped and has_long_steps and fits else {}


def _spent_ring(geometry: Geometry, given: Fields) -> Fields:
    """A block with one tile stages it in the ring, which spares waits and often makes room for a stage."""
    bare = _with(geometry, buffers=0)
    fits = bare.fewest_stages <= given.get("stages", bare.most_stages)
    return {"buffers": 0} if fits and not (geometry.config.persistent or geometry.loads_saved) else {}


def _stages(geometry: Geometry, given: Fields) -> Fields:
    return {"stages": geometry.most_stages}


def _prefetch(geometry: Geometry, spec: Spec) -> int:
    """Where DRAM is the limit, it is kept busy while one kernel ends and the next one starts."""
    if spec.offsets:  # there is no knowing what to fetch, until the kernel ahead has written the offsets
        return 0
    if min(spec.m, spec.sum_columns) > _STREAMING_LINES:
        return _PLAIN_PREFETCH_STEPS
    config = geometry.config
    lines = math.prod(spec.batch) * config.split * config.parts * (spec.m + spec.sum_columns)
    blocks = math.prod((*geometry.grid(spec), *spec.batch)) * geometry.cluster_blocks * config.parts
    step_bytes = lines * config.slabs * SWIZZLE_BYTES * min(1, geometry.card.sm_count / blocks)
    return min(_MOST_PREFETCH_SLABS // config.slabs, max(1, round(PREFETCH_BYTES / step_bytes)))


def _lead(geometry: Geometry, spec: Spec) -> int:
    """A lead uses up the ring's slack at the end of each tile, of which a short tile can spare less."""
    config = geometry.config
    if geometry.consumers == 1 or config.split > 1:
        return 0
    steps = ceil_div(likely_depth(spec), geometry.step_k) // config.parts
    return min(3 if steps >= _LONG_TILE_STEPS else 2, config.stages - 1)
