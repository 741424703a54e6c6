"""Named barriers, the cluster barrier and fences."""

from __future__ import annotations

import numpy as np

from gemm_emulator.clocks import SCOPES
from gemm_emulator.decoder import Form, instruction
from gemm_emulator.errors import Hazard
from gemm_emulator.instructions.convergence import WHOLE_WARPS
from gemm_emulator.lanes import WARP, WIDTH, by_warp, flags
from gemm_emulator.program import Action, Gate, Step
from gemm_emulator.scalars import B32, PRED
from gemm_emulator.warpgroup import Warpgroup


def _wait(of_cluster: bool) -> Step:
    """Wait at the barrier where each warp last arrived."""

    def ready(group: Warpgroup, lanes: int) -> int:
        passing = 0
        for warp, part in by_warp(WHOLE_WARPS.ready(group, lanes)):
            arrival = group.cluster.meetings.get((group.first_warp + warp, of_cluster))
            if arrival is not None and arrival[1].complete:
                passing |= part
        return passing

    def explain(group: Warpgroup, lanes: int) -> str:
        arrival = group.cluster.meetings.get((group.warps(lanes)[0], of_cluster))
        if arrival is None:
            return "the cluster barrier, at which it has not arrived itself"
        barrier, meeting = arrival
        return f"{barrier.name}, {barrier.describe_counts(meeting)}"

    def action(group: Warpgroup, lanes: int) -> None:
        for warp in group.warps(lanes):
            _, meeting = group.cluster.meetings.pop((warp, of_cluster))
            group.clocks.acquire([warp], meeting.vector)

    return Step(action, Gate(ready, explain))


@instruction("bar", "barrier")
def _named_barrier(form: Form) -> list[Step]:
    form.flag("cta")
    form.flag("aligned")
    mode = form.need("sync", "arrive", "red")
    operands = form.expect(3, 4)[1:-1] if mode == "red" else form.expect(1, 2)
    name, *threads = (form.source(operand, B32) for operand in operands)
    vote = form.predicate(form.operands[-1]) if mode == "red" else None

    def arrive(group: Warpgroup, lanes: int) -> None:
        for warp, part in by_warp(lanes):
            warp += group.first_warp
            number = group.uniform(name, part, "the barrier")
            count = group.uniform(threads[0], part, "the thread count") if threads else None
            if number >= len(group.block.barriers) or (count is not None and (count % WARP or not count)):
                raise Hazard("barrier", f"there is no barrier {number} of {count or 'all'} threads")
            barrier = group.block.barriers[number]
            meeting = barrier.arrive(warp, group.clocks.release([warp]), count and count // WARP)
            if mode != "arrive":
                group.cluster.meetings[warp, False] = barrier, meeting
            if vote:
                meeting.votes += flags(group.defined(vote[0], part, "a vote") ^ vote[1])[flags(part)].tolist()

    steps = [Step(arrive, WHOLE_WARPS)]
    if mode == "arrive":
        return steps
    wait = _wait(of_cluster=False)
    if mode == "red":
        steps.append(Step(_count_votes(form), wait.gate))
    return [*steps, wait]


def _count_votes(form: Form) -> Action:
    reduction = form.need("popc", "and", "or")
    result = form.scalar("u32" if reduction == "popc" else "pred")
    destination = form.destination(form.operands[0], result)

    def action(group: Warpgroup, lanes: int) -> None:
        for warp, part in by_warp(lanes):
            votes = group.cluster.meetings[group.first_warp + warp, False][1].votes
            if result is PRED:
                group.write(destination, part, part * (all(votes) if reduction == "and" else any(votes)))
            else:
                group.write(destination, part, np.full(WIDTH, sum(votes), np.uint32))

    return action


@instruction("barrier.cluster.arrive")
def _cluster_arrive(form: Form) -> Step:
    form.flag("aligned")
    relaxed = form.take("release", "relaxed") == "relaxed"

    def action(group: Warpgroup, lanes: int) -> None:
        cluster, clocks = group.cluster, group.clocks
        if "fence.mbarrier_init" in group.grid.excused:
            clocks.fence_mbarrier_init(group.warps(lanes))
        for warp in group.warps(lanes):
            if (warp, True) in cluster.meetings:
                raise Hazard("barrier", "a warp arrives at the cluster barrier again without having waited")
            vector = clocks.release_relaxed([warp], "cluster") if relaxed else clocks.release([warp])
            cluster.meetings[warp, True] = cluster.barrier, cluster.barrier.arrive(warp, vector, None)

    return Step(action, WHOLE_WARPS)


@instruction("barrier.cluster.wait")
def _cluster_wait(form: Form) -> Step:
    form.flag("aligned")
    form.flag("acquire")
    return _wait(of_cluster=True)


@instruction("fence", "membar")
def _fence(form: Form) -> Action:
    order = form.take("sc", "acq_rel", "acquire", "release")
    scope = "gpu" if form.name == "membar" and form.flag("gl") else form.need(*SCOPES)

    def action(group: Warpgroup, lanes: int) -> None:
        if order != "release":
            group.cluster.signals.fence(group.warps(lanes))
        if order != "acquire":
            group.clocks.fence(group.warps(lanes), scope)

    return action


@instruction("fence.proxy.async")
def _proxy_fence(form: Form) -> Action | Step:
    if form.take("global", "shared::cta", "shared::cluster") == "global":
        return Step()  # Only shared memory is checked across proxies.
    return lambda group, lanes: group.clocks.fence_proxy(group.warps(lanes))


@instruction("fence.mbarrier_init.release.cluster")
def _mbarrier_init_fence(form: Form) -> Action:
    return lambda group, lanes: group.clocks.fence_mbarrier_init(group.warps(lanes))
