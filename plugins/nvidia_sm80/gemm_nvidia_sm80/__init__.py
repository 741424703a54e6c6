"""The Ampere backend: cp.async and mma.sync, with true FP32 and FP64, for every card since the A100."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

from gemm import DType, Spec, Unsupported
from gemm.contract import Backend, Capabilities, Device, Kernel, hookimpl
from gemm_nvidia_common import NvidiaDevice, open_nvidia, sources_digest
from gemm_nvidia_sm80.candidates import configs, geometry_for
from gemm_nvidia_sm80.config import Config
from gemm_nvidia_sm80.geometry import lowered_for
from gemm_nvidia_sm80.launches import KERNELS, kernel_name, launches
from gemm_nvidia_sm80.variants import VARIANTS, variants_of

_OLDEST, _OLDEST_WITH_FP8 = (8, 0), (8, 9)
_FLOATS = (DType.fp16, DType.bf16, DType.fp32)
#: How much longer the emulator takes over a product here than with wgmma: on the tensor cores, and without.
_EMULATION_COSTS = {True: 3, False: 8}


class Sm80(Backend):
    name = "sm80"
    contract = 1
    description = "NVIDIA Ampere, Ada and later: cp.async and mma.sync, FP32 and FP64"
    aliases = ("ampere", "ada", "sm86", "sm89", "sm120")
    device_kinds = ("cuda", "emulator")
    priority = 80
    evidence = "other hardware"
    capabilities = Capabilities(
        dtypes={
            **dict.fromkeys((*_FLOATS, DType.e4m3, DType.e5m2), _FLOATS),
            DType.int8: (DType.int32, *_FLOATS),
            DType.fp64: (DType.fp64, *_FLOATS),
        },
        features=frozenset(
            {"c", "bias", "scale", "relu", "gelu", "gelu_tanh", "silu", "mixed_fp8", "tf32", "fast"}
        ),
        batch_axes=2,
    )
    config_type = Config
    variants = VARIANTS

    def open(self, device: str) -> Device:
        opened = open_nvidia(device, _OLDEST_WITH_FP8)
        if opened.card.capability < _OLDEST:
            major, minor = opened.card.capability
            raise Unsupported(
                f"sm80 needs sm_80 or later, and {device} ({opened.description}) is sm_{major}{minor}"
            )
        return opened

    def is_native(self, device: Device) -> bool:
        """Any card but Hopper, which has been its stand-in."""
        return not device.emulated and cast(NvidiaDevice, device).card.capability[0] != 9

    def capabilities_on(self, device: Device) -> Capabilities:
        if cast(NvidiaDevice, device).card.capability >= _OLDEST_WITH_FP8:
            return self.capabilities
        dtypes = {dtype: outputs for dtype, outputs in self.capabilities.dtypes.items() if not dtype.is_fp8}
        return replace(
            self.capabilities, dtypes=dtypes, features=self.capabilities.features - {"mixed_fp8", "fast"}
        )

    def configs(self, spec: Spec, device: Device, fixed: Mapping[str, Any]) -> list[Config]:
        card = cast(NvidiaDevice, device).card
        if spec.a.dtype not in self.capabilities_on(device).dtypes:
            raise Unsupported(f"FP8 needs sm_89 or later, which {device.description} is not; convert to bf16")
        return configs(spec, card, fixed)

    def build(self, spec: Spec, config: Config, device: Device) -> Kernel:
        gpu = cast(NvidiaDevice, device)
        geometry = geometry_for(spec, gpu.card, vars(config))
        if device.emulated:
            from gemm_nvidia_common.emulated import check_emulable

            check_emulable(spec, _EMULATION_COSTS[geometry.traits.on_tensor_cores])
        lowered = lowered_for(spec, config.parts, config.repack)
        return Kernel(
            kernel_name(lowered.product.spec, geometry) if spec.k else "sm80_finish",
            gpu.prepare(launches(spec, lowered, geometry)),
            variants_of(spec, lowered, geometry),
            lowered.scratch_bytes,
        )

    def fingerprint(self) -> str:
        return hashlib.sha256((super().fingerprint() + sources_digest(KERNELS)).encode()).hexdigest()


@hookimpl
def gemm_backends() -> list[Backend]:
    return [Sm80()]
