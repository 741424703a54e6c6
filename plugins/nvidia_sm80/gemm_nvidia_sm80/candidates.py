"""Listing the tiled kernel's configurations for a spec, best first."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from gemm import Spec, Unsupported
from gemm_kit import band_fields, ceil_div, cheapest, with_defaults
from gemm_nvidia_common import PLAIN_FIELDS, Card, filling_parts
from gemm_nvidia_sm80.config import Config, check_parts, check_unused, require
from gemm_nvidia_sm80.cost import estimate
from gemm_nvidia_sm80.geometry import Geometry, Traits, lowered_for
from gemm_nvidia_sm80.turning import can_turn, turns, usual_turn

_TILE_FIELDS = ("tile_m", "tile_n", "warps_m", "warps_n")
_TILES = (
    (128, 256, 2, 4),
    (256, 128, 4, 2),
    (128, 128, 2, 2),
    (128, 128, 2, 4),
    (128, 64, 2, 2),
    (64, 128, 2, 2),
    (64, 128, 2, 4),
    (64, 256, 1, 4),
    (256, 64, 4, 1),
    (64, 64, 2, 2),
    (32, 128, 1, 4),
    (128, 32, 4, 1),
    (32, 64, 2, 2),
    (64, 32, 2, 2),
    (16, 128, 1, 4),
    (128, 16, 4, 1),
    (16, 64, 1, 4),
    (64, 16, 4, 1),
)
#: Warps that lie side by side convert no weight twice.
_PACKED_TILES = (
    *((rows, columns, 1, 4) for rows in (16, 32, 64) for columns in (64, 128, 256)),
    (64, 256, 1, 8),
    (128, 128, 2, 4),
    (128, 256, 2, 4),
)
_STEP_BYTES = (128, 64, 32)
#: The longest ring that is chosen by default.
_TENSOR_STAGES, _FMA_STAGES = 6, 3
#: Blocks share an SM only if each can have this many stages.
_LEAST_STAGES = 3
#: A band of tiles is about this many rows of A.
_BAND_LINES = 1024
#: A product that is large enough to turn a factor is never best in a smaller tile, so none is priced.
_TURNED_AREA = 64 * 128


def configs(spec: Spec, card: Card, fixed: Mapping[str, Any]) -> list[Config]:
    check_unused(fixed, "tiled", fixed.keys() - {"threads", "team", "products"})
    if fixed.keys().isdisjoint(_TILE_FIELDS) and not fixed.get("limbs"):
        fixed = {"turn": usual_turn(spec), **fixed}
    return cheapest(
        (
            {**tile, "step_bytes": size, **fixed}
            for tile in _nearest_tiles(spec, fixed)
            for size in _STEP_BYTES
        ),
        lambda fields: ((one.config, estimate(spec, one)) for one in _with_parts(spec, card, fields)),
    )


def choices(spec: Spec, card: Card) -> Iterator[dict[str, Any]]:
    """The fields of each kernel that `configs` can put first. Any number of parts has the same kernel."""
    tiles = [{**tile, "turn": turn} for turn in turns(spec) for tile in _nearest_tiles(spec, {"turn": turn})]
    for tile, size, parts in itertools.product(tiles, _STEP_BYTES, (1, 2)):
        fields = {**tile, "step_bytes": size, "parts": parts}
        with contextlib.suppress(Unsupported):
            for count in _block_counts(geometry_for(spec, card, fields), _LEAST_STAGES):
                yield {**fields, "blocks_per_sm": count}


def geometry_for(spec: Spec, card: Card, fields: Mapping[str, Any]) -> Geometry:
    """Fill in the fields beyond the tile and its depth that are not given, and check the whole."""
    draft = Config(**{**PLAIN_FIELDS, "blocks_per_sm": 1, "lanes_m": 8, **fields})
    require(draft.turn == "none" or can_turn(spec), "turn is for true fp32, with no gate or experts")
    require(
        not draft.limbs or (can_turn(spec) and draft.turn == "none"),
        "limbs is for true fp32, with no gate, experts or turn",
    )
    traits = Traits.of(lowered_for(spec, draft).product.spec)
    traits = replace(traits, kind="limbs") if draft.limbs else traits
    geometry = Geometry(traits, draft, card)
    if not traits.on_tensor_cores and min(draft.warps_m, draft.warps_n) > 0:
        rows, columns = geometry.warp_tile
        is_wide = (rows < columns or rows == columns == 64) and columns >= 32 * traits.halves
        geometry = with_defaults(geometry, fields, lanes_m=4 if is_wide else 8)
    geometry.check_shape()
    needed = ceil_div(geometry.blocks(spec), card.sm_count)
    fitting = [n for n in _block_counts(geometry, fields.get("stages", _LEAST_STAGES)) if n <= needed]
    geometry = with_defaults(geometry, fields, blocks_per_sm=max(fitting, default=1))
    geometry = with_defaults(
        geometry,
        fields,
        stages=max(2, min(geometry.most_stages, _TENSOR_STAGES if traits.on_tensor_cores else _FMA_STAGES)),
        store="vector" if traits.vector_rows else "direct",
        **band_fields(spec, draft.tile_m, draft.tile_n, _BAND_LINES),
    )
    geometry.check()
    check_parts(draft.parts, spec.k, geometry.step_k)
    return geometry


def _block_counts(geometry: Geometry, stages: int) -> list[int]:
    """The numbers of blocks that an SM has room for, with so many stages each."""
    most, ring_bytes = geometry.most_blocks, stages * geometry.stage_bytes + geometry.traits.table_bytes
    return [1, *(n for n in (2, 3, 4) if n <= most and ring_bytes <= geometry.card.shared_budget(n))]


def _nearest_tiles(spec: Spec, fixed: Mapping[str, Any]) -> list[dict[str, int]]:
    """The tiles that have the fixed fields. If none has, any may do once they are forced on it."""
    tiles = [
        dict(zip(_TILE_FIELDS, tile, strict=True)) for tile in (_PACKED_TILES if spec.b.packing else _TILES)
    ]
    if fixed.get("turn", "none") != "none" and fixed.keys() <= {"turn", "start_early"}:
        return [tile for tile in tiles if tile["tile_m"] * tile["tile_n"] >= _TURNED_AREA]
    return [
        tile for tile in tiles if all(fixed.get(name, tile[name]) == tile[name] for name in tile)
    ] or tiles


def _with_parts(spec: Spec, card: Card, fields: Mapping[str, Any]) -> Iterator[Geometry]:
    """The whole of K, and then the cuts that would fill the card with 1, 2 or 4 blocks on each SM."""
    yield (whole := geometry_for(spec, card, fields))
    if "parts" in fields or spec.batch or spec.batch_invariant:
        return
    steps, blocks = spec.k // whole.step_k, whole.blocks(spec)
    rooms = (card.sm_count * blocks_per_sm // blocks for blocks_per_sm in (1, 2, 4))
    cuts = {int(filling_parts(spec.m, spec.sum_columns, whole.traits.sum_bytes, steps, x)) for x in rooms}
    for parts in cuts:
        if parts > 1:
            yield geometry_for(spec, card, {**fields, "parts": parts})
