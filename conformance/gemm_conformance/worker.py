"""The process in which a backend runs, so that its crash or hang costs one case and not the suite."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gemm.plumbing import worker
from gemm.runtime import supervisor
from gemm_conformance.certificate import Failure


@dataclass(frozen=True)
class Target:
    """A backend and a device, by name."""

    backend: str
    device: str | None = None


class Worker(worker.Worker):
    """It skips the self-check, since a backend that fails it is the one that most needs examining."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        super().__init__({**environment, supervisor.VARIABLE: "off"})

    def receive(self, seconds: float) -> Any:
        try:
            return super().receive(seconds)
        except worker.WorkerLost as loss:
            raise Failure("hang" if loss.status is None else "crash", str(loss)) from None
