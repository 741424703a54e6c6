"""Loading kernels and launching them."""

from __future__ import annotations

import ctypes
import enum
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from gemm import InvalidInput
from gemm_musa_s4000.pymusa import library as binding
from gemm_musa_s4000.pymusa.compiler import compile_musa
from gemm_musa_s4000.pymusa.driver import (
    Context,
    DeviceAllocation,
    Owned,
    Stream,
    device_attribute,
    stream_handle,
)
from gemm_musa_s4000.pymusa.library import Error

_MOST_BLOCKS = 2**31 - 1


class function_attribute(enum.IntEnum):
    MAX_THREADS_PER_BLOCK = 0
    SHARED_SIZE_BYTES = 1
    LOCAL_SIZE_BYTES = 3
    NUM_REGS = 4
    MAX_DYNAMIC_SHARED_SIZE_BYTES = 8


class Module(Owned):
    def __init__(self, binary: bytes) -> None:
        super().__init__(binding.library().ask("ModuleLoadData", binary), "ModuleUnload")

    def get_function(self, name: str) -> Function:
        return Function(self, name)


class MusaModule(Module):
    """Source text, compiled by mcc for the current context's device."""

    def __init__(
        self,
        source: str,
        mcc: str = "mcc",
        options: Sequence[str] | None = None,
        no_extern_c: bool = False,
        arch: str | None = None,
        cache_dir: str | Path | bool | None = None,
        include_dirs: Sequence[str | Path] = (),
    ) -> None:
        arch = arch or "mp_{}{}".format(*Context.get_device().compute_capability())
        super().__init__(compile_musa(source, mcc, options, no_extern_c, arch, cache_dir, include_dirs))


def module_from_buffer(binary: bytes) -> Module:
    return Module(bytes(binary))


class Function:
    def __init__(self, module: Module, name: str) -> None:
        self._module, self.name = module, name
        self.handle: int = binding.library().ask("ModuleGetFunction", module.handle, name.encode())
        self.max_threads_per_block = self.get_attribute(function_attribute.MAX_THREADS_PER_BLOCK)
        limits = (
            device_attribute.MAX_SHARED_MEMORY_PER_BLOCK,
            device_attribute.MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
        )
        static = self.get_attribute(function_attribute.SHARED_SIZE_BYTES)
        self._most_shared = max(map(Context.get_device().get_attribute, limits)) - static
        self._granted_shared = 0

    def get_attribute(self, attribute: int) -> int:
        return int(binding.library().ask("FuncGetAttribute", attribute, self.handle))

    def set_attribute(self, attribute: int, value: int) -> None:
        binding.library().call("FuncSetAttribute", self.handle, attribute, value)

    def check_launch(self, block: Sequence[int], grid: Sequence[int], shared: int) -> None:
        """The driver may crash the process on an oversized launch, instead of refusing it."""
        if (
            not (1 <= len(block) <= 3 and 1 <= len(grid) <= 3)
            or min(*block, *grid) < 1
            or max(grid) > _MOST_BLOCKS
        ):
            raise Error(f"{self.name} cannot run a grid of {tuple(grid)} with blocks of {tuple(block)}")
        if math.prod(block) > self.max_threads_per_block:
            raise Error(
                f"{self.name} can have {self.max_threads_per_block} threads a block, not {math.prod(block)}"
            )
        if not 0 <= shared <= self._most_shared:
            raise Error(f"{self.name} can have {self._most_shared} bytes of shared memory, not {shared}")
        if shared > self._granted_shared:
            self.set_attribute(function_attribute.MAX_DYNAMIC_SHARED_SIZE_BYTES, shared)
            self._granted_shared = shared

    def __call__(
        self,
        *arguments: object,
        block: Sequence[int],
        grid: Sequence[int] = (1, 1),
        shared: int = 0,
        stream: Stream | int | None = None,
    ) -> None:
        """An argument is an allocation, a NumPy scalar, or the bytes of a struct."""
        self.check_launch(block, grid, shared)
        values = [ctypes.create_string_buffer(_by_value(argument)) for argument in arguments]
        pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        shape = (*(*grid, 1, 1)[:3], *(*block, 1, 1)[:3])
        binding.library().call(
            "LaunchKernel", self.handle, *shape, shared, stream_handle(stream), pointers, None
        )


def _by_value(argument: object) -> bytes:
    if isinstance(argument, DeviceAllocation):
        return np.uint64(argument.address).tobytes()
    if isinstance(argument, bytes):
        return argument
    if isinstance(argument, np.generic):
        return argument.tobytes()
    raise InvalidInput(
        f"a kernel argument needs a width: pass a NumPy scalar such as np.int32, not {argument!r}"
    )
