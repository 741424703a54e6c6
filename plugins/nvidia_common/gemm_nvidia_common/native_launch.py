"""The host's side of `native_launch.cpp`, which has the same structs and describes them."""

from __future__ import annotations

import array
import ctypes
import functools
import struct
from collections.abc import Hashable, Sequence
from ctypes import c_char_p, c_int64, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gemm import Unsupported
from gemm.contract import Operands
from gemm.native import NativeEntry, load_library
from gemm_kit import Address, Launch, Scalar, Struct
from gemm_nvidia_common.driver import address_of
from gemm_nvidia_common.driver_structs import encode, launch_config
from gemm_nvidia_common.tensor_maps import TensorMap, corrected

_MOST_BYTES, _MOST_ARGUMENTS = 4096, 64
_ADDRESS, _FP32, _FP64, _TENSOR_MAP = range(4)
_DRIVER = (
    "cuLaunchKernelEx",
    "cuTensorMapReplaceAddress",
    "cuStreamIsCapturing",
    "cuStreamGetCtx",
    "cuCtxGetId",
    "cuCtxGetCurrent",
    "cuCtxGetDevice",
    "cuCtxPushCurrent_v2",
    "cuCtxPopCurrent_v2",
)


class _Array(ctypes.Structure):
    _fields_ = (("elements", c_char_p), ("size", c_int64))


#: The C++ struct `Field`.
_FIELD = struct.Struct("qqqqP")
_INDEX = {name: index for index, name in enumerate(Operands._fields)}


class _Launch(ctypes.Structure):
    _fields_ = (
        ("function", c_void_p),
        ("config", c_void_p),
        *((name, _Array) for name in ("bytes", "starts", "fields")),
    )


class _Sequence(ctypes.Structure):
    _fields_ = (
        ("driver", c_void_p),
        ("primary_context", c_void_p),
        ("device", c_int64),
        ("starts_early", c_int64),
        ("launches", _Array),
    )


@functools.cache
def library() -> ctypes.CDLL:
    return load_library(Path(__file__).with_suffix(".cpp"))


def native_entry(launches: Sequence[tuple[Launch, Any]], primary_context: int, device: Any) -> NativeEntry:
    """For launches and their loaded functions."""
    #: All that the structs point to. A cache is no owner: threads that miss together overwrite each other.
    owned: list[Any] = [functions := _driver()]
    listed = b"".join([_launch(launch, function, owned) for launch, function in launches])
    sequence = _Sequence(
        ctypes.addressof(functions),
        primary_context,
        int(device),
        any(launch.starts_early for launch, _ in launches),
        (listed, len(launches)),
    )
    run, share = _entry_points()
    return NativeEntry(run, ctypes.addressof(sequence), share, owner=(sequence, listed, owned))


def _launch(launch: Launch, function: Any, owned: list[Any]) -> _Launch:
    """Each new M comes here, so all that does not depend on the values is looked up."""
    given, outline = Struct(launch.arguments).flattened
    if not (form := _forms.get(outline)):
        form = _forms[outline] = _Form.of(launch)
    leaves = list(given)
    fields = []
    for position, start in form.rewritten:
        leaf, leaves[position] = leaves[position], 0
        if isinstance(leaf, Address):
            fields.append(_FIELD.pack(_ADDRESS, start, _INDEX[leaf.slot], leaf.offset, 0))
        elif isinstance(leaf, Scalar):
            kind = _FP32 if leaf.type is np.float32 else _FP64
            fields.append(_FIELD.pack(kind, start, _INDEX[leaf.slot], 0, 0))
        else:
            leaves[position], kept = _encoded(leaf, launch.program.target)
            at = leaf.address
            owned.append(kept)
            fields.append(_FIELD.pack(_TENSOR_MAP, start, _INDEX[at.slot], at.offset, ctypes.addressof(kept)))
    config = launch_config(launch)
    constants, rewritten = form.packer.pack(*leaves), b"".join(fields)
    owned += [config, form, constants, rewritten]
    return _Launch(
        int(function), config.getPtr(), (constants, len(constants)), form.starts, (rewritten, len(fields))
    )


class _Form(NamedTuple):
    """Where the leaves of a kernel's arguments lie."""

    packer: struct.Struct
    #: For each leaf that a call rewrites, its position among the leaves and its first byte.
    rewritten: Sequence[tuple[int, int]]
    #: The first byte of each argument.
    starts: _Array

    @classmethod
    def of(cls, launch: Launch) -> _Form:
        arguments = Struct(launch.arguments)
        if arguments.size > _MOST_BYTES or len(launch.arguments) > _MOST_ARGUMENTS:
            raise Unsupported(f"{launch.program.entry} has too many arguments for a native entry")
        codes, rewritten, end = [], [], 0
        for position, (place, leaf) in enumerate(arguments.leaves()):
            if isinstance(leaf, np.number):
                code: str = leaf.dtype.char
            else:
                assert isinstance(leaf, Address | Scalar | TensorMap), f"CUDA cannot encode {leaf}"
                code = {4: "I", 8: "Q", TensorMap.size: f"{TensorMap.size}s"}[place.stop - place.start]
                rewritten.append((position, place.start))
            codes.append(f"{place.start - end}x{code}")
            end = place.stop
        packer = struct.Struct(f"{''.join(codes)}{arguments.size - end}x")
        starts = array.array("q", [span.start for span in arguments.spans])
        return cls(packer, rewritten, _Array(starts.tobytes(), len(starts)))


#: By outline. A kernel has only a few.
_forms: dict[Hashable, _Form] = {}


@functools.lru_cache(maxsize=1024)
def _encoded(description: TensorMap, target: str) -> tuple[bytes, ctypes.Array[ctypes.c_char]]:
    """A map with no address, and the bits of it to keep. A weight's is the same for every M."""
    return encode(description, address=0), _mask(corrected(b"\xff" * TensorMap.size, description, target))


#: There are only two masks.
_mask = functools.cache(ctypes.create_string_buffer)


@functools.cache
def _entry_points() -> list[int]:
    return [ctypes.cast(x, c_void_p).value or 0 for x in (library().gemm_run, library().gemm_share)]


@functools.cache
def _driver() -> ctypes.Array[c_void_p]:
    return (c_void_p * len(_DRIVER))(*map(address_of, _DRIVER))
