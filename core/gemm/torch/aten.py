"""What each of PyTorch's matrix operators computes, as a product of gemm's.

Each function has its operator's arguments. It takes only calls that PyTorch accepts on a GPU, and refuses the
rest, so a bad argument reaches PyTorch's own kernel and gets its error.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from gemm.dtypes import DType
from gemm.epilogue import Activation
from gemm.errors import InvalidInput, Unsupported
from gemm.formats import Block, block_counts
from gemm.layout import MAX_ALIGNMENT, Layout, Order
from gemm.operands import UPS, Operand
from gemm.runtime.call import Options

NOT_VALID = "PyTorch must judge these arguments"

_FLOATS = (DType.fp16, DType.bf16, DType.fp32, DType.fp64)
ROW_BLOCK, COLUMN_BLOCK, SQUARE_BLOCK = (1, 128), (128, 1), (128, 128)


@dataclass(frozen=True)
class Tensor(Operand):
    """A tensor argument, without its data."""

    device: torch.device
    #: Where the native module keeps its address, among the words of a call.
    word: int
    #: Whether it is also the call's `out`.
    is_out: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape

    def viewed(self, shape: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
        return replace(self, layout=Layout(shape, strides, self.layout.alignment))


class Scalar(NamedTuple):
    """alpha or beta. A route serves all values of one kind: 0, 1, or 2 for any other."""

    kind: int
    word: int


@dataclass(frozen=True)
class Product:
    #: By their roles' names.
    inputs: dict[str, Tensor]
    options: Options = field(default_factory=Options)
    alpha: Scalar | None = None
    beta: Scalar | None = None
    #: Whether PyTorch resizes an `out` of another shape, and whether it takes one with any strides.
    resizes_out: bool = True
    takes_strided_out: bool = True


def mm(a: Tensor, b: Tensor) -> Product:
    return _plain(a, b, axes=(2, 2))


def bmm(a: Tensor, b: Tensor) -> Product:
    _require(a.shape[:1] == b.shape[:1])
    return _plain(a, b, axes=(3, 3))


def addmm(addend: Tensor, a: Tensor, b: Tensor, beta: Scalar, alpha: Scalar) -> Product:
    return _added(mm(a, b), addend, beta, alpha)


def baddbmm(addend: Tensor, a: Tensor, b: Tensor, beta: Scalar, alpha: Scalar) -> Product:
    return _added(bmm(a, b), addend, beta, alpha)


def addmv(addend: Tensor, a: Tensor, vector: Tensor, beta: Scalar, alpha: Scalar) -> Product:
    return _added(_plain(a, vector, axes=(2, 1)), addend, beta, alpha)


def addmm_activation(
    addend: Tensor, a: Tensor, b: Tensor, beta: Scalar, alpha: Scalar, use_gelu: bool
) -> Product:
    gelu = "gelu_tanh" if a.device.type == "cuda" else "gelu"  # as cuBLASLt's epilogue has it
    return replace(addmm(addend, a, b, beta, alpha), options=Options(gelu if use_gelu else "relu"))


def int_mm(a: Tensor, b: Tensor) -> Product:
    _require(len(a.shape) == len(b.shape) == 2 and a.dtype is b.dtype is DType.int8)
    _require(a.shape[0] > 16 and b.shape[0] % 8 == b.shape[1] % 8 == 0)
    return Product({"a": a, "b": b}, resizes_out=False, takes_strided_out=False)


def scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None,
    scale_result: Tensor | None,
    out_dtype: str | None,
    use_fast_accum: bool,
) -> Product:
    if out_dtype not in ("bfloat16", "float16", "float32") or scale_result:
        raise Unsupported("gemm gives no FP8 result, and takes no scale_result")
    _require(len(a.shape) == len(b.shape) == 2 and DType.e4m3 in (a.dtype, b.dtype))
    _require(a.layout.is_direct("r", 1) and b.layout.is_direct("c", 1))
    _require(b.shape[0] % 16 == b.shape[1] % 16 == 0 and scale_a.dtype is scale_b.dtype is DType.fp32)
    inputs = {"a": a, "b": b, "scale_a": scale_a, "scale_b": scale_b}
    if bias:
        _require(bias.dtype.value == out_dtype != "float32" and bias.layout.strides == (1,))
        inputs["bias"] = bias
    block_a, block_b = _blocks(a, b, scale_a, scale_b)
    # Scales of blocks are applied to sums in fp32, which a fast accumulation would not have.
    precision = "fast" if use_fast_accum and not block_a else None
    options = Options(out_dtype=out_dtype, precision=precision, block_a=block_a, block_b=block_b)
    return Product(inputs, options, takes_strided_out=False)


def grouped_mm(
    a: Tensor, b: Tensor, offsets: Tensor | None, bias: Tensor | None, out_dtype: str | None
) -> Product:
    _require(
        not bias and a.dtype is b.dtype and a.dtype in _FLOATS[:3] and out_dtype in (None, a.dtype.value)
    )
    _require(all(len(x.shape) > 1 and x.layout.direct_order(x.dtype.itemsize) for x in (a, b)))
    if b.shape[-1] * a.dtype.itemsize % MAX_ALIGNMENT:
        raise Unsupported("PyTorch pads the rows of this result")
    if not offsets:
        return bmm(a, b)
    if len(a.shape) != 2:
        raise Unsupported("gemm takes groups along M or K, and not along N")
    _require(offsets.dtype is DType.int32)
    return Product({"a": a, "b": b, "offsets": offsets})


def linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Product:
    """`gemm::linear`, without its settings."""
    _require(len(input.shape) > 0 and (not bias or (bias.dtype is weight.dtype and len(bias.shape) == 1)))
    product = _plain(input, weight, axes=(len(input.shape), 2))
    return Product(product.inputs | ({"bias": bias} if bias else {}), Options(b_is_transposed=True))


def fp8_linear(
    values: Tensor, of_values: Tensor, weight: Tensor, of_weight: Tensor, bias: Tensor | None, out_dtype: str
) -> Product:
    """The product of `gemm::fp8_linear`. The input's scales come as the plain memory that they fill."""
    _require(len(weight.shape) == len(of_weight.shape) == 2 and weight.dtype is DType.e4m3)
    rows, across = values.shape[:-1], of_values.shape[0]
    slowest, *others = Layout.dense((across, *rows)).strides
    inputs = {
        "a": values,
        "b": replace(weight, layout=weight.layout.transposed()),
        "scale_a": of_values.viewed((*rows, across), (*others, slowest)),
        "scale_b": replace(of_weight, layout=of_weight.layout.transposed()),
    }
    options = Options(out_dtype=out_dtype, block_a=ROW_BLOCK, block_b=SQUARE_BLOCK)
    return Product(inputs | ({"bias": bias} if bias else {}), options)


def gate(
    input: Tensor,
    weight: Tensor,
    up: Tensor,
    bias: Tensor | None,
    up_bias: Tensor | None,
    z: Tensor | None,
    activation: Activation,
) -> Product:
    """`gemm::gate`, with the z that it has made room for."""
    first, second = linear(input, weight, bias), linear(input, up, up_bias)
    _require(first.inputs.keys() == second.inputs.keys())
    ups = {UPS[name]: x for name, x in second.inputs.items() if name in UPS}
    return Product(
        first.inputs | ups | ({"z_out": z} if z else {}), Options(activation, b_is_transposed=True)
    )


def gate_gradient(of_result: Tensor, down: Tensor, z: Tensor, activation: Activation) -> Product:
    product = _plain(of_result, down, axes=(len(of_result.shape), 2))
    return Product(product.inputs | {"z_in": z}, Options(activation))


#: Those of a converted model. Each takes three settings after these arguments.
LAYERS: dict[str, Callable[..., Product]] = {
    "gemm::linear": linear,
    "gemm::gate": gate,
    "gemm::gate_gradient": gate_gradient,
}

#: An operator's in-place and `out` forms have the same entry.
OPERATORS: dict[str, Callable[..., Product]] = {
    "aten::mm": mm,
    "aten::bmm": bmm,
    "aten::addmm": addmm,
    "aten::baddbmm": baddbmm,
    "aten::addmv": addmv,
    "aten::_addmm_activation": addmm_activation,
    "aten::_int_mm": int_mm,
    "aten::_scaled_mm": scaled_mm,
    "aten::_grouped_mm": grouped_mm,
}


def _require(condition: object) -> None:
    if not condition:
        raise InvalidInput(NOT_VALID)


def _plain(a: Tensor, b: Tensor, axes: tuple[int, int]) -> Product:
    _require((len(a.shape), len(b.shape)) == axes and a.dtype is b.dtype)
    if a.dtype not in _FLOATS:  # gemm would widen the result, and PyTorch does not
        raise Unsupported(f"gemm gives no {a.dtype} result from {a.dtype}")
    return Product({"a": a, "b": b})


def _added(product: Product, addend: Tensor, beta: Scalar, alpha: Scalar) -> Product:
    """beta · addend + alpha · product. At a beta of 0 the addend is not read, so a NaN in it goes nowhere."""
    a, b = product.inputs["a"], product.inputs["b"]
    is_matrix = len(b.shape) > 1
    spread = addend.layout.broadcast_to(a.shape[:-1] + (b.shape[-1:] if is_matrix else ()))
    _require(addend.dtype is a.dtype)
    if alpha.kind == 0:
        raise Unsupported("alpha is 0, so a NaN in a factor must not reach the result")
    if beta.kind == 0:
        return Product(product.inputs, alpha=alpha)
    if beta.kind == 1 and is_matrix and not any(spread.strides[:-1]) and not addend.is_out:
        return Product(
            {**product.inputs, "bias": addend.viewed(b.shape[-1:], spread.strides[-1:])}, alpha=alpha
        )
    return Product({**product.inputs, "c": addend}, alpha=alpha, beta=beta)


def _blocks(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> tuple[Block | None, Block | None]:
    """PyTorch tells the kind of scaling from the scales' shapes and strides, and tries these in turn."""
    (m, k), n = a.shape, b.shape[1]

    def lies(scale: Tensor, shape: tuple[int, int], order: Order) -> bool:
        dense = Layout.dense(shape, order)
        return (scale.shape, scale.layout.strides) == (dense.shape, dense.strides)

    if scale_a.layout.size == scale_b.layout.size == 1:
        return None, None
    if lies(scale_a, (m, 1), "r") and lies(scale_b, (1, n), "r"):
        return None, None
    # cuBLAS pads each line of block scales to a multiple of four. At these sizes, that changes nothing.
    if m % 4 == k % 512 == 0 and lies(scale_a, block_counts((m, k), ROW_BLOCK), "c"):
        if lies(scale_b, block_counts((k, n), SQUARE_BLOCK), "c"):
            return ROW_BLOCK, SQUARE_BLOCK
        if lies(scale_b, block_counts((k, n), COLUMN_BLOCK), "r"):
            return ROW_BLOCK, COLUMN_BLOCK
    raise Unsupported("gemm does not take scales that are laid out like these")
