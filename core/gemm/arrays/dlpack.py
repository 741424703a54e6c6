"""Reading and writing DLPack's capsules. The structs follow `dlpack.h`, version 1."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemm.contract import Description
from gemm.dtypes import DType
from gemm.errors import InvalidInput, Unsupported
from gemm.layout import Layout
from gemm.spec import Operand

#: The stream that every CUDA context starts with, under the number that DLPack and the driver both give it.
LEGACY_STREAM = 1

_VERSION = (1, 1)
_CPU, _CUDA, _CUDA_PINNED, _CUDA_MANAGED = 1, 2, 3, 13
#: Pinned memory is the host's, and managed memory its GPU's.
_KINDS = {_CPU: "cpu", _CUDA: "cuda", _CUDA_PINNED: "cpu", _CUDA_MANAGED: "cuda"}
_READ_ONLY, _COPIED = 1, 2
#: `DLDataTypeCode`, which names a type together with its bits.
_CODES = {
    **dict.fromkeys((DType.int8, DType.int32, DType.int64), 0),
    **dict.fromkeys((DType.fp16, DType.fp32, DType.fp64), 2),
    DType.uint8: 1,
    DType.bf16: 4,
    DType.e4m3: 10,
    DType.e5m2: 12,
    DType.e8m0: 14,
}
_DTYPES = {(code, dtype.bits, 1): dtype for dtype, code in _CODES.items()}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def read(array: Any) -> tuple[int, Description]:
    """The address and description of a producer's array. On a GPU, `LEGACY_STREAM` now waits for its data.

    The capsule is dropped unconsumed, so it is the array that keeps the memory alive.
    """
    try:
        kind, _ = array.__dlpack_device__()
        if kind not in _KINDS:
            raise Unsupported(f"it is on a DLPack device of type {int(kind)}; gemm takes the CPU and CUDA")
        stream = LEGACY_STREAM if _KINDS[kind] == "cuda" else None
        try:
            capsule = array.__dlpack__(stream=stream, max_version=_VERSION)
        except TypeError:  # a producer from before version 1
            capsule = array.__dlpack__(stream=stream)
    except (BufferError, RuntimeError, ValueError) as error:
        raise InvalidInput(f"it cannot be exported through DLPack: {error}") from None
    tensor, flags = _opened(capsule)
    if flags & _COPIED:
        raise Unsupported(
            "its library exports only a copy of it; convert it to a NumPy, PyTorch or CuPy array"
        )
    if (dtype := _DTYPES.get((tensor.code, tensor.bits, tensor.lanes))) is None:
        name = getattr(array, "dtype", f"DLPack's type {tensor.code} of {tensor.bits} bits")
        raise InvalidInput(f"gemm does not take {name}")
    address = tensor.data + tensor.byte_offset
    shape = tuple(tensor.shape[: tensor.ndim] if tensor.ndim else ())
    if address % dtype.itemsize:
        raise InvalidInput("it is not aligned to its own elements")
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else Layout.dense(shape).strides
    return address, Description(
        Operand(dtype, Layout(shape, strides, address)), device_name_of(array), not flags & _READ_ONLY
    )


def address_of(array: Any) -> int:
    """For an array whose description is known, and whose data needs no wait."""
    capsule = array.__dlpack__()
    tensor, _ = _opened(capsule)
    return int(tensor.data + tensor.byte_offset)


def device_name_of(array: Any) -> str:
    kind, index = array.__dlpack_device__()
    return "cpu" if _KINDS[kind] == "cpu" else f"cuda:{index}"


def host_view(array: Any) -> NDArray[Any] | None:
    """A producer's array, if it is on the CPU and NumPy can take it."""
    try:
        return np.from_dlpack(array) if array.__dlpack_device__()[0] == _CPU else None
    except (AttributeError, BufferError, RuntimeError, TypeError, ValueError):
        return None


def device_of(name: str) -> tuple[int, int]:
    kind, _, index = name.partition(":")
    if kind not in ("cpu", "emulator", "cuda"):
        raise BufferError(f"DLPack has no code for {name}")
    return (_CUDA, int(index)) if kind == "cuda" else (_CPU, 0)


class _Owned:
    """Memory that NumPy describes and never reads, and whatever keeps it alive."""

    def __init__(self, operand: Operand, address: int, owner: object) -> None:
        words = operand.view(address).view(f"u{operand.dtype.itemsize}")
        self.__array_interface__, self._owners = words.__array_interface__, (owner, words)


def export(operand: Operand, address: int, device: str, owner: object, max_version: Any) -> Any:
    """A capsule that keeps `owner` alive. NumPy makes it, since its deleter must be written in C."""
    words = np.asarray(_Owned(operand, address, owner))
    try:
        capsule = words.__dlpack__(max_version=max_version)
    except TypeError:  # NumPy before 2.1
        capsule = words.__dlpack__()
    tensor, _ = _opened(capsule)
    tensor.code, (tensor.device_type, tensor.device_id) = _CODES[operand.dtype], device_of(device)
    if not operand.layout.size:
        tensor.data = 0
    return capsule


def _opened(capsule: Any) -> tuple[_Tensor, int]:
    """The tensor, which lives as long as the capsule, and its flags."""
    name = _name_of(capsule) if type(capsule).__name__ == "PyCapsule" else None
    if name == b"dltensor":
        return _Tensor.from_address(_pointer_in(capsule, name)), 0
    if name != b"dltensor_versioned":
        raise InvalidInput(f"its __dlpack__ gave {capsule!r}, and not a fresh DLPack capsule")
    managed = _Versioned.from_address(_pointer_in(capsule, name))
    if managed.major != _VERSION[0]:
        raise Unsupported(f"it has DLPack version {managed.major}, and gemm reads version {_VERSION[0]}")
    return managed.tensor, managed.flags
