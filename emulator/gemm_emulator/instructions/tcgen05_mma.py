"""Blackwell's matrix multiplication into tensor memory, and the commit that reports its end.

The product is formed at issue. Its accesses carry the stamp of the warp's tensor-core agent, whose time
nobody learns but through the mbarrier of a later commit.
"""

from __future__ import annotations

import numpy as np

from gemm_emulator.barriers import Mbarrier
from gemm_emulator.clocks import Access
from gemm_emulator.cluster import Block, Transfer
from gemm_emulator.decoder import Form, elements, instruction
from gemm_emulator.errors import Hazard, UnsupportedPtx
from gemm_emulator.floats import F32
from gemm_emulator.instructions.descriptors import check_tcgen05, read_operand
from gemm_emulator.instructions.mbarrier import find_mbarrier, multicast_mbarriers
from gemm_emulator.instructions.tcgen05_memory import take_group_size
from gemm_emulator.instructions.tcgen05_move import issue_to_tensor_cores
from gemm_emulator.instructions.tcgen05_operands import Operand, read_a, scaled
from gemm_emulator.instructions.tcgen05_shape import KINDS, SCALE_COUNTS, Shape, shape_of
from gemm_emulator.instructions.transfers import for_each_lane
from gemm_emulator.lanes import WARP, first
from gemm_emulator.program import Action
from gemm_emulator.scalars import B16, B32, B64, PRED, Array, signed
from gemm_emulator.spaces import take_space
from gemm_emulator.tensor_memory import EVERY_STRIP, LANE_SHIFT, LANES, STRIP, UNDEFINED_CELL
from gemm_emulator.warpgroup import Warpgroup


def _take_scale_count(form: Form, kind: str) -> int:
    if (counts := SCALE_COUNTS.get(kind)) is None:
        return 0
    form.need("block_scale")
    qualifiers = filter(None, counts)
    return counts[form.take(*qualifiers) if None in counts else form.need(*qualifiers)]


@instruction("tcgen05.mma")
def _multiply(form: Form) -> Action:
    size, kind = take_group_size(form), form.match(f"kind::({'|'.join(KINDS)})")[1]
    scale_count = _take_scale_count(form, kind)
    form.take("collector::a::discard")
    target, a, b, descriptor, *rest, keep = form.expect(7) if scale_count else form.expect(5, 6)
    accumulator, keeps = form.address(target), form.source(keep, PRED)
    a_source = form.address(a) if a.startswith("[") else form.source(a, B64)
    b_source, described = form.source(b, B64), form.source(descriptor, B32)
    scales = [form.address(operand) for operand in rest if scale_count]
    masks = [form.source(part, B32) for vector in rest if not scale_count for part in elements(vector)]

    def issue(group: Warpgroup, lane: int) -> None:
        if any(group.uniform(mask, lane, "the disabled lanes") for mask in masks):
            raise UnsupportedPtx("disabled output lanes are not modelled")
        shape = shape_of(kind, size, scale_count, group.uniform(described, lane, "an instruction descriptor"))
        if shape.m < size * LANES and (scales or not isinstance(a_source, int)):
            raise UnsupportedPtx("scales or an A in tensor memory are not modelled for 64 rows to a block")
        blocks, access = issue_to_tensor_cores(group, lane, size)
        warp, stamp = group.warps(lane)[0], access.stamp
        if isinstance(a_source, int):
            lefts = _from_shared(blocks, access, group.uniform(a_source, lane, "a descriptor"), shape, 0)
        else:
            a_address = group.uniform_address(a_source, lane)
            lefts = [read_a(block.tensor_memory, warp, stamp, a_address, shape) for block in blocks]
        halves = _from_shared(blocks, access, group.uniform(b_source, lane, "a descriptor"), shape, 1)
        whole_b = Operand(*map(np.concatenate, zip(*halves, strict=True)))
        address = group.uniform_address(accumulator, lane)
        adds = bool(group.defined(keeps, lane, "enable-input-d") & lane)
        for block, own_a in zip(blocks, lefts, strict=True):
            sides = [own_a, whole_b]
            for side, where in enumerate(group.uniform_address(operand, lane) for operand in scales):
                sides[side] = scaled(sides[side], side, block.tensor_memory, warp, stamp, where, shape)
            (left, bad_rows), (right, bad_columns) = sides
            # Products of 16 rows are too small for BLAS to start threads, which would only spin.
            product = (-left if shape.negates else left).reshape(-1, 16, left.shape[1]) @ right.T
            undefined = bad_rows[:, None] | bad_columns
            _accumulate(block, warp, stamp, address, shape, product.reshape(-1, shape.n), undefined, adds)

    return for_each_lane(issue)


def _from_shared(
    blocks: list[Block], access: Access, descriptor: int, shape: Shape, side: int
) -> list[Operand]:
    """Each block's rows of A (side 0) or of B."""
    check_tcgen05(descriptor)
    rows = (shape.m, shape.n)[side] // len(blocks)
    layout = (descriptor, rows, shape.types[side], shape.transposed[side])
    parts = (read_operand(block.shared, access, *layout) for block in blocks)
    return [Operand(values, np.zeros(rows, np.bool_) if bad is None else bad) for values, bad in parts]


def _accumulate(
    block: Block,
    warp: int,
    stamp: int,
    address: int,
    shape: Shape,
    product: Array,
    undefined: Array,
    adds: bool,
) -> None:
    """Row m of a block's 128 is in lane m.

    With 64 rows, a lone block fills half of each warp's lanes, and one of a pair folds its columns in two.
    """
    first_lane, column = divmod(address, 1 << LANE_SHIFT)
    half = first_lane // STRIP if shape.m == len(product) < LANES else None
    if first_lane not in ((0,) if half is None else (0, STRIP)):
        raise Hazard("illegal instruction", f"this accumulator cannot start in lane {first_lane}")
    if half is None and len(product) < LANES:
        product, undefined = (np.concatenate(np.hsplit(matrix, 2)) for matrix in (product, undefined))
    memory = block.tensor_memory
    region = memory.region(column, product.shape[1], EVERY_STRIP if half is None else slice(half, None, 2))
    place_and_shape = (address << 9 | shape.m) << 9 | shape.n  # M and N each fit in 9 bits.
    memory.multiply(warp, region, stamp, place_and_shape)
    place = slice(None) if half is None else np.flatnonzero(np.arange(LANES) // STRIP % 2 == half), region[1]
    if shape.types[0].is_integer:
        exact = product.astype(np.int64) + (signed(memory.cells[place]) if adds else 0)
        memory.cells[place] = np.clip(exact, -(2**31), 2**31 - 1) if shape.saturates else exact
    else:
        if adds:
            product += F32.widen(memory.cells[place])
        memory.cells[place] = F32.narrow(product.astype(np.float32))
    if not adds:
        memory.taint[place] = undefined * UNDEFINED_CELL
    elif undefined.any():
        memory.taint[place] |= undefined * UNDEFINED_CELL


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
        address = group.uniform_address(operand, lane)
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
