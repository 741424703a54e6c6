"""The host's side of `thin.cu`: a matrix times a few vectors, in fp32 or fp64.

A line is a row of A or a column of B. A team of threads shares a few of the matrix's lines, and divides K.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from gemm import DType, Layout, Spec
from gemm.diagnostics import Tiling
from gemm_kit import (
    Address,
    Launch,
    Product,
    Program,
    Struct,
    StructType,
    batch_axes,
    ceil_div,
    epilogue_arguments,
    epilogue_parameters,
    k_ranges_argument,
    kernel_name,
    macros,
    schedule_argument,
    with_defaults,
)
from gemm_nvidia_common import Card, Design, filling_parts, lower_in_place
from gemm_nvidia_sm80.config import Config, check_parts, check_unused, require
from gemm_nvidia_sm80.geometry import (
    KERNELS,
    MOST_REGISTERS,
    SM_REGISTERS,
    SM_THREADS,
    VECTOR_BYTES,
    WARP_THREADS,
    starts_early,
)
from gemm_nvidia_sm80.lines import is_in_vectors, is_k_major

_SOURCE = KERNELS / "thin.cu"
_LINES, _ARGUMENTS = StructType(_SOURCE, "Lines"), StructType(_SOURCE, "Arguments")

OWN_FIELD = "team"

#: How many lines of the matrix a thread can have, and how many vectors.
_SIDES = (1, 2, 4, 8)
_THREAD_COUNTS = (128, 256, 512)
#: The threads to give each SM. A K-major matrix times one vector is faster with many, each with little work.
_SM_SHARE, _LONE_VECTOR_SHARE = 512, 2048
#: Neighbouring threads should read this many bytes in one piece, if they read across lines.
_PIECE_BYTES = 128
#: If they read along K, a team of this many does so.
_LEAST_TEAM = 16
#: What a thread needs beside its values and their addresses.
_OTHER_REGISTERS = 32
#: From this many lines and this K, a matrix fills the tiled kernel's tiles and ring.
_LARGE = 1024


@dataclass(frozen=True)
class Thin:
    """What follows from a configuration of this kernel, and whether it is legal."""

    spec: Spec
    config: Config
    card: Card

    @functools.cached_property
    def sides(self) -> tuple[Layout, Layout]:
        return _sides(self.spec, self.config.down)

    @property
    def itemsize(self) -> int:
        return self.spec.a.dtype.itemsize

    @property
    def k_major(self) -> bool:
        """Whether the matrix is read along K, and not across its lines."""
        return is_k_major(self.sides[0])

    @functools.cached_property
    def run(self) -> int:
        """The elements of the matrix that one load fetches."""
        matrix = self.sides[0] if self.k_major else self.sides[0].transposed()
        return VECTOR_BYTES // self.itemsize if is_in_vectors(matrix, self.itemsize) else 1

    @property
    def k_run(self) -> int:
        """The elements of K that one load covers."""
        return self.run if self.k_major else 1

    @property
    def own_lines(self) -> int:
        """A thread's lines of the matrix."""
        return self.config.tile_m if self.config.down else self.config.tile_n

    @property
    def own_vectors(self) -> int:
        return self.config.tile_n if self.config.down else self.config.tile_m

    @property
    def tile_lines(self) -> int:
        return self.config.threads // self.config.team * self.own_lines

    @property
    def step_k(self) -> int:
        return self.config.team * self.config.stages * self.k_run

    @property
    def grid(self) -> tuple[int, int]:
        """Tiles along the matrix's lines, and along the vectors."""
        matrix, vectors = self.sides
        return ceil_div(matrix.rows, self.tile_lines), ceil_div(vectors.rows, self.own_vectors)

    @property
    def blocks(self) -> int:
        return math.prod(self.grid) * math.prod(self.spec.batch) * self.config.parts

    @property
    def shared_bytes(self) -> int:
        """The sums of each warp of a team."""
        config = self.config
        shares = ceil_div(config.team, WARP_THREADS) if self.k_major else config.threads // WARP_THREADS
        return min(shares, config.team) * self.tile_lines * self.own_vectors * self.itemsize

    @property
    def registers(self) -> int:
        """What a thread needs, if it is not to spill."""
        lines, vectors, words = self.own_lines, self.own_vectors, self.itemsize // 4
        values = lines * vectors + (lines + vectors) * self.config.stages * self.k_run
        return words * values + 2 * (lines + vectors) + _OTHER_REGISTERS

    def check(self) -> None:
        config, registers = self.config, self.registers
        require(self.own_vectors in _SIDES, "a thread of the thin kernel has 1, 2, 4 or 8 vectors")
        require(self.own_lines in _SIDES, "a thread of the thin kernel has 1, 2, 4 or 8 lines")
        require(self.k_major or self.own_lines >= self.run, f"a thread reads {self.run} lines at once")
        require(config.threads in _THREAD_COUNTS, "threads is 128, 256 or 512")
        require(config.team > 0 and config.threads % config.team == 0, "team divides threads")
        require(1 <= config.stages <= 16, "stages is 1 to 16")
        require(
            registers <= min(MOST_REGISTERS, SM_REGISTERS // config.threads),
            f"a thread would need {registers} registers",
        )
        require(self.shared_bytes <= self.card.shared_budget(1), "the sums do not fit in shared memory")
        require(config.parts >= 1, "parts is at least 1")
        check_parts(config.parts, self.spec.k, self.step_k)


def suits(spec: Spec) -> bool:
    """The tiled kernel reuses the vectors better. Above four, that wins if it reads the matrix well too."""
    if (vectors := min(spec.m, spec.n)) > _SIDES[-1]:
        return False
    matrix, itemsize = _sides(spec, spec.m > spec.n)[0], spec.a.dtype.itemsize
    is_tiled_well = matrix.direct_order(itemsize) in (("c",) if spec.a.dtype is DType.fp32 else ("r", "c"))
    return vectors <= 4 or not is_tiled_well or min(matrix.rows, spec.k) < _LARGE


def configure(spec: Spec, card: Card, fixed: Mapping[str, Any]) -> Config:
    """The team follows from a thread's work, and the parts from the team. Each is checked before its use."""
    check_unused(fixed, "thin", ("down", "threads", "stages", "team", "parts"))
    draft = {"tile_m": 1, "tile_n": 1, "down": spec.m > spec.n, "team": 1}
    thin = Thin(spec, Config(**{**draft, **fixed, "kernel": "thin"}), card)
    thin = with_defaults(thin, fixed, **_thread_fields(thin, fixed))
    with_defaults(thin, {}, team=1, parts=1).check()
    thin = with_defaults(thin, fixed, team=_team(thin))
    with_defaults(thin, {}, parts=1).check()
    thin = with_defaults(thin, fixed, parts=_parts(thin))
    thin.check()
    return thin.config


def choices(spec: Spec) -> Iterator[dict[str, Any]]:
    """Any team, and any number of parts above one, has the same kernel."""
    for down, vectors, parts in itertools.product({False, spec.m > 1}, _SIDES, (1, 2)):
        yield {"down": down, "tile_n" if down else "tile_m": vectors, "parts": parts, "team": _LEAST_TEAM}


def design(spec: Spec, config: Config, card: Card) -> Design:
    thin, lowered = Thin(spec, config, card), lower_in_place(spec, config.parts)
    tile = (thin.tile_lines, config.tile_n) if config.down else (config.tile_m, thin.tile_lines)
    launch = functools.partial(_launch, thin, lowered.product)
    taken = {
        "thin-along-k" if thin.k_major else "thin-across-lines": True,
        "thin-matrix-a" if config.down else "thin-matrix-b": True,
        "thin-aligned" if thin.run > 1 else "thin-unaligned": True,
        f"thin-{spec.a.dtype}": True,
    }
    return Design(
        _name(thin, lowered.product.spec),
        lowered.launches(spec, card.target, launch, starts_early(config, card)),
        lowered.variants(taken),
        lowered.scratch_bytes,
        Tiling((*tile, thin.step_k), thin.blocks, card.sm_count * _blocks_per_sm(thin), config.parts),
    )


def _thread_fields(thin: Thin, fixed: Mapping[str, Any]) -> dict[str, int]:
    """A thread's tile, its loads in flight, and the threads of a block."""
    lines_field, vectors_field = ("tile_m", "tile_n") if thin.config.down else ("tile_n", "tile_m")
    vectors = fixed.get(vectors_field, min(_power_of_two(thin.sides[1].rows), _SIDES[-1]))
    if thin.k_major:
        threads = 128
        lines = 2 if vectors == 1 else 4  # the more it has, the fewer times the vectors are loaded
        stages = {1: 4, 8: 1}.get(vectors, 2) * (2 if thin.run == 1 else 1)
    else:
        threads = 256
        lines = VECTOR_BYTES // thin.itemsize
        stages = {1: 16, 2: 8}.get(vectors, 4)
    return {lines_field: lines, vectors_field: vectors, "threads": threads, "stages": stages}


def _team(thin: Thin) -> int:
    """The largest that does not overfill the card, if K has work for all and reads stay in pieces."""
    config, (matrix, vectors), sm_count = thin.config, thin.sides, thin.card.sm_count
    line_groups = ceil_div(matrix.rows, thin.own_lines)
    teams = line_groups * ceil_div(vectors.rows, thin.own_vectors) * math.prod(thin.spec.batch)
    share = _LONE_VECTOR_SHARE if thin.k_major and thin.own_vectors == 1 else _SM_SHARE
    team = _power_of_two(sm_count * share // teams + 1) // 2  # which rounds down
    if thin.k_major:
        team = max(team, _LEAST_TEAM)
    else:
        neighbours = ceil_div(_PIECE_BYTES, thin.own_lines * thin.itemsize)
        is_sparse = 2 * teams <= neighbours * sm_count  # half a piece is then better than an idle SM
        team = min(team, config.threads // neighbours * (2 if is_sparse else 1))
    covering_k = _power_of_two(ceil_div(thin.spec.k, config.stages * thin.k_run))  # in one step
    filling_block = config.threads // _power_of_two(line_groups)  # a smaller team leaves others with no lines
    return min(max(min(team, covering_k), filling_block, 1), config.threads)


def _parts(thin: Thin) -> int:
    """K is cut only if the blocks would leave half of the SMs idle."""
    spec = thin.spec
    if spec.batch or 2 * thin.blocks > thin.card.sm_count:
        return 1
    room = thin.card.sm_count * _blocks_per_sm(thin) // max(1, thin.blocks)
    return max(1, int(filling_parts(spec.m, spec.n, thin.itemsize, spec.k // thin.step_k, room)))


def _blocks_per_sm(thin: Thin) -> int:
    return min(SM_THREADS, SM_REGISTERS // thin.registers) // thin.config.threads


def _power_of_two(least: int) -> int:
    """The smallest that is at least so large."""
    return 1 << max(0, least - 1).bit_length()


def _sides(spec: Spec, matrix_is_a: bool) -> tuple[Layout, Layout]:
    """The matrix and the vectors, each with its lines as rows."""
    a, b = spec.a.layout, spec.b.layout.transposed()
    return (a, b) if matrix_is_a else (b, a)


def _name(thin: Thin, spec: Spec) -> str:
    """The tile is a thread's. The vectors count as K-major, as any strides take the same path."""
    config = thin.config
    orders = (thin.k_major, True) if config.down else (True, thin.k_major)
    tile = (config.tile_m, config.tile_n, config.stages * thin.k_run)
    return kernel_name("sm80", spec, orders, tile, "thin", "unaligned" * (thin.run == 1))


def _launch(thin: Thin, product: Product) -> Launch:
    config, spec = thin.config, product.spec
    (matrix, vectors), slots = _sides(spec, config.down), "ab" if config.down else "ba"
    arguments = _ARGUMENTS(
        matrix=_lines(matrix, product.addresses[slots[0]]),
        vectors=_lines(vectors, product.addresses[slots[1]]),
        epilogue=epilogue_arguments(product),
        # Tiles with the same lines run together, and share them in L2.
        schedule=schedule_argument(*thin.grid, spec.batch, thin.grid[1], runs_down=True),
        k=spec.k,
        ranges=k_ranges_argument(ceil_div(spec.k, thin.step_k), config.parts),
        team_bits=config.team.bit_length() - 1,
    )
    values = {
        "THREADS": config.threads,
        "MATRIX_IS_A": config.down,
        "K_MAJOR": thin.k_major,
        "OWN_LINES": thin.own_lines,
        "VECTORS": thin.own_vectors,
        "RUN": thin.run,
        "K_RUNS": config.stages,
        "VECTORS_IN_RUNS": thin.k_run > 1 and is_in_vectors(vectors, thin.itemsize),
    }
    parameters = macros(values) | epilogue_parameters(spec, in_pairs=False)
    return Launch(
        Program.of(_SOURCE, _name(thin, spec), thin.card.target, parameters),
        grid=(thin.blocks, 1, 1),
        block=(config.threads, 1, 1),
        arguments=(arguments,),
        shared_bytes=thin.shared_bytes,
    )


def _lines(layout: Layout, address: Address) -> Struct:
    *batch, line_stride, k_stride = layout.strides
    return _LINES(
        data=address,
        batch_strides=batch_axes(tuple(batch), 0),
        line_stride=line_stride,
        k_stride=k_stride,
        count=layout.rows,
    )
