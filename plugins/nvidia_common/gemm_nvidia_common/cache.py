"""Compiled kernels on disk. A cache that fails costs a compilation, and never a result."""

from __future__ import annotations

import functools
import hashlib
import warnings
import zlib
from pathlib import Path
from typing import Any

from gemm.contract import cache_folder

_MAX_BYTES = 2 << 30
_DIGEST_BYTES = 32


def read(key: str, root: Path | None = None) -> bytes | None:
    """The entry, unless it is absent or damaged. The driver may crash on a damaged binary, or run it."""
    try:
        entry = _store(root or cache_folder()).get(key)
    except OSError:
        return None
    if entry is None:
        return None
    digest, payload = bytes(entry[:_DIGEST_BYTES]), bytes(entry[_DIGEST_BYTES:])
    return zlib.decompress(payload) if digest == _digest(key, payload) else None


def write(key: str, entry: bytes, root: Path | None = None) -> None:
    root = root or cache_folder()
    payload = zlib.compress(entry, level=1)
    try:
        _store(root)[key] = _digest(key, payload) + payload
    except OSError as error:
        warnings.warn(
            f"cannot write to the kernel cache at {root} ({error.strerror}), so each process "
            "compiles its own kernels; set GEMM_CACHE_DIR to a writable folder",
            stacklevel=1,
        )


def _digest(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(b"zlib" + key.encode() + payload).digest()


@functools.cache
def _store(root: Path) -> Any:
    """Atomic between processes, and evicts the entries that were least recently read."""
    from cuda.core.utils import FileStreamProgramCache

    return FileStreamProgramCache(root / "kernels", max_size_bytes=_MAX_BYTES)
