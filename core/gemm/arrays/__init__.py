"""The plugin for NumPy, CuPy, JAX, any other DLPack producer, and `gemm.DeviceArray`."""

from __future__ import annotations

import sys

import numpy as np

from gemm.arrays.device_array import DEVICE_ARRAYS, DeviceArray
from gemm.arrays.dlpack_arrays import DLPACK, JAX
from gemm.arrays.numpy_arrays import NUMPY
from gemm.contract import ArrayLibrary, hookimpl
from gemm.errors import InvalidInput


@hookimpl
def gemm_arrays(array_type: type) -> ArrayLibrary | None:
    if issubclass(array_type, np.ndarray):
        if "numpy.ma" in sys.modules and issubclass(array_type, np.ma.MaskedArray):
            raise InvalidInput("gemm would ignore a masked array's mask; pass array.filled(0)")
        return NUMPY
    if issubclass(array_type, DeviceArray):
        return DEVICE_ARRAYS
    if "cupy" in sys.modules and issubclass(array_type, sys.modules["cupy"].ndarray):
        from gemm.arrays.cupy_arrays import CUPY

        return CUPY
    jax = sys.modules.get("jax")
    if jax and issubclass(array_type, jax.core.Tracer):
        from gemm.arrays.traced import TRACERS

        return TRACERS
    if jax and issubclass(array_type, jax.Array):
        return JAX
    return DLPACK if hasattr(array_type, "__dlpack__") and hasattr(array_type, "__dlpack_device__") else None
