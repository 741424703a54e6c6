"""Telling whether a module of `transformers` is a gated MLP and nothing more. `torch.compile` traces this."""

from __future__ import annotations

import functools
from types import FunctionType
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.nn.modules import module as every_module

from gemm.epilogue import Activation
from gemm.torch.handover import is_defined_in
from gemm.torch.tensors import constant

#: They go by name, since gemm does not import `transformers`.
_GATES: dict[tuple[str, str], Activation] = {
    ("torch.nn.modules.activation", "SiLU"): "swiglu",
    ("torch.nn.modules.activation", "GELU"): "geglu",
    ("transformers.activations", "SiLUActivation"): "swiglu",
    ("transformers.activations", "GELUActivation"): "geglu",
    ("transformers.activations", "GELUTanh"): "geglu_tanh",
}
_STOCK_GELU = torch._C._nn.gelu


def _returned(self: Any, x: Any) -> Any:
    return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


def _named(self: Any, x: Any) -> Any:
    down_proj = self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))
    return down_proj  # noqa: RET504


def _stacked(self: Any, x: Any) -> Any:
    up = self.gate_up_proj(x)
    gate, up = up.chunk(2, dim=-1)
    up = up * self.activation_fn(gate)
    return self.down_proj(up)


#: The children that each calls: the one or two layers before the gate, the one after it, and the activation.
_SEPARATE = ("gate_proj", "up_proj", "down_proj", "act_fn")
_CHILDREN = {
    _returned: _SEPARATE,
    _named: _SEPARATE,
    _stacked: ("gate_up_proj", "down_proj", "activation_fn"),
}


@constant
def children_called(forward: Any) -> tuple[str, ...]:
    """Their names, if it is a `forward` of `transformers` that has the code of one above. Otherwise none."""
    return _children_called(forward) if type(forward) is FunctionType else ()


@functools.lru_cache(maxsize=1024)
def _children_called(forward: FunctionType) -> tuple[str, ...]:
    """Each model has a class of its own, so the code is compared. A wrapper never has its globals."""
    if not forward.__globals__.get("__name__", "").startswith("transformers."):
        return ()
    return next((names for known, names in _CHILDREN.items() if _outline(known) == _outline(forward)), ())


def _outline(function: Any) -> tuple[Any, ...]:
    code = function.__code__
    constants = [x for x in code.co_consts if x is not None and x is not function.__doc__]
    return code.co_code, code.co_names, code.co_argcount, constants


def parts_of(module: nn.Module, forward: Any, linear: Any) -> tuple[Activation, list[Any]] | None:
    """The gate and the layers of a module whose class has that `forward`, or None if it may not be fused.

    Fusing bypasses the module's children. So each must be just what it seems: a `linear` or a known
    activation, with no adapter, parametrization, hook or `forward` of its own.
    """
    names = children_called(forward)
    if len(names) == 0:
        return None
    children: list[Any] = [module._modules.get(name) for name in names]
    *layers, activation = children
    for layer in layers:
        if type(layer) is not linear or _is_intercepted(layer):
            return None
    if activation is None or _is_intercepted(module) or _is_patched(linear):
        return None
    gate = gate_of_activation(activation)
    return (gate, layers) if gate else None


def gate_of_activation(activation: nn.Module) -> Activation | None:
    """The gate that has this activation, if nothing would miss a call of it."""
    if _is_intercepted(activation) or _has_global_hooks():
        return None
    kind = type(activation)
    gate = None if _is_patched(kind) else _GATES.get((kind.__module__, kind.__name__))
    if gate and isinstance(activation, nn.GELU) and activation.approximate != "none":
        return "geglu_tanh" if activation.approximate == "tanh" else None
    return gate


def _is_intercepted(module: nn.Module) -> bool:
    if (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    ):
        return True
    # Dynamo guards on the second test and not on the first, so only that notices a later `forward`.
    return "forward" in module.__dict__ or _code(module.forward) is not _code(type(module).forward)


def _code(forward: Any) -> Any:
    return getattr(forward, "__code__", None)


def _has_global_hooks() -> bool:
    return bool(
        every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
        or every_module._global_backward_hooks
        or every_module._global_backward_pre_hooks
    )


def _is_patched(kind: Any) -> bool:
    """Whether a class's `forward` has been replaced, or a function that the activations call."""
    return not (
        is_defined_in(kind.forward, kind.__module__)
        and is_defined_in(functional.silu, "torch.nn.functional")
        and functional.gelu is _STOCK_GELU
    )
