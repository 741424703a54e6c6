"""What follows from a tiled configuration: threads, registers and shared memory, and whether it is legal."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

from gemm import DType, Spec
from gemm_kit import ceil_div, half, outputs, round_up, sum_type
from gemm_nvidia_common import (
    Card,
    Lowered,
    Weights,
    likely_strides,
    lower,
    storable_order,
    table_bytes,
    table_entries,
)
from gemm_nvidia_sm80.config import Config, require

KERNELS = Path(__file__).parent / "kernels"

WARP_THREADS, SM_THREADS = 32, 2048
SM_REGISTERS, MOST_REGISTERS = 1 << 16, 255
VECTOR_BYTES = 16

_MAX_STAGES = 8
_SIDES = (16, 32, 64, 128, 256)
#: With so many copies in a step, a thread's addresses crowd out the fragments of a warp tile of this area.
_MANY_COPIES, _LARGE_WARP_TILE = 12, 32 * 64
_BANK_ROW_BYTES, _SCALE_BYTES = 128, 4
#: A warp's staging buffer in `output.cuh` has up to so many rows, each padded by so many elements.
_STAGED_ROWS, _STAGING_PADDING = 8, 8


def lowered_for(spec: Spec, config: Config) -> Lowered:
    """The product that the tiled kernel sees, after any copies of A and B, and any cut of K."""
    if config.limbs:  # which are loaded as TF32 is
        spec = replace(spec, precision="tf32")
    turned = () if config.turn == "none" else tuple(config.turn)
    return lower(spec, False, config.parts, config.repack, transposable(spec), turned)


def starts_early(config: Config, card: Card) -> bool:
    return config.start_early and card.capability >= (9, 0)


def transposable(spec: Spec) -> tuple[int, ...]:
    """The sizes of element, in bytes, that the kernel also takes MN-major.

    `ldmatrix` transposes only 16-bit elements. True FP32 and FP64 are loaded without it, in either order.
    """
    return (2,) if spec.precision == "tf32" else (2, 4, 8)


@dataclass(frozen=True)
class Traits:
    """All that a kernel's shape depends on in the product that it sees."""

    #: The input type's name, or "tf32", "limbs" or "fp8".
    kind: str
    element_bytes: int
    sum_bytes: int
    output_bytes: int
    a_k_major: bool
    b_k_major: bool
    #: Whether each step is summed afresh, and then added to the sums in fp32.
    promoted: bool
    #: Whether each row of D is whole, aligned vectors.
    vector_rows: bool
    #: 2 for a gate.
    halves: int = 1
    #: For a B that is packed.
    weights: Weights | None = None
    #: Whether blocks of A or B have fp32 scales, and the width of B's, or 0.
    block_scaled: bool = False
    block_columns: int = 0
    batch_invariant: bool = False
    #: Of the table of a grouped product's experts.
    table_bytes: int = 0

    @classmethod
    def of(cls, spec: Spec) -> Traits:
        """For a spec whose A and B are ready for cp.async."""
        dtype, block_scaled = spec.a.dtype, bool(spec.block_a or spec.block_b)
        return cls(
            "fp8" if dtype.is_fp8 else "tf32" if spec.precision == "tf32" else dtype.name,
            dtype.itemsize,
            sum_type(spec).itemsize,
            spec.d.dtype.itemsize,
            a_k_major=not spec.groups_along_k and spec.a.layout.is_direct("r", dtype.itemsize),
            b_k_major=bool(spec.b.packing)
            or (not spec.groups_along_k and half(spec, "b").layout.is_direct("c", dtype.itemsize)),
            promoted=dtype.is_fp8 and (block_scaled or spec.precision != "fast"),
            vector_rows=all(storable_order(output) == "r" for output in outputs(spec)),
            halves=spec.halves,
            weights=Weights.of(spec),
            block_scaled=block_scaled,
            block_columns=spec.block_b[1] if spec.block_b else 0,
            batch_invariant=spec.batch_invariant,
            table_bytes=table_bytes(table_entries(spec)),
        )

    @property
    def on_tensor_cores(self) -> bool:
        return self.kind != DType.fp32.name


@dataclass(frozen=True)
class Geometry:
    traits: Traits
    config: Config
    card: Card

    @property
    def warps(self) -> int:
        return self.config.warps_m * self.config.warps_n

    @property
    def warp_tile(self) -> tuple[int, int]:
        return self.config.tile_m // self.config.warps_m, self.config.tile_n // self.config.warps_n

    @property
    def step_k(self) -> int:
        return self.config.step_bytes // self.traits.element_bytes

    @property
    def lane_tile(self) -> tuple[int, int]:
        """The sums of one lane, in true FP32."""
        rows, columns = self.warp_tile
        return rows // self.config.lanes_m, columns * self.config.lanes_m // WARP_THREADS

    @property
    def column_run(self) -> int:
        """Columns of a warp's tile that are sure to share a block's scale: all of a half, or one."""
        columns = self.warp_tile[1] // self.traits.halves
        return 1 if self.traits.block_columns % columns else columns

    def grid(self, spec: Spec) -> tuple[int, int]:
        """Tiles, down and across."""
        return ceil_div(spec.m, self.config.tile_m), ceil_div(spec.sum_columns, self.config.tile_n)

    def blocks(self, spec: Spec) -> int:
        """For the caller's spec. With experts, those that are likely to have work."""
        return likely_strides(spec, self.config.tile_m) * self.grid(spec)[1] * self.config.parts

    # Registers

    @property
    def registers(self) -> int:
        """What a thread needs, if it is not to spill. The plain numbers here come from ptxas's logs."""
        traits, (rows, columns) = self.traits, self.warp_tile
        sums = rows * columns // WARP_THREADS * (traits.sum_bytes // 4) * (1 + traits.promoted)
        others = 31 if sums >= 128 or not traits.on_tensor_cores else 48  # addresses and counters
        return sums + max(self._input_registers, 32) + others

    @property
    def _input_registers(self) -> int:
        """For the fragments of two slices, and whatever else it takes to get A and B ready."""
        config, traits, (rows, columns) = self.config, self.traits, self.warp_tile
        if not traits.on_tensor_cores:
            return 2 * sum(self.lane_tile)
        words, generation = traits.sum_bytes // 4, self.card.capability[0]
        count = (rows + columns) // 2 * words
        converts = traits.kind == "fp8" and generation in (9, 10)  # to fp16, for mma.sync
        if converts:
            count = 2 * count + 8
        if (converts or (words > 1 and generation == 9)) and rows * columns >= _LARGE_WARP_TILE:
            step_vectors = (config.tile_m + config.tile_n) * config.step_bytes // VECTOR_BYTES
            count += 40 * (step_vectors >= _MANY_COPIES * self.warps * WARP_THREADS)
        if config.limbs:  # two slices of twice the depth, B's limbs, a block of A's, and its run
            count = 2 * count + columns * 3 // 4 + 12
        if weights := traits.weights:
            count += columns // 16 * weights.registers(1) + 12 * weights.strip_pieces
        if traits.block_scaled:  # a lane's scales, and the addresses that it copies them from
            count += rows // 8 + (columns // 4 if self.column_run == 1 else traits.halves) + 8
            count += 40 * (generation == 12)
        return count

    @property
    def most_blocks(self) -> int:
        """On one SM, by registers alone. A thread is given them in eights."""
        if (registers := self.registers) > MOST_REGISTERS:
            return 0
        return SM_REGISTERS // (round_up(registers, 8) * WARP_THREADS * self.warps)

    # Shared memory: the ring, whose place the staging buffers take at the end, and then any table of experts.

    @property
    def stage_scale_bytes(self) -> int:
        """For a scale of each row and column. The swizzle needs every stage to start on the first bank."""
        lines = self.config.tile_m + self.config.tile_n
        return self.traits.block_scaled * round_up(lines * _SCALE_BYTES, _BANK_ROW_BYTES)

    @property
    def stage_bytes(self) -> int:
        config, traits = self.config, self.traits
        if weights := traits.weights:
            return config.tile_m * config.step_bytes + weights.tile_bytes(config.tile_n // traits.halves, 1)
        # For FMAs, a K-major panel is turned as it is copied, and is padded by a vector at each k.
        turned = 0 if traits.on_tensor_cores else traits.a_k_major + traits.halves * traits.b_k_major
        panels = (config.tile_m + config.tile_n) * config.step_bytes + turned * self.step_k * VECTOR_BYTES
        return panels + self.stage_scale_bytes

    @property
    def table_offset(self) -> int:
        pitch = (self.warp_tile[1] // self.traits.halves + _STAGING_PADDING) * self.traits.output_bytes
        staging = self.warps * _STAGED_ROWS * pitch
        return max(self.config.stages * self.stage_bytes, staging * (self.config.store == "vector"))

    @property
    def shared_bytes(self) -> int:
        return self.table_offset + self.traits.table_bytes

    @property
    def requested_shared_bytes(self) -> int:
        """With an early start, enough to keep further blocks off an SM.

        The next launch's blocks would otherwise crowd onto whichever SMs fall idle first.
        """
        excluding = self.card.excluding_shared_bytes(self.config.blocks_per_sm)
        return max(self.shared_bytes, excluding * starts_early(self.config, self.card))

    @property
    def most_stages(self) -> int:
        room = self.card.shared_budget(self.config.blocks_per_sm) - self.traits.table_bytes
        return min(_MAX_STAGES, room // self.stage_bytes)

    def check(self) -> None:
        """The one legality check. It raises `Unsupported` with the rule that is broken."""
        config = self.config
        self.check_shape()
        most_blocks, most_stages = self.most_blocks, self.most_stages
        require(most_blocks > 0, f"a thread would need {self.registers} registers")
        require(config.blocks_per_sm <= most_blocks, f"registers allow {most_blocks} blocks on an SM")
        require(2 <= config.stages <= most_stages, f"stages is at least 2, and at most {most_stages} fit")
        require(
            self.shared_bytes <= self.card.shared_budget(config.blocks_per_sm),
            "the staging buffers do not fit in shared memory",
        )
        require(
            config.store == "direct" or self.traits.vector_rows, "this output can be written by store=direct"
        )
        require(config.band >= 1, "band is at least 1")

    def check_shape(self) -> None:
        """The rules that must hold before any size can be worked out."""
        config, traits = self.config, self.traits
        require({config.tile_m, config.tile_n} <= set(_SIDES), "tile_m and tile_n are 16, 32, 64, 128 or 256")
        require(min(config.warps_m, config.warps_n) > 0 and self.warps in (4, 8), "a block has 4 or 8 warps")
        require(set(self.warp_tile) <= {16, 32, 64}, "each side of a warp's tile is 16, 32 or 64")
        require(self.warp_tile[1] >= 16 * traits.halves, "for a gate, a warp's tile is at least 32 wide")
        require(config.blocks_per_sm in (1, 2, 3, 4), "blocks_per_sm is 1 to 4")
        require(config.parts >= 1, "parts is at least 1")
        require(not traits.block_scaled or config.step_bytes == 128, "step_bytes is 128 for block scales")
        # The last step of K is summed first, so the order of an element's sum depends on the step alone.
        step_bytes = 128 if traits.on_tensor_cores else 64
        require(
            not traits.batch_invariant or (config.parts, config.step_bytes) == (1, step_bytes),
            f"batch_invariant needs parts=1 and step_bytes={step_bytes} for {traits.kind}",
        )
        is_in_strips = not traits.weights or config.tile_n >= 64 * traits.halves
        require(is_in_strips, "for packed weights, tile_n is at least 64 for each half")
        if traits.on_tensor_cores:
            is_deep = traits.element_bytes == 8 or traits.weights or config.limbs
            depths = (128,) if is_deep else (64, 128)
            what = "packed weights" if traits.weights else traits.kind
            require(
                config.step_bytes in depths,
                f"step_bytes is {' or '.join(map(str, depths))} for {what}",
            )
            require(config.lanes_m == 8, "lanes_m is 8 on the tensor cores")
        else:
            require(config.step_bytes in (32, 64, 128), "step_bytes is 32, 64 or 128")
            require(config.lanes_m in (4, 8), "lanes_m is 4 or 8")
            require(min(self.lane_tile) >= 4, "a lane needs at least 4 rows and 4 columns")
            require(self.lane_tile[1] >= 4 * traits.halves, "for a gate, a lane needs at least 8 columns")
