"""The host's side of `scheduler.cuh` and `k_ranges.cuh`."""

from __future__ import annotations

import functools
import math

from gemm import Unsupported
from gemm_kit.launch import Struct
from gemm_kit.program import HEADERS
from gemm_kit.structs import StructType

#: Sizes and counts are 32-bit signed integers in kernels, with room for a last tile to overhang.
MAX_COUNT = 2**31 - 2**16

_DIVISOR = StructType(HEADERS / "scheduler.cuh", "Divisor")
_SCHEDULE = StructType(HEADERS / "scheduler.cuh", "Schedule")
_K_RANGES = StructType(HEADERS / "k_ranges.cuh", "KRanges")


def ceil_div(value: int, step: int) -> int:
    return -(-value // step)


def round_up(value: int, step: int) -> int:
    return ceil_div(value, step) * step


def check_count(what: str, count: int) -> int:
    if count > MAX_COUNT:
        raise Unsupported(f"{what} is {count:,}, and the limit is {MAX_COUNT:,}; split the product")
    return count


def batch_axes(values: tuple[int, ...], missing: int) -> tuple[int, int]:
    """Up to two batch sizes or strides, as kernels take them: exactly two, innermost first."""
    padded = (missing, missing, *values)
    return padded[-1], padded[-2]


@functools.lru_cache(maxsize=1024)
def divisor(value: int) -> Struct:
    """A `Divisor`. The multiplier's error is below `value`, too little to change a quotient below 2^31."""
    shift = 31 + (value - 1).bit_length()
    return _DIVISOR(value=value, multiplier=ceil_div(1 << shift, value), shift=shift)


@functools.lru_cache(maxsize=1024)
def schedule_argument(
    rows: int, columns: int, batch: tuple[int, ...], band_width: int, runs_down: bool
) -> Struct:
    """A `Schedule` for a batch of matrices that are `rows` by `columns` tiles."""
    length, breadth = (rows, columns) if runs_down else (columns, rows)
    width = min(band_width, breadth)
    return _SCHEDULE(
        tiles=check_count("the number of tiles", rows * columns * math.prod(batch)),
        matrix_tiles=divisor(rows * columns),
        inner_batch=divisor(batch_axes(batch, 1)[0]),
        band_tiles=divisor(width * length),
        band_width=divisor(width),
        last_band_width=divisor(breadth % width or width),
        full_bands=breadth // width,
        band_length=length,
        runs_down=int(runs_down),
    )


@functools.lru_cache(maxsize=256)
def k_ranges_argument(steps: int, parts: int, ranges_in_part: int = 1) -> Struct:
    """A `KRanges`, for so many steps in all."""
    each, longer = divmod(steps, parts * ranges_in_part)
    return _K_RANGES(parts=parts, steps=each, longer_ranges=longer)
