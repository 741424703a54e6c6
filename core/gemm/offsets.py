"""Reading the offsets of a grouped product."""

from __future__ import annotations

import numbers
import reprlib
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemm.arrays import is_tensor
from gemm.arrays.device_array import DeviceArray
from gemm.arrays.dlpack import host_view
from gemm.errors import InvalidInput


def read_offsets(offsets: Any, a: Any) -> Any:
    """Them as int32. Those on the host are checked; reading those on a GPU would stall it."""
    if offsets is None:
        return None
    if isinstance(offsets, (list, tuple)):
        if not all(isinstance(end, numbers.Integral) for end in offsets):
            raise InvalidInput(f"offsets must be integers, not {reprlib.repr(offsets)}")
        ends = np.array([min(max(end, -(2**62)), 2**62) for end in map(int, offsets)], np.int64)
        return _beside(a, read_offsets(ends, a))
    if isinstance(offsets, np.ndarray):
        _check(offsets, a)
        return offsets.astype(np.int32, copy=False)
    is_wide = str(getattr(offsets, "dtype", "")).endswith("int64")
    if not is_tensor(offsets):
        if not isinstance(offsets, DeviceArray) and (ends_on_host := host_view(offsets)) is not None:
            _check(ends_on_host, a)
        return offsets.astype(np.int32) if is_wide and hasattr(offsets, "astype") else offsets
    if offsets.is_cpu and not offsets.is_floating_point():
        _check(np.array(offsets.tolist(), np.int64), a)
    return offsets.int() if is_wide else offsets


def _beside(a: Any, ends: NDArray[np.int32]) -> Any:
    """As the same kind of array as `a`, on its device."""
    if is_tensor(a):
        return sys.modules["torch"].from_numpy(ends).to(a.device)
    if isinstance(a, DeviceArray):
        return DeviceArray.from_numpy(ends, a.device)
    if "cupy" in sys.modules and isinstance(a, sys.modules["cupy"].ndarray):
        with a.device:
            return sys.modules["cupy"].asarray(ends)
    if not isinstance(a, np.ndarray) and hasattr(a, "__array_namespace__"):
        return a.__array_namespace__().asarray(ends, device=a.device)
    return ends


def _check(ends: NDArray[Any], a: Any) -> None:
    if ends.dtype.kind not in "iu":
        raise InvalidInput(f"offsets must be integers, not {ends.dtype}")
    shape: tuple[int, ...] = getattr(a, "shape", ())
    if ends.ndim != 1 or len(shape) != 2:  # the check of shapes says more
        return
    starts = np.concatenate([np.zeros(1, ends.dtype), ends[:-1]])
    for group in np.flatnonzero((ends < starts) | (ends > shape[0]))[:1]:
        raise InvalidInput(
            f"offsets[{group}] is {ends[group]}, and must be from {starts[group]} to M = {shape[0]}; "
            "an offset is where its group's rows end, so take the running total of the groups' sizes"
        )


def row_ranges(offsets: NDArray[Any], rows: int) -> list[slice]:
    """Each group's rows, and last the rows that are in none, as `Spec` defines them for any offsets."""
    ends = np.maximum.accumulate(np.clip(offsets.reshape(-1), 0, rows)).tolist()
    return list(map(slice, [0, *ends], [*ends, rows]))
