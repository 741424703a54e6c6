"""Linear layers that multiply with gemm."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import has_torch_function_variadic

from gemm.contract import Backend
from gemm.epilogue import Activation
from gemm.errors import InvalidInput, Unsupported
from gemm.formats import Scale, block_counts
from gemm.packing import PackedBytes
from gemm.runtime.call import Call
from gemm.runtime.plans import multiply
from gemm.spec import Precision
from gemm.torch import calls
from gemm.torch.gradients import product
from gemm.torch.handover import is_ordinary, may_be_stored, patch, reason_to_hand_over, suits_operator
from gemm.torch.native import has_layers
from gemm.torch.obstacles import refuse_handover, refuse_subclass
from gemm.torch.operators import register_shardings
from gemm.torch.packed import are_values_loaded
from gemm.torch.schema import Settings, Tensors
from gemm.torch.tensors import allows_tf32, check_memory

_LINEAR: Callable[..., Tensor] = torch.ops.gemm.linear.default
_dispatch_modes = torch._C._len_torch_dispatch_stack


def linear(
    input: Tensor | PackedBytes,
    weight: Tensor | PackedBytes,
    bias: Tensor | None = None,
    *,
    c: Tensor | None = None,
    alpha: float = 1.0,
    beta: float | None = None,
    activation: Activation | None = None,
    scale_a: Tensor | Scale | float | None = None,
    scale_b: Tensor | Scale | float | None = None,
    out: Tensor | None = None,
    out_dtype: object = None,
    precision: Precision | None = None,
    batch_invariant: bool = False,
    backend: str | Backend | None = None,
    device: object = None,
    config: object = None,
) -> Tensor:
    """`torch.nn.functional.linear`, and any activation, in one kernel. The keywords are `gemm.matmul`'s.

    Args:
        scale_b: The weight's scale, as the weight is passed: one value, [N], [N, 1], or blocks of [N, K].
    """
    b: Any
    if isinstance(weight, PackedBytes) and len(weight.data.shape) == 1:
        b = weight.T
    elif not isinstance(weight, Tensor) or weight.ndim not in (1, 2):
        raise InvalidInput(
            f"weight must be a tensor of shape [N, K], not {getattr(weight, 'shape', weight)!r}"
        )
    else:
        scale_b = None if scale_b is None else _turned_scale(scale_b, weight)
        b = _turned("weight", weight)
    if not isinstance(input.data if isinstance(input, PackedBytes) else input, Tensor):
        raise InvalidInput(f"input must be a tensor, not {type(input).__name__}")
    options = activation, out_dtype, precision, batch_invariant, backend, device, config
    return result_of(Call(input, b, out, c, bias, scale_a, scale_b, None, alpha, beta, *options))


def result_of(call: Call) -> Tensor:
    """A compiler sees an operator, and so does a mode, such as the one that counts FLOPs."""
    is_watched = torch.compiler.is_dynamo_compiling() or _dispatch_modes()
    result: Tensor = calls.multiply(call) if is_watched else multiply(call, calls.detour)
    return result


def _turned_scale(scale: Any, weight: Tensor) -> Any:
    """The scale of the weight's transpose."""
    n, k = weight.shape[0] if weight.ndim == 2 else 1, weight.shape[-1]
    if isinstance(scale, Scale) and isinstance(scale.array, Tensor):
        if scale.array.shape[-2:] != (counts := block_counts((n, k), scale.block)):
            raise InvalidInput(
                f"scale_b has shape {tuple(scale.array.shape)}; "
                f"blocks of {scale.block} over a weight of {(n, k)} need {counts}"
            )
        return Scale(_turned("scale_b", scale.array), scale.block[::-1])
    if not isinstance(scale, Tensor) or scale.ndim < 2:
        return scale
    if scale.shape[-1] == 1:
        return _turned("scale_b", scale)
    if scale.shape[-1] == k:  # for a square weight, [1, N] could mean either
        raise InvalidInput(
            f"scale_b has shape {tuple(scale.shape)}, which runs along K of a weight of {(n, k)}; give one "
            f"for each output as shape {(n,)} or {(n, 1)}, or name a block with gemm.Scale"
        )
    return scale


def _turned(name: str, tensor: Tensor) -> Tensor:
    refuse_subclass(name, tensor)
    check_memory(tensor, name)
    return transposed(tensor) if tensor.ndim > 1 else tensor


def transposed(tensor: Tensor) -> Tensor:
    """In inference mode, PyTorch cannot make a view of a DTensor that was made outside it."""
    if not torch.compiler.is_compiling() and torch.is_inference_mode_enabled() and not tensor.is_inference():
        with torch.inference_mode(False), torch.no_grad():
            return tensor.transpose(-1, -2)
    return tensor.transpose(-1, -2)


class Layer:
    """What the converted layers share: the settings that `convert` was given, and the product."""

    batch_invariant: bool = False
    precision: Precision | None = None
    backend: str | None = None
    __jit_ignored_attributes__ = ("batch_invariant", "precision", "backend")

    def _patch(self) -> str | None:
        """What has replaced the stock layer's way to its product."""
        raise NotImplementedError

    def __prepare_scriptable__(self) -> Layer:
        refuse_handover("TorchScript is compiling the layer", self.batch_invariant, self.backend)
        if reason := self._patch():
            raise Unsupported(f"{reason}, which TorchScript would not see; script the model unconverted")
        return self

    def _as_rows(self, weight: Tensor) -> Tensor:
        """The weight as [N, K]."""
        return weight

    def _by_pytorch(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return nn.functional.linear(input, weight, bias)

    def _multiply(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """A parametrized weight is computed anew at each reading, so it is read once."""
        invariant, backend = self.batch_invariant, self.backend
        is_bound, reason, rows = invariant or backend is not None, None, self._as_rows(weight)
        if suits_operator(input, rows, bias, is_bound) and has_layers():
            return _LINEAR(input, rows, bias, self.precision == "tf32", bool(invariant), backend)
        try:
            if not has_layers() and (output := self._from_plan_cache(input, rows, bias)) is not None:
                return output
            if not (reason := reason_to_hand_over(input, rows, bias, is_bound)):
                if not (is_bound or may_be_stored()) and has_layers():  # a DTensor, for one
                    register_shardings()
                    return _LINEAR(input, rows, bias, self.precision == "tf32", False, None)
                tensors, precision = self._operands(input, rows, bias)
                chosen = Settings(precision=precision, batch_invariant=bool(invariant), backend=backend)
                return product(tensors, chosen)
        except Unsupported as refusal:  # by every backend
            if is_bound:
                raise
            warnings.warn(f"leaving a product to PyTorch: {refusal}", RuntimeWarning, stacklevel=1)
        output = self._by_pytorch(input, weight, bias)  # first, so that bad arguments get its errors
        refuse_handover(reason, invariant, backend)
        return output

    def _from_plan_cache(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
        """Eager inference is often bound by the host, so without the native module it goes straight there."""
        if (
            has_torch_function_variadic(input, weight, bias)
            or torch.compiler.is_dynamo_compiling()
            or _dispatch_modes()
            or not is_ordinary(weight, bias)
            or (weight.requires_grad and torch.is_grad_enabled())
        ):
            return None
        call = Call(
            input,
            weight,
            bias=bias,
            precision=self._precision(weight),
            batch_invariant=self.batch_invariant,
            backend=self.backend,
            b_is_transposed=True,
        )
        output: Tensor = multiply(call, _decline_unless_plain)
        return None if output is NotImplemented else output

    def _operands(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensors, Any]:
        """The tensors and the precision of `matmul`."""
        tensors = {"a": input, "b": _turned("weight", weight), **({} if bias is None else {"bias": bias})}
        return calls.autocast(tensors, None, self._precision(weight))

    def _precision(self, weight: Tensor) -> Precision | None:
        if weight.dtype != torch.float32:
            return None
        return "tf32" if weight.is_cuda and allows_tf32() else self.precision


class Linear(Layer, nn.Linear):
    """What `convert` makes of a `torch.nn.Linear`. It has the same parameters and state dict."""

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            return nn.functional.linear(input, self.weight, self.bias)
        else:  # noqa: RET505  # TorchScript skips only a branch
            reason = patch()  # TorchScript cannot even parse `:=`
            if reason:
                refuse_handover(reason, self.batch_invariant, self.backend)
                return super().forward(input)
            return self._multiply(input, self.weight, self.bias)

    def _patch(self) -> str | None:
        return patch()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "qconfig":  # which PyTorch's eager quantisation gives to each module that it visits
            warnings.warn(
                "quantize_dynamic and its kin choose layers by their exact class, so they skip the ones that "
                "gemm has converted; quantise the model before gemm.torch.convert",
                stacklevel=1,
            )
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Version 0.1.0 pickled padded weights, which gloo and the fused optimizers would corrupt."""
        was_padded = state.pop("pad", False)
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if was_padded and are_values_loaded():
            for parameter in self.parameters():
                if parameter.ndim == 2 and parameter.stride(0) > parameter.shape[1]:
                    parameter.data = parameter.data.contiguous()


def _decline_unless_plain(call: Call) -> Any:
    """A layer's detour. It declines a call that PyTorch must see, or must compute."""
    given, options = call.given, call.options
    is_bound = options.batch_invariant or options.backend is not None
    if calls.is_seen(call) or reason_to_hand_over(given["a"], given["b"], given.get("bias"), is_bound):
        return NotImplemented
    check_memory(given["b"], "weight")
    return None
