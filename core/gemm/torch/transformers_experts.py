"""gemm's layer of experts, as an experts implementation of `transformers`. `torch.compile` traces a call."""

from __future__ import annotations

import functools
import importlib
import inspect
import sys
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gemm.dtypes import DType
from gemm.epilogue import Activation
from gemm.layout import MAX_ALIGNMENT, Layout
from gemm.operands import Operand
from gemm.runtime import dispatch
from gemm.runtime.call import Options
from gemm.runtime.problem import folded_problem
from gemm.torch.calls import lowered
from gemm.torch.experts import Projection, experts_layer, layer_around
from gemm.torch.handover import is_defined_in, may_be_stored, overriding_mode
from gemm.torch.mlp_recognition import gate_of_activation
from gemm.torch.obstacles import obstacle, refuse_handover
from gemm.torch.offers import ORDINARY_SIDE, candidates
from gemm.torch.recomputation import as_in_forward_pass
from gemm.torch.tensors import FLOATS, PLAIN_CLASSES, constant

NAME = "gemm"

_LIBRARY = "transformers.integrations.moe"
#: The implementations that `convert` replaces. Any other is somebody's considered choice.
STOCK = (None, "auto", "eager", "grouped_mm", "batched_mm")
_NEEDS = frozenset({"grouped", "grouped_k", "routing", "bias"})


class _Choice(NamedTuple):
    """What `convert` leaves on a module of experts."""

    #: The implementation that takes the calls that gemm does not.
    stock: str | None = "grouped_mm"
    batch_invariant: bool = False
    backend: str | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A process that unpickles the model must know the name in its config."""
        return _registered, tuple(self)


#: For a model that was given the name in some other way.
_DEFAULT = _Choice()


def select(model: nn.Module, batch_invariant: bool, backend: str | None) -> None:
    """Name gemm in each config that has experts which it takes, on the device where they now are."""
    by_config = defaultdict(list)
    for module in model.modules():
        if _LIBRARY in sys.modules and hasattr(module, "_apply_gate") and hasattr(module, "config"):
            by_config[id(module.config)].append(module)
    for modules in by_config.values():
        config: Any = modules[0].config
        stock = getattr(config, "_experts_implementation", None)
        stock = getattr(modules[0], "_gemm", _DEFAULT).stock if stock == NAME else stock
        if stock not in STOCK or not all(map(_asks_the_registry, modules)):
            continue
        choice = _registered(stock, batch_invariant, backend)
        if config._experts_implementation == NAME or any(_takes(one, choice) for one in modules):
            config._experts_implementation = {"": NAME}  # a plain name would go to the configs within it too
            for module in modules:
                module._gemm = choice  # type: ignore[assignment]


def is_taken(module: nn.Module) -> bool:
    """Whether it is a module of experts whose ordinary calls gemm multiplies."""
    choice = getattr(module, "_gemm", None)
    return isinstance(choice, _Choice) and _takes(module, choice)


def forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    choice, arguments = getattr(module, "_gemm", _DEFAULT), (hidden_states, top_k_index, top_k_weights)
    projections = _projections(module)
    backend, features, refusal = _offer(module, projections, choice)
    reason = refusal or _obstacle(projections[0].weight.device, projections[0].weight.shape[1], *arguments)
    reason = reason or obstacle(("a weight", projections[0].weight))
    if reason or top_k_index.numel() == 0:
        if reason:
            refuse_handover(reason, choice.batch_invariant, choice.backend)
        is_eager = choice.stock in (None, "eager")
        stock = type(module).forward.__wrapped__ if is_eager else _registry()[choice.stock]
        result: Tensor = stock(module, *arguments)
        return result
    dtype = projections[0].weight.dtype
    gate: Any = as_in_forward_pass(module, known_gate(module))
    if gate not in features or "gate_gradient" not in features:
        gate = module._apply_gate if getattr(module, "has_gate", True) else module.act_fn
    up, down = projections
    x, weights = hidden_states.to(dtype), _weights_beside(dtype, top_k_weights)
    result = experts_layer(
        x, top_k_index, weights, up, down, gate, choice.batch_invariant, backend, "gathered" in features
    )
    return result.to(hidden_states.dtype)


def forward_around(
    experts: Callable[[Tensor, Tensor], Tensor],
    count: int,
    arguments: tuple[Tensor, Tensor, Tensor],
    batch_invariant: bool,
    backend: str | None,
) -> Tensor:
    """`forward` of those arguments, for experts that are a function of the pairs' rows and the offsets."""
    hidden_states, choices, weights = arguments
    x = lowered(hidden_states)
    weights = _weights_beside(x.dtype, weights)
    is_plain = not _obstacle(x.device, x.shape[-1], x, choices, weights) and choices.numel() > 0
    router = ""
    if is_plain and _is_in_units(x.shape[1], x.dtype):
        router, _, _ = _backend_for(x.dtype, x.device, count, batch_invariant, backend)
    return layer_around(experts, count, x, choices, weights, router or None).to(hidden_states.dtype)


def is_stock(module: nn.Module) -> bool:
    """Whether its class leaves the computing to whichever implementation its config names."""
    return is_defined_in(type(module).forward, _LIBRARY)


def _weights_beside(dtype: torch.dtype, weights: Tensor) -> Tensor:
    """The pairs' weights, in a type that a backend takes beside rows of that one."""
    is_taken = weights.dtype in (dtype, torch.float32)
    return weights if is_taken else weights.to(torch.promote_types(dtype, torch.float32))


def _registry() -> Any:
    return sys.modules[_LIBRARY].ALL_EXPERTS_FUNCTIONS


def _registered(*fields: Any) -> _Choice:
    importlib.import_module(_LIBRARY).ExpertsInterface.register(NAME, forward)
    return _Choice(*fields)


def _asks_the_registry(module: nn.Module) -> bool:
    """FP8 experts look the same config's name up in a registry of their own, which does not have gemm's."""
    if not is_stock(module):
        return False
    known = inspect.getclosurevars(type(module).forward).nonlocals
    return known.get("experts_interface", _registry()) is _registry()


def _takes(module: nn.Module, choice: _Choice) -> bool:
    return not _offer(module, _projections(module), choice)[2]


def _projections(module: Any) -> list[Projection]:
    """Up and down, or neither if they are anything but plain tensors."""
    found = []
    for name in ("gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj"):
        weight: Any = getattr(module, name, None)
        bias = getattr(module, f"{name}_bias") if module.has_bias and weight is not None else None
        if type(weight) not in PLAIN_CLASSES or weight.ndim != 3:
            return []
        if bias is not None and (
            type(bias) not in PLAIN_CLASSES or bias.dtype not in (weight.dtype, torch.float32)
        ):
            return []
        found.append(Projection(weight if module.is_transposed else weight.mT, bias))
    return found


def _offer(module: Any, projections: list[Projection], choice: _Choice) -> tuple[str, tuple[str, ...], str]:
    """The backend and its features, or else why there is none."""
    if not projections:
        return "", (), "the experts' weights are not plain tensors"
    if getattr(module, "has_post_expert_norm", False):
        return "", (), "the experts end in a norm"
    up, down = projections[0].weight, projections[1].weight
    if up.dtype not in FLOATS or (down.dtype, down.device) != (up.dtype, up.device):
        return "", (), f"the experts' weights are {up.dtype} and {down.dtype}"
    if not (_is_in_units(up.shape[1], up.dtype) and _is_in_units(down.shape[2], up.dtype)):
        return "", (), f"a token is not a whole number of {MAX_ALIGNMENT} bytes"
    return _backend_for(up.dtype, up.device, int(up.shape[0]), choice.batch_invariant, choice.backend)


def _is_in_units(width: int, dtype: torch.dtype) -> bool:
    return width > 0 and width * dtype.itemsize % MAX_ALIGNMENT == 0


def _obstacle(place: torch.device, width: int, x: Tensor, choices: Tensor, weights: Tensor) -> str | None:
    named = (("the input", x), ("top_k_index", choices), ("top_k_weights", weights))
    if reason := obstacle(*named) or overriding_mode():
        return reason
    if may_be_stored():
        return "the call is being exported or traced"
    if any(type(one) not in PLAIN_CLASSES or one.device != place or one.ndim != 2 for _, one in named):
        return "the inputs are not plain matrices on the experts' device"
    if x.shape != (choices.shape[0], width) or weights.shape != choices.shape:
        return "the sizes of the inputs and the experts differ"
    if choices.dtype not in (torch.int32, torch.int64) or x.dtype not in FLOATS:
        return f"the input is {x.dtype}, and top_k_index is {choices.dtype}"
    return None


def known_gate(module: Any) -> Activation | None:
    """The gate, if it is the library's default one, of an activation that gemm has."""
    own = type(module)._apply_gate
    is_default = is_defined_in(own, _LIBRARY) and "_apply_gate" not in module.__dict__
    activation = getattr(module, "act_fn", None)
    if is_default and getattr(module, "has_gate", True) and isinstance(activation, nn.Module):
        return gate_of_activation(activation)
    return None


@constant
def _backend_for(*question: Any) -> tuple[str, tuple[str, ...], str]:
    return _best_backend(*question)


@functools.cache
def _best_backend(
    dtype: torch.dtype, place: torch.device, experts: int, batch_invariant: bool, name: str | None
) -> tuple[str, tuple[str, ...], str]:
    """The weights' gradient is the product that asks the most of a backend."""
    matrix = Operand(DType.parse(dtype), Layout.dense((ORDINARY_SIDE,) * 2))
    operands = {"a": matrix, "b": matrix, "offsets": Operand(DType.int32, Layout.dense((experts,)))}
    problem = folded_problem(operands, Options(batch_invariant=batch_invariant))
    able = [x for x in candidates(place, name) if _NEEDS.issubset(x.capabilities.features)]
    is_routed = place.type == "cpu" or dtype.itemsize == 2
    for answer in dispatch.survey(problem, able if is_routed else [], str(place), ()):
        if isinstance(answer, dispatch.Offer):
            return answer.backend.name, tuple(sorted(answer.backend.capabilities.features)), ""
    return "", (), f"{name or 'gemm'} has no layer of {experts} experts in {dtype} on {place}"
