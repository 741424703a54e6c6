"""Atomic operations and reductions."""

from __future__ import annotations

import numpy as np

from gemm_emulator import spaces
from gemm_emulator.clocks import SCOPES
from gemm_emulator.decoder import Form, elements, instruction
from gemm_emulator.floats import F32, F64, sticky_sum
from gemm_emulator.global_memory import TOKEN_BYTES, Buffer
from gemm_emulator.instructions.elementwise import Compute
from gemm_emulator.instructions.floating import FLOATS, format_of
from gemm_emulator.instructions.integer import typed
from gemm_emulator.instructions.load_store import (
    is_global,
    observe,
    publish,
    take_cache_policy,
    take_vector,
    to_bytes,
    to_registers,
)
from gemm_emulator.lanes import WIDTH, lanes_where, members
from gemm_emulator.program import Action
from gemm_emulator.scalars import UNSIGNED, Array, Scalar
from gemm_emulator.spaces import take_space
from gemm_emulator.warpgroup import Warpgroup

_INTEGER_OPERATIONS: dict[str, Compute] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "inc": lambda old, bound: np.where(old >= bound, 0, old + 1).astype(old.dtype),
    "dec": lambda old, bound: np.where((old == 0) | (old > bound), bound, old - 1),
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: np.where(old == expected, new, old),
}


def add_floats(scalar: Scalar, old: Array, addend: Array, *, flushes: bool) -> Array:
    number = format_of(scalar)
    element = UNSIGNED[number.dtype.itemsize]
    a, b = (number.widen(bits.view(element)).astype(np.float64) for bits in (old, addend))
    if number is F64:
        total = a + b
    elif flushes and number is F32:
        total = number.flush(sticky_sum(number.flush(a), number.flush(b)))
    else:
        total = sticky_sum(a, b)
    return number.narrow(total).view(old.dtype)


@instruction("atom", "red")
def _atomic(form: Form) -> Action:
    order = form.take("relaxed", "acquire", "release", "acq_rel") or "relaxed"
    scope = form.take(*SCOPES) or "gpu"
    space = take_space(form, "global", "shared", "shared::cluster")
    take_cache_policy(form)
    scalar = form.scalar()
    is_float = scalar.name in FLOATS
    operation = form.need("add") if is_float else form.need(*_INTEGER_OPERATIONS)
    form.flag("noftz")
    returns = form.name == "atom"
    operands = form.expect(2 + returns + (operation == "cas"))
    operand = form.address(operands[returns])
    values = take_vector(form, operands[returns + 1])
    sources = [
        [form.source(v, scalar) for v in parts] for parts in (values, operands[returns + 2 :]) if parts
    ]
    results = [form.destination(part, scalar) for part in elements(operands[0]) if returns]
    size, element = scalar.size * len(values), UNSIGNED[scalar.size]

    def action(group: Warpgroup, lanes: int) -> bool:
        addresses = group.address(operand, lanes)
        inputs = [to_bytes(group, lanes, slots, scalar.size) for slots in sources]
        seen, seen_taint = np.zeros((WIDTH, size), np.uint8), np.zeros((WIDTH, size), np.uint8)
        effects, changed = group.grid.effects, False
        if operation != "cas" and size == TOKEN_BYTES:
            _check_written(group, lanes, space, addresses)
        for turn in _turns(addresses, lanes):
            old, old_taint = spaces.load(group, turn, space, addresses, size, strong=True)
            arguments = [old.view(element), *(data.view(element) for data, _ in inputs)]
            if is_float:
                new = add_floats(scalar, *arguments, flushes=is_global(space, addresses, turn))
            else:
                new = typed(scalar, _INTEGER_OPERATIONS[operation])(*arguments)
            kept_taint = None if operation == "exch" else old_taint
            taints = [t for t in (kept_taint, *(t for _, t in inputs)) if t is not None]
            taint = np.bitwise_or.reduce(taints) if taints else None
            spaces.store(group, turn, space, addresses, new.view(np.uint8), taint, strong=True)
            rows = members(turn)
            changed |= new[rows].tobytes() != old[rows].tobytes()
            seen[rows], seen_taint[rows] = old[rows], 0 if old_taint is None else old_taint[rows]
        if returns:
            observe(group, lanes, space, addresses, order in ("acquire", "acq_rel"))
            to_registers(group, lanes, results, scalar, seen, seen_taint if seen_taint.any() else None)
        publish(group, lanes, space, addresses, order, scope)
        if changed or not returns:
            return False
        group.grid.effects = effects  # A failed compare-and-swap can free nobody.
        return group.repeats_poll(lanes, addresses[members(lanes)], seen)

    return action


def _check_written(group: Warpgroup, lanes: int, space: str, addresses: Array) -> None:
    """A strong load would pass for a look at a token, and arithmetic is none."""
    for memory, _, offsets in spaces.resolve(group, lanes, space, addresses, TOKEN_BYTES):
        if isinstance(memory, Buffer):
            memory.check_range(int(offsets.max()), TOKEN_BYTES)
            memory.check_written(offsets, TOKEN_BYTES)


def _turns(addresses: Array, lanes: int) -> list[int]:
    """Split the lanes so that those of each turn have different addresses."""
    turns = []
    while lanes:
        numbers = members(lanes)
        chosen = np.zeros(WIDTH, np.bool_)
        chosen[numbers[np.unique(addresses[numbers], return_index=True)[1]]] = True
        turns.append(lanes_where(chosen))
        lanes ^= turns[-1]
    return turns
