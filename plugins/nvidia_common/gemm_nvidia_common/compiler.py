"""Compiling kernels with NVRTC. This needs no GPU and no driver."""

from __future__ import annotations

import functools
import hashlib
import os
import re
import threading
import weakref
from dataclasses import dataclass, field, replace
from pathlib import Path

from gemm import DeviceError
from gemm_kit import HEADERS, Program, cache
from gemm_nvidia_common import nvrtc
from gemm_nvidia_common.nvrtc_library import chosen, require_loadable

#: NVIDIA's shared headers. Every kernel can include them, the kit's, and those beside its own source.
KERNELS = Path(__file__).parent / "kernels"

# Diagnostic 128 is "loop is not reachable", which templates give rise to. There is no --pch: a precompiled
# header keeps the first kernel's parameters.cuh, so every later kernel would come out as the first.
_OPTIONS = (
    "--std=c++20",
    "--device-as-default-execution-space",
    "--minimal",
    "--no-source-include",
    "--diag-suppress=128",
    "--pre-include=parameters.cuh",
    "--ptxas-options=-v",
)


@dataclass(frozen=True)
class Binary:
    cubin: bytes
    #: What ptxas said, with its report of registers and spills.
    log: str

    @property
    def faults(self) -> list[str]:
        """Lines of the log that mean a slow kernel: a spill, a stack frame, or serialised wgmma (C75xx)."""
        pattern = r"C75\d\d|\b[1-9]\d* bytes (stack frame|spill)"
        return [line.strip() for line in self.log.splitlines() if re.search(pattern, line)]


@dataclass(frozen=True)
class _Sources:
    #: By the name that includes them.
    files: dict[str, bytes]
    digest: str


@dataclass
class _Turn:
    """Shared by the threads that want one kernel at the same time. The first fills in the entry."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    entry: bytes | None = None


#: By process and key, since a forked child has none of the threads that hold its parent's locks.
_turns: weakref.WeakValueDictionary[tuple[int, str], _Turn] = weakref.WeakValueDictionary()


def idle_program(target: str) -> Program:
    """The kernel with which a card is asked how many clusters it runs."""
    return Program(KERNELS / "idle.cu", "gemm_idle", target)


@functools.lru_cache(maxsize=256)
def compile_ptx(program: Program) -> str:
    """The PTX that `compile_cubin` assembles, with line information."""
    return _cached(as_ptx(program))[0].rstrip(b"\0").decode()


def as_ptx(program: Program) -> Program:
    """The same program for a virtual architecture, which compiles to PTX."""
    return replace(program, target=program.target.replace("sm_", "compute_"))


def compile_cubin(program: Program) -> Binary:
    """A binary that this machine's driver, if it has one, can load.

    An error in the source raises `DeviceError`, and a fault of the installation `Unsupported`.
    """
    require_loadable()
    return assemble(program)


def assemble(program: Program) -> Binary:
    """A binary to read, whatever the driver."""
    return Binary(*_cached(program))


def is_cached(program: Program) -> bool:
    return os.path.exists(cache.path_of(cache_key(program)))


def cache_key(program: Program) -> str:
    """It holds no path, so a cache can be moved to another machine."""
    digest = _sources(program.source.parent, *program.includes).digest
    identity = (nvrtc.version(), _options(program), program.target, program.source.name, digest)
    return hashlib.sha256((repr(identity) + program.prelude).encode()).hexdigest()


def _options(program: Program) -> tuple[str, ...]:
    """Line information changes no instruction, and makes a cubin three times as large and slow to read."""
    has_lines = program.target.startswith("compute_") or os.environ.get("GEMM_LINE_INFO")
    return (*_OPTIONS, "--generate-line-info") if has_lines else _OPTIONS


@functools.cache
def _sources(*folders: Path) -> _Sources:
    """The kernel files. A later folder's file hides an earlier one's.

    They are read once, so a hash and a build always agree.
    """
    files = {
        path.relative_to(root).as_posix(): path.read_bytes()
        for root in (HEADERS, KERNELS, *folders)
        for pattern in ("*.cu", "*.cuh", "*/*.cuh", "*.mu", "*.muh", "*.h")
        for path in root.glob(pattern)
    }
    return _Sources(files, hashlib.sha256(repr(sorted(files.items())).encode()).hexdigest())


def _cached(program: Program) -> tuple[bytes, str]:
    key = cache_key(program)
    turn = _turns.setdefault((os.getpid(), key), _Turn())
    with turn.lock:
        turn.entry = turn.entry or cache.read(key)
        if turn.entry is None:
            code, log = _compile(program)
            turn.entry = log.encode() + b"\0" + code
            cache.write(key, turn.entry)
    log_bytes, _, code = turn.entry.partition(b"\0")
    return code, log_bytes.decode()


def _compile(program: Program) -> tuple[bytes, str]:
    files = _sources(program.source.parent, *program.includes).files
    if program.source.name not in files:
        raise DeviceError(f"there is no kernel source at {program.source}")
    files = {**files, "parameters.cuh": program.prelude.encode()}
    try:
        return nvrtc.compile_source(program.source.name, files, program.target, _options(program))
    except nvrtc.CompileError as error:
        raise DeviceError(f"{program.entry} does not compile with {chosen()}:\n{error}") from None
