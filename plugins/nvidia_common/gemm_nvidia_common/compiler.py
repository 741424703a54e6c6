"""Compiling kernels with NVRTC. This needs no GPU and no driver."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gemm import DeviceError, Unsupported
from gemm_nvidia_common import cache
from gemm_nvidia_common.wheels import wheel_files

#: The shared headers. Every kernel can include them, and those beside its own source.
KERNELS = Path(__file__).parent / "kernels"

#: 12.8 serialises the wgmmas.
_OLDEST_NVRTC = (12, 9)

# Diagnostic 128 is "loop is not reachable", which templates give rise to.
_OPTIONS = (
    "--std=c++20",
    "--device-as-default-execution-space",
    "--generate-line-info",
    "--no-source-include",
    "--diag-suppress=128",
)


@dataclass(frozen=True)
class Program:
    """One kernel: a source file, and the macros that specialise it."""

    source: Path
    #: The name of an `extern "C"` kernel. The source also sees it as the macro GEMM_KERNEL.
    entry: str
    #: Such as "sm_90a".
    target: str
    parameters: tuple[tuple[str, str], ...] = ()
    #: Further folders whose files it can include.
    includes: tuple[Path, ...] = ()

    @property
    def prelude(self) -> str:
        """The macros, as source."""
        macros = (("GEMM_KERNEL", self.entry), *self.parameters)
        return "".join(f"#define {name} {value}\n" for name, value in macros)

    @classmethod
    def of(cls, source: Path, entry: str, target: str, parameters: Mapping[str, object]) -> Program:
        texts = {k: str(v).lower() if isinstance(v, bool) else str(v) for k, v in parameters.items()}
        return cls(source, entry, target, tuple(sorted(texts.items())))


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


@functools.lru_cache(maxsize=256)
def compile_ptx(program: Program) -> str:
    """The PTX that `compile_cubin` assembles."""
    return _cached(program, assemble=False)[0].rstrip(b"\0").decode()


def compile_cubin(program: Program) -> Binary:
    return Binary(*_cached(program, assemble=True))


def nvrtc_version() -> tuple[int, int]:
    _, major, minor = _nvrtc().nvrtcVersion()
    return major, minor


def capabilities() -> list[tuple[int, int]]:
    """Those of the cards that NVRTC can compile for."""
    return [divmod(number, 10) for number in _nvrtc().nvrtcGetSupportedArchs()[1]]


def try_compiling() -> None:
    """Compile a kernel afresh, which raises if NVRTC is unfit."""
    _compile(
        Program(KERNELS / "idle.cu", "gemm_idle", "sm_80"), [*_OPTIONS, "--gpu-architecture=sm_80"], True
    )


@functools.cache
def _nvrtc() -> Any:
    try:
        from cuda.bindings import __version__, nvrtc

        # The bindings take an NVRTC that is already loaded, or else the newest, whatever their own version.
        major = __version__.partition(".")[0]
        names = (f"libnvrtc-builtins.so.{major}.*", f"libnvrtc.so.{major}", f"nvrtc64_{major}0_0.dll")
        for name in names:
            for path in wheel_files(f"*/lib/{name}", f"*/bin/{name}")[:1]:
                ctypes.CDLL(str(path))
        nvrtc.nvrtcVersion()
    except Exception as error:  # the loader's exception types differ between releases
        raise Unsupported(f"NVRTC cannot be loaded ({error}); `gemm doctor` has the cure") from None
    if (version := nvrtc.nvrtcVersion()[1:]) < _OLDEST_NVRTC:
        raise Unsupported(
            "NVRTC {}.{} is older than {}.{}; `gemm doctor` has the cure".format(*version, *_OLDEST_NVRTC)
        )
    return nvrtc


@functools.cache
def _sources(*folders: Path) -> dict[str, bytes]:
    """Kernel files by the name that includes them. They are read once, so a hash and a build always agree."""
    return {
        path.relative_to(root).as_posix(): path.read_bytes()
        for root in (KERNELS, *folders)
        for pattern in ("*.cu", "*.cuh", "*/*.cuh", "*.mu", "*.muh", "*.h")
        for path in root.glob(pattern)
    }


def _sources_digest(*folders: Path) -> str:
    return hashlib.sha256(repr(sorted(_sources(*folders).items())).encode()).hexdigest()


def _cached(program: Program, assemble: bool) -> tuple[bytes, str]:
    target = program.target if assemble else program.target.replace("sm_", "compute_")
    options = [*_OPTIONS, f"--gpu-architecture={target}", *(["--ptxas-options=-v"] if assemble else [])]
    digest = _sources_digest(program.source.parent, *program.includes)
    identity = (nvrtc_version(), options, program.prelude, program.source.name, digest)
    key = hashlib.sha256(repr(identity).encode()).hexdigest()
    if (entry := cache.read(key)) is None:
        code, log = _compile(program, options, assemble)
        entry = log.encode() + b"\0" + code
        cache.write(key, entry)
    log_bytes, _, code = entry.partition(b"\0")
    return code, log_bytes.decode()


def _compile(program: Program, options: list[str], assemble: bool) -> tuple[bytes, str]:
    nvrtc = _nvrtc()
    files = _sources(program.source.parent, *program.includes)
    if program.source.name not in files:
        raise DeviceError(f"there is no kernel source at {program.source}")
    headers = {**files, "parameters.cuh": program.prelude.encode()}
    names = [name.encode() for name in headers]
    status, handle = nvrtc.nvrtcCreateProgram(
        files[program.source.name], program.source.name.encode(), len(names), list(headers.values()), names
    )
    if status:
        raise DeviceError(f"NVRTC cannot read {program.source.name}: {status.name}")
    try:
        flags = [option.encode() for option in (*options, "--pre-include=parameters.cuh")]
        (status,) = nvrtc.nvrtcCompileProgram(handle, len(flags), flags)
        log = _output(handle, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
        text = log.replace(b"\0", b"").decode(errors="replace")
        if status:
            raise DeviceError(f"{program.entry} does not compile ({status.name}):\n{text}")
        if assemble:
            return _output(handle, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), text
        return _output(handle, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX), text
    finally:
        nvrtc.nvrtcDestroyProgram(handle)


def _output(handle: Any, get_size: Any, get_bytes: Any) -> bytes:
    buffer = bytearray(get_size(handle)[1])
    get_bytes(handle, buffer)
    return bytes(buffer)
