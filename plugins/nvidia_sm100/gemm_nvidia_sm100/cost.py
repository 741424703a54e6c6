"""The cost model: a configuration's time in an SM's cycles.

It rests on a B200's published rates. No card has checked it, and `gemm tune` will do better.
"""

from __future__ import annotations

from gemm_kit import ceil_div
from gemm_nvidia_common import LIMB_PRODUCTS, SWIZZLE_BYTES, NvidiaDevice, likely_depth, likely_load
from gemm_nvidia_sm100.geometry import TILE_M, Geometry
from gemm_nvidia_sm100.packed import ATOM_BYTES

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
    resources = (  # the tensor cores, shared memory, L2, the producer, DRAM, and the writers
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
