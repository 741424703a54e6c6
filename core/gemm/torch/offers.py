"""Which backend takes a product that PyTorch could compute too, and whether any should."""

from __future__ import annotations

import contextlib
import functools
import os
import warnings

import torch

from gemm.contract import Backend, Device
from gemm.dtypes import DType
from gemm.errors import Unsupported
from gemm.layout import Layout
from gemm.operands import Operand
from gemm.runtime import dispatch
from gemm.runtime.call import Options
from gemm.runtime.problem import Problem, folded_problem
from gemm.runtime.registry import find_backend, open_device
from gemm.spec import Spec
from gemm.torch.tensors import constant

#: The sides of the product that stands for all of a layer's, when only its backend is asked for.
ORDINARY_SIDE = 128


class NotWorthIt(Unsupported):
    """gemm could compute the product, and gains nothing by it."""


def candidates(place: torch.device, name: str | None) -> list[Backend]:
    """The backend of that name, or else those that may be chosen there, best first."""
    return dispatch.automatic_backends(str(place)) if name is None else [find_backend(name)]


def best_offer(problem: Problem, named: Backend | None, device: str) -> dispatch.Offer:
    """A backend that is named takes all that it can. Any other first says whether it would be slower."""
    if named:
        chosen = dispatch.choose_named(problem, named, device, ())
    else:
        if not problem.spec.batch_invariant and (reason := _lag(problem.spec, device)):
            raise NotWorthIt(reason)
        chosen = dispatch.choose_best(problem, device, ())
    if device != "cpu" and not chosen.backend.is_timed_on(chosen.device):
        _say_untimed(chosen.device.description)
    return chosen


def _lag(spec: Spec, device: str) -> str | None:
    """Why the backend that would be chosen is slower at this than the vendor's library, if it is."""
    for backend in dispatch.automatic_backends(device):
        opened = _opened(backend, device)  # type: ignore[arg-type]  # protocols declare no hash
        if opened and not (backend.capabilities.lack(spec) or backend.gives_way(spec, opened)):
            return backend.lag(spec, opened)
    return None


@functools.cache
def _opened(backend: Backend, device: str) -> Device | None:
    with contextlib.suppress(Unsupported):
        return open_device(backend, device)
    return None


@functools.cache
def _say_untimed(card: str) -> None:
    warnings.warn(
        f"gemm's speed has never been measured on the {card}; compare it with `gemm bench`", stacklevel=1
    )


@constant
def multiplies_fp8_blocks(device: torch.device, name: str | None) -> bool:
    """Whether that backend, or else any, has block-scaled FP8 there."""
    return _multiplies_fp8_blocks(device, name)


@functools.cache
def _multiplies_fp8_blocks(place: torch.device, name: str | None) -> bool:
    for backend in candidates(place, name):
        if opened := _opened(backend, str(place)):  # type: ignore[arg-type]  # protocols declare no hash
            own = backend.capabilities_on(opened)
            if "block_scale" in own.features and DType.e4m3 in own.dtypes:
                return True
    return False


def backend_of_layers(
    dtype: torch.dtype, device: str, allows_tf32: bool, batch_invariant: bool, name: str | None
) -> Backend | None:
    """The one that multiplies a converted layer of an ordinary size, or None if PyTorch does."""
    element, named = DType.parse(dtype), None if name is None else find_backend(name)
    operands = {slot: Operand(element, Layout.dense((ORDINARY_SIDE,) * 2)) for slot in "ab"}
    options = Options(batch_invariant=batch_invariant, b_is_transposed=True)
    try:
        problem = folded_problem(operands, with_precision(options, element, allows_tf32, named))
        return best_offer(problem, named, device).backend
    except Unsupported:
        return None


def with_precision(options: Options, dtype: DType, allows_tf32: bool, named: Backend | None) -> Options:
    if allows_tf32 and dtype is DType.fp32 and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0":
        options = options._replace(precision="tf32")
    if named and options.precision not in named.capabilities.features:  # it is permitted, and not demanded
        options = options._replace(precision=None)
    return options
