"""Matrix multiplication: a small verified core, and tuned kernels as plugins.

Plugin authors also use `gemm.contract`.
"""

from typing import TYPE_CHECKING

from gemm.api import Plan, grouped_matmul, matmul, plan
from gemm.arrays.device_array import DeviceArray
from gemm.dtypes import DType
from gemm.errors import DeviceError, GemmError, InvalidInput, OutOfMemory, Unsupported
from gemm.layout import Layout
from gemm.problem import Scale
from gemm.quantization import quantize
from gemm.registry import BackendInfo, backends
from gemm.spec import Operand, Spec
from gemm.verification import Verdict, verify
from gemm.warming import warm

if TYPE_CHECKING:
    from gemm import torch as torch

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
    "Plan",
    "Scale",
    "Spec",
    "Unsupported",
    "Verdict",
    "backends",
    "grouped_matmul",
    "matmul",
    "plan",
    "quantize",
    "verify",
    "warm",
]


def __getattr__(name: str) -> object:
    """`gemm.torch` imports PyTorch, so it is loaded at its first use."""
    if name != "torch":
        raise AttributeError(f"module 'gemm' has no attribute {name!r}")
    import gemm.torch as module

    return module
