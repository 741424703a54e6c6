"""Listing the configurations for a spec, best first."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from gemm import Spec, Unsupported
from gemm_kit import LISTED, LazyList, by_family
from gemm_nvidia_common import NvidiaDevice, likely_depth, likely_loads
from gemm_nvidia_sm90.catalogue import TO_FILL, Tiling, catalogue_for, neighbours
from gemm_nvidia_sm90.config import Config
from gemm_nvidia_sm90.cost import estimate
from gemm_nvidia_sm90.defaults import Fields, config_for, kernel_for, with_required
from gemm_nvidia_sm90.feeds import Feed, loads_in_place
from gemm_nvidia_sm90.gated_catalogue import GATE, GRADIENT
from gemm_nvidia_sm90.geometry import Geometry
from gemm_nvidia_sm90.limb_catalogue import IN_LIMBS
from gemm_nvidia_sm90.traits import Traits, traits_of
from gemm_nvidia_sm90.winners import Winners, modelled_rows
from gemm_nvidia_sm90.work import Array, Kernels, Sizes, Work

#: So many of the catalogue's best are listed ahead of their neighbours.
_LEADERS = 4
#: For a device that states no roofline: an H100's.
_DRAM_BYTES_PER_SECOND = 3.35e12


def configs(spec: Spec, device: NvidiaDevice, fixed: Fields) -> Sequence[Config]:
    """The first is from the catalogue. Fixed fields replace those of each of its tilings."""
    given = _with_best_feed(spec, device, with_required(spec, fixed))
    return LazyList(itertools.islice(_legal(spec, device, given), LISTED))


def choices(spec: Spec, device: NvidiaDevice) -> Iterator[Fields]:
    """Fields that lead to each kernel that `configs` can put first."""
    for feed in feeds_for(spec):
        sides, fixed = sides_of(spec, feed), with_required(spec, feed._asdict())
        for tiling in legal_kernels(sides, device, _catalogue(sides[0], feed), fixed):
            yield {**_filled(tiling), **feed._asdict()}


def cost(spec: Spec, device: NvidiaDevice, config: Config) -> float:
    """In µs."""
    tiling = Tiling(config.swap, config.tile_m, config.tile_n)
    return next(ranked(spec, device, (tiling,), vars(config)), (math.nan,))[0]


def ranked(
    spec: Spec, device: NvidiaDevice, tilings: tuple[Tiling, ...], fixed: Fields
) -> Iterator[tuple[float, Tiling]]:
    """The tilings that can do the product, with their counts filled in, in order of estimated time."""
    legal, work, times = estimates(spec, device, tilings, fixed)
    (possible,) = np.nonzero(work.is_possible)
    for index in possible[np.argsort(times[possible], kind="stable")]:
        counts = {"parts": int(work.parts[index]), "stream_k": int(work.stream_k[index])}
        yield float(times[index]), legal[index]._replace(**counts)


def estimates(
    spec: Spec, device: NvidiaDevice, tilings: tuple[Tiling, ...], fixed: Fields, rows: Any = None
) -> tuple[list[Tiling], Work, Array]:
    """The tilings that are legal for this kind of product, and the work and time of each.

    A column of `rows` takes the place of M, and each of them then has a row of the results.
    """
    feed = Feed.of(fixed)
    sides, given = sides_of(spec, feed), tuple(fixed.items())
    legal, kernels = _table(sides, device, tilings, given)  # type: ignore[arg-type]  # protocols declare no hash
    sizes = Sizes.of(spec, feed)._replace(k=likely_depth(spec))
    rows = modelled_rows(spec.m) if rows is None else rows
    loads = likely_loads(spec) if spec.has_row_groups else [(rows, sizes.batches)]
    works = [Work.of(sizes._replace(m=m, batches=batches), kernels) for m, batches in loads]
    dram_peak = (device.roofline.bytes_per_second if device.roofline else _DRAM_BYTES_PER_SECOND) / 1e6
    times = [estimate(kernels, work, device.card.sm_count, dram_peak) for work in works]
    return legal, works[0], sum(times[1:], times[0]) / len(times)


@by_family
def sides_of(spec: Spec, feed: Feed) -> tuple[Traits, ...]:
    """The traits of the product, and of its transpose if it has one."""
    swaps = (False,) if spec.pairs_columns or spec.rows else (False, True)
    return tuple(traits_of(feed.lowered(spec, swap).product.spec, swap) for swap in swaps)


@by_family
def feeds_for(spec: Spec) -> list[Feed]:
    """TMA, and if that needs a launch that copies A or B, the quickest way for threads to do without."""
    loads = loads_in_place(spec)[:1] if Feed().lowered(spec).scratch_bytes else ()
    return [Feed(), *(Feed(load=load) for load in loads)]


def _with_best_feed(spec: Spec, device: NvidiaDevice, fixed: Fields) -> Fields:
    """Add the quickest feed, unless one is fixed. All give the same bits, as `batch_invariant` needs."""
    if fixed.keys() & Feed._fields or len(feeds := feeds_for(spec)) == 1:
        return fixed

    def best_time(feed: Feed) -> float:
        tilings = _catalogue(sides_of(spec, feed)[0], feed)
        return next(ranked(spec, device, tilings, {**fixed, **feed._asdict()}), (math.inf,))[0]

    return {**fixed, **min(feeds, key=best_time)._asdict()}


def _catalogue(traits: Traits, feed: Feed) -> tuple[Tiling, ...]:
    if traits.limbs > 1:
        return IN_LIMBS
    if traits.halves == 2:
        return GATE
    return GRADIENT if traits.reads_saved else catalogue_for(traits, feed.load)


def _legal(spec: Spec, device: NvidiaDevice, fixed: Fields) -> Iterator[Config]:
    """Best first. If there is none, it raises the reason."""
    found, refusal = False, ""
    for tiling in _winner_first(spec, device, fixed):
        try:
            yield config_for(spec, device.card, {**tiling._asdict(), **fixed})
        except Unsupported as error:
            refusal = refusal or str(error)
        else:
            found = True
    if refusal and not found:
        raise Unsupported(refusal)
    if not found:
        yield config_for(spec, device.card, fixed)  # which names the rule that `fixed` breaks


def _winner_first(spec: Spec, device: NvidiaDevice, fixed: Fields) -> Iterator[Tiling]:
    """As `_leaders_first`, but a layer that has been seen before finds its first in a table."""
    winner = None
    if layer := _layer(spec, spec.n, device, tuple(fixed.items())):
        winners, catalogue = layer
        winner = winners.at(spec.m, functools.partial(estimates, spec, device, catalogue, fixed))
    if winner:
        yield winner
    yield from itertools.islice(_leaders_first(spec, device, fixed), bool(winner), None)


@by_family
def _layer(
    spec: Spec, n: int, device: NvidiaDevice, fixed: tuple[tuple[str, Any], ...]
) -> tuple[Winners, tuple[Tiling, ...]] | tuple[()]:
    """The table of winners and the catalogue for the calls that differ from this one only in M.

    Where M also changes the experts' loads or the size of a copy, there is no table. That answer is an empty
    tuple, since `by_family` would not keep None. `n` tells apart the members of a transposed family.
    """
    feed = Feed.of(dict(fixed))
    if spec.offsets or feed.lowered(spec).scratch_bytes:
        return ()
    sides = sides_of(spec, feed)
    layer = sides, Sizes.of(spec, feed)._replace(m=0), device, fixed
    return _winners(layer), _catalogue(sides[0], feed)  # type: ignore[arg-type]  # protocols declare no hash


@functools.lru_cache(maxsize=256)
def _winners(layer: object) -> Winners:
    """One table for each layer, which its families share. The argument is only the cache's key."""
    return Winners()


def _leaders_first(spec: Spec, device: NvidiaDevice, fixed: Fields) -> Iterator[Tiling]:
    """The catalogue's best few, and then the rest of it, ranked together with the neighbours of those."""
    feed, leaders = Feed.of(fixed), []
    catalogue = _catalogue(sides_of(spec, feed)[0], feed)
    for _, tiling in itertools.islice(ranked(spec, device, catalogue, fixed), _LEADERS):
        leaders.append(tiling)
        yield tiling
    widened = (*catalogue, *neighbours(leaders))
    yield from dict.fromkeys(one for _, one in ranked(spec, device, widened, fixed) if one not in leaders)


@functools.lru_cache(maxsize=256)
def _table(
    sides: tuple[Traits, ...],
    device: NvidiaDevice,
    tilings: tuple[Tiling, ...],
    fixed: tuple[tuple[str, Any], ...],
) -> tuple[list[Tiling], Kernels]:
    kernels = legal_kernels(sides, device, tilings, dict(fixed))
    return list(kernels), Kernels.of(kernels, device)


def legal_kernels(
    sides: tuple[Traits, ...], device: NvidiaDevice, tilings: Iterable[Tiling], fixed: Fields
) -> dict[Tiling, Geometry]:
    searched = {name: value for name, value in fixed.items() if name in Tiling._fields}
    kernels = {}
    for tiling in dict.fromkeys(tiling._replace(**searched) for tiling in tilings):
        fields = {**_filled(tiling), **fixed}
        with contextlib.suppress(Unsupported):
            kernels[tiling] = kernel_for(sides[tiling.swap], device.card, tuple(fields.items()))
    return {tiling: g for tiling, g in kernels.items() if device.resident_clusters(g.cluster_blocks, 1)}


def _filled(tiling: Tiling) -> Fields:
    """With 2 for each count that is to fill the card, since any count gives the same kernel."""
    return {name: 2 if value == TO_FILL else value for name, value in tiling._asdict().items()}
