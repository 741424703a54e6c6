"""Arrays in .npy, .npz and .safetensors files.

A header is read and checked before any data, so that a job can be refused before it allocates. The formats'
own libraries give no such first step, and cannot load every FP8 type into NumPy. Nothing here unpickles.
"""

from __future__ import annotations

import ast
import contextlib
import difflib
import functools
import json
import lzma
import math
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from gemm.dtypes import DType
from gemm.errors import GemmError, InvalidInput
from gemm.host import HostBuffer
from gemm.plumbing.atomic import atomic_write, check_writable

SUFFIXES = (".npy", ".npz", ".safetensors")
#: The name of the result, in a format that names its arrays.
RESULT_NAME = "d"

_MAX_AXES = 32
_MAX_NPY_HEADER_BYTES = 65536
_MAX_SAFETENSORS_HEADER_BYTES = 100_000_000  # the format's own limit
_CHUNK_BYTES = 16 << 20

_SAFETENSORS_TYPES: dict[str, np.dtype[Any]] = {
    "BF16": DType.bf16.numpy,
    "F8_E4M3": DType.e4m3.numpy,
    "F8_E5M2": DType.e5m2.numpy,
    "F8_E8M0": DType.e8m0.numpy,
    "BOOL": np.dtype(bool),
    **{f"F{bits}": np.dtype(f"<f{bits // 8}") for bits in (16, 32, 64)},
    **{f"{kind}{bits}": np.dtype(f"<{kind.lower()}{bits // 8}") for kind in "IU" for bits in (8, 16, 32, 64)},
}
#: What `numpy.save` writes for the types of ml_dtypes, which it cannot load again by itself.
_NPY_TYPES = {"<V2": DType.bf16.numpy, "|V2": DType.bf16.numpy, "<f1": DType.e5m2.numpy}

_Opener = Callable[[], contextlib.AbstractContextManager[IO[bytes]]]


@dataclass(frozen=True)
class Stored:
    """An array in a file, known from its header."""

    label: str
    path: Path
    shape: tuple[int, ...]
    #: One raw byte (`V1`) where the file does not say which 8-bit type it holds.
    dtype: np.dtype[Any]
    is_fortran: bool
    _open: _Opener
    _offset: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self) -> NDArray[Any]:
        data = HostBuffer(self.nbytes).bytes
        with _explained(self.label), self._open() as file:
            file.seek(self._offset)
            for start in range(0, data.size, _CHUNK_BYTES):
                chunk = data[start : start + _CHUNK_BYTES]
                chunk[:] = np.frombuffer(_take(file, chunk.size), np.uint8)
        return data.view(self.dtype).reshape(self.shape, order="F" if self.is_fortran else "C")


class Safetensors:
    """A .safetensors file, known from its header."""

    def __init__(self, path: Path) -> None:
        with _explained(str(path)):
            if not _is_safetensors(start := _start(path)):
                raise _Malformed(_diagnosis(start, "a .safetensors file"))
            with path.open("rb") as file:
                header_bytes = int.from_bytes(_take(file, 8), "little")
                if header_bytes > _MAX_SAFETENSORS_HEADER_BYTES:
                    raise _Malformed(f"its header is damaged: it claims to take {header_bytes:,} bytes")
                self._data_bytes = path.stat().st_size - 8 - header_bytes
                if self._data_bytes < 0:
                    raise _Malformed("it is truncated")
                self._header: dict[str, Any] = json.loads(_take(file, header_bytes))
        self._header.pop("__metadata__", None)
        self.path, self._data_start = path, 8 + header_bytes
        self.names: Collection[str] = self._header.keys()

    def find(self, name: str) -> Stored:
        path = self.path
        with _explained(str(path)):
            match self._header[_choose(name, self.names, path)]:
                case {"dtype": str(kind), "shape": shape, "data_offsets": [int(start), int(end)]} if (
                    start >= 0
                ):
                    if kind not in _SAFETENSORS_TYPES:
                        raise _Malformed(f"{name} is {kind}, and gemm reads {', '.join(_SAFETENSORS_TYPES)}")
                case _:
                    raise _Malformed(f"its header is damaged at {name}")
            dtype, offset = _SAFETENSORS_TYPES[kind], self._data_start + start
            stored = Stored(
                f"{path}:{name}", path, _shape(shape), dtype, False, lambda: path.open("rb"), offset
            )
            if end - start != stored.nbytes:
                raise _Malformed(f"its header is damaged: {name}'s shape and byte range disagree")
            _complete(stored, self._data_bytes - start)
            if self._misfit:
                raise _Malformed(self._misfit)
            return stored

    @functools.cached_property
    def _misfit(self) -> str | None:
        """The arrays must fill the file exactly. Otherwise any of them may not be where the header says."""
        ranges, reached = [], 0
        for name, entry in self._header.items():
            match entry:
                case {"data_offsets": [int(start), int(end)]}:
                    ranges.append((start, end, name))
                case _:
                    return f"its header is damaged at {name}"
        for start, end, name in sorted(ranges):
            if start != reached:
                return f"its header is damaged: {name} does not start where the array before it ends"
            reached = end
        if reached != self._data_bytes:
            return f"it is truncated or damaged: it has {self._data_bytes:,} bytes of data, not {reached:,}"
        return None


def find_array(text: str) -> Stored:
    """The array at "file" or "file:name". The file's format is told by its content."""
    path, name = _split(text)
    with _explained(str(path)):
        if path.is_dir():
            raise _Malformed("it is a folder; name a .npy, .npz or .safetensors file")
        start = _start(path)
        if start.startswith(b"\x93NUMPY"):
            if name:
                raise _Malformed(f"a .npy file holds one array, with no name; leave off :{name}")
            return _npy(str(path), path, lambda: path.open("rb"), path.stat().st_size)
        if start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
            return _npz(path, name)
        if _is_safetensors(start):
            file = Safetensors(path)
            return file.find(_choose(name, file.names, path))
        raise _Malformed(_diagnosis(start, "a .npy, .npz or .safetensors file"))


def check_output(text: str) -> None:
    """Refuse a destination that `write_array` could not write."""
    if not text.lower().endswith(SUFFIXES):
        raise InvalidInput(f"cannot write {text}: its name must end in .npy, .npz or .safetensors")
    check_writable(text)


def write_array(text: str, array: NDArray[Any]) -> DType:
    """Save atomically, and give the type saved. NumPy's formats have no bf16, so it widens there, exactly."""
    is_safetensors = text.lower().endswith(".safetensors")
    if array.dtype == DType.bf16.numpy and not is_safetensors:
        array = array.astype(np.float32)
    with atomic_write(text) as file:
        if is_safetensors:
            write_safetensors(file, {RESULT_NAME: array})
        elif text.lower().endswith(".npz"):
            np.savez(file, d=array)
        else:
            _write_npy(file, array)
    return DType.parse(array.dtype)


def write_safetensors(file: IO[bytes], arrays: Mapping[str, NDArray[Any]]) -> None:
    """The widest types come first, and the header is padded, so that every array is aligned."""
    kinds = {dtype: kind for kind, dtype in _SAFETENSORS_TYPES.items()}
    ordered = sorted(arrays.items(), key=lambda item: -item[1].itemsize)
    entries, end = {}, 0
    for name, array in ordered:
        if array.dtype not in kinds:
            raise InvalidInput(f"{name} is {array.dtype}, which gemm does not write to a .safetensors file")
        start, end = end, end + array.nbytes
        entries[name] = {"dtype": kinds[array.dtype], "shape": array.shape, "data_offsets": (start, end)}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    file.write(len(header).to_bytes(8, "little") + header)
    for _, array in ordered:
        file.write(_row_major_bytes(array))


class _Malformed(Exception):
    """What is wrong with a file, to follow its name."""


@contextlib.contextmanager
def _explained(label: str) -> Iterator[None]:
    try:
        yield
    except GemmError:
        raise
    except (_Malformed, OSError) as error:
        raise InvalidInput(f"cannot read {label}: {getattr(error, 'strerror', None) or error}") from None
    except (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError, ValueError) as error:
        raise InvalidInput(f"cannot read {label}: it is truncated or damaged ({error})") from None


def _split(text: str) -> tuple[Path, str | None]:
    """A colon may also be part of the path, as in C:\\weights, or of the name, as in kernel:0."""
    text = os.path.expanduser(text)
    colons = [index for index, character in enumerate(text) if character == ":"]
    splits = [(text, ""), *((text[:index], text[index + 1 :]) for index in colons)]
    existing = (split for split in splits if os.path.isfile(split[0]))
    likely = (split for split in splits if split[0].lower().endswith(SUFFIXES))
    path, name = next(existing, None) or next(likely, splits[0])
    return Path(path), name or None


_PICKLE = "gemm never loads a pickle, since that can run code; save the array as .npy or .safetensors"


def _start(path: Path) -> bytes:
    if path.exists() and not path.is_file() and not path.is_dir():
        raise _Malformed("it is a pipe or a device; save the array to a file first")
    with path.open("rb") as file:
        return file.read(64)


def _is_safetensors(start: bytes) -> bool:
    return start[8:9] == b"{" and start[4:8] == bytes(4)


def _diagnosis(start: bytes, expected: str) -> str:
    if not start:
        return "the file is empty"
    if start.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer, not the data; run `git lfs pull`"
    if re.match(rb"\x80[\x02-\x05]", start):
        return f"it is a pickle. {_PICKLE}"
    return "it is truncated" if len(start) < 9 else f"it is not {expected}"


def _take(file: IO[bytes], size: int) -> bytes:
    data = file.read(size)
    if len(data) < size:
        raise _Malformed("it is truncated")
    return data


def _shape(value: object) -> tuple[int, ...]:
    if not isinstance(value, (list, tuple)) or not all(type(size) is int and size >= 0 for size in value):
        raise _Malformed("its header is damaged: a shape is not a list of sizes")
    if len(value) > _MAX_AXES:
        raise _Malformed(f"the array has {len(value)} axes, and the limit is {_MAX_AXES}")
    return tuple(value)


def _complete(stored: Stored, available_bytes: int) -> Stored:
    if available_bytes < stored.nbytes:
        raise _Malformed(
            f"it is truncated: an array of shape {stored.shape} takes {stored.nbytes:,} bytes, "
            f"and {max(available_bytes, 0):,} are there"
        )
    return stored


def _choose(name: str | None, names: Collection[str], path: Path) -> str:
    """The array that `name` asks for. It may be left out when there is only one."""
    if name is not None and name in names:
        return name
    if not names:
        raise _Malformed("it holds no arrays")
    if name is None and len(names) == 1:
        return next(iter(names))
    shown = sorted(names)[:8]
    listing = f"it holds {', '.join(shown)}" + (f" and {len(names) - 8} more" if len(names) > 8 else "")
    if name is None:
        raise _Malformed(f"name one of its arrays, as in {path}:{shown[0]}; {listing}")
    containing = [other for other in sorted(names) if name.lower() in other.lower()]
    near = list(dict.fromkeys(containing + difflib.get_close_matches(name, names, 5)))[:5]
    raise _Malformed(f"it has no array {name!r}; " + (f"the nearest: {', '.join(near)}" if near else listing))


def _npy(label: str, path: Path, opener: _Opener, file_bytes: int) -> Stored:
    with opener() as file:
        magic = _take(file, 8)
        if magic[:6] != b"\x93NUMPY" or magic[6] not in (1, 2, 3):
            raise _Malformed("it is not in version 1, 2 or 3 of the .npy format")
        header_bytes = int.from_bytes(_take(file, 2 if magic[6] == 1 else 4), "little")
        if header_bytes > _MAX_NPY_HEADER_BYTES:
            raise _Malformed(f"its header is damaged: it claims to take {header_bytes:,} bytes")
        text, offset = _take(file, header_bytes).decode("latin-1"), file.tell()
    try:
        header = ast.literal_eval(re.sub(r"(?<=\d)L\b", "", text))  # Python 2 wrote sizes as 3L
        description, is_fortran, shape = header["descr"], header["fortran_order"], header["shape"]
    except (SyntaxError, ValueError, TypeError, KeyError, RecursionError, MemoryError):
        raise _Malformed("its header is damaged") from None
    stored = Stored(label, path, _shape(shape), _npy_type(description), bool(is_fortran), opener, offset)
    return _complete(stored, file_bytes - offset)


def _npy_type(description: object) -> np.dtype[Any]:
    if not isinstance(description, str):
        raise _Malformed("it holds records, not numbers; save one field")
    if description.lstrip("<>|=").startswith("O"):
        raise _Malformed(f"it holds pickled Python objects. {_PICKLE}")
    if description in _NPY_TYPES:
        return _NPY_TYPES[description]
    if not re.fullmatch(r"[<>|=]?(b1|V1|[iu][1248]|f[248])", description):
        kind = {"c": "complex numbers", "U": "text", "S": "text"}.get(description[1:2], "elements")
        raise _Malformed(f"it holds {kind} of type {description}, and gemm reads real numbers up to fp64")
    return np.dtype(description)


def _npz(path: Path, name: str | None) -> Stored:
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
    if any(member.filename.endswith(".pkl") for member in members):
        raise _Malformed(f"it is a PyTorch checkpoint, which holds a pickle. {_PICKLE}")
    arrays = {member.filename[:-4]: member for member in members if member.filename.endswith(".npy")}
    name = _choose(name, arrays, path)
    member = arrays[name]

    @contextlib.contextmanager
    def opener() -> Iterator[IO[bytes]]:
        with zipfile.ZipFile(path) as archive, archive.open(member) as file:
            yield file

    return _npy(f"{path}:{name}", path, opener, member.file_size)


def _write_npy(file: IO[bytes], array: NDArray[Any]) -> None:
    """`numpy.save` would not say why a write failed, as on a full disk."""
    header = {"descr": array.dtype.str, "fortran_order": False, "shape": array.shape}
    np.lib.format.write_array_header_1_0(file, header)
    file.write(_row_major_bytes(array))


def _row_major_bytes(array: NDArray[Any]) -> memoryview:
    return array.ravel().view(np.uint8).data
