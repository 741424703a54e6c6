"""The host's side of `last_wave.cuh`: which clusters take which tiles, whole or in pieces of K."""

from __future__ import annotations

import secrets
from dataclasses import dataclass, replace
from pathlib import Path

from gemm import Spec, Unsupported
from gemm_kit import Address, Struct, StructType, ceil_div, divisor, round_up
from gemm_nvidia_common import NvidiaDevice, most_jobs
from gemm_nvidia_sm90.geometry import Geometry

#: Of one tile. A single consumer adds up all the pieces of its rows, so more would not pay.
MOST_OWNERS = 6
SUM_BYTES = 4

_LAST_WAVE = StructType(Path(__file__).parent / "kernels" / "last_wave.cuh", "LastWave")
#: What `piece_sum.cuh` counts from. It is far from 0, which is a wiped count, and from the small numbers
#: and fill patterns that memory tends to hold.
_TOKEN = 1 << 62 | secrets.randbits(62)
_COUNT_BYTES, _ALIGNMENT = 8, 256


@dataclass(frozen=True)
class Jobs:
    geometry: Geometry
    #: How many are launched.
    clusters: int
    whole_tiles: int
    cut_tiles: int = 0
    #: For each cut tile: the clusters that take a piece of `piece_steps`, and the pieces with any tail.
    owners: int = 0
    pieces: int = 0
    piece_steps: int = 0

    @classmethod
    def of(cls, spec: Spec, geometry: Geometry, device: NvidiaDevice) -> Jobs:
        """For the product that the kernel sees."""
        config, tiles = geometry.config, most_jobs(spec, geometry.grid(spec), geometry.config.swap)
        resident = device.resident_clusters(geometry.cluster_blocks, 1) if config.persistent else tiles
        if config.persistent and not resident:
            blocks = geometry.cluster_blocks
            raise Unsupported(f"a cluster of {blocks} blocks does not fit on {device.description}")
        uncut = cls(geometry, min(tiles, resident), tiles)
        steps, cut = ceil_div(spec.k, geometry.step_k), tiles % max(resident, 1)
        if not cut or not 0 < config.stream_k < steps:
            return uncut
        owners = min(resident // cut, ceil_div(steps, config.stream_k), MOST_OWNERS)
        helpers = resident - owners * cut
        piece_steps = config.stream_k if helpers else max(config.stream_k, ceil_div(steps, owners))
        pieces = min(owners + 1, ceil_div(steps, piece_steps))
        owners = min(owners, pieces)
        clusters = resident if tiles > cut else min(resident, pieces * cut)
        return cls(geometry, clusters, tiles - cut, cut, owners, pieces, piece_steps)

    @property
    def _count_bytes(self) -> int:
        consumers = self.cut_tiles * self.geometry.cluster_blocks * self.geometry.consumers
        return round_up(consumers * _COUNT_BYTES, _ALIGNMENT)

    @property
    def scratch_bytes(self) -> int:
        """Under two tiles of sums for each SM."""
        config, blocks = self.geometry.config, self.cut_tiles * self.pieces * self.geometry.cluster_blocks
        return self._count_bytes + blocks * config.tile_m * config.tile_n * SUM_BYTES

    def argument(self, scratch: Address) -> Struct:
        """A `LastWave`."""
        owned = self.owners * self.cut_tiles
        return _LAST_WAVE(
            first_piece=self.whole_tiles,
            first_tail=self.whole_tiles + owned,
            jobs=self.whole_tiles + self.pieces * self.cut_tiles,
            helpers=self.clusters - owned,
            tiles=divisor(max(1, self.cut_tiles)),
            pieces=self.pieces,
            piece_steps=self.piece_steps,
            token=_TOKEN,
            counts=scratch if self.cut_tiles else None,
            partials=replace(scratch, offset=scratch.offset + self._count_bytes) if self.cut_tiles else None,
        )
