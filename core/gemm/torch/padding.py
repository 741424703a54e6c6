"""Keeping a weight whose rows do not start on 16 bytes in memory where they do.

The parameter itself becomes a view of the padded memory, so there is no second copy to go stale.
"""

from __future__ import annotations

import functools
import warnings
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gemm.layout import MAX_ALIGNMENT

#: A padded row starts on a cache line.
_PITCH_BYTES = 128

_padded: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


def pad(weight: Tensor) -> None:
    """A weight that shares its memory with others stays where it is."""
    size = weight.element_size()
    if type(weight) is not nn.Parameter or weight.shape[0] < 2 or not weight.shape[1] * size % MAX_ALIGNMENT:
        return
    if weight.is_contiguous():
        if weight.untyped_storage().nbytes() > weight.nbytes or (weight.is_cpu and weight.is_shared()):  # type: ignore[no-untyped-call]
            return
        columns = weight.shape[1]
        unit = (_PITCH_BYTES if columns * size > 4 * _PITCH_BYTES else MAX_ALIGNMENT) // size
        with torch.inference_mode(weight.is_inference()):
            weight.data = nn.functional.pad(weight.detach(), (0, -columns % unit))[:, :columns]
    if weight.stride(1) == 1:
        _padded[id(weight)] = weight
        _watch_optimizers()


def unpad(weight: Tensor) -> None:
    if _padded.pop(id(weight), None) is not None:
        with torch.inference_mode(weight.is_inference()):
            weight.data = weight.detach().contiguous()


def dense_entry(weight: Tensor, name: str) -> Tensor:
    """For the state dict, since formats such as safetensors take only dense tensors."""
    if id(weight) not in _padded or weight.is_contiguous():
        return weight.detach()
    with torch.inference_mode(False):  # or it would not count its writes
        entry = weight.detach().clone(memory_format=torch.contiguous_format)
    weakref.finalize(entry, _report_lost_write, entry.detach(), weakref.ref(weight), name).atexit = False
    return entry


def _report_lost_write(entry: Tensor, weight: weakref.ref[Tensor], name: str) -> None:
    if entry._version and (own := weight()) is not None and not torch.equal(entry, own.to(entry)):
        warnings.warn(
            f"{name} is padded, so the state dict held a copy of it, and a write to that did not reach the "
            "model; use load_state_dict, or convert with pad=False",
            stacklevel=1,
        )


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """A fused optimizer takes its parameters for dense, and on a CPU it does not check."""
    for group in optimizer.param_groups if _padded else ():
        for parameter in group["params"] if group.get("fused") else ():
            unpad(parameter)
