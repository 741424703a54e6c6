"""`quantize` and `pack` of tensors: by a backend's kernel if it has one, and as operators for compilers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gemm.codec.decoding import dequantize
from gemm.codec.encoding import quantize_stack
from gemm.codec.scaling import scaled, scales_lead
from gemm.contract import Description, Operands, Quantization
from gemm.dtypes import DType
from gemm.formats import Block, block_counts
from gemm.layout import MAX_ALIGNMENT, Layout
from gemm.operands import Operand
from gemm.packing import Packing, parse_packing
from gemm.runtime.dispatch import CACHED_PLANS
from gemm.runtime.quantizers import best_quantizer, packed_job, plain_job
from gemm.torch.obstacles import obstacle
from gemm.torch.repeats import is_under_a_mode
from gemm.torch.schema import define
from gemm.torch.tensors import PLAIN_CLASSES, TORCH, stream_on

#: The arguments of `plain_job` after the array, or those of `packed_job`.
_Target = tuple[Block, DType, bool] | tuple[Packing]
_ELEMENTS_AT_ONCE = 1 << 26


def quantized(x: Tensor, block: Block, target: DType, is_turned: bool) -> tuple[Tensor, Tensor]:
    """A subclass, a transform or a tracer that knows nothing of gemm is given PyTorch's own operations."""
    if type(x) in PLAIN_CLASSES and x.dtype != torch.float64 and not obstacle(("x", x)):
        if torch.compiler.is_compiling():
            values, scales = torch.ops.gemm.quantize.default(
                x.detach(), block, getattr(torch, target.value), is_turned
            )
            return values, scales
        if not is_under_a_mode() and not torch._C._is_tracing():
            return _quantize(x, block, target, is_turned)
    return scaled(torch, x, block, target, is_turned)


def packed(x: Tensor, packing: Packing) -> Tensor:
    """The bytes of a plain tensor's matrices."""
    if torch.compiler.is_compiling():
        data: Tensor = torch.ops.gemm.pack.default(x, packing.text)
        return data
    return quantize_stack(x, packing) if is_under_a_mode() or torch._C._is_tracing() else _pack(x, packing)


def dequantized(data: Tensor, packing: Packing) -> Tensor:
    """As one operator, since Inductor's own code for the steps can leave a partial block unwritten."""
    values: Tensor = torch.ops.gemm.dequantize.default(data, packing.text)
    return values


def spread_scales(scales: Tensor, block: Block, rows: int, columns: int) -> Tensor:
    """Each element's scale, for matrices of that size."""
    return scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)[..., :rows, :columns]


def dense_stack(values_of: Callable[..., Tensor], size: int, dtype: torch.dtype, *stacks: Tensor) -> Tensor:
    """The values of experts of `size` elements each, a few at a time: they come in fp32, by way of copies."""
    count = max(1, _ELEMENTS_AT_ONCE // max(1, size))
    parts = zip(*(torch.split(stack, count) for stack in stacks), strict=True)
    return torch.cat([values_of(*part).to(dtype) for part in parts])


def _quantize(x: Tensor, block: Block, target: DType, is_turned: bool) -> tuple[Tensor, Tensor]:
    values, scales = _by_kernel(x, (block, target, is_turned)) or scaled(torch, x, block, target, is_turned)
    return values, scales


def _pack(x: Tensor, packing: Packing) -> Tensor:
    data: Tensor = results[0] if (results := _by_kernel(x, (packing,))) else quantize_stack(x, packing)
    return data


def _by_kernel(x: Tensor, target: _Target) -> list[Tensor] | None:
    if x.is_neg() or not (address := x.data_ptr()):  # a zero tensor and a meta one have no address
        return None
    run = _plan(x.shape, x.stride(), x.dtype, x.device, address % MAX_ALIGNMENT, target)
    return run(x, address) if run else None


@functools.lru_cache(maxsize=CACHED_PLANS)
def _plan(
    shape: torch.Size,
    strides: tuple[int, ...],
    dtype: torch.dtype,
    place: torch.device,
    alignment: int,
    target: _Target,
) -> Callable[[Tensor, int], list[Tensor]] | None:
    source = Operand(DType.parse(dtype), Layout(tuple(shape), strides, alignment))
    job: Quantization = packed_job(source, *target) if len(target) == 1 else plain_job(source, *target)
    if not (kernel := best_quantizer(job, str(place))):
        return None
    like = Description(source, str(place), place=place)
    launch, stream = kernel.run, stream_on(place)
    scratch = TORCH.scratch(kernel.scratch_bytes, like) if kernel.scratch_bytes else lambda: (None, 0)
    sample = torch.empty(shape, device="meta")
    results = _empty_bytes(sample, *target) if len(target) == 1 else _empty_results(sample, *target)
    allocators = [TORCH.allocator(tuple(y.shape), DType.parse(y.dtype), like, y.stride()) for y in results]

    def run(x: Tensor, address: int) -> list[Tensor]:
        made, (_owner, at_scratch) = [allocate() for allocate in allocators], scratch()
        at_values, at_scales = made[0][1], made[-1][1]  # the quantiser's D and A's scales
        launch(Operands(address, 0, at_values, 0, 0, at_scales, 0, at_scratch, 1.0, 0.0), stream())
        return [tensor for tensor, _ in made]

    return run


def _empty_results(x: Tensor, block: Sequence[int], target: DType, is_turned: bool) -> tuple[Tensor, Tensor]:
    """They lie as `plain_job` says. Here the sizes may be symbols."""
    *batch, rows, columns = x.shape
    down, across = block_counts((rows, columns), (block[0], block[1]))
    dtype = getattr(torch, target.value)
    values = (
        x.new_empty((*batch, columns, rows), dtype=dtype).mT
        if is_turned
        else x.new_empty(x.shape, dtype=dtype)
    )
    if scales_lead((block[0], block[1])):
        return values, x.new_empty((across, *batch, down), dtype=torch.float32).movedim(0, -1)
    return values, x.new_empty((*batch, down, across), dtype=torch.float32)


def _empty_bytes(x: Tensor, packing: Packing) -> tuple[Tensor]:
    return (x.new_empty((*x.shape[:-2], packing.nbytes), dtype=torch.uint8),)


def _empty_values(data: Tensor, packing: Packing) -> Tensor:
    return data.new_empty((*data.shape[:-1], packing.rows, packing.columns), dtype=torch.float32)


define(
    "quantize",
    "(Tensor x, int[] block, ScalarType dtype, bool is_turned) -> (Tensor, Tensor)",
    lambda x, block, dtype, is_turned: _quantize(x, tuple(block), DType.parse(dtype), is_turned),
    lambda x, block, dtype, is_turned: _empty_results(x, block, DType.parse(dtype), is_turned),
)
define(
    "pack",
    "(Tensor x, str packing) -> Tensor",
    lambda x, text: _pack(x, parse_packing(text)),
    lambda x, text: _empty_bytes(x, parse_packing(text))[0],
)
define(
    "dequantize",
    "(Tensor data, str packing) -> Tensor",
    lambda data, text: dequantize(data, parse_packing(text)).contiguous(),
    lambda data, text: _empty_values(data, parse_packing(text)),
)
