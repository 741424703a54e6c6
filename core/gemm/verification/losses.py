"""What summing can lose from single elements, worked out from their own terms.

This is slow, and is for the few elements whose errors need explaining. A kernel cuts K up by position, blind
to the values, so only a few kinds of order need be tried. Each gives an allowance, and any of them may
explain an error. docs/numerics.md derives them.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from gemm.dtypes import DType
from gemm.spec import Spec
from gemm.verification import bounds, one_signed
from gemm.verification.call import Call
from gemm.verification.conversion import Floats, roundoff
from gemm.verification.region import Elements
from gemm.verification.steps import FP8_GROUP, fp32_step, short_step, split

#: K may be dealt out to several lanes, some terms at a time, each with a sum of its own: (lanes, terms).
#: Vector units and threads do so, as does a split of K that interleaves. The first is the plain order.
_DEALS = ((1, 1), *itertools.product((2, 3, 4, 5, 7, 8, 16, 32, 64, 128, 256), (1 << n for n in range(9))))
_FP8_DEALS = ((1, 1), *itertools.product((2, 3, 4, 8), (32, 64, 128)))

#: How many of an accumulator's coarsest steps are tried. Finer ones lose too little to matter.
_STEPS = 4
#: The 13 bits of an fp32 that tf32 lacks.
_BELOW_TF32 = 0x1FFF


def allowances(call: Call, elements: Elements) -> Iterator[Floats]:
    """For each order in turn, how far the sum over K of each element may be off."""
    spec = call.spec
    (a, scale_a), (b, scale_b) = call.lines("a", elements), call.lines("b", elements)
    unscaled, scales = a * b, np.broadcast_to(scale_a * scale_b, a.shape)
    leaders = bounds.aligned_as(spec, spec.a.dtype, a) * bounds.aligned_as(spec, spec.b.dtype, b)
    terms, sizes = unscaled * scales, leaders * np.abs(scales)
    # Forming each term, scaling it, and the last few additions.
    fixed = 12 * roundoff(bounds.working_type(spec)) * sizes.sum(-1)
    # A kernel may scale before it adds, and only a power of two leaves a term's bits as they are.
    bits_known = _one_power_of_two(scale_a) & _one_power_of_two(scale_b) & _one_power_of_two(call.alpha)
    if spec.precision == "tf32":
        fixed += _cut_to_tf32(a, b * scales) + _cut_to_tf32(b, a * scales) + 2**-20 * sizes.sum(-1)
        bits_known = bits_known & _is_tf32(a) & _is_tf32(b)
    same_sign = np.logical_or((unscaled >= 0).all(-1), (unscaled <= 0).all(-1))
    ceiling = np.full(len(a), np.inf)
    if bits_known.any() and spec.a.dtype is not DType.fp64:
        by_bits = _by_the_bits(spec, np.abs(unscaled), leaders, same_sign) * np.abs(scales[:, 0])
        np.copyto(ceiling, by_bits, where=bits_known)

    for deal, wide in _wide_sums(spec, terms, sizes.max(-1, keepdims=True)):
        lost = np.fmin(wide, ceiling)
        if spec.a.dtype.is_fp8:
            lanes = [_dealt(x, *deal).reshape(len(x), deal[0], -1) for x in (unscaled, leaders, scales)]
            short = _short_sums(spec, *lanes).sum(-1)
            if spec.precision != "fast" and same_sign.any():
                growing = one_signed.short_loss(bounds.short_run(spec), *map(np.abs, lanes)).sum(-1)
                np.fmin(short, growing, out=short, where=same_sign)
            lost += short
        yield fixed + lost


def _by_the_bits(spec: Spec, terms: Floats, leaders: Floats, same_sign: NDArray[np.bool_]) -> Floats:
    """What an fp32 accumulator loses in any order, where the terms' low bits limit that."""
    lost = np.full(len(terms), np.inf)
    if same_sign.any():
        formed = terms[same_sign].astype(np.float32).astype(np.float64)  # which may round a term to a tie
        lost[same_sign] = one_signed.wide_loss(spec, formed, leaders[same_sign].max(-1))
    lost[_multiples(terms, fp32_step(leaders.sum(-1, keepdims=True))).all(-1)] = 0
    return lost


def _one_power_of_two(factors: Floats | float) -> NDArray[np.bool_]:
    """For each element, whether the same one applies to all of its terms."""
    rows = np.atleast_2d(factors)
    return np.asarray(((rows == rows[:, :1]) & (np.abs(np.frexp(rows)[0]) == 0.5)).all(-1))


def _is_tf32(values: Floats) -> NDArray[np.bool_]:
    return np.asarray((values.astype(np.float32).view(np.uint32) & _BELOW_TF32 == 0).all(-1))


def _multiples(terms: Floats, step: Floats) -> NDArray[np.bool_]:
    whole: NDArray[np.bool_] = np.trunc(terms / step) * step == terms
    return whole


def _wide_sums(spec: Spec, terms: Floats, largest: Floats) -> Iterator[tuple[tuple[int, int], Floats]]:
    """What an fp32 accumulator loses at worst: at each addition, a share of the most that it can hold."""
    u, additions = roundoff(bounds.working_type(spec)), np.full((len(terms), 1), spec.k)
    if bounds.truncates(spec):  # twice as much, but terms of opposite signs lose in opposite directions
        commoner = np.maximum((terms > 0).sum(-1, keepdims=True), (terms < 0).sum(-1, keepdims=True))
        additions = np.maximum(additions, 2 * commoner)
    for lanes, width in _FP8_DEALS if spec.a.dtype.is_fp8 else _DEALS:
        if (lanes - 1) * width < spec.k:
            reach = np.maximum(_reach(_dealt(terms, lanes, width).sum(-1)), largest)
            yield (lanes, width), (np.expm1(u * (additions / lanes + lanes)) * reach).sum(-1)


def _short_sums(spec: Spec, terms: Floats, leaders: Floats, scales: Floats) -> Floats:
    """What an FP8 accumulator loses in each lane.

    It cuts every term towards zero, to a step that follows the running sum. The pieces that are cut off may
    add up, as on constant data, or cancel, as on random data. So they are worked out, and summed along K.
    """
    run = -(-min(bounds.short_run(spec), terms.shape[-1]) // FP8_GROUP) * FP8_GROUP
    terms, leaders, scales = (split(x, run) for x in (terms, leaders, scales))

    def cut_off(values: Floats, step: Floats) -> Floats:
        return values - np.trunc(values / step) * step

    def drift(pieces: Floats) -> Floats:
        return _reach((pieces * scales).reshape(*pieces.shape[:-2], -1))

    # What is lost moves the running sum, which may so come to a coarser step than the true one has.
    reach, step = np.maximum(_reach(terms), leaders.max(-1)), np.zeros(1)
    while ((coarser := short_step(_with_neighbours(reach))[..., None]) > step).any():
        step = coarser
        losses = [cut_off(terms, step / 2**finer) for finer in range(_STEPS)]
        reach = np.maximum.reduce([reach, *(_reach(terms - lost) for lost in losses)])

    # Some data keeps its terms of one sign for the times when the sum is large.
    groups = split(terms, FP8_GROUP)
    totals = groups.sum(-1)
    leading = np.maximum(np.abs(totals.cumsum(-1) - totals), split(leaders, FP8_GROUP).max(-1))
    losses.append(cut_off(groups, short_step(leading)[..., None]).reshape(terms.shape))

    noise = np.sqrt(np.square(losses[0] * scales).sum((-2, -1)))
    # The accumulator is cut too, once in each group, unless it has no bits to lose.
    own_cuts = (step * np.abs(split(scales, FP8_GROUP)).max(-1)).sum((-2, -1)) / 2
    own_cuts[_multiples(terms, step.max(-2, keepdims=True)).all((-2, -1))] = 0
    allowed: Floats = 2 * np.maximum.reduce([drift(lost) for lost in losses]) + 4 * noise + own_cuts
    return allowed


def _cut_to_tf32(values: Floats, factors: Floats) -> Floats:
    """How far the sum of values · factors moves when the values are truncated, or rounded with either tie."""
    bits = values.astype(np.float32).view(np.uint32)
    half, is_odd = (_BELOW_TF32 + 1) // 2, bits // (_BELOW_TF32 + 1) & 1
    nudges = (0, half, half - 1 + is_odd)  # towards zero, ties away, and ties to even
    cuts = (((bits + nudge) & ~np.uint32(_BELOW_TF32)).view(np.float32) for nudge in nudges)
    moved: Floats = np.max([np.abs(((cut - values) * factors).sum(-1)) for cut in cuts], 0)
    return moved


def _reach(terms: Floats) -> Floats:
    """The largest magnitude of a sum of consecutive terms."""
    partial = terms.cumsum(-1)
    reach: Floats = partial.max(-1, initial=0) - partial.min(-1, initial=0)
    return reach


def _with_neighbours(reach: Floats) -> Floats:
    """A kernel's runs need not start where ours do."""
    widened = reach.copy()
    np.maximum(widened[..., 1:], reach[..., :-1], out=widened[..., 1:])
    np.maximum(widened[..., :-1], reach[..., 1:], out=widened[..., :-1])
    return widened


def _dealt(terms: Floats, lanes: int, width: int) -> Floats:
    """[element, k] as [element, lane, turn, term]."""
    return split(terms, lanes * width).reshape(len(terms), -1, lanes, width).swapaxes(1, 2)
