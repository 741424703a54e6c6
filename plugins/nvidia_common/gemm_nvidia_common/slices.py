"""The host's side of `slices.cuh`."""

from __future__ import annotations

from typing import Literal

from gemm import Operand, Spec
from gemm.contract import Order
from gemm_kit import Address, Product, Struct, StructType, half, half_addresses, output_addresses, outputs
from gemm_nvidia_common.compiler import KERNELS
from gemm_nvidia_common.panels import SWIZZLE_BYTES
from gemm_nvidia_common.tensor_maps import output_map, storable_order

Store = Literal["tma", "vector", "direct"]

SLICE_ROWS = 64
SLICE_BYTES = SLICE_ROWS * SWIZZLE_BYTES

_MAPS = StructType(KERNELS / "slices.cuh", "SliceMaps")


def output_order(d: Operand) -> Order | None:
    return storable_order(d) or d.layout.order


def store_paths(d: Operand) -> tuple[Store, ...]:
    """The paths that can write D, fastest first."""
    order = output_order(d)
    if order is None or (order == "c" and d.dtype.itemsize != 2):
        return ("direct",)
    return ("tma", "vector", "direct") if storable_order(d) else ("vector", "direct")


def shared_store_paths(spec: Spec) -> tuple[Store, ...]:
    """Those that can write every output of the epilogue."""
    first, *further = outputs(spec)
    if any(output_order(one) != output_order(first) for one in further):
        return ("direct",)
    return min(map(store_paths, (first, *further)), key=len)


def output_maps(product: Product, tile_n: int, store: Store) -> list[Struct]:
    """`SliceMaps` for each output of the epilogue. `tile_n` counts the columns of sums, in both halves."""
    spec = product.spec
    places = zip(outputs(spec), output_addresses(spec, product.addresses), strict=True)
    return [_maps(d, address, tile_n // spec.halves, store) for d, address in places]


def saved_maps(product: Product, tile_n: int) -> list[Struct]:
    """The same for loading each half of `z_in`."""
    spec = product.spec
    halves = half_addresses(spec, product.addresses, "z_in")
    return [_maps(half(spec, "z_in"), address, tile_n, "tma") for address in halves]


def _maps(d: Operand, address: Address, tile_n: int, store: Store) -> Struct:
    """One whose box is a whole slice, and one for the narrower slice that may end a tile."""
    columns = SWIZZLE_BYTES // d.dtype.itemsize
    widths = (columns if tile_n >= columns else 0, tile_n % columns) if store == "tma" else (0, 0)
    if output_order(d) == "c":
        d, boxes = d.transposed(), [(SLICE_ROWS, width) for width in widths]
    else:
        boxes = [(width, SLICE_ROWS) for width in widths]
    return _MAPS(whole=output_map(d, address, boxes[0]), narrow=output_map(d, address, boxes[1]))
