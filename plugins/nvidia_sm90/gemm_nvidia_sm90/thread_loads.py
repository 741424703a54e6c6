"""The host's side of `thread_loads.cuh`."""

from __future__ import annotations

from pathlib import Path

from gemm import Operand
from gemm_kit import Address, Struct, StructType, batch_axes, check_count

_ROWS = StructType(Path(__file__).parent / "kernels" / "arguments.cuh", "Rows")


def rows_argument(by_k: Operand, k_major: bool, address: Address) -> Struct:
    """A `Rows`, for A or for B transposed."""
    layout, itemsize = by_k.layout, by_k.dtype.itemsize
    pitch = layout.pitch("r" if k_major else "c") or 0
    return _ROWS(
        data=address,
        batch_bytes=[stride * itemsize for stride in batch_axes(layout.strides[:-2], 0)],
        pitch_bytes=check_count("a pitch, in bytes", pitch * itemsize),
        lines=layout.rows,
        depth=layout.columns,
    )
