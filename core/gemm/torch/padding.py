"""Keeping a weight whose rows do not start on 16 bytes in memory where they do.

The parameter itself becomes a view of the padded memory, so there is no second copy to go stale. But gloo's
collectives and the CPU's fused optimizers take a parameter for dense, and do not check. So a weight is padded
only for inference in one process.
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

#: A long padded row starts on a cache line.
_PITCH_BYTES = 128


def is_safe(layer: nn.Module) -> bool:
    is_trained = layer.training and any(parameter.requires_grad for parameter in layer.parameters())
    return not is_trained and not (torch.distributed.is_available() and torch.distributed.is_initialized())


def pad(weight: Tensor) -> None:
    """A weight that shares its memory with others stays where it is."""
    _watch_optimizers()
    if not _is_awkward(weight) or not weight.is_contiguous():
        return
    if weight.untyped_storage().nbytes() > weight.nbytes or (weight.is_cpu and weight.is_shared()):  # type: ignore[no-untyped-call]
        return
    columns = weight.shape[1]
    with torch.inference_mode(weight.is_inference()):
        weight.data = nn.functional.pad(weight.detach(), (0, _pitch(weight) - columns))[:, :columns]


def is_padded(weight: Tensor) -> bool:
    """Told from its layout, since other parameters can be made on the same memory."""
    return (
        _is_awkward(weight)
        and weight.stride() == (_pitch(weight), 1)
        and weight.untyped_storage().nbytes() == weight.shape[0] * _pitch(weight) * weight.element_size()
    )


def unpad(weight: Tensor) -> None:
    if is_padded(weight):
        with torch.inference_mode(weight.is_inference()):
            weight.data = weight.detach().contiguous()


def _is_awkward(weight: Tensor) -> bool:
    is_matrix = type(weight) is nn.Parameter and weight.layout == torch.strided and weight.ndim == 2
    return is_matrix and weight.shape[0] > 1 and weight.shape[1] * weight.element_size() % MAX_ALIGNMENT != 0


def _pitch(weight: Tensor) -> int:
    columns, size = weight.shape[1], weight.element_size()
    unit = (_PITCH_BYTES if columns * size > 4 * _PITCH_BYTES else MAX_ALIGNMENT) // size
    return columns + -columns % unit


def dense_entry(layer: nn.Module, name: str, key: str) -> Tensor:
    """For the state dict, since formats such as safetensors take only dense tensors."""
    copy: Tensor = getattr(layer, name).detach().contiguous()
    if copy.is_meta:
        return copy
    # A second storage on the same memory, which ends with the last of the caller's aliases.
    lent = copy.untyped_storage()[:]
    weakref.finalize(lent, _report_lost_write, copy, _checksum(copy), weakref.ref(layer), name, key)
    return copy.new_empty(0).set_(lent, 0, copy.shape, copy.stride())


def _checksum(entry: Tensor) -> Tensor:
    """A tensor's version would miss a write through `.data`."""
    return entry.view(torch.int16).sum(1, dtype=torch.int32)


def _report_lost_write(
    entry: Tensor, checksum: Tensor, layer: weakref.ref[nn.Module], name: str, key: str
) -> None:
    own = getattr(layer(), name, None)
    if (
        own is not None
        and not torch.equal(_checksum(entry), checksum)
        and not torch.equal(entry, own.to(entry))
    ):
        warnings.warn(
            f"{key} is padded, so the state dict held a copy of it, and a write to that did not reach the "
            "model; use load_state_dict, or convert with pad=False",
            stacklevel=1,
        )


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """A model can also be trained in eval mode."""
    for group in optimizer.param_groups:
        for parameter in group["params"] if group.get("fused") else ():
            unpad(parameter)
