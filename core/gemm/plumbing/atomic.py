"""Writing a file whole or not at all."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from gemm.errors import GemmError, InvalidInput


def check_writable(path: str | Path) -> None:
    """Refuse, before any work is done, a path that `atomic_write` could not write."""
    with _explained(path):
        target = _target(path)
        if not _is_stream(path):
            draft = _draft(target)
            draft.touch(exist_ok=False)
            draft.unlink()


@contextlib.contextmanager
def atomic_write(path: str | Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` when the block ends. After an error, `path` is as it was."""
    with _explained(path):
        target = _target(path)
        if _is_stream(path):
            with open(os.path.expanduser(path), "wb") as stream:
                yield stream
            return
        draft = _draft(target)
        try:
            with draft.open("xb") as file:
                if target.exists():
                    shutil.copymode(target, draft)
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


def locked(path: Path) -> contextlib.AbstractContextManager[object]:
    """Take turns with other processes. The lock is on a file of its own, and ends with its holder."""
    from filelock import FileLock  # slow to import, and most programs lock nothing

    return FileLock(os.path.realpath(path) + ".lock")


def _target(path: str | Path) -> Path:
    """The file itself, so that a link to it stays a link."""
    target = Path(os.path.realpath(os.path.expanduser(path)))
    if target.is_dir() or str(path).endswith(("/", os.sep)):
        raise OSError(errno.EISDIR, "it is a folder; name a file in it")
    if not target.parent.is_dir():
        raise OSError(errno.ENOENT, f"there is no folder {Path(path).parent}")
    if target.exists() and not os.access(target, os.W_OK):
        raise OSError(errno.EACCES, "it is read-only")
    return target


def _is_stream(path: str | Path) -> bool:
    """A pipe, or a device such as /dev/null, is written to and must never be replaced."""
    path = os.path.expanduser(path)
    return os.path.exists(path) and not os.path.isfile(path)


def _draft(target: Path) -> Path:
    return target.with_name(f".gemm-{uuid.uuid4().hex}.tmp")


@contextlib.contextmanager
def _explained(path: str | Path) -> Iterator[None]:
    try:
        yield
    except GemmError:
        raise
    except OSError as error:
        raise InvalidInput(f"cannot write {path}: {error.strerror or error}") from None
