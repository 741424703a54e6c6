"""PyTorch tensors as operands. This is imported only once a tensor has been seen."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from numpy.typing import NDArray
from torch.autograd import forward_ad

from gemm.arrays.framework import Allocator, Description, Framework, NeedsCopy, Signature
from gemm.arrays.numpy_arrays import host_scratch
from gemm.arrays.torch_routes import NeedsOperator
from gemm.dtypes import DType
from gemm.errors import InvalidInput, OutOfMemory, Unsupported
from gemm.layout import MAX_ALIGNMENT, Layout
from gemm.spec import Operand

# What Inductor's generated code calls in place of `torch.empty_strided`, at a third of the cost.
_empty_on_cpu = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
_empty_on_current_gpu = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
_unpack_dual: Callable[[torch.Tensor], Any] = forward_ad.unpack_dual
_is_jit_tracing, _dispatch_modes = torch._C._is_tracing, torch._C._len_torch_dispatch_stack
_FX_TRACER = torch._C._TorchDispatchModeKey.PROXY

_DEVICE = 4  # its place in a signature
_SAME_WIDTH_INTEGER = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class TorchFramework(Framework):
    name = "PyTorch"
    written = staticmethod(torch._C._increment_version)  # what the public `increment_version` wraps

    def inspect(self, array: Any) -> tuple[int, Signature]:
        try:
            address, strides = array.data_ptr(), array.stride()
        except RuntimeError as error:
            refuse_transforms()
            raise InvalidInput(f"gemm takes dense tensors with memory of their own: {error}") from None
        if _is_jit_tracing() or (_dispatch_modes() and torch._C._get_dispatch_mode(_FX_TRACER)):
            raise NeedsOperator("a trace would not record a plan's kernel; call gemm.matmul instead")
        if array.is_meta:
            raise NeedsOperator("a plan needs tensors with memory, and this one is on the meta device")
        if not address and array.numel():
            raise InvalidInput("it has no memory; its storage may have been freed")
        needs_gradient = (array.requires_grad and torch.is_grad_enabled()) or has_tangent(array)
        return address, (
            self,
            array.shape,
            strides,
            array.dtype,
            array.device,
            address % MAX_ALIGNMENT,
            needs_gradient,
            array.is_neg(),
        )

    def describe(self, signature: Signature) -> Description:
        _, shape, strides, torch_dtype, device, misalignment, needs_gradient, negated = signature
        if needs_gradient:
            raise NeedsOperator(
                "it needs a gradient, which a plan does not compute; call gemm.matmul, or use torch.no_grad()"
            )
        if negated:
            raise NeedsCopy("is a lazily negated view", torch.Tensor.resolve_neg)
        layout = Layout(tuple(shape), strides, misalignment)
        return Description(Operand(DType.parse(torch_dtype), layout), str(device))

    def allocator(self, shape: tuple[int, ...], dtype: DType, like: Signature) -> Allocator:
        torch_dtype, device = getattr(torch, dtype.value), like[_DEVICE]
        too_large = f"{device} cannot hold a {dtype} array of shape {shape}"
        if math.prod(shape) * dtype.itemsize > sys.maxsize:
            raise OutOfMemory(too_large)
        strides, index = _row_major(shape), device.index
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
                raise OutOfMemory(too_large) from error
            return tensor, tensor.data_ptr()

        return allocate

    def scratch(self, size: int, like: Signature) -> Allocator:
        if like[_DEVICE].type == "cpu":
            return partial(host_scratch, size)
        return self.allocator((size,), DType.int8, like)

    def stream(self, like: Signature) -> Callable[[], int]:
        device = like[_DEVICE]
        if device.type == "cpu":
            return lambda: 0
        if device.type == "musa":
            return lambda: int(torch.musa.current_stream(device.index).musa_stream)  # type: ignore[attr-defined]
        # The public torch.cuda.current_stream() costs 40 times as much. Triton and Inductor call this too.
        return partial(torch._C._cuda_getCurrentRawStream, device.index)

    def to_numpy(self, array: Any) -> NDArray[Any]:
        dtype = DType.parse(array.dtype)
        bits = array.detach().resolve_neg().view(_SAME_WIDTH_INTEGER[dtype.itemsize])
        values: NDArray[Any] = bits.cpu().numpy().view(dtype.numpy)
        return values


def transposed(signature: Signature) -> Signature:
    framework, shape, strides, *rest = signature
    return framework, shape[::-1], strides[::-1], *rest


def refuse_transforms() -> None:
    if torch._C._are_functorch_transforms_active():
        raise Unsupported("gemm does not run under the transforms of torch.func; use torch.autograd")


def has_tangent(tensor: torch.Tensor) -> bool:
    return forward_ad._current_level >= 0 and _unpack_dual(tensor).tangent is not None


def _row_major(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The strides of a contiguous tensor, as PyTorch writes them for axes of size 1 too."""
    return torch.empty(shape, device="meta").stride()


def framework_for(tensor_type: Any) -> Framework:
    if tensor_type.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise NeedsOperator(f"a {tensor_type.__name__} defines its own operations; pass a plain tensor")
    return TORCH


TORCH = TorchFramework()
