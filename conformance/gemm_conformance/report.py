"""A certificate, for people."""

from __future__ import annotations

import collections
import re
import shlex
import textwrap

from gemm.cli.kit import table
from gemm_conformance.certificate import Certificate, Outcome, Subject, tally, verdict
from gemm_conformance.clauses import CLAUSES

_MOST_REASONS = 8


def summary(certificate: Certificate) -> str:
    subject, totals = certificate.subject, tally(certificate.outcomes)
    rows: list[list[object]] = [["clause", "", *totals]]
    for name, outcomes in certificate.clauses.items():
        status = verdict(outcomes)
        counts = (count or "" for count in tally(outcomes).values())
        rows.append([name, status.upper() if status == "failed" else status, *counts])
    parts = [
        f"{subject.backend} on {subject.device} ({subject.device_description}), level {certificate.level}",
        table(rows, right=range(2, 6)),
        _reasons(certificate),
        *(failure_text(outcome, subject) for outcome in certificate.smallest.values()),
        _conclusion(certificate),
    ]
    return "\n\n".join(part for part in parts if part)


def failure_text(outcome: Outcome, subject: Subject) -> str:
    """What failed, where the errors lie, and a command that shows it again."""
    case, where = outcome.case, ["--backend", subject.backend, "--device", subject.device]
    command = ["gemm", "conform", *where, "--case", str(case)]
    lines = [f"{outcome.fault}: {outcome.detail}"]
    if outcome.kernel:
        lines.append(f"kernel: {outcome.kernel}; variants: {', '.join(outcome.variants) or 'none'}")
    lines.append(f"rerun: {shlex.join(command)}")
    return f"FAILED {case.clause}: {CLAUSES[case.clause]}\n" + textwrap.indent("\n".join(lines), "  ")


def _reasons(certificate: Certificate) -> str:
    """The commonest reasons for not running a case. Those that differ only in their numbers count as one."""
    groups = collections.defaultdict(list)
    for outcome in certificate.outcomes:
        if outcome.status in ("refused", "skipped"):
            groups[outcome.status, re.sub(r"-?\d[\d,]*", "", outcome.detail)].append(outcome)
    ranked = sorted(groups.values(), key=len, reverse=True)
    lines = [f"{len(group)} {group[0].status}: {group[0].detail}" for group in ranked[:_MOST_REASONS]]
    if rest := sum(map(len, ranked[_MOST_REASONS:])):
        lines.append(f"{rest} for other reasons, which --report and --json list")
    if empty := [name for name, outcomes in certificate.clauses.items() if not outcomes]:
        lines.append(f"no case applies to this backend at this level: {', '.join(empty)}")
    return "\n".join(lines)


def _conclusion(certificate: Certificate) -> str:
    subject, totals, reached = certificate.subject, tally(certificate.outcomes), certificate.reached
    counts = ", ".join(f"{count:,} {status}" for status, count in totals.items() if count) or "no cases"
    if certificate.complete and reached:
        counts += f"; {sum(map(bool, reached.values()))} of {len(reached)} variants reached"
    if totals["failed"]:
        word = "FAILS"
    elif not certificate.passed:
        word = "was not tested"
    else:
        word = "conforms" if certificate.complete else "passes this part of the suite"
    return f"{subject.backend} {word} ({counts}). Evidence: {subject.evidence}."
