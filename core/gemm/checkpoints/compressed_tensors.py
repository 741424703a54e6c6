"""compressed-tensors, the format of llm-compressor and vLLM."""

from __future__ import annotations

import functools

import numpy as np

from gemm.checkpoints import weights
from gemm.checkpoints.files import Layer
from gemm.checkpoints.patterns import matches
from gemm.checkpoints.settings import Settings
from gemm.checkpoints.weights import E4M3, FLOATS, MATRICES, Array, counts, group_block
from gemm.codec.planes import unpaired
from gemm.errors import InvalidInput, Unsupported
from gemm.formats import Block
from gemm.packed import Packed

#: The name that it gives to each of gemm's formats.
STORAGE = {
    "int4": "pack-quantized",
    "fp8": "float-quantized",
    "mxfp8": "mxfp8-quantized",
    "mxfp4": "mxfp4-pack-quantized",
    "nvfp4": "nvfp4-pack-quantized",
}
_FORMATS = {**{storage: name for name, storage in STORAGE.items()}, "naive-quantized": "fp8"}
_MX_GROUPS = {"mxfp8": 32, "mxfp4": 32, "nvfp4": 16}


def read(layer: Layer, settings: Settings) -> Packed:
    _refuse_transforms(settings)
    group = _group_of(layer.name, settings)
    name = _FORMATS[(group if group.get("format", str, None) else settings).one_of("format", _FORMATS)]
    scheme = group.within("weights")
    scheme.one_of("type", ["int" if name == "int4" else "float"])
    scheme.one_of("num_bits", [4 if name.endswith("4") else 8])
    if name == "int4":
        return _int4(layer, scheme)
    scheme.one_of("symmetric", [True], True)
    if name == "fp8":
        codes, block = layer.codes("weight", E4M3, MATRICES), _block(scheme)
        return weights.fp8(codes, _scales(layer, scheme, codes.shape, block), block)
    scheme.one_of("group_size", [_MX_GROUPS[name]])
    if name == "mxfp8":
        return weights.mx(name, layer, layer.codes("weight", E4M3, MATRICES), "weight_scale")
    codes = _nibbles(layer, "uint8", has_shape="weight_shape" in layer)
    if name == "mxfp4":
        return weights.mx(name, layer, codes, "weight_scale")
    return weights.nvfp4(layer, codes, "divisor", "weight_global_scale")


def _int4(layer: Layer, scheme: Settings) -> Packed:
    scheme.one_of("strategy", ["group", "channel"], "group")
    codes, block = _nibbles(layer, "int32", has_shape=True), _block(scheme)
    *batch, n, across = shape = counts(codes.shape, block)
    zeros = groups = None
    if not scheme.get("symmetric", bool, True):
        words = layer.read("weight_zero_point", ["int32"], (*batch, -(-n // 8), across))
        zeros = unpaired(words.swapaxes(-1, -2).copy().view(np.uint8))[..., :n].swapaxes(-1, -2)
    is_reordered = any(
        values.get("actorder") in (True, "group", "dynamic") for values in scheme.by_file.values()
    )
    if is_reordered:
        groups = layer.read("weight_g_idx", ["int32", "int64"], codes.shape[-1:])
    return weights.int4(codes, layer.read("weight_scale", FLOATS, shape), block, zeros, groups)


def _nibbles(layer: Layer, word: str, has_shape: bool) -> Array:
    """Each row is padded to whole words, and weight_shape gives its length."""
    codes = unpaired(layer.codes("weight_packed", [word], MATRICES))
    if not has_shape:
        return codes  # type: ignore[no-any-return]
    *lead, k = shape = tuple(layer.read("weight_shape", ["int32", "int64"], (codes.ndim,)).tolist())
    if tuple(lead) != codes.shape[:-1] or not 0 <= codes.shape[-1] - k < 2 * np.dtype(word).itemsize:
        raise InvalidInput(
            f"its weight_shape is {shape}, and its weight_packed holds codes of shape {codes.shape}"
        )
    return codes[..., :k]  # type: ignore[no-any-return]


def _strategy(scheme: Settings) -> str:
    size = scheme.get("group_size", int, None)
    implied = "tensor" if size is None else "channel" if size == -1 else "group"
    return scheme.one_of("strategy", ["tensor", "channel", "group", "block"], implied)


def _block(scheme: Settings) -> Block | None:
    strategy = _strategy(scheme)
    if strategy == "block":
        return scheme.block("block_structure")
    return group_block(scheme.get("group_size", int)) if strategy == "group" else None


def _scales(layer: Layer, scheme: Settings, shape: tuple[int, ...], block: Block | None) -> Array:
    if _strategy(scheme) == "tensor":
        return weights.one_each(layer, "weight_scale", shape[:-2])
    return layer.read("weight_scale", FLOATS, counts(shape, block))


def _group_of(name: str, settings: Settings) -> Settings:
    """A target is a layer's name, a pattern or a class, and they count in that order."""
    groups, patterns, only_class = _targets(settings)
    matching = (target for target in patterns if matches(target.removeprefix("re:"), name))
    if (target := name if name in groups else next(matching, only_class)) not in groups:
        raise InvalidInput("none of its config_groups has this layer as a target")
    return groups[target]


@functools.lru_cache(maxsize=1)  # they may name each of a model's thousands of experts
def _targets(settings: Settings) -> tuple[dict[str, Settings], list[str], str]:
    """Each one's group, those that are patterns, and the class that a layer is taken to have."""
    groups: dict[str, Settings] = {}
    for group in settings.within("config_groups").members().values():
        targets = group.get("targets", list)
        if not all(isinstance(target, str) for target in targets):
            raise InvalidInput("the targets of its config_groups should be strings")
        groups |= dict.fromkeys(targets, group) if group.get("weights", dict, None) else {}
    patterns = sorted(target for target in groups if target.startswith("re:"))
    classes = [target for target in groups if target.isidentifier() and target[0].isupper()]
    return groups, patterns, classes[0] if len(classes) == 1 else "Linear"


def _refuse_transforms(settings: Settings) -> None:
    """One that was applied to the weights alone is in their values."""
    for group in settings.within("transform_config").within("config_groups").members().values():
        for use in group.get("apply", list, []):
            if not isinstance(use, dict) or use.get("location") in ("input", "output"):
                raise Unsupported(
                    "its transform_config rotates activations at run time, which gemm does not do"
                )
