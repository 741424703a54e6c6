"""Linear layers that multiply with gemm."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

import gemm
from gemm.arrays.torch_routes import NeedsOperator, goes_through_torch
from gemm.arrays.torch_tensors import transposed
from gemm.binding import Binding
from gemm.errors import InvalidInput
from gemm.layout import MAX_ALIGNMENT
from gemm.lookup import bind_best, multiply
from gemm.registry import find_backend
from gemm.spec import Activation, Precision

Model = TypeVar("Model", bound=nn.Module)

#: A padded row starts on a cache line.
_PITCH_BYTES = 128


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
    return gemm.matmul(input, weight.t(), bias=bias, activation=activation, **options)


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
        return gemm.matmul(input, weight.t(), bias=bias, **self._options())

    def _options(self) -> dict[str, Any]:
        precision = self.precision if self.weight.dtype == torch.float32 else None
        return {"precision": precision, "batch_invariant": self.batch_invariant, "backend": self.backend}

    def _pad_weight(self) -> None:
        """The parameter becomes a view of the padded memory, so there is no second copy to go stale."""
        weight, size = self.weight, self.weight.element_size()
        is_plain = type(weight) is nn.Parameter and weight.is_contiguous()
        if self.pad and is_plain and weight.shape[0] > 1 and weight.shape[1] * size % MAX_ALIGNMENT:
            columns = weight.shape[1]
            unit = (_PITCH_BYTES if columns * size > 4 * _PITCH_BYTES else MAX_ALIGNMENT) // size
            weight.data = nn.functional.pad(weight.detach(), (0, -columns % unit))[:, :columns]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Linear:
        """A move to another device or type makes the weight dense again."""
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self._pad_weight()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        """So does a deep copy."""
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._pad_weight()

    def _load_from_state_dict(self, *arguments: Any, **keywords: Any) -> None:
        """And so does loading with `assign=True`."""
        super()._load_from_state_dict(*arguments, **keywords)
        self._pad_weight()

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """Formats such as safetensors take only dense tensors."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.pad and not keep_vars and (name := f"{prefix}weight") in destination:
            destination[name] = destination[name].contiguous()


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
            call. It is then not contiguous, which fused optimizers refuse.
    """
    if not isinstance(model, nn.Module):
        raise InvalidInput(f"convert takes a torch.nn.Module, not {type(model).__name__}")
    if precision not in (None, "tf32"):
        raise InvalidInput(f'the precision of a layer is None or "tf32", not {precision!r}')
    if backend is not None:
        backend = find_backend(backend).name
    owners = Counter(id(p) for module in model.modules() for p in module.parameters(recurse=False))
    for module in model.modules():
        if type(module) in (nn.Linear, Linear):
            module.__class__ = Linear
            assert isinstance(module, Linear)
            module.batch_invariant, module.precision, module.backend = batch_invariant, precision, backend
            # The other owner of a tied weight would put the padded view in the state dict.
            module.pad = pad and owners[id(module.weight)] == 1
            module._pad_weight()
    return model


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
            names.update(gemm.warm(rows, layer.weight.t(), bias=layer.bias, **layer._options()))
    return sorted(names)
