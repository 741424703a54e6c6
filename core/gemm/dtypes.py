"""Element types, their spellings, and which output follows from which input."""

from __future__ import annotations

import enum
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from gemm.errors import InvalidInput


class DType(enum.Enum):
    """An element type. Its value is the name that NumPy and PyTorch use."""

    fp16 = "float16"
    bf16 = "bfloat16"
    e4m3 = "float8_e4m3fn"
    e5m2 = "float8_e5m2"
    e8m0 = "float8_e8m0fnu"
    int8 = "int8"
    int32 = "int32"
    int64 = "int64"
    fp32 = "float32"
    fp64 = "float64"
    #: The bytes of a packed matrix, and the elements that lie two to a byte there.
    uint8 = "uint8"
    uint4 = "uint4"
    e2m1 = "float4_e2m1fn"

    def __init__(self, long_name: str) -> None:
        self.numpy: np.dtype[Any] = np.dtype(getattr(ml_dtypes, long_name, long_name))
        self.itemsize: int = self.numpy.itemsize
        self.bits: int = 4 if self.name in ("uint4", "e2m1") else 8 * self.itemsize

    def __str__(self) -> str:
        return self.name

    __repr__ = __str__
    __hash__ = object.__hash__  # that of `Enum` runs in Python

    @property
    def is_fp8(self) -> bool:
        return self in (DType.e4m3, DType.e5m2)

    @property
    def is_integer(self) -> bool:
        return self in (DType.int8, DType.int32, DType.int64)

    @property
    def default_output(self) -> DType:
        """The type of a product of this type's operands, unless the caller asks for another."""
        if self.is_fp8 or self.bits == 4:
            return DType.bf16
        return DType.int32 if self is DType.int8 else self

    @classmethod
    def parse(cls, value: object) -> DType:
        """Read a name such as "bf16" or "bfloat16", or a NumPy, PyTorch or JAX dtype."""
        if isinstance(value, DType):
            return value
        if isinstance(value, type) and isinstance(own := getattr(value, "dtype", None), np.dtype):
            value = own  # as for jax.numpy.bfloat16
        if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
            value = np.dtype(value).name
        name = str(value).strip().removeprefix("torch.")
        try:
            return _SPELLINGS[name.lower().replace("-", "_")]
        except KeyError:
            known = ", ".join(dtype.name for dtype in INPUTS)
            raise InvalidInput(f"unknown dtype {name!r}; gemm multiplies {known}") from None


INPUTS = (DType.fp16, DType.bf16, DType.e4m3, DType.e5m2, DType.int8, DType.fp32, DType.fp64)
OUTPUTS = (DType.fp16, DType.bf16, DType.fp32, DType.fp64, DType.int32, DType.int64)


class NormalRange(NamedTuple):
    """The magnitudes that a floating type holds at its full precision."""

    least: float
    most: float

    def holds(self, value: float) -> bool:
        return self.least <= abs(value) <= self.most


FP32, FP64 = (NormalRange(float(f.tiny), float(f.max)) for f in (np.finfo(np.float32), np.finfo(np.float64)))

_SPELLINGS = {
    **{name: dtype for dtype in DType if dtype.bits >= 8 for name in (dtype.name, dtype.value)},
    **dict.fromkeys(("half", "f16"), DType.fp16),
    **dict.fromkeys(("float", "single", "f32"), DType.fp32),
    **dict.fromkeys(("double", "f64"), DType.fp64),
    **dict.fromkeys(("fp8", "e4m3fn", "fp8_e4m3"), DType.e4m3),
    "fp8_e5m2": DType.e5m2,
}
