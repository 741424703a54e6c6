"""The cases that a backend is put through, derived from what it declares.

`scope` turns the declarations into paths. `battery` varies each path clause by clause, or `lean` does on the
emulator at the quick level. The other modules add the cases of one feature each.
"""

from __future__ import annotations

import math

from gemm.contract import Backend, Device
from gemm_conformance import quantizers
from gemm_conformance.case import Case
from gemm_conformance.catalogue import battery, declarations, deep_int8, experts, lean, packing, regressions
from gemm_conformance.catalogue.scope import Scope
from gemm_conformance.certificate import Level, Outcome

#: The most multiply-adds, counted in whole tiles, that a case of a fixed size may take on the emulator.
_EMULATED_WORK = {"quick": 2**27, "full": 2**31}
_TYPICAL_TILE = 128
#: The most batches that fit along a grid's y or z.
_GRID_LIMIT = 65535
_MOST_QUICK_RUNS = 100


def catalogue(backend: Backend, device: Device, level: Level) -> tuple[list[Case], list[Outcome]]:
    """The cases to run, and those that are skipped here, each with its reason."""
    scope = Scope(backend, device, level)
    configurations, skipped = declarations.configurations(scope)
    everything = [
        *declarations.claims(scope),
        *(lean if scope.is_lean else battery).cases(scope),
        *deep_int8.cases(scope),
        *packing.cases(scope),
        *experts.routing(scope),
        *configurations,
    ]
    cases = []
    for case in dict.fromkeys([*filter(None, map(packing.fitted, everything)), *regressions.cases(scope)]):
        if reason := _obstacle(case, scope):
            skipped.append(Outcome(case, "skipped", detail=reason))
        else:
            cases.append(case)
    return [*cases, *quantizers.cases(scope)], skipped


def _obstacle(case: Case, scope: Scope) -> str | None:
    """Why the case cannot run at this level or on this device."""
    is_huge = case.is_far or math.prod(case.batch) > _GRID_LIMIT
    if (is_huge or case.procedure == "processes" or case.count > _MOST_QUICK_RUNS) and scope.level != "full":
        return "it runs at --level full"
    if case.procedure in ("queue", "replay") and not scope.has_streams:
        return "this device has no streams"
    if case.procedure == "tall" and scope.is_on_cpu:
        return "2^31 outputs are too many for a CPU; far strides test the same offsets"
    if scope.device.emulated and case.clause == "regressions":
        tiles = math.ceil(case.m / _TYPICAL_TILE) * math.ceil(case.n / _TYPICAL_TILE)
        work = case.count * math.prod(case.batch) * tiles * _TYPICAL_TILE**2 * max(case.k, _TYPICAL_TILE)
        if is_huge or max(work, 4 * case.size) > _EMULATED_WORK[scope.level]:
            return "it is too large to emulate"
    return None
