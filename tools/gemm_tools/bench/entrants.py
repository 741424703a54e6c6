"""Listing a backend's configurations for a case and building them, before any memory is taken."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from gemm import DeviceError, DType, GemmError, OutOfMemory, Plan, Unsupported, plan
from gemm.cli.kit import Placement, place, placements
from gemm.contract import Backend, Device
from gemm.plumbing.parallel import parallel_map
from gemm.runtime.config import Fixed
from gemm.runtime.dispatch import best_configs, check_declared
from gemm.runtime.registry import find_backend, open_device
from gemm.runtime.tuning import revision, tuned_config
from gemm.spec import INT32_TERMS, Spec
from gemm_tools.bench.case import Case
from gemm_tools.bench.rotation import check_room

Result = TypeVar("Result")


@dataclass(frozen=True)
class Entrant:
    """A backend on a device, and which of its configurations to enter."""

    backend: Backend
    device: Device
    #: How many, from the best down. None is all.
    top: int | None = 1
    fixed: Fixed = ()
    #: Whether a stored winner takes the place of the backend's own choice.
    tuned: bool = False

    def spec(self, case: Case) -> Spec:
        """What the backend is given for the case."""
        problem = case.problem().in_order_of(self.backend, self.device)
        return problem.limited_to(self.backend.capabilities.batch_axes).spec

    def build(self, cases: Sequence[Case], outputs: int) -> list[Field]:
        """Every plan, for races with so many outputs. Loading a kernel during one could stall the device."""
        fields = [Field() for _ in cases]
        builds = []
        for case, entries in zip(cases, fields, strict=True):
            configs = _attempt(self._configs, case, outputs)
            if isinstance(configs, GemmError):
                entries.error = configs
            else:
                builds += [(entries, case, config) for config in configs]
        plans = parallel_map(
            lambda build: _attempt(self._plan, *build[1:]), builds, activity=f"building {self.backend.name}"
        )
        for (entries, *_), built in zip(builds, plans, strict=True):
            _enter(entries, built)
        return fields

    def _configs(self, case: Case, outputs: int) -> Sequence[Any]:
        spec = self.spec(case)
        if spec.d.dtype is DType.int32 and spec.k > INT32_TERMS:
            raise Unsupported(f"an int8 case gives int32, which could overflow at a K above {INT32_TERMS:,}")
        check_declared(spec, self.backend)
        check_room(case, self.device, outputs)
        winners = revision(self.device) if self.tuned else None
        if (winner := tuned_config(spec, self.backend, self.device, winners)) is not None:
            return [winner]
        return best_configs(spec, self.backend, self.device, self.fixed, self.top)

    def _plan(self, case: Case, config: Any) -> Plan:
        return plan(**case.phantoms(self.device), **case.options, backend=self.backend, config=config)


def timed_placement(backend: str | None, device: str | None, cases: Sequence[Case]) -> Placement:
    """Where to measure: on the best device, with its best backend that takes any case. Never the emulator."""
    if backend and device:  # if that device is absent, `place` would advise the emulator
        named = find_backend(backend)
        found = [Placement(named, open_device(named, device))]
    else:
        found = [place(backend)] if backend else placements(device)
    rivals = [one for one in found if one.device.name == found[0].device.name]
    placement = next((one for one in rivals if len(rivals) > 1 and _takes_any(one, cases)), found[0])
    if placement.device.emulated:
        why = f" ({placement.absence})" if placement.absence else ""
        raise Unsupported(
            f"{placement.backend.name} would be emulated{why}, and emulated time says nothing of speed; "
            "`gemm run` checks its results without the hardware"
        )
    return placement


def _takes_any(placement: Placement, cases: Sequence[Case]) -> bool:
    backend, device = placement.backend, placement.device
    for case in cases:
        with contextlib.suppress(Unsupported):
            check_declared(spec := Entrant(backend, device).spec(case), backend)
            if not placement.gives_way(spec) and backend.configs(spec, device, {}):
                return True
    return False


@dataclass
class Field:
    """An entrant's plans for one case, in its own order of preference."""

    plans: list[Plan] = field(default_factory=list)
    #: Why its first choice is not among them. There are then no others.
    error: GemmError | None = None
    #: The errors of later choices, which were left out.
    left_out: list[GemmError] = field(default_factory=list)


def _enter(entries: Field, built: Plan | GemmError) -> None:
    if entries.error:
        return
    if isinstance(built, Plan):
        entries.plans.append(built)
    elif entries.plans:
        entries.left_out.append(built)
    else:
        entries.error = built


def _attempt(work: Callable[..., Result], *arguments: object) -> Result | GemmError:
    """A refusal or a failed build concerns one case. Bad input concerns them all, and is raised."""
    try:
        return work(*arguments)
    except (Unsupported, OutOfMemory, DeviceError) as error:
        return error
