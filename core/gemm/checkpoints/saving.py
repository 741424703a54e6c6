"""`save_weights`. It writes compressed-tensors, unless only another format holds the weights exactly."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gemm.checkpoints.compressed_tensors import STORAGE
from gemm.checkpoints.files import INDEX
from gemm.checkpoints.loading import as_path
from gemm.checkpoints.settings import SETTINGS_FILES, read_json
from gemm.checkpoints.weights import Array
from gemm.codec.decoding import INT4_ZERO
from gemm.codec.operations import padded
from gemm.codec.planes import paired, read_plane, split
from gemm.dtypes import DType
from gemm.errors import InvalidInput, Unsupported
from gemm.formats import Format
from gemm.packed import Packed
from gemm.plumbing.array_files import write_safetensors
from gemm.plumbing.atomic import atomic_write
from gemm.runtime.libraries import to_numpy

#: By the layers' names.
Layers = Mapping[str, Packed]
Json = dict[str, Any]

_STACKS_OF_GPT_OSS = ("experts.gate_up_proj", "experts.down_proj")


def save_weights(folder: str | os.PathLike[str], weights: Mapping[str, Any]) -> None:
    """Write a new checkpoint, from which `load_weight` gives the same values. It extends any config.json.

    Args:
        weights: Each `Packed` by its layer's name, and any other array by its own, such as "lm_head.weight".
    """
    path = as_path(folder)
    if not isinstance(weights, Mapping) or not all(isinstance(name, str) and name for name in weights):
        raise InvalidInput("weights is a mapping from names to packed matrices and other arrays")
    layers = {name: weight.numpy() for name, weight in weights.items() if isinstance(weight, Packed)}
    _check(layers)
    scheme = SCHEMES[method_for(layers)]
    settings = scheme.settings(layers)
    tensors = {name: to_numpy(name, x) for name, x in weights.items() if name not in layers}
    for name, weight in layers.items():
        for key, array in scheme.tensors(name, weight).items():
            if tensors.setdefault(key, array) is not array:
                raise InvalidInput(f"{key} is the name of an array, and of a part of the layer {name}")
    config = _prepared(path) | {"quantization_config": settings}
    # The tensors appear last, so a folder that has them is complete.
    with atomic_write(path / "model.safetensors") as file:
        write_safetensors(file, tensors)
        with atomic_write(path / "config.json") as text:
            text.write(json.dumps(config, indent=2).encode() + b"\n")


def _check(layers: Layers) -> None:
    if not layers:
        raise InvalidInput("none of the weights is a gemm.Packed")
    for name, weight in layers.items():
        if name.endswith(".weight"):
            raise InvalidInput(f"a packed matrix goes by its layer's name, so leave .weight off {name}")
        if weight.is_transposed or weight.ndim > 3 or 0 in weight.shape:
            raise InvalidInput(f"{name} must be [N, K] or [experts, N, K], neither transposed nor empty")


def _prepared(folder: Path) -> Json:
    """Make the folder, and give what its config.json holds."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        names = os.listdir(folder)
    except OSError as error:
        raise InvalidInput(f"cannot write {folder}: {error.strerror}") from None
    for name in names:
        if name.lower().endswith(".safetensors") or name in (INDEX, *SETTINGS_FILES[1:]):
            raise InvalidInput(f"{folder} holds a checkpoint already, in {name}; save to another folder")
    return read_json(folder / "config.json") if "config.json" in names else {}


def method_for(layers: Layers) -> str:
    """The one of `SCHEMES` that can hold them exactly, if any can."""
    if any(weight.packing.format.permuted for weight in layers.values()):
        return "gptq"
    if any(_has_factor(weight, "multiplier") for weight in layers.values()):
        return "modelopt"
    is_gpt_oss = all(
        name.endswith(_STACKS_OF_GPT_OSS) and (x.format, x.ndim, x.shape[-1] % 32) == ("mxfp4", 3, 0)
        for name, x in layers.items()
    )
    return "mxfp4" if is_gpt_oss else "compressed-tensors"


def _compressed_settings(layers: Layers) -> Json:
    targets: dict[Format, list[str]] = {}
    for name, weight in layers.items():
        targets.setdefault(weight.packing.format, []).append(name)
    groups = {f"group_{index}": _config_group(*entry) for index, entry in enumerate(targets.items())}
    storage, *others = {group["format"] for group in groups.values()}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": "mixed-precision" if others else storage,
        "config_groups": groups,
        "ignore": [],
    }


def _config_group(format: Format, targets: list[str]) -> Json:
    dtype, block = format.scales[0]
    scheme: Json = {
        "type": "int" if format.name == "int4" else "float",
        "num_bits": format.element.bits,
        "symmetric": not format.zero_points,
    }
    if block is None:
        scheme |= {"strategy": "channel"}
    elif block[0] > 1:
        scheme |= {"strategy": "block", "block_structure": list(block)}
    else:
        scheme |= {"strategy": "tensor_group" if format.name == "nvfp4" else "group", "group_size": block[1]}
    if dtype.bits == 8:
        scheme["scale_dtype"] = f"torch.{'uint8' if dtype is DType.e8m0 else dtype.value}"
    return {"targets": targets, "format": STORAGE[format.name], "weights": scheme}


def _compressed_tensors(weight: Packed) -> dict[str, Array]:
    planes, name = split(weight.data, weight.packing), weight.format
    codes, tensors = planes["codes"], {"weight_scale": planes["scales"]}
    if name in ("fp8", "mxfp8"):
        return tensors | {"weight": codes.view(DType.e4m3.numpy)}
    tensors["weight_packed"] = _words(codes) if name == "int4" else paired(codes)
    if name == "int4" or weight.shape[-1] % 2:
        tensors["weight_shape"] = np.array(weight.shape, np.int64)
    if "zero_points" in planes:
        tensors["weight_zero_point"] = _words(planes["zero_points"].swapaxes(-1, -2)).swapaxes(-1, -2)
    if name == "nvfp4":
        tensors["weight_scale"] = planes["scales"].view(DType.e4m3.numpy)
        tensors["weight_global_scale"] = planes["divisor"][..., 0]
    return tensors


def _gptq_settings(layers: Layers) -> Json:
    block = next(iter(layers.values())).packing.format.scales[0].block
    for name, weight in layers.items():
        is_alike = weight.format == "int4" and weight.packing.format.scales[0].block == block
        if not is_alike or weight.ndim != 2 or weight.shape[-1] % 8:
            raise Unsupported(
                "only GPTQ's files hold act-order, and they hold only int4 matrices of one group size, "
                f"with K a multiple of 8; save {name} apart"
            )
    return {
        "quant_method": "gptq",
        "checkpoint_format": "gptq_v2",
        "bits": 4,
        "group_size": block[1] if block else -1,
        "desc_act": True,
        "sym": not any(weight.packing.format.zero_points for weight in layers.values()),
    }


def _gptq_tensors(weight: Packed) -> dict[str, Array]:
    planes, k = split(weight.data, weight.packing), weight.shape[-1]
    _, width = weight.packing.format.scales[0].block or (1, k)
    places = np.argsort(planes["permutation"][0]) if "permutation" in planes else np.arange(k)
    zeros = planes.get("zero_points", np.full(planes["scales"].shape, INT4_ZERO, np.uint8))
    return {
        "qweight": _words(planes["codes"][:, places]).T,
        "qzeros": _words(zeros.T),
        "scales": planes["scales"].T,
        "g_idx": (places // width).astype(np.int32),
    }


def _modelopt_settings(layers: Layers) -> Json:
    for name, weight in layers.items():
        if weight.format != "nvfp4" or _has_factor(weight, "divisor") or weight.shape[-1] % 2:
            raise Unsupported(
                f"only ModelOpt's files hold its NVFP4 exactly, and not {name}; save that apart"
            )
    return {"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4", "group_size": 16}


def _modelopt_tensors(weight: Packed) -> dict[str, Array]:
    planes = split(weight.data, weight.packing)
    return {
        "weight": paired(planes["codes"]),
        "weight_scale": planes["scales"].view(DType.e4m3.numpy),
        "weight_scale_2": planes["multiplier"][..., 0, 0],
    }


def _has_factor(weight: Packed, plane: str) -> bool:
    has_values = weight.format == "nvfp4" and str(weight.device) != "meta"
    return has_values and bool((read_plane(weight.data, weight.packing.planes[plane]) != 1).any())


def _words(codes: Array) -> Array:
    """Eight to an int32, along the last axis."""
    return np.ascontiguousarray(paired(padded(codes, codes.shape[-1] + -codes.shape[-1] % 8))).view(np.int32)


def _gpt_oss_tensors(weight: Packed) -> dict[str, Array]:
    planes = split(weight.data, weight.packing)
    return {
        "blocks": paired(planes["codes"]).reshape(*planes["scales"].shape, -1),
        "scales": planes["scales"],
    }


class Scheme(NamedTuple):
    #: It refuses layers that the scheme cannot hold together.
    settings: Callable[[Layers], Json]
    parts: Callable[[Packed], dict[str, Array]]
    #: What joins a layer's name to a part's.
    joint: str = "."

    def tensors(self, name: str, weight: Packed) -> dict[str, Array]:
        return {f"{name}{self.joint}{part}": array for part, array in self.parts(weight).items()}


#: By `quant_method`.
SCHEMES = {
    "compressed-tensors": Scheme(_compressed_settings, _compressed_tensors),
    "gptq": Scheme(_gptq_settings, _gptq_tensors),
    "modelopt": Scheme(_modelopt_settings, _modelopt_tensors),
    "mxfp4": Scheme(lambda layers: {"quant_method": "mxfp4"}, _gpt_oss_tensors, "_"),
}
