"""Packed factors, whose 8-bit scales the tensor cores apply. This is the host's side of `atoms.cuh`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from gemm import DType, Layout, Operand, Spec
from gemm.contract import Packing, PlaneOrder
from gemm_kit import (
    Address,
    Launch,
    Product,
    Program,
    Struct,
    StructType,
    batch_axes,
    ceil_div,
    check_count,
    strided_argument,
)
from gemm_nvidia_common import TensorMap, input_map

#: An atom holds 4 scales for each of 128 rows, in the order in which it is copied to tensor memory.
ATOM_ROWS, ATOM_SCALES = 128, 4
ATOM_BYTES = ATOM_ROWS * ATOM_SCALES
#: Its rows are 4 runs of 32, and the runs' scales are interleaved.
_ATOMS = PlaneOrder((4, 32), (ATOM_SCALES,), (0, 3, 2, 1, 4))
#: TMA widens 4-bit codes to bytes only in whole runs of 128, which start on 32 bytes.
_WIDENED_RUNS, _WIDENED_ALIGNMENT = PlaneOrder((), (128,), (0, 1, 2)), 32

_SHIFT_SOURCE = Path(__file__).parent / "kernels" / "shift_atoms.cu"
_SHIFT_ARGUMENTS = StructType(_SHIFT_SOURCE, "Arguments")


class Kind(NamedTuple):
    """A block-scaled MMA."""

    name: str
    #: The elements of K in a step, and the atoms that hold 128 rows' scales for them.
    step_k: int
    atoms: int
    #: The number of e2m1 in its instruction descriptor.
    e2m1: int

    @property
    def widens(self) -> bool:
        """Whether a 4-bit code takes a byte of shared memory."""
        return self.atoms == 1


_MXFP8 = Kind("mxf8f6f4", 128, 1, 5)
#: By the formats of A and B.
PACKED_KINDS = {
    ("mxfp8", "mxfp8"): _MXFP8,
    ("mxfp8", "mxfp4"): _MXFP8,
    ("mxfp4", "mxfp8"): _MXFP8,
    ("mxfp4", "mxfp4"): Kind("mxf4", 256, 2, 1),
    ("nvfp4", "nvfp4"): Kind("mxf4nvf4", 256, 4, 1),
}


def plane_orders(packing: Packing) -> Mapping[str, PlaneOrder]:
    if (name := packing.format.name) == "mxfp4":
        return {"codes": _WIDENED_RUNS, "scales": _ATOMS}
    return {"scales": _ATOMS} if (name, name) in PACKED_KINDS else {}


@dataclass(frozen=True)
class Rows:
    """The rows of a packed factor that make A, or one half of B."""

    operand: Operand
    address: Address
    first: int
    count: int

    @classmethod
    def of(cls, product: Product) -> list[Rows]:
        """A, and each half of B."""
        spec, addresses = product.spec, product.addresses
        found = [cls(spec.a, addresses["a"], 0, spec.m), cls(spec.b, addresses["b"], 0, spec.n)]
        if spec.b_up:
            return [*found, cls(spec.b_up, addresses["b_up"], 0, spec.n)]
        return found + [replace(found[1], first=spec.n)] * (spec.halves - 1)

    @property
    def packing(self) -> Packing:
        assert self.operand.packing
        return self.operand.packing

    def codes(self, kind: Kind) -> tuple[Operand, Address]:
        """As a plain matrix of [rows, K]. Codes that are not widened move as the bytes that hold them."""
        plane = self.packing.planes["codes"]
        pitch = plane.nbytes // self.packing.rows
        dtype = plane.dtype if kind.widens else DType.uint8
        return self._matrices(dtype, self.count, pitch), self._at(plane.offset + self.first * pitch)

    def atoms_map(self, kind: Kind, shifted: Address) -> TensorMap | Struct:
        """A box is one step's atoms for 128 rows. Rows that start inside an atom have theirs at `shifted`."""
        down, across = self._atoms
        atoms = self._matrices(DType.int64, down, across * ATOM_BYTES)
        address = self._at(
            self.packing.planes["scales"].offset + self.first // ATOM_ROWS * across * ATOM_BYTES
        )
        if self.shifted_bytes:
            dense = Layout.dense(atoms.layout.unbroadcast().shape).broadcast_to(atoms.layout.shape)
            atoms, address = replace(atoms, layout=dense), shifted
        return input_map(atoms, address, (kind.atoms * ATOM_BYTES // atoms.dtype.itemsize, 1))

    def factors(self) -> Struct:
        """A `Strided` of one row: NVFP4's multiplier and divisor."""
        planes, layout, size = self.packing.planes, self.operand.layout, DType.fp32.itemsize
        if "divisor" not in planes:
            return strided_argument(None, None)
        first, second = planes["multiplier"].offset, planes["divisor"].offset
        strides = tuple(stride // size for stride in (*layout.strides[:-2], 0, second - first))
        return strided_argument(Operand(DType.fp32, Layout((*layout.batch, 1, 2), strides)), self._at(first))

    @property
    def shifted_bytes(self) -> int:
        """Of the copy of its scales, which it needs if it starts inside an atom."""
        matrices = math.prod(self.operand.layout.unbroadcast().batch)
        return matrices * math.prod(self._atoms) * ATOM_BYTES if self.first % ATOM_ROWS else 0

    def shift_launch(self, target: str, shifted: Address) -> Launch:
        layout = self.operand.layout.unbroadcast()
        arguments = _SHIFT_ARGUMENTS(
            source=self._at(self.packing.planes["scales"].offset),
            destination=shifted,
            batch_bytes=batch_axes(layout.strides[:-2], 0),
            inner_batch=batch_axes(layout.batch, 1)[0],
            down=self._atoms[0],
            across=self._atoms[1],
            first_row=self.first,
            rows=self.count,
        )
        return Launch(
            Program.of(_SHIFT_SOURCE, "gemm_shift_atoms", target, {}),
            grid=(check_count("the number of blocks", self.shifted_bytes // ATOM_BYTES), 1, 1),
            block=(ATOM_ROWS, 1, 1),
            arguments=(arguments,),
        )

    @property
    def _atoms(self) -> tuple[int, int]:
        """Down and across."""
        return ceil_div(self.count, ATOM_ROWS), ceil_div(self.packing.planes["scales"].shape[1], ATOM_SCALES)

    def _at(self, offset: int) -> Address:
        return Address(self.address.slot, self.address.offset + offset)

    def _matrices(self, dtype: DType, rows: int, pitch_bytes: int) -> Operand:
        layout = self.operand.layout
        *strides, pitch = (8 * size // dtype.bits for size in (*layout.strides[:-2], pitch_bytes))
        return Operand(dtype, Layout((*layout.batch, rows, pitch), (*strides, pitch, 1)))


def kind_of(spec: Spec) -> Kind | None:
    return PACKED_KINDS[spec.formats.pair] if spec.a.packing else None


def code_alignments(spec: Spec) -> tuple[tuple[DType, int], ...]:
    kind = kind_of(spec)
    return ((DType.e2m1, _WIDENED_ALIGNMENT),) if kind and kind.widens else ()
