"""`libmusa`, bound through ctypes. Every call's status is checked."""

from __future__ import annotations

import ctypes
import functools
import os
from ctypes import POINTER, c_char_p, c_float, c_int, c_size_t, c_ubyte, c_uint, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from gemm import DeviceError, OutOfMemory, Unsupported

_OUT_OF_MEMORY, _NO_DEVICE = 2, 100
_HANDLE, _ADDRESS = c_void_p, c_uint64
_NEW = POINTER(_HANDLE)

#: The arguments of each function, by its name without the prefix.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "Init": (c_uint,),
    "DriverGetVersion": (POINTER(c_int),),
    "GetErrorName": (c_int, POINTER(c_char_p)),
    "GetErrorString": (c_int, POINTER(c_char_p)),
    "DeviceGetCount": (POINTER(c_int),),
    "DeviceGet": (POINTER(c_int), c_int),
    "DeviceGetName": (c_char_p, c_int, c_int),
    "DeviceTotalMem_v2": (POINTER(c_size_t), c_int),
    "DeviceGetAttribute": (POINTER(c_int), c_int, c_int),
    "DevicePrimaryCtxRetain": (_NEW, c_int),
    "DevicePrimaryCtxRelease_v2": (c_int,),
    "CtxGetCurrent": (_NEW,),
    "CtxPushCurrent_v2": (_HANDLE,),
    "CtxPopCurrent_v2": (_NEW,),
    "CtxSynchronize": (),
    "ModuleLoadData": (_NEW, c_char_p),
    "ModuleUnload": (_HANDLE,),
    "ModuleGetFunction": (_NEW, _HANDLE, c_char_p),
    "FuncGetAttribute": (POINTER(c_int), c_int, _HANDLE),
    "FuncSetAttribute": (_HANDLE, c_int, c_int),
    "LaunchKernel": (_HANDLE, *(c_uint,) * 7, _HANDLE, POINTER(c_void_p), POINTER(c_void_p)),
    "MemAlloc_v2": (POINTER(_ADDRESS), c_size_t),
    "MemFree_v2": (_ADDRESS,),
    "MemGetInfo_v2": (POINTER(c_size_t), POINTER(c_size_t)),
    "MemcpyHtoD_v2": (_ADDRESS, c_void_p, c_size_t),
    "MemcpyDtoH_v2": (c_void_p, _ADDRESS, c_size_t),
    "MemcpyDtoD_v2": (_ADDRESS, _ADDRESS, c_size_t),
    "MemcpyDtoDAsync_v2": (_ADDRESS, _ADDRESS, c_size_t, _HANDLE),
    "MemsetD8_v2": (_ADDRESS, c_ubyte, c_size_t),
    "MemsetD8Async": (_ADDRESS, c_ubyte, c_size_t, _HANDLE),
    "StreamCreate": (_NEW, c_uint),
    "StreamDestroy_v2": (_HANDLE,),
    "StreamSynchronize": (_HANDLE,),
    "StreamWaitEvent": (_HANDLE, _HANDLE, c_uint),
    "EventCreate": (_NEW, c_uint),
    "EventDestroy_v2": (_HANDLE,),
    "EventRecord": (_HANDLE, _HANDLE),
    "EventSynchronize": (_HANDLE,),
    "EventElapsedTime": (POINTER(c_float), _HANDLE, _HANDLE),
}
#: Releases of the driver differ on this one.
_OTHER_NAMES = {"DevicePrimaryCtxRelease_v2": "DevicePrimaryCtxRelease"}


class Error(DeviceError):
    """A call to the driver failed, or would have."""


def sdk_folder() -> Path:
    return Path(os.environ.get("MUSA_HOME") or "/usr/local/musa")


def load(name: str) -> ctypes.CDLL | None:
    """A library of the SDK. MUSA_HOME, if it is set, goes before the system's own search."""
    system = [f"lib{name}.so.1", f"lib{name}.so"]
    in_sdk = [str(sdk_folder() / "lib" / file) for file in system]
    for place in in_sdk + system if os.environ.get("MUSA_HOME") else system + in_sdk:
        try:
            return ctypes.CDLL(place)
        except OSError:
            continue
    return None


class Library:
    """The prefix is "mu". NVIDIA's driver, whose calls these mirror, takes "cu"."""

    def __init__(self, library: ctypes.CDLL, prefix: str = "mu") -> None:
        self._prefix, self._functions = prefix, {}
        for name, arguments in _SIGNATURES.items():
            spellings = (prefix + spelling for spelling in (name, _OTHER_NAMES.get(name, name)))
            function = next((getattr(library, s) for s in spellings if hasattr(library, s)), None)
            if function is None:
                raise Unsupported(f"the MUSA driver has no {prefix}{name}; it needs SDK 3.1 or later")
            function.argtypes, function.restype = arguments, c_int
            self._functions[name] = function
        if status := self._functions["Init"](0):
            raise Unsupported(
                "the MUSA driver sees no GPU"
                if status == _NO_DEVICE
                else f"the MUSA driver does not start: {self._describe(status)}"
            )

    def call(self, name: str, *arguments: object) -> None:
        if status := self._functions[name](*arguments):
            kind = OutOfMemory if status == _OUT_OF_MEMORY else Error
            raise kind(f"{self._prefix}{name} failed: {self._describe(status)}")

    def ask(self, name: str, *arguments: object) -> Any:
        """Call a function whose first argument receives its result."""
        result = _SIGNATURES[name][0]._type_()
        self.call(name, ctypes.byref(result), *arguments)
        return result.value

    def _describe(self, status: int) -> str:
        name, text = c_char_p(), c_char_p()
        self._functions["GetErrorName"](status, ctypes.byref(name))
        self._functions["GetErrorString"](status, ctypes.byref(text))
        words = (value.decode(errors="replace") for value in (text.value, name.value) if value)
        return ", ".join((*words, f"status {status}"))


@functools.cache
def library() -> Library:
    """The driver, started."""
    if (found := load("musa")) is None:
        raise Unsupported(
            "no MUSA driver is installed (libmusa.so was not found; MUSA_HOME names the SDK's folder)"
        )
    return Library(found)
