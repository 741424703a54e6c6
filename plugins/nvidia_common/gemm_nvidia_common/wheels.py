"""Finding the files that NVIDIA's wheels install."""

from __future__ import annotations

import importlib.util
from pathlib import Path


def wheel_files(*patterns: str) -> list[Path]:
    """The patterns are relative to the namespace package `nvidia`."""
    package = importlib.util.find_spec("nvidia")
    roots = (package and package.submodule_search_locations) or ()
    return [path for root in roots for pattern in patterns for path in Path(root).glob(pattern)]
