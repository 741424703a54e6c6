"""The true product, and the sizes of its terms, in fp64 and in bounded memory."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gemm.verification import bounds
from gemm.verification.call import Call
from gemm.verification.conversion import Floats, empty_like, widen_tile
from gemm.verification.region import Positions, Region
from gemm.verification.tiling import Tile, boxes, in_parallel, spans, tiles
from gemm.verification.verdict import Bound

#: The most elements of A, B or D that are held in fp64 at once, and the shape of a full piece of work.
_PANEL_ELEMENTS = 1 << 21
_SIDE, _DEPTH = 1024, 2048

#: K is summed in this many parts, to see how far the partial sums travel. None is shorter than this.
_PARTS, _SHORTEST_PART = 4, 256


@dataclass(frozen=True)
class Sums:
    """Products over one region of D, with the scales applied."""

    #: A @ B.
    product: Floats
    #: |A| @ |B|, which no partial sum exceeds.
    magnitude: Floats
    #: The error of the sum that no right result exceeds.
    most: Floats
    #: The error that is right without a look at the single terms.
    usual: Floats

    def __getitem__(self, tile: Tile) -> Sums:
        return Sums(self.product[tile], self.magnitude[tile], self.most[tile], self.usual[tile])

    @property
    def nbytes(self) -> int:
        return 4 * self.product.nbytes


def regions(batch: Tile, rows: Positions, columns: int, k: int) -> Iterator[Region]:
    """Cut some rows of a product into regions whose panels are small enough to hold."""
    whole = Region(batch, rows, slice(0, columns))
    *batch_shape, m, n = whole.shape
    depth = max(1, min(k, _DEPTH))
    width = min(n, max(_SIDE, _PANEL_ELEMENTS // max(m, depth)))
    height = min(m, max(_SIDE, _PANEL_ELEMENTS // max(width, depth)))
    matrices = _PANEL_ELEMENTS // max(height * width, height * depth, depth * width)
    for box in boxes(batch_shape, matrices):
        for row_span in spans(m, height):
            for column_span in spans(n, width):
                yield whole.part((*box, row_span, column_span))


def depths(k: int) -> list[slice]:
    return spans(k, _DEPTH)


def sums(call: Call, region: Region, bound: Bound) -> Sums:
    spec = call.spec
    rate = bounds.summation_error(spec, tight=False)
    if bound == "exact" or bounds.sums_exactly(spec):
        product = _true_product(call, region)
        magnitude = np.abs(product)
        most = np.broadcast_to(0.0, region.shape) if bound == "exact" else rate * magnitude
        return Sums(product, magnitude, most, most)
    if bound == "general" and not bounds.follows_the_data(spec):
        product, magnitude = _multiply(call, region, slice(0, spec.k), 2)
        most = rate * magnitude
        return Sums(product, magnitude, most, most)

    product, magnitude, squares, travel = (np.zeros(region.shape) for _ in range(4))
    for part in spans(spec.k, max(_SHORTEST_PART, -(-spec.k // _PARTS))):
        found = _multiply(call, region, part, 3)
        for total, addend in zip((product, magnitude, squares), found, strict=True):
            total += addend
        travel += np.abs(found[0], out=found[0])
    whole = Sums(product, magnitude, np.empty(region.shape), np.empty(region.shape))

    def bound_tile(tile: Tile) -> None:
        some, norm = whole[tile], np.sqrt(squares[tile])
        some.most[...] = rate * some.magnitude
        if bound == "tight":
            likely = np.fmin(some.magnitude, np.abs(some.product) + 3 * norm)
            np.fmin(some.most, bounds.summation_error(spec, tight=True) * likely, out=some.most)
        some.usual[...] = some.most
        if bounds.follows_the_data(spec):
            np.fmin(some.most, bounds.usual_error(spec, travel[tile], some.magnitude, norm), out=some.usual)

    in_parallel(bound_tile, tiles(region.shape))
    return whole


def _true_product(call: Call, region: Region) -> Floats:
    """fp64 holds any sum of int8 products, so their scales are left until it is complete."""
    late = bounds.sums_exactly(call.spec)
    [product] = _multiply(call, region, slice(0, call.spec.k), 1, scaled=not late)
    for scales in (call.scales("a", region), call.scales("b", region)) if late else ():
        product = product if scales is None else product * scales
    return product


def _multiply(call: Call, region: Region, part: slice, forms: int, *, scaled: bool = True) -> list[Floats]:
    """The product of each form of `panels`, over a part of K."""
    totals = [np.zeros(region.shape) for _ in range(forms)]
    for span in depths(part.stop - part.start):
        depth = slice(part.start + span.start, part.start + span.stop)
        left = panels(call, "a", Region(region.batch, region.rows, depth), forms, scaled=scaled)
        right = panels(call, "b", Region(region.batch, depth, region.columns), forms, scaled=scaled)
        for total, a, b in zip(totals, left, right, strict=True):
            total += a @ b
    return totals


def panels(call: Call, slot: str, region: Region, forms: int = 1, *, scaled: bool = True) -> list[Floats]:
    """A region of operand "a" or "b": its values, then its magnitudes, then its squares."""
    narrow, dtype = region.take(call.views[slot]), getattr(call.spec, slot).dtype
    scales = call.scales(slot, region) if scaled else None
    if scales is not None:
        narrow, scales = np.broadcast_arrays(narrow, scales)
    wide = [empty_like(narrow, np.float64) for _ in range(forms)]

    def fill(tile: Tile) -> None:
        values = widen_tile(narrow[tile])
        scale = None if scales is None else scales[tile]
        if forms > 1:
            magnitudes = bounds.aligned_as(call.spec, dtype, values)
            wide[1][tile] = magnitudes = magnitudes if scale is None else magnitudes * np.abs(scale)
            if forms > 2:
                np.square(magnitudes, out=wide[2][tile])
        wide[0][tile] = values if scale is None else values * scale

    in_parallel(fill, tiles(narrow.shape))
    return wide
