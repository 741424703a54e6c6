"""The caller's side of a self-check: telling a backend's fault from a check that could not run."""

from __future__ import annotations

import contextlib
import signal
from dataclasses import dataclass
from typing import Literal

from gemm.contract import progress
from gemm.errors import GemmError
from gemm.plumbing.worker import Worker, WorkerLost

#: Turns the check off.
VARIABLE = "GEMM_SELF_CHECK"
#: It goes by name, since only the child needs to import it.
_EXAMINE = "gemm.verification.self_check:examine"

#: For starting, and for compiling one kernel. Running out of it shows only that the machine is slow.
HOST_SECONDS = 120.0
#: For one product, which takes a millisecond. A kernel's bounded wait traps before this.
RUN_SECONDS = 30.0

#: These come from outside: from the user, a scheduler, or a system that is short of memory.
_STOPPED = {-getattr(signal, name, 1) for name in ("SIGKILL", "SIGTERM", "SIGINT", "SIGHUP")}


@dataclass(frozen=True)
class Finding:
    #: None if the check could not run, which says nothing of the backend.
    passed: bool | None
    detail: str


@dataclass(frozen=True)
class Step:
    """What the child is about to do, and so what a crash or a silence is blamed on."""

    stage: Literal["starting", "building", "running", "verifying"]
    product: str = ""
    done: int = 0
    total: int = 1


def supervise(name: str, reference: str | bytes, fingerprint: str, device: str) -> Finding:
    """Run the check in a child, which finds the backend by `reference`: its name, or its pickle."""
    try:
        worker = Worker({VARIABLE: "off"})
    except OSError as error:
        return Finding(None, f"Python cannot be started: {error.strerror}")
    except RuntimeError as error:  # from 3.12, Python starts no thread while it exits
        return Finding(None, str(error))
    step, report = Step("starting"), progress.get()
    with contextlib.ExitStack() as stack:
        stack.callback(worker.stop)
        if report:
            stack.callback(report, f"checking {name}", 1, 1)
        worker.send(_EXAMINE, reference, fingerprint, device)
        try:
            while True:
                reply = worker.receive(RUN_SECONDS if step.stage == "running" else HOST_SECONDS)
                if isinstance(reply, Finding):
                    return reply
                step = reply
                if report:
                    report(f"checking {name}", step.done, step.total)
        except GemmError as error:
            return Finding(None, str(error))
        except WorkerLost as loss:
            return _blame(step, loss)


def _blame(step: Step, loss: WorkerLost) -> Finding:
    if loss.status is None:
        is_at_fault = step.stage == "running"
    else:
        is_at_fault = step.stage in ("building", "running") and loss.status not in _STOPPED
    doing = f"{step.stage} {step.product}".strip()
    return Finding(False if is_at_fault else None, f"while {doing}, {str(loss).splitlines()[0]}")
