"""The part of cuBLASLt's C interface that the backend uses. Names and values follow cublasLt.h."""

from __future__ import annotations

import ctypes
import enum
import functools
import weakref
from ctypes import POINTER, byref, c_char_p, c_float, c_int, c_int64, c_size_t, c_uint64, c_void_p
from typing import Any

from gemm import DeviceError, DType, OutOfMemory, Unsupported

#: cudaDataType
DATA_TYPES = {
    DType.fp32: 0,
    DType.fp64: 1,
    DType.fp16: 2,
    DType.int8: 3,
    DType.int32: 10,
    DType.bf16: 14,
    DType.e4m3: 28,
    DType.e5m2: 29,
}


class Status(enum.IntEnum):
    SUCCESS = 0
    ALLOC_FAILED = 3
    INVALID_VALUE = 7
    ARCH_MISMATCH = 8
    NOT_SUPPORTED = 15


class Compute(enum.IntEnum):
    FP32 = 68
    FP64 = 70
    INT32 = 72
    TF32 = 77


class Epilogue(enum.IntEnum):
    DEFAULT = 1
    RELU = 2
    BIAS = 4


class Reduction(enum.IntEnum):
    COMPUTE_TYPE = 2
    MASK = 7


class ScaleMode(enum.IntEnum):
    SCALAR = 0
    OUTER_VEC = 3
    VEC128 = 4
    BLK128X128 = 5


class LayoutAttribute(enum.IntEnum):
    BATCH_COUNT = 5
    STRIDED_BATCH_OFFSET = 6


class MatmulAttribute(enum.IntEnum):
    TRANSA = 3
    TRANSB = 4
    EPILOGUE = 7
    BIAS_POINTER = 8
    BIAS_BATCH_STRIDE = 10
    A_SCALE_POINTER = 17
    B_SCALE_POINTER = 18
    FAST_ACCUM = 25
    A_SCALE_MODE = 31
    B_SCALE_MODE = 32


class PreferenceAttribute(enum.IntEnum):
    MAX_WORKSPACE_BYTES = 1
    REDUCTION_SCHEME_MASK = 3
    MIN_ALIGNMENT_A_BYTES = 5
    MIN_ALIGNMENT_B_BYTES = 6
    MIN_ALIGNMENT_C_BYTES = 7
    MIN_ALIGNMENT_D_BYTES = 8


class AlgorithmAttribute(enum.IntEnum):
    ID = 0
    TILE_ID = 1
    SPLITK_NUM = 2


class Heuristic(ctypes.Structure):
    """cublasLtMatmulHeuristicResult_t"""

    _fields_ = (
        ("algorithm", c_uint64 * 8),
        ("workspace_bytes", c_size_t),
        ("state", c_int),
        ("waves", c_float),
        ("reserved", c_int * 4),
    )

    def setting(self, attribute: AlgorithmAttribute) -> int:
        value = c_int()
        call("MatmulAlgoConfigGetAttribute", self.algorithm, attribute, byref(value), 4, byref(c_size_t()))
        return value.value


_CREATED = POINTER(c_void_p)
_SET_ATTRIBUTE = (c_void_p, c_int, c_void_p, c_size_t)

#: The arguments of each function, without its prefix "cublasLt". Each returns a status.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "Create": (_CREATED,),
    "MatrixLayoutCreate": (_CREATED, c_int, c_uint64, c_uint64, c_int64),
    "MatrixLayoutSetAttribute": _SET_ATTRIBUTE,
    "MatrixLayoutDestroy": (c_void_p,),
    "MatmulDescCreate": (_CREATED, c_int, c_int),
    "MatmulDescSetAttribute": _SET_ATTRIBUTE,
    "MatmulDescDestroy": (c_void_p,),
    "MatmulPreferenceCreate": (_CREATED,),
    "MatmulPreferenceSetAttribute": _SET_ATTRIBUTE,
    "MatmulPreferenceDestroy": (c_void_p,),
    "MatmulAlgoGetHeuristic": (*[c_void_p] * 7, c_int, POINTER(Heuristic), POINTER(c_int)),
    "MatmulAlgoConfigGetAttribute": (*_SET_ATTRIBUTE, POINTER(c_size_t)),
    "Matmul": (*[c_void_p] * 14, c_size_t, c_void_p),
}


@functools.cache
def library() -> ctypes.CDLL:
    """cuBLASLt, or `Unsupported` with the way to get it."""
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        loaded = ctypes.CDLL(load_nvidia_dynamic_lib("cublasLt").abs_path)
    except (ImportError, OSError, RuntimeError) as error:
        raise Unsupported("cuBLASLt was not found; install it with: pip install nvidia-cublas") from error
    for name, arguments in _SIGNATURES.items():
        getattr(loaded, f"cublasLt{name}").argtypes = arguments
    loaded.cublasLtGetStatusName.restype = c_char_p
    loaded.cublasLtGetVersion.restype = c_size_t
    return loaded


def version() -> str:
    number = library().cublasLtGetVersion()
    return f"{number // 10000}.{number // 100 % 100}.{number % 100}"


def call(name: str, *arguments: object) -> None:
    """Call a function, and raise the error that its status stands for."""
    status = getattr(library(), f"cublasLt{name}")(*arguments)
    if status == Status.SUCCESS:
        return
    message = f"cublasLt{name} gave {library().cublasLtGetStatusName(status).decode()}"
    if status in (Status.NOT_SUPPORTED, Status.ARCH_MISMATCH, Status.INVALID_VALUE):
        raise Unsupported(message)
    raise (OutOfMemory if status == Status.ALLOC_FAILED else DeviceError)(message)


class Descriptor:
    """A MatrixLayout, MatmulDesc or MatmulPreference, which is destroyed when it is dropped."""

    def __init__(self, kind: str, *arguments: int) -> None:
        self._kind = kind
        self._as_parameter_ = c_void_p()  # what ctypes passes in this object's place
        call(f"{kind}Create", byref(self._as_parameter_), *arguments)
        weakref.finalize(self, call, f"{kind}Destroy", self._as_parameter_).atexit = False

    def set(self, attribute: int, value: Any) -> None:
        """`value` is a ctypes scalar of the attribute's own width."""
        call(f"{self._kind}SetAttribute", self, attribute, byref(value), ctypes.sizeof(value))
