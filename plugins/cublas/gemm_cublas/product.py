"""A spec in cuBLASLt's terms, or the reason why it has none.

cuBLASLt is column-major, so it is given Dᵀ = Bᵀ @ Aᵀ: its A is the spec's B, and its B is the spec's A.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from gemm import DType, Layout, Operand, Spec, Unsupported
from gemm_cublas.library import Compute, Epilogue, Reduction, ScaleMode

#: Epilogues read their vectors 16 bytes at a time, and the heuristics do not always allow for less.
_VECTOR_ALIGNMENT = 16
_BLOCK = 128

_ACTIVATIONS = {None: 0, "relu": Epilogue.RELU}


@dataclass(frozen=True)
class Matrix:
    """A column-major matrix, as it is stored."""

    dtype: DType
    rows: int
    columns: int
    pitch: int
    batch_stride: int
    #: In bytes, of the first element of every matrix in the batch.
    alignment: int
    transposed: bool


@dataclass(frozen=True)
class Product:
    a: Matrix
    b: Matrix
    c: Matrix
    d: Matrix
    batch: int
    compute: Compute
    #: The type of the sums, and of alpha and beta.
    accumulator: DType
    epilogue: int
    bias_batch_stride: int
    #: Of its own A and B.
    scale_modes: tuple[ScaleMode, ...]
    fast_accumulation: bool

    @property
    def reductions(self) -> Reduction:
        """The ways of adding up a split K that never round a partial sum to a narrower output."""
        return Reduction.MASK if self.d.dtype is self.accumulator else Reduction.COMPUTE_TYPE


def translate(spec: Spec) -> Product:
    if spec.k == 0:
        raise _refusal("an empty K")
    if spec.c and spec.c.dtype is not spec.d.dtype:
        raise _refusal(f"a c of another type than the output's ({spec.d.dtype})")
    compute, accumulator = _arithmetic(spec)
    d = _matrix("out", spec.d, "r")
    product = Product(
        # Where either order describes a vector, take the one with K contiguous, which has the most kernels.
        a=_matrix("b", spec.b, "cr"),
        b=_matrix("a", spec.a, "rc"),
        c=_matrix("c", spec.c, "r") if spec.c else d,
        d=d,
        batch=math.prod(spec.batch),
        compute=compute,
        accumulator=accumulator,
        epilogue=(_ACTIVATIONS[spec.activation] | (Epilogue.BIAS if spec.bias else 0)) or Epilogue.DEFAULT,
        bias_batch_stride=_bias_batch_stride(spec),
        scale_modes=_block_modes(spec) if spec.block_a or spec.block_b else (_scale_mode(spec),) * 2,
        fast_accumulation=spec.precision == "fast",
    )
    if spec.a.dtype is spec.b.dtype is DType.e5m2:
        raise _refusal("e5m2 for both operands")
    return product


def no_algorithm(spec: Spec) -> Unsupported:
    """The refusal for a product that is well formed, but for which the heuristics offer nothing."""
    hint = ""
    if spec.a.dtype.itemsize == 1:
        hint = "; 8-bit types need layout rc, with sizes, pitches and addresses that are multiples of 16"
    return Unsupported(f"cublas has no algorithm for this {spec.m}×{spec.n}×{spec.k} product{hint}")


def _arithmetic(spec: Spec) -> tuple[Compute, DType]:
    if spec.a.dtype is DType.int8:
        return Compute.INT32, DType.int32
    if spec.a.dtype is DType.fp64:
        return Compute.FP64, DType.fp64
    return Compute.TF32 if spec.precision == "tf32" else Compute.FP32, DType.fp32


def _matrix(name: str, operand: Operand, orders: str) -> Matrix:
    """The operand's transpose, in the first of `orders` that its strides allow."""
    for order in orders:
        layout = operand.layout if order == "r" else operand.layout.transposed()
        pitch, step = layout.pitch("r"), _batch_stride(layout)
        if pitch is not None and step >= 0:
            pitch = pitch if layout.rows > 1 else layout.columns
            alignment = math.gcd(layout.alignment, step * operand.dtype.itemsize)
            return Matrix(operand.dtype, layout.columns, layout.rows, pitch, step, alignment, order == "c")
    wanted = "row-major" if orders == "r" else "row- or column-major"
    raise _refusal(f"{name} with strides {operand.layout.strides}: it must be {wanted}, and run forwards")


def _bias_batch_stride(spec: Spec) -> int:
    if spec.bias is None:
        return 0
    layout = spec.bias.layout
    if spec.bias.dtype is not spec.d.dtype:
        raise _refusal(f"a bias of another type than the output's ({spec.d.dtype})")
    if spec.a.dtype.is_fp8 and spec.d.dtype is DType.fp32:
        raise _refusal("a bias with FP8 inputs and an fp32 output")
    if layout.shape[-2:] != (1, spec.n):
        raise _refusal("a bias with a column-major output")
    if not layout.is_direct("r", spec.bias.dtype.itemsize, _VECTOR_ALIGNMENT):
        raise _refusal(f"a bias that is not contiguous and aligned to {_VECTOR_ALIGNMENT} bytes")
    return _batch_stride(layout)


def _scale_mode(spec: Spec) -> ScaleMode:
    scales = [scale.layout for scale in (spec.scale_a and spec.scale_a.transposed(), spec.scale_b) if scale]
    if scales and not spec.a.dtype.is_fp8:
        raise _refusal(f"arrays of scales with {spec.a.dtype} inputs, only with FP8")
    if not any(stride for layout in scales for stride in layout.strides):
        return ScaleMode.SCALAR
    vectors = [layout for layout in scales if layout.is_direct("r", DType.fp32.itemsize, _VECTOR_ALIGNMENT)]
    if len(vectors) < 2 or spec.batch:
        raise _refusal(
            "these scales: give one value for each operand, or (with no batch) "
            f"a contiguous vector for each, aligned to {_VECTOR_ALIGNMENT} bytes"
        )
    return ScaleMode.OUTER_VEC


def _block_modes(spec: Spec) -> tuple[ScaleMode, ...]:
    """Each mode has one layout of its scales, with no pitch to choose."""
    modes = []
    for side in (spec.transposed(), spec):
        if side.scale_a and not spec.batch and spec.a.dtype.is_fp8 and side.m % 4 == 0:
            layout = side.scale_a.layout
            if side.block_a == (1, _BLOCK) and layout == Layout.dense(layout.shape, "c"):
                modes.append(ScaleMode.VEC128)
            if side.block_a == (_BLOCK, _BLOCK) and layout == Layout.dense(layout.shape, "r", 4):
                modes.append(ScaleMode.BLK128X128)
    if len(modes) < 2 or ScaleMode.VEC128 not in modes:
        raise _refusal(
            "these block scales: it needs FP8, no batch, M and N in fours, and dense scales on both "
            "operands, either for each line with K outermost, or on one side for 128×128 with K innermost "
            "and in fours"
        )
    return tuple(modes)


def _batch_stride(layout: Layout) -> int:
    return layout.strides[0] if layout.batch else 0


def _refusal(what: str) -> Unsupported:
    return Unsupported(f"cublas does not take {what}")
