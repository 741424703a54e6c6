"""The tilings for packed weights, and the choice among them. Its rates are those of an H100."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, cast

from gemm import Spec, Unsupported
from gemm_kit import LISTED, LazyList, ceil_div
from gemm_nvidia_common import SWIZZLE_BYTES, Card, NvidiaDevice, likely_loads, lower
from gemm_nvidia_sm90.config import Config
from gemm_nvidia_sm90.defaults import PREFETCH_BYTES, Fields, config_for, kernel_for, with_required
from gemm_nvidia_sm90.geometry import MMA_ROWS
from gemm_nvidia_sm90.packed_geometry import PackedGeometry
from gemm_nvidia_sm90.traits import Traits, traits_of

#: In a µs: an SM's cycles, and the bytes out of DRAM, out of L2, and into one SM.
_CYCLES, _DRAM_BYTES, _L2_BYTES, _SM_BYTES = 1700, 2.9e6, 11e6, 85e3
#: In µs: a launch, a cluster, the loop over tiles, and writing one column of a strip.
_LAUNCH, _CLUSTER, _PERSISTENCE, _COLUMN = 3.0, 0.25, 0.1, 0.004
#: Writing takes so many times as long after a split, whose sums are exchanged first.
_SPLIT_WRITING = 3
#: A wgmma's cycles for each instruction that converting a pair of weights takes. A thread has four pairs.
_CONVERTING_CYCLES = 5
#: The cycles that a warp loses around each wgmma, unless another warp of its scheduler fills them.
_STALL_CYCLES = 20
#: The share of the second slowest resource's time that the slowest does not hide.
_UNHIDDEN = 0.1
#: The terms of K in one wgmma.
_MMA_K = 16


def _tilings(tile_m: int, widths: tuple[int, ...], slabs: int, **fields: object) -> Iterator[Fields]:
    return ({"tile_m": tile_m, "tile_n": width, "slabs": slabs, "split": 1, **fields} for width in widths)


_NARROW = (8, 16, 32, 64)
#: A gate has two columns of sums for each token, so for a gate the narrow widths are doubled.
_CATALOGUE = (
    *(one for split in (1, 2, 4) for one in _tilings(64, _NARROW, 4, split=split)),
    *_tilings(64, (16,), 4, split=8),
    *(one for split in (1, 2, 3) for one in _tilings(128, _NARROW, 4, split=split)),
    *_tilings(256, _NARROW, 2),
    *(one for split in (1, 2, 3) for one in _tilings(128, (128,), 2, split=split)),
    *_tilings(128, (16, 32, 64), 4, persistent=True),
    *_tilings(128, (128,), 2, persistent=True),
    *_tilings(256, (96, 128), 1, persistent=True),
    *_tilings(128, (192, 256), 1, persistent=True),
    *_tilings(128, (192, 224, 256), 1, persistent=True, cluster_m=2),
)
#: For a product whose epilogue leaves too few registers for any of those. The first that is legal serves.
_FRUGAL = tuple(_tilings(64, (64, 32, 16), 1))


def choices(spec: Spec) -> Iterator[Fields]:
    """The tilings of the catalogue that agree with the fields that the spec requires."""
    required = with_required(spec, {})
    for tiling in _CATALOGUE:
        fields = {"persistent": False, "cluster_m": 1, "start_early": True, **tiling}
        if all(fields.get(name, value) == value for name, value in required.items()):
            width = fields["tile_n"]
            yield {**fields, **required, "tile_n": width * spec.halves if width in _NARROW else width}


def configs(spec: Spec, device: NvidiaDevice, fixed: Fields) -> Sequence[Config]:
    """Fixed fields replace those of each tiling."""
    given = with_required(spec, fixed)
    traits = _traits(spec, given.get("parts", 1), given.get("repack", False))
    drafts = list(dict.fromkeys(tuple({**fields, **given}.items()) for fields in choices(spec)))
    kernels = [
        (_cost(spec, device, kernel), kernel, dict(draft))
        for draft in drafts
        if (kernel := _kernel(traits, device.card, draft))
        and device.resident_clusters(kernel.cluster_blocks, 1)
        and kernel.config.split * kernel.config.parts <= ceil_div(max(1, spec.k), kernel.step_k)
    ]
    if not kernels:  # if none of these is legal either, the last names the rule that `fixed` breaks
        frugal = [{**fields, "start_early": True, **given} for fields in _FRUGAL]
        legal = (fields for fields in frugal if _kernel(traits, device.card, tuple(fields.items())))
        return [config_for(spec, device.card, next(legal, frugal[-1]))]
    return LazyList(
        config_for(spec, device.card, {"prefetch": _prefetch(kernel), **fields})
        for _, kernel, fields in sorted(kernels, key=lambda one: one[0])[:LISTED]
    )


def cost(spec: Spec, device: NvidiaDevice, config: Config) -> float:
    """In µs."""
    return _cost(
        spec, device, PackedGeometry(_traits(spec, config.parts, config.repack), config, device.card)
    )


def _traits(spec: Spec, parts: int, repack: bool) -> Traits:
    return traits_of(lower(spec, True, parts, repack).product.spec, True)


@functools.lru_cache(maxsize=4096)
def _kernel(traits: Traits, card: Card, fields: tuple[tuple[str, Any], ...]) -> PackedGeometry | None:
    try:
        return cast(PackedGeometry, kernel_for(traits, card, fields))
    except Unsupported:
        return None


def _prefetch(kernel: PackedGeometry) -> int:
    return PREFETCH_BYTES // (kernel.weight_bytes * kernel.card.sm_count)


def _cost(spec: Spec, device: NvidiaDevice, kernel: PackedGeometry) -> float:
    loads = likely_loads(spec)
    return sum(_time(spec, device, kernel, *load) for load in loads) / len(loads)


def _time(spec: Spec, device: NvidiaDevice, geometry: PackedGeometry, tokens: int, matrices: int) -> float:
    config, weights, blocks = geometry.config, geometry.weights, geometry.cluster_blocks
    rows = spec.sum_columns // weights.halves
    tiles = ceil_div(rows, config.tile_m * config.cluster_m) * ceil_div(tokens, geometry.tile_columns)
    jobs = tiles * matrices * config.parts
    waves = ceil_div(jobs, max(1, device.resident_clusters(blocks, 1)))
    steps = ceil_div(ceil_div(spec.k, geometry.step_k), config.split * config.parts)

    wgmmas = geometry.step_k // _MMA_K * config.tile_m // MMA_ROWS * weights.halves
    converting = _CONVERTING_CYCLES * weights.instructions_per_pair + _STALL_CYCLES / geometry.consumers
    tensor = geometry.tile_columns / 2
    token_bytes = config.slabs * min(tokens, geometry.tile_columns) * SWIZZLE_BYTES
    loaded = geometry.weight_bytes + token_bytes / config.cluster_m
    step = max(wgmmas * math.hypot(converting, tensor) / _CYCLES, loaded / _SM_BYTES)

    writing = _COLUMN * config.tile_n * geometry.strips * (_SPLIT_WRITING if config.split > 1 else 1)
    restarts = 0 if config.persistent else _LAUNCH / 2 * (waves - 1)
    on_chip = waves * (steps * step + writing) + restarts
    assert spec.b.packing
    dram = matrices * spec.b.packing.nbytes * (1 + bool(spec.b_up)) / _DRAM_BYTES
    l2 = jobs * blocks * steps * loaded / _L2_BYTES
    _, second, slowest = sorted((on_chip, dram, l2))
    start = _LAUNCH + _CLUSTER * (blocks > 1) + _PERSISTENCE * config.persistent
    return start + slowest + _UNHIDDEN * second
