"""A gate over packed weights as one product, for inference. `torch.compile` traces all of this."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from gemm.dtypes import DType
from gemm.epilogue import Activation
from gemm.packing import PackedBytes, parse_packing
from gemm.runtime.call import Call
from gemm.runtime.plans import multiply
from gemm.torch.calls import lowered, lowered_dtype
from gemm.torch.handover import may_be_stored, overriding_mode
from gemm.torch.obstacles import obstacle
from gemm.torch.offers import candidates
from gemm.torch.schema import operator
from gemm.torch.tensors import FLOATS_TO_FP32, check_values, constant


def can_fuse(x: Any, halves: list[PackedBytes], activation: Activation, backend: str | None) -> bool:
    """`halves` is the gate's weight and up's, or one that stacks them."""
    if type(x) is not Tensor or (x.requires_grad and torch.is_grad_enabled()):
        return False
    if (
        obstacle(("the input", x))
        or overriding_mode()
        or may_be_stored()
        or halves[0].text != halves[-1].text
    ):
        return False
    return _is_fused(halves[0].text, activation, lowered_dtype(x) or x.dtype, x.device, backend)


def gated(
    x: Tensor,
    halves: list[PackedBytes],
    offsets: Tensor | None,
    activation: Activation,
    batch_invariant: bool,
    backend: str | None,
) -> Tensor:
    """With `offsets`, the halves are stacks of experts."""
    gate, up = halves[0], halves[1].data if len(halves) == 2 else None
    return packed_gate(lowered(x), gate.data, up, offsets, gate.text, activation, batch_invariant, backend)


def factors(halves: list[PackedBytes]) -> dict[str, Any]:
    """As arguments of a `Call`."""
    return {"b": halves[0].T, "gate": {"b_up": halves[1].T} if len(halves) == 2 else None}


def _result_like(x: Tensor, gate: Tensor, up: Tensor | None, _: Any, packing: str, *__: Any) -> Tensor:
    check_values(x, gate, up)
    return x.new_empty((*x.shape[:-1], parse_packing(packing).rows // (2 if up is None else 1)))


@operator(
    "(Tensor x, Tensor gate, Tensor? up, Tensor? offsets, str packing, str activation, "
    "bool batch_invariant, str? backend) -> Tensor",
    _result_like,
)
def packed_gate(
    x: Tensor,
    gate: Tensor,
    up: Tensor | None,
    offsets: Tensor | None,
    packing: str,
    activation: str,
    batch_invariant: bool,
    backend: str | None,
) -> Tensor:
    halves = [PackedBytes(data, parse_packing(packing)) for data in (gate, up) if data is not None]
    options: dict[str, Any] = {
        "activation": activation,
        "batch_invariant": batch_invariant,
        "backend": backend,
    }
    result: Tensor = multiply(Call(x, **factors(halves), offsets=offsets, **options))
    return result


@register_flop_formula(torch.ops.gemm.packed_gate)
def _flops(x_shape: torch.Size, *_: Any, out_shape: torch.Size) -> int:
    return 4 * x_shape[-1] * math.prod(out_shape)


@constant
def _is_fused(*question: Any) -> bool:
    return _has_gate(*question)


@functools.cache
def _has_gate(
    packing: str, activation: Activation, dtype: torch.dtype, place: torch.device, name: str | None
) -> bool:
    """Whether each backend that could be given the halves has this gate, so that fusing changes no choice.

    Halves in act-order may each have an order of K of their own.
    """
    format = parse_packing(packing).format
    if format.permuted or dtype not in FLOATS_TO_FP32:
        return False
    pair = DType.parse(dtype).name, format.name
    able = [x.capabilities for x in candidates(place, name) if pair in x.capabilities.packed]
    return bool(able) and all({activation, "separate_up"} <= x.features for x in able)
