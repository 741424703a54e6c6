"""`gemm conform` and `gemm new-plugin`."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Annotated

import typer

from gemm import InvalidInput
from gemm.cli.kit import JsonFlag, atomic_write, check_writable, json_text, note, progress_bar, say


def conform(
    backend: Annotated[str, typer.Option(metavar="NAME", help="The backend to certify.")],
    level: Annotated[
        str,
        typer.Option(metavar="quick|full", help="full adds many sizes, huge offsets and long repetition."),
    ] = "quick",
    device: Annotated[
        str | None, typer.Option(metavar="NAME", help="By default its hardware, or else the emulator.")
    ] = None,
    report: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write the certificate, as JSON.")
    ] = None,
    clause: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Run this clause only. It may be repeated.")
    ] = None,
    case: Annotated[str | None, typer.Option(metavar="TEXT", help="Rerun one case from a report.")] = None,
    jobs: Annotated[int | None, typer.Option(min=1, max=64, metavar="N", help="Worker processes.")] = None,
    timeout: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="How long one case may take before it has hung.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Certify a backend: force each of its kernels through the conformance suite."""
    from gemm_conformance.case import Case
    from gemm_conformance.certificate import as_json_text, parse_level
    from gemm_conformance.report import summary
    from gemm_conformance.suite import Suite
    from gemm_conformance.worker import Target

    if case is not None and clause:
        raise InvalidInput("--case names its own clause; leave --clause off")
    if timeout is not None and not 0 < timeout < math.inf:
        raise InvalidInput(f"--timeout is a positive number of seconds, not {timeout:g}")
    single = None if case is None else Case.parse(case)
    clauses = [name.strip().lower() for names in clause or () for name in names.split(",")]
    if report is not None:
        check_writable(report)

    with Suite(Target(backend, device), parse_level(level), jobs, timeout) as suite, progress_bar():
        if suite.subject.notice:
            note(suite.subject.notice)
        certificate = suite.rerun(single) if single else suite.certify(clauses)
    record = as_json_text(certificate)
    say(record if as_json else summary(certificate))
    if report is not None:
        with atomic_write(report) as file:
            file.write(f"{record}\n".encode())
    if not certificate.passed:
        raise typer.Exit(1 if certificate.smallest else 2)


def new_plugin(
    name: Annotated[str, typer.Argument(help="The new backend's name, such as mychip.")],
    folder: Annotated[
        Path | None, typer.Option(metavar="PATH", help="Where to write it. By default, ./NAME.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Write an installable plugin with a small backend, which conforms as it stands."""
    import shlex

    from gemm_conformance.scaffold import write_plugin

    plugin = write_plugin(name, folder)
    if as_json:
        say(json_text({"version": 1, **vars(plugin)}))
        return
    place = str(plugin.folder) if plugin.folder.is_absolute() else f"./{plugin.folder}"
    say("\n".join(f"wrote {file}" for file in plugin.files))
    say(f"\nNext:\n  pip install -e {shlex.quote(place)}\n  gemm conform --backend {plugin.backend}")
