"""How the lanes of a warp hold matrices for the tensor cores, and the product itself.

A lane is `4 * g + t`. It holds row `g` of each *slab* of 8 rows, and the `t`-th piece of each 16 bytes of K.
Every function here takes the four warps of a warpgroup at once.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from gemm_emulator.floats import F32, FORMATS, TF32_BITS
from gemm_emulator.lanes import EVERY_BYTE, WIDTH, flags, lanes_where, poisoned_lanes
from gemm_emulator.scalars import UNSIGNED, Array, Scalar, nibbles, signed, unsigned
from gemm_emulator.warpgroup import Warpgroup

INPUTS = ("f16", "bf16", "tf32", "e4m3", "e5m2", "s8", "u8")


def to_values(bits: Array, scalar: Scalar) -> Array:
    """The elements packed along the last axis, as float64."""
    if scalar.is_integer:
        return bits.view(scalar.dtype).astype(np.float64)
    if scalar.name == "e2m1x2":
        return FORMATS["e2m1"].widen(nibbles(bits.view(np.uint8))).astype(np.float64)
    elements = bits.view(UNSIGNED[scalar.size])
    if scalar.name == "tf32":  # Tensor cores ignore the low bits: they truncate, and do not round.
        elements = elements & TF32_BITS
    return FORMATS[scalar.name].widen(elements).astype(np.float64)


def gather(group: Warpgroup, slots: Sequence[int]) -> Array:
    """Some registers, one in each row."""
    values = group.values
    return np.concatenate([values[slot] for slot in slots]).reshape(len(slots), WIDTH)


def undefined_lanes(group: Warpgroup, slots: Sequence[int], lanes: int) -> Array:
    """Like `gather`, but whether each lane's register is undefined."""
    return np.stack([flags(poisoned_lanes(group.poison[slot] & lanes * EVERY_BYTE)) for slot in slots])


def undefined_rows(group: Warpgroup, slots: Sequence[int], lanes: int, slabs: int) -> Array:
    """`[warp, row]` of an operand: one undefined element spoils every sum that its row is part of."""
    return np.asarray(operand(undefined_lanes(group, slots, lanes), slabs).any(axis=2))


def to_poisons(undefined: Array) -> list[int]:
    return [lanes_where(row) * EVERY_BYTE for row in undefined]


def operand(registers: Array, slabs: int) -> Array:
    """From A's or B's registers to `[warp, row, k]`. Registers go through the slabs, and then along K."""
    # [k, slab, warp, g, t, element]
    pieces = registers.reshape(-1, slabs, 4, 8, 4, registers.shape[1] // WIDTH)
    return pieces.transpose(2, 1, 3, 0, 4, 5).reshape(4, 8 * slabs, -1)


def to_accumulators(product: Array) -> Array:
    """From `[warp, row, column]` to one register in each row."""
    return product.take(_accumulator_order(*product.shape[1:]))


@lru_cache(maxsize=64)
def _accumulator_order(rows: int, columns: int) -> Array:
    # [warp, slab, g, n, t, pair]
    index = np.arange(4 * rows * columns).reshape(4, rows // 8, 8, columns // 8, 4, 2)
    return index.transpose(3, 1, 5, 0, 2, 4).reshape(-1, WIDTH).copy()


def accumulate(product: Array, previous: Array | None, scalar: Scalar, *, saturates: bool) -> Array:
    """The accumulators' new bits. The sum is formed in float64 and rounded once."""
    total = to_accumulators(product)
    if scalar.is_integer:
        exact = total.astype(np.int64) + (0 if previous is None else signed(previous))
        return (np.clip(exact, -(2**31), 2**31 - 1) if saturates else exact).astype(np.uint32)
    if previous is not None:
        total += FORMATS[scalar.name].widen(previous)
    return F32.narrow(total.astype(np.float32)) if scalar.size == 4 else unsigned(total)
