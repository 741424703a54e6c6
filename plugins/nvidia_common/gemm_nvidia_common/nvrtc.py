"""NVRTC, through ctypes.

CUDA's bindings would call whichever NVRTC the process has loaded, such as an older one of PyTorch's, or else
the newest that is installed, whose binaries an older driver refuses.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from gemm import DeviceError, Unsupported
from gemm_nvidia_common.wheels import wheel_files

#: 12.8 serialises the wgmmas.
_OLDEST = (12, 9)
_CURE = "`gemm doctor` has the cure"


class CompileError(DeviceError):
    """Its text is the compiler's log."""


def version() -> tuple[int, int]:
    return _version_of(_library())


def capabilities() -> list[tuple[int, int]]:
    """Those of the cards that it can compile for."""
    _check(_library().nvrtcGetNumSupportedArchs(ctypes.byref(count := ctypes.c_int())))
    _check(_library().nvrtcGetSupportedArchs(numbers := (ctypes.c_int * count.value)()))
    return [divmod(number, 10) for number in numbers]


def compile_source(
    name: str, files: Mapping[str, bytes], options: Sequence[str], assemble: bool
) -> tuple[bytes, str]:
    """The cubin or the PTX of one of `files`, which may include the others, and the log."""
    library, program = _library(), ctypes.c_void_p()
    texts, names = _strings(list(files.values())), _strings([other.encode() for other in files])
    _check(
        library.nvrtcCreateProgram(
            ctypes.byref(program), files[name], name.encode(), len(files), texts, names
        )
    )
    try:
        status = library.nvrtcCompileProgram(
            program, len(options), _strings([flag.encode() for flag in options])
        )
        log = _output(program, "ProgramLog").replace(b"\0", b"").decode(errors="replace")
        if status:
            raise CompileError(f"{_error_name(status)}:\n{log}")
        return _output(program, "CUBIN" if assemble else "PTX"), log
    finally:
        library.nvrtcDestroyProgram(ctypes.byref(program))


@functools.cache
def _library() -> Any:
    try:
        library = _load()
    except Exception as error:  # the finder's exception types differ between releases
        raise Unsupported(f"NVRTC cannot be loaded ({error}); {_CURE}") from None
    if (found := _version_of(library)) < _OLDEST:
        raise Unsupported("NVRTC {}.{} is older than {}.{}; {}".format(*found, *_OLDEST, _CURE))
    library.nvrtcGetErrorString.restype = ctypes.c_char_p
    return library


def _load() -> ctypes.CDLL:
    """From the wheel for the bindings' version of CUDA, or else from wherever there is one."""
    from cuda.bindings import __version__
    from cuda.pathfinder import load_nvidia_dynamic_lib

    major = __version__.partition(".")[0]
    # Some releases do not look for their builtins beside themselves.
    for builtins in wheel_files(
        f"*/lib/libnvrtc-builtins.so.{major}.*", f"*/bin/**/nvrtc-builtins64_{major}*.dll"
    )[:1]:
        ctypes.CDLL(str(builtins))
    in_wheels = wheel_files(f"*/lib/libnvrtc.so.{major}", f"*/bin/**/nvrtc64_{major}0_0.dll")
    return ctypes.CDLL(str(in_wheels[0] if in_wheels else load_nvidia_dynamic_lib("nvrtc").abs_path))


def _version_of(library: Any) -> tuple[int, int]:
    major, minor = ctypes.c_int(), ctypes.c_int()
    library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return major.value, minor.value


def _output(program: ctypes.c_void_p, kind: str) -> bytes:
    _check(getattr(_library(), f"nvrtcGet{kind}Size")(program, ctypes.byref(size := ctypes.c_size_t())))
    _check(getattr(_library(), f"nvrtcGet{kind}")(program, buffer := ctypes.create_string_buffer(size.value)))
    return buffer.raw


def _strings(texts: Sequence[bytes]) -> Any:
    return (ctypes.c_char_p * len(texts))(*texts)


def _check(status: int) -> None:
    if status:
        raise DeviceError(f"NVRTC failed: {_error_name(status)}")


def _error_name(status: int) -> str:
    return str(_library().nvrtcGetErrorString(status).decode())
