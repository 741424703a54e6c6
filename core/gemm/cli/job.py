"""From the arguments of `gemm run` to a job: each input's source, shape, type and order, but no data."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemm.checkpoints import load_weight
from gemm.cli.conversion import Conversion, convert, type_name
from gemm.codec.encoding import quantize
from gemm.dtypes import INPUTS, DType
from gemm.epilogue import GATES
from gemm.errors import InvalidInput
from gemm.formats import PACKED, Block, Format, Scale, spelling
from gemm.layout import Layout, Order
from gemm.operands import SCALES, Role
from gemm.packed import Packed
from gemm.packing import PackedBytes
from gemm.plumbing.array_files import Stored, find_array
from gemm.runtime.binding import check_factors
from gemm.runtime.call import Options
from gemm.runtime.problem import Problem, literal_problem
from gemm.spec import Operand, Spec, matrix_shape, product_sizes
from gemm.verification import normal
from gemm.verification.packed_data import packed_data

Shape = tuple[int, int, int]

_RANDOM = re.compile(r"random(?::(.*))?", re.IGNORECASE)
#: What NumPy saves e4m3 as, and several other 8-bit types.
_RAW_BYTE = np.dtype("V1")
#: Experts' shares of the tokens then vary by about a third.
_ROUTER_BALANCE = 10.0


@dataclass(frozen=True)
class Layer:
    """A layer of a quantised checkpoint."""

    folder: str
    name: str
    weight: Packed


@dataclass(frozen=True)
class Request:
    """What the user asked for. Each array is "file", "file:name" or "random"."""

    a: str = "random"
    b: str = "random"
    c: str | None = None
    bias: str | None = None
    scale_a: str | None = None
    scale_b: str | None = None
    shape: Shape | None = None
    batch: int | None = None
    #: If not 0, the product is grouped, along M or else along K.
    experts: int = 0
    along_k: bool = False
    dtype: DType | None = None
    packed_a: Format | None = None
    packed_b: Format | None = None
    #: What `b` names, if that is not an array.
    layer: Layer | None = None
    layout: str | None = None
    transpose_a: bool = False
    transpose_b: bool = False
    alpha: float = 1.0
    beta: float | None = None
    options: Options = field(default_factory=Options)


@dataclass(frozen=True)
class Input:
    """One array to be multiplied or added: a file's, or random."""

    shape: tuple[int, ...]
    dtype: DType
    order: Order = "r"
    stored: Stored | None = None
    is_transposed: bool = False
    #: If it is packed. K runs along memory, so its order is "r" as A, and "c" as B.
    format: Format | None = None
    layer: Layer | None = None
    #: For random offsets: the length of the axis that they divide.
    divides: int | None = None

    @property
    def operand(self) -> Operand:
        if self.format:
            return Operand.factor("a" if self.order == "r" else "b", self.format, self.shape)
        return Operand(self.dtype, Layout.dense(self.shape, self.order))

    @property
    def source(self) -> str:
        if self.layer:
            return f"{self.layer.folder}:{self.layer.name}"
        return self.stored.label if self.stored else "random"

    def load(self, seed: int) -> tuple[Any, Conversion | None]:
        """The values, and what converting them did."""
        if self.layer:
            return self.layer.weight.T, None
        if not (packing := self.operand.packing):
            return self._dense(seed)
        is_b = self.order == "c"
        if self.stored is None:
            return packed_data(self.operand, "random", seed, is_b=is_b), None
        values, conversion = self._dense(seed)
        data = quantize(values.swapaxes(-1, -2) if is_b else values, packing)
        return PackedBytes(data, packing, is_b), conversion

    def _dense(self, seed: int) -> tuple[NDArray[Any], Conversion | None]:
        if self.divides is not None:
            return routed_offsets(self.divides, self.shape[0], np.random.default_rng(seed)), None
        if self.stored is None:
            return normal(self.shape, self.dtype, seed=seed, order=self.order), None
        values = self.stored.read()
        values = values.view(self.dtype.numpy) if values.dtype == _RAW_BYTE else values
        values, conversion = convert(values, self.dtype, self.stored.label)
        return values.swapaxes(-1, -2) if self.is_transposed else values, conversion


@dataclass(frozen=True)
class Job:
    #: By argument of `gemm.matmul`: a and b, and perhaps offsets, c, bias and scales.
    inputs: dict[str, Input]
    request: Request
    problem: Problem

    @property
    def result(self) -> Operand:
        return Operand(self.problem.spec.d.dtype, Layout.dense(self.problem.result_shape))

    @property
    def operands(self) -> dict[str, Operand]:
        return {name: given.operand for name, given in self.inputs.items()} | {"out": self.result}

    @property
    def read(self) -> list[str]:
        """The inputs that a kernel reads, which C is not at a beta of 0."""
        return [name for name in self.inputs if name != "c" or self.request.beta != 0]

    def with_blocks(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        """Arrays by their arguments' names, as keywords of `gemm.matmul`."""
        blocks = {role.name: getattr(self.request.options, role.block) for role in SCALES}
        return {name: Scale(x, block) if (block := blocks.get(name)) else x for name, x in arrays.items()}


def make_job(request: Request, default_shape: Shape) -> Job:
    """Settle all that the request leaves open, reading only the files' headers."""
    a, b = _factors(request, default_shape)
    inputs = {"a": a, "b": b}
    if request.experts:
        inputs["offsets"] = _offsets(request, a, b)
    product = _problem(inputs, request.options._replace(block_a=None, block_b=None))
    out, columns = product.spec.d.dtype, product.spec.sum_columns
    check_factors(product.spec, request.alpha, request.beta or 0.0, "scale the inputs, or pass --dtype fp64")
    for name, text, shape in (
        (
            "c",
            request.c,
            (*product.result_shape[:-1], columns) if product.spec.halves == 2 else product.result_shape,
        ),
        ("bias", request.bias, (columns,)),
    ):
        if text is not None:
            file = _file(text)
            inputs[name] = _from_file(file, _addend_type(file, out), False) if file else Input(shape, out)
    for role in SCALES:
        if (text := getattr(request, role.name)) is not None:
            is_transposed = getattr(request, f"transpose_{role.factor}")
            inputs[role.name] = _scales(
                role, _file(text), product.spec, getattr(request.options, role.block), is_transposed
            )
    return Job(inputs, request, _problem(inputs, request.options))


def _factors(request: Request, default_shape: Shape) -> tuple[Input, Input]:
    """A random factor takes K from the other's file, and its other sizes from the request."""
    a_file, b_file = _file(request.a), None if request.layer else _file(request.b)
    a_type, b_type = _input_types(a_file, b_file, request.dtype)
    # A file is packed from its values in fp32.
    a = a_file and _from_file(a_file, DType.fp32 if request.packed_a else a_type, request.transpose_a)
    b = b_file and _from_file(b_file, DType.fp32 if request.packed_b else b_type, request.transpose_b)
    b = _from_layer(request.layer, request.packed_b) if request.layer else b

    m, n, k = request.shape or default_shape
    halves = 2 if request.options.activation in GATES else 1
    if a:
        k = a.shape[-1]
    elif b:
        k = b.shape[-2] if len(b.shape) > 1 else b.shape[0]
    batch = () if request.batch is None else (request.batch,)
    if batch and a and b:
        raise InvalidInput("--batch is for random data; a file's own leading axes are its batch")
    a = a or Input((*batch, _random_size(request.a, m), k), a_type, "c" if request.transpose_a else "r")
    stack = (request.experts,) if request.experts and not request.along_k else batch
    b = b or Input((*stack, k, _random_size(request.b, halves * n)), b_type, "c")
    if request.layout:
        a, b = _in_order(a, request.layout[0]), _in_order(b, request.layout[1])
    _check_sizes(a, b, request.shape, halves)
    a = _packed(a, request.packed_a, "r", request.layout and request.layout[0])
    b = _packed(b, b.format or request.packed_b, "c", request.layout and request.layout[1])
    return a, b


def routed_offsets(tokens: int, experts: int, random: np.random.Generator) -> NDArray[np.int32]:
    """As from a router that favours some experts."""
    shares = random.dirichlet(np.full(experts, _ROUTER_BALANCE))
    return random.multinomial(tokens, shares).cumsum(dtype=np.int32)


def _offsets(request: Request, a: Input, b: Input) -> Input:
    stack = () if request.along_k else (request.experts,)
    if len(a.shape) != 2 or len(b.shape) < 2 or b.shape[:-2] != stack:
        wanted = "[K, N]" if request.along_k else f"[{request.experts}, K, N]"
        raise InvalidInput(
            f"these experts need A as [M, K] and B as {wanted}, not shapes {a.shape} and {b.shape}"
        )
    return Input((request.experts,), DType.int32, divides=a.shape[1 if request.along_k else 0])


def find_layer(text: str) -> Layer | None:
    """The layer that "FOLDER:NAME" names, or None if the text names no folder."""
    if os.path.isdir(os.path.expanduser(text)) and not _RANDOM.fullmatch(text):
        raise InvalidInput(f"{text} is a folder; name a layer of its checkpoint, as {text}:NAME")
    folder, _, name = text.rpartition(":")
    if _RANDOM.fullmatch(text) or not os.path.isdir(folder := os.path.expanduser(folder)):
        return None
    return Layer(folder, name, load_weight(folder, name))


def _from_layer(layer: Layer, wanted: Format | None) -> Input:
    format = layer.weight.packing.format
    if wanted and wanted not in (format, PACKED[format.name]):
        raise InvalidInput(f"{layer.name} is {spelling(format)}, not {wanted}; give --dtype only A's type")
    return Input(layer.weight.T.shape, DType.fp32, "c", format=format, layer=layer)


def _packed(given: Input, format: Format | None, order: Order, asked: str | None) -> Input:
    if format is None:
        return given
    if len(given.shape) < 2:
        raise InvalidInput(f"{given.source} is a vector, and only a matrix can be packed")
    if asked not in (None, order):
        raise InvalidInput("a packed factor runs along K, as in --layout rc")
    if format.permuted and given.stored:
        raise InvalidInput("only random data and a checkpoint's layer can be permuted")
    return replace(given, order=order, format=format)


def _scales(role: Role, file: Stored | None, spec: Spec, block: Block | None, is_transposed: bool) -> Input:
    """Random ones are for each row of A, column of B or block. A file's are stored as their operand is."""
    if file is None:
        return Input(matrix_shape(role, product_sizes(spec.m, spec.sum_columns, spec.k), block), DType.fp32)
    _check_is_typed(file)
    return _from_file(file, DType.fp32, is_transposed) if file.shape else Input((), DType.fp32, "r", file)


def _problem(inputs: dict[str, Input], options: Options) -> Problem:
    return literal_problem({name: given.operand for name, given in inputs.items()}, options)


def _file(text: str) -> Stored | None:
    return None if _RANDOM.fullmatch(text) else find_array(text)


def _random_size(text: str, default: int) -> int:
    size = text.partition(":")[2]
    if size and not re.fullmatch(r"[0-9]{1,18}", size):
        raise InvalidInput(
            f"cannot read {text!r}; write random:512 for an A of 512 rows or a B of 512 columns"
        )
    return int(size) if size else default


def _input_types(a: Stored | None, b: Stored | None, wanted: DType | None) -> tuple[DType, DType]:
    files = [file for file in (a, b) if file]
    for file in files:
        if file.dtype == _RAW_BYTE and wanted is not DType.e4m3:
            raise InvalidInput(
                f"{file.label} holds 8-bit elements, and NumPy did not record their type; "
                "if they are float8_e4m3fn, pass --dtype e4m3"
            )
    if wanted or not files:
        return wanted or DType.bf16, wanted or DType.bf16
    types = [_own_type(file) for file in files]
    first, last = types[0], types[-1]
    if first is not last and not (first.is_fp8 and last.is_fp8):
        raise InvalidInput(
            f"{files[0].label} is {first} and {files[1].label} is {last}; "
            f"pass --dtype {first} or --dtype {last} to multiply both in one type"
        )
    return first, last


def _own_type(file: Stored) -> DType:
    for dtype in INPUTS:
        if dtype.value == file.dtype.name:
            return dtype
    raise InvalidInput(
        f"{file.label} holds {type_name(file.dtype)}, which gemm does not multiply; "
        "convert it with --dtype, such as --dtype int8 or --dtype fp64"
    )


def _addend_type(file: Stored, out: DType) -> DType:
    """C and the bias have the output's type or fp32, whichever keeps more of the file's."""
    _check_is_typed(file)
    return out if file.dtype.name == out.value or out is DType.fp64 else DType.fp32


def _check_is_typed(file: Stored) -> None:
    if file.dtype == _RAW_BYTE:
        raise InvalidInput(f"{file.label} holds 8-bit elements of no stated type; save it as fp32")


def _from_file(file: Stored, dtype: DType, transpose: bool) -> Input:
    if not file.shape:
        raise InvalidInput(f"{file.label} is a single number, not a matrix or a vector")
    if len(file.shape) == 1:
        return Input(file.shape, dtype, "r", file)
    shape = (*file.shape[:-2], *file.shape[:-3:-1]) if transpose else file.shape
    return Input(shape, dtype, "r" if file.is_fortran == transpose else "c", file, transpose)


def _in_order(given: Input, letter: str) -> Input:
    return replace(given, order="c" if letter == "c" and len(given.shape) > 1 else "r")


def _check_sizes(a: Input, b: Input, wanted: Shape | None, halves: int) -> None:
    m, k = (1, *a.shape)[-2:]
    rows, n = b.shape[-2:] if len(b.shape) > 1 else (b.shape[0], 1)
    if rows != k:
        name, given = ("b", b) if n == k else ("a", a)
        hint = f"; {'leave off' if given.is_transposed else 'try'} --transpose-{name}"
        raise InvalidInput(
            f"cannot multiply shapes {a.shape} ({a.source}) and {b.shape} ({b.source}): "
            f"A has {k} columns and B has {rows} rows" + (hint if n == k or m == rows else "")
        )
    if wanted and wanted != (m, n // halves, k):
        asked = "x".join(map(str, wanted))
        raise InvalidInput(
            f"--shape is {asked}, but A and B make it {m}x{n // halves}x{k}; leave --shape off"
        )
