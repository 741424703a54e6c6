"""Taking the same path twice under non-reentrant checkpointing, which needs the same tensors saved twice.

A hook decides whether a gate is fused, and may come or go between the forward pass and its recomputation.
PyTorch has no public link between the two. Both have its private `_CheckpointFrame` in the closure of the
hook that packs their saved tensors.
"""

from __future__ import annotations

import inspect
from typing import Any, TypeVar

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

Choice = TypeVar("Choice")

#: PyTorch has had this since 2.8.
_saved_tensor_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", lambda _: None)


def as_in_forward_pass(module: nn.Module, choice: Choice) -> Choice:
    """`choice`, unless this call of the module recomputes an earlier one. Then it is that call's."""
    if is_dynamo_compiling() or not (hooks := _saved_tensor_hooks(False)):
        return choice
    # The number of tensors that have been saved so far tells one call of a module from another.
    known = _closure_of_checkpointing(hooks[0])
    if "frame" in known:
        _choices(known["frame"])[module, len(known["frame"].weak_holders)] = choice
    elif "target_frame_ref" in known:
        frame = known["target_frame_ref"]()
        choice = _choices(frame).get((module, frame.recomp_counter[known["gid"]]), choice)
    return choice


def _closure_of_checkpointing(hook: Any) -> dict[str, Any]:
    """It is empty if the hook is another's, such as one that offloads to the host."""
    if getattr(hook, "__module__", None) != "torch.utils.checkpoint":
        return {}
    pack = inspect.unwrap(hook)
    return dict(
        zip(pack.__code__.co_freevars, (x.cell_contents for x in pack.__closure__ or ()), strict=True)
    )


def _choices(frame: Any) -> dict[tuple[nn.Module, int], Any]:
    choices: dict[tuple[nn.Module, int], Any] = vars(frame).setdefault("_gemm_choices", {})
    return choices
