"""The Blackwell backend: tcgen05, tensor memory and cluster launch control, for the B200, B300 and Thor."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

from gemm import Spec, Unsupported
from gemm.contract import Backend, Capabilities, Device, Kernel, Packing, PlaneOrder, hookimpl
from gemm.diagnostics import Tiling
from gemm_kit import GATE_FEATURES
from gemm_nvidia_common import (
    CAPABILITIES,
    EXPERT_FEATURES,
    Design,
    NvidiaBackend,
    NvidiaDevice,
    check_block_scales,
    check_groups,
)
from gemm_nvidia_sm100.candidates import choices, configs
from gemm_nvidia_sm100.config import Config
from gemm_nvidia_sm100.cost import cycles
from gemm_nvidia_sm100.geometry import TILE_M, Geometry
from gemm_nvidia_sm100.launches import launches, name_of, scratch_bytes
from gemm_nvidia_sm100.packed import PACKED_KINDS, code_alignments, plane_orders
from gemm_nvidia_sm100.variants import VARIANTS, variants_of

_B200, _THOR = (10, 0), (11, 0)
#: Thor's number under CUDA 12. It is not of the B200's family.
_EARLY_THOR = (10, 1)


class Sm100(NvidiaBackend):
    name = "sm100"
    contract = 1
    description = "NVIDIA Blackwell: tcgen05 in pairs of blocks"
    aliases = ("sm100a", "sm103", "sm110", "blackwell")
    priority = 100
    evidence = "emulated"
    capabilities = replace(
        CAPABILITIES,
        features=CAPABILITIES.features | GATE_FEATURES | EXPERT_FEATURES | {"block_scale", "batch_invariant"},
        packed=tuple(PACKED_KINDS),
    )
    config_type = Config
    variants = VARIANTS
    needs = "a B200, a B300, or a Thor under CUDA 13"
    emulated_capability = _B200
    splits_fp32 = "when named"

    def takes(self, capability: tuple[int, int]) -> bool:
        return capability == _THOR or (capability[0] == _B200[0] and capability != _EARLY_THOR)

    def capabilities_on(self, device: Device) -> Capabilities:
        if cast(NvidiaDevice, device).card.capability in (_B200, _THOR):
            return self.capabilities
        dtypes = {
            dtype: outputs for dtype, outputs in self.capabilities.dtypes.items() if not dtype.is_integer
        }
        return replace(self.capabilities, dtypes=dtypes, features=self.capabilities.features - {"wide_int8"})

    def plane_orders(self, packing: Packing, device: Device) -> Mapping[str, PlaneOrder]:
        return plane_orders(packing)

    def candidates(self, spec: Spec, device: NvidiaDevice, fixed: Mapping[str, Any]) -> Sequence[Config]:
        if spec.a.dtype.is_integer and spec.a.dtype not in self.capabilities_on(device).dtypes:
            raise Unsupported(
                f"{device.description} has no tcgen05 instruction for int8; backend sm80 takes it"
            )
        if spec.offsets and spec.formats.is_packed:
            raise Unsupported("sm100 takes no experts with two packed factors")
        check_block_scales(self.name, spec)
        check_groups(self.name, spec, transposable=spec.a.dtype.itemsize == 2)
        return configs(spec, device, fixed)

    def choices(self, spec: Spec, device: NvidiaDevice) -> Iterable[Mapping[str, Any]]:
        return choices(spec)

    def estimate(self, spec: Spec, config: Config, device: NvidiaDevice) -> float:
        return cycles(Geometry.of(spec, device.card, vars(config)), device)

    def build(self, spec: Spec, config: Config, device: Device) -> Kernel:
        return replace(super().build(spec, config, device), code_alignments=code_alignments(spec))

    def design(self, spec: Spec, config: Config, device: NvidiaDevice) -> Design:
        geometry = Geometry.of(spec, device.card, vars(config))
        tile = (config.tile_n, TILE_M) if config.swap else (TILE_M, config.tile_n)
        blocks = geometry.cluster_blocks
        at_once = device.resident_clusters(blocks, 1) * blocks
        return Design(
            name_of(geometry),
            launches(spec, geometry),
            variants_of(geometry),
            scratch_bytes(geometry),
            Tiling((*tile, geometry.step_k), geometry.jobs * blocks, at_once, config.split * config.parts),
        )


@hookimpl
def gemm_backends() -> list[Backend]:
    return [Sm100()]
