"""Packed weights beside 16-bit activations. This is the host's side of `weights.cuh` and `fragments.cuh`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from gemm import DType, Spec
from gemm.contract import PACKED, Format, Packing, PlaneOrder
from gemm_kit import Product, Struct, StructType, batch_axes, ceil_div, round_up
from gemm_nvidia_common.compiler import KERNELS

#: What a backend can declare once it converts weights with `fragments.cuh`.
WEIGHT_PAIRS = tuple((dtype, name) for name in PACKED for dtype in ("bf16", "fp16"))
WEIGHT_FEATURES = frozenset({"zero_points", "permuted"})

STRIP_ROWS, SLAB_K = 64, 64
#: K is padded to the longest step, so that every step is whole.
_PADDED_K = 4 * SLAB_K
#: Where a block has many rows, a span holds the scales of this many blocks.
_SPAN_BLOCKS = 4
#: NVFP4's multiplier and divisor, each padded to a vector.
_FACTOR_BYTES = 32
_PIECE_ALIGNMENT = 128

_WEIGHTS = StructType(KERNELS / "weights.cuh", "Weights")
_INPUTS = {count: StructType(KERNELS / "weights.cuh", "PackedInput", GEMM_HALVES=count) for count in (1, 2)}

#: A strip's rows are (warp, row of the thread, line).
_ROWS = (4, 2, 8)
#: K is (slab, fragment, half of it, thread of the line, element of a pair). A thread's 16 bytes are a slab,
#: and the two elements of a pair lie in the two halves of a word.
_NIBBLES = PlaneOrder(_ROWS, (4, 4, 2, 4, 2), (0, 4, 5, 1, 3, 8, 6, 9, 7, 2))
#: K is (half a slab, fragment, half of it, thread of the line, element of a pair).
_BYTES = PlaneOrder(_ROWS, (8, 2, 2, 4, 2), (0, 4, 5, 1, 3, 8, 6, 7, 2, 9))

#: For each way to convert weights, the activations' type and a format that takes it.
WEIGHT_RECIPES = {
    "int4-bf16": (DType.bf16, "int4"),
    "int4-fp16 repack-permuted": (DType.fp16, "int4:fp16:1x64:permuted"),
    "int4-split-scales int4-zero-points": (DType.bf16, "int4:fp16:1x32:zero_points"),
    "int4-wide-scales": (DType.fp16, "int4:fp32:row"),
    "mxfp4-bf16": (DType.bf16, "mxfp4"),
    "mxfp4-fp16": (DType.fp16, "mxfp4"),
    "nvfp4-bf16": (DType.bf16, "nvfp4"),
    "nvfp4-fp16": (DType.fp16, "nvfp4"),
    "fp8-weights": (DType.bf16, "fp8"),
    "mxfp8-weights": (DType.fp16, "mxfp8"),
}


class Run(NamedTuple):
    """The struct of this name in `weights.cuh`."""

    span_slabs: int
    span_bytes: int
    spans: int
    offset: int

    @property
    def end(self) -> int:
        return self.offset + self.spans * self.span_bytes


def weight_orders(packing: Packing) -> Mapping[str, PlaneOrder]:
    format = packing.format
    rows, group = format.scales[0].block or (1, 0)
    if rows > 1:
        scales = PlaneOrder((_SPAN_BLOCKS,), (_PADDED_K // group,), (0, 2, 3, 1))
    else:
        spans = _PADDED_K // max(group, SLAB_K) if group else 1
        scales = PlaneOrder(_ROWS, (spans, _span_groups(format)), (0, 4, 5, 1, 3, 6, 2))
    codes = _NIBBLES if format.element.bits == 4 else _BYTES
    return {"codes": codes, "scales": scales} | ({"zero_points": scales} if format.zero_points else {})


def _span_groups(format: Format) -> int:
    block = format.scales[0].block
    return max(1, SLAB_K // block[1]) if block else 1


@dataclass(frozen=True)
class Weights:
    """All that a kernel's source depends on in its packed factor."""

    format: Format
    element: DType
    halves: int
    up_is_shifted: bool

    @classmethod
    def of(cls, seen: Spec) -> Weights | None:
        """For the product that a kernel sees, in which the weights may be A or B."""
        if not seen.formats.is_packed:
            return None
        packing, element = _packing(seen), (seen.b if seen.a.packing else seen.a).dtype
        return cls(packing.format, element, seen.halves, _halves(seen)[-1][1] % STRIP_ROWS != 0)

    @property
    def strip_pieces(self) -> int:
        return self.halves + self.up_is_shifted

    @property
    def variants(self) -> list[str]:
        """The names of the ways in which it is converted."""
        name, scale = self.format.name, self.format.scales[0].dtype
        if self.format.element is DType.e4m3:
            return [f"{name}-weights"]
        if name != "int4" or scale is self.element:
            way = f"{name}-{self.element}"
        else:
            way = "int4-split-scales" if scale is DType.fp16 else "int4-wide-scales"
        return [way, "int4-zero-points"] if self.format.zero_points else [way]

    @property
    def instructions_per_pair(self) -> float:
        """What converting two weights takes, as counted in the SASS."""
        scale, code = self.format.scales[0].dtype, self.format.element
        if code is DType.e4m3:
            return 6.5
        if code is DType.e2m1:
            return 10.5 if scale is DType.e8m0 and self.element is DType.fp16 else 6.5
        return 4 if scale is self.element else 5.5 if scale is DType.fp16 else 8

    def registers(self, slabs: int) -> int:
        """For a thread's share of so many slabs of a piece, before it is converted."""
        _, scales, zeros, factors = self._runs(slabs).values()
        for_scales = scales.spans * max(2, scales.span_bytes // (2 * STRIP_ROWS))
        return slabs * self.format.element.bits + for_scales + zeros.spans + 2 * factors.spans

    def tile_bytes(self, rows: int, slabs: int) -> int:
        """What a stage holds of so many rows of each half."""
        return rows // STRIP_ROWS * self.strip_pieces * self._piece_pitch(slabs)

    def _piece_pitch(self, slabs: int) -> int:
        return round_up(self._runs(slabs)["FACTOR"].end, _PIECE_ALIGNMENT)

    def parameters(self, slabs: int) -> dict[str, object]:
        """The macros, for steps of so many slabs."""
        scaling = self.format.scales[0]
        return {
            **{f"GEMM_{name}_RUN": ", ".join(map(str, run)) for name, run in self._runs(slabs).items()},
            "GEMM_PIECE_PITCH": self._piece_pitch(slabs),
            "GEMM_BLOCK_ROWS": scaling.block[0] if scaling.block else 1,
            "GEMM_SPAN_GROUPS": _span_groups(self.format),
            "GEMM_UP_IS_SHIFTED": self.up_is_shifted,
            "GEMM_WEIGHT_CODE": self.format.element.name,
            "GEMM_WEIGHT_SCALE": scaling.dtype.name,
            "GEMM_WEIGHT_ELEMENT": self.element,
        }

    def _runs(self, slabs: int) -> dict[str, Run]:
        format = self.format
        dtype, block = format.scales[0]
        span_slabs = ceil_div(block[1], SLAB_K) if block else 0
        spans = ceil_div(slabs, span_slabs) if block else 1
        values = _SPAN_BLOCKS if block and block[0] > 1 else STRIP_ROWS * _span_groups(format)
        codes = Run(1, STRIP_ROWS * SLAB_K * format.element.bits // 8, slabs, 0)
        scales = Run(span_slabs, values * dtype.bits // 8, spans, codes.end)
        zeros = Run(span_slabs, values // 2, spans * format.zero_points, scales.end)
        factors = Run(0, _FACTOR_BYTES, len(format.scales) - 1, zeros.end)
        return {"CODE": codes, "SCALE": scales, "ZERO": zeros, "FACTOR": factors}


def packed_input(product: Product) -> Struct:
    """A `PackedInput`, for the product that the kernel sees."""
    seen, addresses = product.spec, product.addresses
    packing = _packing(seen)
    offsets = {name: plane.offset for name, plane in packing.planes.items()}
    arguments = [
        _WEIGHTS(
            data=addresses[slot],
            batch_bytes=batch_axes(seen.operands[slot].layout.strides[:-2], 0),
            scales=offsets["scales"],
            zero_points=offsets.get("zero_points", 0),
            factors=offsets.get("multiplier", 0),
            first_row=first_row,
            last_strip=(packing.rows - 1) // STRIP_ROWS,
            row_slabs=round_up(packing.columns, _PADDED_K) // SLAB_K,
        )
        for slot, first_row in _halves(seen)
    ]
    return _INPUTS[seen.halves](half=arguments)


def _packing(seen: Spec) -> Packing:
    packing = seen.a.packing or seen.b.packing
    assert packing
    return packing


def _halves(seen: Spec) -> list[tuple[str, int]]:
    """The operand that holds each, and the row at which it starts."""
    slot = "a" if seen.a.packing else "b"
    up = ("b_up", 0) if seen.b_up else (slot, _packing(seen).rows // 2)
    return [(slot, 0), up][: seen.halves]
