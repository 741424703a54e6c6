"""The launches of `quantize.cu`, which explains runs, teams and pieces."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from gemm import DType, Layout, Operand, Unsupported
from gemm.contract import Plane, Quantization
from gemm_kit import (
    Address,
    Launch,
    Program,
    Struct,
    StructType,
    batch_axes,
    ceil_div,
    check_count,
    divisor,
    round_up,
)
from gemm_nvidia_common.card import VECTOR_BYTES, WARP_THREADS, Card, can_start_early
from gemm_nvidia_common.compiler import KERNELS

_SOURCE = KERNELS / "quantize.cu"
_MATRICES, _SCALES, _ARGUMENTS = (StructType(_SOURCE, name) for name in ("Matrices", "Scales", "Arguments"))

_THREADS, _RUN_ELEMENTS = 256, 16
_PEAK_BYTES = DType.fp32.itemsize
#: A block with more runs than this is dealt out in pieces. Up to here, a second reading comes from the cache.
_MOST_TEAM_RUNS = 16 * _THREADS
_PIECE_RUNS = 4 * _THREADS
#: Each team reads the peaks of all of its block's pieces.
_MOST_PIECES = 1024
_RULES = {DType.fp32: "Fp32Scale", DType.e8m0: "E8m0Scale", DType.e4m3: "E4m3Scale"}


@dataclass(frozen=True)
class _Results:
    """Where the codes and the scales go."""

    #: With its padding. The strides count bytes.
    codes: Layout
    scales: Struct
    scale_type: DType
    #: The blocks down and across, with those that are only padding.
    blocks: tuple[int, int]
    #: The bases of the digits in which the scales' rows and columns are counted.
    middle_rows: int = 1
    inner_rows: int = 1
    inner_columns: int = 1


def quantize_launches(job: Quantization, card: Card) -> tuple[list[Launch], int]:
    """The launches, and the bytes of scratch memory that they need."""
    if card.capability < (8, 9):
        raise Unsupported(f"{card.target} has no instruction that rounds to FP8")
    # Runs go where they are longest, and failing that along the memory.
    down, along = (min(side, _RUN_ELEMENTS) for side in job.block)
    if job.scales and (down > along or (down == along and job.values.layout.order == "c")):
        x, values, scales = (operand.transposed() for operand in (job.x, job.values, job.scales))
        job = Quantization(x, values, job.block[::-1], scales)
    rows, columns = job.x.layout.shape[-2:]
    check_count("twice the longer side", 2 * max(rows, columns))  # a last block may overhang by nearly a side
    results = _plain_results(job, job.scales) if job.scales else _packed_results(job)
    whole = rows, round_up(columns, _RUN_ELEMENTS)
    block = min(job.block[0], rows), job.block[1] if job.block[1] < columns else whole[1]
    if job.values.packing:  # its blocks also cover the padding, which must be written
        block = block[0], round_up(job.block[1], _RUN_ELEMENTS)
        across = max(results.blocks[1], ceil_div(results.codes.columns, block[1]))
        results = replace(results, blocks=(results.blocks[0], across))

    if results.scale_type is DType.e4m3:
        pieces = min(ceil_div(_runs(whole), _PIECE_RUNS), _THREADS)
        survey = _launch(job, replace(results, blocks=(1, 1)), card, "survey", whole, pieces)
        return [survey, _launch(job, results, card, "held", block, pieces)], _PEAK_BYTES * survey.grid[0]
    if _runs(block) <= _MOST_TEAM_RUNS:
        return [_launch(job, results, card, "held" if _runs(block) <= _THREADS else "reread", block)], 0
    pieces = min(ceil_div(_runs(block), _PIECE_RUNS), _MOST_PIECES)
    launches = [_launch(job, results, card, stage, block, pieces) for stage in ("survey", "surveyed")]
    return launches, _PEAK_BYTES * launches[0].grid[0]


def _runs(block: tuple[int, int]) -> int:
    return check_count("the number of runs in a block", block[0] * ceil_div(block[1], _RUN_ELEMENTS))


def _launch(
    job: Quantization,
    results: _Results,
    card: Card,
    stage: str,
    block: tuple[int, int],
    surveyed_pieces: int = 0,
) -> Launch:
    x, runs = job.x, _runs(block)
    pieces = surveyed_pieces if stage in ("survey", "surveyed") else 1
    team = 1 << (runs - 1).bit_length() if stage == "held" and runs <= WARP_THREADS else _THREADS
    teams = check_count("the number of blocks", math.prod(results.blocks) * pieces)
    groups = ceil_div(teams * team, _THREADS)
    runs_down = x.layout.order == "c"  # so that neighbouring teams share what they read

    def has_whole_runs(layout: Layout, itemsize: int) -> bool:
        return layout.is_direct("r", itemsize) and math.gcd(layout.columns, block[1]) % _RUN_ELEMENTS == 0

    parameters = {
        "GEMM_SOURCE": x.dtype.name,
        "GEMM_CODE": job.values.dtype.name,
        "GEMM_RULE": _RULES[results.scale_type],
        "GEMM_STAGE": stage,
        "GEMM_THREADS": _THREADS,
        "GEMM_TEAM_THREADS": team,
        "GEMM_RUN_ELEMENTS": _RUN_ELEMENTS,
        "GEMM_LOADS_VECTORS": has_whole_runs(x.layout, x.dtype.itemsize),
        "GEMM_STORES_VECTORS": not job.scales or has_whole_runs(results.codes, 1),
        "GEMM_IS_PACKED": not job.scales,
        "GEMM_MIDDLE_ROWS": results.middle_rows,
        "GEMM_INNER_ROWS": results.inner_rows,
        "GEMM_INNER_COLUMNS": results.inner_columns,
    }
    arguments = _ARGUMENTS(
        source=_matrices("a", _in_bytes(x)),
        codes=_matrices("d", results.codes),
        scales=results.scales,
        peaks=Address("scratch"),
        surveyed_pieces=surveyed_pieces,
        height=block[0],
        width=block[1],
        block_runs=runs,
        row_runs=divisor(ceil_div(block[1], _RUN_ELEMENTS)),
        matrix_groups=divisor(groups),
        inner_batch=divisor(batch_axes(x.layout.batch, 1)[0]),
        matrix_teams=teams,
        pieces=divisor(pieces),
        neighbours=divisor(results.blocks[0 if runs_down else 1]),
        runs_down=int(runs_down),
    )
    target = card.target + "a" * (card.capability >= (10, 0))  # which rounds to e2m1 in one instruction
    return Launch(
        Program.of(_SOURCE, "gemm_quantize", target, parameters),
        grid=(check_count("the number of blocks", groups * math.prod(x.layout.batch)), 1, 1),
        block=(_THREADS, 1, 1),
        arguments=(arguments,),
        starts_early=can_start_early(card.target),
    )


def _in_bytes(operand: Operand) -> Layout:
    layout = operand.layout
    return replace(layout, strides=tuple(stride * operand.dtype.itemsize for stride in layout.strides))


def _matrices(slot: str, layout: Layout) -> Struct:
    *batch_strides, row_stride, column_stride = layout.strides
    return _MATRICES(
        data=Address(slot),
        batch_strides=batch_axes(tuple(batch_strides), 0),
        row_stride=row_stride,
        column_stride=column_stride,
        rows=layout.rows,
        columns=layout.columns,
    )


def _plain_results(job: Quantization, scales: Operand) -> _Results:
    layout = _in_bytes(scales)
    argument = _SCALES(
        data=Address("scale_a"),
        batch_strides=batch_axes(layout.strides[:-2], 0),
        row_strides=(layout.strides[-2], 0, 0),
        column_strides=(layout.strides[-1], 0),
        rows=layout.rows,
        columns=layout.columns,
        bytes=0,
    )
    return _Results(job.values.layout, argument, DType.fp32, (layout.rows, layout.columns))


def _packed_results(job: Quantization) -> _Results:
    packing, layout = job.values.packing, job.values.layout
    assert packing
    codes, scales = packing.planes["codes"], packing.planes["scales"]
    if codes.dtype not in (DType.e4m3, DType.e2m1):
        raise Unsupported(f"no kernel packs {packing.format}")
    rows, columns = codes.order.padded(codes.shape)
    row_bits = columns * codes.dtype.bits
    is_row_major = (
        not codes.order.rows and codes.order.axes == (0, 1, 2) and row_bits % (8 * VECTOR_BYTES) == 0
    )
    if not is_row_major or len(scales.order.rows) not in (0, 2) or len(scales.order.columns) != 1:
        raise Unsupported(f"no kernel packs {packing.format} in this order")
    *row_strides, outer_column_stride, inner_column_stride = _digit_strides(scales)
    blocks = scales.order.padded(scales.shape)
    argument = _SCALES(
        data=Address("d", scales.offset),
        batch_strides=batch_axes(layout.strides[:-2], 0),
        row_strides=(*row_strides, 0, 0)[:3],
        column_strides=(outer_column_stride, inner_column_stride),
        rows=blocks[0],
        columns=blocks[1],
        bytes=scales.nbytes,
    )
    padded = Layout((*layout.batch, rows, columns), (*layout.strides[:-2], row_bits // 8, 1))
    middle_rows, inner_rows = scales.order.rows or (1, 1)
    return _Results(padded, argument, scales.dtype, blocks, middle_rows, inner_rows, scales.order.columns[0])


def _digit_strides(plane: Plane) -> list[int]:
    """The bytes that a step of each digit of a row, and then of a column, moves through the plane."""
    digits, axes = plane.order.digits(plane.shape), plane.order.axes
    later = (axes[axes.index(digit) + 1 :] for digit in range(len(digits)))
    return [plane.dtype.itemsize * math.prod(digits[axis] for axis in faster) for faster in later]
