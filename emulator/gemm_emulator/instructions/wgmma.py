"""Hopper's warpgroup matrix multiplication.

The product is formed at issue. Its registers carry the operation's number, and its reads of shared
memory the stamp of the warpgroup's wgmma agent, so both stay in flight until a wait retires it.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from gemm_emulator.clocks import TICK, Access
from gemm_emulator.decoder import Form, elements, instruction
from gemm_emulator.errors import Hazard, UnsupportedPtx
from gemm_emulator.instructions import fragments
from gemm_emulator.instructions.convergence import WHOLE_WARPGROUP, need_aligned
from gemm_emulator.instructions.descriptors import K_BYTES, read_operand
from gemm_emulator.lanes import ALL, UNDEFINED
from gemm_emulator.program import Step
from gemm_emulator.scalars import B32, B64, PRED, Array, Scalar
from gemm_emulator.warpgroup import TAG_SHIFT, Warpgroup

_ROWS = 64


@dataclass(frozen=True)
class _SharedOperand:
    descriptor: int
    rows: int
    scalar: Scalar
    transposed: bool

    def read(self, group: Warpgroup, access: Access) -> tuple[Array, Array | None]:
        descriptor = group.uniform(self.descriptor, ALL, "a matrix descriptor")
        return read_operand(group.block.shared, access, descriptor, self.rows, self.scalar, self.transposed)


@dataclass(frozen=True)
class _RegisterOperand:
    slots: list[int]
    scalar: Scalar

    def read(self, group: Warpgroup, access: Access) -> tuple[Array, Array | None]:
        undefined = None
        if group.poison_in(self.slots, ALL):
            undefined = fragments.undefined_rows(group, self.slots, ALL, 2)
        for slot in self.slots:
            group.poison[slot] = group.poison[slot] & UNDEFINED | 2 * group.tensor_cores.issued << TAG_SHIFT
        values = fragments.to_values(fragments.gather(group, self.slots), self.scalar)
        return fragments.operand(values, 2), undefined


@instruction("wgmma.mma_async")
def _multiply(form: Form) -> Step:
    need_aligned(form)
    n, k = map(int, form.match(r"m64n(\d+)k(\d+)").groups())
    saturates = form.flag("satfinite")
    d_type = form.scalar()
    if d_type.name not in ("f32", "s32"):
        raise UnsupportedPtx(f"accumulators of .{d_type.name} are not modelled")
    a_type, b_type = form.scalar(*fragments.INPUTS), form.scalar(*fragments.INPUTS)

    # The immediates that end the operands: two signs for floats, then a transposition for each 16-bit operand
    # in shared memory.
    in_registers = len(form.operands) > 1 and form.operands[1].startswith("{")
    transposes = (1 if in_registers else 2) * (a_type.size == 2)
    signs = 0 if d_type.is_integer else 2
    results, a_operand, b_operand, keep, *rest = form.expect(4 + signs + transposes)
    immediates = [form.integer(operand) for operand in rest]
    negates = immediates[:signs].count(-1) == 1
    a_transposed, b_transposed = map(bool, [0, 0, *immediates[signs:]][-2:])

    d = [form.destination(part, B32) for part in elements(results)]
    if n % 8 or not 8 <= n <= 256 or k * a_type.size != K_BYTES or len(d) != n // 2:
        raise UnsupportedPtx(f"there is no shape m64n{n}k{k} with these types and {len(d)} accumulators")
    a = (
        _RegisterOperand([form.source(part, B32) for part in elements(a_operand)], a_type)
        if in_registers
        else _SharedOperand(form.source(a_operand, B64), _ROWS, a_type, a_transposed)
    )
    b = _SharedOperand(form.source(b_operand, B64), n, b_type, b_transposed)
    keeps = form.source(keep, PRED)

    def action(group: Warpgroup, lanes: int) -> None:
        queue, clocks, values, poison = group.tensor_cores, group.clocks, group.values, group.poison
        _check_fenced(group, d)
        accumulates = group.defined(keeps, ALL, "scale-d")
        if accumulates not in (0, ALL):
            raise Hazard("illegal instruction", "the threads disagree on scale-d")
        queue.issued += 1
        agent, stamp = clocks.wgmma + group.first_warp, queue.issued * TICK - group.pc
        access = clocks.asynchronous(group.warps(ALL), agent, stamp)
        (left, bad_rows), (right, bad_columns) = a.read(group, access), b.read(group, access)

        # A product for each warp is too small for BLAS to start threads, which would only spin.
        product = (-left if negates else left).reshape(4, 16, k) @ right.T
        previous = fragments.gather(group, d) if accumulates else None
        sums = fragments.accumulate(product, previous, d_type, saturates=saturates)

        tag = 2 * queue.issued + 1 << TAG_SHIFT
        inherited = {poison[slot] for slot in d} if accumulates else set()
        if bad_rows is None and bad_columns is None and not any(old & UNDEFINED for old in inherited):
            poisons = [tag] * len(d)
        else:
            poisons = [
                tag | new | (poison[slot] & UNDEFINED if accumulates else 0)
                for slot, new in zip(d, _poisons(bad_rows, bad_columns, n), strict=True)
            ]
        for slot, value, new in zip(d, sums, poisons, strict=True):
            values[slot] = value
            poison[slot] = new

    return Step(action, WHOLE_WARPGROUP)


def _poisons(bad_rows: Array | None, bad_columns: Array | None, n: int) -> list[int]:
    undefined = np.zeros((4, 16, n), np.bool_)
    if bad_rows is not None:
        undefined |= bad_rows.reshape(4, 16, 1)
    if bad_columns is not None:
        undefined |= bad_columns
    return fragments.to_poisons(fragments.to_accumulators(undefined))


def _check_fenced(group: Warpgroup, accumulators: list[int]) -> None:
    """Only a chain of wgmma on accumulators that nothing else has touched may go without a fence."""
    queue = group.tensor_cores
    if queue.retired_at_fence is None:
        raise Hazard("accumulator", "no wgmma.fence comes before the warpgroup's first wgmma")
    if touched := {number for number in queue.touched if number > queue.retired_at_fence}:
        last_writers = {group.poison[slot] >> TAG_SHIFT + 1 for slot in accumulators}
        if last_writers & {0, *touched}:
            raise Hazard(
                "accumulator", "no wgmma.fence lies between a use of the accumulators and this wgmma"
            )


@instruction("wgmma.fence")
def _fence(form: Form) -> Step:
    need_aligned(form)

    def action(group: Warpgroup, lanes: int) -> None:
        group.tensor_cores.retired_at_fence = group.tensor_cores.retired
        group.tensor_cores.touched.clear()

    return Step(action, WHOLE_WARPGROUP)


@instruction("wgmma.commit_group")
def _commit(form: Form) -> Step:
    need_aligned(form)
    return Step(
        lambda group, lanes: group.tensor_cores.groups.append(group.tensor_cores.issued), WHOLE_WARPGROUP
    )


@instruction("wgmma.wait_group")
def _wait(form: Form) -> Step:
    need_aligned(form)
    pending = form.integer(form.expect(1)[0])

    def action(group: Warpgroup, lanes: int) -> None:
        queue = group.tensor_cores
        while len(queue.groups) > pending:
            queue.retired = queue.groups.pop(0)
        for warp in group.warps(lanes):
            group.clocks.learn(warp, group.clocks.wgmma + group.first_warp, queue.retired * TICK)

    return Step(action, WHOLE_WARPGROUP)
