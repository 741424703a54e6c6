"""Compiling ahead of time every kernel that a layer can need."""

from __future__ import annotations

import random
from dataclasses import replace
from typing import Any

from gemm.errors import InvalidInput
from gemm.layout import Layout
from gemm.operands import ALL_ROLES, Operand
from gemm.plumbing.parallel import parallel_map
from gemm.runtime import dispatch
from gemm.runtime.call import Call, Options
from gemm.runtime.libraries import Arrays
from gemm.runtime.planning import best_offer
from gemm.runtime.plans import binding_for
from gemm.runtime.problem import Problem


def warm(**arguments: Any) -> list[str]:
    """The arguments are those of `gemm.warm`, after any autocast."""
    binding = binding_for(call := Call(**arguments))  # any refusal comes now
    whole = binding.arrays
    if len(shape := whole.operands["a"].layout.shape) != 2:
        raise InvalidInput(f"warm takes a as [M, K], where M is the most rows to expect, not shape {shape}")

    # Neighbouring sizes mostly share a kernel, and threads that took them in order would wait for each other.
    sizes = random.Random(0).sample(range(1, shape[0] + 1), shape[0])
    options = call.options
    chosen = parallel_map(
        lambda m: best_offer(_with_rows(whole, m, options), options), sizes, activity="warming"
    )
    # A call first plans for the whole device, and then for the caller's share, which only this thread knows.
    shares = {device: binding.share_of(device) for device in {offer.device for _, offer in chosen}}

    def build_for_share(choice: tuple[Problem, dispatch.Offer]) -> str:
        problem, offer = choice
        return dispatch.offer(problem, offer.backend, shares[offer.device], offer.fixed or ()).build().name

    if all(share is device for device, share in shares.items()):
        return sorted({offer.build().name for _, offer in chosen})
    return sorted(set(parallel_map(build_for_share, chosen, activity="warming")))


def _with_rows(whole: Arrays, m: int, options: Options) -> Arrays:
    """The same arrays, with each that runs along M cut to m rows."""
    rows, operands = whole.operands["a"].layout.rows, dict(whole.operands)
    b_is_vector = len(operands["b"].layout.shape) == 1  # which leaves D and C with no axis of columns
    for role in (ALL_ROLES[name] for name in whole.operands if ALL_ROLES[name].spans("m")):
        step, _ = getattr(options, role.block, None) or (1, 1)
        shape = operands[role.name].layout.shape
        ends_in_rows = len(shape) == 1 if role.kind == "scale" else b_is_vector and role.spans("n")
        axis = len(shape) - (1 if ends_in_rows else 2)
        if axis >= 0 and shape[axis] == -(-rows // step):
            operands[role.name] = _shortened(operands[role.name], axis, -(-m // step))
    return replace(whole, operands=operands)


def _shortened(operand: Operand, axis: int, size: int) -> Operand:
    """A dense array stays dense, and any other keeps its strides."""
    if operand.packing:
        return Operand.packed(replace(operand.packing, rows=size))
    layout = operand.layout
    shape = (*layout.shape[:axis], size, *layout.shape[axis + 1 :])
    order = layout.order if len(shape) > 1 else None
    if order and layout.strides == Layout.dense(layout.shape, order).strides:
        layout = replace(Layout.dense(shape, order), alignment=layout.alignment)
    return replace(operand, layout=replace(layout, shape=shape))
