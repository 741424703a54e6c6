"""How `transformers` renames a checkpoint's tensors as it loads them, applied to quantised layers."""

from __future__ import annotations

import importlib
import re
from collections.abc import Collection, Iterable
from typing import Any

from gemm.errors import InvalidInput, Unsupported

#: The stacks that it makes from the matrices of single experts: the steps that it takes, and those matrices.
_STACKS = {
    "gate_up_proj": (["MergeModulelist", "Concatenate"], ["gate_proj", "up_proj"]),
    "down_proj": (["MergeModulelist"], ["down_proj"]),
}


class Renaming:
    """That of one model."""

    def __init__(self, model: Any) -> None:
        self._library = importlib.import_module("transformers.core_model_loading")
        rules = importlib.import_module("transformers.conversion_mapping").get_model_conversion_mapping(model)
        self._prefix = model.base_model_prefix
        self._renamings = [rule for rule in rules if isinstance(rule, self._library.WeightRenaming)]
        #: What its checkpoints call an expert's gate_proj, up_proj and down_proj.
        self.names_of_experts: dict[str, str] = {}
        #: The rules that split, turn or otherwise change a tensor's values.
        self._changes = []
        for rule in (rule for rule in rules if isinstance(rule, self._library.WeightConverter)):
            steps, names = _STACKS.get(rule.target_patterns[0].rpartition(".")[2], (None, []))
            stored = [x[1] for y in rule.source_patterns if (x := re.search(r"(\w+)\W+weight\W*$", y))]
            if [type(step).__name__ for step in rule.operations] == steps and len(stored) == len(names):
                self.names_of_experts |= zip(names, stored, strict=True)
            else:
                self._changes.append(rule)

    def sources(self, stored: Iterable[str], wanted: Collection[str]) -> dict[str, str]:
        """The checkpoint's layers, by their names in the model, whose own layers are `wanted`."""
        renamed, keys = self._library.rename_source_key, {f"{name}.weight": True for name in wanted}
        found: dict[str, str] = {}
        for source in sorted(stored):
            key, change = renamed(f"{source}.weight", self._renamings, self._changes)
            if change is not None:
                raise Unsupported(
                    f"{source} is quantised, and transformers would have to rearrange its values"
                )
            for name, own in self.names_of_experts.items():
                key = re.sub(rf"(\.experts\.\d+\.){own}\.weight$", rf"\1{name}.weight", key)
            key, _ = renamed(key, [], [], self._prefix, keys)
            name = source if key not in keys and source in wanted else key.removesuffix(".weight")
            if found.setdefault(name, source) != source:
                raise InvalidInput(f"{found[name]} and {source} are both the model's {name}")
        return found
