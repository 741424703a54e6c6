"""The Blackwell backend: tcgen05, tensor memory and cluster launch control, for the B200 and B300."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

from gemm import DType, Spec, Unsupported
from gemm.contract import Backend, Capabilities, Device, Kernel, hookimpl
from gemm_nvidia_common import NvidiaDevice, open_nvidia, sources_digest
from gemm_nvidia_sm100.candidates import configs
from gemm_nvidia_sm100.config import Config
from gemm_nvidia_sm100.geometry import Geometry
from gemm_nvidia_sm100.launches import KERNELS, kernel_name, launches
from gemm_nvidia_sm100.variants import VARIANTS, variants_of

_B200 = (10, 0)
_FLOATS = (DType.fp16, DType.bf16, DType.fp32)


class Sm100(Backend):
    name = "sm100"
    contract = 1
    description = "NVIDIA Blackwell: tcgen05 in pairs of blocks"
    aliases = ("sm100a", "sm103", "blackwell")
    device_kinds = ("cuda", "emulator")
    priority = 100
    evidence = "emulated"
    capabilities = Capabilities(
        dtypes={
            **dict.fromkeys((*_FLOATS, DType.e4m3, DType.e5m2), _FLOATS),
            DType.int8: (DType.int32, *_FLOATS),
        },
        features=frozenset(
            {"c", "bias", "scale", "relu", "gelu", "gelu_tanh", "silu", "mixed_fp8", "tf32", "fast"}
        ),
        batch_axes=2,
    )
    config_type = Config
    variants = VARIANTS

    def open(self, device: str) -> Device:
        opened = open_nvidia(device, _B200)
        major, minor = opened.card.capability
        if major != _B200[0]:
            raise Unsupported(
                f"sm100 needs a B200 or B300, and {device} ({opened.description}) is sm_{major}{minor}"
            )
        return opened

    def capabilities_on(self, device: Device) -> Capabilities:
        if cast(NvidiaDevice, device).card.capability == _B200:
            return self.capabilities
        dtypes = {
            dtype: outputs for dtype, outputs in self.capabilities.dtypes.items() if not dtype.is_integer
        }
        return replace(self.capabilities, dtypes=dtypes)

    def configs(self, spec: Spec, device: Device, fixed: Mapping[str, Any]) -> list[Config]:
        if spec.a.dtype is DType.fp32 and spec.precision != "tf32":
            raise Unsupported(
                'sm100 multiplies fp32 only as TF32; pass precision="tf32", or use backend sm80'
            )
        if spec.a.dtype not in self.capabilities_on(device).dtypes:
            raise Unsupported(
                f"{device.description} has no tcgen05 instruction for int8; backend sm80 takes it"
            )
        return configs(spec, cast(NvidiaDevice, device), fixed)

    def build(self, spec: Spec, config: Config, device: Device) -> Kernel:
        if device.emulated:
            from gemm_nvidia_common.emulated import check_emulable

            check_emulable(spec)
        gpu = cast(NvidiaDevice, device)
        geometry = Geometry.of(spec, gpu.card, vars(config))
        return Kernel(
            kernel_name(geometry) if spec.k else "sm100_finish",
            gpu.prepare(launches(spec, geometry)),
            variants_of(geometry),
            geometry.lowered.scratch_bytes,
        )

    def fingerprint(self) -> str:
        return hashlib.sha256((super().fingerprint() + sources_digest(KERNELS)).encode()).hexdigest()


@hookimpl
def gemm_backends() -> list[Backend]:
    return [Sm100()]
