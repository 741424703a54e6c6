"""Operands in device memory, laid out in a chosen style and surrounded by guard bands."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemm import DeviceArray, DType, Layout, Operand
from gemm.contract import Device
from gemm.verification.exact import POISON

#: Each is told for a row-major matrix. For a column-major one, read columns for rows.
STYLES = {
    "dense": "no gaps",
    "padded": "rows start on 16 bytes, with a gap after each",
    "odd": "an odd pitch",
    "offset": "padded, and one element past a 16-byte boundary",
    "halfway": "padded, and 8 bytes past a 16-byte boundary",
    "unaligned": "an odd pitch, and one element past a 16-byte boundary",
    "spaced": "every second element",
    "reversed": "every stride is negative",
    "mirrored": "each row runs backwards",
    "repeated": "one row, with a stride of zero",
    "overlapping": "each row starts 16 bytes after the last",
    "shared": "one matrix for the whole batch",
    "interleaved": "the batch's rows take turns, as attention heads do",
    "far": "the last rows, or the last matrices of a batch, lie past 2^31 elements",
}

#: What surrounds an output. It is not POISON, so that a stray copy of an input's guard band shows too.
_OUTPUT_GUARD = 0x5A
_GUARD_BYTES = 1024
_ALIGNMENT = 16
_FAR_ELEMENTS = 2**31


def arranged(shape: tuple[int, ...], dtype: DType, storage: str) -> Operand:
    """The layout of `storage`, which is an order and a style, as in "c:padded"."""
    order, _, style = storage.partition(":")
    if order == "c":
        return arranged((*shape[:-2], shape[-1], shape[-2]), dtype, f"r:{style}").transposed()
    *batch, rows, columns = shape
    unit = _ALIGNMENT // dtype.itemsize
    step = 2 if style == "spaced" else 1
    gap = 0 if style == "dense" else unit
    odd = (columns + 1) | 1
    pitches = {"dense": columns, "odd": odd, "unaligned": odd, "repeated": 0, "overlapping": unit}
    pitch = pitches.get(style, _rounded_up(columns * step, unit) + gap)

    strides = [pitch, step]
    covered = pitch if style == "interleaved" else rows * max(pitch, _rounded_up(columns, gap or 1)) + gap
    for size in reversed(batch):
        strides.insert(0, 0 if style == "shared" else covered)
        covered = covered * size + gap  # the gap keeps two batch axes from folding into one
    if style == "interleaved":
        strides[-2] = covered
    elif style == "reversed":
        strides = [-stride for stride in strides]
    elif style == "mirrored":
        strides[-1] = -step
    elif style == "far":  # about the last sixteenth of the first axis lies beyond
        strides[0] = _rounded_up(_FAR_ELEMENTS // max(1, shape[0] * 15 // 16) + 1, 256)
    misalignment = {"offset": dtype.itemsize, "unaligned": dtype.itemsize, "halfway": 8}.get(style, 0)
    return Operand(dtype, Layout(shape, tuple(strides), misalignment))


class Guarded:
    """A device array, and a host image of what it and the memory around it should hold.

    An array with a far stride is mostly untouched memory, so its image has one piece for each far step.
    """

    def __init__(self, operand: Operand, device: Device, *, is_output: bool = False) -> None:
        layout, itemsize = operand.layout, operand.dtype.itemsize
        strides = [stride * itemsize for stride in layout.strides]
        far = strides.index(max(strides)) if layout.span[1] > _FAR_ELEMENTS else None
        pieces, self._step = (1, 0) if far is None else (layout.shape[far], strides[far])
        near = tuple(0 if axis == far else stride for axis, stride in enumerate(layout.strides))
        low, high = Operand(operand.dtype, replace(layout, strides=near)).byte_span

        # A kernel that runs past the last row starts with the next one, so the bands take in a whole pitch.
        guard = _GUARD_BYTES + max(map(abs, near[-2:])) * itemsize
        self._first = _rounded_up(guard - low, 256) + layout.alignment % _ALIGNMENT
        piece_bytes = _rounded_up(self._first + high + guard, 256)
        self._strides = [piece_bytes if axis == far else stride for axis, stride in enumerate(strides)]
        self._buffer = device.allocate((pieces - 1) * self._step + piece_bytes)
        self.array = DeviceArray(device, operand, self._buffer.address + self._first, self._buffer)
        self.image = np.full((pieces, piece_bytes), _OUTPUT_GUARD if is_output else POISON, np.uint8)

    @property
    def values(self) -> NDArray[Any]:
        """What was last written. Where elements share memory, this is the value that each came to hold."""
        return self.elements(self.image)

    def elements(self, image: NDArray[np.uint8]) -> NDArray[Any]:
        """The array's place in an image."""
        return np.ndarray(self.array.shape, self.array.dtype.numpy, image, self._first, self._strides)

    def write(self, values: NDArray[Any] | None) -> None:
        """Upload `values`, or else poison, and the guard bands."""
        if values is None:
            values = np.full(self.array.dtype.itemsize, POISON, np.uint8).view(self.array.dtype.numpy)
        self.values[...] = values
        for index, piece in enumerate(self.image):
            self.array.device.upload(self._buffer.address + index * self._step, piece)

    def read(self) -> NDArray[np.uint8]:
        """An image of the device's memory as it is now."""
        image = np.empty_like(self.image)
        for index, piece in enumerate(image):
            self.array.device.download(self._buffer.address + index * self._step, piece)
        return image

    def copy_to(self, address: int) -> None:
        """Queue a copy of the array, with its guard bands, to elsewhere on the device."""
        self.array.device.copy(address, self._buffer.address, self.image.nbytes)

    def copy_from(self, address: int) -> None:
        self.array.device.copy(self._buffer.address, address, self.image.nbytes)

    def changes(self, image: NDArray[np.uint8], *, outside_only: bool = False) -> NDArray[np.intp]:
        """The offsets of the bytes that differ from what was written, from the first element."""
        if outside_only:
            image = image.copy()
            bits(self.elements(image))[...] = bits(self.values)
        if np.array_equal(image.view(np.uint64), self.image.view(np.uint64)):
            return np.empty(0, np.intp)
        pieces, offsets = np.nonzero(image != self.image)
        return pieces * self._step + offsets - self._first


def bits(values: NDArray[Any]) -> NDArray[Any]:
    """The same memory as unsigned integers, among which NaN equals itself."""
    return values.view(f"u{values.itemsize}")


def _rounded_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
