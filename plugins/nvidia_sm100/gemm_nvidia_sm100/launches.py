"""The launches for a spec under a configuration."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from gemm import DType, Operand, Spec
from gemm_kit import (
    Address,
    Launch,
    Program,
    arguments_type,
    check_count,
    epilogue_arguments,
    epilogue_parameters,
    half,
    half_addresses,
    input_parameters,
    k_ranges_argument,
    kernel_name,
    macros,
    outputs,
    round_up,
    schedule_argument,
)
from gemm_nvidia_common import (
    as_limbs,
    expert_parameters,
    experts_argument,
    input_map,
    originals_argument,
    output_maps,
    output_order,
    scale_arguments,
    scale_parameters,
    wait_parameters,
)
from gemm_nvidia_sm100.geometry import TILE_M, Geometry
from gemm_nvidia_sm100.packed import ATOM_BYTES, Kind, Rows

KERNELS = Path(__file__).parent / "kernels"

#: Each type's kind of MMA, and its number in an instruction descriptor.
_KINDS = {
    DType.fp16: ("f16", 0),
    DType.bf16: ("f16", 1),
    DType.fp32: ("tf32", 2),
    DType.e4m3: ("f8f6f4", 0),
    DType.e5m2: ("f8f6f4", 1),
    DType.int8: ("i8", 1),
}
#: The B200, the B300 and Thor. Any other card of the B200's family takes the family's binary.
_TARGETS = {(10, 0): "sm_100a", (10, 3): "sm_103a", (11, 0): "sm_110a"}


def launches(spec: Spec, geometry: Geometry) -> list[Launch]:
    target = _TARGETS.get(geometry.card.capability, "sm_100f")
    main = functools.partial(_main_launch, geometry, target)
    lowered, start_early = geometry.lowered, geometry.config.start_early
    sequence = lowered.launches(spec, target, main, start_early)
    if geometry.shifted_bytes:
        shift = Rows.of(lowered.product)[-1].shift_launch(target, _shifted(geometry))
        sequence.insert(0, replace(shift, starts_early=start_early))
    return sequence


def scratch_bytes(geometry: Geometry) -> int:
    if not geometry.kind:
        return geometry.lowered.scratch_bytes
    return _shifted(geometry).offset + geometry.shifted_bytes


def kind_name(geometry: Geometry) -> str:
    return geometry.kind.name if geometry.kind else _KINDS[geometry.dtypes[0]][0]


def name_of(geometry: Geometry) -> str:
    """The tile is one MMA's. After it come the stages, cluster and store path."""
    config = geometry.config
    return kernel_name(
        "sm100",
        geometry.spec,
        (geometry.a.k_major, geometry.b.k_major),
        (geometry.members * TILE_M, config.tile_n, geometry.step_k),
        "pair" if config.pair else "single",
        f"s{config.stages}_c{config.cluster_m}x{config.cluster_n}_{config.store}",
        f"split{config.split}" * (config.split > 1),
        geometry.kind.name if geometry.kind else "",
        "limbs" * (geometry.limbs > 1),
        "promoted" * geometry.is_promoted,
        "swap" * config.swap,
    )


def _main_launch(geometry: Geometry, target: str) -> Launch:
    product, spec, config = geometry.lowered.product, geometry.spec, geometry.config
    arguments = arguments_type(KERNELS / "shape.cuh", spec)(
        **(_packed_inputs(geometry, geometry.kind) if geometry.kind else _plain_inputs(geometry)),
        d=output_maps(product, config.tile_n, config.store),
        epilogue=epilogue_arguments(product),
        schedule=schedule_argument(
            *geometry.grid, () if spec.has_row_groups else spec.batch, config.band, config.down
        ),
        ranges=k_ranges_argument(geometry.steps, config.parts, config.split),
        prefetch_steps=config.prefetch,
        experts=experts_argument(spec, geometry.grid, config.band),
        originals=originals_argument(geometry.lowered.original),
    )
    return Launch(
        Program.of(KERNELS / "gemm.cu", name_of(geometry), target, _parameters(geometry, target)),
        grid=(check_count("the number of blocks", geometry.jobs * geometry.cluster_blocks), 1, 1),
        block=(geometry.threads, 1, 1),
        arguments=(arguments,),
        cluster=(geometry.cluster_blocks, 1, 1),
        shared_bytes=geometry.requested_shared_bytes,
    )


def _shifted(geometry: Geometry) -> Address:
    """Where `shift_atoms.cu` puts the scales of a gate's up half."""
    return Address("scratch", round_up(geometry.lowered.scratch_bytes, ATOM_BYTES))


def _panels(geometry: Geometry, by_k: Sequence[tuple[Operand, Address]]) -> dict[str, object]:
    """From A and each half of B, with K along their rows."""
    (a, *halves), (rows, columns) = by_k, geometry.grid
    return {
        "a": geometry.a.argument(*a, readers=columns),
        "b": [geometry.b.half.argument(*one, readers=rows) for one in halves],
    }


def _plain_inputs(geometry: Geometry) -> dict[str, object]:
    spec, product = geometry.spec, geometry.lowered.product
    a, no_map = (spec.a, product.addresses["a"]), input_map(spec.a, product.addresses["a"], (0, 0))
    halves = [(half(spec, "b").transposed(), one) for one in half_addresses(spec, product.addresses, "b")]
    no_atoms = {"atoms_a": no_map, "atoms_b": [no_map] * spec.halves}
    by_k = [(as_limbs(lines) if geometry.limbs > 1 else lines, address) for lines, address in (a, *halves)]
    return _panels(geometry, by_k) | no_atoms | scale_arguments(product)


def _packed_inputs(geometry: Geometry, kind: Kind) -> dict[str, object]:
    a, *halves = every = Rows.of(geometry.lowered.product)
    atoms_a, *atoms_b = (rows.atoms_map(kind, _shifted(geometry)) for rows in every)
    return _panels(geometry, [rows.codes(kind) for rows in every]) | {
        "atoms_a": atoms_a,
        "atoms_b": atoms_b,
        "scales_a": a.factors(),
        "scales_b": [rows.factors() for rows in halves],
    }


def _type_parameters(geometry: Geometry, target: str) -> dict[str, object]:
    spec, kind = geometry.spec, geometry.kind
    is_nvfp4, qualifiers = spec.formats.a.name == "nvfp4", kind_name(geometry)
    if kind:
        # Both mean blocks of 16. CUDA 12.8 has only the first, which the ISA gives to the B200 alone.
        size = ".scale_vec::4X" if target == "sm_100a" else ".block16"
        qualifiers += ".block_scale" + size * is_nvfp4
    values: dict[str, object] = {"KIND": qualifiers, "ATOMS": kind.atoms if kind else 0, "NVFP4": is_nvfp4}
    for name, dtype in zip("AB", geometry.dtypes, strict=True):
        is_fp4 = dtype is DType.e2m1
        values[f"{name}_ELEMENT"] = "u8" if is_fp4 else dtype
        values[f"{name}_FORMAT"] = kind.e2m1 if kind and is_fp4 else _KINDS[dtype][1]
        values[f"{name}_WIDENING"] = 2 if kind and kind.widens and is_fp4 else 1
    return macros(values) | scale_parameters(spec)


def _parameters(geometry: Geometry, target: str) -> dict[str, object]:
    """The macros of `shape.cuh`. No size of the problem is among them."""
    config, spec = geometry.config, geometry.spec
    values = {
        "THREADS": geometry.threads,
        "MEMBERS": geometry.members,
        "TILE_N": config.tile_n,
        "CLUSTER_M": config.cluster_m,
        "CLUSTER_N": config.cluster_n,
        "SPLIT": config.split,
        "STAGES": config.stages,
        "A_LINES": geometry.a.lines,
        "B_LINES": geometry.b.lines,
        "STORE": config.store,
        "COLUMN_MAJOR_OUTPUT": output_order(outputs(spec)[0]) == "c",
        "PROMOTED": geometry.is_promoted,
        "LIMBS": geometry.limbs,
        "B_RUN": geometry.column_run,
        "SCALES_OFFSET": config.stages * geometry.stage_bytes + geometry.staging_bytes,
        "SCALE_STAGES": geometry.scale_ring[0],
        "SCALE_STAGE_BYTES": geometry.scale_ring[1],
        "SCALE_SLOTS": geometry.scale_slots,
        "ACCUMULATORS": geometry.accumulators,
        "ALLOCATED_COLUMNS": geometry.allocated_columns,
        "SHARED_BYTES": geometry.shared_bytes,
    }
    inputs = input_parameters(spec, (geometry.a.k_major, geometry.b.k_major))
    inputs |= _type_parameters(geometry, target)
    inputs |= expert_parameters(spec, geometry.table_offset)
    return macros(values) | inputs | wait_parameters() | epilogue_parameters(spec, swapped=config.swap)
