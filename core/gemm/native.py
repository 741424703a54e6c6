"""Native code: a kernel's entry for callers in C++, and building the libraries that hold such code."""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, runtime_checkable

from gemm.contract import Operands, cache_folder
from gemm.errors import InvalidInput, UnfitCompiler
from gemm.plumbing.atomic import atomic_write, locked

__all__ = ["NativeEntry", "NativeRun", "load_library"]

_HEADER = Path(__file__).with_name("native.h")
_OPTIONS = ("-shared", "-fPIC", "-O2", "-fvisibility=hidden")
_DIGEST_BYTES = 32
INSTALL_A_COMPILER = "install g++ or clang++ (on Debian and Ubuntu, apt install g++), or name one in CXX"


@dataclass(frozen=True)
class NativeEntry:
    """The addresses of the C functions that `native.h` describes, and of the context that they are given."""

    run: int
    context: int
    #: 0 if the device has no parts.
    share: int = 0
    #: Whatever owns the memory of the context. The caller keeps it for as long as it uses the entry.
    owner: object = None


@runtime_checkable
class NativeRun(Protocol):
    """A `Kernel.run` that offers a native entry. A caller in C++ calls any other through Python."""

    def __call__(self, operands: Operands, stream: int) -> None: ...

    def native_entry(self) -> NativeEntry: ...


def load_library(source: Path, options: Sequence[str] = ("-std=c++17",), version: str = "") -> ctypes.CDLL:
    """Load a C++ source file as a library, which is built unless the cache has it. Raises `UnfitCompiler`.

    The source may include <gemm/native.h>, and the headers in its own folder.

    Args:
        options: For the compiler. Those that name a folder are no part of the key, so a cache can be moved.
        version: Stands in the key for whatever else it is built against.
    """
    path = _path(source, options, version)
    if not _is_whole(path):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with locked(path):  # the other ranks of a job wait here, and then find it built
                if not _is_whole(path):
                    _build(source, options, path)
        except (OSError, InvalidInput) as error:
            warnings.warn(
                f"cannot keep {source.name} built in the cache ({error}), so each process builds it; "
                "set GEMM_CACHE_DIR to a writable folder",
                stacklevel=1,
            )
            with tempfile.TemporaryDirectory() as folder:
                return _load(_build(source, options, Path(folder, path.name)))
    return _load(path)


def _path(source: Path, options: Sequence[str], version: str) -> Path:
    """The compiler is no part of the key either, so an image whose cache is warm needs none."""
    texts = [file.read_bytes() for file in (source, _HEADER, *sorted(source.parent.glob("*.h")))]
    flags = [option for option in (*_OPTIONS, *options) if not option.startswith(("-I", "-L"))]
    key = repr((texts, flags, version, sys.platform, platform.machine(), platform.libc_ver()))
    return cache_folder() / "native" / f"{source.stem}-{hashlib.sha256(key.encode()).hexdigest()[:32]}.so"


def _is_whole(path: Path) -> bool:
    """A library ends with its own checksum, which the loader ignores. A damaged one would crash it."""
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        return hashlib.sha256(stored[:-_DIGEST_BYTES]).digest() == stored[-_DIGEST_BYTES:]
    return False


def compiler() -> list[str]:
    """The command that compiles C++."""
    if sys.platform == "win32":
        raise UnfitCompiler("gemm's native code is not built on Windows", "use WSL")
    named = shlex.split(os.environ.get("CXX", ""))
    for command in [named] if named else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    cause = f"there is no {named[0]}, which CXX names" if named else "no C++ compiler is installed"
    raise UnfitCompiler(cause, INSTALL_A_COMPILER)


def _build(source: Path, options: Sequence[str], path: Path) -> Path:
    command = compiler()
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, path.name)
        arguments = [*_OPTIONS, f"-I{_HEADER.parents[1]}", str(source), *options, "-o", str(built)]
        done = subprocess.run([*command, *arguments], capture_output=True, text=True, errors="replace")
        if done.returncode or not built.exists():
            errors = [line for line in done.stderr.splitlines() if "error" in line]
            detail = errors[0] if errors else done.stderr.strip() or f"status {done.returncode}"
            raise UnfitCompiler(f"{command[0]} could not build {source.name} ({detail})", INSTALL_A_COMPILER)
        content = built.read_bytes()
    with atomic_write(path) as file:
        file.write(content + hashlib.sha256(content).digest())
    return path


def _load(path: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        cure = (
            "delete it, and set CXX to the system's compiler and GEMM_CACHE_DIR to a folder that may run code"
        )
        raise UnfitCompiler(f"cannot load {error}", cure) from None
