"""What the suite asks of a worker. Each request yields its replies."""

from __future__ import annotations

import contextlib
import functools
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib.metadata import entry_points

import gemm
from gemm.cli.kit import Placement, place
from gemm.contract import Backend, Device, Evidence
from gemm.runtime.config import fixed_fields, typed_fields
from gemm.verification.example import variants_on
from gemm_conformance import quantizers
from gemm_conformance.case import Case
from gemm_conformance.catalogue import catalogue
from gemm_conformance.catalogue.scope import Scope
from gemm_conformance.certificate import Failure, Level, Outcome, Subject
from gemm_conformance.examination import choose, examine
from gemm_conformance.worker import Target, Worker

#: Stands for the listing of the cases, should the backend fail during it.
LISTING = Case("variants", 8192, 8192, 8192, gemm.DType.bf16, procedure="plan", about="listing")

_RACE_SECONDS = 120


def describe(target: Target) -> Iterator[Subject]:
    placement = _placed(target)
    backend, device = placement.backend, placement.device
    yield Subject(
        backend=backend.name,
        plugin_version=_plugin_version(backend),
        source_hash=backend.fingerprint(),
        device=device.name,
        device_description=device.description,
        driver=device.driver,
        evidence=_evidence(backend, device),
        variants=tuple(variant.name for variant in variants_on(backend, device)),
        notice=placement.notice,
    )


def warm_up(target: Target) -> Iterator[None]:
    """Open the device, and reply nothing."""
    with contextlib.suppress(gemm.GemmError):
        _placed(target)
    yield from ()


def list_cases(target: Target, level: Level) -> Iterator[tuple[list[Case], list[Outcome]]]:
    placement = _placed(target)
    yield catalogue(placement.backend, placement.device, level)


def check_names(target: Target, case: Case) -> Iterator[None]:
    """A field or an example that was mistyped in a case is bad input, and no fault of the backend."""
    placement = _placed(target)
    typed_fields(fixed_fields(case.config), placement.backend)
    if case.procedure == "quantize":
        quantizers.job_of(case, placement.backend, placement.device)
    yield None


def examine_all(target: Target, cases: Sequence[Case], threads: int) -> Iterator[Outcome]:
    """Run each case in turn, while spare threads compile the kernels of those to come."""
    placement = _placed(target)
    scope = Scope(placement.backend, placement.device, "quick")

    def prepare(case: Case) -> None:
        with contextlib.suppress(Exception):  # running the case meets the same error, and reports it
            if not case.routing:
                choose(case, scope)

    # The first case of each kind goes ahead, as it is the likeliest to need a new kernel.
    firsts = {kernel_key(case): case for case in reversed(cases)}
    ahead = sorted(cases, key=lambda case: firsts[kernel_key(case)] is not case) if threads > 1 else ()
    # Twice the cores: the other workers are not all compiling at once.
    with ThreadPoolExecutor(2 * threads) as compilers:
        pending = {case: compilers.submit(prepare, case) for case in dict.fromkeys(ahead)}
        for case in cases:
            # A case has a time limit, so it waits for no work but its own.
            for waited in [*pending] if needs_quiet(case) else [case]:
                if (future := pending.pop(waited, None)) and not future.cancel():
                    future.result()
            yield _race(target, case) if case.procedure == "processes" else examine(case, scope)


def kernel_key(case: Case) -> tuple[object, ...]:
    """Cases with equal keys probably run the same compiled kernel."""
    types = (case.dtype, case.dtype_b, case.output, case.precision, case.fp32_addends)
    epilogue = (bool(case.c), case.bias, case.activation, bool(case.scale_a), bool(case.scale_b))
    mainloop = (case.scale_a == "block", bool(case.offsets), case.groups_along_k, bool(case.gathered_from))
    return case.variant, case.config, *types, case.a[0], case.b[0], *epilogue, *mainloop


def needs_quiet(case: Case) -> bool:
    """A driver may forbid other threads to load code while a stream is being captured."""
    return case.procedure == "replay"


@functools.cache
def _placed(target: Target) -> Placement:
    return place(target.backend, target.device)


def _evidence(backend: Backend, device: Device) -> Evidence:
    if device.emulated:
        return "emulated"
    return "hardware" if backend.is_native(device) else "other hardware"


def _plugin_version(backend: Backend) -> str:
    package = type(backend).__module__.partition(".")[0]
    owners = (p.dist for p in entry_points(group="gemm") if p.module.partition(".")[0] == package)
    return next((f"{owner.name} {owner.version}" for owner in owners if owner), "")


def _race(target: Target, case: Case) -> Outcome:
    """Several processes run the case at once, with one empty kernel cache between them."""
    with tempfile.TemporaryDirectory() as cache, contextlib.ExitStack() as running:
        workers = [Worker({"GEMM_CACHE_DIR": cache, "OMP_NUM_THREADS": "1"}) for _ in range(case.count)]
        for worker in workers:
            running.callback(worker.stop)
            worker.send(describe, target)
        try:
            for worker in workers:  # all are ready before any starts
                worker.receive(_RACE_SECONDS)
            for worker in workers:
                worker.send(examine_all, target, [replace(case, procedure="once", count=1)], 1)
            outcomes: list[Outcome] = [worker.receive(_RACE_SECONDS) for worker in workers]
        except Failure as failure:
            return Outcome(case, "failed", failure.fault, str(failure))
        except gemm.GemmError as error:  # a card may admit few processes
            return Outcome(case, "skipped", detail=f"{case.count} processes cannot share the device: {error}")
    return replace(max(outcomes, key=lambda outcome: outcome.status == "failed"), case=case)
