"""PyTorch tensors as operands."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch.autograd import forward_ad

from gemm.contract import Allocator, ArrayLibrary, Description, Flaw, Recogniser
from gemm.dtypes import DType
from gemm.errors import InvalidInput, OutOfMemory, Unsupported
from gemm.layout import Layout
from gemm.operands import Operand
from gemm.runtime.libraries import Arrays
from gemm.torch import repeats
from gemm.torch.repeats import bytes_reached, is_fx_tracing

Function = TypeVar("Function", bound=Callable[..., Any])

#: The types that a converted layer multiplies. gemm widens a product of int8 or FP8, and PyTorch does not.
FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
#: Those that autocast changes, and that may be quantised or meet a packed weight.
FLOATS_TO_FP32 = (torch.bfloat16, torch.float16, torch.float32)
#: The classes of tensor that need no further look.
PLAIN_CLASSES = (torch.Tensor, torch.nn.Parameter)

# What Inductor's generated code calls in place of `torch.empty_strided`, at a third of the cost.
_empty_on_cpu = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
_empty_on_current_gpu = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
_unpack_dual: Callable[[torch.Tensor], Any] = forward_ad.unpack_dual
_is_jit_tracing = torch._C._is_tracing
#: The `__torch_function__` that a subclass inherits from `Tensor`, and the one from `Parameter`.
_PLAIN_FUNCTIONS = (torch.Tensor.__torch_function__.__func__, torch.nn.Parameter.__torch_function__)  # type: ignore[attr-defined]

_HAS_FP32_PRECISION = hasattr(torch._C, "_get_fp32_precision_getter")
_OWN_OPERATIONS = "a {} defines its own operations; pass a plain tensor"
_SAME_WIDTH_INTEGER = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class OutOfTensorMemory(OutOfMemory, torch.OutOfMemoryError):
    """Programs that retry with a smaller batch catch PyTorch's error."""


class TorchLibrary(ArrayLibrary):
    name = "PyTorch"
    out_of_memory = OutOfTensorMemory
    written = staticmethod(torch._C._increment_version)  # what the public `increment_version` wraps

    def obstacle(self, array: Any) -> str | None:
        """`gemm.matmul` gives such a call to its operator, and a plan refuses it."""
        if not is_plain(type(array)):
            return _OWN_OPERATIONS.format(type(array).__name__)
        if _is_jit_tracing() or is_fx_tracing():
            return "a trace would not record a plan's kernel; call gemm.matmul instead"
        if array.is_meta:
            return "a plan needs tensors with memory, and this one is on the meta device"
        if (array.requires_grad and torch.is_grad_enabled()) or has_tangent(array):
            return (
                "it needs a gradient, which a plan does not compute; call gemm.matmul, or use torch.no_grad()"
            )
        return None

    def inspect(self, array: Any) -> tuple[int, Description | Flaw]:
        try:
            address, strides = array.data_ptr(), array.stride()
        except RuntimeError as error:
            refuse_transforms()
            raise InvalidInput(f"gemm takes dense tensors with memory of their own: {error}") from None
        if array._is_zerotensor():  # autograd makes these
            return address, Flaw("is a zero tensor with no memory", torch.zeros_like)
        if reach := bytes_reached(array.shape, strides, array.dtype):
            offset = array.storage_offset() * array.itemsize
            _check_storage(0 if address == offset else array.untyped_storage().nbytes(), offset + reach)
        if array.is_neg():
            return address, Flaw("is a lazily negated view", torch.Tensor.resolve_neg)
        operand = Operand(DType.parse(array.dtype), Layout(tuple(array.shape), strides, address))
        return address, Description(operand, str(array.device), place=array.device)

    def recogniser(self, arrays: Sequence[Any]) -> Recogniser:
        return repeats.recogniser(arrays)

    def allocator(
        self, shape: tuple[int, ...], dtype: DType, like: Description, strides: tuple[int, ...] = ()
    ) -> Allocator:
        torch_dtype, device = getattr(torch, dtype.value), like.place
        too_large = f"{device} cannot hold a {dtype} array of shape {shape}"
        if math.prod(shape) * dtype.itemsize > sys.maxsize:
            raise OutOfTensorMemory(too_large)
        strides, index = strides or _row_major(shape), device.index
        is_cpu, is_cuda = device.type == "cpu", device.type == "cuda"

        def allocate() -> tuple[torch.Tensor, int]:
            try:
                if is_cpu:
                    tensor = _empty_on_cpu(shape, strides, torch_dtype)
                elif is_cuda and torch._C._cuda_getDevice() == index:
                    tensor = _empty_on_current_gpu(shape, strides, torch_dtype)
                else:
                    tensor = torch.empty_strided(shape, strides, dtype=torch_dtype, device=device)
            except RuntimeError as error:
                if "memory" not in str(error):
                    raise
                raise OutOfTensorMemory(f"{too_large}: {error}") from error
            return tensor, tensor.data_ptr()

        return allocate

    def scratch(self, size: int, like: Description) -> Allocator:
        is_aligned = like.place.type == "cuda"  # to 512 bytes
        return self.allocator((size,), DType.int8, like) if is_aligned else super().scratch(size, like)

    def stream(self, like: Description) -> Callable[[], int]:
        device = like.place
        if device.type == "cpu":
            return lambda: 0
        if device.type == "cuda":
            # The public torch.cuda.current_stream() costs 40 times as much. Inductor calls this too.
            return partial(torch._C._cuda_getCurrentRawStream, device.index)
        accelerator = torch.accelerator.current_accelerator()
        if (
            accelerator is None
            or accelerator.type != device.type
            or not hasattr(torch.Stream, "native_handle")
        ):
            raise Unsupported(
                f"PyTorch does not give the handle of its stream on {like.device}; "
                "that device's plugin must, in the hook gemm_stream"
            )
        return lambda: int(torch.accelerator.current_stream(device).native_handle)  # type: ignore[attr-defined]

    def to_numpy(self, array: Any) -> NDArray[Any]:
        if not is_plain(type(array)):
            raise Unsupported(_OWN_OPERATIONS.format(type(array).__name__))
        dtype = DType.parse(array.dtype)
        check_memory(array)
        array = torch.zeros_like(array) if array._is_zerotensor() else array
        bits = array.detach().resolve_neg().view(_SAME_WIDTH_INTEGER[dtype.itemsize])
        values: NDArray[Any] = bits.cpu().numpy().view(dtype.numpy)
        return values

    def from_numpy(self, values: NDArray[Any], like: Any) -> torch.Tensor:
        tensor = torch.from_numpy(values)
        if values.size == 1:  # a CUDA graph can capture a fill, and not a copy from the host
            return torch.full(values.shape, values.item(), dtype=tensor.dtype, device=like.device)
        return tensor.to(like.device)

    def host_view(self, array: Any) -> NDArray[Any] | None:
        if not array.is_cpu or not is_plain(type(array)) or array.is_floating_point():
            return None
        check_memory(array, "offsets")
        return np.array(array.tolist(), np.int64)

    def rearranged(self, array: Any, change: Callable[[Any], Any]) -> Any:
        """It stays on its device, so nothing waits, and a CUDA graph can capture it."""
        return change(array)

    def converted(self, array: Any, dtype: DType) -> Any:
        check_memory(array, "offsets" if dtype is DType.int32 else "a scale")
        return array.clamp(0, 2**31 - 1).int() if dtype is DType.int32 else array.float()


def stream_on(place: torch.device) -> Callable[[], int]:
    """What gives the handle of the current stream there. The device's plugin is asked before PyTorch."""
    like = Description(Operand(DType.int8, Layout((), ())), str(place), place=place)
    return Arrays(TORCH, like, str(place), {}).stream()


def check_memory(tensor: Any, name: str = "") -> None:
    """Refuse a tensor that has outlived its memory, before PyTorch's own operations crash on it."""
    if torch.compiler.is_compiling() or _is_jit_tracing() or not isinstance(tensor, torch.Tensor):
        return
    if not is_plain(type(tensor)) or not torch._C._has_storage(tensor) or tensor.is_nested:
        return
    if reach := bytes_reached(tensor.shape, tensor.stride(), tensor.dtype):
        offset = int(tensor.storage_offset()) * tensor.itemsize
        _check_storage(tensor.untyped_storage().nbytes(), offset + reach, name and f"{name}: ")


def check_values(first: torch.Tensor, *others: torch.Tensor | None) -> None:
    """One meta tensor brings a real call to the fake kernel, whose result would be unwritten memory."""
    if not first.is_meta and any(x is not None and x.is_meta for x in others):
        raise InvalidInput(f"the input is on {first.device}, and another tensor is on meta and has no values")


def _check_storage(held: int, needed: int, prefix: str = "") -> None:
    """A storage can be resized under its views, as sharded training does between layers."""
    if held < needed:
        raise InvalidInput(
            f"{prefix}it has no memory for its elements, since its storage was freed or shrunk: "
            f"that holds {held:,} bytes, and {needed:,} are needed"
        )


def constant(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, which would spend seconds on importing the compiler.

    Dynamo looks through `functools.cache`, so a cached function is called from a plain one that is marked.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant
def allows_tf32() -> bool:
    """By PyTorch's flags, in a product on a GPU. Once the newer flag is set, reading the older raises."""
    flags = torch.backends.cuda.matmul
    is_set = flags.fp32_precision == "tf32" if _HAS_FP32_PRECISION else flags.allow_tf32
    return is_set and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"


def refuse_transforms() -> None:
    if torch._C._are_functorch_transforms_active():
        raise Unsupported("gemm does not run under the transforms of torch.func; use torch.autograd")


def has_tangent(tensor: torch.Tensor) -> bool:
    return forward_ad._current_level >= 0 and _unpack_dual(tensor).tangent is not None


def _row_major(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The strides of a contiguous tensor, as PyTorch writes them for axes of size 1 too."""
    return torch.empty(shape, device="meta").stride()


def is_plain(tensor_type: Any) -> bool:
    """Whether a tensor's values are those in its memory, and its operations are PyTorch's own."""
    function = getattr(tensor_type.__torch_function__, "__func__", tensor_type.__torch_function__)
    return tensor_type.__torch_dispatch__ is torch.Tensor.__torch_dispatch__ and function in _PLAIN_FUNCTIONS


TORCH = TorchLibrary()
