"""A CUDA GPU as a device."""

from __future__ import annotations

import contextlib
import copy
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemm import OutOfMemory, Unsupported
from gemm.contract import Buffer, Operands, Roofline
from gemm_kit import Address, Launch, Program
from gemm_nvidia_common.card import Card, NvidiaDevice
from gemm_nvidia_common.compiler import KERNELS, compile_cubin, idle_program
from gemm_nvidia_common.cuda_launch import LAST_NULL_STREAM, Launcher
from gemm_nvidia_common.driver import call, driver, failure, seconds_between
from gemm_nvidia_common.driver_structs import launch_config

#: Dense operations of one SM in one clock, by compute capability.
_SM_OPERATIONS = {
    (8, 0): {"fp16": 2048, "bf16": 2048, "int8": 4096, "tf32": 1024, "fp32": 128, "fp64": 128},
    (9, 0): {"fp16": 4096, "bf16": 4096, "e4m3": 8192, "e5m2": 8192, "int8": 8192, "tf32": 2048}
    | {"fp32": 256, "fp64": 256},
    (10, 0): {"fp16": 8192, "bf16": 8192, "e4m3": 16384, "e5m2": 16384, "int8": 16384, "tf32": 4096}
    | {"fp32": 256, "fp64": 128},
}
#: As the driver numbers CUDA 12.4.
_FIRST_WITH_GREEN_CONTEXTS = 12040
#: The launch of `small.cu`, and the memory that it adds to.
_SMALL_BLOCKS, _SMALL_THREADS, _SMALL_BYTES = 4, 256, 4096 * 4


def open_cuda(name: str) -> CudaDevice:
    """The GPU called "cuda:N", or `Unsupported` with the reason why there is none."""
    index, count = int(name.partition(":")[2] or 0), call("cuDeviceGetCount")
    if index >= count:
        raise Unsupported(f"there is no {name}: the driver sees {count} GPU{'s' * (count != 1)}")
    with _opening:
        return _open(index)


class _Owned:
    """A driver object, which is destroyed when this is dropped."""

    def __init__(self, device: CudaDevice, handle: Any, destructor: str) -> None:
        self.handle = handle
        self.address = int(handle)
        weakref.finalize(self, device.destroy, destructor, handle).atexit = False


class CudaDevice(NvidiaDevice):
    """Its memory and streams are in the primary context, which every user of the runtime shares.

    Its kernels belong to no context, and are launched in the caller's.
    """

    emulated = False

    def __init__(self, index: int) -> None:
        self.handle = call("cuDeviceGet", index)
        self._whole = self
        self._context_of, self._current_context = driver().cuStreamGetCtx, driver().cuCtxGetCurrent
        self._share_in = functools.lru_cache(maxsize=256)(self._measure_share)
        self._shares: dict[tuple[int, ...], CudaDevice] = {}
        self._threads = threading.local()
        self._functions: dict[Program, Any] = {}
        self._loading: dict[Program, threading.Lock] = {}
        self._clusters: dict[tuple[int, int], int] = {}
        self.name = f"cuda:{index}"
        self.description = call("cuDeviceGetName", 256, self.handle).partition(b"\0")[0].decode().strip()
        self._version = call("cuDriverGetVersion")
        self.driver = f"CUDA {self._version // 1000}.{self._version % 1000 // 10}"
        self.cache_bytes = self._attribute("L2_CACHE_SIZE")
        self.card = Card(
            (self._attribute("COMPUTE_CAPABILITY_MAJOR"), self._attribute("COMPUTE_CAPABILITY_MINOR")),
            self._attribute("MULTIPROCESSOR_COUNT"),
            self._attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
            self._attribute("MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"),
            self._attribute("RESERVED_SHARED_MEMORY_PER_BLOCK"),
        )
        self.roofline = self._roofline()

    @functools.cached_property
    def context(self) -> int:
        """Made on first use: listing the backends should not take a GPU's memory."""
        return int(call("cuDevicePrimaryCtxRetain", self.handle))

    def current(self) -> contextlib.AbstractContextManager[None]:
        """Make the primary context current, and put the caller's back afterwards."""
        return _pushed(self.context)

    def for_launch(self) -> contextlib.AbstractContextManager[None]:
        """Keep the caller's context if it is on this card, since the null stream is the current context's."""
        return contextlib.nullcontext() if self._is_on_card() else self.current()

    def share(self, stream: int) -> CudaDevice:
        """In a green context, this card with only that context's SMs."""
        status, context = self._context_of(stream) if stream > LAST_NULL_STREAM else self._current_context()
        if not status and int(context) == self.context:
            return self._whole
        if status or not int(context):
            return self._whole._elsewhere
        return self._share_in(int(call("cuCtxGetId", context)), int(context))

    def shortcut(self, run: Callable[[Operands, int], None]) -> Callable[[Sequence[Any], int], None]:
        return run.queue if self is self._whole and isinstance(run, Launcher) else super().shortcut(run)

    @functools.cached_property
    def _elsewhere(self) -> CudaDevice:
        """The whole card, for a caller outside the primary context, whose launches can take no shortcut."""
        return copy.copy(self)

    def _measure_share(self, identity: int, context: int) -> CudaDevice:
        """The identity keeps the cache right, since a destroyed context's handle can be given out again."""
        with _pushed(context):
            if not self._is_on_card() or self._version < _FIRST_WITH_GREEN_CONTEXTS:
                return self._elsewhere
            kind = driver().CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
            sm_count = int(call("cuCtxGetDevResource", context, kind).sm.smCount)
            if sm_count == self.card.sm_count:
                return self._elsewhere
            sizes = self.card.cluster_sizes
            clusters = {(size, each): self._count_clusters(size, each) for size in sizes for each in (1, 2)}
        share = copy.copy(self)
        share.card, share._clusters = replace(self.card, sm_count=sm_count), clusters
        share.description = f"{self.description}, {sm_count} of its SMs"
        return self._shares.setdefault((sm_count, *clusters.values()), share)

    def _is_on_card(self) -> bool:
        """Whether the current context is on this card."""
        status, context = self._current_context()
        if status or not int(context):  # compute-sanitizer would report the failure of cuCtxGetDevice
            return False
        if int(context) == self.context:
            return True
        status, card = driver().cuCtxGetDevice()
        return not status and int(card) == int(self.handle)

    def destroy(self, destructor: str, handle: Any) -> None:
        """Failures are ignored: after a fault or a fork there is nothing left to free.

        The collector may run this while PyTorch captures a graph, which only a relaxed thread leaves intact.
        """
        with contextlib.suppress(Exception), self.current():
            relaxed = driver().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
            before = call("cuThreadExchangeStreamCaptureMode", relaxed)
            try:
                call(destructor, handle)
            finally:
                call("cuThreadExchangeStreamCaptureMode", before)

    def free_bytes(self) -> int:
        return int(self._call("cuMemGetInfo"))

    def allocate(self, size: int) -> Buffer:
        try:
            return _Owned(self, self._call("cuMemAlloc", max(size, 1)), "cuMemFree")
        except (OutOfMemory, OverflowError):
            raise OutOfMemory(f"{self.name} cannot allocate {size:,} bytes") from None

    def upload(self, address: int, data: NDArray[np.uint8]) -> None:
        self.synchronize()
        self._call("cuMemcpyHtoDAsync", address, data.ctypes.data, data.nbytes, self.stream())
        self._call("cuStreamSynchronize", self.stream())

    def download(self, address: int, data: NDArray[np.uint8]) -> None:
        self.synchronize()
        self._call("cuMemcpyDtoHAsync", data.ctypes.data, address, data.nbytes, self.stream())
        self._call("cuStreamSynchronize", self.stream())

    def copy(self, destination: int, source: int, size: int) -> None:
        self._call("cuMemcpyDtoDAsync", destination, source, size, self.stream())

    def fill(self, address: int, byte: int, size: int) -> None:
        self._call("cuMemsetD8Async", address, byte, size, self.stream())

    def stream(self) -> int:
        if not hasattr(self._threads, "stream"):
            handle = self._call("cuStreamCreate", int(driver().CUstream_flags.CU_STREAM_NON_BLOCKING))
            self._threads.stream = _Owned(self, handle, "cuStreamDestroy")
        return int(self._threads.stream.address)

    def synchronize(self) -> None:
        with _capturing:  # waiting for a stream that another thread is capturing is an error
            self._call("cuCtxSynchronize")  # which covers green contexts
            if self._is_on_card() and int(call("cuCtxGetCurrent")) != self.context:
                call("cuCtxSynchronize")

    def record(self, work: Callable[[], object]) -> Callable[[], float]:
        """The clock's events are nodes of the graph, so no delay on the host can fall between them."""
        as_node = int(driver().CUevent_record_flags.CU_EVENT_RECORD_EXTERNAL)
        with _capturing, self.current():
            start, end = (_Owned(self, call("cuEventCreate", 0), "cuEventDestroy") for _ in range(2))
            stream = self.stream()
            call("cuStreamBeginCapture", stream, driver().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
            try:
                call("cuEventRecordWithFlags", start.handle, stream, as_node)
                work()
                call("cuEventRecordWithFlags", end.handle, stream, as_node)
            except BaseException:
                driver().cuStreamEndCapture(stream)
                raise
            graph = _Owned(self, call("cuStreamEndCapture", stream), "cuGraphDestroy")
            timed = _Owned(self, call("cuGraphInstantiate", graph.handle, 0), "cuGraphExecDestroy")

        def replay() -> float:
            with self.current():
                call("cuGraphLaunch", timed.handle, self.stream())
                call("cuStreamSynchronize", self.stream())
                return seconds_between(start.address, end.address)

        return replay

    def queue_small_kernel(self) -> bool:
        run, numbers = self._small_kernel
        run(Operands(0, 0, numbers.address, 0, 0, 0, 0, 0, 1.0, 0.0), self.stream())
        return True

    @functools.cached_property
    def _small_kernel(self) -> tuple[Callable[[Operands, int], None], Buffer]:
        program = Program(KERNELS / "small.cu", "gemm_small", self.card.target)
        launch = Launch(program, (_SMALL_BLOCKS, 1, 1), (_SMALL_THREADS, 1, 1), (Address("d"),))
        return self.prepare([launch]), self.allocate(_SMALL_BYTES)

    def resident_clusters(self, cluster_size: int, blocks_per_sm: int) -> int:
        """Clusters lie within a GPC, and GPCs differ in size from card to card, so this asks the driver."""
        if cluster_size == 1:
            return self.card.sm_count * blocks_per_sm
        key = (cluster_size, blocks_per_sm)
        if key not in self._clusters:
            with self.current():
                self._clusters[key] = self._count_clusters(*key)
        return self._clusters[key]

    def _count_clusters(self, cluster_size: int, blocks_per_sm: int) -> int:
        """In the current context. The driver refuses a size that a green context has no room for."""
        program = idle_program(self.card.target)
        shared_bytes, cluster = self.card.shared_budget(blocks_per_sm), (cluster_size, 1, 1)
        config = launch_config(Launch(program, cluster, (128, 1, 1), (), cluster, shared_bytes))
        status, count = driver().cuOccupancyMaxActiveClusters(self._function(program), config)
        if status and status.name != "CUDA_ERROR_INVALID_CLUSTER_SIZE":
            raise failure("cuOccupancyMaxActiveClusters", status)
        return 0 if status else int(count)

    def prepare(self, launches: Sequence[Launch]) -> Callable[[Operands, int], None]:
        return Launcher(self, [(launch, self._function(launch.program)) for launch in launches])

    def _function(self, program: Program) -> Any:
        if (function := self._functions.get(program)) is not None:
            return function
        # Threads that want the same kernel wait for one compilation. Different kernels compile in parallel.
        with self._loading.setdefault(program, threading.Lock()):
            return self._load(program)

    def _load(self, program: Program) -> Any:
        if program not in self._functions:
            cubin = compile_cubin(program).cubin
            attribute = driver().CUfunction_attribute
            with self.current():
                library = call("cuLibraryLoadData", cubin, [], [], 0, [], [], 0)
                kernel = call("cuLibraryGetKernel", library, program.entry.encode())
                function = call("cuKernelGetFunction", kernel)  # loads it now, and not in the first launch
                static = call("cuFuncGetAttribute", attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function)
                limit = attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                most = self.card.shared_bytes_per_block - static
                call("cuKernelSetAttribute", limit, most, kernel, self.handle)
            self._functions[program] = driver().CUfunction(int(kernel))
        return self._functions[program]

    def _call(self, name: str, *arguments: Any) -> Any:
        with self.current():
            return call(name, *arguments)

    def _attribute(self, name: str) -> int:
        attribute = getattr(driver().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call("cuDeviceGetAttribute", attribute, self.handle))

    def _roofline(self) -> Roofline | None:
        """At the highest clocks. Under a sustained load the power cap holds a card well below them."""
        if (operations := _SM_OPERATIONS.get(self.card.capability)) is None:
            return None
        clocks = self.card.sm_count * self._attribute("CLOCK_RATE") * 1e3
        transfers = 2 * self._attribute("MEMORY_CLOCK_RATE") * 1e3
        bandwidth = transfers * self._attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8
        return Roofline({name: count * clocks for name, count in operations.items()}, bandwidth)


@contextlib.contextmanager
def _pushed(context: int) -> Iterator[None]:
    call("cuCtxPushCurrent", context)
    try:
        yield
    finally:
        driver().cuCtxPopCurrent()


_open = functools.cache(CudaDevice)
_opening = threading.Lock()
_capturing = threading.RLock()
