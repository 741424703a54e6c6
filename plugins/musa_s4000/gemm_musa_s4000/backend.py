"""The backend for the MTT S4000."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from typing import Any, cast

from gemm import DType, Spec, Unsupported
from gemm.contract import Backend, Capabilities, Device, Kernel
from gemm_musa_s4000.config import Config, check, configs
from gemm_musa_s4000.device import MusaDevice, open_musa
from gemm_musa_s4000.launches import KERNELS, STAND_IN, launch_for, through_stand_in
from gemm_musa_s4000.pymusa import compiler
from gemm_musa_s4000.variants import VARIANTS, variants_of
from gemm_nvidia_common import NvidiaDevice, open_cuda, sources_digest

_FLOATS = (DType.fp16, DType.bf16, DType.fp32)
#: The stand-in needs mma.sync and cp.async.
_STAND_IN_CAPABILITY = (8, 0)
#: So few that a product small enough to emulate still takes the largest tile.
_EMULATED_PROCESSORS = 2
#: How much longer the emulator takes over a product here than with wgmma.
_EMULATION_COST = 40


class Musa(Backend):
    name = "musa"
    contract = 1
    description = "Moore Threads MTT S4000: 128-thread warps and the 32×32×16 MMA"
    aliases = ("s4000", "mp22")
    device_kinds = ("musa", "emulator", "cuda")
    priority = 10
    evidence = "other hardware"
    capabilities = Capabilities(
        dtypes=dict.fromkeys((DType.fp16, DType.bf16), _FLOATS),
        features=frozenset({"c", "bias", "scale", "relu", "gelu", "gelu_tanh", "silu"}),
        batch_axes=2,
    )
    config_type = Config
    variants = VARIANTS

    def open(self, device: str) -> Device:
        if device == "emulator":
            from gemm_nvidia_common.emulated import open_emulator

            return open_emulator(_STAND_IN_CAPABILITY, _EMULATED_PROCESSORS)
        if device.startswith("cuda"):
            if (gpu := open_cuda(device)).card.capability < _STAND_IN_CAPABILITY:
                raise Unsupported(f"the stand-in for an S4000 needs sm_80 or later, and {device} is older")
            return gpu
        opened = open_musa(device)
        compiler.find_mcc()
        return opened

    def is_native(self, device: Device) -> bool:
        return isinstance(device, MusaDevice)

    def configs(self, spec: Spec, device: Device, fixed: Mapping[str, Any]) -> list[Config]:
        if isinstance(device, MusaDevice):
            return configs(spec, device.processors, fixed)
        return configs(spec, cast(NvidiaDevice, device).card.sm_count, fixed)

    def build(self, spec: Spec, config: Config, device: Device) -> Kernel:
        check(config, spec)
        launch = launch_for(spec, config)
        if isinstance(device, MusaDevice):
            from gemm_musa_s4000.tuned_build import checked_options

            options = checked_options(spec, config, launch.program, device) if config.tuned else ()
            return Kernel(launch.program.entry, device.prepare(launch, options), variants_of(spec, config))
        if device.emulated:
            from gemm_nvidia_common.emulated import check_emulable

            check_emulable(spec, _EMULATION_COST)
        gpu = cast(NvidiaDevice, device)
        launch = through_stand_in(launch, gpu.card)
        return Kernel(launch.program.entry, gpu.prepare([launch]), variants_of(spec, config))

    def fingerprint(self) -> str:
        return hashlib.sha256(
            (super().fingerprint() + sources_digest(KERNELS, STAND_IN)).encode()
        ).hexdigest()
