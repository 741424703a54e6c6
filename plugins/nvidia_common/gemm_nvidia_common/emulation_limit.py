"""How large a product the emulator is given."""

from __future__ import annotations

import math

from gemm import Spec, Unsupported
from gemm_kit import ceil_div

#: The emulator's time goes by tiles and by steps along K, and a thin tile costs nearly what a full one does.
#: K counts bytes here.
_TILE = (128, 128, 128)
#: What writing a tile costs, in such steps.
_STEPS_PER_TILE = 16
#: A few minutes' worth.
_MOST_STEPS = 40_000


def check_emulable(spec: Spec, cost: int = 1) -> None:
    """Refuse a product that would take more than a few minutes, and name a size that would not.

    `cost` is how many times as long the kernel takes to emulate as one that uses wgmma.
    """
    most = _MOST_STEPS // cost
    batch, sizes = math.prod(spec.batch), [spec.m, spec.sum_columns, spec.k * spec.a.dtype.itemsize]
    if batch * _steps(*sizes) <= most:
        return
    while max(sizes) > max(_TILE) and batch * _steps(*sizes) > most:
        longest = sizes.index(max(sizes))
        sizes[longest] = 1 << ((sizes[longest] - 1).bit_length() - 1)  # the next power of two below it
    smaller = f"{sizes[0]}x{sizes[1] // spec.halves}x{sizes[2] // spec.a.dtype.itemsize}"
    if batch > 1:
        smaller += f" in a batch of {min(batch, most // _steps(*sizes))}"
    given = f"{spec.m}x{spec.n}x{spec.k}" + f" in a batch of {batch}" * (batch > 1)
    raise Unsupported(f"{given} is too large to emulate in a few minutes; {smaller} would do")


def _steps(*sizes: int) -> int:
    rows, columns, depth = (ceil_div(size, side) for size, side in zip(sizes, _TILE, strict=True))
    return rows * columns * (depth + _STEPS_PER_TILE)
