"""The backend: what it declares, and its configurations, which are cuBLASLt's heuristics."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

from gemm import DType, Spec, Unsupported
from gemm.contract import Backend, Capabilities, Device, Kernel, Variant
from gemm_cublas.library import AlgorithmAttribute, Heuristic, library, version
from gemm_cublas.matmul import Matmul

if TYPE_CHECKING:
    from gemm_nvidia_common import CudaDevice

_FP8_OUTPUTS = (DType.bf16, DType.fp16, DType.fp32)


@dataclass(frozen=True)
class Config:
    #: A position in cuBLASLt's list of algorithms for the product. Most programs run the first.
    heuristic: int = 0


class Cublas(Backend):
    name = "cublas"
    aliases = ("cublaslt",)
    description = "NVIDIA's cuBLASLt, to race against"
    contract = 1
    device_kinds = ("cuda",)
    priority = None
    config_type = Config
    evidence = "hardware"
    capabilities = Capabilities(
        dtypes={
            DType.fp16: (DType.fp16, DType.fp32),
            DType.bf16: (DType.bf16, DType.fp32),
            DType.e4m3: _FP8_OUTPUTS,
            DType.e5m2: _FP8_OUTPUTS,
            DType.int8: (DType.int32,),
            DType.fp32: (DType.fp32,),
            DType.fp64: (DType.fp64,),
        },
        # cuBLASLt has a GELU too, but its tanh is too coarse for the error bound.
        features=frozenset({"c", "bias", "relu", "scale", "block_scale", "mixed_fp8", "tf32", "fast"}),
        batch_axes=1,
    )
    variants = (
        Variant("fp16", DType.fp16),
        Variant("bf16", DType.bf16),
        Variant("fp8", DType.e4m3),
        Variant("fast", DType.e4m3, precision="fast"),
        Variant("int8", DType.int8),
        Variant("tf32", DType.fp32, precision="tf32"),
        Variant("fp32", DType.fp32),
        Variant("fp64", DType.fp64),
    )

    def open(self, device: str) -> Device:
        from gemm_nvidia_common import open_cuda

        opened = open_cuda(device)
        library()
        return opened

    def configs(self, spec: Spec, device: Device, fixed: Mapping[str, Any]) -> Sequence[Config]:
        count = len(_matmul(spec, cast("CudaDevice", device)).heuristics)
        if "heuristic" not in fixed:
            return [Config(index) for index in range(count)]
        if not 0 <= fixed["heuristic"] < count:
            raise Unsupported(f"cublas has heuristics 0 to {count - 1} here, and no {fixed['heuristic']}")
        return [Config(**fixed)]

    def build(self, spec: Spec, config: Config, device: Device) -> Kernel:
        matmul = _matmul(spec, cast("CudaDevice", device))
        heuristic = matmul.heuristics[config.heuristic]
        variant = spec.precision or ("fp8" if spec.a.dtype.is_fp8 else spec.a.dtype.name)
        run = functools.partial(matmul.run, heuristic)
        return Kernel(_kernel_name(heuristic), run, frozenset({variant}), heuristic.workspace_bytes)

    def fingerprint(self) -> str:
        """The kernels, and the order of the heuristics, are those of the library's release."""
        return hashlib.sha256(f"{super().fingerprint()} {version()}".encode()).hexdigest()


_matmul = functools.lru_cache(maxsize=256)(Matmul)


def _kernel_name(heuristic: Heuristic) -> str:
    """cuBLASLt does not tell a kernel's name, but these numbers identify it."""
    algorithm, tile, splits = map(heuristic.setting, AlgorithmAttribute)
    return f"cublaslt_algo{algorithm}_tile{tile}" + (f"_split{splits}" if splits > 1 else "")
