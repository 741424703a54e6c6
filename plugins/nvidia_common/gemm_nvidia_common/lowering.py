"""From the caller's product to the one that the kernel sees: swapped, repacked, or cut into parts of K."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gemm import Layout, Operand, Spec, Unsupported
from gemm.contract import Order
from gemm_kit import Address, Launch, Product, check_count, half, round_up, sum_type, terms
from gemm_nvidia_common.finish import finish_launch
from gemm_nvidia_common.limbs import Splitting, is_true_fp32
from gemm_nvidia_common.permuting import Permuting
from gemm_nvidia_common.repack import Repacking

#: The plainest value of each field that the configurations of NVIDIA's backends have in common.
PLAIN_FIELDS: Mapping[str, Any] = {
    "stages": 2,
    "parts": 1,
    "store": "direct",
    "band": 1,
    "down": False,
    "repack": False,
    "start_early": True,
}

#: Partial sums may take this much scratch memory. Unless parts are asked for, they take at most half.
_MAX_PARTIAL_BYTES = 64 << 20
#: A part of K that was not asked for is at least this many steps.
_PART_STEPS = 4

_K_MAJOR: dict[str, Order] = {"a": "r", "b": "c"}
_MAX_STRIDE_BYTES = 1 << 40  # of a tensor map
_LONG_LINE = 64  # in elements


@dataclass(frozen=True)
class Lowered:
    repacking: Repacking | Permuting | Splitting
    #: What the main kernel computes.
    product: Product
    #: Where it leaves partial sums for a second launch to finish, if it does.
    partials: Address | None
    scratch_bytes: int

    @property
    def original(self) -> Product | None:
        """The product before its factors were split into limbs, if they were."""
        return self.repacking.original if isinstance(self.repacking, Splitting) else None

    def swapped(self) -> Lowered:
        """The same, for a main kernel that computes the transposed product."""
        return replace(self, product=self.product.transposed())

    def launches(
        self, spec: Spec, target: str, main: Callable[[], Launch], start_early: bool
    ) -> list[Launch]:
        """Copies, the main kernel and the sum of parts, for the caller's spec. K = 0 has only the last."""
        for name, size in (("M", spec.m), ("N", spec.sum_columns), ("K", spec.k)):
            check_count(name, size)
        sequence = [*self.repacking.launches(target), main()] if spec.k else []
        if self.partials or not spec.k:
            parts = self.product.spec.batch[0] if spec.k else 0
            whole = Product.of(_ungrouped(spec) if spec.offsets else spec)
            sequence.append(finish_launch(whole, target, self.partials or Address("scratch"), parts))
        return [
            x if x.starts_early == start_early else replace(x, starts_early=start_early) for x in sequence
        ]

    def variants(self, taken: Mapping[str, object]) -> frozenset[str]:
        """The main kernel's variants that are taken, and the copies'. K = 0 has only the sum of parts."""
        if not self.product.spec.k:
            return frozenset({"split-in-parts"})
        shared = {f"repack-{method}": True for method in self.repacking.methods}
        every = {**shared, "split-in-parts": self.partials, **taken}
        return frozenset(name for name, is_taken in every.items() if is_taken)


@functools.lru_cache(maxsize=64)
def lower(
    spec: Spec,
    swap: bool,
    parts: int,
    force_repack: bool,
    transposable: tuple[int, ...] = (2,),
    turned: tuple[str, ...] = (),
) -> Lowered:
    """`transposable` lists the sizes of element, in bytes, that the kernel also takes MN-major.

    A kernel that does not list fp32's has no FMAs, and is given true fp32 as limbs.
    `turned` names the factors that it is to be given in no other order.
    """
    if swap and spec.pairs_columns and (spec.a.packing or not spec.b.packing):
        raise Unsupported("a gate pairs columns, so its config needs swap=false")
    if swap and spec.rows:
        raise Unsupported("a product that gathers rows needs swap=false")
    lowered = _unswapped(spec, parts, force_repack, transposable, turned)
    return lowered.swapped() if swap else lowered


def lower_in_place(spec: Spec, parts: int) -> Lowered:
    """For a kernel that takes any strides and alignment."""
    return _in_parts(spec, Repacking(Product.of(spec), {}), parts)


@functools.lru_cache(maxsize=8)
def _unswapped(
    spec: Spec, parts: int, force_repack: bool, transposable: tuple[int, ...], turned: tuple[str, ...]
) -> Lowered:
    product = Product.of(spec)
    if is_true_fp32(spec) and spec.a.dtype.itemsize not in transposable:
        return _in_parts(spec, Splitting(product), parts)
    orders = {
        slot: _repack_order(half(spec, slot), _usable_orders(spec, slot, transposable, turned), force_repack)
        for slot in _K_MAJOR
        if not getattr(spec, slot).packing
    }
    if spec.b_up:
        orders["b_up"] = orders.get("b")
    elif orders.get("b") and spec.halves == 2:  # in the other order, the up half might not start on 16 bytes
        orders["b"] = _K_MAJOR["b"]
    copied = {slot: order for slot, order in orders.items() if order}
    repacking = Permuting(product) if spec.formats.b.permuted else Repacking(product, copied)
    return _in_parts(spec, repacking, parts)


def _in_parts(spec: Spec, repacking: Repacking | Permuting | Splitting, parts: int) -> Lowered:
    product, partials, scratch_bytes = repacking.result, None, repacking.scratch_bytes
    if parts > 1:
        partials = Address("scratch", scratch_bytes)
        product = _partial_sums(product, parts, partials)
        scratch_bytes += _partial_bytes(spec, parts)
    return Lowered(repacking, product, partials, scratch_bytes)


def filling_parts(m: int, n: int, sum_bytes: int, steps: Any, room: Any) -> Any:
    """Into how many parts to cut K's steps, on a card that has room for the tiles so many times over.

    K is cut only to fill a card that the tiles alone would leave half empty, so below 2 means not at all.
    `steps` and `room` are integers, or arrays of them with an element for each tiling.
    """
    fitting = _MAX_PARTIAL_BYTES // (2 * _part_bytes(m, n, sum_bytes))
    return np.minimum(np.minimum(room, steps // _PART_STEPS), fitting)


def _part_bytes(m: int, n: int, sum_bytes: int) -> int:
    return m * round_up(n, 2) * sum_bytes


def _partial_bytes(spec: Spec, parts: int) -> int:
    return parts * _part_bytes(spec.m, spec.sum_columns, sum_type(spec).itemsize)


def _ungrouped(spec: Spec) -> Spec:
    """With K = 0, every element of a grouped product is zero."""
    if spec.groups_along_k:
        return replace(spec, offsets=None, groups_along_k=False)
    if spec.bias or spec.z_in:
        raise Unsupported("a grouped product with a bias, or for a gate's gradient, needs K ≥ 1 on a GPU")
    kept = {slot: x for slot, x in spec.operands.items() if slot in ("a", "b", "b_up", "d", "z_out")}
    whole: dict[str, Any] = {slot: replace(x, layout=x.layout.unbroadcast()) for slot, x in kept.items()}
    whole["a"] = Operand(spec.a.dtype, Layout.dense((1, spec.m, 0))) if spec.rows else whole["a"]
    return Spec(**whole, precision=spec.precision, activation=spec.activation if spec.halves == 2 else None)


def _usable_orders(
    spec: Spec, slot: str, transposable: tuple[int, ...], turned: tuple[str, ...]
) -> tuple[Order, ...]:
    """A group may start anywhere on its axis, and a box can only start on 16 bytes of the contiguous one."""
    k_major: Order = _K_MAJOR[slot]
    mn_major: Order = "c" if k_major == "r" else "r"
    if spec.groups_along_k or slot in turned:
        return (mn_major,)
    takes_both = getattr(spec, slot).dtype.itemsize in transposable and not (slot == "a" and spec.offsets)
    return (k_major, mn_major) if takes_both else (k_major,)


def _repack_order(operand: Operand, usable: tuple[Order, ...], forced: bool) -> Order | None:
    """The order to copy an operand into, or None if the kernel takes it as it is."""
    layout, itemsize = operand.layout, operand.dtype.itemsize
    if not layout.size:
        return None
    in_range = all(stride * itemsize < _MAX_STRIDE_BYTES for stride in layout.strides)
    if in_range and not forced and any(layout.is_direct(order, itemsize) for order in usable):
        return None
    # A copy in the same order is the cheapest, unless its lines are so short that padding would swamp them.
    is_long = min(layout.rows, layout.columns) >= _LONG_LINE
    return layout.order if layout.order in usable and is_long else usable[0]


def _partial_sums(product: Product, parts: int, partials: Address) -> Product:
    """A batch of `parts` plain products over the same A and B. The kernel gives each its own range of K."""
    spec = product.spec
    if spec.batch:
        raise Unsupported("the config field parts is for a product with no batch")
    if _partial_bytes(spec, parts) > _MAX_PARTIAL_BYTES:
        raise Unsupported(
            f"a config with {parts} parts needs over {_MAX_PARTIAL_BYTES >> 20} MiB of scratch memory"
        )
    later = {"d", "z_in", "z_out", *(slot for slot, term in terms(spec).items() if term)}
    inputs: dict[str, Any] = {
        slot: replace(operand, layout=operand.layout.broadcast_to((parts, *operand.layout.shape)))
        for slot, operand in spec.operands.items()
        if slot.removesuffix("_up") not in later
    }
    d = Operand(sum_type(spec), Layout.dense((parts, spec.m, spec.sum_columns), pitch_multiple=2))
    operands: dict[str, Any] = dict.fromkeys(spec.operands) | inputs | {"d": d}
    plain = replace(spec, activation=None, **operands)
    addresses = {slot: product.addresses[slot] for slot in inputs} | {"d": partials}
    return Product(plain, addresses, applies_alpha=False)
