"""How A and B reach the ring: by TMA, after a copy if need be, or by the threads of `thread_loads.cuh`."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from gemm import Operand, Spec
from gemm.contract import Order
from gemm_kit import Address, Struct, StructType, batch_axes, by_family, rule_checker
from gemm_nvidia_common import Lowered, lower, lower_in_place
from gemm_nvidia_sm90.config import Load

_require = rule_checker("sm90")

_ROWS = StructType(Path(__file__).parent / "kernels" / "arguments.cuh", "Rows")
_ELEMENT_BYTES = 2
_MOST_PITCH_BYTES = 1 << 30
_ORDERS: tuple[Order, Order] = ("r", "c")


class Feed(NamedTuple):
    """The fields of a `Config` that decide what is copied first, and what then loads it."""

    repack: bool = False
    load: Load = "tma"

    @classmethod
    def of(cls, fields: Mapping[str, Any]) -> Feed:
        return cls(fields.get("repack", False), fields.get("load", "tma"))

    def lowered(self, spec: Spec, swap: bool = False, parts: int = 1) -> Lowered:
        if self.load == "tma":
            return lower(spec, swap, parts, self.repack)
        loads = () if self.repack else loads_in_place(spec)
        _require(self.load in loads, f"these inputs can be loaded by load={' or '.join(('tma', *loads))}")
        lowered = lower_in_place(spec, parts)
        return lowered.swapped() if swap else lowered


@by_family
def loads_in_place(spec: Spec) -> tuple[Load, ...]:
    """The ways in which threads can load both factors with no copy, quickest first."""
    is_plain = not (spec.offsets or spec.pairs_columns or spec.b.packing)
    if not is_plain or spec.a.dtype.itemsize != _ELEMENT_BYTES:
        return ()
    pairs, elements = (all(_has_rows_of(count, x) for x in (spec.a, spec.b)) for count in (2, 1))
    return ("pair", "element") if pairs else ("element",) if elements else ()


def _has_rows_of(count: int, operand: Operand) -> bool:
    """Whether its rows are whole, aligned runs of so many elements. A vector has both orders."""
    layout = operand.layout
    orders = [order for order in _ORDERS if layout.is_direct(order, _ELEMENT_BYTES, _ELEMENT_BYTES)]
    return bool(orders) and all(
        layout.is_direct(order, _ELEMENT_BYTES, count * _ELEMENT_BYTES)
        and (layout.columns if order == "r" else layout.rows) % count == 0
        and (layout.pitch(order) or 0) * _ELEMENT_BYTES <= _MOST_PITCH_BYTES
        for order in orders
    )


def rows_argument(by_k: Operand, k_major: bool, address: Address) -> Struct:
    """A `Rows`, for A or for B transposed."""
    layout = by_k.layout
    pitch_bytes = (layout.pitch("r" if k_major else "c") or 0) * _ELEMENT_BYTES
    return _ROWS(
        data=address,
        batch_bytes=[stride * _ELEMENT_BYTES for stride in batch_axes(layout.strides[:-2], 0)],
        pitch_bytes=pitch_bytes,
        lines=layout.rows,
        depth=layout.columns,
    )
