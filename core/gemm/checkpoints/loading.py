"""`load_weight`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from gemm.checkpoints import compressed_tensors, floats, gptq
from gemm.checkpoints.files import Checkpoint, Layer, Tensors
from gemm.checkpoints.settings import SETTINGS_FILES
from gemm.checkpoints.weights import FLOATS, with_permutation
from gemm.errors import GemmError, InvalidInput, OutOfMemory, Unsupported
from gemm.formats import listed
from gemm.packed import Packed, placed

#: By `quant_method`.
_READERS = {
    "gptq": gptq.read_gptq,
    "awq": gptq.read_awq,
    "compressed-tensors": compressed_tensors.read,
    "modelopt": floats.read_modelopt,
    "mxfp4": floats.read_gpt_oss,
    "fp8": floats.read_fp8,
}


def load_weight(folder: str | os.PathLike[str], name: str | Sequence[str]) -> Packed:
    """A layer of a quantised checkpoint, without loss, as [N, K] or [experts, N, K] in host memory.

    Args:
        name: Such as "model.layers.0.mlp.up_proj". A list of names gives a stack, as of a layer's experts.
    """
    names = [name] if isinstance(name, str) else name
    if not isinstance(names, (list, tuple)) or not names or not all(isinstance(x, str) for x in names):
        raise InvalidInput(f"name is a layer's name, or a list of them, not {name!r}")
    path = as_path(folder)
    with explained(f"cannot open the checkpoint {folder}"):
        checkpoint = Checkpoint(path)
    layers = []
    for each in names:
        with explained(f"cannot load {each} from {folder}"):
            layers.append((each, read_layer(checkpoint, each)))
    return layers[0][1] if isinstance(name, str) else stacked(layers)


def stacked(layers: Sequence[tuple[str, Packed]]) -> Packed:
    if any(layer.packing.format.permuted for _, layer in layers):
        layers = [(name, with_permutation(layer)) for name, layer in layers]
    first_name, first = layers[0]
    for name, layer in layers:
        if layer.packing != first.packing or layer.shape != first.shape:
            raise InvalidInput(
                f"{name} differs from {first_name} in its shape or its format, so they do not stack"
            )
    return placed(np.stack([layer.data for _, layer in layers]), first.packing)


def read_layer(checkpoint: Tensors, name: str) -> Packed:
    layer = Layer(checkpoint, name.removesuffix(".weight"))
    if "weight" in layer and (dtype := layer.header("weight").dtype.name) in (*FLOATS, "float64"):
        raise InvalidInput(f"it is not quantised, but stored as {dtype}; gemm.pack quantises such a weight")
    # gpt-oss's original files have no settings, and no other scheme has such tensors.
    method = "mxfp4" if checkpoint.method is None and "blocks" in layer else checkpoint.method
    if method is None:
        raise InvalidInput(
            f"the folder has no settings of its quantisation, in {' or '.join(SETTINGS_FILES)}"
        )
    if method not in _READERS:
        raise Unsupported(f"its quant_method is {method!r}, and gemm reads only {listed(_READERS)}")
    packed = _READERS[method](layer, checkpoint.settings)
    layer.check_all_were_read()
    return packed


def as_path(folder: object) -> Path:
    if not isinstance(folder, (str, os.PathLike)):
        raise InvalidInput(f"folder is a path, not {type(folder).__name__}")
    return Path(os.path.expanduser(folder))


@contextlib.contextmanager
def explained(start: str) -> Iterator[None]:
    try:
        yield
    except GemmError as error:
        raise type(error)(f"{start}: {error}") from None
    except OSError as error:
        raise InvalidInput(f"{start}: {error.strerror or error}") from None
    except MemoryError:
        raise OutOfMemory(f"{start}: the host cannot hold it") from None
