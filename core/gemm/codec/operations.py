"""The few operations that NumPy and PyTorch spell differently."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from gemm.dtypes import DType


def namespace(x: Any) -> Any:
    return np if isinstance(x, np.ndarray) else sys.modules["torch"]


def copied(x: Any) -> Any:
    return x.copy() if isinstance(x, np.ndarray) else x.clone()


def cast(x: Any, dtype: DType) -> Any:
    if isinstance(x, np.ndarray):
        return x.astype(dtype.numpy, copy=False)
    return x.to(getattr(namespace(x), dtype.value))


def reinterpreted(x: Any, dtype: DType) -> Any:
    """The same bytes as another type. The last axis grows or shrinks to hold them."""
    shape = (*x.shape[:-1], x.shape[-1] * x.itemsize // dtype.itemsize)
    if isinstance(x, np.ndarray):
        return np.ascontiguousarray(x).reshape(-1).view(dtype.numpy).reshape(shape)
    flat = x.new_empty(x.numel())  # PyTorch may leave any stride on an axis of size 1, and then refuses
    flat.view(x.shape).copy_(x)
    if not x.numel():
        return cast(flat, dtype).reshape(shape)
    return flat.view(getattr(namespace(x), dtype.value)).reshape(shape)


def padded(x: Any, *sizes: int) -> Any:
    """With zeros after the ends of its last axes, up to those sizes."""
    own = x.shape[-len(sizes) :]
    if tuple(own) == sizes:
        return x
    shape = (*x.shape[: -len(sizes)], *sizes)
    whole = np.zeros(shape, x.dtype) if isinstance(x, np.ndarray) else x.new_zeros(shape)
    corner: Any = (..., *map(slice, own))
    whole[corner] = x
    return whole


def transposed(x: Any, axes: Sequence[int]) -> Any:
    """With its last axes in that order."""
    lead = x.ndim - len(axes)
    order = (*range(lead), *(lead + axis for axis in axes))
    return x.transpose(order) if isinstance(x, np.ndarray) else x.permute(order)


def row_major(x: Any) -> Any:
    return np.ascontiguousarray(x) if isinstance(x, np.ndarray) else x.contiguous()


def columns_at(x: Any, positions: Any) -> Any:
    if isinstance(x, np.ndarray):
        return np.take_along_axis(x, positions, -1)
    return x.take_along_dim(positions, -1)


def counted(count: int, like: Any) -> Any:
    """int32 from 0, on the device of `like`."""
    if isinstance(like, np.ndarray):
        return np.arange(count, dtype=np.int32)
    return cast(namespace(like).arange(count, device=like.device), DType.int32)


def looked_up(table: Any, codes: Any) -> Any:
    return table[codes if isinstance(codes, np.ndarray) else codes.int()]


def divided(dividend: Any, divisor: Any) -> Any:
    """Rounded once. Given a number for either, PyTorch may multiply by a rounded reciprocal."""
    if isinstance(divisor, float):
        return dividend / namespace(dividend).full_like(dividend, divisor)
    return namespace(divisor).full_like(divisor, dividend) / divisor
