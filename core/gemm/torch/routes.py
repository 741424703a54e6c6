"""Choosing how the native module serves a signature. It asks once, and keeps the answer in a table."""

from __future__ import annotations

import ctypes
import enum
import functools
import itertools
import math
import struct
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

import torch

from gemm.contract import Backend, Kernel, Operands
from gemm.dtypes import DType
from gemm.errors import InvalidInput, Unsupported
from gemm.layout import Layout
from gemm.native import NativeEntry, NativeRun
from gemm.operands import ROLES, SLOTS, Operand
from gemm.runtime import dispatch
from gemm.runtime.families import layer_problem
from gemm.runtime.problem import Problem, folded_problem
from gemm.runtime.quantizers import best_quantizer, plain_job
from gemm.runtime.registry import find_backend, registry
from gemm.torch import aten
from gemm.torch.handover import has_backend
from gemm.torch.offers import NotWorthIt, best_offer, with_precision
from gemm.torch.tensors import TORCH, stream_on

#: The words of a call that come before those of its arguments, as `call.h` has them.
_ZERO, _ONE, _RESULT, _SCRATCH, _FIRST_ARGUMENT = range(5)
_OPERANDS = struct.Struct("".join("d" if name in ("alpha", "beta") else "Q" for name in Operands._fields))
_DTYPES = {dtype.value: dtype for dtype in DType}
_MOST_REASONS = 100
_UNCOUNTED = ctypes.c_int64()


class Signature(NamedTuple):
    """The question: a call, without its data. `call.h` gives the fields in this order."""

    operator: str
    overload: str
    #: A position in `choices`.
    choice: int
    #: A tensor is (dtype, device, shape, strides, alignment), and a scalar is its kind.
    arguments: list[Any]
    #: Why only PyTorch can serve it, or else empty.
    obstacle: str
    out_is_first: bool
    #: PyTorch's flags, as they bear on this call.
    allows_tf32: bool
    forbids_split_k: bool
    #: Whether the caller is confined to part of the device, as in a green context.
    is_on_a_share: bool


class Action(enum.IntEnum):
    PASS_ON = 0
    RESIZE_OUT = 1
    MULTIPLY = 2


class Route(NamedTuple):
    """The answer. `routes.h` reads the fields in this order."""

    #: By which the module asks for its kernel to be run in Python, and says that it has dropped the route.
    number: int = 0
    action: int = Action.PASS_ON
    #: The address of the counter that each call adds to.
    tally: int = ctypes.addressof(_UNCOUNTED)
    shape: Sequence[int] = ()
    dtype: torch.dtype = torch.uint8
    #: For each field of `Operands`, the word of the call that holds its value.
    sources: Sequence[int] = ()
    scratch_bytes: int = 0
    #: Those of the kernel's `NativeEntry`, and PyTorch's C function that gives the current stream; or all 0.
    run: int = 0
    share: int = 0
    context: int = 0
    read_stream: int = 0


class _Kept(NamedTuple):
    """What a route keeps alive, and runs if its kernel has no native entry."""

    #: None for a quantiser.
    problem: Problem | None
    run: Callable[[Operands, int], None]
    stream: Callable[[], int]
    entry: NativeEntry | None


#: What `enable` has been given. The module knows each by its position, and takes 0 to mean disabled.
choices: list[Backend | None] = [None]
#: Counts of calls, which the module adds to: those taken, by backend, and those passed on, by reason.
taken: dict[str, ctypes.c_int64] = {}
passed: dict[str, ctypes.c_int64] = {}

_kept: dict[int, _Kept] = {}
_numbers = itertools.count(1)
_stream_in_python = functools.cache(stream_on)


def route(*question: Any) -> Route:
    """The fields of a `Signature`, and last the routes that the module has dropped since it last asked."""
    *fields, retired = question
    for number in retired:
        _kept.pop(number, None)
    signature = Signature(*fields)
    if signature.operator in _OF_FP8_LAYERS:
        try:
            return _OF_FP8_LAYERS[signature.operator](signature)
        except (InvalidInput, Unsupported):
            return Route()  # the layer's operator in Python then gives the result, or the error
    return _layer_route(signature) if signature.operator in aten.LAYERS else _operator_route(signature)


def run(number: int, words: list[int]) -> None:
    """Run a route's kernel in Python."""
    problem, launch, stream, _ = _kept[number]
    operands = Operands._make(_OPERANDS.unpack(struct.pack(f"{len(words)}q", *words)))
    if problem is None:
        launch(operands, stream())
        return
    for addresses in problem.launches([getattr(operands, name) for name in SLOTS]):
        launch(operands._replace(**dict(zip(SLOTS, addresses, strict=True))), stream())


def _operator_route(signature: Signature) -> Route:
    try:
        _check_flags(signature)
        arguments, out = _arguments(signature), None
        operator, is_in_place = signature.operator.removesuffix("_"), signature.operator.endswith("_")
        if signature.overload == "out":
            out = arguments.pop()
        elif is_in_place:
            out = arguments[0]
        product = aten.OPERATORS[operator](*arguments)
        if is_in_place:
            product = replace(product, resizes_out=False)
        allows_tf32 = signature.allows_tf32 and operator != "aten::addmv"  # which PyTorch never rounds
        answer, backend = _planned(product, out, choices[signature.choice], signature, allows_tf32)
        return answer._replace(tally=_tally(taken, backend))
    except InvalidInput:
        return Route(tally=_tally(passed, aten.NOT_VALID))
    except Unsupported as refusal:
        return Route(tally=_tally(passed, str(refusal)))


def _layer_route(signature: Signature) -> Route:
    """Under `enable` a layer is counted too, and follows its choice of backend unless it is bound to gemm."""
    *_, tf32, batch_invariant, backend = signature.arguments
    is_bound = batch_invariant or backend is not None
    try:
        product = aten.LAYERS[signature.operator](*_arguments(signature)[:-3])
    except (InvalidInput, Unsupported):
        return Route()
    product = replace(product, options=product.options._replace(batch_invariant=batch_invariant))
    a, named = product.inputs["a"], choices[signature.choice]
    if is_bound:
        named = None if backend is None else find_backend(backend)
    elif not (named or has_backend(a.device, getattr(torch, a.dtype.value))):
        return Route()
    try:
        if not is_bound:
            _check_flags(signature)
        answer, name = _planned(product, None, named, signature, tf32 or signature.allows_tf32)
    except (InvalidInput, NotWorthIt):
        return Route()
    except Unsupported as refusal:
        if product.options.activation:  # the module then takes the gate in steps, whose products come here
            return Route()
        if is_bound:
            raise
        if not named:
            warnings.warn(f"leaving a product to PyTorch: {refusal}", RuntimeWarning, stacklevel=1)
        return Route()
    return answer._replace(tally=_tally(taken, name)) if signature.choice else answer


def _quantizer_route(signature: Signature) -> Route:
    """The first half of `gemm::fp8_linear`. It gives the values, and fills the scales."""
    x, scales = _arguments(signature)
    rows = replace(Layout.dense((math.prod(x.shape[:-1]), x.shape[-1])), alignment=x.layout.alignment)
    job = plain_job(Operand(x.dtype, rows), aten.ROW_BLOCK, DType.e4m3)
    if not (kernel := best_quantizer(job, str(x.device))):
        return Route()
    words = {"a": x.word, "d": _RESULT, "scale_a": scales.word, "scratch": _SCRATCH}
    sources = [words.get(name, _ZERO) for name in Operands._fields]
    return _running(kernel, None, x.device, x.shape, DType.e4m3, sources)


def _fp8_product_route(signature: Signature) -> Route:
    *arguments, batch_invariant, name = _arguments(signature)
    product = aten.fp8_linear(*arguments)
    product = replace(product, options=product.options._replace(batch_invariant=batch_invariant))
    answer, backend = _planned(product, None, name and find_backend(name), signature, allows_tf32=False)
    return answer._replace(tally=_tally(taken, backend)) if signature.choice else answer


_OF_FP8_LAYERS = {
    "gemm::fp8_linear.quantize": _quantizer_route,
    "gemm::fp8_linear.multiply": _fp8_product_route,
}


def _check_flags(signature: Signature) -> None:
    """The other flags only permit what gemm never does: it sums in fp32, and in a fixed order."""
    if signature.forbids_split_k:
        raise NotWorthIt("PyTorch's flags forbid splitting K")


def _arguments(signature: Signature) -> list[Any]:
    if signature.obstacle:
        raise Unsupported(signature.obstacle)
    arguments = []
    for word, given in enumerate(signature.arguments, _FIRST_ARGUMENT):
        if isinstance(given, tuple):
            name, device, shape, strides, alignment = given
            if name not in _DTYPES:
                raise Unsupported(f"gemm does not multiply {name}")
            is_out = signature.out_is_first and word == _FIRST_ARGUMENT
            given = aten.Tensor(_DTYPES[name], Layout(shape, strides, alignment), device, word, is_out)
        arguments.append(aten.Scalar(given, word) if type(given) is int else given)
    if len({x.device for x in arguments if isinstance(x, aten.Tensor)}) > 1:
        raise InvalidInput("the tensors are on different devices")
    return arguments


def _planned(
    product: aten.Product,
    out: aten.Tensor | None,
    named: Backend | None,
    signature: Signature,
    allows_tf32: bool,
) -> tuple[Route, str]:
    """The route, and the name of its backend."""
    inputs, options, a = product.inputs, product.options, product.inputs["a"]
    if any(x.is_out and name != "c" for name, x in inputs.items()):
        raise Unsupported("out overlaps an input")
    options = with_precision(options, a.dtype, allows_tf32, named)

    operands = {name: Operand(x.dtype, x.layout) for name, x in inputs.items()}
    problem = layer_problem(operands, options)
    if problem.is_empty or not problem.spec.k:
        raise NotWorthIt("the product is empty")
    if out and out.dtype is not problem.spec.d.dtype:
        raise InvalidInput("out has another type")
    if out and out.shape != problem.result_shape and product.resizes_out:
        if signature.out_is_first:  # resizing it would change the addend
            raise Unsupported("out overlaps an input")
        return Route(action=Action.RESIZE_OUT, shape=problem.result_shape), ""
    if out:
        if out.layout.may_overlap_itself or not (out.layout.is_dense or product.takes_strided_out):
            raise InvalidInput("out has strides that PyTorch refuses")
        problem = folded_problem(operands | {"d": Operand(out.dtype, out.layout)}, options)

    device = str(a.device)
    offer, stream = best_offer(problem, named, device), _stream_in_python(a.device)
    if signature.is_on_a_share:
        offer = dispatch.offer(problem, offer.backend, offer.device.share(stream()), ())
    kernel, problem = offer.build(), problem.limited_to(offer.backend.capabilities.batch_axes)

    as_launched = replace(problem, transposed=False) if problem.transposed else problem
    result = problem.result_shape, problem.spec.d.dtype
    return _running(kernel, as_launched, a.device, *result, _sources(product, problem)), offer.backend.name


def _running(
    kernel: Kernel,
    problem: Problem | None,
    place: torch.device,
    shape: Sequence[int],
    dtype: DType,
    sources: Sequence[int],
) -> Route:
    """The route to a kernel, whose result has that shape and type."""
    read_stream = _stream_reader(str(place))
    is_native = (
        hasattr(kernel.run, "native_entry") and not (problem and problem.loops) and read_stream is not None
    )
    entry = cast(NativeRun, kernel.run).native_entry() if is_native else None
    _kept[number := next(_numbers)] = _Kept(problem, kernel.run, _stream_in_python(place), entry)
    answer = Route(
        number,
        Action.MULTIPLY,
        shape=shape,
        dtype=getattr(torch, dtype.value),
        sources=sources,
        scratch_bytes=kernel.scratch_bytes,
    )
    if entry:
        return answer._replace(
            run=entry.run, share=entry.share, context=entry.context, read_stream=read_stream or 0
        )
    return answer


def _sources(product: aten.Product, problem: Problem) -> list[int]:
    words = {name: x.word for name, x in product.inputs.items()} | {"d": _RESULT}
    if problem.transposed:
        words = {ROLES[name].partner: word for name, word in words.items()}
    words["alpha"] = product.alpha.word if product.alpha else _ONE
    words["beta"] = product.beta.word if product.beta else _ZERO
    words["scratch"] = _SCRATCH
    return [words.get(name, _ZERO) for name in Operands._fields]


@functools.cache
def _stream_reader(device: str) -> int | None:
    """The function that compiled models call. It is 0 for the CPU, and None if only Python can tell."""
    if registry().manager.hook.gemm_stream(library=TORCH.name, device=device):
        return None
    if device == "cpu":
        return 0
    name = f"aoti_torch_get_current_{device.partition(':')[0]}_stream"
    function = getattr(ctypes.CDLL(torch._C.__file__), name, None)
    return function and ctypes.cast(function, ctypes.c_void_p).value


def _tally(counts: dict[str, ctypes.c_int64], name: str) -> int:
    """A refusal may name sizes, so there is a limit on how many are told apart."""
    name = name if name in counts or len(counts) < _MOST_REASONS else "other reasons"
    return ctypes.addressof(counts.setdefault(name, ctypes.c_int64()))
