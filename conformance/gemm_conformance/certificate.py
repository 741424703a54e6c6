"""What a run of the suite found, and its stored form."""

from __future__ import annotations

import collections
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime, timezone
from importlib.metadata import version
from typing import Any, Literal

from gemm import InvalidInput
from gemm.contract import Evidence
from gemm_conformance.case import Case
from gemm_conformance.clauses import CLAUSES

#: The version of the certificate's JSON.
VERSION = 1

Level = Literal["quick", "full"]
Status = Literal["passed", "failed", "refused", "skipped"]
Fault = Literal["wrong", "memory", "unreached", "dishonest", "error", "crash", "hang"]


@dataclass(frozen=True)
class Outcome:
    case: Case
    status: Status
    fault: Fault | None = None
    detail: str = ""
    kernel: str = ""
    config: str = ""
    variants: tuple[str, ...] = ()
    #: The largest error, as a share of its bound.
    worst: float = 0.0


class Failure(Exception):
    """The backend broke the clause of the case that is running."""

    def __init__(self, fault: Fault, detail: str) -> None:
        super().__init__(detail)
        self.fault = fault


@dataclass(frozen=True)
class Subject:
    """The backend under test, and where it runs."""

    backend: str
    plugin_version: str
    source_hash: str
    device: str
    device_description: str
    driver: str
    evidence: Evidence
    variants: tuple[str, ...]
    #: Why the emulator stands in for the backend's hardware, if nobody asked for it.
    notice: str | None = None


@dataclass(frozen=True)
class Certificate:
    subject: Subject
    level: Level
    outcomes: list[Outcome]
    #: Whether every case of the level was selected. A part of the suite certifies nothing.
    complete: bool
    #: For each failed clause, the smallest failing case that was found.
    smallest: dict[str, Outcome] = field(default_factory=dict)

    @property
    def passed(self) -> bool:
        return verdict(self.outcomes) == "passed"

    @property
    def clauses(self) -> dict[str, list[Outcome]]:
        grouped = {name: [o for o in self.outcomes if o.case.clause == name] for name in CLAUSES}
        return {name: outcomes for name, outcomes in grouped.items() if outcomes or self.complete}

    @property
    def reached(self) -> dict[str, int]:
        """For each declared variant, how many cases ran through it and passed."""
        ran = (o for o in self.outcomes if o.status == "passed" and o.case.procedure != "plan")
        counts = collections.Counter(name for outcome in ran for name in outcome.variants)
        return {name: counts[name] for name in self.subject.variants}


def verdict(outcomes: Iterable[Outcome]) -> Status:
    """One failure fails them all, and nothing passes unless something ran."""
    found = {outcome.status for outcome in outcomes}
    return "failed" if "failed" in found else "passed" if "passed" in found else "skipped"


def tally(outcomes: Iterable[Outcome]) -> dict[str, int]:
    counts = collections.Counter[str](outcome.status for outcome in outcomes)
    return {status: counts[status] for status in ("passed", "failed", "refused", "skipped")}


def parse_level(text: str) -> Level:
    levels: dict[str, Level] = {"quick": "quick", "full": "full"}
    if (level := levels.get(text.strip().lower())) is None:
        raise InvalidInput(f"unknown level {text!r}; a level is quick or full")
    return level


def as_json_text(certificate: Certificate) -> str:
    return record_text(_record(certificate))


def record_text(record: dict[str, Any]) -> str:
    """Each case has a line of its own, so that a certificate can be searched and compared."""
    fields = []
    for name, value in record.items():
        text = json.dumps(value)
        if isinstance(value, list) and value:
            text = "[\n    " + ",\n    ".join(map(json.dumps, value)) + "\n  ]"
        fields.append(f'  "{name}": {text}')
    return "{\n" + ",\n".join(fields) + "\n}"


def _record(certificate: Certificate) -> dict[str, Any]:
    subject = certificate.subject
    return {
        "version": VERSION,
        "passed": certificate.passed,
        "complete": certificate.complete,
        "backend": subject.backend,
        "plugin_version": subject.plugin_version,
        "source_hash": subject.source_hash,
        "gemm_version": version("gemm"),
        "date": datetime.now(timezone.utc).date().isoformat(),
        "device": subject.device,
        "device_description": subject.device_description,
        "driver": subject.driver,
        "evidence": subject.evidence,
        "level": certificate.level,
        "totals": tally(certificate.outcomes),
        "variants": certificate.reached,
        "clauses": {
            name: {"status": verdict(outcomes), **tally(outcomes)}
            for name, outcomes in certificate.clauses.items()
        },
        "smallest_failures": [_outcome_record(outcome) for outcome in certificate.smallest.values()],
        "cases": [_outcome_record(outcome) for outcome in certificate.outcomes],
    }


def _outcome_record(outcome: Outcome) -> dict[str, Any]:
    record = {
        "clause": outcome.case.clause,
        "status": outcome.status,
        "case": str(outcome.case),
        "kernel": outcome.kernel,
        "worst": float(f"{outcome.worst:.3g}"),
        "fault": outcome.fault,
        "detail": outcome.detail,
    }
    if outcome.status == "failed":
        record |= {"config": outcome.config, "variants": list(outcome.variants)}
    return {name: value for name, value in record.items() if value}
