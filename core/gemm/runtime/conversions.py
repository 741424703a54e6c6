"""Bringing a call's small arrays to the types that kernels read, in their own library."""

from __future__ import annotations

import math
import numbers
import reprlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemm.dtypes import DType
from gemm.errors import InvalidInput
from gemm.operands import POSITIONS, SLOTS
from gemm.packing import parse_packing
from gemm.runtime.call import SCALE_POSITIONS, Call, Options
from gemm.runtime.config import fixed_fields
from gemm.runtime.libraries import describe, library_of

#: The types besides fp32 in which checkpoints store scales, as the ends of their names. fp32 holds them all.
_NARROW_SCALES = ("float16", "fp16", "bf16", "e8m0fnu", "e8m0")
_A, _B, _OFFSETS, _ROWS = (POSITIONS[name] for name in ("a", "b", "offsets", "rows"))
_CONFIG, _PACKING_A, _PACKING_B = map(Options._fields.index, ("config", "packing_a", "packing_b"))


def convert(call: Call) -> None:
    """Leave it with scales in fp32, offsets in int32, and a config that can be looked up."""
    arrays = call.arrays
    for argument, position in SCALE_POSITIONS.items():
        if type(scale := arrays[position]) is float:
            arrays[position] = library_of("a", arrays[_A]).as_input(np.full(1, scale, np.float32), arrays[_A])
        elif scale is not None and is_narrow(_dtype_of(argument, scale)):
            arrays[position] = library_of(argument, scale).converted(scale, DType.fp32)
    if arrays[_OFFSETS] is not None:
        arrays[_OFFSETS] = read_offsets(call)
    if (config := call.key[_CONFIG]) is not None and not isinstance(config, str):
        call.key = (*call.key[:_CONFIG], fixed_fields(config), *call.key[_CONFIG + 1 :])


def is_narrow(dtype: Any) -> bool:
    return dtype.itemsize < 4 and str(dtype).endswith(_NARROW_SCALES)


def _dtype_of(argument: str, array: Any) -> Any:
    """The array's own is quick to read, and a DLPack producer need not have one."""
    dtype = getattr(array, "dtype", None)
    return dtype if hasattr(dtype, "itemsize") else describe(argument, array)[1].operand.dtype


def read_offsets(call: Call) -> Any:
    """The offsets as int32. Those on the host are checked; reading those on a GPU would stall it."""
    if isinstance(offsets := call.arrays[_OFFSETS], (list, tuple)):
        if not all(isinstance(end, numbers.Integral) for end in offsets):
            raise InvalidInput(f"offsets must be integers, not {reprlib.repr(offsets)}")
        # Python's integers may not fit in int64. One that is clamped here is still refused.
        ends = np.array([min(max(end, -(2**62)), 2**62) for end in map(int, offsets)], np.int64)
        return library_of("a", a := call.arrays[_A]).as_input(_as_int32(ends, call), a)
    return _as_int32(offsets, call)


def divided_axis(call: Call) -> tuple[str, int] | None:
    """The name and size of the axis that its offsets divide. None if the check of shapes will say more."""
    a, b = _shape(call, _A), _shape(call, _B)
    is_along_k = len(b) == 2 and not call.key[_PACKING_B]  # the bytes of packed matrices have an axis fewer
    if packing := call.key[_PACKING_A]:
        return ("M", _packed_rows(packing)) if len(a) == 1 and not is_along_k else None
    if len(a) != 2:
        return None
    if is_along_k:
        return "K", a[1]
    is_gathered = len(call.arrays) > _ROWS and call.arrays[_ROWS] is not None
    return "M", math.prod(_shape(call, _ROWS)) if is_gathered else a[0]


def _packed_rows(packing: str) -> int:
    return parse_packing(packing).rows


_packed_rows._dynamo_marked_constant = True  # type: ignore[attr-defined]  # a compiler keeps its answer


def _shape(call: Call, position: int) -> Any:
    array = call.arrays[position]
    return (
        array.shape if hasattr(array, "shape") else describe(SLOTS[position], array)[1].operand.layout.shape
    )


def _as_int32(offsets: Any, call: Call) -> Any:
    library = library_of("offsets", offsets)
    if (on_host := library.host_view(offsets)) is not None:
        _check(on_host, call)
    if isinstance(offsets, np.ndarray):
        is_other = offsets.dtype != np.int32
    else:
        is_other = str(_dtype_of("offsets", offsets)).rpartition(".")[2] == "int64"
    return library.converted(offsets, DType.int32) if is_other else offsets


def _check(ends: NDArray[Any], call: Call) -> None:
    if ends.dtype.kind not in "iu":
        raise InvalidInput(f"offsets must be integers, not {ends.dtype}")
    if ends.ndim != 1 or not (divided := divided_axis(call)):  # the check of shapes says more
        return
    axis, size = divided
    starts = np.concatenate([np.zeros(1, ends.dtype), ends[:-1]])
    for group in np.flatnonzero((ends < starts) | (ends > size))[:1]:
        raise InvalidInput(
            f"offsets[{group}] is {ends[group]}, and must be from {starts[group]} to {axis} = {size}; "
            "an offset is where its group ends, so take the running total of the groups' sizes"
        )
