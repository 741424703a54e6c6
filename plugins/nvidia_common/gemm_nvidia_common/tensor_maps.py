"""The host's side of `ptx/tma.cuh`: tensor maps of batches of matrices."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np

from gemm import DType, Operand
from gemm.contract import Order
from gemm_kit import Address, Descriptor, Struct, batch_axes
from gemm_nvidia_common.card import VECTOR_BYTES

#: Element types of a tensor map, as the driver names them. "tfloat32" rounds fp32 values while it loads,
#: and "16u4_align16b" leaves a gap of 8 bytes after each sixteen 4-bit ones.
MapElement = Literal["uint8", "uint16", "uint32", "uint64", "tfloat32", "16u4_align16b"]

#: By their bits.
_RAW_ELEMENTS: dict[int, MapElement] = {
    4: "16u4_align16b",
    8: "uint8",
    16: "uint16",
    32: "uint32",
    64: "uint64",
}
#: Two lines of a box, which DRAM serves faster than one.
_PROMOTION_BYTES = 256
_ORDERS: tuple[Order, Order] = ("r", "c")

_ELEMENT_BITS = {element: bits for bits, element in _RAW_ELEMENTS.items()} | {"tfloat32": 32}
#: A map's bits are undocumented, and may mean something else on any other architecture.
_BLACKWELL = ("sm_100", "sm_101", "sm_103", "sm_110", "sm_120", "sm_121")
_FAULTY_BIT, _LARGE_TENSOR_BYTES = 85, 128 << 10


@dataclass(frozen=True)
class TensorMap(Descriptor):
    """A tiled TMA descriptor. Axes are listed innermost first, and the innermost has no stride."""

    name = "TensorMap"
    size = 128
    alignment = 64

    element: MapElement
    extents: tuple[int, ...]
    byte_strides: tuple[int, ...]
    box: tuple[int, ...]
    #: 0, 32, 64 or 128.
    swizzle_bytes: int = 0
    #: How much a miss in L2 fetches: 0, 64, 128 or 256.
    promotion_bytes: int = 0


_NO_MAP = Struct((np.uint64(0),) * (TensorMap.size // 8), TensorMap.name, TensorMap.alignment)


def input_map(operand: Operand, address: Address, box: tuple[int, int]) -> TensorMap | Struct:
    """For loading a row-major operand in boxes of (columns, rows). fp32 is rounded to TF32 on the way."""
    element = "tfloat32" if operand.dtype is DType.fp32 else _RAW_ELEMENTS[operand.dtype.bits]
    return _map(operand, address, element, box, _PROMOTION_BYTES)


def output_map(operand: Operand, address: Address, box: tuple[int, int]) -> TensorMap | Struct:
    """For storing to a row-major operand in boxes of (columns, rows)."""
    return _map(operand, address, _RAW_ELEMENTS[operand.dtype.bits], box, 0)


def storable_order(d: Operand) -> Order | None:
    """An order in which TMA can store to D, if there is one.

    It clips a store only to whole 16-byte units, so a ragged line would overwrite its neighbours.
    """
    layout, itemsize = d.layout, d.dtype.itemsize
    for order, length in zip(_ORDERS, (layout.columns, layout.rows), strict=True):
        if layout.is_direct(order, itemsize) and length * itemsize % VECTOR_BYTES == 0:
            return order
    return None


def corrected(encoded: bytes, description: TensorMap, target: str) -> bytes:
    """The driver's encoding of a map, as a kernel for `target` must be given it.

    The driver can wrongly set a bit for a small tensor that has gaps or overlaps, and Blackwell then faults
    at random. docs/sm100.md has the sources.
    """
    if not target.startswith(_BLACKWELL):
        return encoded
    length, *outer = description.extents
    span_bytes = length * _ELEMENT_BITS[description.element] // 8
    span_bytes += sum(
        (extent - 1) * stride for extent, stride in zip(outer, description.byte_strides, strict=True)
    )
    if span_bytes >= _LARGE_TENSOR_BYTES:
        return encoded
    return (int.from_bytes(encoded, "little") & ~(1 << _FAULTY_BIT)).to_bytes(len(encoded), "little")


def _map(
    operand: Operand, address: Address, element: MapElement, box: tuple[int, int], promotion_bytes: int
) -> TensorMap | Struct:
    """A broadcast batch axis has extent 1, and the kernel stays at its start. An empty box gives zeros."""
    if 0 in box:
        return _NO_MAP
    layout, bits = operand.layout.unbroadcast(), operand.dtype.bits
    pitch = layout.pitch("r") or 0
    inner, outer = batch_axes(layout.strides[:-2], 0)
    extents = (layout.columns, layout.rows, *batch_axes(layout.shape[:-2], 1))
    byte_strides = (pitch * bits // 8, (inner or pitch) * bits // 8, (outer or pitch) * bits // 8)
    line_bytes = box[0] * operand.dtype.itemsize
    swizzle_bytes = line_bytes if line_bytes in (32, 64, 128) else 0  # as `swizzled` has it
    return TensorMap(address, element, extents, byte_strides, (*box, 1, 1), swizzle_bytes, promotion_bytes)
