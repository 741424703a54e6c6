"""What follows from a configuration: threads, registers and shared memory, and whether it is legal at all.

The kernel takes these sizes as macros, so they are worked out here and nowhere else.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any

from gemm import DType, Operand, Spec
from gemm.contract import Order
from gemm.epilogue import sigmoid
from gemm_kit import by_family, ceil_div, half, outputs, round_up, rule_checker, terms
from gemm_nvidia_common import (
    LIMBS,
    SLICE_BYTES,
    Card,
    Panel,
    Weights,
    is_true_fp32,
    output_order,
    shared_store_paths,
    storable_order,
    table_bytes,
    table_entries,
)
from gemm_nvidia_common import SWIZZLE_BYTES as SWIZZLE_BYTES
from gemm_nvidia_sm90.config import ARGUMENT_FIELDS, SWITCH_FIELDS, Config, Store

_require = rule_checker("sm90")

WARP_THREADS = 32
WARPGROUP_THREADS = 128
MMA_ROWS = 64
SLICE_REGISTERS = SLICE_BYTES // WARPGROUP_THREADS // 4
MAX_STAGES = 32
MAX_CLUSTER = 8

#: Consumer warpgroups for each height of tile.
CONSUMERS = {64: 1, 128: 2, 192: 3, 256: 2}

_SMALL_INBOX_BYTES = 40 << 10
_BARRIER_BYTES = (2 * MAX_STAGES + 1) * 8
_QUARTER_REGISTERS = 512  # a lane's registers in each quarter of an SM, over the warps that live there
_STORE_REGISTERS = {"tma": 0, "vector": 16, "direct": 24}  # for each strip, to address D
_PLAIN_REGISTERS = 28  # beside the sums, with no epilogue
_CROWDED_REGISTERS = 80  # an epilogue that needs more has several terms or outputs
_WGMMA_EXTRA_REGISTERS = 26
_MENDING_REGISTERS = 100  # for `repair.cuh`
_MOST_LINES_FOR_THREE = 192  # a loader holds half a register for each
_LOADER_REGISTERS = 28  # beside the elements that it holds
_MOST_READ_AHEAD = 8  # scales, each in a register
_PRODUCER_REGISTERS = {2: 40, 3: 32}  # after setmaxnreg, by the number of consumers


@dataclass(frozen=True)
class Traits:
    """All that a kernel's shape depends on in the product that it sees."""

    a_type: DType
    b_type: DType
    output: DType
    a_k_major: bool
    b_k_major: bool
    promoted: bool
    #: D's order if it has one, and the paths that can write it, fastest first.
    d_order: Order | None
    stores: tuple[Store, ...]
    #: Registers that a consumer needs beside its sums, for addresses and for the epilogue.
    working_registers: int
    #: For A and for B, the lines and the slabs of a block that has one scale, if there are such.
    blocks: tuple[tuple[int, int] | None, ...] = (None, None)
    #: The room in the table of a grouped product's experts.
    most_experts: int = 0
    #: What the epilogue needs beyond `working_registers` in a consumer of two strips, or in one of three.
    second_strip_registers: int = 0
    #: The sums behind each element, which are 2 for a gate, and the matrices that the epilogue writes.
    halves: int = 1
    outputs: int = 1
    #: Whether it is a gate's gradient, and whether TMA can then load `z_in` in slices like D's.
    reads_saved: bool = False
    can_load_saved: bool = False
    #: For an A that is packed. `a_type` is then what it is converted to.
    weights: Weights | None = None
    #: Whether the experts' tokens are K, and whether the rows of A are taken by index.
    groups_along_k: bool = False
    gathers: bool = False
    #: For true fp32, the bf16 limbs of each value. A step then fills as many stages.
    limbs: int = 1

    @property
    def has_row_groups(self) -> bool:
        return bool(self.most_experts) and not self.groups_along_k

    @property
    def slab_k(self) -> int:
        return SWIZZLE_BYTES // self.a_type.itemsize


@by_family
def traits_of(spec: Spec, swapped: bool) -> Traits:
    """For a spec whose A and B are ready to load. `swapped` says that it is the transpose of the caller's."""
    blocks = (spec.block_a, spec.block_b and spec.block_b[::-1])
    d_order = output_order(outputs(spec)[0])
    # An expert's tokens start anywhere, so a staged store needs each token to be a line of D.
    is_stageable = not spec.has_row_groups or d_order == ("c" if swapped else "r")
    weights = Weights.of(spec)
    in_limbs = is_true_fp32(spec)
    b_type = DType.bf16 if in_limbs else spec.b.dtype
    return Traits(
        b_type if weights or in_limbs else spec.a.dtype,
        b_type,
        spec.d.dtype,
        a_k_major=bool(weights) or (not spec.groups_along_k and _is_read_in("r", spec.a)),
        b_k_major=not spec.groups_along_k and _is_read_in("c", half(spec, "b")),
        promoted=in_limbs or (spec.b.dtype.is_fp8 and (spec.precision != "fast" or any(blocks))),
        d_order=d_order,
        stores=shared_store_paths(spec) if is_stageable else ("direct",),
        working_registers=_working_registers(spec),
        blocks=tuple(block and (block[0], block[1] // SWIZZLE_BYTES) for block in blocks),
        most_experts=table_entries(spec),
        second_strip_registers=_second_strip_registers(spec),
        halves=spec.halves,
        outputs=len(spec.epilogue.outputs),
        reads_saved=bool(spec.z_in),
        can_load_saved=d_order == "r" and not weights and _is_saved_like_d(spec),
        weights=weights,
        groups_along_k=spec.groups_along_k,
        gathers=bool(spec.rows),
        limbs=LIMBS if in_limbs else 1,
    )


def _is_read_in(order: Order, operand: Operand) -> bool:
    """A vector is in both orders, and may be aligned in only one."""
    layout, itemsize = operand.layout, operand.dtype.itemsize
    if layout.is_direct(order, itemsize):
        return True
    return layout.pitch(order) is not None and not layout.direct_order(itemsize)


def _is_saved_like_d(spec: Spec) -> bool:
    if not spec.z_in or spec.z_in.dtype.itemsize != 2 or storable_order(half(spec, "z_in")) != "r":
        return False
    if any(term and term.layout.strides[-1] for term in terms(spec).values()):  # which would spill beside it
        return False
    return spec.z_in.layout.unbroadcast().shape == spec.d.layout.unbroadcast().shape


def _working_registers(spec: Spec) -> int:
    """Enough that ptxas does not spill. A term costs most when each column has its own value."""
    vectors = [term for slot, term in terms(spec).items() if term and slot != "c"]
    for_terms = sum(12 * spec.halves if term.layout.strides[-1] else 2 for term in vectors)
    converts = spec.a.dtype is DType.int8 and spec.d.dtype is not DType.int32
    if all(terms(spec).values()):  # which leaves just enough for an activation that calls one function
        for_terms += 12 * (len(spec.epilogue.functions) > 1)
    if len(vectors) > 1 and "tma" not in shared_store_paths(spec):  # threads address D too
        for_terms += 16
    for_terms += 32 * spec.halves * bool(spec.c)
    if for_terms:  # they stay loaded until every output of a place has been rounded
        for_terms += SLICE_REGISTERS * (len(spec.epilogue.outputs) - 1)
    return _PLAIN_REGISTERS + for_terms + 8 * (bool(spec.activation) + converts)


def _second_strip_registers(spec: Spec) -> int:
    """Found from ptxas's logs: a sigmoid on 32-bit outputs, and c with two vectors, spill without these."""
    has_wide_sigmoid = sigmoid in spec.epilogue.functions and spec.d.dtype.itemsize == 4
    has_many_terms = bool(spec.c) and sum(map(bool, terms(spec).values())) > 2
    has_gated_terms = spec.halves == 2 and any(terms(spec).values())
    return 32 * has_wide_sigmoid + 8 * has_many_terms + 16 * has_gated_terms


@dataclass(frozen=True)
class Geometry:
    traits: Traits
    config: Config
    card: Card

    @functools.cached_property
    def kernel(self) -> Geometry:
        """Without what only a launch's arguments hold. Each kernel has one, which keeps its sizes."""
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
        """Of D. For a gate, each has two columns of sums."""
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
        """Of each consumer."""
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

    # Registers

    @property
    def sum_registers(self) -> int:
        return (self.strips + self.traits.promoted) * self.config.tile_n // 2

    @property
    def _needed_registers(self) -> int:
        held = self.config.held * SLICE_REGISTERS
        is_vector = self.config.store == "vector" or self.traits.has_row_groups
        for_store = max(_STORE_REGISTERS[self.traits.stores[0]], _STORE_REGISTERS["vector"] * is_vector)
        addressing = 8 * (bool(held) + self.strips - 1) + self.strips * for_store
        addressing += (self.strips == 2 or self.consumers == 3) * self.traits.second_strip_registers
        if self.traits.reads_saved and not (self.traits.can_load_saved and self.config.store == "tma"):
            # For two saved slices, a second output, and their addresses.
            addressing += (4 + is_vector) * SLICE_REGISTERS
        is_fused = self.traits.working_registers > _PLAIN_REGISTERS
        if self.config.stream_k:
            addressing += 4 * is_fused + 16 * (self.strips - 1)
        if is_fused and self.consumers == 3 and (self.config.store == "vector" or self.config.stream_k):
            addressing += 8  # found from ptxas's logs
        is_gate = (self.traits.halves == 2 or self.traits.reads_saved) and not self.traits.weights
        if is_gate and self.config.store == "vector" and self.config.tile_n > 32:
            addressing += 24 * (self.traits.working_registers > _CROWDED_REGISTERS)  # likewise
        if self.loader_groups and self.config.persistent:
            addressing += 8  # likewise
        if any(self.traits.blocks):
            by_column = self.scale_runs[1] == 1
            addressing += self.config.tile_n // 4 if by_column else 2 * self._scales_per_slab[1]
            addressing += 4 * (by_column or self.consumers == 3)
        beside_sums = self.traits.working_registers + addressing
        if self.traits.limbs > 1:  # mending can borrow those of a run's sums
            beside_sums = max(beside_sums, _MENDING_REGISTERS - self.config.tile_n // 2)
        return self.sum_registers + held + beside_sums

    @property
    def gather_warps(self) -> int:
        """Two give each a whole number of bundles of 32 rows, at every height of tile."""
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
        return self.consumers > 1 and self.config.blocks_per_sm == 1 and not self.loader_groups

    @property
    def _most_registers(self) -> int:
        if not self._can_trade:
            return self._even_registers
        pool = self._even_registers * (self.consumers + 1)
        return (pool - _PRODUCER_REGISTERS[self.consumers]) // self.consumers // 8 * 8

    @property
    def spare_registers(self) -> int:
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
        quads = round_up(self.strips * self.config.tile_n // 8, self.config.split)
        return (
            quads * (self.consumers * WARPGROUP_THREADS + 4 * self.teams) * 16 if self.config.split > 1 else 0
        )

    @property
    def scales_offset(self) -> int:
        return self.config.stages * self.stage_bytes + self.staging_bytes

    @property
    def _stage_scale_bytes(self) -> int:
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
            f"stages is at least {self.fewest_stages}, and at most {self.most_stages} fit",
        )
        _require(
            self.barriers_offset <= self.shared_budget, "the tile's output does not fit in shared memory"
        )
        _require(config.parts == 1 or not config.persistent, "parts needs persistent=false")
        held_elements = (self.a.lines + self.b.lines) // 2 * (config.load == "element")
        _require(held_elements + _LOADER_REGISTERS <= self._even_registers, "the loaders lack registers")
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
