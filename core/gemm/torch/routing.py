"""The steps of a layer of experts on tensors, with no gradients. Each is also an operator."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from gemm.contract import Description, Operands
from gemm.dtypes import DType
from gemm.errors import InvalidInput
from gemm.layout import MAX_ALIGNMENT
from gemm.routing import Combine, RoutingStep, Sort, Spread
from gemm.runtime.call import Call
from gemm.runtime.dispatch import CACHED_PLANS
from gemm.runtime.plans import multiply
from gemm.runtime.registry import find_backend, open_device
from gemm.torch.schema import operator
from gemm.torch.tensors import TORCH, check_memory, stream_on

_NO_OPERANDS = dict.fromkeys(Operands._fields, 0)
_dtype = functools.cache(DType.parse)


def _fake_sorting(choices: Tensor, experts: int, _: str) -> list[Tensor]:
    return [choices.new_empty(size, dtype=torch.int32) for size in (choices.shape, choices.numel(), experts)]


@operator("(Tensor choices, int experts, str backend) -> Tensor[]", _fake_sorting)
def sort_pairs(choices: Tensor, experts: int, backend: str) -> list[Tensor]:
    """Each pair's place, the token at each place, and the experts' offsets."""
    tokens, top_k = choices.shape
    return _run(Sort(tokens, top_k, experts, _dtype(choices.dtype)), backend, a=choices)


def _fake_sums(rows: Tensor, places: Tensor, *_: Any) -> Tensor:
    return rows.new_empty(places.shape[0], rows.shape[1])


@operator("(Tensor rows, Tensor places, Tensor? weights, str backend) -> Tensor", _fake_sums)
def combine_pairs(rows: Tensor, places: Tensor, weights: Tensor | None, backend: str) -> Tensor:
    return _run(Combine(*_traits(rows, places, weights)), backend, a=rows, rows=places, scale_a=weights)[0]


def _fake_spreading(
    tokens: Tensor, places: Tensor, weights: Any, rows: Tensor | None, _: str
) -> list[Tensor]:
    dots = [] if rows is None else [weights.new_empty(weights.shape)]
    return [tokens.new_empty(places.numel(), tokens.shape[1]), *dots]


@operator(
    "(Tensor tokens, Tensor places, Tensor? weights, Tensor? rows, str backend) -> Tensor[]", _fake_spreading
)
def spread_pairs(
    tokens: Tensor, places: Tensor, weights: Tensor | None, rows: Tensor | None, backend: str
) -> list[Tensor]:
    """A row for each place. With `rows`, also each pair's dot product of its token and its row."""
    step = Spread(*_traits(tokens, places, weights), has_dots=rows is not None)
    return _run(step, backend, a=tokens, rows=places, scale_a=weights, c=rows)


def _fake_product(a: Tensor, b: Tensor, *others: Any) -> list[Tensor]:
    _, _, rows, z_in, gate, saves_z, *_ = others
    m, n = (a if rows is None else rows).shape[0], b.shape[-1]
    columns = 2 * n if z_in is not None else n // 2 if gate else n
    return [a.new_empty(m, width) for width in (columns, n)[: 1 + saves_z]]


@operator(
    "(Tensor a, Tensor b, Tensor offsets, Tensor? bias, Tensor? rows, Tensor? z_in, str? gate, bool saves_z, "
    "bool batch_invariant, str backend) -> Tensor[]",
    _fake_product,
)
def experts_product(
    a: Tensor,
    b: Tensor,
    offsets: Tensor,
    bias: Tensor | None,
    rows: Tensor | None,
    z_in: Tensor | None,
    gate: str | None,
    saves_z: bool,
    batch_invariant: bool,
    backend: str,
) -> list[Tensor]:
    """`grouped_matmul`, with the further operands that a `Spec` has. It gives D, and then any `z_out`."""
    saved = [a.new_empty((a if rows is None else rows).shape[0], b.shape[-1])] if saves_z else []
    further = {"z_out": saved[0]} if saved else None if z_in is None else {"z_in": z_in}
    options: dict[str, Any] = {"activation": gate, "batch_invariant": batch_invariant, "backend": backend}
    return [multiply(Call(a, b, bias=bias, offsets=offsets, gate=further, rows=rows, **options)), *saved]


@register_flop_formula(torch.ops.gemm.experts_product)
def _flops(a_shape: torch.Size, b_shape: torch.Size, *_: Any, out_shape: Any) -> int:
    return 2 * int(out_shape[0][0]) * math.prod(b_shape[1:])


def _traits(
    values: Tensor, places: Tensor, weights: Tensor | None
) -> tuple[int, int, int, DType, DType | None]:
    tokens, top_k = places.shape
    return (
        tokens,
        top_k,
        values.shape[1],
        _dtype(values.dtype),
        None if weights is None else _dtype(weights.dtype),
    )


def _run(step: RoutingStep, backend: str, **given: Any) -> list[Tensor]:
    inputs = {slot: _dense(x) for slot, x in given.items() if x is not None}
    return _bound(step, backend, inputs["a"].device)(inputs)


def _dense(tensor: Tensor) -> Tensor:
    check_memory(tensor)
    address = tensor.data_ptr()
    if address and not address % MAX_ALIGNMENT and tensor.is_contiguous() and not tensor.is_neg():
        return tensor
    return tensor.new_empty(tensor.shape).copy_(tensor)


@functools.lru_cache(maxsize=CACHED_PLANS)
def _bound(step: RoutingStep, name: str, place: torch.device) -> Callable[[dict[str, Tensor]], list[Tensor]]:
    """What runs the step on tensors that are there."""
    backend, like = find_backend(name), Description(step.inputs["a"], str(place), place=place)
    device = open_device(backend, str(place))
    launch, stream = backend.build_routing(step, device).run, stream_on(place)
    allocators = {slot: TORCH.allocator(x.layout.shape, x.dtype, like) for slot, x in step.results.items()}
    wanted = {slot: (x.layout.shape, getattr(torch, x.dtype.value), place) for slot, x in step.inputs.items()}

    def run(inputs: dict[str, Tensor]) -> list[Tensor]:
        if (found := {slot: (x.shape, x.dtype, x.device) for slot, x in inputs.items()}) != wanted:
            raise InvalidInput(f"{step} takes {wanted}, not {found}")
        addresses, results = {slot: x.data_ptr() for slot, x in inputs.items()}, []
        for slot, allocate in allocators.items():
            result, addresses[slot] = allocate()
            results.append(result)
        launch(Operands._make((_NO_OPERANDS | addresses).values()), stream())
        return results

    return run
