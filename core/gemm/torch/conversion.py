"""`convert` and `warm`, which go through a model's layers."""

from __future__ import annotations

import contextlib
import itertools
import math
import sys
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.nn.utils.parametrize import ParametrizationList, type_before_parametrizations

from gemm.errors import InvalidInput
from gemm.formats import listed
from gemm.operands import UPS
from gemm.runtime import warming
from gemm.runtime.registry import find_backend
from gemm.spec import Precision
from gemm.torch import mlp, native, quantized, switch, transformers_experts
from gemm.torch.handover import reason_to_hand_over
from gemm.torch.layers import Layer, Linear
from gemm.torch.obstacles import refuse_handover
from gemm.torch.packed_layers import PackedLinear, PackedModule
from gemm.torch.packed_models import Weights, choose_activations, pack_weights, record_format
from gemm.torch.quantized import QuantizingLayer

Model = TypeVar("Model", bound=nn.Module)

#: A smaller share of the matrices, such as a table of positions, is not worth a warning.
_NOTABLE_SHARE = 0.01
_ACTIVATIONS = ("dense", "fp8", "mxfp8", "mxfp4", "nvfp4")
_NOTHING_PACKED = "weights= found no dense layer to pack, and a layer that is packed already keeps its format"


def convert(
    model: Model,
    *,
    batch_invariant: bool = False,
    precision: Precision | None = None,
    backend: str | None = None,
    weights: Weights | None = None,
    activations: str | None = None,
) -> Model:
    """Make each linear layer of `model` multiply with gemm, in place, and give the model back.

    Those are `torch.nn.Linear` and the `Conv1D` of `transformers`. A subclass is left alone, since it may do
    more, and a warning says what share of the matrices that leaves. Parameters, hooks and ties stay.
    A gated MLP of `transformers` has its gate fused, for as long as it has no hook or adapter. Its experts
    run on gemm's own layer, if a backend has that for their type, on the device where they now are.
    A layer hands to PyTorch whatever gemm does not multiply, such as a quantised weight or a sparse input.

    Args:
        batch_invariant, backend: With either, a layer refuses what it would have handed to PyTorch.
        precision: "tf32" lets the layers that are in fp32 use it, even where PyTorch's flags do not.
        weights: A format to pack the weights in, such as "int4". Or a function of a layer's name and its
            weight, which gives a `gemm.Packed`, or None to leave it dense.
        activations: The format to which packed layers quantise their inputs, such as "nvfp4", or "dense" for
            none. With weights="fp8" it is "fp8" by default, and otherwise each layer's stays as it is.
    """
    if not isinstance(model, nn.Module):
        raise InvalidInput(f"convert takes a torch.nn.Module, not {type(model).__name__}")
    if precision not in (None, "tf32"):
        raise InvalidInput(f'the precision of a layer is None or "tf32", not {precision!r}')
    if backend is not None:
        backend = find_backend(backend).name
    _check_activations(model, activations, batch_invariant)
    packed_nothing = weights is not None and not pack_weights(model, weights)
    record_format(model)
    if activations is not None:
        choose_activations(model, activations)
    elif weights == "fp8":
        with contextlib.suppress(InvalidInput):  # nothing was packed, of which a warning tells
            choose_activations(model, "fp8")
    replacements = _replacements()
    for module in model.modules():
        stock = type_before_parametrizations(module)
        if (ours := replacements.get(stock)) and not _is_wrapped(module):
            # A parametrized layer has a class that was made for it, and that its copies share.
            own = type(module)
            module.__class__ = ours if own is stock else type(own.__name__, (ours,), dict(vars(own)))
        if isinstance(module, Layer):
            module.batch_invariant, module.precision, module.backend = batch_invariant, precision, backend
        elif isinstance(module, QuantizingLayer):
            module.batch_invariant, module.backend = batch_invariant, backend
        elif isinstance(module, PackedModule):
            module.batch_invariant, module.backend = batch_invariant, backend
            module.reorder()
        # In inference, PyTorch's own encoder would read the layers' weights and never call them.
        elif isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
        # It would also turn a masked batch into a nested tensor, which these layers refuse.
        elif isinstance(module, nn.TransformerEncoder) and (batch_invariant or backend):
            module.use_nested_tensor = False
    for module in model.modules():
        mlp.fuse(module)
    transformers_experts.select(model, batch_invariant, backend)
    remarks = [_NOTHING_PACKED] if packed_nothing else []
    remarks += _remarks(model, batch_invariant)
    if remarks:
        warnings.warn("; ".join(remarks), stacklevel=2)
    has_fp8 = any(x.activations == "fp8" for x in _packed(model))
    if _layers(model) or _quantizing(model) or has_fp8:
        native.has_layers()  # so that no first call waits for the build
    return model


def _check_activations(model: nn.Module, activations: str | None, batch_invariant: bool) -> None:
    if activations is not None and activations not in _ACTIVATIONS:
        raise InvalidInput(f"unknown activations {activations!r}; choose from {listed(_ACTIVATIONS)}")
    # A layer that has them keeps them unless they are taken away, since its weights suit no other format.
    keeps_nvfp4 = activations != "dense" and any(x.activations == "nvfp4" for x in _packed(model))
    if batch_invariant and (activations == "nvfp4" or keeps_nvfp4):
        raise InvalidInput(
            "nvfp4 activations share one scale among all rows, so they are not batch-invariant"
        )


def _replacements() -> dict[type, type[nn.Module]]:
    """No model holds a layer of a library that has not been imported."""
    found: dict[type, type[nn.Module]] = {nn.Linear: Linear}
    if library := sys.modules.get("transformers.pytorch_utils"):
        from gemm.torch.conv1d import Conv1D

        found[library.Conv1D] = Conv1D
    if library := sys.modules.get("transformers.integrations.finegrained_fp8"):
        from gemm.torch.fp8_linear import FP8Linear

        found[library.FP8Linear] = FP8Linear
        if hasattr(library, "FP8Experts"):  # since version 5
            from gemm.torch.fp8_experts import FP8Experts

            found[library.FP8Experts] = FP8Experts
    return found


def _layers(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, Layer)]


def _packed(model: nn.Module) -> list[PackedModule]:
    return [module for module in model.modules() if isinstance(module, PackedModule)]


def _quantizing(model: nn.Module) -> list[Any]:
    return [x for x in model.modules() if isinstance(x, QuantizingLayer) and x.quantized_weight()]


def _is_wrapped(module: nn.Module) -> bool:
    """As by the hooks of `accelerate`, which would go on calling PyTorch's `forward`."""
    return "forward" in vars(module)


def _matrices(module: nn.Module) -> list[Tensor]:
    """Its own parameters that it may multiply by, and those from which it computes a parametrized one."""
    if isinstance(module, nn.Embedding | nn.EmbeddingBag | ParametrizationList):
        return []
    owners = [module, *(getattr(module, "parametrizations", None) or {}).values()]
    return [x for owner in owners for x in owner.parameters(recurse=False) if not is_lazy(x) and x.ndim > 1]


def _remarks(model: nn.Module, batch_invariant: bool) -> Iterator[str]:
    """On what stays PyTorch's."""
    layers, replacements = _layers(model), _replacements()
    layers += _quantizing(model)
    layers += filter(transformers_experts.is_taken, model.modules())
    packed = _packed(model)
    ours = {*layers, *packed}
    others = [x for x in model.modules() if x not in ours]
    others = [x for x in others if isinstance(x, nn.Linear) or _matrices(x)]
    if wrapped := sum(type_before_parametrizations(module) in replacements for module in others):
        yield f"{wrapped} of the linear layers had their forward replaced, and stay PyTorch's; convert first"
    elif not layers and not packed:
        yield "the model has no torch.nn.Linear, so nothing was converted"
    if batch_invariant and (kinds := sorted({type(module).__name__ for module in others})):
        yield f"these layers are left to PyTorch, and are not batch-invariant: {', '.join(kinds)}"

    taken = {id(x): x.numel() for layer in layers for x in _matrices(layer)}
    taken |= {id(x.data): math.prod(x.shape) for module in packed for x in module.matrices().values()}
    left: Counter[str] = Counter()
    once_each = {id(x): (type(one).__name__, x.numel()) for one in others for x in _matrices(one)}
    for kind, size in once_each.values():
        left[kind] += size
    share = left.total() / (left.total() + sum(taken.values()) or 1)
    if share >= _NOTABLE_SHARE and not switch.chosen:
        yield (
            f"convert left {share:.0%} of the model's matrices alone, by size, in "
            f"{', '.join(kind for kind, _ in left.most_common())}; "
            "gemm.torch.enable() reaches the matrix products of any layer"
        )


def _unlike(layers: list[PackedLinear]) -> Iterable[PackedLinear]:
    """One of each kind."""
    kinds = {}
    for x in layers:
        settings = x.batch_invariant, x.backend, x.activations
        kinds[x.matrices()["weight"].packing, x.weight.device, x.bias is None, settings] = x
    return kinds.values()


def warm(model: nn.Module, max_rows: int) -> list[str]:
    """`gemm.warm` for each converted layer and fused gate, on dense inputs of up to `max_rows` tokens."""
    layers, packed = _layers(model), [x for x in model.modules() if isinstance(x, PackedLinear)]
    linears: list[Any] = [x for x in _quantizing(model) if isinstance(x, nn.Linear)]
    in_fp8 = {(x.weight.shape, x.weight.device, x.bias is None): x for x in linears}
    if not layers and not packed and not in_fp8:
        raise InvalidInput("the model has no converted layer; call gemm.torch.convert first")
    if not isinstance(max_rows, int) or max_rows < 1:
        raise InvalidInput(f"max_rows must be a whole number of at least 1, not {max_rows!r}")
    names: dict[tuple[Any, ...], list[str]] = {}
    dtypes = (x.dtype for name, x in model.named_parameters() if not name.endswith("_scale_inv"))
    dtype = next((x for x in dtypes if x.is_floating_point and x.itemsize > 1), torch.bfloat16)
    with torch.no_grad():
        for key, x in in_fp8.items():
            rows = x.weight.new_zeros(max_rows, x.in_features, dtype=dtype)
            names[key] = quantized.warm(rows, x.quantized_weight(), x.bias, x.batch_invariant, x.backend)
        names |= {(index,): layer.warm(max_rows, dtype) for index, layer in enumerate(_unlike(packed))}
        of_gates = mlp.warm_packed_gates(model, max_rows, dtype)
        plain = ((layer, None, layer._as_rows(layer.weight), layer.bias) for layer in layers)
        for layer, activation, weight, bias in itertools.chain(plain, mlp.fused_gates(model)):
            is_bound = layer.batch_invariant or layer.backend is not None
            # The weight stands for an input.
            if reason := layer._patch() or reason_to_hand_over(weight, weight, bias, is_bound):
                refuse_handover(reason, layer.batch_invariant, layer.backend)
                continue
            options: dict[str, Any] = {
                "activation": activation,
                "precision": layer._precision(weight),
                "batch_invariant": layer.batch_invariant,
                "backend": layer.backend,
            }
            kind = (
                weight.shape,
                weight.stride(),
                weight.dtype,
                weight.device,
                bias is None,
                *options.values(),
            )
            if kind not in names:
                rows = weight.new_empty(max_rows, weight.shape[1])
                tensors, options["precision"] = layer._operands(rows, weight, bias)
                # The gate's half stands for up's too.
                ups = {UPS[name]: x for name, x in tensors.items() if activation and name in UPS}
                names[kind] = warming.warm(**tensors, **options, gate=ups)
    return sorted(of_gates.union(*names.values()))
