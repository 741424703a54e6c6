"""The host's side of `tiny.cu`: a batch of tiny products, in fp32 or fp64."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gemm import Layout, Spec
from gemm.diagnostics import Tiling
from gemm_kit import (
    Address,
    Launch,
    Product,
    Program,
    Struct,
    StructType,
    batch_axes,
    ceil_div,
    check_count,
    divisor,
    epilogue_arguments,
    epilogue_parameters,
    macros,
    round_up,
    with_defaults,
)
from gemm_nvidia_common import Card, Design, lower_in_place
from gemm_nvidia_sm80.config import Config, check_unused, require
from gemm_nvidia_sm80.geometry import KERNELS, SM_THREADS, VECTOR_BYTES, WARP_THREADS, starts_early
from gemm_nvidia_sm80.lines import is_in_vectors, is_k_major

_SOURCE = KERNELS / "tiny.cu"
_FACTOR, _ARGUMENTS = StructType(_SOURCE, "Factor"), StructType(_SOURCE, "Arguments")

OWN_FIELD = "products"

#: The longest M and N, and the longest K, for which this kernel is chosen.
_SIDE, _DEPTH = 48, 64
#: A thread's tile is 2×2 if M or N is at most this, and otherwise 4×4.
_SMALL_SIDE = 8
#: The threads of a block, by the side of a thread's tile. With the larger tile, half of them only copy.
_THREADS, _MOST_THREADS = {2: 128, 4: 256}, 256
#: A block takes at most so many tiles, and so many bytes of A and B for each thread. Small blocks hide
#: each other's copies best.
_BLOCK_TILES, _THREAD_BYTES = 128, 128
#: A small batch is spread until each SM has so many blocks.
_LEAST_BLOCKS = 4


@dataclass(frozen=True)
class Factor:
    """How A or B is copied, and how it then lies in shared memory. Sizes and pitches are in bytes."""

    #: Its rows are strips: the rows or the columns of the factor, whichever lie closer together.
    strips: Layout
    k_major: bool
    itemsize: int

    @classmethod
    def of(cls, lines: Layout, itemsize: int) -> Factor:
        """`lines` has a row for each row of A or column of B."""
        k_major = is_k_major(lines)
        return cls(lines if k_major else lines.transposed(), k_major, itemsize)

    @functools.cached_property
    def unit_bytes(self) -> int:
        """What one copy moves: a vector, or an element."""
        return VECTOR_BYTES if is_in_vectors(self.strips, self.itemsize) else self.itemsize

    @functools.cached_property
    def dense_bytes(self) -> int:
        """Those of a matrix, if a block's matrices are one aligned array with no gap, and otherwise 0."""
        strips, size = self.strips, self.strips.rows * self.strips.columns
        inner, outer = batch_axes(strips.strides[:-2], 0)
        is_dense = inner == size and strips.strides[-2:] == Layout.dense(strips.shape[-2:]).strides
        is_aligned = math.gcd(strips.alignment, outer * self.itemsize) == VECTOR_BYTES
        return size * self.itemsize if is_dense and is_aligned else 0

    @property
    def strip_units(self) -> int:
        return self.strips.columns * self.itemsize // self.unit_bytes

    @property
    def strip_padding(self) -> int:
        """An odd number of units spreads the strips over the banks. A dense copy's vectors stay whole."""
        can_pad = self.unit_bytes == VECTOR_BYTES or not self.dense_bytes
        return self.unit_bytes if can_pad and self.strip_units % 2 == 0 else 0

    @property
    def strip_pitch(self) -> int:
        return self.strips.columns * self.itemsize + self.strip_padding

    @property
    def matrix_bytes(self) -> int:
        return self.strips.rows * self.strip_pitch

    @property
    def is_shared(self) -> bool:
        """Whether all of a block's products have the same matrix."""
        return batch_axes(self.strips.strides[:-2], 0)[0] == 0

    @property
    def multiple(self) -> int:
        """A block's products must come in multiples of this, for each block's to start on 16 bytes."""
        return VECTOR_BYTES // math.gcd(VECTOR_BYTES, self.dense_bytes)

    def shared_bytes(self, products: int) -> int:
        return round_up((1 if self.is_shared else products) * self.matrix_bytes, VECTOR_BYTES)

    def argument(self, address: Address, offset: int) -> Struct:
        *batch, strip_stride, element_stride = (stride * self.itemsize for stride in self.strips.strides)
        pitches = (self.strip_pitch, self.itemsize)
        line_pitch, k_pitch = pitches if self.k_major else pitches[::-1]
        return _FACTOR(
            data=address,
            batch_strides=batch_axes(tuple(batch), 0),
            strip_stride=strip_stride,
            unit_stride=element_stride * (self.unit_bytes // self.itemsize),
            unit_bytes=self.unit_bytes,
            dense_bytes=self.dense_bytes,
            strip_padding=self.strip_padding,
            matrix_units=divisor(self.strips.rows * self.strip_units),
            strip_units=divisor(self.strip_units),
            offset=offset,
            matrix_pitch=0 if self.is_shared else self.matrix_bytes,
            strip_pitch=self.strip_pitch,
            line_pitch=line_pitch,
            k_pitch=k_pitch,
        )


@dataclass(frozen=True)
class Tiny:
    """What follows from a configuration of this kernel, and whether it is legal."""

    #: Its longer batch axis is the inner one.
    spec: Spec
    config: Config
    card: Card

    @functools.cached_property
    def factors(self) -> tuple[Factor, Factor]:
        a, b = self.spec.a, self.spec.b
        return Factor.of(a.layout, a.dtype.itemsize), Factor.of(b.layout.transposed(), b.dtype.itemsize)

    @property
    def tiles(self) -> tuple[int, int]:
        """The threads' tiles in one matrix, down and across."""
        return ceil_div(self.spec.m, self.config.tile_m), ceil_div(self.spec.n, self.config.tile_n)

    @property
    def multiple(self) -> int:
        return max(factor.multiple for factor in self.factors)

    @property
    def shared_bytes(self) -> int:
        return sum(factor.shared_bytes(self.config.products) for factor in self.factors)

    def check_shape(self) -> None:
        """The rules that must hold before `products` can be chosen."""
        config = self.config
        require(
            {config.tile_m, config.tile_n} <= set(_THREADS),
            "the tiny kernel's tile_m and tile_n are 2 or 4",
        )
        require(
            0 < config.threads <= _MOST_THREADS and config.threads % WARP_THREADS == 0,
            f"threads is a multiple of {WARP_THREADS}, up to {_MOST_THREADS}",
        )

    def check(self) -> None:
        products = self.config.products
        require(products > 0, "products is at least 1")
        require(products % self.multiple == 0, f"products is a multiple of {self.multiple}")
        require(self.shared_bytes <= self.card.shared_budget(1), "A and B do not fit in shared memory")
        check_count("the number of tiles in a block", products * math.prod(self.tiles))


def suits(spec: Spec) -> bool:
    return bool(spec.batch) and max(spec.m, spec.n) <= _SIDE and spec.k <= _DEPTH


def configure(spec: Spec, card: Card, fixed: Mapping[str, Any]) -> Config:
    check_unused(fixed, "tiny", ("threads", "products"))
    side = 2 if min(spec.m, spec.n) <= _SMALL_SIDE else 4
    draft = {"tile_m": side, "tile_n": side, "threads": _THREADS[side], "products": 1}
    tiny = Tiny(_longer_axis_inside(spec), Config(**{**draft, **fixed, "kernel": "tiny"}), card)
    tiny.check_shape()
    tiny = with_defaults(tiny, fixed, products=_products(tiny))
    tiny.check()
    return tiny.config


def design(spec: Spec, config: Config, card: Card) -> Design:
    spec = _longer_axis_inside(spec)
    tiny, lowered = Tiny(spec, config, card), lower_in_place(spec, 1)
    launch = functools.partial(_launch, tiny, lowered.product)
    copies = (
        "tiny-aligned" if factor.unit_bytes == VECTOR_BYTES else "tiny-unaligned" for factor in tiny.factors
    )
    taken = [f"tiny-{spec.a.dtype}", *copies]
    tile = (round_up(spec.m, config.tile_m), round_up(spec.n, config.tile_n), spec.k)
    blocks = min(SM_THREADS // config.threads, card.shared_bytes_per_sm // max(1, tiny.shared_bytes))
    return Design(
        _name(tiny),
        lowered.launches(spec, card.target, launch, starts_early(config, card)),
        lowered.variants(dict.fromkeys(taken, True)),
        lowered.scratch_bytes,
        Tiling(tile, math.prod(spec.batch), card.sm_count * blocks * config.products),
    )


def _products(tiny: Tiny) -> int:
    """As many as keep a block small, and leave blocks for every SM."""
    loaded = sum(factor.matrix_bytes for factor in tiny.factors)
    wanted = min(
        _BLOCK_TILES // math.prod(tiny.tiles),
        _THREAD_BYTES * tiny.config.threads // max(1, loaded),
        math.prod(tiny.spec.batch) // (_LEAST_BLOCKS * tiny.card.sm_count),
        batch_axes(tiny.spec.batch, 1)[0],
    )
    return max(1, wanted // tiny.multiple) * tiny.multiple


def _longer_axis_inside(spec: Spec) -> Spec:
    """A block's products are neighbours along the inner batch axis."""
    if len(spec.batch) < 2 or spec.batch[0] <= spec.batch[1]:
        return spec

    def exchanged(layout: Layout) -> Layout:
        shape, strides = ((one[1], one[0], *one[2:]) for one in (layout.shape, layout.strides))
        return Layout(shape, strides, layout.alignment)

    return spec.with_layouts({slot: exchanged(operand.layout) for slot, operand in spec.operands.items()})


def _name(tiny: Tiny) -> str:
    """The tile is a thread's. One kernel takes every order."""
    return f"sm80_{tiny.spec.a.dtype}_{tiny.spec.d.dtype}_{tiny.config.tile_m}x{tiny.config.tile_n}_tiny"


def _launch(tiny: Tiny, product: Product) -> Launch:
    spec, config, (a, b) = tiny.spec, tiny.config, tiny.factors
    inner, outer = batch_axes(spec.batch, 1)
    inner_blocks = ceil_div(check_count("the number of batches", inner), config.products)
    arguments = _ARGUMENTS(
        a=a.argument(product.addresses["a"], 0),
        b=b.argument(product.addresses["b"], a.shared_bytes(config.products)),
        epilogue=epilogue_arguments(product),
        k=spec.k,
        block_products=config.products,
        inner_batch=inner,
        inner_blocks=divisor(inner_blocks),
        product_tiles=divisor(math.prod(tiny.tiles)),
        row_tiles=divisor(tiny.tiles[1]),
        column_tiles=tiny.tiles[0],
    )
    values = {"OWN_ROWS": config.tile_m, "OWN_COLUMNS": config.tile_n, "MOST_THREADS": _MOST_THREADS}
    return Launch(
        Program.of(_SOURCE, _name(tiny), tiny.card.target, macros(values) | epilogue_parameters(spec)),
        grid=(check_count("the number of blocks", inner_blocks * outer), 1, 1),
        block=(config.threads, 1, 1),
        arguments=(arguments,),
        shared_bytes=tiny.shared_bytes,
    )
