"""What follows from a configuration: threads, registers and shared memory, and whether it is legal at all.

The kernel takes these sizes as macros, so they are worked out here and nowhere else. The top of `shape.cuh`
defines strips, slabs, panels and stages.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any

from gemm import DType, Spec
from gemm_kit import ceil_div, round_up, rule_checker
from gemm_nvidia_common import SLICE_BYTES, SWIZZLE_BYTES, Card, Panel, table_bytes
from gemm_nvidia_sm90.config import ARGUMENT_FIELDS, SWITCH_FIELDS, Config
from gemm_nvidia_sm90.traits import PLAIN_REGISTERS, SLICE_REGISTERS, WARPGROUP_THREADS, Traits

_require = rule_checker("sm90")

WARP_THREADS = 32
MMA_ROWS = 64
MAX_STAGES = 32
MAX_CLUSTER = 8

#: Consumer warpgroups for each height of tile.
CONSUMERS = {64: 1, 128: 2, 192: 3, 256: 2}

#: A split's inbox of up to this size lies beside the ring. A larger one takes the ring's place.
_SMALL_INBOX_BYTES = 40 << 10
#: In an inbox, a row has four sums of each thread of a team, and then as much padding as for four threads.
_QUAD_BYTES, _PADDING_THREADS = 16, 4
#: Two barriers for each stage, and one for a split.
_BARRIER_BYTES = (2 * MAX_STAGES + 1) * 8
#: A lane's registers in each quarter of an SM, over all the warps that live there.
_QUARTER_REGISTERS = 512
#: What the producer keeps after setmaxnreg, by the number of consumers.
_PRODUCER_REGISTERS = {2: 40, 3: 32}
#: To address D, for each strip.
_STORE_REGISTERS = {"tma": 0, "vector": 16, "direct": 24}
#: An epilogue that needs more has several terms or outputs.
_CROWDED_REGISTERS = 80
#: What a wgmma needs beside its sums, and what `repair.cuh` needs.
_WGMMA_EXTRA_REGISTERS, _MENDING_REGISTERS = 26, 100
#: A thread that loads in TMA's place needs these, and up to half a register for each line of a slab.
_LOADER_REGISTERS = 28
#: With more lines in a slab, three warpgroups of such threads would have too few registers.
_MOST_LINES_FOR_THREE = 192
#: So many block scales may be read a step early, each into a register.
_MOST_READ_AHEAD = 8


@dataclass(frozen=True)
class Geometry:
    traits: Traits
    config: Config
    card: Card

    @functools.cached_property
    def kernel(self) -> Geometry:
        """This geometry without the fields that reach a kernel only as arguments.

        All the calls of one kernel share the result, so its cached sizes are worked out once.
        """
        fields = vars(self.config) | ARGUMENT_FIELDS
        for name in SWITCH_FIELDS:
            fields[name] = min(fields[name], 1)
        return _shared(type(self), self.traits, self.card, *fields.values())  # type: ignore[arg-type]  # a class is hashable

    @property
    def teams(self) -> int:
        """Sets of consumers that each have the whole tile, and that divide the slabs of a stage."""
        return 1

    @property
    def consumers(self) -> int:
        return CONSUMERS[self.config.tile_m] * self.teams

    @property
    def strips(self) -> int:
        return self.config.tile_m // CONSUMERS[self.config.tile_m] // MMA_ROWS

    @property
    def cluster_blocks(self) -> int:
        return self.config.cluster_m * self.config.cluster_n * self.config.split

    @property
    def step_k(self) -> int:
        return self.config.slabs * self.traits.slab_k

    @functools.cached_property
    def a(self) -> Panel:
        config, traits = self.config, self.traits
        size, on_grid = traits.a_type.itemsize, self._on_grid[0]
        return Panel(
            config.tile_m, traits.a_k_major, config.cluster_n, size, on_grid, 1, traits.groups_along_k
        )

    @functools.cached_property
    def b(self) -> Panel:
        config, traits = self.config, self.traits
        size, on_grid = traits.b_type.itemsize, self._on_grid[1]
        return Panel(
            config.tile_n,
            traits.b_k_major,
            config.cluster_m,
            size,
            on_grid,
            traits.halves,
            traits.groups_along_k,
        )

    @property
    def tile_columns(self) -> int:
        """A tile's columns of D. For a gate, each has two columns of sums."""
        return self.config.tile_n // self.traits.halves

    @property
    def _on_grid(self) -> tuple[bool, bool]:
        """Whether tiles start on multiples of their height, and of their width. Those of tokens do not."""
        return (self.config.swap, not self.config.swap) if self.traits.has_row_groups else (True, True)

    @property
    def scale_runs(self) -> list[int]:
        """For A and for B, how many lines of a tile surely share a block's scale, or 0 if it has none."""
        sides = zip((self.config.tile_m, self.tile_columns), self.traits.blocks, self._on_grid, strict=True)
        runs = [math.gcd(tile, block[0] if on_grid else 1) if block else 0 for tile, block, on_grid in sides]
        return [run if run % 8 == 0 else 1 for run in runs]

    @property
    def _scales_per_slab(self) -> list[int]:
        tile = (self.config.tile_m, self.config.tile_n)
        return [run and lines // run for lines, run in zip(tile, self.scale_runs, strict=True)]

    @property
    def reads_scales_ahead(self) -> bool:
        """Whether the scales that a thread needs in one step are few enough to read a step early."""
        count = self.config.slabs * (2 * self.strips + self._scales_per_slab[1])
        return any(self.traits.blocks) and count <= _MOST_READ_AHEAD

    @property
    def slice_columns(self) -> int:
        return SWIZZLE_BYTES // self.traits.output.itemsize

    @functools.cached_property
    def slices(self) -> int:
        """How many slices each consumer writes for a tile, over all the epilogue's outputs."""
        return self.strips * ceil_div(self.tile_columns, self.slice_columns) * self.traits.outputs

    @property
    def loads_saved(self) -> bool:
        """Whether a gate's gradient brings `z_in` through the staging buffers."""
        return self.traits.can_load_saved and self.config.store == "tma" and self.config.buffers >= 2

    def grid(self, spec: Spec) -> tuple[int, int]:
        """The clusters' tiles, down and across."""
        config = self.config
        height, width = config.tile_m * config.cluster_m, config.tile_n * config.cluster_n
        return ceil_div(spec.m, height), ceil_div(spec.sum_columns, width)

    # The registers that a consumer needs. These are estimates, set just high enough that ptxas does not
    # spill, and the tests read its logs to check that.

    @property
    def sum_registers(self) -> int:
        """A promoted sum has one more strip, for the slab that is being multiplied."""
        return (self.strips + self.traits.promoted) * self.config.tile_n // 2

    @property
    def _needed_registers(self) -> int:
        beside_sums = (
            self.traits.working_registers
            + self._output_registers
            + self._scale_registers
            + self._margin_registers
        )
        if self.traits.limbs > 1:  # mending can borrow those of a run's sums
            beside_sums = max(beside_sums, _MENDING_REGISTERS - self.config.tile_n // 2)
        return self.sum_registers + self.config.held * SLICE_REGISTERS + beside_sums

    @property
    def _output_registers(self) -> int:
        """To address D, and for a gate's gradient that reads `z_in` straight from memory."""
        config, traits = self.config, self.traits
        copies_out = config.store == "vector" or traits.has_row_groups  # as where an expert's tokens end
        for_each_strip = max(_STORE_REGISTERS[traits.stores[0]], _STORE_REGISTERS["vector"] * copies_out)
        for_second_strip = 24 if config.stream_k else 8
        count = self.strips * for_each_strip + (self.strips - 1) * for_second_strip
        if config.held:  # the place of the tile that is being held
            count += 8
        if traits.reads_saved and not (traits.can_load_saved and config.store == "tma"):
            count += (4 + copies_out) * SLICE_REGISTERS  # two saved slices, a second output, and addresses
        return count

    @property
    def _scale_registers(self) -> int:
        """For the block scales of one strip in one slab."""
        if not any(self.traits.blocks):
            return 0
        if self.scale_runs[1] == 1:  # each column has its own, and a thread has a quarter of the columns
            return self.config.tile_n // 4 + 4
        return 2 * self._scales_per_slab[1] + 4 * (self.consumers == 3)

    @property
    def _margin_registers(self) -> int:
        """For combinations in which ptxas was seen to need more than the sum of their parts."""
        config, traits = self.config, self.traits
        stores_vectors, cuts_tiles = config.store == "vector", config.stream_k != 0
        is_fused = traits.working_registers > PLAIN_REGISTERS
        is_gate = (traits.halves == 2 or traits.reads_saved) and not traits.weights
        is_crowded_gate = is_gate and traits.working_registers > _CROWDED_REGISTERS
        margins = (
            (traits.tall_tile_registers, config.tile_m >= 192),
            (4, is_fused and cuts_tiles),
            (8, is_fused and self.consumers == 3 and (stores_vectors or cuts_tiles)),
            (24, is_crowded_gate and stores_vectors and config.tile_n > 32),
            (8, config.load != "tma" and config.persistent),
        )
        return sum(count for count, applies in margins if applies)

    # The threads, and the registers that they have.

    @property
    def gather_warps(self) -> int:
        """With two, each has a multiple of 32 rows to copy, at every height of tile."""
        return 2 * self.traits.gathers

    @property
    def loader_groups(self) -> int:
        """Warpgroups that load in TMA's place. They take the steps in turn, which hides their latency."""
        if self.config.load == "tma":
            return 0
        return 3 if self.consumers == 1 and self.a.lines + self.b.lines <= _MOST_LINES_FOR_THREE else 2

    @property
    def _loading_warps(self) -> int:
        if self.loader_groups:
            return 4 * self.loader_groups
        of_a, of_b = map(bool, self.traits.blocks)
        return 1 + of_a + self.traits.halves * of_b + self.gather_warps

    @property
    def _even_registers(self) -> int:
        """What each thread gets at launch. Even a lone producer warp takes a full share."""
        warps = ceil_div((4 * self.consumers + self._loading_warps) * self.config.blocks_per_sm, 4)
        return min(255, _QUARTER_REGISTERS // warps // 8 * 8)

    @property
    def _can_trade(self) -> bool:
        """Whether the producer hands registers to the consumers, with setmaxnreg."""
        return self.consumers > 1 and self.config.blocks_per_sm == 1 and not self.loader_groups

    @property
    def _most_registers(self) -> int:
        """What a consumer has, after any trade."""
        if not self._can_trade:
            return self._even_registers
        pool = self._even_registers * (self.consumers + 1)
        return (pool - _PRODUCER_REGISTERS[self.consumers]) // self.consumers // 8 * 8

    @property
    def spare_registers(self) -> int:
        """Of a consumer. It is negative if they do not suffice."""
        # ptxas wants any one wgmma to fit in the registers that the kernel is launched with.
        beside_wgmma = self._even_registers - self.config.tile_n // 2 - _WGMMA_EXTRA_REGISTERS
        # The held slices have been written by the time that a gate's gradient takes in two saved ones.
        saved = 2 * SLICE_REGISTERS * self.traits.reads_saved
        beside_saved = self._most_registers - self.sum_registers - self.traits.working_registers - saved
        lack = min(beside_wgmma, beside_saved if saved else 0)
        return lack if lack < 0 else self._most_registers - self._needed_registers

    @property
    def traded_registers(self) -> tuple[int, int]:
        """The producer's and a consumer's registers after setmaxnreg, or zeros where there is none."""
        return (_PRODUCER_REGISTERS[self.consumers], self._most_registers) if self._can_trade else (0, 0)

    @functools.cached_property
    def threads(self) -> int:
        loaders = WARPGROUP_THREADS if self._can_trade else self._loading_warps * WARP_THREADS
        return self.consumers * WARPGROUP_THREADS + loaders

    # Shared memory: the ring, the staging buffers, the ring's scales, the barriers, and the experts' table.

    @property
    def stage_bytes(self) -> int:
        return self.config.slabs * (self.a.lines + self.b.lines) * SWIZZLE_BYTES

    @property
    def staging_bytes(self) -> int:
        """The consumers' buffers, or a split's inbox if that is small enough to lie beside the ring."""
        is_small = self._inbox_bytes <= _SMALL_INBOX_BYTES // self.config.blocks_per_sm
        return self.consumers * self.config.buffers * SLICE_BYTES + is_small * self._inbox_bytes

    @property
    def inbox_offset(self) -> int:
        return self.config.stages * self.stage_bytes if self.staging_bytes else 0

    @property
    def fewest_stages(self) -> int:
        """With no buffers, the ring must hold the tile's output in whole slices, beside its last stage."""
        least = max(2, self.traits.limbs)
        if self.config.buffers or self.config.store == "direct":
            return least
        return max(least, 1 + ceil_div(self.consumers * self.slices, self.stage_bytes // SLICE_BYTES))

    @property
    def _inbox_bytes(self) -> int:
        """Where a block receives the others' sums, as `split_sum.cuh` lays them out."""
        if self.config.split == 1:
            return 0
        quads = round_up(self.strips * self.config.tile_n // 8, self.config.split)
        team_threads = self.consumers // self.teams * WARPGROUP_THREADS
        return self.teams * quads * (team_threads + _PADDING_THREADS) * _QUAD_BYTES

    @property
    def scales_offset(self) -> int:
        return self.config.stages * self.stage_bytes + self.staging_bytes

    @property
    def _stage_scale_bytes(self) -> int:
        """Each operand's fp32 scales for a slab are padded to 16 bytes."""
        (of_a, of_b), halves = self._scales_per_slab, self.traits.halves
        return self.config.slabs * 4 * (round_up(of_a, 4) + halves * round_up(of_b // halves, 4))

    @property
    def barriers_offset(self) -> int:
        return max(self.scales_offset + self.config.stages * self._stage_scale_bytes, self._inbox_bytes)

    @functools.cached_property
    def table_offset(self) -> int:
        return self.barriers_offset + _BARRIER_BYTES

    @property
    def _table_bytes(self) -> int:
        return table_bytes(self.traits.most_experts)

    @property
    def shared_bytes(self) -> int:
        return self.table_offset + self._table_bytes

    @functools.cached_property
    def requested_shared_bytes(self) -> int:
        """Enough to keep further blocks off an SM, or an early start would crowd the first to fall idle."""
        return max(self.shared_bytes, self.card.excluding_shared_bytes(self.config.blocks_per_sm))

    @property
    def shared_budget(self) -> int:
        """Bytes for everything ahead of the barriers."""
        return self.card.shared_budget(self.config.blocks_per_sm) - _BARRIER_BYTES - self._table_bytes

    @property
    def most_stages(self) -> int:
        each = self.stage_bytes + self._stage_scale_bytes
        return min(MAX_STAGES, (self.shared_budget - self.staging_bytes) // each)

    def check(self) -> None:
        """The one legality check. It raises `Unsupported` with the rule that is broken."""
        config, traits = self.config, self.traits
        check_shape(config, traits)
        staged = config.store != "direct"
        _require(self.b.is_gapless, "each half of a gate's tile_n must be whole boxes of B; try 128 or 256")
        _require(
            config.store in traits.stores, f"this output can be written by store={' or '.join(traits.stores)}"
        )
        _require(
            config.split == 1 or not (staged or config.persistent),
            "a split needs store=direct and persistent=false",
        )
        _require(config.buffers in range(17 if staged else 1), "buffers is up to 16, and 0 for store=direct")
        _require(
            bool(config.buffers) or not (staged and config.persistent),
            "buffers=0 needs persistent=false or store=direct",
        )
        most_held = self.slices if staged and config.persistent else 0
        _require(0 <= config.held <= most_held, f"held is 0 to {most_held} here")
        _require(
            self.spare_registers >= 0, f"it needs {-self.spare_registers} more registers than a consumer has"
        )
        _require(
            self.fewest_stages <= config.stages <= self.most_stages,
            f"stages is at least {self.fewest_stages}, and at most {max(0, self.most_stages)} fit",
        )
        _require(
            self.barriers_offset <= self.shared_budget, "the tile's output does not fit in shared memory"
        )
        _require(config.parts == 1 or not config.persistent, "parts needs persistent=false")
        for_elements = (self.a.lines + self.b.lines) // 2 * (config.load == "element")
        _require(for_elements + _LOADER_REGISTERS <= self._even_registers, "the loaders lack registers")
        _require(self.loader_groups <= config.stages, f"stages is at least {self.loader_groups} here")
        _require(config.stream_k >= 0, "stream_k is at least 0")
        _require(config.stream_k == 0 or config.persistent, "stream_k needs persistent=true")
        _require(0 <= config.lead < config.stages, "lead is at least 0, and less than stages")
        _require(config.band >= 1 and config.prefetch >= 0, "band is at least 1, and prefetch at least 0")


@functools.lru_cache(maxsize=4096)
def _shared(kind: type[Geometry], traits: Traits, card: Card, *fields: Any) -> Geometry:
    return kind(traits, Config(*fields), card)


def check_shape(config: Config, traits: Traits) -> None:
    """The rules that must hold before any size can be worked out."""
    _require(config.tile_m in CONSUMERS, "tile_m is 64, 128, 192 or 256")
    _require(config.tile_n in range(8, 257, 8), "tile_n is a multiple of 8 up to 256")
    is_coarse = traits.a_type is DType.int8 and config.tile_n > 32
    _require(not is_coarse or config.tile_n % 16 == 0, "for int8, a tile_n above 32 is a multiple of 16")
    _require(config.tile_n % (8 * traits.halves) == 0, "for a gate, tile_n is a multiple of 16")
    _require(config.slabs in (1, 2, 4), "slabs is 1, 2 or 4")
    _require({config.cluster_m, config.cluster_n} <= {1, 2, 4}, "cluster_m and cluster_n are 1, 2 or 4")
    blocks = config.cluster_m * config.cluster_n * config.split
    _require(1 <= blocks <= MAX_CLUSTER, f"cluster_m × cluster_n × split is 1 to {MAX_CLUSTER}")
    _require(config.parts >= 1, "parts is at least 1")
    if config.load != "tma":
        is_alone = config.cluster_m * config.cluster_n * config.slabs == 1
        _require(is_alone, "unless load is tma, cluster_m, cluster_n and slabs are 1")
    _require(config.blocks_per_sm in (1, 2), "blocks_per_sm is 1 or 2")
