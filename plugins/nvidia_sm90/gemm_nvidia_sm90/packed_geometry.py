"""How the geometry differs when the kernel's A is packed weights, which consumers convert in registers."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property

from gemm_kit import round_up
from gemm_nvidia_common import SLICE_BYTES, SWIZZLE_BYTES, Card, Panel, Weights
from gemm_nvidia_sm90.config import Config
from gemm_nvidia_sm90.geometry import CONSUMERS, MMA_ROWS, Geometry
from gemm_nvidia_sm90.traits import Traits

_SWIZZLE_PERIOD = 8 * SWIZZLE_BYTES
#: A slab of converted weights, and the further registers that converting them takes.
_ROUND_REGISTERS, _CONVERTING_REGISTERS = 16, 12


def geometry_of(traits: Traits, config: Config, card: Card) -> Geometry:
    return (PackedGeometry if traits.weights else Geometry)(traits, config, card)


class PackedGeometry(Geometry):
    @property
    def weights(self) -> Weights:
        assert self.traits.weights
        return self.traits.weights

    @property
    def teams(self) -> int:
        """A lone consumer has one warp on each scheduler, which cannot convert as fast as DRAM delivers."""
        config = self.config
        return 2 if config.tile_m == MMA_ROWS and config.split > 1 and config.slabs == 4 else 1

    @property
    def a(self) -> Panel:
        """The weights come by bulk copies, and have no panel."""
        return replace(super().a, needed=0)

    @property
    def b(self) -> Panel:
        """Both halves of a gate meet the same tokens."""
        return replace(super().b, needed=self.tile_columns, halves=1)

    @cached_property
    def weight_bytes(self) -> int:
        """Of a stage."""
        return round_up(self.weights.tile_bytes(self.config.tile_m, self.config.slabs), _SWIZZLE_PERIOD)

    @property
    def stage_bytes(self) -> int:
        """At least a slice, because a block with no staging buffers writes its output through the ring."""
        return max(super().stage_bytes + self.weight_bytes, SLICE_BYTES)

    @property
    def _needed_registers(self) -> int:
        sides, slabs = self.strips * self.traits.halves, self.config.slabs // self.teams
        fragments = _ROUND_REGISTERS * min(2, sides * slabs)
        unconverted = self.strips * self.weights.strip_pieces * self.weights.registers(slabs)
        converting = fragments + unconverted + _CONVERTING_REGISTERS
        # The mainloop can borrow the epilogue's. The plainest tiles count on that, so that one is legal.
        borrowed = self.traits.working_registers // 2 if self.consumers == 1 and slabs == 1 else 0
        return super()._needed_registers + max(0, converting - borrowed)

    @property
    def _can_trade(self) -> bool:
        """Registers are traded only for a wide tile, since that delays a block's start."""
        is_short = self._needed_registers > self._even_registers or self.config.persistent
        return CONSUMERS[self.config.tile_m] > 1 and self.config.blocks_per_sm == 1 and is_short
