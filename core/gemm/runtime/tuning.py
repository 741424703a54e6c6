"""The tuning file: the winners of `gemm tune`, which dispatch prefers to a backend's own choice."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gemm.contract import Backend, Device, cache_folder
from gemm.diagnostics import DataSheet
from gemm.errors import GemmError, InvalidInput
from gemm.formats import spelling
from gemm.runtime.config import OFF, fixed_fields, typed_fields
from gemm.runtime.registry import fingerprint_of
from gemm.spec import Spec

VERSION = 1
#: Names the file, or turns tuning off.
VARIABLE = "GEMM_TUNING_FILE"

#: The file's path, with numbers that change when it does.
Revision = tuple[Path, int, int, int]

_warned: set[Path] = set()


def tuning_path() -> Path | None:
    """Where winners are stored, or None if tuning is turned off."""
    if named := os.environ.get(VARIABLE, "").strip():
        return None if named.lower() in OFF else Path(os.path.expanduser(named))
    return _file_in(cache_folder())


@functools.lru_cache(maxsize=1)
def _file_in(folder: Path) -> Path:
    return folder / "tuning.json"


def revision(device: Device) -> Revision | None:
    """The file as it now is. None if there is none, or if the device is no real card."""
    if device.emulated or isinstance(device, DataSheet):
        return None
    path = tuning_path()
    if path and os.access(path, os.F_OK):  # which is quicker than an exception
        with contextlib.suppress(OSError):
            status = path.stat()
            return path, status.st_ino, status.st_mtime_ns, status.st_size
    return None


def tuned_config(spec: Spec, backend: Backend, device: Device, found: Revision | None) -> Any:
    """The stored winner for this spec, card and kernel source, or None. No fault in the file is an error."""
    if found is None:
        return None
    path = found[0]
    try:
        sources = _winners(*found).get(device.description, {}).get(backend.name)
        if not sources:
            return None
        if (winners := sources.get(fingerprint_of(backend))) is None:
            raise InvalidInput(f"it is for other kernels than {backend.name} now has; run `gemm tune` again")
        if (fields := winners.get(spec_key(spec))) is None:
            return None
        return next(iter(backend.configs(spec, device, typed_fields(fixed_fields(fields), backend))), None)
    except GemmError as error:
        if path not in _warned:
            _warned.add(path)
            warnings.warn(f"ignoring the tuning file {path}: {error}", stacklevel=2)
        return None


def spec_key(spec: Spec) -> str:
    """All of a spec, as text that is the same in every process."""
    words = [
        f"{slot}={operand.dtype}{list(operand.layout.shape)}{list(operand.layout.strides)}"
        f"@{operand.layout.alignment}{spelling(operand.packing.format) if operand.packing else ''}"
        for slot, operand in spec.operands.items()
    ]
    others = (field.name for field in dataclasses.fields(spec) if field.name not in spec.operands)
    words += [f"{name}={value}" for name in others if (value := getattr(spec, name))]
    return " ".join(word.replace(" ", "") for word in words)


@functools.lru_cache(maxsize=1)
def _winners(path: Path, *state: int) -> Mapping[str, Any]:
    """`state` is the rest of a `Revision`, so that a file which has changed is read again."""
    winners: Mapping[str, Any] = read_tuning(path)["winners"]
    return winners


def read_tuning(path: Path) -> dict[str, Any]:
    try:
        if path.exists() and not path.is_file():
            raise InvalidInput("it is not a regular file")
        data = path.read_bytes() if path.exists() else b""
        document = json.loads(data) if data.strip() else {"version": VERSION, "winners": {}}
    except OSError as error:
        raise InvalidInput(f"it cannot be read: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"it is not valid JSON: {error}") from None
    if isinstance(document, dict) and document.get("version", VERSION) != VERSION:
        raise InvalidInput(f"it has version {document['version']!r}, and this gemm reads version {VERSION}")
    # Card, backend, kernel source, spec, and the fields of a configuration.
    if not isinstance(document, dict) or not _is_nested(document.get("winners"), 5):
        raise InvalidInput("it does not have the form of a tuning file")
    return document


def _is_nested(value: object, depth: int) -> bool:
    return depth == 0 or (isinstance(value, dict) and all(_is_nested(v, depth - 1) for v in value.values()))
