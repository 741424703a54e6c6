"""The operators `gemm::matmul`, `grouped_matmul` and `packed_matmul`, for tracers and tensor subclasses.

An eager call on plain tensors never comes here, since PyTorch's dispatcher costs more than the rest of it.
`gemm::linear` and `gemm::gated_mlp` are a converted model's operators, and their kernels are in the native
module. The second is made of the first, `gemm::gate` and `gemm::gate_gradient`.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._functorch import eager_transforms
from torch.utils.flop_counter import register_flop_formula

from gemm.dtypes import DType
from gemm.epilogue import GATES
from gemm.errors import Unsupported
from gemm.formats import Scale
from gemm.layout import Layout
from gemm.operands import ROLES, Operand
from gemm.packing import PackedBytes
from gemm.runtime.call import Call, Options
from gemm.runtime.plans import multiply
from gemm.runtime.problem import literal_problem
from gemm.torch.schema import (
    DENSE,
    FIRST_OF_A_CALL,
    FIRST_PACKING,
    GROUPED,
    PACKED,
    PRODUCTS,
    Settings,
    Tensors,
    define,
    schema,
    shapes_of,
    split,
)
from gemm.torch.tensors import check_values, has_tangent

_GATE_INPUTS, _GATE_BIASES = "Tensor input, Tensor gate, Tensor up", "Tensor? gate_bias, Tensor? up_bias"


def compute(tensors: Tensors, settings: Settings) -> Tensor:
    """The product itself, unseen by PyTorch. The tensors may include the output."""
    arrays: dict[str, Any] = tensors
    if blocks := settings.blocks:
        arrays = arrays | {name: Scale(tensors.get(name), block) for name, block in blocks.items()}
    if settings.packing_a or settings.packing_b:
        arrays = arrays | {x: PackedBytes(tensors[x], y, x == "b") for x, y in settings.packings.items()}
    arguments: list[Any] = [*map(arrays.get, ROLES), *settings[FIRST_OF_A_CALL:FIRST_PACKING]]
    result: Tensor = multiply(Call(*arguments))
    return result


def register_shardings() -> None:
    """Importing DTensor is slow, and no tensor is one until something else has imported it."""
    if "torch.distributed.tensor" in sys.modules:
        import gemm.torch.sharding  # noqa: F401


def call(tensors: Tensors, settings: Settings) -> Tensor:
    """The product, through its operator."""
    register_shardings()
    if not (settings.backend is None or isinstance(settings.backend, str)):
        settings = settings._replace(backend=settings.backend.name)
    if settings.packing_a or settings.packing_b:
        packed: Tensor = torch.ops.gemm.packed_matmul.default(*[tensors.get(x) for x in PACKED], *settings)
        return packed
    operator, names = (
        (torch.ops.gemm.grouped_matmul, GROUPED) if "offsets" in tensors else (torch.ops.gemm.matmul, DENSE)
    )
    result: Tensor = operator.default(*[tensors.get(name) for name in names], *settings[:FIRST_PACKING])
    return result


def _result_like(tensors: Tensors, settings: Settings) -> Tensor:
    """An empty result. Sizes may be symbols, and are then checked only when the product runs."""
    check_values(tensors["a"], *tensors.values())
    shapes, packings = shapes_of(tensors, settings), settings.packings
    a, b = shapes["a"], shapes["b"]
    dense = DType.bf16 if len(packings) == 2 else DType.parse(tensors["b" if "a" in packings else "a"].dtype)
    dtype = settings.out_dtype or getattr(torch, dense.default_output.value)
    if all(type(size) is int for x in tensors.values() for size in x.shape):
        operands = {
            name: Operand(
                DType.int32 if name == "offsets" else DType.parse(x.dtype), Layout.dense(tuple(x.shape))
            )
            for name, x in tensors.items()
        }
        for name, packing in packings.items():
            operands[name] = Operand(packing.format.element, Layout.dense(shapes[name]), packing=packing)
        blocks: dict[str, Any] = {ROLES[name].block: block for name, block in settings.blocks.items()}
        options = Options(settings.activation, dtype, settings.precision, **blocks)
        shape = literal_problem(operands, options).result_shape
    else:
        stack = b[:-2] if "offsets" not in tensors else shapes["offsets"] if len(b) == 2 else ()
        batch = torch.broadcast_shapes(a[:-2], stack)  # type: ignore[no-untyped-call]
        columns = (b[-1] // _halves(settings),) if len(b) > 1 else ()
        shape = (*batch, *a[-2:-1], *columns)
    result: Tensor = tensors["a"].new_empty(shape, dtype=dtype)
    return result


def _halves(settings: Settings) -> int:
    """The columns of B behind each one of the result."""
    return 2 if settings.activation in GATES else 1


def _define_product(name: str, names: Sequence[str]) -> None:
    def run(*arguments: Any) -> Tensor:
        tensors, settings = split(arguments, names)
        # A graph that was traced earlier comes here unchecked, and PyTorch would take its tangent for zero.
        if eager_transforms.JVP_NESTING or any(map(has_tangent, tensors.values())):
            raise Unsupported("gemm's operator has no forward-mode gradients; trace the model before convert")
        with torch.no_grad():
            return compute(tensors, settings)

    define(name, schema(names), run, lambda *arguments: _result_like(*split(arguments, names)))


def _define_layer(name: str, arguments: str, result: str, fake: Any = None) -> None:
    define(name, f"({arguments}, bool tf32, bool batch_invariant, str? backend) -> {result}", fake=fake)


def _result_of_linear(input: Tensor, weight: Tensor, bias: Tensor | None, *_: Any) -> Tensor:
    if input.is_meta or weight.is_meta or (bias is not None and bias.is_meta):
        # This comes first, so that bad arguments get its errors.
        result = torch.nn.functional.linear(input, weight, bias)
        check_values(input, weight, bias)
        return result
    return input.new_empty((*input.shape[:-1], weight.shape[0]))


def _results_of_gate(input: Tensor, gate: Tensor, up: Tensor, *others: Any) -> list[Tensor]:
    gate_bias, up_bias, _, saves_z = others[:4]
    hidden, _ = _result_of_linear(input, gate, gate_bias), _result_of_linear(input, up, up_bias)
    return [hidden, hidden.new_empty((*input.shape[:-1], 2 * gate.shape[0]))] if saves_z else [hidden]


def _gradient_of_z(of_result: Tensor, down: Tensor, z: Tensor, *_: Any) -> Tensor:
    return z.new_empty(z.shape)


for _name, _names in PRODUCTS.items():
    _define_product(_name, _names)
_define_layer("linear", "Tensor input, Tensor weight, Tensor? bias", "Tensor", _result_of_linear)
_define_layer(
    "gated_mlp", f"{_GATE_INPUTS}, Tensor down, {_GATE_BIASES}, Tensor? down_bias, str activation", "Tensor"
)
_define_layer(
    "gate", f"{_GATE_INPUTS}, {_GATE_BIASES}, str activation, bool saves_z", "Tensor[]", _results_of_gate
)
_define_layer(
    "gate_gradient", "Tensor of_result, Tensor down, Tensor z, str activation", "Tensor", _gradient_of_z
)


@register_flop_formula(torch.ops.gemm.gate)
def _gate_flops(input_shape: torch.Size, gate_shape: torch.Size, *_: Any, out_shape: Any) -> int:
    return 4 * math.prod(input_shape) * gate_shape[0]


@register_flop_formula(torch.ops.gemm.gate_gradient)
def _gate_gradient_flops(result_shape: torch.Size, down_shape: torch.Size, *_: Any, out_shape: Any) -> int:
    return 2 * math.prod(result_shape) * down_shape[1]


@register_flop_formula(torch.ops.gemm.linear)
def _layer_flops(input_shape: torch.Size, *_: Any, out_shape: torch.Size) -> int:
    return 2 * input_shape[-1] * math.prod(out_shape)


@register_flop_formula(torch.ops.gemm.grouped_matmul)
def _grouped_flops(a_shape: torch.Size, b_shape: torch.Size, *_: Any, out_shape: torch.Size) -> int:
    return 2 * math.prod(a_shape) * b_shape[-1]


@register_flop_formula(torch.ops.gemm.matmul)
def _flops(a_shape: torch.Size, *others: Any, out_shape: torch.Size) -> int:
    _, settings = split((a_shape, *others))
    return 2 * a_shape[-1] * _halves(settings) * math.prod(out_shape)


@register_flop_formula(torch.ops.gemm.packed_matmul, get_raw=True)
def _packed_flops(*arguments: Any, out_val: Tensor) -> int:
    tensors, settings = split(arguments, PACKED)
    return 2 * shapes_of(tensors, settings)["a"][-1] * _halves(settings) * out_val.numel()
