"""The check that a backend passes before its first product on hardware that it has never run on.

It runs in a process of its own. So a faulty kernel cannot spoil the caller's context, and the caller makes no
driver call, which leaves a graph capture intact.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import pickle
import threading
import warnings
from pathlib import Path

from gemm.contract import Backend, Device, cache_folder
from gemm.errors import GemmError, Unsupported
from gemm.plumbing.atomic import atomic_write, locked
from gemm.runtime.config import OFF
from gemm.runtime.registry import fingerprint_of, registry
from gemm.runtime.supervisor import VARIABLE, Finding, supervise

#: That of the file which holds a verdict.
VERSION = 1
#: That of the check itself. A stored verdict without one is from the first.
EDITION = 2

_UNPROVEN = ("emulated", "other hardware")


class FailedSelfCheck(Unsupported):
    """The backend gave a wrong result, crashed or hung on this device."""


_findings: dict[Path, Finding] = {}
_turn = threading.Lock()


def self_check(backend: Backend, device: Device) -> bool:
    """Run the check if it is pending. False means that it could not run; a failure raises."""
    is_off = os.environ.get(VARIABLE, "").strip().lower() in OFF
    if is_off or device.emulated or backend.evidence not in _UNPROVEN or not backend.is_native(device):
        return True
    subject = {
        "backend": backend.name,
        "source_hash": fingerprint_of(backend),
        "device_description": device.description,
        "driver": device.driver,
    }
    path = cache_folder() / "self-checks" / f"{hashlib.sha256(repr(subject).encode()).hexdigest()[:32]}.json"
    with _turn:
        if path not in _findings:
            _findings[path] = _stored(path, subject) or _examined(backend, device, path, subject)
    finding, where = _findings[path], f"{device.name} ({device.description})"
    if finding.passed is None:
        warnings.warn(
            f"{backend.name} has never run on {where}, and its self-check could not run: {finding.detail}; "
            f"`gemm conform --backend {backend.name}` tests it",
            RuntimeWarning,
            stacklevel=1,
        )
    elif not finding.passed:
        raise FailedSelfCheck(
            f"{backend.name} failed its self-check on {where}: {finding.detail}; "
            f"`gemm conform --backend {backend.name}` examines it, and deleting {path} repeats the check"
        )
    return bool(finding.passed)


def _examined(backend: Backend, device: Device, path: Path, subject: dict[str, str]) -> Finding:
    """Of many processes that start together, one runs the check and the rest read its verdict."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # with no cache to write to, each process checks for itself
            stack.enter_context(locked(path))
        if stored := _stored(path, subject):
            return stored
        finding = _run_check(backend, device)
        if finding.passed is not None:
            record = {"version": VERSION, "edition": EDITION, **subject, **vars(finding)}
            with contextlib.suppress(GemmError), atomic_write(path) as file:
                file.write(json.dumps(record, indent=1).encode() + b"\n")
        return finding


def _run_check(backend: Backend, device: Device) -> Finding:
    try:
        reference = backend.name if backend in registry().backends else pickle.dumps(backend)
    except Exception:
        return Finding(None, "it is not installed as a plugin, so another process cannot load it")
    return supervise(backend.name, reference, fingerprint_of(backend), device.name)


def _stored(path: Path, subject: dict[str, str]) -> Finding | None:
    """A file that is damaged, or of another version, is no verdict."""
    try:
        record = json.loads(path.read_bytes()) if path.is_file() else {}
        is_about_it = all(record[key] == value for key, value in {"version": VERSION, **subject}.items())
        if is_about_it and isinstance(record["passed"], bool):
            finding = Finding(record["passed"], str(record["detail"]))
            # The first edition passed with variants unbuilt, and failed on any error of the environment.
            is_sure = record.get("edition") == EDITION or not (finding.passed or " raised " in finding.detail)
            return finding if is_sure else None
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        pass
    return None
