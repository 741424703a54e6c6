"""The host's side of `limbs.cuh`, and the launch of `limbs.cu`, which stands in for repacking true fp32."""

from __future__ import annotations

import functools
import math
from dataclasses import replace

from gemm import DType, Layout, Operand, Spec
from gemm_kit import (
    Address,
    Launch,
    Product,
    Program,
    Struct,
    StructType,
    ceil_div,
    check_count,
    round_up,
    schedule_argument,
    strided_argument,
)
from gemm_nvidia_common.card import SCRATCH_ALIGNMENT
from gemm_nvidia_common.compiler import KERNELS

#: The bf16 values that an fp32 value is split into, and the products of them that stand for one of fp32.
LIMBS, LIMB_PRODUCTS = 3, 6
LIMB_BYTES = LIMBS * DType.bf16.itemsize
#: K is filled up with zeros to a multiple of this, whose limbs are three whole cache lines.
LIMB_STEP = 64

_SOURCE = KERNELS / "limbs.cu"
_FACTOR, _ARGUMENTS = StructType(_SOURCE, "Factor"), StructType(_SOURCE, "Arguments")
_ORIGINALS = StructType(KERNELS / "limbs.cuh", "Originals")
_PATCH_LINES, _THREADS_PER_LINE = 64, 4


def is_true_fp32(spec: Spec) -> bool:
    return spec.a.dtype is DType.fp32 and spec.precision != "tf32"


def limb_bytes(spec: Spec) -> int:
    return sum(_copy_bytes(lines.layout) for lines in _lines_of(spec))


class Splitting:
    """The limbs of A and of B, at the start of the scratch memory."""

    methods = frozenset({"limbs"})

    def __init__(self, product: Product) -> None:
        self.original = product
        self._spec = spec = product.spec
        a, b = (lines.layout for lines in _lines_of(spec))
        self._addresses = {"a": Address("scratch"), "b": Address("scratch", _copy_bytes(a))}
        self.scratch_bytes = limb_bytes(spec)
        pitch = round_up(max(1, spec.k), LIMB_STEP) * LIMB_BYTES // DType.fp32.itemsize
        layouts = {"a": a.repacked("r", pitch), "b": b.repacked("r", pitch).transposed()}
        #: The same product, over the copies. Each still counts as fp32, so that K is the number of terms, and
        #: `as_limbs` gives what it holds.
        self.result = replace(
            product, spec=spec.with_layouts(layouts), addresses={**product.addresses, **self._addresses}
        )

    def launches(self, target: str) -> list[Launch]:
        factors, blocks, steps = [], 0, ceil_div(self._spec.k, LIMB_STEP)
        for (slot, destination), lines in zip(self._addresses.items(), _lines_of(self._spec), strict=True):
            layout = lines.layout.unbroadcast()
            rows = ceil_div(layout.rows, _PATCH_LINES)
            blocks += rows * steps * math.prod(layout.batch)
            factors.append(
                _FACTOR(
                    source=strided_argument(lines, Address(slot)),
                    destination=destination,
                    patches=schedule_argument(rows, steps, layout.batch, 1, runs_down=False),
                    lines=layout.rows,
                    in_vectors=int(layout.is_direct("r", DType.fp32.itemsize)),
                )
            )
        parameters = {"GEMM_PATCH_LINES": _PATCH_LINES, "GEMM_PATCH_K": LIMB_STEP}
        return [
            Launch(
                Program.of(_SOURCE, "gemm_limbs", target, parameters),
                grid=(check_count("the number of blocks", blocks), 1, 1),
                block=(_PATCH_LINES * _THREADS_PER_LINE, 1, 1),
                arguments=(_ARGUMENTS(factors=factors, k=self._spec.k),),
            )
        ]


def originals_argument(product: Product | None) -> Struct:
    """An `Originals`, for a product whose A and B are fp32 itself. Without one it is all zeros."""
    if product is None:
        return _no_originals()
    a, b = map(strided_argument, _lines_of(product.spec), (product.addresses[slot] for slot in "ab"))
    return _ORIGINALS(a=a, b=b, k=product.spec.k)


def as_limbs(lines: Operand) -> Operand:
    """The copy of A or of Bᵀ, as the bf16 matrix that it is."""
    *outer, k = lines.layout.shape
    shape = (*outer, LIMBS * round_up(k, LIMB_STEP))
    return Operand(DType.bf16, Layout(shape, lines.layout.strides).repacked("r", 1))


@functools.cache
def _no_originals() -> Struct:
    return _ORIGINALS(a=strided_argument(None, None), b=strided_argument(None, None), k=0)


def _lines_of(spec: Spec) -> tuple[Operand, Operand]:
    return spec.a, spec.b.transposed()


def _copy_bytes(lines: Layout) -> int:
    count = math.prod(lines.unbroadcast().shape[:-1])
    return round_up(count * round_up(lines.columns, LIMB_STEP) * LIMB_BYTES, SCRATCH_ALIGNMENT)
