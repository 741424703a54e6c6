"""One block's shared memory: its bytes, which of them are defined, and the mbarriers in it."""

from __future__ import annotations

from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

from gemm_emulator.clocks import Access
from gemm_emulator.device import RESERVED_SHARED_BYTES
from gemm_emulator.errors import Hazard
from gemm_emulator.plain_memory import check_bounds
from gemm_emulator.scalars import Array
from gemm_emulator.shadow import Shadow, Span

if TYPE_CHECKING:
    from gemm_emulator.barriers import Mbarrier
    from gemm_emulator.cluster import Block
    from gemm_emulator.warpgroup import Warpgroup

RANK_SHIFT = 24
"""As on the card, a shared address is `rank << 24 | offset`."""
OFFSET_MASK = (1 << RANK_SHIFT) - 1


class SharedMemory:
    def __init__(self, block: Block, size: int) -> None:
        self.block = block
        self._end = RESERVED_SHARED_BYTES + size
        padded = self._end + -self._end % 128
        self._data = np.full(padded, 0xFF, np.uint8)
        self._taint = self._data.copy()
        self._shadow = Shadow(padded, str(block), block.cluster.describe_access)
        self.mbarriers: dict[int, Mbarrier] = {}

    def check_range(self, low: int, high: int) -> None:
        if low < RESERVED_SHARED_BYTES or high > self._end:
            check_bounds(np.array([low]), high - low, RESERVED_SHARED_BYTES, self._end, "shared memory")

    def span(self, offsets: Array, size: int) -> Span:
        low, high = check_bounds(offsets, size, RESERVED_SHARED_BYTES, self._end, "shared memory")
        return Span(offsets // size, size, low, high)

    def read(self, access: Access, span: Span) -> tuple[Array, Array | None]:
        """A row of bytes for each piece, and their taint if any is undefined."""
        self.check_range(span.low, span.high)
        self._shadow.read(access, span)
        data, taint = self._data.reshape(-1, span.size), self._taint.reshape(-1, span.size)
        if isinstance(span.index, slice):
            data, taint = data[span.index].copy(), taint[span.index].copy()
        else:
            data, taint = data.take(span.index, axis=0), taint.take(span.index, axis=0)
        return data, taint if np.count_nonzero(taint) else None

    def write(self, access: Access, span: Span, data: Array, taint: Array | None) -> None:
        self.check_range(span.low, span.high)
        self._shadow.write(access, span)
        self._put(span, data, taint)

    def load(
        self, group: Warpgroup, lanes: Array, offsets: Array, size: int, strong: bool
    ) -> tuple[Array, Array | None]:
        span = self._reach(group, lanes, offsets, size)
        access = group.clocks.ordinary(
            group.warp_of_lane[lanes], lanes, group.pc, writes=False, atomic=strong
        )
        return self.read(access, span)

    def store(
        self, group: Warpgroup, lanes: Array, offsets: Array, data: Array, taint: Array | None, strong: bool
    ) -> None:
        span = self._reach(group, lanes, offsets, data.shape[1])
        access = group.clocks.ordinary(group.warp_of_lane[lanes], lanes, group.pc, writes=True, atomic=strong)
        (self.write if strong else self.overwrite)(access, span, data, taint)

    def overwrite(self, access: Access, span: Span, data: Array, taint: Array | None) -> None:
        """A write by many lanes. Unlike in `write`, warps may race to store one and the same value."""
        pieces = self._data.reshape(-1, span.size)

        def differs() -> Array:
            return np.asarray((pieces[span.index] != data).any(axis=1))

        self._shadow.write(access, span, differs)
        self._put(span, data, taint)
        if pieces[span.index].tobytes() != data.tobytes():
            self._shadow.check_overlap(access, span, differs())

    def _put(self, span: Span, data: Array, taint: Array | None) -> None:
        self._data.reshape(-1, span.size)[span.index] = data
        self._taint.reshape(-1, span.size)[span.index] = 0 if taint is None else taint
        for offset in [offset for offset in self.mbarriers if span.low - 8 < offset < span.high]:
            pieces = range(offset // span.size, (offset + 7) // span.size + 1)
            if isinstance(span.index, slice) or np.isin(span.index, pieces).any():
                del self.mbarriers[offset]
        self.block.cluster.grid.effects += 1

    def _reach(self, group: Warpgroup, lanes: Array, offsets: Array, size: int) -> Span:
        span = self.span(offsets, size)
        if group.block is not self.block:
            self.block.admit_warps(group, np.unique(group.warp_of_lane[lanes]).tolist())
        count_bank_conflicts(group, lanes, offsets, size)
        return span

    def mbarrier(self, offset: int) -> Mbarrier:
        if offset not in self.mbarriers:
            raise Hazard("barrier", f"no mbarrier is initialised at {offset:#x} in {self.block}")
        return self.mbarriers[offset]


def count_bank_conflicts(group: Warpgroup, lanes: Array, offsets: Array, size: int) -> None:
    if conflicts := _bank_conflicts(
        lanes.tobytes(), (offsets - (offsets[0] & ~3)).tobytes(), size, group.grid.device.banks
    ):
        group.grid.statistics.bank_conflicts[group.grid.program.origins[group.pc].place] += conflicts


@lru_cache(maxsize=4096)
def _bank_conflicts(lane_bytes: bytes, offset_bytes: bytes, size: int, banks: int) -> int:
    """A pass serves one word from each bank, to as many neighbouring lanes as would use that many words."""
    lanes, offsets = np.frombuffer(lane_bytes, np.int64), np.frombuffer(offset_bytes, np.int64)
    passes = lanes // (4 * banks // max(size, 4))
    words = np.unique(passes << 32 | (offsets // 4) % (1 << 30))
    load = np.zeros((passes.max() + 1, banks), np.int64)
    np.add.at(load, (words >> 32, words % banks), 1)
    return int(np.maximum(load.max(axis=1) - 1, 0).sum())
