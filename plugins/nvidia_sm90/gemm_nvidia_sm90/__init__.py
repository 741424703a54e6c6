"""The Hopper backend: TMA, wgmma and clusters, for the H100 and H200."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from gemm import Spec, Unsupported
from gemm.contract import Backend, Device, Packing, PlaneOrder, hookimpl
from gemm.diagnostics import Tiling
from gemm_kit import GATE_FEATURES
from gemm_nvidia_common import (
    CAPABILITIES,
    EXPERT_FEATURES,
    SWIZZLE_BYTES,
    WEIGHT_FEATURES,
    WEIGHT_PAIRS,
    Design,
    NvidiaBackend,
    NvidiaDevice,
    check_groups,
    weight_orders,
)
from gemm_nvidia_sm90 import packed_choice
from gemm_nvidia_sm90.candidates import choices, configs, cost
from gemm_nvidia_sm90.config import Config
from gemm_nvidia_sm90.feeds import Feed
from gemm_nvidia_sm90.gather import check_gathering
from gemm_nvidia_sm90.jobs import Jobs
from gemm_nvidia_sm90.launches import launches, name_of
from gemm_nvidia_sm90.packed_geometry import geometry_of
from gemm_nvidia_sm90.traits import traits_of
from gemm_nvidia_sm90.variants import VARIANTS, variants_of


class Sm90(NvidiaBackend):
    name = "sm90"
    contract = 1
    description = "NVIDIA Hopper: TMA and wgmma"
    aliases = ("sm90a", "hopper")
    priority = 90
    evidence = "hardware"
    capabilities = replace(
        CAPABILITIES,
        features=CAPABILITIES.features
        | {"block_scale", "batch_invariant", "gathered", *EXPERT_FEATURES, *WEIGHT_FEATURES, *GATE_FEATURES},
        packed=WEIGHT_PAIRS,
    )
    config_type = Config
    variants = VARIANTS
    needs = "a Hopper GPU"
    emulated_capability = (9, 0)
    splits_fp32 = "where it pays"

    def takes(self, capability: tuple[int, int]) -> bool:
        return capability == self.emulated_capability

    def plane_orders(self, packing: Packing, device: Device) -> Mapping[str, PlaneOrder]:
        return weight_orders(packing)

    def candidates(self, spec: Spec, device: NvidiaDevice, fixed: Mapping[str, Any]) -> Sequence[Config]:
        depths = [block[axis] for block, axis in ((spec.block_a, 1), (spec.block_b, 0)) if block]
        if depths and (not spec.a.dtype.is_fp8 or any(depth % SWIZZLE_BYTES for depth in depths)):
            raise Unsupported(
                "sm90 takes block scales only with FP8, and with blocks that span a multiple of 128 along K, "
                "such as (1, 128) on a and (128, 128) on b"
            )
        check_groups(self.name, spec, transposable=spec.a.dtype.itemsize == 2)
        check_gathering(spec)
        return (packed_choice.configs if spec.b.packing else configs)(spec, device, fixed)

    def choices(self, spec: Spec, device: NvidiaDevice) -> Iterable[Mapping[str, Any]]:
        return packed_choice.choices(spec) if spec.b.packing else choices(spec, device)

    def estimate(self, spec: Spec, config: Config, device: NvidiaDevice) -> float:
        return (packed_choice.cost if spec.b.packing else cost)(spec, device, config)

    def design(self, spec: Spec, config: Config, device: NvidiaDevice) -> Design:
        lowered = Feed.of(vars(config)).lowered(spec, config.swap, config.parts)
        seen = lowered.product.spec  # by the kernel
        geometry = geometry_of(traits_of(seen, config.swap), config, device.card)
        jobs, name = Jobs.of(seen, geometry, device), name_of(seen, geometry)
        tile = (config.tile_n, config.tile_m) if config.swap else (config.tile_m, config.tile_n)
        resident = device.resident_clusters(geometry.cluster_blocks, config.blocks_per_sm)
        tiling = Tiling(
            (*tile, geometry.step_k),
            tiles=(jobs.whole_tiles + jobs.cut_tiles) * geometry.cluster_blocks,
            at_once=resident * geometry.cluster_blocks,
            ranges=config.split * config.parts,
            shares_last_wave=jobs.cut_tiles > 0,
        )
        return Design(
            name,
            launches(spec, lowered, geometry, jobs, name),
            variants_of(spec, lowered, geometry.kernel),
            lowered.scratch_bytes + jobs.scratch_bytes,
            tiling,
        )


@hookimpl
def gemm_backends() -> list[Backend]:
    return [Sm90()]
