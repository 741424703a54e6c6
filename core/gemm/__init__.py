"""Matrix multiplication: a small verified core, and tuned kernels as plugins.

Plugin authors also use `gemm.contract`.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gemm import torch as torch
    from gemm.api import grouped_matmul, matmul, plan, warm
    from gemm.arrays.device_array import DeviceArray
    from gemm.checkpoints import load_weight, save_weights
    from gemm.dtypes import DType
    from gemm.errors import DeviceError, GemmError, InvalidInput, OutOfMemory, Unsupported
    from gemm.formats import Scale
    from gemm.layout import Layout
    from gemm.packed import Packed, pack
    from gemm.quantization import quantize
    from gemm.runtime.built_plan import Plan
    from gemm.runtime.registry import BackendInfo, backends
    from gemm.spec import Operand, Spec
    from gemm.verification import Verdict, verify

__all__ = [
    "BackendInfo",
    "DType",
    "DeviceArray",
    "DeviceError",
    "GemmError",
    "InvalidInput",
    "Layout",
    "Operand",
    "OutOfMemory",
    "Packed",
    "Plan",
    "Scale",
    "Spec",
    "Unsupported",
    "Verdict",
    "backends",
    "grouped_matmul",
    "load_weight",
    "matmul",
    "pack",
    "plan",
    "quantize",
    "save_weights",
    "verify",
    "warm",
]

#: Each module is imported at the first use of one of its names, which keeps `import gemm` quick.
_NAMES = {
    "api": ("grouped_matmul", "matmul", "plan", "warm"),
    "arrays.device_array": ("DeviceArray",),
    "checkpoints": ("load_weight", "save_weights"),
    "dtypes": ("DType",),
    "errors": ("DeviceError", "GemmError", "InvalidInput", "OutOfMemory", "Unsupported"),
    "formats": ("Scale",),
    "layout": ("Layout",),
    "packed": ("Packed", "pack"),
    "quantization": ("quantize",),
    "runtime.built_plan": ("Plan",),
    "runtime.registry": ("BackendInfo", "backends"),
    "spec": ("Operand", "Spec"),
    "verification": ("Verdict", "verify"),
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names}
_PUBLIC_MODULES = (
    "contract",
    "diagnostics",
    "epilogue",
    "host",
    "layout",
    "native",
    "spec",
    "torch",
    "verification",
)

if not TYPE_CHECKING:  # or else a type checker would accept any name

    def __getattr__(name: str) -> object:
        if name in _PUBLIC_MODULES:
            return importlib.import_module(f"gemm.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'gemm' has no attribute {name!r}")
        globals()[name] = value = getattr(importlib.import_module(f"gemm.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return list(__all__)
