"""Comparing a backend's quantiser with the host's, bit for bit."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemm.codec.encoding import quantize
from gemm.codec.scaling import scaled
from gemm.contract import Backend, Device, Kernel, Operands, Quantization
from gemm.dtypes import DType
from gemm.formats import Block, parse_format
from gemm.layout import Layout
from gemm.operands import Operand
from gemm.packing import Packing
from gemm.runtime import staging
from gemm.runtime.quantizers import has_quantizer, packed_job, plain_job

#: Results are surrounded by so many bytes, and like them are filled with this one beforehand.
_MARGIN, _FILL = 256, 0xA5


def jobs(backend: Backend, device: Device) -> Iterator[tuple[str, Quantization]]:
    """Named examples. The first few are a layer's, and the rest try edges and strides."""
    if not has_quantizer(backend):
        return

    def plain(
        dtype: DType, layout: Layout, block: Block, target: DType = DType.e4m3
    ) -> tuple[str, Quantization]:
        job = plain_job(Operand(dtype, layout), block, target, layout.order == "c")
        return f"{dtype} {layout.shape} by {layout.strides} to {target} in blocks of {block}", job

    def packed(dtype: DType, layout: Layout, name: str) -> tuple[str, Quantization]:
        packing = Packing(parse_format(name), layout.rows, layout.columns)
        packing = packing.in_order(backend.plane_orders(packing, device))
        job = packed_job(Operand(dtype, layout), packing)
        return f"{dtype} {layout.shape} by {layout.strides} to {name}", job

    yield plain(DType.bf16, Layout.dense((37, 400)), (1, 128))
    for name in ("mxfp8", "mxfp4", "nvfp4"):
        yield packed(DType.bf16, Layout.dense((37, 400)), name)
    yield plain(DType.fp32, Layout.dense((2, 150, 140), "c"), (128, 128), DType.e5m2)
    yield plain(DType.fp16, Layout((2, 3, 19, 131), (20000, 6000, 300, 2), 2), (1, 128))
    yield plain(DType.bf16, Layout.dense((45, 130), "c"), (1, 128))
    yield plain(DType.bf16, Layout.dense((19, 1040)), (1, 1040))
    yield plain(DType.fp32, Layout.dense((2, 260, 272)), (1 << 40, 1 << 40))
    yield plain(DType.fp32, Layout((23, 50), (-50, 1), 4), (3, 7), DType.e5m2)
    yield packed(DType.fp32, Layout.dense((2, 131, 141)), "nvfp4")
    yield packed(DType.fp16, Layout.dense((19, 7), "c"), "mxfp4")
    yield packed(DType.fp32, Layout.dense((130, 150)), "fp8")
    yield packed(DType.bf16, Layout.dense((19, 75)), "fp8:row")


def hard_values(shape: tuple[int, ...], dtype: DType, seed: int = 0) -> NDArray[Any]:
    """Rows of every magnitude, of zeros, and of near ties, with a few values that are not finite."""
    random, rows = np.random.default_rng(seed), (*shape[:-1], 1)
    least, most = (-26, 14) if dtype is DType.fp16 else (-150, 126)
    exponents = random.choice([least + 4, least + 20, least + 34, most, 0, 0, 0], rows)
    spread = random.standard_normal(shape) * 2.0 ** random.integers(-12, 1, shape)
    # With a peak of 7, or 7 times a row's own factor, sixteenths fall on or beside the ties of every format.
    ties = random.integers(-112, 113, shape) / 16 * random.choice([1, 1.1, 1.3], rows)
    values = np.where(random.random(rows) < 0.4, ties / 4, spread) * 2.0**exponents
    values *= np.arange(shape[-2])[:, None] % 7 != 3  # which leaves zeros of both signs
    special = random.choice([np.nan, -np.nan, np.inf, -np.inf], shape)
    with np.errstate(all="ignore"):
        return np.where(random.random(shape) < 0.001, special, values).astype(dtype.numpy)


def difference(job: Quantization, kernel: Kernel, device: Device, x: NDArray[Any]) -> str | None:
    """How the kernel's results for `x` differ from the host's, or None."""
    if packing := job.values.packing:
        expected = {"packed bytes": (job.values.stored, quantize(x, packing))}
    else:
        assert job.scales
        values, scales = scaled(np, x, job.block, job.values.dtype)
        expected = {"values": (job.values, values), "scales": (job.scales, scales)}
    source, address = staging.allocate(job.x, device)
    image = _image(job.x, x)[_MARGIN:-_MARGIN]
    device.upload(address + job.x.byte_span[0], image)
    images = [_image(*pair) for pair in expected.values()]
    buffers = [device.allocate(image.size) for image in images]
    for buffer, image in zip(buffers, images, strict=True):
        device.upload(buffer.address, np.full_like(image, _FILL))
    scratch = device.allocate(kernel.scratch_bytes + 1)
    d, scale_a = buffers[0].address + _MARGIN, 0 if packing else buffers[1].address + _MARGIN
    kernel.run(Operands(address, 0, d, 0, 0, scale_a, 0, scratch.address, 1.0, 0.0), device.stream())
    for name, buffer, image in zip(expected, buffers, images, strict=True):
        device.download(buffer.address, found := np.empty_like(image))
        if (wrong := np.flatnonzero(found != image)).size:
            at = wrong[0]
            return (
                f"{wrong.size:,} bytes of the {name} differ from the host's; "
                f"byte {at - _MARGIN:,} is {found[at]:#04x}, not {image[at]:#04x}"
            )
    del source  # which had to outlive the kernel
    return None


def _image(operand: Operand, values: NDArray[Any]) -> NDArray[np.uint8]:
    """The operand's memory, between margins."""
    low, high = operand.byte_span
    image = np.full(high - low + 2 * _MARGIN, _FILL, np.uint8)
    operand.view(image.ctypes.data + _MARGIN - low)[...] = values
    return image
