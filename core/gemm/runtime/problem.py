"""The spec that a call becomes: with its batches folded or looped over, and perhaps transposed."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from gemm.contract import Backend, Device
from gemm.layout import Layout, alignment_of, fold_batches, fold_into_rows
from gemm.operands import ALL_ROLES, POSITIONS, ROLES, SLOTS, Operand
from gemm.runtime.call import Options
from gemm.runtime.groups import grouped_spec
from gemm.runtime.shapes import plain_spec
from gemm.spec import Spec


@dataclass(frozen=True)
class Problem:
    """A call, as the spec that a backend is given and the way to apply it to the caller's arrays."""

    spec: Spec
    result_shape: tuple[int, ...]
    #: Whether `spec` is the transposed product, whose A is the caller's B.
    transposed: bool = False
    #: Batch axes that the core loops over: each one's size, and every slot's stride in bytes.
    loops: tuple[tuple[int, tuple[int, ...]], ...] = ()

    @property
    def is_empty(self) -> bool:
        return math.prod(self.result_shape) == 0

    def limited_to(self, batch_axes: int) -> Problem:
        """Move the smallest batch axes out of the spec and into loops, until `batch_axes` are left."""
        spec, loops = self.spec, self.loops
        if len(spec.batch) <= batch_axes:
            return self
        while len(spec.batch) > batch_axes and not spec.offsets:
            axis = spec.batch.index(min(spec.batch))
            steps = {slot: op.layout.strides[axis] * op.dtype.itemsize for slot, op in spec.operands.items()}
            loops += ((spec.batch[axis], tuple(steps.get(slot, 0) for slot in SLOTS)),)
            spec = spec.with_layouts(
                {slot: _without_axis(op.layout, axis, steps[slot]) for slot, op in spec.operands.items()}
            )
        return replace(self, spec=spec, loops=loops)

    def in_order_of(self, backend: Backend, device: Device) -> Problem:
        """With each packed factor in the order that the backend reads."""
        changes: dict[str, Any] = {}
        for name, operand in self.spec.operands.items():
            if packing := operand.packing:
                changes[name] = operand.repacked(
                    packing.in_order(backend.plane_orders(packing.public, device))
                )
        return replace(self, spec=replace(self.spec, **changes)) if changes else self

    def launches(self, addresses: list[int]) -> Iterator[list[Any]]:
        """The addresses for each run of the spec, given those of the caller's arrays. Both follow `SLOTS`."""
        if self.transposed:
            addresses = [addresses[POSITIONS[role.partner]] for role in ROLES.values()]
        for indices in itertools.product(*(range(size) for size, _ in self.loops)):
            yield [
                address + sum(i * steps[slot] for i, (_, steps) in zip(indices, self.loops, strict=True))
                for slot, address in enumerate(addresses)
            ]


def literal_problem(given: dict[str, Operand], options: Options) -> Problem:
    """Check a call's operands (keyed by `SLOTS`, with or without "d"), and broadcast them to one batch."""
    is_grouped = "offsets" in given or "rows" in given
    return Problem(*(grouped_spec if is_grouped else plain_spec)(given, options))


def folded_problem(given: dict[str, Operand], options: Options) -> Problem:
    """The same call with the fewest batch axes, and transposed if that makes D row-major."""
    problem = literal_problem(given, options)
    if problem.is_empty or problem.spec.offsets:
        return problem
    spec = problem.spec
    if spec.batch:
        layouts = fold_batches([operand.layout for operand in spec.operands.values()])
        spec = _rows_merged(spec.with_layouts(dict(zip(spec.operands, layouts, strict=True))))
    # A lone packed factor becomes B, whatever that does to D.
    is_packed = spec.a.packing or spec.b.packing
    should_turn = not spec.b.packing if is_packed else spec.d.layout.order == "c"
    # Invariance is promised for the caller's rows, so a backend that makes the promise must see them as rows.
    if should_turn and not (spec.batch_invariant or spec.pairs_columns):
        return Problem(spec.transposed(), problem.result_shape, transposed=True)
    return Problem(spec, problem.result_shape)


def _rows_merged(spec: Spec) -> Spec:
    """Turn a batch that shares one B, as in x[batch, rows, k] @ W, into one taller product."""
    if not spec.batch or spec.a.packing or (spec.block_a and spec.block_a[0] > 1):
        return spec
    layouts = {}
    for slot, operand in spec.operands.items():
        layout: Layout | None
        if not ALL_ROLES[slot].spans("m"):
            shared = operand.layout.strides[-3] == 0
            layout = _without_axis(operand.layout, len(spec.batch) - 1, 0) if shared else None
        else:
            layout = fold_into_rows(operand.layout)
        if layout is None:
            return spec
        layouts[slot] = layout
    return spec.with_layouts(layouts)


def _without_axis(layout: Layout, axis: int, step_bytes: int) -> Layout:
    return Layout(
        layout.shape[:axis] + layout.shape[axis + 1 :],
        layout.strides[:axis] + layout.strides[axis + 1 :],
        alignment_of(layout.alignment, step_bytes),
    )
