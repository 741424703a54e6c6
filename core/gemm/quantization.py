"""Making block-scaled FP8 operands."""

from __future__ import annotations

import sys
from typing import Any, TypeVar

import numpy as np

from gemm.codec.encoding import checked_source
from gemm.codec.scaling import scaled
from gemm.dtypes import DType
from gemm.errors import InvalidInput, Unsupported
from gemm.formats import Block, Scale
from gemm.runtime.libraries import library_of
from gemm.torch_plugin import is_tensor

Array = TypeVar("Array")


def quantize(x: Array, block: Block = (1, 128), dtype: object = "e4m3") -> tuple[Array, Scale]:
    """`x` in FP8, and the scales that restore it: one for each `block` of its last two axes.

    Use blocks of (1, 128) for `a`, and (128, 128) for `b`. A block's largest finite magnitude becomes the
    type's largest. The values keep the order that `x` has in memory, and the scales get the one that kernels
    read fastest. A tensor on a GPU is quantised by a kernel, to the same bits as on the host.
    There is no gradient, so a tensor that needs one is refused.
    """
    block, target = Scale(None, block).block, DType.parse(dtype)
    if not target.is_fp8:
        raise InvalidInput(f"quantize makes e4m3 or e5m2, not {target}")
    library = _library(x)
    matrices: Any = np.asarray(x) if library is np else x  # a numpy.matrix could not be cut into blocks
    if is_tensor(x) and matrices.requires_grad and library.is_grad_enabled():
        raise Unsupported("quantize has no gradient; call it under torch.no_grad(), or on a detached tensor")
    checked_source("quantize", matrices)
    strides = matrices.stride() if is_tensor(x) else getattr(matrices, "strides", (1, 1))
    is_turned = bool(abs(strides[-2]) < abs(strides[-1]))
    values: Any
    if is_tensor(x):
        from gemm.torch.quantizers import quantized

        values, scales = quantized(matrices, block, target, is_turned)
    else:
        values, scales = scaled(library, matrices, block, target, is_turned)
    return values, Scale(scales, block)


def _library(x: Any) -> Any:
    if is_tensor(x):
        from gemm.torch.tensors import check_memory

        check_memory(x, "x")
        return sys.modules["torch"]
    if isinstance(x, np.ndarray):
        library_of("x", x)  # which refuses a masked array
        return np
    if "jax" in sys.modules and isinstance(x, sys.modules["jax"].Array):
        return sys.modules["jax"].numpy
    raise Unsupported(f"quantize needs an array library with FP8: NumPy, PyTorch or JAX, not {type(x)}")
