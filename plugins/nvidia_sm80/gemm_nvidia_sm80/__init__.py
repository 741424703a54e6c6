"""The Ampere backend: cp.async and mma.sync, with true FP32 and FP64, for every card since the A100."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

from gemm import DType, Spec, Unsupported
from gemm.contract import Backend, Capabilities, Device, Packing, PlaneOrder, hookimpl
from gemm.diagnostics import Tiling
from gemm_kit import FLOATS, GATE_FEATURES
from gemm_nvidia_common import (
    CAPABILITIES,
    EXPERT_FEATURES,
    WEIGHT_FEATURES,
    WEIGHT_PAIRS,
    Design,
    NvidiaBackend,
    NvidiaDevice,
    check_block_scales,
    check_groups,
    most_jobs,
    weight_orders,
)
from gemm_nvidia_sm80.candidates import geometry_for
from gemm_nvidia_sm80.config import Config
from gemm_nvidia_sm80.cost import estimate, streaming
from gemm_nvidia_sm80.geometry import lowered_for, transposable
from gemm_nvidia_sm80.kernel_choice import SPECIALISTS, choices, configs, specialists_for
from gemm_nvidia_sm80.launches import launches, name_of
from gemm_nvidia_sm80.turning import usual_turn
from gemm_nvidia_sm80.variants import VARIANTS, variants_of

_OLDEST, _OLDEST_WITH_FP8 = (8, 0), (8, 9)


class Sm80(NvidiaBackend):
    name = "sm80"
    contract = 1
    description = "NVIDIA Ampere, Ada and later: cp.async and mma.sync, FP32 and FP64"
    aliases = ("ampere", "ada", "sm86", "sm89", "sm120")
    priority = 80
    evidence = "other hardware"
    capabilities = replace(
        CAPABILITIES,
        dtypes={**CAPABILITIES.dtypes, DType.fp64: (DType.fp64, *FLOATS)},
        features=CAPABILITIES.features
        | GATE_FEATURES
        | WEIGHT_FEATURES
        | EXPERT_FEATURES
        | {"block_scale", "batch_invariant"},
        packed=WEIGHT_PAIRS,
    )
    config_type = Config
    variants = VARIANTS
    needs = "sm_80 or later"
    emulated_capability = _OLDEST_WITH_FP8

    def takes(self, capability: tuple[int, int]) -> bool:
        return capability >= _OLDEST

    def is_native(self, device: Device) -> bool:
        """Any card but Hopper, which has been its stand-in."""
        return not device.emulated and cast(NvidiaDevice, device).card.capability[0] != 9

    def capabilities_on(self, device: Device) -> Capabilities:
        if cast(NvidiaDevice, device).card.capability >= _OLDEST_WITH_FP8:
            return self.capabilities
        dtypes = {dtype: outputs for dtype, outputs in self.capabilities.dtypes.items() if not dtype.is_fp8}
        features = self.capabilities.features - {"mixed_fp8", "fast", "block_scale"}
        return replace(self.capabilities, dtypes=dtypes, features=features)

    def plane_orders(self, packing: Packing, device: Device) -> Mapping[str, PlaneOrder]:
        return weight_orders(packing)

    def candidates(self, spec: Spec, device: NvidiaDevice, fixed: Mapping[str, Any]) -> Sequence[Config]:
        if spec.a.dtype not in self.capabilities_on(device).dtypes:
            raise Unsupported(f"FP8 needs sm_89 or later, which {device.description} is not; convert to bf16")
        check_block_scales(self.name, spec)
        check_groups(self.name, spec, spec.a.dtype.itemsize in transposable(spec))
        return configs(spec, device.card, fixed)

    def choices(self, spec: Spec, device: NvidiaDevice) -> Iterable[Mapping[str, Any]]:
        return choices(spec, device.card)

    def estimate(self, spec: Spec, config: Config, device: NvidiaDevice) -> float:
        if config.kernel in SPECIALISTS:
            return streaming(spec, device.card)
        return estimate(spec, geometry_for(spec, device.card, vars(config)))

    def design(self, spec: Spec, config: Config, device: NvidiaDevice) -> Design:
        if config.kernel in SPECIALISTS:
            return SPECIALISTS[config.kernel].design(spec, config, device.card)
        geometry = geometry_for(spec, device.card, vars(config))
        lowered = lowered_for(spec, config)
        tile = (config.tile_m, config.tile_n, geometry.step_k)
        at_once = device.card.sm_count * config.blocks_per_sm
        return Design(
            name_of(lowered.product.spec, geometry),
            launches(spec, lowered, geometry),
            variants_of(spec, lowered, geometry),
            lowered.scratch_bytes,
            Tiling(tile, most_jobs(spec, geometry.grid(spec)) * config.parts, at_once, config.parts),
        )

    def lag(self, spec: Spec, device: Device) -> str | None:
        """Only the tiled kernel lags, and not with a turned factor."""
        return None if specialists_for(spec) or usual_turn(spec) != "none" else super().lag(spec, device)

    def emulation_cost(self, spec: Spec) -> int:
        return 8 if spec.a.dtype is DType.fp32 and spec.precision != "tf32" else 3


@hookimpl
def gemm_backends() -> list[Backend]:
    return [Sm80()]
