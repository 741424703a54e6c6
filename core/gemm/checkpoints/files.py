"""A checkpoint's tensors, in one .safetensors file or in shards."""

from __future__ import annotations

import bisect
import difflib
import os
import sys
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemm.checkpoints.settings import Settings, read_json, read_settings
from gemm.errors import InvalidInput, Unsupported
from gemm.plumbing.array_files import Safetensors, Stored

INDEX = "model.safetensors.index.json"

#: Tensors of a layer that have no bearing on its weight: they concern its inputs or its outputs.
_BESIDE_THE_WEIGHT = {"bias", "activation_scale", "k_scale", "v_scale", "kv_scale"} | {
    f"{side}_{what}" for side in ("input", "output") for what in ("scale", "global_scale", "zero_point")
}


class Tensors:
    """Some by name, with the settings of their quantisation."""

    def __init__(self, names: Iterable[str], method: str | None, settings: Settings) -> None:
        self.names, self.method, self.settings = sorted(names), method, settings

    def find(self, name: str) -> Stored:
        raise NotImplementedError

    def starting_with(self, start: str) -> list[str]:
        """A model with experts has 100,000 names, so none is looked for among them all."""
        first = bisect.bisect_left(self.names, start)
        return self.names[first : bisect.bisect_left(self.names, f"{start}{chr(sys.maxunicode)}", first)]

    def has(self, name: str) -> bool:
        return self.starting_with(name)[:1] == [name]

    def quantised_layers(self) -> set[str]:
        return {
            _layer_of(name)
            for name in self.names
            if name.endswith((".qweight", ".weight_packed", "_blocks"))
            or (name.endswith(".weight") and self.find(name).dtype.itemsize == 1)
        }


class Checkpoint(Tensors):
    """A folder. Opening one reads its settings and its list of tensors, and none of their data."""

    def __init__(self, folder: Path) -> None:
        if not folder.exists():
            raise InvalidInput(
                "there is no such folder; for a model on the Hub, "
                "pass the folder that huggingface_hub.snapshot_download gives"
            )
        if not folder.is_dir():
            raise InvalidInput("name the folder that holds it")
        method, settings = read_settings(folder)
        self._opened: dict[Path, Safetensors] = {}
        self._homes = self._indexed(folder) if (folder / INDEX).exists() else self._listed(folder)
        super().__init__(self._homes, method, settings)

    def find(self, name: str) -> Stored:
        path, *others = self._homes[name]
        if others:
            raise InvalidInput(f"{name} is in both {path.name} and {others[0].name}, and no index says which")
        return self._open(path).find(name)

    @property
    def nbytes(self) -> int:
        return sum(path.stat().st_size for path in {paths[0] for paths in self._homes.values()})

    def _open(self, path: Path) -> Safetensors:
        if path not in self._opened:
            self._opened[path] = Safetensors(path)
        return self._opened[path]

    def _indexed(self, folder: Path) -> dict[str, list[Path]]:
        shards = read_json(folder / INDEX).get("weight_map")
        if not isinstance(shards, dict) or not all(isinstance(shard, str) for shard in shards.values()):
            raise InvalidInput(f"{INDEX} needs a weight_map, from each tensor's name to its file's")
        paths = {shard: [folder / shard] for shard in set(shards.values())}
        for shard in paths:
            if Path(shard).anchor or ".." in Path(shard).parts or not shard.isprintable():
                raise InvalidInput(f"{INDEX} names {shard!r}, which is not a file within the folder")
        return {name: paths[shard] for name, shard in shards.items()}

    def _listed(self, folder: Path) -> dict[str, list[Path]]:
        files = [name for name in sorted(os.listdir(folder)) if not name.startswith(".")]
        if not (paths := [folder / name for name in files if name.lower().endswith(".safetensors")]):
            has_pickles = any(name.endswith((".bin", ".pt", ".pth")) for name in files)
            why = ", and gemm never loads a pickle, since that can run code" * has_pickles
            raise InvalidInput(f"the folder has no .safetensors file{why}")
        homes: dict[str, list[Path]] = {}
        for path in paths:
            for name in self._open(path).names:
                homes.setdefault(name, []).append(path)
        return homes


class Layer:
    """The tensors under one name. It knows which were read, so that none is ignored unawares."""

    def __init__(self, checkpoint: Tensors, name: str) -> None:
        self.name, self._checkpoint = name, checkpoint
        #: The full name of each tensor, by its last part. gpt-oss joins the two with an underscore.
        self._parts = {
            full[len(name) + 1 :]: full
            for full in checkpoint.starting_with(name)
            if full.startswith(f"{name}.") or full in (f"{name}_blocks", f"{name}_scales")
        }
        self._read: set[str] = set()
        if all("." in part for part in self._parts):
            layers = {_layer_of(full) for full in checkpoint.names}
            near = sorted(layer for layer in layers if name in layer and layer != name)[:5]
            near = near or difflib.get_close_matches(name, layers - {name}, 3)
            raise InvalidInput("it has no such layer" + f"; the nearest: {', '.join(near)}" * bool(near))

    def __contains__(self, part: str) -> bool:
        return part in self._parts

    def first_of(self, *parts: str) -> str:
        return next((part for part in parts if part in self), parts[0])

    def header(self, part: str, types: Sequence[str] = (), axes: Collection[int] = ()) -> Stored:
        """A tensor that has one of those types, by NumPy's names, and one of those numbers of axes."""
        if part not in self:
            raise InvalidInput(f"its tensor {part} is missing; it has {', '.join(sorted(self._parts)[:8])}")
        stored = self._checkpoint.find(self._parts[part])
        if types and stored.dtype.name not in types:
            raise InvalidInput(f"its {part} is {stored.dtype.name}, and should be {' or '.join(types)}")
        if axes and (len(stored.shape) not in axes or 0 in stored.shape):
            wanted = " or ".join(map(str, axes))
            raise InvalidInput(
                f"its {part} has shape {stored.shape}, and should have {wanted} axes, none empty"
            )
        return stored

    def read(self, part: str, types: Sequence[str], *shapes: tuple[int, ...]) -> NDArray[Any]:
        """A tensor that has one of those shapes, in the first of them."""
        stored = self.header(part, types)
        if stored.shape not in shapes:
            raise InvalidInput(
                f"its {part} has shape {stored.shape}, where its settings and other tensors need {shapes[0]}"
            )
        self._read.add(part)
        return stored.read().reshape(shapes[0])

    def codes(self, part: str, types: Sequence[str], axes: Collection[int]) -> NDArray[np.uint8]:
        """The bytes of the tensor that sets the others' shapes."""
        return self.read(part, types, self.header(part, types, axes).shape).view(np.uint8)

    def check_all_were_read(self) -> None:
        if unknown := sorted(self._parts.keys() - self._read - _BESIDE_THE_WEIGHT):
            raise Unsupported(f"it has the tensor {unknown[0]}, for which its settings give no meaning")


def _layer_of(tensor: str) -> str:
    return tensor.rpartition("_" if tensor.endswith(("_blocks", "_scales")) else ".")[0]
