"""The launches for a spec under a configuration."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

from gemm import Operand, Spec
from gemm_kit import (
    Address,
    Launch,
    Product,
    Program,
    Struct,
    arguments_type,
    ceil_div,
    check_count,
    epilogue_arguments,
    epilogue_parameters,
    half,
    half_addresses,
    input_parameters,
    k_ranges_argument,
    kernel_name,
    macros,
    schedule_argument,
    strided_argument,
)
from gemm_nvidia_common import (
    Lowered,
    as_limbs,
    expert_parameters,
    experts_argument,
    likely_depth,
    originals_argument,
    output_maps,
    packed_input,
    saved_maps,
    wait_parameters,
)
from gemm_nvidia_sm90.feeds import rows_argument
from gemm_nvidia_sm90.gather import gather_argument
from gemm_nvidia_sm90.geometry import Geometry
from gemm_nvidia_sm90.jobs import Jobs
from gemm_nvidia_sm90.wgmma import wgmma_parameters

KERNELS = Path(__file__).parent / "kernels"
TARGET = "sm_90a"
_ARGUMENTS = KERNELS / "arguments.cuh"

#: More clusters than run at once on any card.
_MOST_READERS = 1 << 10


def launches(spec: Spec, lowered: Lowered, geometry: Geometry, jobs: Jobs, name: str) -> list[Launch]:
    main = functools.partial(_main_launch, lowered, geometry, jobs, name)
    return lowered.launches(spec, TARGET, main, geometry.config.start_early)


def name_of(spec: Spec, geometry: Geometry) -> str:
    """For the product that the kernel sees. After its own tile come the stages, cluster and store path."""
    config, traits = geometry.config, geometry.traits
    return kernel_name(
        "sm90",
        spec,
        (traits.a_k_major, traits.b_k_major),
        (config.tile_m, config.tile_n, geometry.step_k),
        f"s{config.stages}",
        f"c{config.cluster_m}x{config.cluster_n}" + (f"x{config.split}" if config.split > 1 else ""),
        config.store,
        "limbs" * (traits.limbs > 1),
        f"{config.load}loads" * (config.load != "tma"),
        "blocks" * any(traits.blocks),
        "streamk" * bool(config.stream_k),
        "swap" * config.swap,
    )


def _main_launch(lowered: Lowered, geometry: Geometry, jobs: Jobs, name: str) -> Launch:
    product, spec, config, kernel = lowered.product, lowered.product.spec, geometry.config, geometry.kernel
    steps = ceil_div(spec.k, geometry.step_k)
    range_steps = ceil_div(likely_depth(spec), geometry.step_k) // (config.parts * config.split)
    # Held slices are spread evenly over the next tile. Those written at once take the first turn together.
    writes = config.held + (config.held < kernel.slices)
    sliced = output_maps(product, config.tile_n, config.store)
    sliced += saved_maps(product, config.tile_n) if geometry.loads_saved else []
    meanings = {"GEMM_SLICED": len(sliced), "GEMM_B_HALVES": kernel.b.halves}
    of_b = "Rows" if geometry.loader_groups else "Input"
    of_a = "PackedInput" if spec.a.packing else of_b
    arguments = arguments_type(_ARGUMENTS, spec, InputA=of_a, InputB=of_b, **meanings)(
        **_inputs(product, geometry, jobs),
        sliced=sliced,
        epilogue=epilogue_arguments(product),
        schedule=schedule_argument(
            *geometry.grid(spec), () if spec.has_row_groups else spec.batch, config.band, config.down
        ),
        last_wave=jobs.argument(Address("scratch", lowered.scratch_bytes)),
        ranges=k_ranges_argument(steps, config.parts, config.split),
        prefetch_steps=min(config.prefetch, range_steps),
        lead_steps=config.lead,
        slice_steps=max(1, range_steps // writes),
        slabs_of_k=ceil_div(spec.k, geometry.traits.slab_k),
        **_block_scales(product),
        experts=experts_argument(spec, geometry.grid(spec), config.band, config.swap),
        gather=gather_argument(product),
        originals=originals_argument(lowered.original),
    )
    parameters = tuple(_product_parameters(spec, kernel).items())
    return Launch(
        _program(name, kernel, parameters),
        grid=(check_count("the number of blocks", jobs.clusters * geometry.cluster_blocks), 1, 1),
        block=(kernel.threads, 1, 1),
        arguments=(arguments,),
        cluster=(geometry.cluster_blocks, 1, 1),
        shared_bytes=kernel.requested_shared_bytes,
        starts_early=config.start_early,
    )


@functools.lru_cache(maxsize=4096)
def _program(name: str, geometry: Geometry, of_product: tuple[tuple[str, object], ...]) -> Program:
    return Program.of(KERNELS / "gemm.cu", name, TARGET, _shape_parameters(geometry) | dict(of_product))


def _product_parameters(spec: Spec, geometry: Geometry) -> dict[str, object]:
    swap, traits = geometry.config.swap, geometry.traits
    inputs = input_parameters(spec, (traits.a_k_major, traits.b_k_major))
    if traits.limbs > 1:
        inputs |= {"GEMM_A_ELEMENT": traits.a_type, "GEMM_B_ELEMENT": traits.b_type}
    if traits.weights:
        inputs |= {"GEMM_A_ELEMENT": traits.a_type, **traits.weights.parameters(geometry.config.slabs)}
    return (
        inputs
        | epilogue_parameters(spec, in_pairs=not (spec.has_row_groups and swap), swapped=swap)
        | expert_parameters(spec, geometry.table_offset, swap)
        | wait_parameters()
    )


def _shape_parameters(geometry: Geometry) -> dict[str, object]:
    """The macros that shape the kernel. No size of the problem is among them."""
    config, traits = geometry.config, geometry.traits
    values: dict[str, object] = {
        "TILE_M": config.tile_m,
        "TILE_N": config.tile_n,
        "CONSUMERS": geometry.consumers,
        "TEAMS": geometry.teams,
        "PACKED": int(bool(traits.weights)),
        "B_HALVES": geometry.b.halves,
        "STAGE_BYTES": geometry.stage_bytes,
        "PROMOTED": traits.promoted,
        "LIMBS": traits.limbs,
        "SLABS": config.slabs,
        "STAGES": config.stages,
        "CLUSTER_M": config.cluster_m,
        "CLUSTER_N": config.cluster_n,
        "SPLIT": config.split,
        "PERSISTENT": config.persistent,
        "STREAM_K": config.stream_k > 0,
        "A_LINES": geometry.a.lines,
        "B_LINES": geometry.b.lines,
        "LOAD": config.load,
        "LOADER_GROUPS": geometry.loader_groups,
        "STORE": config.store,
        "COLUMN_MAJOR_OUTPUT": traits.d_order == "c",
        "HELD_SLICES": config.held,
        "STAGING_BUFFERS": config.buffers,
        "SLICED": traits.outputs + 2 * geometry.loads_saved,
        "GATHER_WARPS": geometry.gather_warps,
        "READS_SCALES_AHEAD": geometry.reads_scales_ahead,
        "INBOX_OFFSET": geometry.inbox_offset,
        "SCALES_OFFSET": geometry.scales_offset,
        "BARRIERS_OFFSET": geometry.barriers_offset,
        "SHARED_BYTES": geometry.shared_bytes,
        "THREADS": geometry.threads,
        "BLOCKS_PER_SM": config.blocks_per_sm,
        "PRODUCER_REGISTERS": geometry.traded_registers[0],
        "CONSUMER_REGISTERS": geometry.traded_registers[1],
    }
    for name, run, block in zip("AB", geometry.scale_runs, traits.blocks, strict=True):
        values[f"{name}_SCALES"] = ", ".join(map(str, (run, *(block or (1, 1)))))
    return macros(values) | wgmma_parameters(traits, config.tile_n)


def _block_scales(product: Product) -> dict[str, Any]:
    spec, absent = product.spec, strided_argument(None, None)

    def argument(slot: str, by_k: Operand, address: Address) -> Struct:
        check_count(f"the span of {slot}", (by_k.layout.rows - 1) * abs(by_k.layout.strides[-2]))
        return strided_argument(by_k, address)

    of_a, of_b = absent, [absent] * spec.halves
    if spec.scale_a and spec.block_a:
        of_a = argument("scale_a", spec.scale_a, product.addresses["scale_a"])
    if spec.block_b:
        by_k, halves = half(spec, "scale_b").transposed(), half_addresses(spec, product.addresses, "scale_b")
        of_b = [argument("scale_b", by_k, address) for address in halves]
    return {"scales_a": of_a, "scales_b": of_b}


def _inputs(product: Product, geometry: Geometry, jobs: Jobs) -> dict[str, Any]:
    """The arguments for A and B."""
    spec, config = product.spec, geometry.config
    if geometry.loader_groups:
        return {
            "a": rows_argument(spec.a, geometry.a.k_major, product.addresses["a"]),
            "b": [rows_argument(spec.b.transposed(), geometry.b.k_major, product.addresses["b"])],
        }
    # The clusters of the first wave that read the same lines share out the prefetching of them.
    rows, columns = geometry.grid(spec)
    across = min(config.band, columns if config.down else rows)
    along = min(ceil_div(jobs.clusters, across), _MOST_READERS)
    a_readers, b_readers = (across, along) if config.down else (along, across)
    b, halves = half(spec, "b").transposed(), half_addresses(spec, product.addresses, "b")
    a, b = map(as_limbs, (spec.a, b)) if geometry.traits.limbs > 1 else (spec.a, b)
    of_b = [geometry.kernel.b.half.argument(b, address, min(rows, b_readers)) for address in halves]
    if spec.a.packing:
        return {"a": packed_input(product), "b": of_b}
    return {"a": geometry.kernel.a.argument(a, product.addresses["a"], min(columns, a_readers)), "b": of_b}
