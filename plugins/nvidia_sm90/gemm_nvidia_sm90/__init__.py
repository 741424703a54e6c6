"""The Hopper backend: TMA, wgmma and clusters, for the H100 and H200."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any, cast

from gemm import DType, Spec, Unsupported
from gemm.contract import Backend, Capabilities, Device, Kernel, hookimpl
from gemm_nvidia_common import NvidiaDevice, open_nvidia, sources_digest
from gemm_nvidia_common.lowering import lower
from gemm_nvidia_sm90.candidates import configs
from gemm_nvidia_sm90.config import Config
from gemm_nvidia_sm90.defaults import geometry_for
from gemm_nvidia_sm90.geometry import MAX_EXPERTS, SWIZZLE_BYTES
from gemm_nvidia_sm90.jobs import Jobs
from gemm_nvidia_sm90.launches import KERNELS, kernel_name, launches
from gemm_nvidia_sm90.variants import VARIANTS, variants_of

_CAPABILITY = (9, 0)
_FLOATS = (DType.fp16, DType.bf16, DType.fp32)


class Sm90(Backend):
    name = "sm90"
    contract = 1
    description = "NVIDIA Hopper: TMA and wgmma"
    aliases = ("sm90a", "hopper")
    device_kinds = ("cuda", "emulator")
    priority = 90
    evidence = "hardware"
    capabilities = Capabilities(
        dtypes={
            **dict.fromkeys((*_FLOATS, DType.e4m3, DType.e5m2), _FLOATS),
            DType.int8: (DType.int32, *_FLOATS),
        },
        features=frozenset(
            {"c", "bias", "scale", "relu", "gelu", "gelu_tanh", "silu", "mixed_fp8", "tf32", "fast"}
            | {"block_scale", "grouped", "batch_invariant"}
        ),
        batch_axes=2,
    )
    config_type = Config
    variants = VARIANTS

    def open(self, device: str) -> Device:
        opened = open_nvidia(device, _CAPABILITY)
        if opened.card.capability != _CAPABILITY:
            major, minor = opened.card.capability
            raise Unsupported(
                f"sm90 needs a Hopper GPU, and {device} ({opened.description}) is sm_{major}{minor}"
            )
        return opened

    def configs(self, spec: Spec, device: Device, fixed: Mapping[str, Any]) -> Sequence[Config]:
        if spec.a.dtype is DType.fp32 and spec.precision != "tf32":
            raise Unsupported('sm90 multiplies fp32 only as TF32; pass precision="tf32" to allow that')
        depths = [block[axis] for block, axis in ((spec.block_a, 1), (spec.block_b, 0)) if block]
        if depths and (not spec.a.dtype.is_fp8 or any(depth % SWIZZLE_BYTES for depth in depths)):
            raise Unsupported(
                "sm90 takes block scales only with FP8, and with blocks that span a multiple of 128 along K, "
                "such as (1, 128) on a and (128, 128) on b"
            )
        if spec.offsets and spec.batch[0] > MAX_EXPERTS:
            raise Unsupported(f"sm90 takes up to {MAX_EXPERTS:,} groups in one call, not {spec.batch[0]:,}")
        return configs(spec, cast(NvidiaDevice, device), fixed)

    def build(self, spec: Spec, config: Config, device: Device) -> Kernel:
        if device.emulated:
            from gemm_nvidia_common.emulated import check_emulable

            check_emulable(spec)
        gpu = cast(NvidiaDevice, device)
        geometry = geometry_for(spec, gpu, vars(config))
        lowered = lower(spec, config.swap, config.parts, config.repack)
        jobs = Jobs.of(lowered.product.spec, geometry, gpu)
        return Kernel(
            kernel_name(geometry) if spec.k else "sm90_finish",
            gpu.prepare(launches(spec, lowered, geometry, jobs)),
            variants_of(spec, lowered, geometry),
            lowered.scratch_bytes + jobs.scratch_bytes,
        )

    def fingerprint(self) -> str:
        return hashlib.sha256((super().fingerprint() + sources_digest(KERNELS)).encode()).hexdigest()


@hookimpl
def gemm_backends() -> list[Backend]:
    return [Sm90()]
