"""Warp-wide matrix instructions: `ldmatrix`, `stmatrix` and `mma.sync`."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from gemm_emulator import spaces
from gemm_emulator.decoder import Form, elements, instruction
from gemm_emulator.errors import UnsupportedPtx
from gemm_emulator.instructions import fragments
from gemm_emulator.instructions.convergence import WHOLE_WARPS, need_aligned, need_full_warps
from gemm_emulator.instructions.load_store import to_bytes, to_registers
from gemm_emulator.lanes import LANE, WARP, WIDTH, lanes_where
from gemm_emulator.program import Step
from gemm_emulator.scalars import B32, B64, Array
from gemm_emulator.spaces import take_space
from gemm_emulator.warpgroup import Warpgroup


@lru_cache(maxsize=8)
def _halves(count: int, transposed: bool) -> Array:
    """For each lane and each half of its registers, the 16-bit element among all the lanes' rows."""
    warp, g, t, matrix, half = np.ix_(range(4), range(8), range(4), range(count), range(2))
    row, column = (2 * t + half, g) if transposed else (g, 2 * t + half)
    index: Array = (warp * WARP + 8 * matrix + row) * 8 + column
    return index.reshape(WIDTH, 2 * count)


@instruction("ldmatrix", "stmatrix")
def _move_matrices(form: Form) -> Step:
    need_aligned(form)
    form.need("m8n8")
    form.scalar("b16")
    count = int(form.need("x1", "x2", "x4")[1])
    halves, space = _halves(count, form.flag("trans")), take_space(form, "shared")
    loads = form.name == "ldmatrix"
    registers, where = form.expect(2) if loads else reversed(form.expect(2))
    slots = [(form.destination if loads else form.source)(part, B32) for part in elements(registers)]
    if len(slots) != count:
        raise UnsupportedPtx(f".x{count} needs {count} registers")
    operand = form.address(where)
    row_lanes = lanes_where(8 * count > LANE % WARP)

    def load(group: Warpgroup, lanes: int) -> None:
        rows, taint = spaces.load(
            group, lanes & row_lanes, space, group.address(operand, lanes & row_lanes), 16
        )
        if taint is not None:
            taint = taint.view(np.uint16).take(halves)
        to_registers(group, lanes, slots, B32, rows.view(np.uint16).take(halves), taint)

    def to_rows(held: Array) -> Array:
        rows = np.zeros(WIDTH * 8, np.uint16)
        rows[halves] = held.view(np.uint16)
        return rows.view(np.uint8).reshape(WIDTH, 16)

    def store(group: Warpgroup, lanes: int) -> None:
        data, taint = to_bytes(group, lanes, slots, 4)
        addresses = group.address(operand, lanes & row_lanes)
        row_taint = None if taint is None else to_rows(taint)
        spaces.store(group, lanes & row_lanes, space, addresses, to_rows(data), row_taint)

    def action(group: Warpgroup, lanes: int) -> None:
        """The warp acts as one, so its lanes race neither with this access nor across it."""
        need_full_warps(lanes)
        group.clocks.tick(group.warps(lanes))
        (load if loads else store)(group, lanes)
        group.clocks.tick(group.warps(lanes))

    return Step(action, WHOLE_WARPS)


@instruction("mma")
def _multiply(form: Form) -> Step:
    need_aligned(form)
    m, k = map(int, form.match(r"m(8|16)n8k(\d+)").groups())
    if (form.need("row", "col"), form.need("row", "col")) != ("row", "col"):
        raise UnsupportedPtx("only .row.col is modelled")
    saturates = form.flag("satfinite")
    d_type = form.scalar()
    if d_type.name not in ("f32", "s32", "f64"):
        raise UnsupportedPtx(f"accumulators of .{d_type.name} are not modelled")
    a_type, b_type = form.scalar(*fragments.INPUTS, "f64"), form.scalar(*fragments.INPUTS, "f64")
    form.scalar(d_type.name)
    register, slabs = B64 if d_type.size == 8 else B32, m // 8
    results, *operands = map(elements, form.expect(4))
    d = [form.destination(part, register) for part in results]
    a, b, c = ([form.source(part, register) for part in parts] for parts in operands)
    depth = k * a_type.size // (4 * register.size)
    if not depth or [len(d), len(a), len(b), len(c)] != [2 * slabs, depth * slabs, depth, 2 * slabs]:
        raise UnsupportedPtx("this shape is not modelled for these types")

    def action(group: Warpgroup, lanes: int) -> None:
        need_full_warps(lanes)
        poisons = [0] * len(d)
        if group.poison_in((*a, *b, *c), lanes):
            rows = fragments.undefined_rows(group, a, lanes, slabs)
            columns = fragments.undefined_rows(group, b, lanes, 1)
            undefined = fragments.to_accumulators(rows[:, :, None] | columns[:, None, :])
            poisons = fragments.to_poisons(undefined | fragments.undefined_lanes(group, c, lanes))
        left = fragments.operand(fragments.to_values(fragments.gather(group, a), a_type), slabs)
        right = fragments.operand(fragments.to_values(fragments.gather(group, b), b_type), 1)
        product = left @ right.transpose(0, 2, 1)
        sums = fragments.accumulate(product, fragments.gather(group, c), d_type, saturates=saturates)
        for slot, value, poison in zip(d, sums, poisons, strict=True):
            group.write(slot, lanes, value, poison)

    return Step(action, WHOLE_WARPS)
