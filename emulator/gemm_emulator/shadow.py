"""Finds races on one block's shared memory, from the last write and reads of each cell."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from gemm_emulator.clocks import Access, is_atomic, is_by_sibling
from gemm_emulator.errors import Hazard
from gemm_emulator.scalars import Array

_PAGE_BYTES = 512


@dataclass(frozen=True, slots=True)
class Span:
    """Aligned pieces of `size` bytes, all between the offsets `low` and `high`."""

    index: Array | slice
    """In units of `size`."""
    size: int
    low: int
    high: int

    @property
    def pages(self) -> int:
        """A bit for each page that it may touch."""
        return (2 << (self.high - 1) // _PAGE_BYTES) - (1 << self.low // _PAGE_BYTES)

    @staticmethod
    def contiguous(offset: int, length: int) -> Span:
        return Span(slice(offset // 16, (offset + length) // 16), 16, offset, offset + length)


@dataclass
class _Reads:
    """The last reads by four neighbouring agents, such as the warps of one warpgroup."""

    stamps: Array
    pages: int = 0


class Shadow:
    """Cells start at 16 bytes, and split only when a smaller access comes."""

    def __init__(self, size: int, owner: str, describe: Callable[[int, int], str]) -> None:
        self._owner = owner
        self._describe = describe
        self._cell = 16
        self._writer = np.zeros(size // 16, np.intp)
        self._written = np.zeros(size // 16, np.int64)
        self._reads: dict[int, _Reads] = {}

    def read(self, access: Access, span: Span) -> None:
        cells = self._cells(span)
        self._check_writes(access, span, cells, "read")
        agent = int(access.agent[0]) if isinstance(access.agent, np.ndarray) else access.agent
        base = agent - agent % 4
        if (reads := self._reads.get(base)) is None:
            reads = self._reads[base] = _Reads(np.zeros((4, len(self._written)), np.int64))
        reads.pages |= span.pages
        reads.stamps.reshape(4, -1, cells)[access.agent - base, span.index] = _column(access.stamp)

    def write(self, access: Access, span: Span, changed: Callable[[], Array] | None = None) -> None:
        """`changed` says which pieces get a new value. Warps may race to write the same one."""
        cells = self._cells(span)
        self._check_writes(access, span, cells, "write", changed)
        pages = span.pages
        for base, reads in self._reads.items():
            if reads.pages & pages:
                stamps = _pick(reads.stamps.reshape(4, -1, cells), span.index, axis=1)
                late = stamps > access.known[access.row, base : base + 4].T.reshape(4, -1, 1)
                if access.warp_agents and 0 <= access.warp_agents[0][0] - base < 4:
                    own = access.warp_agents[0] - base, np.arange(stamps.shape[1])
                    late[own] |= is_by_sibling(stamps[own], access.stamp[:, None])
                if access.atomic:
                    late &= ~is_atomic(stamps)
                if np.count_nonzero(late):
                    agent, piece, cell = np.argwhere(late)[0]
                    self._report(
                        access, span, piece, "write", "read", base + agent, stamps[agent, piece, cell]
                    )
        self._writer.reshape(-1, cells)[span.index] = _column(access.agent)
        self._written.reshape(-1, cells)[span.index] = _column(access.stamp)

    def check_overlap(self, access: Access, span: Span, lost: Array) -> None:
        """Report the lanes of one store whose value was `lost` to another warp's."""
        writer = self._writer.reshape(-1, self._cells(span))[span.index, 0]
        for piece in np.flatnonzero(lost & (writer != access.agent)).tolist():
            self._report(access, span, piece, "write", "write", writer[piece], access.stamp[piece])

    def _cells(self, span: Span) -> int:
        if span.size < self._cell:
            parts, self._cell = self._cell // span.size, span.size
            self._writer, self._written = self._writer.repeat(parts), self._written.repeat(parts)
            for reads in self._reads.values():
                reads.stamps = reads.stamps.repeat(parts, axis=1)
        return span.size // self._cell

    def _check_writes(
        self, access: Access, span: Span, cells: int, verb: str, changed: Callable[[], Array] | None = None
    ) -> None:
        writer = _pick(self._writer.reshape(-1, cells), span.index)
        stamps = _pick(self._written.reshape(-1, cells), span.index)
        if isinstance(access.row, np.ndarray):
            late = stamps > access.known[access.row[:, None], writer]
        else:
            late = stamps > access.known[access.row].take(writer)
        if access.warp_agents and np.count_nonzero(own := writer == access.warp_agents[1][:, None]):
            late |= own & is_by_sibling(stamps, access.stamp[:, None])
        if access.atomic:
            late &= ~is_atomic(stamps)
        if np.count_nonzero(late):
            for piece, cell in np.argwhere(late & changed()[:, None] if changed else late)[:1]:
                self._report(access, span, piece, verb, "write", writer[piece, cell], stamps[piece, cell])

    def _report(
        self, access: Access, span: Span, piece: int, verb: str, other: str, agent: int, stamp: int
    ) -> NoReturn:
        index = span.index.start + piece if isinstance(span.index, slice) else span.index[piece]
        this = f"this {verb} of shared memory at {index * span.size:#x} in {self._owner}"
        earlier = f"the {other} by {self._describe(int(agent), int(stamp))}"
        if access.warp_agents and agent in (own[piece] for own in access.warp_agents):
            earlier += ", in another lane of the same warp"
        if access.unfenced is not None and stamp <= access.unfenced[0, agent]:
            raise Hazard("proxy fence", f"no fence.proxy.async lies between {this} and {earlier}")
        raise Hazard("race", f"nothing orders {this} after {earlier}")


def _pick(array: Array, index: Array | slice, axis: int = 0) -> Array:
    if isinstance(index, slice):
        return array[:, index] if axis else array[index]
    return array.take(index, axis=axis)


def _column(value: Array | int) -> Array | int:
    return value[:, None] if isinstance(value, np.ndarray) else value
