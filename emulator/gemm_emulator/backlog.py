"""The clusters of a launch that have not started. Cluster launch control takes its work from them."""

from __future__ import annotations

import random
from collections import deque


class Backlog:
    def __init__(self, count: int, chance: random.Random) -> None:
        self._chance = chance
        self._waiting = deque(range(count))
        self.placed: list[int] = []
        """Those that have an SM. A card starts clusters in order, so any of these may be the first to run."""
        self.cancelled = 0
        self._shares: dict[int, int] = {}

    def start(self, room: int) -> int | None:
        """The next cluster to run, when there are SMs for `room` more."""
        # Clusters run one after another here. The SMs of one that took over others stay busy meanwhile.
        while self._waiting and len(self.placed) < room and not (self.cancelled and self.placed):
            self.placed.append(self._waiting.popleft())
        if not self.placed:
            return None
        share = -(-len(self._waiting) // len(self.placed))
        number = self.placed.pop(self._chance.randrange(len(self.placed)))
        self._shares[number] = share
        return number

    def cancel(self, taker: int) -> int | None:
        """Any waiting cluster, until the taker has had the share that would fall to it beside its rivals."""
        if not self._waiting or not self._shares[taker]:
            return None
        self._shares[taker] -= 1
        self.cancelled += 1
        self._waiting.rotate(-self._chance.randrange(len(self._waiting)))
        return self._waiting.popleft()
