"""GPTQ and AWQ. Both store a weight as [K, N], with eight 4-bit codes in each int32."""

from __future__ import annotations

import numpy as np

from gemm.checkpoints.files import Layer
from gemm.checkpoints.patterns import matches
from gemm.checkpoints.settings import Settings
from gemm.checkpoints.weights import FLOATS, Array, counts, group_block, int4
from gemm.codec.decoding import INT4_ZERO
from gemm.codec.planes import unpaired
from gemm.errors import InvalidInput
from gemm.packed import Packed

_WORDS = ("int32",)
#: The place of each of eight columns in an AWQ word.
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]


def read_gptq(layer: Layer, settings: Settings) -> Packed:
    settings = _own_settings(layer, settings)
    settings.one_of("bits", [4])
    settings.one_of("is_marlin_format", [False], False)
    version = settings.one_of("format", ["gptq", "gptq_v2"], "gptq")
    block = group_block(settings.get("group_size", int))
    stored = layer.codes("qweight", _WORDS, [2]).view(np.int32)
    codes = unpaired(np.ascontiguousarray(stored.T).view(np.uint8))
    n, k = codes.shape
    _, count = counts((n, k), block)
    scales = layer.read("scales", FLOATS, (count, n))
    words = layer.read("qzeros", _WORDS, (count, -(-n // 8)))
    if version == "gptq":
        words = _from_version_1(words, n, settings)
    zeros = unpaired(words.view(np.uint8))[:, :n]
    is_centred = bool((zeros == INT4_ZERO).all())
    if settings.get("sym", bool, False) and not is_centred:
        raise InvalidInput(
            f"its settings say sym, but as {version} stores them its zero points are not all 8"
        )
    has_groups = "g_idx" in layer or settings.get("desc_act", bool, False)
    groups = layer.read("g_idx", ("int32", "int64"), (k,)) if has_groups else None
    is_symmetric = is_centred and settings.get("sym", bool, True)
    return int4(codes, scales.T, block, None if is_symmetric else zeros.T, groups)


def read_awq(layer: Layer, settings: Settings) -> Packed:
    settings = _own_settings(layer, settings)
    settings.one_of("bits", [4])
    for key in ("version", "format"):
        settings.one_of(key, ["gemm"], "gemm")
    block = group_block(settings.get("group_size", int))
    codes = _awq_columns(layer.codes("qweight", _WORDS, [2]))
    k, n = codes.shape
    _, count = counts((n, k), block)
    zeros = _awq_columns(layer.read("qzeros", _WORDS, (count, n // 8)).view(np.uint8))
    return int4(codes.T, layer.read("scales", FLOATS, (count, n)).T, block, zeros.T)


def _own_settings(layer: Layer, settings: Settings) -> Settings:
    """GPTQModel lets the first pattern that matches a layer change its settings, or with "-:" skip it."""
    for pattern, own in settings.within("dynamic").members().items():
        if not pattern.startswith("-:") and matches(pattern.removeprefix("+:"), layer.name):
            return settings.overridden(own)
    return settings


def _from_version_1(words: Array, n: int, settings: Settings) -> Array:
    """It stores each zero point less one. Writers differ on what a zero point of 0 does to its neighbours."""
    if (unpaired(words.view(np.uint8))[:, :n] == 15).any():
        writer = str(settings.get("meta", dict, {}).get("quantizer"))
        if "gptqmodel:" not in writer.lower():
            raise InvalidInput(
                "it has a zero point of 0, which writers of GPTQ's first version store in different ways, "
                "and its meta.quantizer does not name gptqmodel, whose way can be undone"
            )
    return words + np.int32(0x11111111)


def _awq_columns(data: Array) -> Array:
    words: Array = unpaired(data).reshape(len(data), -1, 8)
    return words[..., _AWQ_PLACES].reshape(len(data), -1)
