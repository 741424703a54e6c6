"""`make certify`: certify every backend that can run here, and write the table in docs/conformance.md."""

from __future__ import annotations

import argparse
import contextlib
import json
import re
import shutil
import sys
from pathlib import Path
from typing import Any

import gemm
from gemm.cli.kit import progress_bar, say
from gemm.runtime.registry import find_backend
from gemm_conformance.certificate import VERSION, Level, as_json_text, record_text
from gemm_conformance.report import summary
from gemm_conformance.suite import Suite
from gemm_conformance.worker import Target

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "conformance.md"
#: A summary is a certificate less its list of cases, which is 99% of its bytes. Only summaries are committed.
SUMMARIES, WHOLE = ROOT / "docs" / "certificates", ROOT / "build" / "certificates"

_TABLE = re.compile(r"(?<=<!-- make certify: begin -->\n).*?(?=<!-- make certify: end -->)", re.DOTALL)
_HEADINGS = ("Backend", "Device", "Evidence", "Level", "Result", "Passed", "Failed", "Refused", "Skipped")
_ROW = re.compile(r"^\| (`.*) \| `(\w+)`[^|]* \|$", re.MULTILINE)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backends", nargs="*", help="certify only these, and leave the table as it is")
    parser.add_argument("--level", choices=("quick", "full"), default="full", help="quick writes nothing")
    parser.add_argument("--table-only", action="store_true", help="use the certificates that exist")
    options = parser.parse_args()
    try:
        names = {find_backend(name).name for name in options.backends}
    except gemm.GemmError as error:
        parser.error(str(error))
    chosen = [info for info in gemm.backends() if info.name in names or not names]
    passed = options.table_only or certify(chosen, options.level)
    if options.level == "full" and not names:
        try:
            write_table(PAGE, [summarize(path) for path in sorted(SUMMARIES.glob("*.json"))])
        except gemm.GemmError as error:
            parser.error(str(error))
    return 0 if passed else 1


def certify(backends: list[gemm.BackendInfo], level: Level) -> bool:
    passed = True
    for info in backends:
        if info.device is None:
            say(f"{info.name} is not run on hardware: {info.reason}\n")
        passed &= info.backend is not None
        runs: list[tuple[str, Level]] = [(info.device, level)] if info.device else []
        if info.emulates:  # the full level would take hours there
            runs.append(("emulator", "quick"))
        for device, depth in runs:
            with Suite(Target(info.name, device), depth) as suite, progress_bar():
                certificate = suite.certify()
            say(f"{summary(certificate)}\n")
            passed &= certificate.passed
            if level == "full":
                path = SUMMARIES / _file_name(info.name, device, certificate.subject.device_description)
                path.write_text(f"{as_json_text(certificate)}\n", "utf-8")
                summarize(path)
    return passed


def summarize(path: Path) -> dict[str, Any]:
    """A certificate's summary. If the file is a whole one, it is copied to `WHOLE` and then cut down."""
    try:
        record: dict[str, Any] = json.loads(path.read_bytes())
        is_usable = record["version"] == VERSION and record["complete"]
    except (ValueError, KeyError, TypeError):
        raise gemm.InvalidInput(f"{path} is not a certificate") from None
    if not is_usable:
        raise gemm.InvalidInput(f"{path} is a partial certificate, or one of another version")
    if record.pop("cases", None) is not None:
        WHOLE.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, WHOLE)
        path.write_text(f"{record_text(record)}\n", "utf-8")
    return record


def fingerprints() -> dict[str, str]:
    """A backend whose hash takes in a vendor's library has none where that library is absent."""
    found = {}
    for info in gemm.backends():
        with contextlib.suppress(gemm.Unsupported):
            if info.backend:
                found[info.name] = info.backend.fingerprint()
    return found


def write_table(page: Path, summaries: list[dict[str, Any]]) -> None:
    text = page.read_text("utf-8")
    if not (found := _TABLE.search(text)):
        raise gemm.InvalidInput(f"{page} lacks the two comments between which the table goes")
    page.write_text(
        text[: found.start()] + table(summaries, fingerprints(), found[0]) + text[found.end() :], "utf-8"
    )


def table(summaries: list[dict[str, Any]], current_sources: dict[str, str], earlier: str = "") -> str:
    """A row for each summary. One that was made from other sources than today's says so.

    A row of the earlier table stays until a summary has its backend and its kind of evidence.
    """
    rows = [_cells(record) for record in summaries]
    renewed = {(backend, evidence) for backend, _, evidence, *_ in rows}
    for text, source in _ROW.findall(earlier):
        backend, _, evidence, *_ = cells = text.split(" | ")
        if (backend, evidence) not in renewed:
            rows.append([*cells, source])
    lines = [[*_HEADINGS, "Variants reached", "Source"], ["---"] * (len(_HEADINGS) + 2)]
    for *cells, source in sorted(rows):
        current = current_sources.get(cells[0].strip("`"))
        lines.append([*cells, f"`{source[:8]}`{_remark(source, current)}"])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _remark(source: str, current: str | None) -> str:
    if current is None:
        return ", not compared"
    return "" if current.startswith(source) else ", since changed"


def _cells(record: dict[str, Any]) -> list[str]:
    reached = record["variants"].values()
    return [
        f"`{record['backend']}`",
        f"{record['device_description']}; {record['driver']}".replace("|", "\\|"),
        record["evidence"],
        record["level"],
        "conforms" if record["passed"] else "**fails**",
        *(f"{count:,}" for count in record["totals"].values()),
        f"{sum(map(bool, reached))} of {len(reached)}",
        record["source_hash"],
    ]


def _file_name(backend: str, device: str, description: str) -> str:
    place = device if device in ("cpu", "emulator") else description
    return f"{backend}-{'-'.join(re.findall('[a-z0-9]+', place.lower()))}.json"


if __name__ == "__main__":
    sys.exit(main())
