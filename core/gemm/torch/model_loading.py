"""`load_model`."""

from __future__ import annotations

import contextlib
import importlib
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from gemm.checkpoints.files import Checkpoint
from gemm.checkpoints.loading import as_path, explained
from gemm.checkpoints.settings import read_json
from gemm.errors import GemmError, InvalidInput, Unsupported
from gemm.torch import mlp
from gemm.torch.calls import torch_dtype
from gemm.torch.packed import device_named
from gemm.torch.packed_layers import expert_names, read_matrix
from gemm.torch.packed_models import Place, places_in, record_format
from gemm.torch.renaming import Renaming

#: Tensors of a checkpoint that concern activations or the KV cache, which stay in the model's type.
_PASSED_OVER = r"\.([qkv]|kv|prob)_(scale|zero_point)$"
#: The settings that count modules or matrices. Each of those takes time to make, even with no memory.
_COUNTS, _MAX_COUNT = re.compile(r"(n|num)_(\w+_)?(layers?|experts)|(en|de)coder_layers|depth"), 4096


class _Hollow(NamedTuple):
    """A module that waits for its packed weights."""

    place: Place
    #: By each weight's name: its shape, and the layer that holds it, or the layer of each expert.
    shapes: dict[str, tuple[int, ...]]
    layers: dict[str, str | list[str]]

    @classmethod
    def of(cls, place: Place) -> _Hollow:
        shapes = {name: tuple(weight.shape) for name, weight in place.weights().items()}
        if "gate_proj" in shapes:
            return cls(place, shapes, {x: expert_names(f"{place.name}.", x, shapes[x][0]) for x in shapes})
        return cls(place, shapes, {name: place.name_of(name) for name in shapes})

    @property
    def layer_names(self) -> list[str]:
        return [name for own in self.layers.values() for name in ([own] if isinstance(own, str) else own)]

    def renamed(self, names: Mapping[str, str]) -> _Hollow:
        return self._replace(
            layers={
                weight: names.get(own, own) if isinstance(own, str) else [names.get(x, x) for x in own]
                for weight, own in self.layers.items()
            }
        )


def load_model(folder: str | os.PathLike[str], *, device: object = "cpu", dtype: object = None) -> Any:
    """A quantised checkpoint as a `transformers` model, whose quantised weights are never dense.

    Args:
        dtype: That of the activations and the other weights. By default, or as "auto", the checkpoint's.
    """
    path, place = as_path(folder), device_named(device)
    transformers = importlib.import_module("transformers")
    with explained(f"cannot load the model {folder}"):
        if int(transformers.__version__.partition(".")[0]) < 5:
            raise Unsupported(f"that needs transformers 5 or later, and this is {transformers.__version__}")
        checkpoint = Checkpoint(path)
        if not (quantised := checkpoint.quantised_layers()):
            raise InvalidInput(
                "none of its weights is quantised; load it as usual, and see convert(weights=)"
            )
        _check_counts(read_json(path / "config.json"))
        with _in_transformers():
            config, architecture = _architecture(transformers, path)
        hollows: list[_Hollow] = []

        class Hollowed(architecture):  # type: ignore[misc, valid-type]
            def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
                """`from_pretrained` makes the model here, with no memory, and then loads what is left."""
                model = architecture(*arguments, **keywords)
                hollows.extend(_hollow_out(model, checkpoint, quantised))
                _check_size(model, checkpoint)
                return model

        with _in_transformers():
            model, report = Hollowed.from_pretrained(
                path,
                config=config,
                dtype="auto" if dtype is None or dtype == "auto" else torch_dtype(dtype),
                output_loading_info=True,
                ignore_mismatched_sizes=True,
            )
        for name, found, wanted in sorted(report["mismatched_keys"]):
            raise InvalidInput(
                f"the tensor {name} has shape {tuple(found)}, where the model has {tuple(wanted)}"
            )
        for kind, problem in (("missing", "is missing"), ("unexpected", "has no place in the model")):
            if keys := sorted(report[f"{kind}_keys"]):
                raise InvalidInput(f"the tensor {keys[0]} {problem}")
        model.to(place)
        for hollow, shapes, layers in hollows:
            with explained(hollow.name):
                read = {name: read_matrix(checkpoint, layers[name], shapes[name]) for name in shapes}
            hollow.fill(model, {name: matrix.to(place) for name, matrix in read.items()})
    record_format(model)
    for module in model.modules():
        mlp.fuse(module)
    return model.eval()


@contextlib.contextmanager
def _in_transformers() -> Iterator[None]:
    """It answers a bad setting with whatever error the setting happens to cause."""
    try:
        yield
    except (GemmError, MemoryError):
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:400]
        raise InvalidInput(f"transformers raised {type(error).__name__}: {cause}") from error


def _check_counts(config: Mapping[str, Any]) -> None:
    for key, value in config.items():
        if isinstance(value, dict) and key.endswith("_config"):
            _check_counts(value)
        elif _COUNTS.fullmatch(key) and isinstance(value, int) and value > _MAX_COUNT:
            raise InvalidInput(f"config.json gives {key} as {value:,}, and the limit is {_MAX_COUNT:,}")


def _check_size(model: Any, checkpoint: Checkpoint) -> None:
    """`transformers` would allocate all that the files lack. The margin is for ties and better errors."""
    elements = sum(parameter.numel() for parameter in model.parameters())
    if elements > 4 * checkpoint.nbytes + 2**20:
        raise InvalidInput(
            f"config.json has {elements:,} dense weights, and the files have {checkpoint.nbytes:,} bytes"
        )


def _architecture(transformers: Any, path: os.PathLike[str]) -> tuple[Any, Any]:
    """The configuration without its quantisation, and the model's class. No code of the folder's is run."""
    try:
        config = transformers.AutoConfig.from_pretrained(path, trust_remote_code=False)
    except ValueError as error:
        raise Unsupported(str(error).partition("\n")[0]) from None
    for part in (config, config.get_text_config(decoder=True)):
        for key in ("quantization_config", "compression_config"):
            vars(part).pop(key, None)
    name = str(next(iter(config.architectures or ()), None))
    found = getattr(transformers, name, None)
    if not isinstance(found, type) or not issubclass(found, transformers.PreTrainedModel):
        raise Unsupported(f"the architecture in its config.json is {name}, which is no model of transformers")
    return config, found


def _hollow_out(model: Any, checkpoint: Checkpoint, quantised: set[str]) -> list[_Hollow]:
    """Take out the weights that the checkpoint has quantised."""
    candidates = [_Hollow.of(place) for place in places_in(model)]
    wanted = {name for one in candidates for name in one.layer_names}
    sources = Renaming(model).sources(quantised, wanted)
    spare = list(model._keys_to_ignore_on_load_unexpected or ())
    for name in sorted(sources.keys() - wanted):
        if not any(re.search(pattern, f"{name}.weight") for pattern in spare):
            raise Unsupported(
                f"{sources[name]} is quantised, and is no linear layer or expert of {type(model).__name__}"
            )
    hollows = [one.renamed(sources) for one in candidates if not sources.keys().isdisjoint(one.layer_names)]
    for hollow in hollows:
        _check_no_bias_is_lost(hollow, checkpoint)
        for name in ("gate_up_proj", "down_proj") if hollow.place.has_experts else ("weight",):
            delattr(hollow.place.module, name)  # an empty buffer is not loaded, and suits any initialiser
            hollow.place.module.register_buffer(name, torch.empty(0, 0), persistent=False)
    untied = {f"{hollow.place.name}.weight" for hollow in hollows}  # a packed head has values of its own
    model.all_tied_weights_keys = {
        target: source
        for target, source in model.all_tied_weights_keys.items()
        if untied.isdisjoint((target, source))
    }
    base = f"{model.base_model_prefix}."  # which a checkpoint may have or lack, whatever the model does
    own = "|".join(re.escape(hollow.place.name.removeprefix(base)) for hollow in hollows)
    model._keys_to_ignore_on_load_unexpected = {*spare, _PASSED_OVER, rf"^({re.escape(base)})?({own})\."}
    return hollows


def _check_no_bias_is_lost(hollow: _Hollow, checkpoint: Checkpoint) -> None:
    """Early GPTQ files have a bias of zeros where the model has none."""
    if getattr(hollow.place.module, "bias", None) is None:
        for name in (f"{layer}.bias" for layer in hollow.layer_names):
            if checkpoint.has(name) and checkpoint.find(name).read().any():
                raise InvalidInput(f"the tensor {name} has no place in the model")
