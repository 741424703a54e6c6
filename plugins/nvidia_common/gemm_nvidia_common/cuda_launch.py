"""Executing launch descriptions on the CUDA driver, with as little host work in each call as can be."""

from __future__ import annotations

import ctypes
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from gemm.contract import Operands
from gemm.native import NativeEntry
from gemm_kit import Address, Launch, Scalar, Struct
from gemm_nvidia_common.driver import capture_end, driver, failure
from gemm_nvidia_common.driver_structs import encode, launch_config
from gemm_nvidia_common.native_launch import native_entry
from gemm_nvidia_common.tensor_maps import TensorMap, corrected

if TYPE_CHECKING:
    from gemm_nvidia_common.cuda_device import CudaDevice

#: Bounds the frames' tables of encoded maps: it lists a table once for each entry. When it is full, all go.
_tables: list[dict[int, bytes]] = []
#: Several times what one pass through a large model needs, in about 3 MB.
_MOST_ENCODED = 10_000
#: Our newest nodes. There is room for several captures, or branches of one, to go on at once.
_last_captured: deque[tuple[int, ...]] = deque(maxlen=16)
#: The handles 0, CU_STREAM_LEGACY and CU_STREAM_PER_THREAD each stand for a stream of the current context.
LAST_NULL_STREAM = 2


class Launcher:
    """Queues a fixed sequence of launches. It is a kernel's `run`."""

    def __init__(self, device: CudaDevice, launches: Sequence[tuple[Launch, Any]]) -> None:
        self._device, self._launches = device, launches
        self._context = device.context
        self._current_context = driver().cuCtxGetCurrent
        self._is_capturing = driver().cuStreamIsCapturing
        self._starts_early = any(launch.starts_early for launch, _ in launches)
        # A call takes a set of frames from here and puts it back, so threads never share one.
        self._idle: list[list[_Frame]] = []

    def native_entry(self) -> NativeEntry:
        with self._device.current():
            return native_entry(self._launches, self._context, self._device.handle)

    def __call__(self, operands: Sequence[Any], stream: int) -> None:
        status, context = self._current_context()
        if status or int(context) != self._context:
            with self._device.for_launch():
                self.queue(operands, stream, True)
        else:
            self.queue(operands, stream, True)

    def queue(self, operands: Sequence[Any], stream: int, has_context: bool = False) -> None:
        """For a stream that is known to be in the primary context. If it is null, that context is current.

        `operands` are the fields of `Operands`, and must not change afterwards.
        """
        if stream > LAST_NULL_STREAM and not has_context:
            self(operands, stream)
            return
        try:
            frames = self._idle.pop()
        except IndexError:
            frames = [_Frame(launch, function, Operands(*operands)) for launch, function in self._launches]
        if stream and self._starts_early and self._is_capturing(stream)[1]:
            _capture(frames, operands, stream)
        else:
            for frame in frames:
                frame.launch(operands, stream)
        self._idle.append(frames)


def _capture(frames: Sequence[_Frame], operands: Sequence[Any], stream: int) -> None:
    """In a graph, an early start costs time unless the kernel ahead allows it, as our early starters do."""
    for frame in frames:
        frame.launch(operands, stream, may_start_early=capture_end(stream) in _last_captured)
        if frame.description.starts_early:
            _last_captured.append(capture_end(stream))


class _Frame:
    """One launch's arguments in host memory. The driver copies them, so each call rewrites what changes."""

    def __init__(self, launch: Launch, function: Any, operands: Operands) -> None:
        self._function, self.description = function, launch
        self._config, self._stream = launch_config(launch), 0
        self._launch, self._readdress = driver().cuLaunchKernelEx, driver().cuTensorMapReplaceAddress

        arguments = Struct(launch.arguments)
        self._memory = memory = _aligned_zeros(arguments.size + TensorMap.alignment)
        base = memory.ctypes.data
        self._pointers = np.array([base + span.start for span in arguments.spans], np.uint64)
        self._pointers_address = self._pointers.ctypes.data

        #: Each field that a call rewrites, with the index in `Operands` that it comes from.
        self._addresses: list[tuple[Any, int, int]] = []
        self._scalars: list[tuple[Any, int]] = []
        #: A map also has a table of its bytes at the addresses that it has had, since allocators reuse them.
        self._maps: list[tuple[Any, int, dict[int, bytes], TensorMap]] = []
        #: The operands that the fields hold. A frame whose call fails is never used again.
        self._held: Sequence[Any] = (None,) * len(operands)
        for place, leaf in arguments.leaves():
            field = memory[place]
            if isinstance(leaf, Address):
                self._addresses.append((field.view(np.uint64).data, _index(leaf.slot), leaf.offset))
            elif isinstance(leaf, Scalar):
                self._scalars.append((field.view(leaf.type).data, _index(leaf.slot)))
            elif isinstance(leaf, TensorMap):
                field[:] = np.frombuffer(encode(leaf, leaf.address.resolve(operands)), np.uint8)
                characters = (ctypes.c_char * TensorMap.size).from_buffer(field.data)  # the quickest to fill
                self._maps.append((characters, _index(leaf.address.slot), {}, leaf))
            else:
                assert isinstance(leaf, np.number), f"CUDA cannot encode {leaf}"
                field[:] = np.frombuffer(leaf.tobytes(), np.uint8)

    def launch(self, operands: Sequence[Any], stream: int, may_start_early: bool = True) -> None:
        for field, index in self._scalars:  # always, since -0.0 equals 0.0
            field[0] = operands[index]
        for field, index, offset in self._addresses:
            field[0] = operands[index] + offset
        held, self._held = self._held, operands
        for field, index, table, description in self._maps:
            if (address := operands[index]) != held[index]:
                field.raw = table.get(address) or self._readdressed(field, address, table, description)
        config = self._config
        if not may_start_early:
            config = launch_config(replace(self.description, starts_early=False))
            config.hStream = stream
        elif stream != self._stream:
            config.hStream = self._stream = stream
        (status,) = self._launch(config, self._function, self._pointers_address, 0)
        if status:
            raise failure(f"launching {self.description.program.entry}", status)

    def _readdressed(
        self, field: Any, address: int, table: dict[int, bytes], description: TensorMap
    ) -> bytes:
        in_place = driver().CUtensorMap(_ptr=ctypes.addressof(field))
        (status,) = self._readdress(in_place, address + description.address.offset)
        if status:
            raise failure("cuTensorMapReplaceAddress", status)
        if len(_tables) >= _MOST_ENCODED:
            for full in _tables:
                full.clear()
            _tables.clear()
        table[address] = encoded = corrected(field.raw, description, self.description.program.target)
        _tables.append(table)
        return encoded


def _aligned_zeros(size: int) -> NDArray[np.uint8]:
    block = np.zeros(size + TensorMap.alignment, np.uint8)
    start = -block.ctypes.data % TensorMap.alignment
    return block[start : start + size]


def _index(slot: str) -> int:
    return Operands._fields.index(slot)
