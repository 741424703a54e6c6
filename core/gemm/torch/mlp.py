"""A gated MLP of `transformers`, with its gate fused into a product in both passes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from gemm.epilogue import Activation
from gemm.errors import Unsupported
from gemm.packing import PackedBytes
from gemm.runtime import warming
from gemm.torch.calls import lowered, lowered_dtype
from gemm.torch.handover import patch, suits_operator
from gemm.torch.layers import Linear
from gemm.torch.mlp_recognition import children_called, parts_of
from gemm.torch.native import has_layers
from gemm.torch.offers import backend_of_layers
from gemm.torch.packed_gate import can_fuse, factors, gated
from gemm.torch.packed_layers import PackedLinear
from gemm.torch.recomputation import as_in_forward_pass
from gemm.torch.tensors import FLOATS, allows_tf32, constant

_GATED_MLP: Callable[..., Tensor] = torch.ops.gemm.gated_mlp.default


class GatedMlp(nn.Module):
    """What `convert` puts ahead of an MLP's own class. It has no state: its layers hold the settings.

    A hook or an adapter may come at any time, so each call looks for them, and runs the MLP's own `forward`
    if it finds one.
    """

    #: The MLP's own class.
    _stock: Any

    def _fused_arguments(self, input: Any) -> tuple[Any, ...] | None:
        """Those of `gemm::gated_mlp`, if it does all that this call would."""
        parts = as_in_forward_pass(self, parts_of(self, self._stock.forward, Linear))
        if not parts or patch():
            return None
        activation, layers = parts
        first, weights, biases = layers[0], [x.weight for x in layers], [x.bias for x in layers]
        precision, invariant, backend = settings = first.precision, first.batch_invariant, first.backend
        is_bound = invariant or backend is not None
        for layer, weight, bias in zip(layers, weights, biases, strict=True):
            rows = weight if layer is layers[-1] else input  # the last weight stands for its input
            is_alike = (layer.precision, layer.batch_invariant, layer.backend) == settings
            if not (is_alike and suits_operator(rows, weight, bias, is_bound)):
                return None
        dtype = lowered_dtype(weights[0]) or weights[0].dtype
        tf32 = dtype is torch.float32 and (precision == "tf32" or (input.is_cuda and allows_tf32()))
        if not _is_fused(activation, dtype, input.device, tf32, bool(invariant), backend):
            return None
        if len(layers) == 2:
            weights[:1] = weights[0].chunk(2)
            biases[:1] = (None, None) if biases[0] is None else biases[0].chunk(2)
        return input, *weights, *biases, activation, precision == "tf32", bool(invariant), backend

    def _packed_parts(self, input: Any) -> tuple[Activation, list[PackedBytes], list[Any]] | None:
        """The gate, its halves and the layers, if they are packed and one product can take the halves."""
        if not (parts := parts_of(self, self._stock.forward, PackedLinear)):
            return None
        activation, layers = parts
        settings = layers[0].batch_invariant, layers[0].backend
        for layer in layers[:-1]:
            if (
                layer.activations
                or layer.bias is not None
                or (layer.batch_invariant, layer.backend) != settings
            ):
                return None
        halves = [layer.factor("weight") for layer in layers[:-1]]
        return (activation, halves, layers) if can_fuse(input, halves, activation, settings[1]) else None

    def _fused(self, input: Any) -> Tensor | None:
        if arguments := self._fused_arguments(input):
            return _GATED_MLP(*arguments)
        if not (parts := self._packed_parts(input)):
            return None
        activation, halves, (first, *_, down) = parts
        result: Tensor = down(gated(input, halves, None, activation, first.batch_invariant, first.backend))
        return result

    def __prepare_scriptable__(self) -> GatedMlp:
        if not children_called(self._stock.forward):
            raise Unsupported("the MLP's forward has been replaced, which TorchScript would not see")
        return self

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Its class has no name by which a pickle could find it."""
        return _new_mlp, (self._stock,), self.__getstate__()  # type: ignore[no-untyped-call]


def fuse(module: nn.Module) -> None:
    """Give a module whose layers have been converted a `GatedMlp`'s class, if it is a plain gated MLP."""
    own: Any = type(module)
    if any(parts_of(module, own.forward, linear) for linear in (Linear, PackedLinear)):
        module.__class__ = _fused_class(own)


def fused_gates(model: nn.Module) -> Iterator[tuple[Any, Activation, Tensor, Tensor | None]]:
    """For each dense MLP that a plain call would fuse: its first layer, its gate, and that half's tensors."""
    for module in model.modules():
        if isinstance(module, GatedMlp) and (parts := parts_of(module, module._stock.forward, Linear)):
            activation, [layer, *_] = parts
            if arguments := module._fused_arguments(layer.weight):  # the weight stands for an input
                yield layer, activation, arguments[1], arguments[4]


def warm_packed_gates(model: nn.Module, max_rows: int, dtype: torch.dtype) -> set[str]:
    kinds = {}
    for module in model.modules():
        if isinstance(module, GatedMlp) and (found := parts_of(module, module._stock.forward, PackedLinear)):
            first = found[1][0]
            rows = lowered(first.weight.new_empty(1, first.in_features, dtype=dtype))
            if parts := module._packed_parts(rows):
                activation, halves, _ = parts
                settings = activation, first.batch_invariant, first.backend
                kinds[halves[0].text, len(halves), rows.device, settings] = rows, halves, settings
    names = set()
    for rows, halves, (activation, invariant, backend) in kinds.values():
        options = {"activation": activation, "batch_invariant": invariant, "backend": backend}
        names.update(warming.warm(a=rows.new_empty(max_rows, rows.shape[1]), **factors(halves), **options))
    return names


@functools.cache
def _fused_class(stock: Any) -> type[Any]:
    """It keeps the name, by which `transformers` and `accelerate` find the modules not to split."""

    @functools.wraps(stock.forward)  # whose signature `torch.fx` reads, and whose source TorchScript does
    def forward(self: GatedMlp, *inputs: Any, **named: Any) -> Any:
        if len(inputs) == 1 and not named and (result := self._fused(inputs[0])) is not None:
            return result
        return stock.forward(self, *inputs, **named)

    members = {"_stock": stock, "forward": forward, "__module__": __name__}
    return type(stock.__name__, (GatedMlp, stock), members)


def _new_mlp(stock: type) -> Any:
    return object.__new__(_fused_class(stock))


@constant
def _is_fused(*question: Any) -> bool:
    return _has_gate(*question)


@functools.cache
def _has_gate(
    activation: Activation,
    dtype: torch.dtype,
    device: torch.device,
    tf32: bool,
    batch_invariant: bool,
    name: str | None,
) -> bool:
    """Whether the backend that multiplies the layers has this gate. Fusing must never change the backend."""
    if dtype not in FLOATS or not has_layers():
        return False
    backend = backend_of_layers(dtype, str(device), tf32, batch_invariant, name)
    return (
        backend is not None and {activation, "separate_up", "gate_gradient"} <= backend.capabilities.features
    )
