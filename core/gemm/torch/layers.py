"""Linear layers that multiply with gemm."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

import gemm
from gemm.arrays.torch_routes import NeedsOperator, goes_through_torch
from gemm.arrays.torch_tensors import transposed
from gemm.binding import Binding
from gemm.errors import InvalidInput
from gemm.lookup import bind_best, multiply
from gemm.registry import find_backend
from gemm.spec import Activation, Precision
from gemm.torch import padding

Model = TypeVar("Model", bound=nn.Module)


def linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: Activation | None = None,
    **options: Any,
) -> Tensor:
    """`torch.nn.functional.linear`, and any activation, in one kernel. `options` go to `gemm.matmul`."""
    if not isinstance(weight, Tensor) or weight.ndim not in (1, 2):
        raise InvalidInput(
            f"weight must be a tensor of shape [N, K], not {getattr(weight, 'shape', weight)!r}"
        )
    return gemm.matmul(input, _turned(weight), bias=bias, activation=activation, **options)


def _turned(weight: Tensor) -> Tensor:
    """In inference mode, PyTorch cannot make a view of a DTensor that was made outside it."""
    if not torch.compiler.is_compiling() and torch.is_inference_mode_enabled() and not weight.is_inference():
        with torch.inference_mode(False), torch.no_grad():
            return weight.t()
    return weight.t()


class Linear(nn.Linear):
    """What `convert` makes of a `torch.nn.Linear`. It has the same parameters and state dict."""

    batch_invariant: bool = False
    precision: Precision | None = None
    backend: str | None = None
    #: Whether a weight whose rows do not start on 16 bytes is kept in memory where they do.
    pad: bool = False

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        if not goes_through_torch(input, weight):  # eager inference is often bound by the host
            precision = self.precision and self._options()["precision"]
            settings = (None, None, precision, self.batch_invariant, self.backend, None, ())
            arrays = [input, weight, None, None, bias, None, None, None]
            try:
                output: Tensor = multiply(_bind_transposed, arrays, 1.0, None, settings)
                return output
            except NeedsOperator:
                pass
        return gemm.matmul(input, _turned(weight), bias=bias, **self._options())

    def _options(self) -> dict[str, Any]:
        precision = self.precision if self.weight.dtype == torch.float32 else None
        return {"precision": precision, "batch_invariant": self.batch_invariant, "backend": self.backend}

    def train(self, mode: bool = True) -> Linear:
        if super().train(mode).pad and not padding.is_safe(self):
            self._keep_padding(wanted=False)
        return self

    def _keep_padding(self, wanted: bool = True) -> None:
        """Once it is given up, it stays so: memory that kept moving would leave CUDA graphs behind."""
        if self.pad and wanted and padding.is_safe(self):
            padding.pad(self.weight)
        elif self.pad:
            self.pad = False
            for parameter in self.parameters():
                padding.unpad(parameter)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Linear:
        """A move to another device or type makes the weight dense again."""
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self._keep_padding()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        """So does a deep copy."""
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._keep_padding()

    def _load_from_state_dict(self, *arguments: Any, **keywords: Any) -> None:
        """And so does loading with `assign=True`."""
        super()._load_from_state_dict(*arguments, **keywords)
        self._keep_padding()

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, parameter in self.named_parameters(recurse=False) if self.pad and not keep_vars else ():
            if padding.is_padded(parameter):
                destination[prefix + name] = padding.dense_entry(self, name, prefix + name)


def _bind_transposed(signatures: tuple[Any, ...], *rest: Any) -> Binding:
    """Bind as if b were transposed, which spares making that view in each call."""
    a, b, *others = signatures
    return bind_best((a, transposed(b), *others), *rest)


def convert(
    model: Model,
    *,
    batch_invariant: bool = False,
    precision: Precision | None = None,
    backend: str | None = None,
    pad: bool = True,
) -> Model:
    """Make each `torch.nn.Linear` of `model` multiply with gemm, in place, and give the model back.

    Parameters, hooks and ties stay as they are. A subclass of `Linear` is left alone, since it may do more.

    Args:
        precision: "tf32" lets the layers that are in fp32 use it.
        pad: Keep a weight whose rows do not start on 16 bytes in padded memory, which spares a copy in each
            call. It is then not contiguous, and its entry in the state dict is a copy. So this is done only
            to a layer that is frozen or in eval mode, and not under `torch.distributed`.
    """
    if not isinstance(model, nn.Module):
        raise InvalidInput(f"convert takes a torch.nn.Module, not {type(model).__name__}")
    if precision not in (None, "tf32"):
        raise InvalidInput(f'the precision of a layer is None or "tf32", not {precision!r}')
    if backend is not None:
        backend = find_backend(backend).name
    owners = Counter(_memory(p) for module in model.modules() for p in module.parameters(recurse=False))
    for module in model.modules():
        if type(module) is Linear or (type(module) is nn.Linear and not _is_wrapped(module)):
            module.__class__ = Linear
            assert isinstance(module, Linear)
            module.batch_invariant, module.precision, module.backend = batch_invariant, precision, backend
            # The other owner of a tied weight would put the padded view in the state dict.
            pads = pad and owners[_memory(module.weight)] == 1
            module.pad = module.pad or (pads and padding.is_safe(module))
            module._keep_padding(pads)
        # In inference, PyTorch's own encoders would read the layers' weights and never call them.
        elif isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False
    _report_leftovers(model, batch_invariant)
    return model


def _memory(parameter: Tensor) -> int:
    """The same for tied parameters."""
    return (type(parameter) is nn.Parameter and parameter.data_ptr()) or id(parameter)


def _is_wrapped(module: nn.Module) -> bool:
    """As by the hooks of `accelerate`, which would go on calling PyTorch's `forward`."""
    return "forward" in vars(module)


def _may_multiply(module: nn.Module) -> bool:
    has_matrix = any(not is_lazy(p) and p.ndim > 1 for p in module.parameters(recurse=False))
    only_looks_up = isinstance(module, nn.Embedding | nn.EmbeddingBag)
    return isinstance(module, nn.Linear) or (has_matrix and not only_looks_up)


def _report_leftovers(model: nn.Module, batch_invariant: bool) -> None:
    others = [module for module in model.modules() if type(module) is not Linear and _may_multiply(module)]
    if wrapped := sum(type(module) is nn.Linear for module in others):
        warnings.warn(
            f"{wrapped} of the linear layers had their forward replaced, and stay PyTorch's; convert first",
            stacklevel=3,
        )
    elif not any(type(module) is Linear for module in model.modules()):
        warnings.warn("the model has no torch.nn.Linear, so nothing was converted", stacklevel=3)
    if batch_invariant and (kinds := sorted({type(module).__name__ for module in others})):
        warnings.warn(
            f"these layers are left to PyTorch, and are not batch-invariant: {', '.join(kinds)}", stacklevel=3
        )


def warm(model: nn.Module, max_rows: int) -> list[str]:
    """`gemm.warm` for each converted layer, on dense inputs of up to `max_rows` tokens in all."""
    layers = {
        (
            m.weight.shape,
            m.weight.stride(),
            m.weight.dtype,
            m.weight.device,
            m.bias is None,
            *m._options().values(),
        ): m
        for m in model.modules()
        if isinstance(m, Linear)
    }
    if not layers:
        raise InvalidInput("the model has no converted layer; call gemm.torch.convert first")
    if not isinstance(max_rows, int) or max_rows < 1:
        raise InvalidInput(f"max_rows must be a whole number of at least 1, not {max_rows!r}")
    names: set[str] = set()
    with torch.no_grad():
        for layer in layers.values():
            rows = layer.weight.new_empty(max_rows, layer.in_features)
            names.update(gemm.warm(rows, _turned(layer.weight), bias=layer.bias, **layer._options()))
    return sorted(names)
