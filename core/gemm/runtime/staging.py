"""Operands in a device's own memory: placing them, copying them in and out, and scratch memory."""

from __future__ import annotations

import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemm.contract import Allocator, Buffer, Device
from gemm.dtypes import DType
from gemm.host import HostBuffer
from gemm.layout import MAX_ALIGNMENT, Layout
from gemm.operands import Operand

#: An array is copied with its gaps if it spans at most so many times its size, plus so many elements.
_SPAN_PER_ELEMENT, _SMALL_SPAN = 4, 65536


def staged(operand: Operand) -> Operand:
    """The layout that a host array takes on a device: its own, unless that would mostly copy gaps.

    Nor does it stay out of line with its own elements, as a tensor that is mapped from a file may be.
    """
    layout, (low, high) = operand.layout, operand.layout.span
    is_compact = high - low <= _SPAN_PER_ELEMENT * layout.size + _SMALL_SPAN
    if operand.packing or (is_compact and layout.alignment >= operand.dtype.itemsize):
        return operand
    return Operand(operand.dtype, Layout.dense(operand.layout.shape))


def allocate(operand: Operand, device: Device) -> tuple[Buffer, int]:
    """Uninitialised memory with the operand's strides and alignment, and the first element's address."""
    low, high = operand.byte_span
    # Room for any negative strides, and then as far off 16 bytes as the layout's alignment says.
    lead = -low + (low + operand.layout.alignment) % MAX_ALIGNMENT
    buffer = device.allocate(lead + high)
    return buffer, buffer.address + lead


def copy_in(operand: Operand, host_address: int, device: Device) -> tuple[Buffer, int]:
    """A copy of a host array, laid out as `staged` says."""
    if (placed := staged(operand)) != operand:
        dense = np.ascontiguousarray(operand.view(host_address))
        host_address = dense.ctypes.data
    buffer, address = allocate(placed, device)
    upload(placed, host_address, address, device)
    return buffer, address


def upload(operand: Operand, host_address: int, address: int, device: Device) -> None:
    """Copy in a host array of the same layout, gaps included."""
    low, high = operand.byte_span
    if high > low:
        span = Operand(DType.int8, Layout.dense((high - low,))).view(host_address + low)
        device.upload(address + low, span.view(np.uint8))


def download(operand: Operand, address: int, device: Device) -> NDArray[Any]:
    """A copy on the host, made once all queued work is done."""
    low, high = operand.byte_span
    span = HostBuffer(high - low).bytes
    if high > low:
        device.download(address + low, span)
    return np.ndarray(operand.layout.shape, operand.dtype.numpy, span, -low, operand.byte_strides)


class _Thread(threading.local):
    def __init__(self) -> None:
        # Outgrown buffers are kept, as a recording may hold their addresses. Doubling bounds the waste.
        self.scratch: dict[Device, list[tuple[int, Buffer]]] = {}


_thread = _Thread()


def thread_scratch(size: int, device: Device) -> Allocator:
    """Each thread has its own stream on a device, so one buffer serves all of its calls there."""

    def take() -> tuple[Buffer, int]:
        # An emulator poisons fresh memory, which shows a read of what this call did not write.
        buffers = [] if device.emulated else _thread.scratch.setdefault(device, [])
        if not buffers or buffers[-1][0] < size:
            capacity = size if device.emulated else 1 << (size - 1).bit_length()
            buffers.append((capacity, device.allocate(capacity)))
        _, buffer = buffers[-1]
        return buffer, buffer.address

    return take
