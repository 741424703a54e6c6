"""The launches for a spec under a configuration of the tiled kernel."""

from __future__ import annotations

import functools
from dataclasses import replace

from gemm import DType, Operand, Spec
from gemm_kit import (
    Address,
    Launch,
    Product,
    Program,
    Struct,
    StructType,
    arguments_type,
    batch_axes,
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
)
from gemm_nvidia_common import (
    Lowered,
    expert_parameters,
    experts_argument,
    mma_types,
    most_jobs,
    originals_argument,
    packed_input,
    scale_arguments,
    scale_parameters,
)
from gemm_nvidia_sm80.geometry import KERNELS, WARP_THREADS, Geometry, starts_early

_INPUT = StructType(KERNELS / "shape.cuh", "Input")
_DENSE = {count: StructType(KERNELS / "shape.cuh", "DenseInput", GEMM_HALVES=count) for count in (1, 2)}


def launches(spec: Spec, lowered: Lowered, geometry: Geometry) -> list[Launch]:
    main = functools.partial(_main_launch, lowered, geometry)
    return lowered.launches(spec, geometry.card.target, main, starts_early(geometry.config, geometry.card))


def name_of(spec: Spec, geometry: Geometry) -> str:
    """For the product that the kernel sees. After the tile come the warps, stages and store path."""
    config, traits = geometry.config, geometry.traits
    return kernel_name(
        "sm80",
        replace(spec, precision=None) if config.limbs else spec,
        (traits.a_k_major, traits.b_k_major),
        (config.tile_m, config.tile_n, geometry.step_k),
        f"w{config.warps_m}x{config.warps_n}_s{config.stages}_{config.store}",
        "limbs" * config.limbs,
        "blocks" * traits.block_scaled,
    )


def _main_launch(lowered: Lowered, geometry: Geometry) -> Launch:
    product, spec, config, traits = lowered.product, lowered.product.spec, geometry.config, geometry.traits
    grid, target = geometry.grid(spec), geometry.card.target
    b = packed_input(product) if traits.weights else _dense_input(product, traits.b_k_major)
    arguments = arguments_type(KERNELS / "shape.cuh", spec, InputB=b.name)(
        a=_input(spec.a if traits.a_k_major else spec.a.transposed(), product.addresses["a"]),
        b=b,
        epilogue=epilogue_arguments(product),
        schedule=schedule_argument(
            *grid, () if spec.has_row_groups else spec.batch, config.band, config.down
        ),
        k=spec.k,
        experts=experts_argument(spec, grid, config.band),
        ranges=k_ranges_argument(ceil_div(spec.k, geometry.step_k), config.parts),
        originals=originals_argument(product if config.limbs else None),
        **scale_arguments(product),
    )
    return Launch(
        Program.of(KERNELS / "gemm.cu", name_of(spec, geometry), target, _parameters(spec, geometry)),
        grid=(check_count("the number of blocks", most_jobs(spec, grid)), 1, 1),
        block=(geometry.warps * WARP_THREADS, 1, 1),
        arguments=(arguments,),
        shared_bytes=geometry.requested_shared_bytes,
    )


def _dense_input(product: Product, k_major: bool) -> Struct:
    b, halves = half(product.spec, "b"), half_addresses(product.spec, product.addresses, "b")
    return _DENSE[len(halves)](half=[_input(b.transposed() if k_major else b, at) for at in halves])


def _input(by_rows: Operand, address: Address) -> Struct:
    layout, itemsize = by_rows.layout, by_rows.dtype.itemsize
    return _INPUT(
        data=address,
        batch_bytes=[stride * itemsize for stride in batch_axes(layout.strides[:-2], 0)],
        pitch_bytes=(layout.pitch("r") or 0) * itemsize,
    )


def _parameters(spec: Spec, geometry: Geometry) -> dict[str, object]:
    """The macros of `shape.cuh`. No size of the problem is among them."""
    config, traits = geometry.config, geometry.traits
    values: dict[str, object] = {
        "TENSOR_CORES": traits.on_tensor_cores,
        "TILE_M": config.tile_m,
        "TILE_N": config.tile_n,
        "WARPS_M": config.warps_m,
        "WARPS_N": config.warps_n,
        "STEP_K": geometry.step_k,
        "STAGES": config.stages,
        "STAGE_BYTES": geometry.stage_bytes,
        "STAGE_SCALE_BYTES": geometry.stage_scale_bytes,
        "B_RUN": geometry.column_run,
        "BLOCKS_PER_SM": config.blocks_per_sm,
        "PACKED": int(bool(traits.weights)),
        "IN_LIMBS": int(config.limbs),
        "STAGED": config.store == "vector",
    }
    if traits.on_tensor_cores:
        a, b = spec.a.dtype, (spec.a if spec.b.packing else spec.b).dtype
        text = _mma_text(DType.bf16, DType.bf16) if config.limbs else _mma_text(a, b)
        values |= {"MMA_TEXT": f'"{text}"', "PROMOTED": traits.promoted}
    else:
        values |= {"LANES_M": config.lanes_m}
    inputs = input_parameters(spec, (traits.a_k_major, traits.b_k_major))
    if traits.weights:
        inputs |= {"GEMM_B_ELEMENT": spec.a.dtype, **traits.weights.parameters(1)}
    return (
        macros(values)
        | inputs
        | expert_parameters(spec, geometry.table_offset)
        | scale_parameters(spec)
        | epilogue_parameters(spec)
    )


def _mma_text(a_type: DType, b_type: DType) -> str:
    total, a, b = mma_types(a_type, b_type)
    return f"m16n8k{max(8, 32 // a_type.itemsize)}.row.col.{total}.{a}.{b}.{total}"
