"""Decides, from a seed, who runs next and when asynchronous writes land; and notices when nobody can."""

from __future__ import annotations

import math
import random
from collections import Counter, deque
from collections.abc import Callable
from enum import Enum, auto

from gemm_emulator.cluster import Cluster
from gemm_emulator.errors import Hazard, Kind
from gemm_emulator.grid import Grid
from gemm_emulator.lanes import by_warp
from gemm_emulator.program import EXIT
from gemm_emulator.warpgroup import Warpgroup

Progress = Callable[[int, int], object]

_TURN_LENGTHS = (8, 64, 512, 4096)
_TIMEOUT_ROUNDS = 4
"""How often a try_wait may fail, when nothing else can happen, before that is called a deadlock."""
_IDLE_PASSES = 500
"""How often every cluster may spin, with no store anywhere, before that is called one too."""
_MOST_LINES = 24


class _Turn(Enum):
    STALLED = auto()
    RAN = auto()
    SPUN = auto()


def run(grid: Grid, progress: Progress | None) -> None:
    """Run clusters one by one. Only when those that have started spin does another start beside them."""
    backlog, chance = grid.backlog, grid.chance
    running: deque[Cluster] = deque()
    blocks, finished, idle = math.prod(grid.cluster), 0, 0
    if progress:
        progress(0, grid.cluster_count * blocks)
    while finished + backlog.cancelled < grid.cluster_count:
        if (number := backlog.start(grid.resident_clusters - len(running))) is not None:
            running.appendleft(Cluster(grid, number))
        effects = grid.effects
        for _ in range(len(running)):
            cluster = running.popleft()
            if not _run_until_spinning(cluster, chance):
                running.append(cluster)
                continue
            cluster.close()
            finished += 1
            if progress:
                progress((finished + backlog.cancelled) * blocks, grid.cluster_count * blocks)
        idle = idle + 1 if grid.effects == effects and not backlog.placed else 0
        if idle > _IDLE_PASSES:
            waiting = (grid.cluster_count - finished - backlog.cancelled - len(running)) * blocks
            note = f"{waiting} more blocks cannot start until these exit" if waiting else ""
            raise _deadlock(list(running), note)


def _run_until_spinning(cluster: Cluster, chance: random.Random) -> bool:
    """Whether the cluster has finished."""
    grid = cluster.grid
    stuck: Hazard | None = None
    timeouts = effects = 0
    while groups := [group for group in cluster.groups if group.alive]:
        chance.shuffle(groups)
        try:
            turns = [_take_turn(group, chance.choice(_TURN_LENGTHS)) for group in groups]
        except Hazard as hazard:
            # A bounded wait that traps on its first few failures is still that deadlock.
            if stuck and hazard.kind == "trap" and grid.effects == effects:
                raise stuck from None
            raise
        spun = _Turn.SPUN in turns and not cluster.timing_out
        cluster.timing_out = False
        stalled = all(turn is _Turn.STALLED for turn in turns)
        if cluster.transfers:
            _land(cluster, chance, at_least=int(_Turn.RAN not in turns))
        elif stalled:
            if stuck is None or grid.effects != effects:
                stuck, timeouts, effects = _deadlock([cluster]), 0, grid.effects
            if timeouts == _TIMEOUT_ROUNDS:
                raise stuck
            cluster.timing_out = True
            timeouts += 1
        if spun:
            return False
    _land(cluster, chance, at_least=len(cluster.transfers))
    return True


def _land(cluster: Cluster, chance: random.Random, at_least: int) -> None:
    transfers = cluster.transfers
    for _ in range(chance.randint(at_least, len(transfers))):
        land, group, lanes, pc = transfers.pop(chance.randrange(len(transfers)))
        try:
            land()
        except Hazard as hazard:
            hazard.where = _where(group, lanes, pc)
            raise


def _take_turn(group: Warpgroup, length: int) -> _Turn:
    """Run a warpgroup's paths, the earliest first so that those which diverged meet again."""
    steps, values, poison = group.grid.program.steps, group.values, group.poison
    paths = group.paths
    parked: dict[int, int] = {}
    executed, spun = 0, False
    pc = lanes = present = 0
    try:
        while paths and executed < length:
            pc = min(paths)
            present = paths.pop(pc)
            next_path = min(paths, default=len(steps))
            while present and pc < next_path:
                step = steps[pc]
                group.pc = pc
                if parked and step.gate:
                    present |= parked.pop(pc, 0)
                lanes = present
                if (guard := step.guard) is not None:
                    if poison[guard]:
                        group.defined(guard, present, "a branch or guard")
                    lanes &= ~values[guard] if step.negated else values[guard]
                if step.gate and lanes and (held := lanes & ~step.gate.ready(group, lanes)):
                    parked[pc] = held
                    present ^= held
                    lanes ^= held
                    if not present:
                        break
                executed += 1
                pc += 1
                if not lanes:
                    continue
                if step.action and step.action(group, lanes):
                    parked[pc] = parked.get(pc, 0) | present
                    present, spun = 0, True
                elif step.target is not None:
                    present ^= lanes
                    if step.target == EXIT:
                        group.block.retire(group, lanes)
                        # Lanes may have been waiting for those that just left.
                        _merge(paths, parked)
                    else:
                        paths[step.target] = paths.get(step.target, 0) | lanes
                    break
            if present:
                paths[pc] = paths.get(pc, 0) | present
    except Hazard as hazard:
        hazard.where = _where(group, lanes or present, group.pc)
        raise
    _merge(paths, parked)
    group.grid.statistics.instructions += executed
    return _Turn.SPUN if spun else _Turn.RAN if executed else _Turn.STALLED


def _merge(paths: dict[int, int], parked: dict[int, int]) -> None:
    while parked:
        pc, lanes = parked.popitem()
        paths[pc] = paths.get(pc, 0) | lanes


def _where(group: Warpgroup, lanes: int, pc: int) -> str:
    return f"{group.describe(lanes)}, {group.grid.program.origins[pc]}"


def _deadlock(clusters: list[Cluster], note: str = "") -> Hazard:
    kind: Kind = "deadlock"
    lines = []
    for group in (group for cluster in clusters for group in cluster.groups):
        for pc, lanes in sorted(group.paths.items()):
            gate = group.grid.program.steps[pc].gate
            if gate is not None and not gate.ready(group, lanes):
                reasons: Counter[str] = Counter()
                for _, part in by_warp(lanes):
                    reasons[gate.explain(group, part)] |= part
                lines += [f"{_where(group, part, pc)}: waiting for {why}" for why, part in reasons.items()]
                kind = gate.kind if kind == "deadlock" else kind
            else:
                lines.append(f"{_where(group, lanes, max(pc - 1, 0))}: spinning")
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES:] = [f"and {len(lines) - _MOST_LINES} more"]
    return Hazard(kind, "\n  ".join(filter(None, ["no warp can make progress", *lines, note])))
