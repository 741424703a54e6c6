"""Describing the work of `quantize` and `pack`, and finding a backend's kernel for it."""

from __future__ import annotations

import contextlib
from dataclasses import replace

from gemm.codec.scaling import scales_lead
from gemm.contract import Backend, Device, Kernel, Quantization
from gemm.dtypes import DType
from gemm.errors import Unsupported
from gemm.formats import BESIDE_PACKED, Block, block_counts
from gemm.layout import Layout, fold_batches
from gemm.operands import Operand
from gemm.packing import Packing
from gemm.runtime.dispatch import automatic_backends
from gemm.runtime.registry import open_device
from gemm.runtime.self_check import self_check

_MOST_BATCH_AXES = 2


def plain_job(x: Operand, block: Block, target: DType, is_turned: bool = False) -> Quantization:
    """With results that lie as the host's do."""
    layout = x.layout
    down, across = block_counts((layout.rows, layout.columns), block)
    scales = Layout.dense((*layout.batch, down, across))
    if scales_lead(block):
        slowest, *others = Layout.dense((across, *layout.batch, down)).strides
        scales = Layout(scales.shape, (*others, slowest))
    values = Layout.dense(layout.shape, "c" if is_turned else "r")
    return Quantization(x, Operand(target, values), block, Operand(DType.fp32, scales))


def packed_job(x: Operand, packing: Packing) -> Quantization:
    return Quantization(x, Operand.packed(packing, x.layout.batch), packing.block)


def has_quantizer(backend: Backend) -> bool:
    return type(backend).quantizer is not Backend.quantizer


def built(job: Quantization, backend: Backend, device: Device) -> Kernel:
    """That backend's kernel, or `Unsupported`."""
    given = {name: x for name, x in vars(job).items() if isinstance(x, Operand)}
    layouts = fold_batches([x.layout for x in given.values()])
    if job.x.dtype not in BESIDE_PACKED or not job.x.layout.size or len(layouts[0].batch) > _MOST_BATCH_AXES:
        raise Unsupported("no kernel quantises fp64, an empty array, or more than two batch axes")
    x, values, *scales = (replace(x, layout=y) for x, y in zip(given.values(), layouts, strict=True))
    return backend.quantizer(Quantization(x, values, job.block, *scales), device)


def best_quantizer(job: Quantization, device: str) -> Kernel | None:
    """The host's operations give the same bits, so a refusal needs no word."""
    for backend in automatic_backends(device):
        if has_quantizer(backend):
            with contextlib.suppress(Unsupported):
                if self_check(backend, opened := open_device(backend, device)):
                    return built(job, backend, opened)
    return None
