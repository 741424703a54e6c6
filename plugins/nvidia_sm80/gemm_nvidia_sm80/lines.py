"""How a factor that is read in place lies in memory. A line is a row of A or a column of B."""

from __future__ import annotations

from gemm import Layout
from gemm_nvidia_sm80.geometry import VECTOR_BYTES


def is_k_major(lines: Layout) -> bool:
    """Whether elements lie closer together along K than across lines, which are the rows of `lines`."""
    line_stride, k_stride = map(abs, lines.strides[-2:])
    return lines.rows == 1 or (lines.columns > 1 and k_stride <= line_stride)


def is_in_vectors(layout: Layout, itemsize: int) -> bool:
    """Whether each row is whole, aligned runs of 16 bytes."""
    return layout.is_direct("r", itemsize) and layout.columns * itemsize % VECTOR_BYTES == 0
