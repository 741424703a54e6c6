"""Argument structs, whose fields are read from the C++ source that declares them."""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from gemm import Unsupported
from gemm_kit.launch import Address, Argument, Descriptor, Scalar, Struct

#: Checks a value against a field's type, and gives the argument for it.
Converter = Callable[[Any], Argument]

_INTEGERS: dict[str, type[np.integer[Any]]] = {
    "u8": np.uint8,
    "u16": np.uint16,
    "u32": np.uint32,
    "u64": np.uint64,
    "unsigned": np.uint32,
    "int": np.int32,
    "i64": np.int64,
    "long long": np.int64,
}
_REALS: dict[str, type[np.floating[Any]]] = {"float": np.float32, "double": np.float64}
_NULL = np.uint64(0)

#: As in `const Pair<int>* first` and `int count, strides[2]`.
_FIELDS = re.compile(r"(?:const )?(long long|\w+(?:<[\w, ]+>)?)(\*?) (.+)")
_DECLARATOR = re.compile(r"(\w+)(?:\[(\w+)\])?")
#: Members that take no room: functions, constants and types.
_NO_FIELD = re.compile(
    r"(INLINE|__device__|template|static|static_assert|constexpr|using)\b|(struct|enum) [\w ]+\{"
)


class StructType:
    """A struct that a kernel takes by value. Calling it with each field by name gives the argument.

    A field is a number, a pointer, another struct, or an array of those. `meanings` gives the aliases and
    macros that the declaration uses, such as `Real="float"` or `GEMM_COPIES=2`.
    """

    def __init__(self, source: Path, name: str, **meanings: str | int) -> None:
        self._source, self._name, self._meanings = source, name, meanings

    def __call__(self, /, **values: Any) -> Struct:
        """A pointer takes an `Address` or None, a real number may be a `Scalar`, and an array a sequence."""
        converters = self._converters
        if values.keys() != converters.keys():
            faults = [f"has no field {name}" for name in values if name not in converters]
            faults += [f"needs {name}" for name in converters if name not in values]
            raise TypeError(f"{self} {', and '.join(faults)}")
        fields = []
        for name, convert in converters.items():
            try:
                fields.append(convert(values[name]))
            except TypeError as error:
                raise TypeError(f"{name} in {self}: {error}") from None
            except OverflowError:
                raise Unsupported(f"{name} is {values[name]}, which {self} cannot hold") from None
        return Struct(tuple(fields), self._name)

    def __str__(self) -> str:
        return f"struct {self._name} of {self._source.name}"

    @functools.cached_property
    def _converters(self) -> Mapping[str, Converter]:
        converters = {}
        for kind, name, length in self._declarations():
            convert = _converter(str(self._meanings.get(kind, kind)))
            if length and not (length := str(self._meanings.get(length, length))).isdecimal():
                raise TypeError(f"{self} needs a number for {length}")
            converters[name] = _array_of(convert, int(length)) if length else convert
        return converters

    def _declarations(self) -> Iterator[tuple[str, str, str | None]]:
        """Each field's type, name and length. What might be a field and is not understood is an error."""
        for member in self._members():
            if _NO_FIELD.match(member):
                continue
            fields = _FIELDS.fullmatch(member)
            names = [_DECLARATOR.fullmatch(text) for text in fields[3].split(", ")] if fields else []
            # In `int* a, b`, only a is a pointer.
            if not fields or not all(names) or (fields[2] and len(names) > 1):
                raise TypeError(f"cannot read `{member}` in {self}; declare it as `Type name;`")
            yield from ((fields[2] or fields[1], name[1], name[2]) for name in names if name)

    def _members(self) -> Iterator[str]:
        """Each statement of the struct's body, up to its semicolon or its opening brace."""
        text = re.sub(r"//[^\n]*|/\*.*?\*/", " ", self._source.read_text("utf-8"), flags=re.DOTALL)
        _, *bodies = re.split(rf"^struct {self._name} \{{", text, flags=re.MULTILINE)
        if len(bodies) != 1:
            raise TypeError(f"{self._source} needs one line that starts `struct {self._name} {{`")
        depth = 0
        for text, end in re.findall(r"([^{};]*)([{};])", re.sub(r"\b(public|private):", " ", bodies[0])):
            if depth == 0:
                if "#" in text:
                    raise TypeError(f"the fields of {self} may not depend on the preprocessor")
                if end == "}":
                    return
                if member := " ".join(text.split()) + end.strip(";"):
                    yield member
            depth += (end == "{") - (end == "}")


def _converter(kind: str) -> Converter:
    if kind in _INTEGERS:
        return _integer(kind)
    if kind in _REALS:
        return functools.partial(_real, _REALS[kind])
    return _pointer if kind == "*" else functools.partial(_struct, kind)


@functools.cache
def _integer(name: str) -> Converter:
    kind = _INTEGERS[name]
    least, most = np.iinfo(kind).min, np.iinfo(kind).max

    @functools.lru_cache(maxsize=4096, typed=True)
    def convert(value: Any) -> Argument:
        if not least <= operator.index(value) <= most:
            raise OverflowError
        return kind(value)

    return convert


def _real(kind: type[np.floating[Any]], value: Any) -> Argument:
    if isinstance(value, Scalar) and value.type is kind:
        return value
    if isinstance(value, (int, float, kind)):
        return kind(value)
    raise TypeError(f"it takes a number or a Scalar of {kind.__name__}, not {value!r}")


def _pointer(value: Any) -> Argument:
    if value is None:
        return _NULL
    if isinstance(value, Address):
        return value
    raise TypeError(f"it takes an Address or None, not {value!r}")


def _struct(kind: str, value: Any) -> Argument:
    if isinstance(value, (Struct, Descriptor)) and value.name == kind:
        return value
    given = f"a {value.name or 'struct with no name'}" if isinstance(value, Struct) else repr(value)
    raise TypeError(f"it takes a {kind}, not {given}")


def _array_of(convert: Converter, length: int) -> Converter:
    def convert_all(values: Any) -> Argument:
        if len(values) != length:
            raise TypeError(f"it takes {length} values, not {len(values)}")
        return Struct(tuple(map(convert, values)))

    return convert_all
