"""Listing the kernels that a backend can choose for one kind of product, the likeliest first."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from gemm import Spec, Unsupported
from gemm_kit import Launch, Program
from gemm_nvidia_common.compiler import as_ptx, assemble
from gemm_nvidia_common.finish import MANY_PARTS
from gemm_nvidia_common.resizing import ALIGNED, aligned_like, resized
from gemm_nvidia_common.weights import STRIP_ROWS

Fields = Mapping[str, Any]

#: The likely kernels are those of the same layer at so many M, up to this or twice the M that was seen.
_DRAWS, _LIKELY_ROWS = 96, 2048
#: Its multiples, less their whole parts, cover the unit interval evenly however few are taken.
_GOLDEN_RATIO = (1 + 5**0.5) / 2
#: This power of a number in that interval favours the short prompts.
_SKEW = 1.75
#: Every choice is legal here: K is long enough to be cut up, and D is small enough for its parts to fit.
_PROBE_SIDE, _PROBE_K = 256, 1 << 15
#: With two packed factors, a narrow tile is legal only if it spans D.
_NARROW_SIDE = 16
#: A batch of tiny matrices may have kernels of its own, which could not hold a probe.
_TINY_SIDES = (4, 24)
#: A backend that lists no choices is asked for each of these. Tiles come in multiples of 8 rows.
_SWEPT_ROWS = (*range(1, 128), *range(128, 4096, 8), *range(4096, 16385, 64))


@dataclass(frozen=True)
class Compilation:
    """Calling it sees to it that the kernel is in the cache."""

    program: Program

    def __call__(self) -> None:
        assemble(self.program)

    @classmethod
    def of(cls, program: Program, is_emulated: bool) -> Compilation:
        return cls(as_ptx(program) if is_emulated else program)


def programs(
    spec: Spec,
    choices: Callable[[Spec], Iterable[Fields]],
    launches: Callable[[Spec, Fields], Iterable[Launch]],
) -> Iterator[Program]:
    """Each comes once, and is planned only when it is read. `launches` are those of the best config."""
    seen = set()
    for example, fields in _examples(spec, choices):
        with contextlib.suppress(Unsupported):
            for launch in launches(example, fields):
                if launch.program not in seen:
                    seen.add(launch.program)
                    yield launch.program


def _examples(spec: Spec, choices: Callable[[Spec], Iterable[Fields]]) -> Iterator[tuple[Spec, Fields]]:
    yield spec, {}
    if not spec.k:
        return
    yield from ((_of_kind(spec, m, spec.n, spec.k), {}) for m in _likely_rows(spec.m))
    if spec.batch and not spec.offsets:
        yield from ((resized(spec, side, side + spec.n % 2, side), {}) for side in _TINY_SIDES)
    sides = (_PROBE_SIDE, _NARROW_SIDE) if spec.a.packing else (_PROBE_SIDE,)
    # Kernels may tell apart a lone row, and an odd number of them.
    probes = dict.fromkeys(
        _of_kind(spec, m, side, max(spec.k, _PROBE_K)) for side in sides for m in (side, side - 1, 1)
    )
    listed = [(probe, fields) for probe in probes for fields in choices(probe)]
    listed += [
        (probe, {**fields, "parts": MANY_PARTS}) for probe, fields in listed if fields.get("parts", 1) > 1
    ]
    yield from listed or ((resized(spec, m, spec.n, spec.k), {}) for m in _SWEPT_ROWS)


def _likely_rows(seen: int) -> list[int]:
    """One row, as in decoding, and then prompts of every length, of which the short are commoner."""
    most = max(_LIKELY_ROWS, 2 * seen)
    return [max(1, round(most * (draw * _GOLDEN_RATIO % 1) ** _SKEW)) for draw in range(_DRAWS)]


def _of_kind(spec: Spec, m: int, n: int, k: int) -> Spec:
    """M is free unless A's lines run along it."""
    m = m if spec.a.packing or spec.a.layout.order == "r" else aligned_like(m, spec.m)
    # A packed gate has other kernels if its up half starts inside a strip.
    n = aligned_like(n, spec.n, STRIP_ROWS if spec.b.packing and spec.halves == 2 else ALIGNED)
    return resized(spec, m, n, aligned_like(k, spec.k))
