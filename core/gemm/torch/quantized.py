"""The product of a layer that quantises its input too. Its gradient passes straight through that rounding.

`gemm::quantized_linear` is the operator for every format. `gemm::fp8_linear` is the native module's shorter
way for block-scaled FP8 with no gradient, which hands back to the first whatever it cannot serve.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from gemm.dtypes import DType
from gemm.errors import InvalidInput, Unsupported
from gemm.formats import Scale
from gemm.packed import pack
from gemm.packing import PackedBytes, Packing, parse_packing
from gemm.runtime import warming
from gemm.runtime.call import Call
from gemm.runtime.plans import multiply
from gemm.torch import calls
from gemm.torch.aten import ROW_BLOCK, SQUARE_BLOCK
from gemm.torch.handover import may_be_stored
from gemm.torch.native import has_layers
from gemm.torch.obstacles import obstacle
from gemm.torch.quantizers import dense_stack, dequantized, quantized, spread_scales
from gemm.torch.schema import define
from gemm.torch.tensors import FLOATS_TO_FP32, check_memory, check_values, constant

_SETTINGS = "bool batch_invariant, str? backend"
_OPERANDS = "Tensor input, Tensor weight, Tensor? scales, Tensor? bias"


class Weight(NamedTuple):
    """[N, K], or a stack of experts: e4m3 and the scales of its square blocks, or a packed matrix's bytes."""

    data: Tensor
    scales: Tensor | None = None
    packing: str = ""
    #: The format that the input is given.
    activations: str = "fp8"

    @property
    def shape(self) -> tuple[int, int]:
        return _sides(self.packing) if self.packing else (self.data.shape[-2], self.data.shape[-1])


class QuantizingLayer:
    """Another library's layer whose weight is quantised already, with the settings of `convert`."""

    batch_invariant: bool = False
    backend: str | None = None

    def quantized_weight(self) -> Weight | None:
        """None if it is of a kind that gemm leaves to that library."""
        raise NotImplementedError


def fp8_planes(data: Tensor, packing: Packing) -> Weight:
    """Views of the bytes of "fp8" matrices, which must be in the public order."""
    pitch, start, end, down, across = _fp8_places(packing.text)
    values = data[..., :start].view(torch.float8_e4m3fn).view(*data.shape[:-1], packing.rows, pitch)
    scales = data[..., start:end].view(torch.float32).view(*data.shape[:-1], down, across)
    return Weight(values[..., : packing.columns], scales)


def quantized_linear(
    input: Tensor,
    weight: Weight,
    bias: Tensor | None,
    batch_invariant: bool,
    backend: str | None,
    offsets: Tensor | None = None,
) -> Tensor:
    """The result has the input's type. With `offsets`, each group of its rows meets one matrix."""
    if reason := obstacle(("the input", input)):
        raise Unsupported(f"{reason}, and a layer that quantises its input takes only plain tensors")
    input = calls.lowered(input)
    if bias is not None and bias.dtype != input.dtype:
        bias = bias.float()
    is_trained = torch.is_grad_enabled() and (
        input.requires_grad or (bias is not None and bias.requires_grad)
    )
    if not (is_trained or weight.packing or offsets is not None or may_be_stored()) and has_layers():
        return _FP8_LINEAR(input, weight.data, weight.scales, bias, batch_invariant, backend)
    data, scales, packing, activations = weight
    return _QUANTIZED_LINEAR(
        input, data, scales, bias, offsets, packing, activations, batch_invariant, backend
    )


def warm(
    rows: Tensor, weight: Weight, bias: Tensor | None, batch_invariant: bool, backend: str | None
) -> list[str]:
    """For inputs like `rows`, or with fewer. Quantising them builds that kernel too."""
    rows = calls.lowered(rows)
    bias = bias if bias is None or bias.dtype == rows.dtype else bias.float()
    return warming.warm(**_factors(rows, weight), bias=bias, batch_invariant=batch_invariant, backend=backend)


def _factors(rows: Tensor, weight: Weight) -> dict[str, Any]:
    """The arguments of `matmul` that the input and the weight decide."""
    if weight.scales is None:
        b = PackedBytes(weight.data, parse_packing(weight.packing), is_transposed=True)
        return {"a": pack(rows.detach(), weight.activations), "b": b, "out_dtype": rows.dtype}
    values, scales = quantized(rows.contiguous(), ROW_BLOCK, DType.e4m3, is_turned=False)
    return {
        "a": values,
        "b": weight.data.mT,
        "scale_a": Scale(scales, ROW_BLOCK),
        "scale_b": Scale(weight.scales.mT, SQUARE_BLOCK),
        "out_dtype": rows.dtype,
    }


def _run(input: Tensor, data: Tensor, scales: Tensor | None, bias: Tensor | None, *others: Any) -> Tensor:
    offsets, packing, activations, batch_invariant, backend = others
    n, k = (weight := Weight(data, scales, packing, activations)).shape
    if input.dtype not in FLOATS_TO_FP32 or input.shape[-1:] != (k,):
        raise InvalidInput(
            f"the layer takes fp16, bf16 or fp32 rows of {k}, not {input.dtype} of shape {tuple(input.shape)}"
        )
    check_memory(input, "input")
    with torch.no_grad():
        factors = _factors(input.reshape(math.prod(input.shape[:-1]), k), weight)
        call = Call(**factors, bias=bias, offsets=offsets, batch_invariant=batch_invariant, backend=backend)
        result: Tensor = multiply(call)
    return result.view(*input.shape[:-1], n)


def _result_like(
    input: Tensor, data: Tensor, scales: Tensor | None, bias: Tensor | None, *others: Any
) -> Tensor:
    check_values(input, data, scales, bias)
    n, _ = Weight(data, scales, "" if scales is not None else others[1]).shape
    return input.new_empty((*input.shape[:-1], n))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, data, scales, bias, offsets, ctx.packing, _, ctx.batch_invariant, ctx.backend = inputs
    ctx.bias_dtype = None if bias is None else bias.dtype
    ctx.save_for_backward(data, scales, offsets)


def _gradients(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    """Of the input and of the bias. The weight is frozen."""
    data, scales, offsets = ctx.saved_tensors
    of_input = of_bias = None
    if ctx.needs_input_grad[0]:
        if scales is None:  # experts never have such a format
            b = dequantized(data, parse_packing(ctx.packing)).to(upstream.dtype)
        elif offsets is None:
            b = _values(data, scales).to(upstream.dtype)
        else:
            b = dense_stack(_values, math.prod(data.shape[1:]), upstream.dtype, data, scales)
        settings = {"batch_invariant": ctx.batch_invariant, "backend": ctx.backend}
        of_input = calls.multiply(Call(upstream, b, offsets=offsets, **settings))
    if ctx.needs_input_grad[3]:
        of_bias = upstream.reshape(-1, upstream.shape[-1]).sum(0, dtype=torch.float32).to(ctx.bias_dtype)
    return of_input, None, None, of_bias, *[None] * 5


def _values(data: Tensor, scales: Tensor) -> Tensor:
    return data.float() * spread_scales(scales, SQUARE_BLOCK, *data.shape[-2:])


def _sides(packing: str) -> tuple[int, int]:
    return parse_packing(packing).rows, parse_packing(packing).columns


@constant
def _fp8_places(packing: str) -> tuple[int, ...]:
    """The pitch of the codes, where the scales start and end, and their shape."""
    codes, scales = parse_packing(packing).planes.values()
    return codes.order.padded(codes.shape)[1], scales.offset, scales.offset + scales.nbytes, *scales.shape


_FURTHER = "Tensor? offsets, str packing, str activations"
define("quantized_linear", f"({_OPERANDS}, {_FURTHER}, {_SETTINGS}) -> Tensor", _run, _result_like)
define("fp8_linear", f"({_OPERANDS}, {_SETTINGS}) -> Tensor", fake=_result_like)
torch.library.register_autograd("gemm::quantized_linear", _gradients, setup_context=_remember)
_QUANTIZED_LINEAR: Callable[..., Tensor] = torch.ops.gemm.quantized_linear.default
_FP8_LINEAR: Callable[..., Tensor] = torch.ops.gemm.fp8_linear.default


@register_flop_formula([torch.ops.gemm.quantized_linear, torch.ops.gemm.fp8_linear])
def _flops(input_shape: torch.Size, *_: Any, out_shape: torch.Size) -> int:
    return 2 * input_shape[-1] * math.prod(out_shape)
