"""Bulk copies, with and without a tensor map, and `st.async`.

One that signals an mbarrier lands when the scheduler says, in the phase that is open then. One that
joins a bulk group reads at once, under a stamp that stays in flight until a wait covers its group.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from gemm_emulator import boxes, spaces
from gemm_emulator.barriers import Mbarrier
from gemm_emulator.clocks import Access
from gemm_emulator.decoder import Address, Form, instruction
from gemm_emulator.errors import Hazard
from gemm_emulator.global_memory import Use
from gemm_emulator.instructions.atomic import add_floats
from gemm_emulator.instructions.load_store import take_cache_policy, take_vector, to_bytes
from gemm_emulator.instructions.mbarrier import find_mbarrier, mbarriers, multicast_mbarriers
from gemm_emulator.instructions.transfers import COMPLETES_BYTES, for_each_lane, send
from gemm_emulator.lanes import WARP, WARPS_PER_GROUP, by_warp, first
from gemm_emulator.program import Action
from gemm_emulator.scalars import B16, B32, TYPES, Array
from gemm_emulator.shadow import Span
from gemm_emulator.spaces import check_alignment, find_shared, take_space
from gemm_emulator.tensor_map import ELEMENT_BITS, MAP_BYTES, TensorMap, decode_map
from gemm_emulator.warpgroup import Warpgroup

_SUMMED = {"float16": "f16", "bfloat16": "bf16", "float32": "f32"}

Payload = Callable[[Warpgroup, int, int], tuple[Array, "Array | None", int]]
"""Given one lane and the destination's offset: the bytes to write there in rows of 16, their taint, and how
many of them an mbarrier counts."""


def _value(group: Warpgroup, lane: int, slot: int) -> int:
    return int(group.defined(slot, lane, "a copy")[first(lane)])


def _address(group: Warpgroup, lane: int, operand: Address, alignment: int) -> int:
    address = group.uniform_address(operand, lane)
    check_alignment(address, alignment)
    return address


def _size(group: Warpgroup, lane: int, slot: int) -> int:
    size = _value(group, lane, slot)
    check_alignment(size, 16, "the size")
    return size


def _tensor_map(group: Warpgroup, lane: int, operand: Address) -> TensorMap:
    addresses = group.address(operand, lane)
    address = int(addresses[first(lane)])
    if spaces.space_of(address) not in ("param", "global"):
        raise Hazard("illegal instruction", "a tensor map must be in global memory or a __grid_constant__")
    check_alignment(address, 64, "the tensor map's address")
    memory, numbers, offsets = next(spaces.resolve(group, lane, "generic", addresses, 64))
    return decode_map(memory.load(group, numbers, offsets, MAP_BYTES, True)[0].tobytes())


def _box(group: Warpgroup, lane: int, operand: Address) -> tuple[TensorMap, list[int]]:
    tensor = _tensor_map(group, lane, operand)
    corner = [(_value(group, lane, slot) ^ 1 << 31) - (1 << 31) for slot in operand.coordinates]  # signed
    if len(corner) != len(tensor.shape):
        raise Hazard(
            "illegal instruction", f"{len(corner)} coordinates for a map of rank {len(tensor.shape)}"
        )
    multiple = 128 if tensor.is_padded else 128 // ELEMENT_BITS[tensor.dtype]
    check_alignment(corner[0], multiple, "the inner coordinate")
    return tensor, corner


def _take_tensor(form: Form) -> None:
    form.match(r"[1-5]d")
    form.flag("tile")


def _to_shared(form: Form, space: str, operands: list[str], alignment: int, payload: Payload) -> Action:
    """`operands` are the destination, the mbarrier, and for a multicast its mask."""
    form.need(COMPLETES_BYTES)
    destination, signal = form.address(operands[0]), form.address(operands[1])
    mask = form.source(operands[2], B16) if operands[2:] else None
    pair_size = 2 if form.take("cta_group::1", "cta_group::2") == "cta_group::2" else 1

    def receivers(group: Warpgroup, lane: int, rank: int, address: int) -> dict[int, Mbarrier]:
        if mask is not None:
            return multicast_mbarriers(group, lane, address, _value(group, lane, mask), pair_size)
        barrier = find_mbarrier(group, lane, space, address)
        if barrier.block.rank // pair_size != rank // pair_size:
            raise Hazard("barrier", f"a copy to {group.cluster.blocks[rank]} cannot signal {barrier}")
        return {rank: barrier}

    def issue(group: Warpgroup, lane: int) -> None:
        memory, offset = find_shared(group, space, _address(group, lane, destination, alignment))
        data, taint, counted = payload(group, lane, offset)
        access = group.clocks.asynchronous(group.warps(lane))
        span = Span.contiguous(offset, data.size)
        barriers = receivers(group, lane, memory.block.rank, _address(group, lane, signal, 8))
        for rank, barrier in barriers.items():
            send(group, lane, group.cluster.blocks[rank], barrier, access, span, data, taint, counted)

    return for_each_lane(issue)


def _read_shared(
    group: Warpgroup, lane: int, offset: int, size: int, *, grouped: bool
) -> tuple[Array, Array | None]:
    clocks, number = group.clocks, first(lane) // WARP
    agent, stamp = clocks.bulk + group.first_warp + number, group.bulk_copies[number].time - group.pc
    if grouped:
        group.block.admit(agent, stamp)
    else:  # No group will cover this read, so it can only count as over at once.
        stamp = 0
    return group.block.shared.read(
        clocks.asynchronous(group.warps(lane), agent, stamp), Span.contiguous(offset, size)
    )


@instruction("cp.async.bulk.tensor", "cp.reduce.async.bulk.tensor")
def _tensor_copy(form: Form) -> Action:
    _take_tensor(form)
    take_cache_policy(form)
    space = take_space(form, "global", "shared", "shared::cluster")
    if space == "global":
        return _tensor_store(form)
    form.need("global")
    destination, box, *rest = form.expect(3 + form.flag("multicast::cluster"))
    source = form.address(box)

    def payload(group: Warpgroup, lane: int, offset: int) -> tuple[Array, Array | None, int]:
        tensor, corner = _box(group, lane, source)
        return *boxes.load(group, lane, tensor, corner, offset), boxes.size_of(tensor)

    return _to_shared(form, space, [destination, *rest], 128, payload)


def _tensor_store(form: Form) -> Action:
    form.need("shared::cta")
    form.need("bulk_group")
    if adds := form.name.startswith("cp.reduce"):
        form.need("add")
    destination, source = map(form.address, form.expect(2))

    def issue(group: Warpgroup, lane: int) -> None:
        tensor, corner = _box(group, lane, destination)
        _, offset = find_shared(group, "shared", _address(group, lane, source, 128))
        data, taint = _read_shared(group, lane, offset, boxes.size_of(tensor), grouped=True)

        def add(old: Array, new: Array) -> Array:
            old, new = (np.ascontiguousarray(part).view(f"u{tensor.bytes_of(1)}") for part in (old, new))
            if "int" in tensor.dtype:
                return np.add(old, new).view(np.uint8)
            if tensor.dtype not in _SUMMED:
                raise Hazard("illegal instruction", f"a tensor of {tensor.dtype} cannot be added to")
            return add_floats(TYPES[_SUMMED[tensor.dtype]], old, new, flushes=False).view(np.uint8)

        boxes.store(group, lane, tensor, corner, offset, data, taint, add if adds else None)

    return for_each_lane(issue)


def _global_bytes(group: Warpgroup, lane: int, address: int, size: int, use: Use) -> Array:
    return group.grid.memory.find(address).view(group, lane, address, (size // 16, 16), (16, 1), use)


@instruction("cp.async.bulk")
def _linear_copy(form: Form) -> Action:
    take_cache_policy(form)
    space = take_space(form, "global", "shared", "shared::cluster")
    from_global = form.need("global", "shared::cta") == "global"
    to, origin, length, *rest = form.expect(3 if space == "global" else 4 + form.flag("multicast::cluster"))
    source, count = form.address(origin), form.source(length, B32)

    def payload(group: Warpgroup, lane: int, _: int) -> tuple[Array, Array | None, int]:
        address, size = _address(group, lane, source, 16), _size(group, lane, count)
        if not from_global:
            offset = find_shared(group, "shared", address)[1]
            return *_read_shared(group, lane, offset, size, grouped=not rest), size
        group.grid.statistics.global_bytes_read += size
        return _global_bytes(group, lane, address, size, "read").copy(), None, size

    if space != "global":
        return _to_shared(form, space, [to, *rest], 16, payload)
    form.need("bulk_group")
    destination = form.address(to)

    def issue(group: Warpgroup, lane: int) -> None:
        data, taint, size = payload(group, lane, 0)
        if taint is not None:
            raise Hazard("uninitialised", "shared memory that was never written is stored to global memory")
        _global_bytes(group, lane, _address(group, lane, destination, 16), size, "write")[:] = data
        group.grid.statistics.global_bytes_written += size

    return for_each_lane(issue)


@instruction("cp.async.bulk.commit_group")
def _commit(form: Form) -> Action:
    def action(group: Warpgroup, lanes: int) -> None:
        for warp, _ in by_warp(lanes):
            group.bulk_copies[warp].commit()

    return action


@instruction("cp.async.bulk.wait_group")
def _wait(form: Form) -> Action:
    form.flag("read")  # Only the reads of shared memory are tracked, and either form covers those.
    pending = form.integer(form.expect(1)[0])

    def action(group: Warpgroup, lanes: int) -> None:
        for number, _ in by_warp(lanes):
            warp = group.first_warp + number
            group.clocks.learn(warp, group.clocks.bulk + warp, group.bulk_copies[number].wait(pending))

    return action


@instruction("st.async")
def _store_async(form: Form) -> Action:
    form.flag("weak")
    form.need(COMPLETES_BYTES)
    space = take_space(form, "shared::cluster")
    scalar = form.scalar("b32", "b64", "u32", "u64", "s32", "s64", "f32", "f64")
    to, origin, where = form.expect(3)
    destination, signal = form.address(to), form.address(where)
    slots = [form.source(part, scalar) for part in take_vector(form, origin)]

    def action(group: Warpgroup, lanes: int) -> None:
        addresses = group.address(destination, lanes)
        data, taint = to_bytes(group, lanes, slots, scalar.size)
        for barrier, same in mbarriers(group, lanes, space, signal):
            for memory, numbers, offsets in spaces.resolve(group, same, space, addresses, data.shape[1]):
                if memory is not barrier.block.shared:
                    raise Hazard("barrier", f"a store to another block cannot signal {barrier}")
                known = group.clocks.now[group.first_warp :][:WARPS_PER_GROUP].copy()
                access = Access(known, numbers // WARP, 0, 0)
                span = barrier.block.shared.span(offsets, data.shape[1])
                own_taint = None if taint is None else taint[numbers]
                send(group, same, barrier.block, barrier, access, span, data[numbers], own_taint)

    return action


@instruction("cp.async.bulk.prefetch.tensor")
def _prefetch_box(form: Form) -> Action:
    _take_tensor(form)
    form.need("L2")
    form.need("global")
    take_cache_policy(form)
    operand = form.address(form.expect(1)[0])

    def check(group: Warpgroup, lane: int) -> None:
        _box(group, lane, operand)

    return for_each_lane(check)


@instruction("cp.async.bulk.prefetch.L2.global")
def _prefetch_bytes(form: Form) -> Action:
    take_cache_policy(form)
    where, length = form.expect(2)
    operand, count = form.address(where), form.source(length, B32)

    def check(group: Warpgroup, lane: int) -> None:
        address = _address(group, lane, operand, 16)
        buffer = group.grid.memory.find(address)
        buffer.check_range(address - buffer.start, _size(group, lane, count))

    return for_each_lane(check)


@instruction("prefetch.tensormap", "prefetch.param.tensormap", "prefetch.const.tensormap")
def _prefetch_map(form: Form) -> Action:
    """A kernel may prefetch a map that it has no use for, and that the host left blank."""
    operand = form.address(form.expect(1)[0])

    def check(group: Warpgroup, lane: int) -> None:
        _address(group, lane, operand, 64)

    return for_each_lane(check)
