"""Writing a new plugin from the template."""

from __future__ import annotations

import importlib.util
import os
import re
import string
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

import gemm

_LONGEST_NAME = 40


@dataclass(frozen=True)
class Plugin:
    backend: str
    folder: Path
    files: list[Path]


def write_plugin(name: str, folder: Path | None = None) -> Plugin:
    """Write the package into `folder`, which must be new or empty."""
    backend = _backend_name(name)
    fields = {
        "backend": backend,
        "package": f"gemm_{backend}",
        "distribution": f"gemm-{backend.replace('_', '-')}",
        "class_name": f"{backend.title().replace('_', '')}Backend",
    }
    folder = Path(os.path.expanduser(folder or name.strip()))
    templates = {
        folder / "pyproject.toml": "pyproject.toml",
        folder / "README.md": "README.md",
        folder / fields["package"] / "__init__.py": "backend.py",
    }
    try:
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise gemm.InvalidInput(f"{folder} exists already; remove it, or name another with --folder")
        for path, template in templates.items():
            source = resources.files("gemm_conformance") / "template" / f"{template}.template"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(string.Template(source.read_text("utf-8")).substitute(fields), "utf-8")
    except OSError as error:
        raise gemm.InvalidInput(f"cannot write {folder}: {error.strerror or error}") from None
    return Plugin(backend, folder, list(templates))


def _backend_name(name: str) -> str:
    backend = name.strip().lower().replace("-", "_")
    if not re.fullmatch(r"[a-z][a-z0-9]*(_[a-z0-9]+)*", backend) or len(backend) > _LONGEST_NAME:
        raise gemm.InvalidInput(
            f"{name!r} cannot name a backend: use up to {_LONGEST_NAME} letters and digits, starting with a "
            "letter, with - or _ between words; --folder says where to write it"
        )
    taken = {
        spelling.lower().replace("_", "").replace("-", "")
        for info in gemm.backends()
        for spelling in (info.name, info.plugin, *(info.backend.aliases if info.backend else ()))
    }
    if backend.replace("_", "") in taken or importlib.util.find_spec(f"gemm_{backend}"):
        raise gemm.InvalidInput(
            f"the name {backend} is taken by an installed backend or package; pick another"
        )
    return backend
