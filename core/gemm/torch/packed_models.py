"""Finding the modules of a model that can be packed, and packing their weights."""

from __future__ import annotations

import copy
import dis
import functools
import inspect
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from gemm.errors import InvalidInput
from gemm.formats import packed_format
from gemm.packed import Packed, pack
from gemm.torch import transformers_experts
from gemm.torch.layers import Linear
from gemm.torch.packed_layers import (
    PackedExperts,
    PackedLinear,
    PackedModule,
    choose_format,
)
from gemm.torch.renaming import Renaming

#: A format's name, or a function of a matrix's name and its values [..., N, K], which gives None to leave it.
Weights = str | Callable[[str, Tensor], Packed | None]

#: They go by name, since gemm does not import `transformers` unasked.
_CONV1D = ("transformers.pytorch_utils.Conv1D", "gemm.torch.conv1d.Conv1D")
_OF_EXPERTS = {"gate_up_proj", "down_proj", "gate_up_proj_bias", "down_proj_bias"}


@dataclass(frozen=True)
class Place:
    """A module that can be packed."""

    name: str
    module: Any

    @property
    def has_experts(self) -> bool:
        return hasattr(self.module, "gate_up_proj")

    def weights(self) -> dict[str, Tensor]:
        """As [N, K] or [experts, N, K], by their names in the packed module."""
        module = self.module
        if not self.has_experts:
            return {"weight": module.weight if isinstance(module, nn.Linear) else module.weight.T}
        gate_up, down = (x.mT if module.is_transposed else x for x in (module.gate_up_proj, module.down_proj))
        if module.is_transposed or module.has_bias or not getattr(module, "is_concatenated", True):
            return {"gate_up_proj": gate_up, "down_proj": down}
        return dict(zip(("gate_proj", "up_proj", "down_proj"), (*gate_up.chunk(2, -2), down), strict=True))

    def name_of(self, weight: str) -> str:
        return f"{self.name}.{weight}" if self.has_experts else self.name

    def fill(self, model: nn.Module, matrices: dict[str, Packed]) -> None:
        module, shape = self.module, next(iter(matrices.values())).shape
        if self.has_experts:
            parent, _, child = self.name.rpartition(".")
            setattr(model.get_submodule(parent), child, module := PackedExperts(module, shape[0]))
        else:
            module.__class__, (module.out_features, module.in_features) = PackedLinear, shape
        for name, matrix in matrices.items():
            module.hold(name, matrix)


def places_in(model: nn.Module) -> Iterator[Place]:
    """A subclass may do more than it seems to, and so may a module whose weight is not a plain parameter."""
    for name, module in model.named_modules():
        kind, parameters = type(module), module._parameters
        if kind in (nn.Linear, Linear) or f"{kind.__module__}.{kind.__name__}" in _CONV1D:
            is_stock = type(parameters.get("weight")) is nn.Parameter
        else:
            is_stock = bool(name) and _are_stock_experts(module)
        if is_stock and "forward" not in vars(module):
            yield Place(name, module)


def _are_stock_experts(module: nn.Module) -> bool:
    """With the interface through which `transformers` lets another implementation compute them."""
    if not transformers_experts.is_stock(module) or getattr(module, "has_post_expert_norm", False):
        return False
    return {"gate_up_proj", "down_proj"} <= module.state_dict().keys() <= _OF_EXPERTS


def pack_weights(model: nn.Module, weights: Weights) -> int:
    """It gives the number of modules that it packed."""
    places, count = list(places_in(model)), 0
    if not callable(weights):
        name, kept = packed_format(weights).name, _kept_dense(model)
        places, weights = [x for x in places if x.module not in kept], lambda _, weight: pack(weight, name)
    try:
        for place in places:
            if matrices := _packed(place, weights):
                place.fill(model, matrices)
                count += 1
    except BaseException:  # a model that is packed in part can still be saved
        record_format(model)
        raise
    return count


def choose_activations(model: nn.Module, activations: str) -> None:
    """A packed module whose weights do not suit that format keeps its own."""
    modules = [x for x in model.modules() if isinstance(x, PackedModule)]
    if activations != "dense" and not (modules := [x for x in modules if x.can_have(activations)]):
        raise InvalidInput(f"the model has no packed weights that {activations} activations can meet")
    for module in modules:
        module.activations = None if activations == "dense" else activations


def _kept_dense(model: nn.Module) -> set[nn.Module]:
    """What a format's name spares: the head, and weights that are tied, fp32, or read by another module."""
    modules = dict(model.named_modules())
    uses = Counter(id(x) for _, x in model.named_parameters(remove_duplicate=False))
    kept = {x for x in modules.values() if uses[id(x._parameters.get("weight"))] > 1}
    for module in modules.values():
        if hasattr(module, "get_output_embeddings"):
            kept.add(module.get_output_embeddings())
        for part in getattr(module, "_keep_in_fp32_modules", None) or ():
            kept |= {x for name, x in module.named_modules() if f".{part}." in f".{name}."}
        kind: Any = type(module)
        kept |= {x for name, x in module.named_children() if name in _children_read_by(kind)}
    return kept


@functools.cache
def _children_read_by(kind: Any) -> set[str]:
    """Those whose weight a `forward` of the class uses itself, as Mamba's does in `dt_proj.weight @ x`."""
    if issubclass(kind, nn.TransformerEncoderLayer):  # `convert` turns that path off
        return set()
    names = set()
    for name, method in inspect.getmembers(kind, inspect.isfunction):
        if "forward" in name and inspect.isfunction(method := inspect.unwrap(method)):
            loaded = [step.argval for step in dis.get_instructions(method)]
            for child, own, following in zip(loaded, loaded[1:], loaded[2:], strict=False):
                if own == "weight" and following != "device" and isinstance(child, str):
                    names.add(child)
    return names


def _packed(place: Place, choose: Callable[[str, Tensor], Packed | None]) -> dict[str, Packed]:
    matrices = {}
    for name, weight in place.weights().items():
        label = place.name_of(name)
        if (matrix := choose(label, weight.detach())) is None:
            return {}
        if not isinstance(matrix, Packed) or matrix.shape != weight.shape or matrix.is_transposed:
            raise InvalidInput(
                f"weights gave {matrix!r} for {label}, and not a Packed of {tuple(weight.shape)}"
            )
        moved = matrix.to(weight.device)  # the layer's bytes are its own, since `load_state_dict` writes them
        matrices[name] = Packed(moved.data.clone(), moved.packing) if moved is matrix else moved
    return matrices


def record_format(model: Any) -> None:
    """With this, the `save_pretrained` of `transformers` writes a checkpoint that is complete."""
    if not any(isinstance(module, PackedModule) for module in model.modules()):
        return
    experts = [module for module in model.modules() if isinstance(module, PackedExperts)]
    if experts and hasattr(model, "base_model_prefix"):
        stored_names = Renaming(model).names_of_experts
        for module in experts:
            module.stored_names = stored_names
    settings = choose_format(model)
    if settings and hasattr(model, "save_pretrained") and hasattr(model, "config"):
        shared, own = model.config, copy.copy(model.config)  # another model may have been made from it
        own.quantization_config = settings
        for module in model.modules():
            if vars(module).get("config") is shared:
                module.config = own
        model._weight_conversions = []  # or it would give layers older names than the settings have
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder):  # it would read its layers' weights
            module.use_nested_tensor = False
