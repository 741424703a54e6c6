"""How DTensor may shard `gemm::matmul`. Importing this registers the rules."""

from __future__ import annotations

from typing import Any

import torch
from torch.distributed.tensor import Partial, Placement, Replicate, Shard
from torch.distributed.tensor.experimental import register_sharding

from gemm.torch.operators import TENSOR_COUNT, Settings

Strategy = tuple[list[Placement], list[Placement | None]]


@register_sharding(torch.ops.gemm.matmul.default)  # type: ignore[untyped-decorator]
def strategies(*arguments: Any) -> list[Strategy]:
    """For one axis of a mesh: the result's placement and the arguments'. DTensor picks the cheapest."""
    tensors, settings = arguments[:TENSOR_COUNT], Settings(*arguments[TENSOR_COUNT:])
    a, b, c, bias, scale_a, scale_b = (None if x is None else tuple(x.shape) for x in tensors)
    assert a is not None
    assert b is not None

    def strategy(result: Placement, *placements: Placement) -> Strategy:
        given = [None if x is None else placement for x, placement in zip(tensors, placements, strict=True)]
        return [result], [*given, *(None for _ in settings)]

    found = [strategy(Replicate(), *[Replicate()] * TENSOR_COUNT)]
    if len(b) < 2 or len(a) < min(2, len(b) - 1) or any(settings.blocks):  # a shard may end inside a block
        return found

    # Axes count from the end, as they do in broadcasting. A lone row has no axis for M.
    scale_a = scale_a and (scale_a if len(scale_a) > 1 else (*scale_a, 1))
    axes = max(len(a), len(b)) - (len(a) == 1)
    for axis in range(-axes, 0):
        of_a, of_b = axis != -1, axis != -2
        shapes = (
            a if of_a else None,
            b if of_b else None,
            c,
            bias,
            scale_a if of_a else None,
            scale_b if of_b else None,
        )
        placements = [_along(shape, axis) for shape in shapes]
        if any(isinstance(placement, Shard) for placement in placements[:2]):
            found.append(strategy(Shard(axes + axis), *placements))

    # Each rank sums part of K. The addends are then partial too, so that the total has them once.
    if settings.activation is None and not settings.batch_invariant:
        found.append(
            strategy(
                Partial(),
                Shard(len(a) - 1),
                Shard(len(b) - 2),
                Partial(),
                Partial(),
                Replicate(),
                Replicate(),
            )
        )
    return found


def _along(shape: tuple[int, ...] | None, axis: int) -> Placement:
    """An array is whole on every rank if it is broadcast along the axis."""
    return Shard(len(shape) + axis) if shape and len(shape) >= -axis and shape[axis] != 1 else Replicate()
