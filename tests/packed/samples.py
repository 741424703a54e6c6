"""A layer in each scheme of checkpoint, written from the format's rules, with the values."""

import json
from typing import NamedTuple

import ml_dtypes
import numpy as np
import safetensors.torch
import torch

NAME = "model.layers.0.mlp.up_proj"
N, K = 16, 160
E2M1 = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
E4M3 = ml_dtypes.float8_e4m3fn


class Sample(NamedTuple):
    settings: dict
    tensors: dict
    format: str
    values: np.ndarray


def integers(end, *shape, start=0):
    return np.random.default_rng([end, *shape]).integers(start, end, shape)


def positive(*shape, dtype=np.float32):
    return np.asarray(np.random.default_rng(shape).uniform(0.1, 3, shape), dtype)


def words(codes, order=range(8), dtype=np.uint32):
    """Along the last axis. Nibble i of a word holds the code at `order[i]`."""
    codes = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % len(order))])
    packed = sum(codes[..., at :: len(order)] << 4 * i for i, at in enumerate(order)).astype(dtype, order="C")
    return packed.view(np.int32) if dtype is np.uint32 else packed


def nibbles(codes):
    return words(codes, range(2), np.uint8)


def each_element(scales, height, width, n=N, k=K):
    return scales.astype(np.float32).repeat(height, -2).repeat(width, -1)[..., :n, :k]


def gptq(version="gptq", size=64, sym=False, desc_act=False, least_zero=1, k=K):
    groups = np.arange(k) // (k if size == -1 else size)
    groups = np.random.default_rng(0).permutation(groups) if desc_act else groups
    count = groups.max() + 1
    codes, scales = integers(16, N, k), positive(count, N, dtype=np.float16)
    zeros = np.full((count, N), 8) if sym else integers(16, count, N, start=least_zero)
    settings = {"quant_method": "gptq", "bits": 4, "group_size": size, "sym": sym, "desc_act": desc_act}
    settings |= {"checkpoint_format": version} | {"meta": {"quantizer": ["gptqmodel:5"] * (not least_zero)}}
    stored = words(zeros) - np.int32(0x11111111 * (version == "gptq"))
    tensors = {
        "qweight": words(codes).T,
        "qzeros": stored,
        "scales": scales,
        "g_idx": groups.astype(np.int32),
    }
    return Sample(settings, tensors, "int4", np.float32(codes - zeros[groups].T) * scales[groups].T)


def awq():
    codes, zeros, scales = integers(16, K, N), integers(16, 5, N), positive(5, N, dtype=np.float16)
    settings = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM", "zero_point": True}
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    tensors = {"qweight": words(codes, order), "qzeros": words(zeros, order), "scales": scales}
    return Sample(
        settings, tensors, "int4", (np.float32(codes - zeros.repeat(32, 0)) * scales.repeat(32, 0)).T
    )


def compressed(storage, **scheme):
    groups = {"group_0": {"targets": ["Linear"], "weights": scheme, "input_activations": None}}
    return {"quant_method": "compressed-tensors", "format": storage, "config_groups": groups}


def compressed_int4(size=32, symmetric=True, actorder=None):
    n, k = 13, 75
    groups = np.arange(k) // (size or k)
    groups = np.random.default_rng(0).permutation(groups) if actorder == "group" else groups
    codes, scales = integers(16, n, k), positive(n, groups.max() + 1, dtype=ml_dtypes.bfloat16)
    zeros = np.full(scales.shape, 8) if symmetric else integers(16, *scales.shape)
    scheme = {"strategy": "group" if size else "channel", "group_size": size, "actorder": actorder}
    tensors = {"weight_packed": words(codes), "weight_scale": scales, "weight_shape": np.array([n, k])}
    tensors |= {} if symmetric else {"weight_zero_point": words(zeros.T).T}
    tensors |= {"weight_g_idx": groups.astype(np.int32)} if actorder == "group" else {}
    values = np.float32(codes - zeros[:, groups]) * scales.astype(np.float32)[:, groups]
    return Sample(
        compressed("pack-quantized", type="int", num_bits=4, symmetric=symmetric, **scheme),
        tensors,
        "int4",
        values,
    )


def fp8(settings, part, scales, block, factors=None, format="fp8"):
    weight = integers(256, 130, K).astype(np.uint8).view(E4M3)
    factors = each_element(np.atleast_2d(scales if factors is None else factors), *block, 130)
    return Sample(settings, {"weight": weight, part: scales}, format, weight.astype(np.float32) * factors)


def compressed_fp8(shape, block, **scheme):
    settings = compressed("float-quantized", type="float", num_bits=8, **scheme)
    return fp8(settings, "weight_scale", positive(*shape, dtype=ml_dtypes.bfloat16), block)


def deepseek(part="weight_scale_inv", dtype=None):
    settings = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
    if dtype is None:
        return fp8(settings, part, positive(2, 2), (128, 128))
    powers = integers(140, 2, 2, start=110).astype(np.uint8)
    return fp8(
        settings | {"scale_fmt": "ue8m0"}, part, powers.view(dtype), (128, 128), 2.0 ** (powers - 127.0)
    )


def mxfp8(settings, part):
    powers = integers(140, 130, 5, start=110).astype(np.uint8)
    return fp8(settings, part, powers, (1, 32), 2.0 ** (powers - 127.0), "mxfp8")


def mxfp4(settings, codes_part, scales_part, *experts, shape=(K // 2,), dtype=np.uint8):
    codes, powers = integers(16, *experts, N, K), integers(250, *experts, N, 5).astype(np.uint8)
    tensors = {codes_part: nibbles(codes).reshape(*experts, N, *shape).view(dtype), scales_part: powers}
    return Sample(settings, tensors, "mxfp4", E2M1[codes] * each_element(2.0 ** (powers - 127.0), 1, 32))


def nvfp4(is_modelopt):
    codes, scales = integers(16, N, K), integers(127, N, 10).astype(np.uint8).view(E4M3)
    wide, factor = each_element(scales, 1, 16), np.array(0.37, np.float32)
    if is_modelopt:
        settings = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}
        tensors = {"weight": nibbles(codes), "weight_scale_2": factor, "input_scale": factor}
    else:
        settings = compressed("nvfp4-pack-quantized", type="float", num_bits=4, group_size=16)
        tensors = {"weight_packed": nibbles(codes), "weight_global_scale": factor[None]}
    values = E2M1[codes] * (wide * factor if is_modelopt else wide / factor)
    return Sample(settings, tensors | {"weight_scale": scales}, "nvfp4", values)


MX = {"type": "float", "group_size": 32}
UE8M0 = {"quant_method": "fp8", "scale_fmt": "ue8m0"}
SAMPLES = {
    "gptq": gptq(),
    "gptq sym": gptq(sym=True, size=128),
    "gptq rows": gptq(size=-1),
    "gptq groups of 256": gptq(size=256, k=600, desc_act=True),
    "gptq one wide group": gptq(size=1024),
    "gptq zero of 0": gptq(least_zero=0),
    "gptq v2": gptq("gptq_v2", least_zero=0),
    "gptq act-order": gptq(desc_act=True),
    "awq": awq(),
    "int4": compressed_int4(actorder="weight"),
    "int4 zeros": compressed_int4(symmetric=False),
    "int4 rows": compressed_int4(None, symmetric=False),
    "int4 act-order": compressed_int4(actorder="group"),
    "fp8 tensor": compressed_fp8((1,), (130, K)),
    "fp8 rows": compressed_fp8((130, 1), (1, K), strategy="channel"),
    "fp8 blocks": compressed_fp8((3, 3), (64, 64), strategy="block", block_structure=[64, 64]),
    "mxfp8": mxfp8(compressed("mxfp8-quantized", num_bits=8, **MX), "weight_scale"),
    "mxfp4": mxfp4(compressed("mxfp4-pack-quantized", num_bits=4, **MX), "weight_packed", "weight_scale"),
    "nvfp4": nvfp4(is_modelopt=False),
    "modelopt": nvfp4(is_modelopt=True),
    "modelopt fp8": fp8(
        {"quant_method": "modelopt", "quant_algo": "FP8"}, "weight_scale", positive(), (130, K)
    ),
    "gpt-oss": mxfp4({"quant_method": "mxfp4"}, "_blocks", "_scales", 3, shape=(5, 16)),
    "gpt-oss original": mxfp4({}, "blocks", "scales", 3, shape=(5, 16)),
    "deepseek": deepseek(),
    "deepseek bytes": deepseek(dtype=np.uint8),
    "deepseek e8m0": deepseek("scale", ml_dtypes.float8_e8m0fnu),
    "deepseek experts": mxfp4(UE8M0, "weight", "scale", dtype=np.int8),
    "deepseek mxfp8": mxfp8(UE8M0 | {"weight_block_size": [1, 32]}, "weight_scale_inv"),
    "fp8 per tensor": fp8({"quant_method": "fp8"}, "weight_scale", positive(), (130, K)),
}


def save(path, tensors, name=NAME):
    def as_tensor(array):
        flat = torch.from_numpy(np.array(array, order="C").reshape(-1).view(np.uint8))
        return flat.view(getattr(torch, array.dtype.name)).reshape(array.shape)

    named = {name + "." * (part[0] != "_") + part: as_tensor(array) for part, array in tensors.items()}
    safetensors.torch.save_file(named, path)
    return named


def write(folder, sample, settings=(), **tensors):
    """A tensor that is None is left out."""
    tensors = {part: array for part, array in (sample.tensors | tensors).items() if array is not None}
    (folder / "config.json").write_text(json.dumps({"quantization_config": sample.settings | dict(settings)}))
    save(folder / "model.safetensors", tensors)
    return folder
