"""From the arguments of `gemm.matmul` to those of its operator. `torch.compile` traces all of this."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from gemm.dtypes import DType
from gemm.errors import InvalidInput, Unsupported
from gemm.operands import ADDENDS, ROLES, SCALES
from gemm.runtime.call import Call
from gemm.runtime.config import fixed_fields
from gemm.runtime.conversions import divided_axis, is_narrow, read_offsets
from gemm.torch import operators
from gemm.torch.gradients import has_gradient, product, refuse_grouped_gradient
from gemm.torch.obstacles import is_transformed, refuse_subclass
from gemm.torch.repeats import is_under_a_mode
from gemm.torch.schema import Settings, Tensors
from gemm.torch.tensors import FLOATS_TO_FP32, TORCH, check_memory, constant, has_tangent, refuse_transforms


def detour(call: Call) -> Tensor | None:
    """The result of a call that PyTorch must see, or None if it can go straight to a kernel."""
    return multiply(call) if is_seen(call) else None


def is_seen(call: Call) -> bool:
    """By a compiler or a tracer, by autocast or autograd, or by a subclass."""
    if torch.compiler.is_dynamo_compiling() or torch._C._is_any_autocast_enabled():
        return True
    if torch.is_grad_enabled():
        for x in call.arrays:
            if getattr(x, "requires_grad", False):
                return True
    return any(isinstance(x, Tensor) and TORCH.obstacle(x) for x in call.arrays)


def multiply(call: Call) -> Tensor:
    tensors, options = _as_tensors(call) if call.may_convert else call.given, call.options
    needs_gradient = _check(tensors)
    out, out_dtype, precision = tensors.pop("d", None), torch_dtype(options.out_dtype), options.precision
    if out is None:
        tensors, precision = autocast(tensors, out_dtype, precision)

    config = options.config
    settings = Settings(
        *(options.block_a or (0, 0)),
        *(options.block_b or (0, 0)),
        *(call.alpha, call.beta, options.activation, out_dtype, precision),
        bool(options.batch_invariant),
        options.backend,
        None if options.device is None else str(options.device),
        config if config is None or isinstance(config, str) else _config_text(config),
        options.packing_a,
        options.packing_b,
    )
    is_differentiable = has_gradient(tensors, settings)
    if needs_gradient and not is_differentiable:
        refuse_grouped_gradient()
    if out is None:
        return product(tensors, settings) if is_differentiable else operators.call(tensors, settings)
    if needs_gradient:
        raise Unsupported("a product with out= has no gradient; leave out= off, or use torch.no_grad()")
    if type(out) is Tensor and not torch.compiler.is_compiling() and not is_under_a_mode():
        return operators.compute({**tensors, "d": out}, settings)
    result = operators.call(tensors, settings._replace(out_dtype=out_dtype or out.dtype))
    if (result.shape, result.dtype) != (out.shape, out.dtype):
        raise InvalidInput(f"out is {out.dtype} {tuple(out.shape)}, not {result.dtype} {tuple(result.shape)}")
    check_memory(out, "out")
    written: Tensor = out.copy_(result)
    return written


def _as_tensors(call: Call) -> Tensors:
    """What the runtime's `convert` does, in steps that a compiler can trace."""
    given = call.given
    a = given["a"]
    for role in SCALES:
        if isinstance(scale := given.get(role.name), float):
            given[role.name] = a.new_full((1,), scale, dtype=torch.float32)
        elif isinstance(scale, Tensor) and is_narrow(scale.dtype):
            check_memory(scale, role.argument)
            given[role.name] = scale.float()
    if isinstance(ends := given.get("offsets"), (list, tuple)):
        given["offsets"] = (
            _traced_offsets(ends, call) if torch.compiler.is_compiling() else read_offsets(call)
        )
    return given


def autocast(tensors: Tensors, out_dtype: Any, precision: Any) -> tuple[Tensors, Any]:
    """The tensors and the precision, as any autocast that is active makes them."""
    is_packed = tensors["a"].dtype == torch.uint8
    if not (low := lowered_dtype(tensors["b" if is_packed else "a"])):
        return tensors, precision
    cast = {name: _cast(name, tensors[name], low) for name in ("a", "b")}
    # An addend is never rounded: it has the output's type, or is added in fp32.
    for name in [role.name for role in ADDENDS]:
        if name in tensors and tensors[name].dtype != (out_dtype or low):
            cast[name] = _cast(name, tensors[name], torch.float32)
    return {**tensors, **cast}, None if precision == "tf32" else precision


def lowered_dtype(tensor: Tensor) -> torch.dtype | None:
    """The type that autocast gives an operand, or None if it leaves it alone."""
    kind = tensor.device.type
    if tensor.dtype in FLOATS_TO_FP32 and kind != "meta" and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return None


def lowered(tensor: Tensor) -> Tensor:
    """As any autocast that is active makes it."""
    low = lowered_dtype(tensor)
    return _cast("the input", tensor, low) if low else tensor


def _cast(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if tensor.dtype == dtype or tensor.dtype not in FLOATS_TO_FP32:
        return tensor
    check_memory(tensor, name)
    return tensor.to(dtype)


def _traced_offsets(ends: Any, call: Call) -> Tensor:
    """They are checked here, since the operator only clamps those that it finds on a GPU."""
    start: Any = 0
    axis, size = divided_axis(call) or ("M", math.inf)
    for end in ends:
        if not isinstance(end, (int, torch.SymInt)) or not start <= end <= size:
            raise InvalidInput(f"offsets must be integers that never fall, from 0 to {axis}")
        start = end
    return torch.tensor(ends, dtype=torch.int64, device=call.given["a"].device)


def torch_dtype(dtype: object) -> Any:
    return dtype if dtype is None or isinstance(dtype, torch.dtype) else getattr(torch, _dtype_name(dtype))


def _check(tensors: Tensors) -> bool:
    """Refuse what would otherwise be dropped or bypassed, and tell whether a gradient is needed."""
    if is_transformed():
        refuse_transforms()
    needs_gradient, device = False, tensors["a"].device
    for role, array in tensors.items():
        name = ROLES[role].argument
        if not isinstance(array, Tensor):
            raise InvalidInput(f"a PyTorch tensor is needed for {name} too, not {type(array).__name__}")
        if array.is_nested:
            raise Unsupported(f"{name}: gemm takes no nested tensors; multiply its values()")
        refuse_subclass(name, array)
        if array.device != device:
            raise InvalidInput(f"a is on {device} and {name} is on {array.device}")
        if has_tangent(array):
            raise Unsupported(f"{name}: gemm has no forward-mode gradients; use torch.autograd.grad")
        needs_gradient = needs_gradient or array.requires_grad
    return needs_gradient and torch.is_grad_enabled()


@constant
def _dtype_name(dtype: object) -> str:
    return DType.parse(dtype).value


@constant
def _config_text(config: object) -> str:
    return ",".join(f"{name}={value}" for name, value in fixed_fields(config))
