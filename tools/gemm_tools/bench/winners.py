"""Adding winners to the tuning file."""

from __future__ import annotations

import contextlib
import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gemm import InvalidInput
from gemm.cli.kit import atomic_write, check_writable
from gemm.contract import Backend, Device
from gemm.plumbing.atomic import locked
from gemm.runtime.registry import fingerprint_of
from gemm.runtime.tuning import VARIABLE, read_tuning, spec_key
from gemm.spec import Spec


def store_winner(path: Path, spec: Spec, backend: Backend, device: Device, config: Any) -> None:
    """Add one winner, and keep every other, whichever process wrote it."""
    with _updating(path) as document:
        level = document["winners"]
        for key in (device.description, backend.name, fingerprint_of(backend)):
            level = level.setdefault(key, {})
        level[spec_key(spec)] = dataclasses.asdict(config)


def check_storable(path: Path) -> None:
    """Refuse, before anything is measured, a file that `store_winner` could not add to."""
    with _locked(path):
        _read_to_update(path)
        check_writable(path)


def _read_to_update(path: Path) -> dict[str, Any]:
    try:
        return read_tuning(path)
    except InvalidInput as error:
        raise InvalidInput(
            f"will not overwrite the tuning file {path}: {error}; move it, or name another in {VARIABLE}"
        ) from None


@contextlib.contextmanager
def _updating(path: Path) -> Iterator[dict[str, Any]]:
    with _locked(path):
        document = _read_to_update(path)
        yield document
        with atomic_write(path) as file:
            file.write(json.dumps(document, indent=1).encode() + b"\n")


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    try:
        if path.exists() and not path.is_file():
            raise InvalidInput(f"cannot write the tuning file {path}: it is not a regular file")
        with locked(path):
            yield
    except OSError as error:
        raise InvalidInput(f"cannot write the tuning file {path}: {error.strerror}") from None
