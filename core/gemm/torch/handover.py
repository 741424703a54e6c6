"""Which calls of a converted layer are left to PyTorch's `linear`. `torch.compile` traces all of this."""

from __future__ import annotations

import functools
import warnings
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Linear, functional
from torch.overrides import _get_current_function_mode_stack
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from gemm.dtypes import DType
from gemm.errors import GemmError
from gemm.runtime.dispatch import automatic_backends
from gemm.runtime.registry import open_device
from gemm.torch.calls import lowered_dtype
from gemm.torch.obstacles import obstacle
from gemm.torch.repeats import is_fx_tracing
from gemm.torch.tensors import FLOATS, PLAIN_CLASSES, constant

_STOCK_LINEAR = torch._C._nn.linear

_function_modes = torch._C._len_torch_function_stack
_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_transformed = torch._C._are_functorch_transforms_active
_is_jit_tracing = torch._C._is_tracing


def patch() -> str | None:
    """What has been patched on the way of `nn.Linear` to its product, even before gemm was imported."""
    if functional.linear is not _STOCK_LINEAR:
        return "torch.nn.functional.linear has been replaced"
    is_own = is_defined_in(Linear.forward, "torch.nn.modules.linear")
    return None if is_own else "torch.nn.Linear.forward has been replaced"


@constant
def is_defined_in(function: Any, module: str) -> bool:
    """A wrapper may copy a function's names, and never has its globals."""
    return type(function) is FunctionType and function.__globals__.get("__name__") == module


def suits_operator(input: Any, weight: Any, bias: Any, is_bound: bool) -> bool:
    """Whether `gemm::linear` may have a call on plain tensors. It hands over whatever C++ can tell."""
    if type(input) not in PLAIN_CLASSES or type(weight) not in PLAIN_CLASSES:
        return False
    if bias is not None and type(bias) not in PLAIN_CLASSES:
        return False
    if is_dynamo_compiling():
        return not (may_be_stored() or reason_to_hand_over(input, weight, bias, is_bound))
    if (_function_modes() or _dispatch_modes()) and (overriding_mode() or is_fx_tracing()):
        return False
    return not (input.is_nested or _is_transformed() or _is_jit_tracing())


def may_be_stored() -> bool:
    """A graph that is being recorded holds `gemm::matmul`, which runs where no native module can be built."""
    return _is_exporting() if is_dynamo_compiling() else is_fx_tracing() or _is_jit_tracing()


@constant
def _is_exporting() -> bool:
    """In some releases, Dynamo answers the public question with True under `torch.compile` too."""
    flags = vars(torch.compiler)
    return bool(flags.get("_is_exporting_flag", flags["_is_compiling_flag"]))


def is_ordinary(weight: Any, bias: Any) -> bool:
    """Whether `linear` takes these parameters as gemm does, for any input that gemm accepts with them."""
    try:
        dtype = weight.dtype
        return (
            dtype in FLOATS
            and weight.ndim == 2
            and (bias is None or (bias.dtype is dtype and bias.ndim == 1))
        )
    except AttributeError:
        return False


def reason_to_hand_over(input: Any, weight: Any, bias: Any, is_bound: bool) -> str | None:
    """None if gemm gives what `linear` would.

    A layer `is_bound` to gemm if it is batch-invariant or names a backend. It is then left to the backend to
    refuse a device.
    """
    named = [("the weight", weight), ("the input", input), *([] if bias is None else [("the bias", bias)])]
    if reason := obstacle(*named) or overriding_mode():
        return reason
    dtype, device = lowered_dtype(weight) or weight.dtype, weight.device
    for name, tensor in named:
        if type(tensor) is not Tensor and _marks_results(type(tensor)):
            return f"{name} is a {type(tensor).__name__}, which the result must be too"
        is_alike = tensor.dtype == weight.dtype or lowered_dtype(tensor) == dtype
        if dtype not in FLOATS or not is_alike or tensor.device != device:
            return f"{name} is {tensor.dtype} on {tensor.device}"
    if weight.ndim != 2 or input.ndim == 0 or (bias is not None and bias.ndim != 1):
        return "the weight is not a matrix, or the bias is not a vector"
    # To `torch.jit.trace` a size is a tensor, and it warns of each comparison.
    is_traced = not torch.compiler.is_compiling() and _is_jit_tracing()
    if not is_traced and (
        input.shape[-1] != weight.shape[1] or (bias is not None and bias.shape[0] != weight.shape[0])
    ):
        return "the sizes of the input, the weight and the bias differ"
    if not is_bound and not has_backend(device, dtype):
        return f"no backend multiplies {dtype} on {device}"
    return None


def overriding_mode() -> str | None:
    """PyTorch's own modes trace, count or choose a default device. Any other may redefine `linear`."""
    modes = _get_current_function_mode_stack()  # type: ignore[no-untyped-call]
    if not is_dynamo_compiling():  # which does not run under a dispatch mode
        modes += _get_current_dispatch_mode_stack()
    for mode in modes:
        if not type(mode).__module__.startswith("torch."):
            return f"the mode {type(mode).__name__} is active"
    return None


@constant
def _marks_results(kind: Any) -> bool:
    """As a subclass of `Tensor` does that inherits its `__torch_function__`."""
    return getattr(kind.__torch_function__, "__func__", None) is Tensor.__torch_function__.__func__  # type: ignore[attr-defined]


@constant
def has_backend(device: torch.device, dtype: torch.dtype) -> bool:
    return dtype in _multiplied_on(device)


@functools.cache
def _multiplied_on(device: torch.device) -> set[torch.dtype]:
    found: set[torch.dtype] = set()
    refusals = []
    for backend in automatic_backends(str(device)):
        try:
            open_device(backend, str(device))
        except GemmError as refusal:
            refusals.append(str(refusal))
            continue
        found.update(dtype for dtype in FLOATS if DType.parse(dtype) in backend.capabilities.dtypes)
    if refusals and not found:  # perhaps a fault of the installation
        why = "; ".join(dict.fromkeys(refusals))
        warnings.warn(f"leaving the layers on {device} to PyTorch: {why}", RuntimeWarning, stacklevel=1)
    return found
