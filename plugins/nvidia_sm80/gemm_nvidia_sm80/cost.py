"""The cost model: a configuration's time in an SM's cycles, from the sizes and the card's limits alone."""

from __future__ import annotations

import math

from gemm import Spec
from gemm_kit import ceil_div
from gemm_nvidia_common import LIMB_PRODUCTS, Card, likely_depth, likely_load
from gemm_nvidia_sm80.geometry import WARP_THREADS, Geometry

#: Multiply-adds of one SM in a cycle: 16-bit with mma.sync, FP32 and FP64. A card that is not listed counts
#: as a GeForce.
_RATES = {(8, 0): (1024, 64, 64), (9, 0): (1280, 128, 128), (10, 0): (1024, 128, 64), (10, 3): (1024, 128, 2)}
_GEFORCE_RATES = (256, 128, 2)

#: Bytes in a cycle, for one SM: out of its shared memory, out of L2, and its share of DRAM.
_SHARED, _L2, _DRAM = 128, 40, 13
#: Cycles: from a copy's issue until it lands, to pass a barrier, and to start a kernel.
_LATENCY, _BARRIER, _LAUNCH = 1000, 30, 2500
#: Stores straight from registers take this many times as long as vectors.
_DIRECT = 2
#: A longer loop than this falls out of the instruction cache.
_CACHED_FMAS = 1024
#: The share of L2's time that shows even when L2 is not the limit.
_TRAFFIC = 0.1
#: How sharply the slowest resource takes over from the others.
_SHARPNESS = 4
#: A ring hides the latency of `stages - 2` steps. Two stages still hide this share of one.
_LEAST_AHEAD = 0.7
#: The instructions that an SM issues in a cycle beside its MMAs, and that split one value into limbs.
_ISSUED, _SPLITTING = 3, 7


def estimate(spec: Spec, geometry: Geometry) -> float:
    config, traits, sm_count = geometry.config, geometry.traits, geometry.card.sm_count
    (m, batch), k = likely_load(spec), likely_depth(spec)
    blocks_each = ceil_div(geometry.blocks(spec), sm_count)
    rounds = ceil_div(blocks_each, config.blocks_per_sm)
    steps = ceil_div(k, geometry.step_k * config.parts)

    rows, columns = min(config.tile_m, m), min(config.tile_n, spec.sum_columns)
    loaded = (rows + columns) * config.step_bytes
    streamed = batch * (m + spec.sum_columns) * k * traits.element_bytes
    if spec.b.packing:
        loaded = geometry.stage_bytes - (config.tile_m - rows) * config.step_bytes
        streamed = spec.a.nbytes + spec.b.nbytes * (1 + bool(spec.b_up))
    resources = (  # arithmetic, shared memory, L2, the copies' latency, and DRAM
        blocks_each * steps * _multiplying(geometry) + rounds * steps * _BARRIER,
        blocks_each * steps * (_fragment_bytes(geometry) + loaded) / _SHARED,
        blocks_each * steps * loaded / _L2,
        rounds * steps * _LATENCY / max(config.stages - 2, _LEAST_AHEAD),
        streamed / (_DRAM * sm_count),
    )
    mainloop: float = sum(cycles**_SHARPNESS for cycles in resources) ** (1 / _SHARPNESS)
    mainloop += _TRAFFIC * blocks_each * steps * loaded / _L2

    # A block's start and end are hidden only while another on its SM is in its mainloop.
    stored = rows * columns * traits.output_bytes * (1 if config.store == "vector" else _DIRECT)
    stored = stored * len(spec.epilogue.outputs) // spec.halves
    ends = rounds * (_LATENCY + stored / _DRAM)
    partials = config.parts * spec.m * spec.sum_columns * traits.sum_bytes
    return mainloop + ends + (config.parts > 1) * (_LAUNCH + partials / (_DRAM * sm_count))


def streaming(spec: Spec, card: Card) -> float:
    """The time of a kernel that only the memory limits."""
    moved = sum(operand.nbytes for operand in (spec.a, spec.b, spec.d))
    return _LATENCY + moved / (_DRAM * card.sm_count)


def _multiplying(geometry: Geometry) -> float:
    """The cycles of one step's arithmetic."""
    config, traits = geometry.config, geometry.traits
    half, single, double = _RATES.get(geometry.card.capability, _GEFORCE_RATES)
    products = config.tile_m * config.tile_n * geometry.step_k
    if traits.weights:  # each warp converts its own columns
        pairs = config.warps_m * config.tile_n * geometry.step_k / (2 * WARP_THREADS)
        return math.hypot(products / half, pairs * traits.weights.instructions_per_pair / _ISSUED)
    if config.limbs:  # each warp splits its own fragments
        values = geometry.warps * sum(geometry.warp_tile) * geometry.step_k / WARP_THREADS
        return math.hypot(LIMB_PRODUCTS * products / half, _SPLITTING * values / _ISSUED)
    if traits.on_tensor_cores:
        return products / (double if traits.element_bytes == 8 else half * 2 / traits.element_bytes)
    return products / single * _fma_slowdown(geometry)


def _fma_slowdown(geometry: Geometry) -> float:
    """How many times as long a step of true FP32 takes as its FMAs alone."""
    config, traits, (rows, columns) = geometry.config, geometry.traits, geometry.lane_tile
    fmas = rows * columns * geometry.step_k
    # Each other instruction takes the place of an FMA or more. A load fetches four values, and so does a copy
    # unless its factor is K-major.
    copied = config.tile_m / (1 if traits.a_k_major else 4) + config.tile_n / (1 if traits.b_k_major else 4)
    others = geometry.step_k * ((rows + columns) / 4 + 3 * copied / (geometry.warps * WARP_THREADS)) + 16
    misses = 0.05 * max(0, math.log2(fmas / _CACHED_FMAS))
    stalls = 0.1 * (geometry.warps * config.blocks_per_sm < 8)  # with one warp for each of four schedulers
    return 1 + others / fmas + misses + stalls


def _fragment_bytes(geometry: Geometry) -> int:
    """What one step reads from shared memory. In true FP32, two lanes are served by each read."""
    if geometry.traits.on_tensor_cores:
        lines = sum(geometry.warp_tile)
    else:
        lines = sum(geometry.lane_tile) * WARP_THREADS // 2
    return geometry.warps * lines * geometry.config.step_bytes
