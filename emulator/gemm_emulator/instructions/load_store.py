"""Loads, stores and cache hints."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gemm_emulator import spaces
from gemm_emulator.clocks import SCOPES
from gemm_emulator.decoder import Form, elements, instruction
from gemm_emulator.errors import UnsupportedPtx
from gemm_emulator.lanes import ALL, WIDTH, by_value, by_warp, members, poison_of, taint_of
from gemm_emulator.program import Action, Step
from gemm_emulator.ptx import halves_of
from gemm_emulator.scalars import B64, UNSIGNED, Array, Scalar
from gemm_emulator.spaces import space_of, take_space
from gemm_emulator.warpgroup import Warpgroup

_CACHE_OPERATORS = ("ca", "cg", "cs", "lu", "cv", "wb", "wt")
_PRIORITIES = ("evict_normal", "evict_unchanged", "evict_first", "evict_last", "no_allocate")
PREFETCH_SIZES = ("L2::64B", "L2::128B", "L2::256B")


def take_cache_policy(form: Form) -> None:
    """Consume `.L2::cache_hint` and its operand. Caches are not modelled, and change no result."""
    if form.flag("L2::cache_hint"):
        form.source(form.operands[-1], B64)
        form.operands = form.operands[:-1]


def _take_cache_hints(form: Form) -> None:
    form.take(*_CACHE_OPERATORS)
    form.take(*PREFETCH_SIZES)
    for level in ("L1", "L2"):
        form.take(*(f"{level}::{priority}" for priority in _PRIORITIES))
    take_cache_policy(form)


def take_vector(form: Form, operand: str) -> list[str]:
    parts = elements(operand)
    if len(parts) != int((form.take("v2", "v4") or "v1")[1:]):
        raise UnsupportedPtx(f"{operand} does not match the vector size")
    return parts


def to_bytes(group: Warpgroup, lanes: int, slots: Sequence[int], size: int) -> tuple[Array, Array | None]:
    """The low `size` bytes of some registers, side by side in a row for each lane; and their taint."""
    data = np.empty((WIDTH, len(slots)), UNSIGNED[size])
    for column, slot in enumerate(slots):
        data[:, column] = group.values[slot]
    if not group.poison_in(slots, lanes):
        return data.view(np.uint8), None
    return data.view(np.uint8), np.stack([taint_of(group.poison[s], size) for s in slots], 1).view(np.uint8)


def to_registers(
    group: Warpgroup, lanes: int, slots: Sequence[int], scalar: Scalar, data: Array, taint: Array | None
) -> None:
    """The reverse of `to_bytes`. A wider register is extended by the sign of `scalar`."""
    columns = data.view(scalar.dtype)
    for column, slot in enumerate(slots):
        register = group.values[slot].dtype
        poison = 0 if taint is None else poison_of(taint.view(scalar.dtype)[:, column].astype(register))
        group.write(slot, lanes, columns[:, column].astype(register), poison)


def is_global(space: str, addresses: Array, lanes: int) -> bool:
    return (space_of(int(addresses[members(lanes)[0]])) if space == "generic" else space) == "global"


def observe(group: Warpgroup, lanes: int, space: str, addresses: Array, acquires: bool) -> None:
    """Learn what was released at the addresses of a strong read."""
    in_global = is_global(space, addresses, lanes)
    for warp, part in by_warp(lanes):
        flags = _flag_addresses(addresses, part, in_global)
        group.cluster.signals.observe(group.first_warp + warp, flags, is_global=in_global, acquires=acquires)


def publish(group: Warpgroup, lanes: int, space: str, addresses: Array, order: str, scope: str) -> None:
    """Leave what a strong write releases at its addresses."""
    in_global = is_global(space, addresses, lanes)
    releases = order in ("release", "acq_rel") and (scope in ("gpu", "sys") or not in_global)
    flags = _flag_addresses(addresses, lanes, in_global)
    group.cluster.signals.publish(group.warps(lanes), flags, is_global=in_global, releases=releases)


def _flag_addresses(addresses: Array, lanes: int, in_global: bool) -> Array:
    own: Array = addresses[members(lanes)]
    return own if in_global else own & 0xFFFFFFFF  # The same for the generic and the shared address.


def _take_order(form: Form, *orders: str) -> tuple[str | None, str]:
    """The order and the scope of a strong access; no order for a weak one."""
    order = form.take("weak", "volatile", "relaxed", *orders)
    if order in (None, "weak"):
        return None, ""
    return order, "sys" if order == "volatile" else form.need(*SCOPES)


def _is_strong(order: str | None, space: str, addresses: Array, lanes: int) -> bool:
    """In shared memory `volatile` mostly just restrains the compiler, so it excuses no race there."""
    return is_global(space, addresses, lanes) if order == "volatile" else order is not None


@instruction("ld", "ldu")
def _load(form: Form) -> Action:
    order, _ = _take_order(form, "acquire")
    space = take_space(form)
    form.flag("nc")
    _take_cache_hints(form)
    target, where = form.expect(2)
    scalar, parts = (
        (B64, halves_of(target)) if form.flag("b128") else (form.scalar(), take_vector(form, target))
    )
    slots = [form.destination(part, scalar, wider=True) for part in parts]
    operand, size = form.address(where), scalar.size * len(slots)

    def load(group: Warpgroup, lanes: int) -> bool:
        addresses = group.address(operand, lanes)
        data, taint = spaces.load(
            group, lanes, space, addresses, size, strong=_is_strong(order, space, addresses, lanes)
        )
        to_registers(group, lanes, slots, scalar, data, taint)
        if order is None:
            return False
        observe(group, lanes, space, addresses, order == "acquire")
        return group.repeats_poll(lanes, addresses[members(lanes)], data[members(lanes)])

    def load_parameter(group: Warpgroup, lanes: int) -> None:
        """Kernels reload their arguments again and again, and those never change."""
        loaded = group.grid.parameter_loads
        for base, same in by_value(group.defined(operand.base, lanes, "an address"), lanes):
            if (group.pc, base) not in loaded:
                data, _ = spaces.load(group, ALL, space, np.full(WIDTH, base + operand.offset), size)
                columns = zip(data.view(scalar.dtype).T, slots, strict=True)
                loaded[group.pc, base] = [column.astype(group.values[slot].dtype) for column, slot in columns]
            for slot, value in zip(slots, loaded[group.pc, base], strict=True):
                group.write(slot, same, value)

    return load_parameter if space == "param" else load


@instruction("st")
def _store(form: Form) -> Action:
    order, scope = _take_order(form, "release")
    space = take_space(form, "global", "local", "shared", "shared::cluster")
    _take_cache_hints(form)
    scalar = form.scalar()
    where, origin = form.expect(2)
    slots = [form.source(part, scalar, wider=True) for part in take_vector(form, origin)]
    operand = form.address(where)

    def action(group: Warpgroup, lanes: int) -> None:
        addresses = group.address(operand, lanes)
        data, taint = to_bytes(group, lanes, slots, scalar.size)
        spaces.store(
            group, lanes, space, addresses, data, taint, strong=_is_strong(order, space, addresses, lanes)
        )
        if order is not None:
            publish(group, lanes, space, addresses, order, scope)

    return action


@instruction("prefetch")
def _prefetch(form: Form) -> Step:
    """Prefetching any address is harmless. That of a tensor map is in `bulk_copy`."""
    take_space(form, "global", "local")
    form.need("L1", "L2", "L2::evict_last", "L2::evict_normal")
    form.address(form.expect(1)[0])
    return Step()


@instruction("createpolicy.fractional")
def _create_policy(form: Form) -> Action:
    priorities = [f"L2::{priority}" for priority in _PRIORITIES]
    form.need(*priorities)
    form.take(*priorities)
    destination, opaque = form.destination(form.expect(1, 2)[0], form.scalar("b64")), form.source("0", B64)
    return lambda group, lanes: group.copy(destination, lanes, opaque)
