"""Blackwell's matrix multiplication into tensor memory, and the commit that reports its end.

The product is formed at issue. Its accesses carry the stamp of the warp's tensor-core agent, whose time
nobody learns but through the mbarrier of a later commit.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from gemm_emulator.barriers import Mbarrier
from gemm_emulator.cluster import Block, Transfer
from gemm_emulator.decoder import Form, elements, instruction
from gemm_emulator.errors import Hazard, UnsupportedPtx
from gemm_emulator.floats import F32
from gemm_emulator.instructions.bulk_copy import for_each_lane
from gemm_emulator.instructions.descriptors import check_tcgen05, read_operand
from gemm_emulator.instructions.mbarrier import find_mbarrier, multicast_mbarriers
from gemm_emulator.instructions.tcgen05_memory import members_of, take_group_size
from gemm_emulator.lanes import WARP, first
from gemm_emulator.program import Action
from gemm_emulator.scalars import B16, B32, B64, PRED, TYPES, Array, Scalar, signed
from gemm_emulator.spaces import take_space
from gemm_emulator.tensor_memory import LANE_SHIFT, LANES
from gemm_emulator.warpgroup import Warpgroup

_HALF = WARP // 2
#: For each kind: its inputs by their numbers in an instruction descriptor, and the number of its sums' type.
_KINDS = {
    "f16": ({0: "f16", 1: "bf16"}, 1),
    "tf32": ({2: "tf32"}, 1),
    "f8f6f4": ({0: "e4m3", 1: "e5m2"}, 1),
    "i8": ({0: "u8", 1: "s8"}, 2),
}


@dataclass(frozen=True)
class _Shape:
    """An instruction descriptor. M and N are those of the whole pair."""

    m: int
    n: int
    types: tuple[Scalar, Scalar]
    transposed: tuple[bool, bool]
    negates: bool
    saturates: bool


@lru_cache(maxsize=256)
def _shape(kind: str, blocks: int, descriptor: int) -> _Shape:
    def field(low: int, width: int = 1) -> int:
        return descriptor >> low & (1 << width) - 1

    inputs, sums = _KINDS[kind]
    m, n, transposed = field(24, 5) * 16, field(17, 6) * 8, (bool(field(15)), bool(field(16)))
    if field(2) or field(4, 2) != sums or not inputs.keys() >= {field(7, 3), field(10, 3)}:
        raise UnsupportedPtx(
            f"the types or sparsity of the instruction descriptor {descriptor:#x} are not modelled"
        )
    a, b = TYPES[inputs[field(7, 3)]], TYPES[inputs[field(10, 3)]]
    is_coarse = (kind == "i8" and (blocks == 2 or n > 32)) or (transposed[1] and b.size == 1)
    if m not in (64 * blocks, 128 * blocks) or not 0 < n <= 256 or n % (8 * blocks * (1 + is_coarse)):
        raise Hazard("illegal instruction", f"there is no {m}×{n} MMA of kind {kind} for {blocks} block(s)")
    if field(6) or field(23) or field(29) or (kind == "tf32" and any(transposed)):
        raise Hazard("illegal instruction", f"the instruction descriptor {descriptor:#x} is not valid here")
    return _Shape(m, n, (a, b), transposed, field(13) != field(14), bool(field(3)))


@instruction("tcgen05.mma")
def _multiply(form: Form) -> Action:
    size, kind = take_group_size(form), form.match(f"kind::({'|'.join(_KINDS)})")[1]
    form.take("collector::a::discard")
    target, a, b, descriptor, *disabling, keep = form.expect(5, 6)
    if a.startswith("["):
        raise UnsupportedPtx("an A in tensor memory is not modelled")
    accumulator, keeps = form.address(target), form.source(keep, PRED)
    operands, described = (form.source(a, B64), form.source(b, B64)), form.source(descriptor, B32)
    masks = [form.source(part, B32) for vector in disabling for part in elements(vector)]

    def issue(group: Warpgroup, lane: int) -> None:
        if any(group.uniform(mask, lane, "the disabled lanes") for mask in masks):
            raise UnsupportedPtx("disabled output lanes are not modelled")
        shape = _shape(kind, size, group.uniform(described, lane, "an instruction descriptor"))
        address = group.uniform(accumulator.base, lane, "an address") + accumulator.offset
        warp, clocks = group.warps(lane)[0], group.clocks
        stamp = group.multiplies[first(lane) // WARP].time - group.pc
        access, blocks = clocks.asynchronous([warp], clocks.wgmma + warp, stamp), members_of(group, size)
        for block in blocks:
            block.admit(access.agent, stamp)
        halves = []
        for side, rows in enumerate((shape.m // size, shape.n // size)):
            check_tcgen05(matrix := group.uniform(operands[side], lane, "a matrix descriptor"))
            layout = (matrix, rows, shape.types[side], shape.transposed[side])
            halves.append([read_operand(block.shared, access, *layout) for block in blocks])
        right = np.concatenate([values for values, _ in halves[1]])
        bad_columns = np.concatenate([_or_none(bad, len(values)) for values, bad in halves[1]])
        accumulates = bool(group.defined(keeps, lane, "enable-input-d") & lane)
        for block, (left, bad_rows) in zip(blocks, halves[0], strict=True):
            # Products of 16 rows are too small for BLAS to start threads, which would only spin.
            product = ((-left if shape.negates else left).reshape(-1, 16, left.shape[1]) @ right.T).reshape(
                -1, shape.n
            )
            undefined = _or_none(bad_rows, len(left))[:, None] | bad_columns
            _accumulate(block, warp, stamp, address, shape, product, undefined, accumulates)

    return for_each_lane(issue)


def _or_none(bad: Array | None, count: int) -> Array:
    return np.zeros(count, np.bool_) if bad is None else bad


def _accumulate(
    block: Block,
    warp: int,
    stamp: int,
    address: int,
    shape: _Shape,
    product: Array,
    undefined: Array,
    adds: bool,
) -> None:
    """Row m of a block's 128 is in lane m.

    With 64 rows, a lone block fills half of each warp's lanes, and one of a pair folds its columns in two.
    """
    first_lane, column = divmod(address, 1 << LANE_SHIFT)
    half = first_lane // _HALF if shape.m == len(product) < LANES else None
    if first_lane not in ((0,) if half is None else (0, _HALF)):
        raise Hazard("illegal instruction", f"this accumulator cannot start in lane {first_lane}")
    if half is None and len(product) < LANES:
        product, undefined = (np.concatenate(np.hsplit(matrix, 2)) for matrix in (product, undefined))
    memory = block.tensor_memory
    region = memory.region(column, product.shape[1], half)
    memory.multiply(warp, region, stamp, (address << 9 | shape.m) << 9 | shape.n)
    place = slice(None) if half is None else np.flatnonzero(np.arange(LANES) // _HALF % 2 == half), region[1]
    if shape.types[0].is_integer:
        exact = product.astype(np.int64) + (signed(memory.cells[place]) if adds else 0)
        memory.cells[place] = np.clip(exact, -(2**31), 2**31 - 1) if shape.saturates else exact
    else:
        if adds:
            product += F32.widen(memory.cells[place])
        memory.cells[place] = F32.narrow(product.astype(np.float32))
    memory.undefined[place] = undefined | memory.undefined[place] if adds else undefined


@instruction("tcgen05.commit")
def _commit(form: Form) -> Action:
    take_group_size(form)
    form.need("mbarrier::arrive::one")
    form.scalar("b64")
    space = take_space(form, "shared::cluster")
    where, *rest = form.expect(1 + form.flag("multicast::cluster"))
    operand, masks = form.address(where), [form.source(mask, B16) for mask in rest]

    def issue(group: Warpgroup, lane: int) -> None:
        warp, clocks, pc = group.warps(lane)[0], group.clocks, group.pc
        vector = clocks.release([warp])
        vector[clocks.wgmma + warp] = group.multiplies[first(lane) // WARP].close()
        address = group.uniform(operand.base, lane, "an address") + operand.offset
        if masks:
            barriers = [
                *multicast_mbarriers(group, lane, address, group.uniform(masks[0], lane, "a mask")).values()
            ]
        else:
            barriers = [find_mbarrier(group, lane, space, address)]

        def arrival(barrier: Mbarrier) -> Transfer:
            def land() -> None:
                barrier.block.admit(barrier.agent, barrier.time - pc)
                barrier.arrive(1, vector)

            return Transfer(land, group, lane, pc)

        group.cluster.transfers += map(arrival, barriers)

    return for_each_lane(issue)
