"""muBLAS as a backend, to race against. It is never chosen automatically.

Its signature and constants rest on little evidence. A benchmark verifies the peer's output too.
"""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Mapping
from ctypes import POINTER, byref, c_float, c_int, c_void_p
from dataclasses import dataclass
from typing import Any, Literal, cast

from gemm import DeviceError, DType, Operand, Spec, Unsupported
from gemm.contract import Backend, Capabilities, Device, Kernel, Operands, Variant
from gemm_musa_s4000.device import MusaDevice, open_musa
from gemm_musa_s4000.pymusa.library import load

_AS_IT_IS, _TRANSPOSED = 111, 112
_TYPES = {DType.fp32: 0, DType.fp16: 2, DType.bf16: 14}
_COMPUTE_FP32 = 68
_ALGORITHMS = {"tensor": 1, "default": 0}
_MOST = 2**31 - 1

#: An address, a type and a pitch.
_MATRIX = (c_void_p, c_int, c_int)
_GEMM_ARGUMENTS = (
    c_void_p,  # the handle
    *(c_int,) * 5,  # the orders of A and B, then M, N and K
    *(POINTER(c_float), *_MATRIX, *_MATRIX),  # alpha, A and B
    *(POINTER(c_float), *_MATRIX),  # beta and C
    *(c_int, c_int),  # the type of the sums, and the algorithm
)


@dataclass(frozen=True)
class Config:
    algorithm: Literal["tensor", "default"]


class _Library:
    """One handle, whose stream is set under a lock for each call."""

    def __init__(self, library: ctypes.CDLL, device: MusaDevice) -> None:
        self._library, self._device, self._lock = library, device, threading.Lock()
        library.mublasGemmEx.argtypes = _GEMM_ARGUMENTS
        library.mublasSetStream.argtypes = (c_void_p, c_void_p)
        self._handle = c_void_p()
        create = "mublasCreate_v2" if hasattr(library, "mublasCreate_v2") else "mublasCreate"
        with device.context:
            self._call(create, byref(self._handle))

    def multiply(self, stream: int, *arguments: object) -> None:
        with self._lock, self._device.context:
            self._call("mublasSetStream", self._handle, stream)
            self._call("mublasGemmEx", self._handle, *arguments)

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._library, name)(*arguments):
            raise DeviceError(f"{name} failed with status {status}")


def _found() -> ctypes.CDLL:
    if (library := load("mublas")) is None:
        raise Unsupported(
            "muBLAS is not installed (libmublas.so was not found; MUSA_HOME names the SDK's folder)"
        )
    return library


@functools.cache
def _started(device: MusaDevice) -> _Library:
    return _Library(_found(), device)


class Mublas(Backend):
    name = "mublas"
    contract = 1
    description = "Moore Threads muBLAS, to race against"
    device_kinds = ("musa",)
    capabilities = Capabilities({dtype: (dtype, DType.fp32) for dtype in (DType.fp16, DType.bf16)})
    config_type = Config
    variants = tuple(Variant(name, DType.fp16, config={"algorithm": name}) for name in _ALGORITHMS)

    def open(self, device: str) -> Device:
        opened = open_musa(device)
        _found()
        return opened

    def configs(self, spec: Spec, device: Device, fixed: Mapping[str, Any]) -> list[Config]:
        if not spec.k or max(spec.m, spec.n, spec.k) > _MOST:
            raise Unsupported("mublas takes sizes from 1 to 2^31 - 1")
        if _column_major(spec.d, "out")[0] != _AS_IT_IS:
            raise Unsupported("mublas takes only a row-major out")
        return [Config(**fixed)] if fixed else [Config("tensor"), Config("default")]

    def build(self, spec: Spec, config: Config, device: Device) -> Kernel:
        """The library is column-major, so it is asked for Dᵀ = Bᵀ @ Aᵀ."""
        (a_order, a_pitch), (b_order, b_pitch) = _column_major(spec.a, "a"), _column_major(spec.b, "b")
        _, d_pitch = _column_major(spec.d, "out")
        kind, library = _TYPES[spec.a.dtype], _started(cast(MusaDevice, device))
        shape = (b_order, a_order, spec.n, spec.m, spec.k)
        how = (_COMPUTE_FP32, _ALGORITHMS[config.algorithm])

        def run(operands: Operands, stream: int) -> None:
            inputs = (operands.b, kind, b_pitch, operands.a, kind, a_pitch)
            output = (operands.d, _TYPES[spec.d.dtype], d_pitch)
            library.multiply(stream, *shape, c_float(operands.alpha), *inputs, c_float(0), *output, *how)

        return Kernel("mublasGemmEx", run, frozenset({config.algorithm}))


def _column_major(operand: Operand, name: str) -> tuple[int, int]:
    """How the library must take an operand in order to see its transpose, and its leading dimension."""
    order = operand.layout.order
    if order is None or (pitch := operand.layout.pitch(order) or 0) > _MOST:
        raise Unsupported(f"mublas takes {name} only row- or column-major, with a pitch below 2^31")
    return _AS_IT_IS if order == "r" else _TRANSPOSED, pitch
