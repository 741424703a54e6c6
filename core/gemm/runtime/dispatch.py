"""Choosing a backend and a configuration for a problem, with the reasons for passing over the others."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from gemm.contract import Backend, Capabilities, Device, Format, Kernel, NoConfig
from gemm.dtypes import DType
from gemm.errors import GemmError, UnfitCompiler, Unsupported
from gemm.formats import PACKED
from gemm.packing import Packing
from gemm.runtime import tuning
from gemm.runtime.config import Fixed, typed_fields
from gemm.runtime.problem import Problem
from gemm.runtime.registry import find_backend, open_device, registry
from gemm.runtime.self_check import FailedSelfCheck, self_check
from gemm.spec import INT32_TERMS, Spec

#: How many kinds of call keep their plans, and how many specs their kernels.
CACHED_PLANS = 4096
#: Stands for any type that is not packed.
DENSE = "dense"

_NOTHING = Kernel("nothing", lambda operands, stream: None)


@dataclass
class Offer:
    """What a backend would run on a device. Making one builds nothing, so the device may be a data sheet."""

    backend: Backend
    device: Device
    spec: Spec
    #: Best first.
    configs: list[Any]
    #: The fields that the caller fixed, or None for a `Plan`, whose kernel is never chosen again.
    fixed: Fixed | None
    is_tuned: bool = False
    kernel: Kernel | None = None

    def build(self) -> Kernel:
        self.kernel = self.kernel or self.backend.build(self.spec, self.configs[0], self.device)
        return self.kernel


@dataclass(frozen=True)
class Refusal:
    backend: Backend
    error: Unsupported

    def __post_init__(self) -> None:
        """A traceback would keep the caller's variables, its tensors among them, until the collector runs."""
        self.error.__traceback__ = self.error.__cause__ = self.error.__context__ = None


def survey(
    problem: Problem,
    backends: Iterable[Backend],
    device: Device | str | None,
    fixed: Fixed,
    count: int = 1,
    is_proven: Callable[[Backend, Device], bool] | None = None,
) -> Iterator[Offer | Refusal]:
    """Ask each backend in turn for its best `count` configurations. With no device, each takes its own.

    `is_proven` may refuse a backend before it plans anything. One that it cannot vouch for is asked last, as
    is one that gives way.
    """
    check_sums_fit(problem.spec)
    queue = [(backend, None if problem.is_empty else is_proven, True) for backend in backends]
    for backend, check, is_first_turn in queue:  # which grows, as backends are sent to its end
        try:
            check_declared(problem.spec, backend)
            opened = open_device(backend, device) if isinstance(device, str | None) else device
            if is_first_turn and backend.gives_way(problem.spec, opened):
                queue.append((backend, check, False))
            elif check and not check(backend, opened):
                queue.append((backend, None, False))
            else:
                yield offer(problem, backend, opened, fixed, count)
        except Unsupported as error:
            yield Refusal(backend, error)


def offer(problem: Problem, backend: Backend, device: Device, fixed: Fixed, count: int = 1) -> Offer:
    spec = problem.in_order_of(backend, device).limited_to(backend.capabilities.batch_axes).spec
    if problem.is_empty:
        typed_fields(fixed, backend)  # a misspelled field is refused whatever the size
        return Offer(backend, device, spec, [NoConfig()], fixed, kernel=_NOTHING)
    revision = None if fixed else tuning.revision(device)
    return _offer(spec, backend, device, fixed, count, revision)  # type: ignore[arg-type]  # protocols declare no hash


@functools.lru_cache(maxsize=CACHED_PLANS)
def _offer(
    spec: Spec, backend: Backend, device: Device, fixed: Fixed, count: int, revision: tuning.Revision | None
) -> Offer:
    """Calls that fold into one spec share its kernel, and so does one that `warm` has foreseen."""
    winner = tuning.tuned_config(spec, backend, device, revision)
    if winner is None:
        return Offer(backend, device, spec, best_configs(spec, backend, device, fixed, count), fixed)
    others = best_configs(spec, backend, device, fixed, count) if count > 1 else []
    return Offer(backend, device, spec, [winner, *(x for x in others if x != winner)], fixed, is_tuned=True)


def choose_named(problem: Problem, backend: Backend, device: str, fixed: Fixed) -> Offer:
    """That backend's offer, built. It runs even if its self-check could not."""
    check_sums_fit(problem.spec)
    check_declared(problem.spec, backend)  # which holds on any machine, and so is said first
    opened = _open_named(backend, device)
    if not problem.is_empty:
        self_check(backend, opened)
    answer = offer(problem, backend, opened, fixed)
    answer.build()
    return answer


def choose_best(problem: Problem, device: str, fixed: Fixed) -> Offer:
    """The first offer that can be built. A backend that should have run is not passed over in silence."""
    refusals: list[Refusal] = []
    for answer in survey(problem, automatic_backends(device, fixed), device, fixed, is_proven=self_check):
        if isinstance(answer, Refusal):
            refusals.append(answer)
            continue
        try:
            answer.build()
        except Unsupported as error:
            refusals.append(Refusal(answer.backend, error))
            continue
        for refusal in refusals:
            if isinstance(refusal.error, FailedSelfCheck | UnfitCompiler):
                message = f"passing over backend {refusal.backend.name}: {refusal.error}"
                warnings.warn(message, RuntimeWarning, stacklevel=1)
        return answer
    reasons = [str(refusal.error) for refusal in refusals]
    why = "; ".join(reasons + registry().failures) or where_backends_run()
    raise Unsupported(f"no backend can run this product on {device}: {why}")


def automatic_backends(device: str, fixed: Fixed = ()) -> list[Backend]:
    """The backends that may be chosen for a device, best first. A config is for those with its fields."""
    kind = device.partition(":")[0]
    eligible = [b for b in registry().backends if b.priority is not None and kind in b.device_kinds]
    if names := {name for name, _ in fixed}:
        fitting = [b for b in eligible if names <= {x.name for x in dataclasses.fields(b.config_type)}]
        eligible = fitting or eligible  # if none has them, the best says which fields there are
    return sorted(eligible, key=lambda backend: -(backend.priority or 0))


def packing_on(device: str, packing: Packing, backend: str | Backend | None = None, a: str = "") -> Packing:
    """In the order of that backend, or else of the device's best that takes the format, or the public one.

    `a` is the type or format that the matrix will meet, or `DENSE`, if that is known.
    """
    public = packing.public
    for each in automatic_backends(device) if backend is None else [find_backend(backend)]:
        if _takes(each.capabilities, packing.format, a):
            with contextlib.suppress(Unsupported):  # a product will say why it cannot run there
                opened = open_device(each, device)
                if _takes(each.capabilities_on(opened), packing.format, a):
                    return public.in_order(each.plane_orders(public, opened))
    return public


def _takes(capabilities: Capabilities, format: Format, a: str) -> bool:
    pairs = [pair for pair in capabilities.packed if format.name in pair]
    if a == DENSE:
        pairs = [pair for pair in pairs if not PACKED.keys() >= set(pair)]
    elif a:
        pairs = [pair for pair in pairs if pair == (a, format.name)]
    return bool(pairs) and set(format.traits) <= set(capabilities.features)


def borrowed_device(name: str) -> Device:
    """The device of that name. The core has none of its own, so it borrows the best backend's."""
    refusals = []
    for backend in automatic_backends(name):
        try:
            return open_device(backend, name)
        except GemmError as refusal:
            refusals.append(str(refusal))
    why = "; ".join(dict.fromkeys(refusals)) or where_backends_run()
    raise Unsupported(f"no backend runs on {name}: {why}")


def where_backends_run() -> str:
    """For the refusal of a device that has no backend."""
    kinds = sorted({kind for backend in registry().backends for kind in backend.device_kinds})
    return f"the installed backends run on {', '.join(kinds) or 'nothing'}; `gemm backends` lists them"


def check_sums_fit(spec: Spec) -> None:
    if spec.d.dtype is DType.int32 and spec.k > INT32_TERMS:
        raise Unsupported(
            f"an int32 output could overflow at K = {spec.k:,}, which is above {INT32_TERMS:,}; "
            'pass out_dtype="int64", or a floating type'
        )


def check_declared(spec: Spec, backend: Backend) -> None:
    """Refuse whatever the backend has not declared, so that it can never ignore a feature."""
    if lack := backend.capabilities.lack(spec):
        able = [
            b.name for b in registry().backends if b.priority is not None and not b.capabilities.lack(spec)
        ]
        raise Unsupported(f"{backend.name} {lack}" + (f"; backend {' or '.join(able)} does" if able else ""))


def best_configs(spec: Spec, backend: Backend, device: Device, fixed: Fixed, count: int | None) -> list[Any]:
    """The backend's first `count` configurations, or all of them. There is at least one."""
    fields = typed_fields(fixed, backend)
    configs = list(backend.configs(spec, device, fields)[:count])
    if not configs:
        raise Unsupported(f"{backend.name} has no configuration for this product")
    if ignored := [name for name, value in fields.items() if getattr(configs[0], name) != value]:
        raise GemmError(f"backend {backend.name} ignored the config fields {', '.join(ignored)}")
    return configs


def _open_named(backend: Backend, device: str) -> Device:
    try:
        return open_device(backend, device)
    except Unsupported as refusal:
        if "emulator" not in backend.device_kinds or device == "emulator":
            raise
        advice = 'to emulate it on the CPU, pass host arrays and device="emulator"'
        raise Unsupported(f"{refusal}; {advice}") from None
