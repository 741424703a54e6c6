"""What follows from a configuration: its panels, its memory, and whether it is legal at all."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gemm import DType, Spec
from gemm_kit import band_fields, ceil_div, half, outputs, round_up, rule_checker, with_defaults
from gemm_nvidia_common import (
    LIMBS,
    PLAIN_FIELDS,
    SWIZZLE_BYTES,
    Card,
    Lowered,
    Panel,
    Store,
    is_true_fp32,
    likely_strides,
    lower,
    most_jobs,
    output_order,
    shared_store_paths,
    table_bytes,
    table_entries,
)
from gemm_nvidia_sm100.config import Config
from gemm_nvidia_sm100.packed import ATOM_BYTES, ATOM_ROWS, Kind, Rows, kind_of

_require = rule_checker("sm100")

TILE_M = 128
WIDTHS = (16, *range(32, 257, 32))
MAX_STAGES = 16
MAX_CLUSTER = 8
#: The widest tile whose sums fit in the writers' registers, or in an inbox beside the ring.
_HELD_WIDTH = 128

#: The cheapest values that these fields could get, so that a draft never costs more than its completion.
_DRAFT_FIELDS = {**PLAIN_FIELDS, "split": 1, "prefetch": 0, "stages": MAX_STAGES, "store": "tma"}

#: Four writers, the producer, the multiplier and the scheduler. Blocks with fp32 scales take one more.
_WARPS, _WARP_THREADS = 7, 32
#: Two buffers, each with a slice of every row.
_STAGING_BYTES = 2 * TILE_M * SWIZZLE_BYTES
#: Barriers, the responses of cluster launch control, and the address of the accumulators.
_CONTROL_BYTES = 640
#: A band of tiles is about this many rows of A: a square's side, for the tiles that run at once.
_BAND_LINES = 2048
#: The blocks that run at once prefetch about this much in all.
_PREFETCH_BYTES = 4 << 20
#: Steps that the scales of a promoted sum, and its accumulators, can run ahead of the writers.
_SCALE_STAGES, _PROMOTED_ACCUMULATORS = 8, 4
_SUM_BYTES = 4
#: The columns of tensor memory: in all, and for one atom of scales.
_TENSOR_COLUMNS, _ATOM_COLUMNS = 512, 4
#: The steps whose scales are in tensor memory at once. With one, the tensor cores would wait for each copy.
_FEWEST_SLOTS, _MOST_SLOTS = 2, 4


@dataclass(frozen=True)
class Geometry:
    config: Config
    lowered: Lowered
    card: Card

    @classmethod
    def of(cls, spec: Spec, card: Card, fields: Mapping[str, Any]) -> Geometry:
        return cls.draft(spec, card, fields).completed(fields)

    @classmethod
    def draft(cls, spec: Spec, card: Card, fields: Mapping[str, Any]) -> Geometry:
        """Its tiles and cuts, with the quickest ring and store, which it may not be able to have."""
        config = Config(**{**_DRAFT_FIELDS, **fields})
        _check_shape(config, spec)
        return cls(config, lower(spec, config.swap, config.parts, config.repack), card)

    def completed(self, given: Mapping[str, Any]) -> Geometry:
        """Fill in the fields of a draft that are not searched or given, and check the whole."""
        config = self.config
        bands = band_fields(
            self.spec, TILE_M * config.cluster_m, config.tile_n * config.cluster_n, _BAND_LINES
        )
        at_once = min(self.card.sm_count, max(1, self.jobs) * self.cluster_blocks)
        prefetch = min(MAX_STAGES, round(_PREFETCH_BYTES / (at_once * self.stage_bytes)))
        geometry = with_defaults(self, given, store=self.best_store, prefetch=prefetch, **bands)
        geometry = with_defaults(geometry, given, stages=geometry.most_stages)
        geometry.check()
        return geometry

    @property
    def spec(self) -> Spec:
        """The product that the kernel sees."""
        return self.lowered.product.spec

    @property
    def members(self) -> int:
        """The blocks that share an MMA."""
        return 2 if self.config.pair else 1

    @property
    def cluster_blocks(self) -> int:
        return self.config.cluster_m * self.config.cluster_n * self.config.split

    @property
    def is_promoted(self) -> bool:
        """Whether blocks have fp32 scales, so that the writers add up the steps of K."""
        return bool(self.spec.block_a or self.spec.block_b)

    @property
    def limbs(self) -> int:
        """Of each value, and so the stages that a step fills."""
        return LIMBS if is_true_fp32(self.spec) else 1

    @property
    def dtypes(self) -> tuple[DType, DType]:
        """Of A and B, as the tensor cores take them."""
        return (DType.bf16, DType.bf16) if self.limbs > 1 else (self.spec.a.dtype, self.spec.b.dtype)

    @property
    def column_run(self) -> int:
        """Columns of a tile that are sure to share a block's scale: all of a half, or one."""
        columns, block = self.config.tile_n // self.spec.halves, self.spec.block_b
        return 1 if block and block[1] % columns else columns

    @property
    def threads(self) -> int:
        return (_WARPS + self.is_promoted) * _WARP_THREADS

    @property
    def store_paths(self) -> tuple[Store, ...]:
        # An expert's tokens start anywhere, so a staged store needs each token to be a line of D.
        is_across = self.spec.has_row_groups and output_order(outputs(self.spec)[0]) != "r"
        return ("direct",) if self.config.split > 1 or is_across else shared_store_paths(self.spec)

    @property
    def best_store(self) -> Store:
        """The fastest path, unless it would spill.

        A gate in training whose rows are unaligned loads its terms element by element. With further terms,
        a whole slice of them does not fit in registers.
        """
        spec, fastest = self.spec, self.store_paths[0]
        is_crowded = (spec.z_in and (spec.c or spec.bias or spec.is_scaled)) or (spec.z_out and spec.c)
        return "direct" if fastest == "vector" and is_crowded else fastest

    @functools.cached_property
    def kind(self) -> Kind | None:
        """Of the block-scaled MMA, if A and B are packed."""
        return kind_of(self.spec)

    @functools.cached_property
    def a(self) -> Panel:
        spec, size, along_k = self.spec, self.dtypes[0].itemsize, self.spec.groups_along_k
        k_major = bool(self.kind) or (not along_k and spec.a.layout.is_direct("r", size))
        return Panel(
            TILE_M, k_major, self.config.cluster_n, size, not spec.has_row_groups, in_windows=along_k
        )

    @functools.cached_property
    def b(self) -> Panel:
        size, config, along_k = self.dtypes[1].itemsize, self.config, self.spec.groups_along_k
        k_major = bool(self.kind) or (not along_k and half(self.spec, "b").layout.is_direct("c", size))
        lines, sharers = config.tile_n // self.members, config.cluster_m // self.members
        return Panel(
            lines, k_major, sharers, size, halves=1 if config.pair else self.spec.halves, in_windows=along_k
        )

    @property
    def grid(self) -> tuple[int, int]:
        """The clusters' tiles, down and across."""
        height, width = TILE_M * self.config.cluster_m, self.config.tile_n * self.config.cluster_n
        return ceil_div(self.spec.m, height), ceil_div(self.spec.sum_columns, width)

    @property
    def jobs(self) -> int:
        """The clusters of the grid. Each has one tile to begin with."""
        return most_jobs(self.spec, self.grid)

    @property
    def likely_jobs(self) -> int:
        """With experts, some jobs are empty."""
        return likely_strides(self.spec, TILE_M * self.config.cluster_m) * self.grid[1]

    @property
    def step_k(self) -> int:
        return self.kind.step_k if self.kind else self.a.slab_k

    @property
    def steps(self) -> int:
        """Over all parts."""
        return ceil_div(self.spec.k, self.step_k)

    @property
    def accumulators(self) -> int:
        """In tensor memory, beside any slots for scales."""
        if self.is_promoted or self.limbs > 1:
            return _PROMOTED_ACCUMULATORS
        room = _TENSOR_COLUMNS - _FEWEST_SLOTS * self.stage_atoms * _ATOM_COLUMNS
        return 1 if self.config.split > 1 else min(2, room // self.config.tile_n)

    @property
    def stage_atoms(self) -> int:
        """Those of a block's rows of A, and of all the tile's columns."""
        return self.kind.atoms * (1 + ceil_div(self.config.tile_n, ATOM_ROWS)) if self.kind else 0

    @property
    def scale_slots(self) -> int:
        """The steps whose atoms are in tensor memory at once."""
        if not self.kind:
            return 0
        room = _TENSOR_COLUMNS - self.accumulators * self.config.tile_n
        return min(_MOST_SLOTS, self.config.stages, room // (self.stage_atoms * _ATOM_COLUMNS))

    @property
    def shifted_bytes(self) -> int:
        """The scratch memory for the scales of an up half that starts inside an atom."""
        return Rows.of(self.lowered.product)[-1].shifted_bytes if self.kind else 0

    @property
    def allocated_columns(self) -> int:
        """Of tensor memory. It comes in powers of two, from 32."""
        used = self.accumulators * self.config.tile_n + self.scale_slots * self.stage_atoms * _ATOM_COLUMNS
        return max(32, 1 << (used - 1).bit_length())

    @property
    def stage_bytes(self) -> int:
        return (self.a.lines + self.b.lines) * SWIZZLE_BYTES

    @property
    def staging_bytes(self) -> int:
        """For slices on their way to D, or for the inbox of a split. Its pieces are 16 rows by 8 columns."""
        config, piece_sums = self.config, 16 * 8 * self.spec.halves
        if config.split > 1:
            return round_up(TILE_M * config.tile_n, piece_sums * config.split) * _SUM_BYTES
        return _STAGING_BYTES * (config.store != "direct")

    @property
    def scale_ring(self) -> tuple[int, int]:
        """Its stages, and the bytes of each."""
        if self.kind:
            return self.config.stages, self.stage_atoms * ATOM_BYTES
        return _SCALE_STAGES, self.is_promoted * (TILE_M + self.config.tile_n) * _SUM_BYTES

    @property
    def _table_bytes(self) -> int:
        return table_bytes(table_entries(self.spec))

    @property
    def table_offset(self) -> int:
        return self.shared_bytes - self._table_bytes

    @property
    def _other_bytes(self) -> int:
        return self.staging_bytes + math.prod(self.scale_ring) + _CONTROL_BYTES + self._table_bytes

    @property
    def shared_bytes(self) -> int:
        return self.config.stages * self.stage_bytes + self._other_bytes

    @property
    def requested_shared_bytes(self) -> int:
        """All of an SM's, so that no other block can be there.

        A block holds tensor memory while it waits for the launch ahead. It would deadlock with a block of
        that launch which was beside it, and had yet to allocate.
        """
        return self.card.shared_budget(1)

    @property
    def most_stages(self) -> int:
        atoms_bytes = self.stage_atoms * ATOM_BYTES
        room = self.card.shared_budget(1) - self._other_bytes + self.config.stages * atoms_bytes
        return min(MAX_STAGES, room // (self.stage_bytes + atoms_bytes))

    def check(self) -> None:
        """With `_check_shape`, the one legality check. `Unsupported` names the rule that is broken."""
        config, paths = self.config, self.store_paths
        _require(self.spec.halves == 1 or config.tile_n >= 32, "a gate's tile_n is at least 32")
        _require(self.b.is_gapless, "each half of a gate's tile_n must be whole boxes of B; try 128 or 256")
        if self.kind:
            _require(self.spec.halves == 1 or config.tile_n == 2 * ATOM_ROWS, "a packed gate's tile_n is 256")
            _require(
                config.tile_n % (ATOM_ROWS // 2) == 0
                or (self.spec.n <= config.tile_n and config.cluster_n == 1),
                "with packed factors, tile_n is a multiple of 64, unless one tile spans D",
            )
        _require(config.store in paths, f"this output can be written by store={' or '.join(paths)}")
        _require(config.stages <= self.most_stages, f"stages is 2 to {self.most_stages} here")
        _require(
            config.parts * config.split <= self.steps or not self.spec.k,
            f"K = {self.spec.k} is too short for split × parts",
        )
        _require(config.band >= 1, "band is at least 1")
        _require(config.prefetch >= 0, "prefetch is at least 0")


def widths(spec: Spec, split: int) -> tuple[int, ...]:
    """The values that `tile_n` can have."""
    is_held = split > 1 or spec.block_a or spec.block_b or is_true_fp32(spec)
    return tuple(width for width in WIDTHS if width <= _HELD_WIDTH or not is_held)


def _check_shape(config: Config, spec: Spec) -> None:
    _require(config.tile_n in WIDTHS, "tile_n is 16, or a multiple of 32 up to 256")
    is_coarse = config.pair and spec.a.dtype is DType.int8
    _require(not is_coarse or config.tile_n >= 32, "for int8, a pair's tile_n is at least 32")
    _require(
        config.cluster_m in (1, 2, 4) and config.cluster_n in (1, 2),
        "cluster_m is 1, 2 or 4, and cluster_n 1 or 2",
    )
    _require(not config.pair or config.cluster_m > 1, "a pair needs a cluster_m of 2 or 4")
    _require(config.stages >= 2, "stages is at least 2")
    _require(
        not is_true_fp32(spec) or (not config.swap and config.stages >= LIMBS),
        f"true fp32 needs swap=false, and at least {LIMBS} stages",
    )
    _require(config.parts >= 1, "parts is at least 1")
    most = MAX_CLUSTER // (config.cluster_m * config.cluster_n)
    _require(1 <= config.split <= most, f"split is 1 to {most} beside this cluster_m and cluster_n")
    _require(
        config.tile_n in widths(spec, config.split),
        f"with a split, true fp32, or fp32 scales for blocks, tile_n is at most {_HELD_WIDTH}",
    )
    _require(
        not spec.offsets or (not config.swap and config.split == 1), "experts need swap=false and split=1"
    )
    # The tensor cores add an element's products in the order of K, whatever the tile.
    _require(
        not spec.batch_invariant or config.split * config.parts == 1,
        "batch_invariant needs split=1 and parts=1",
    )
