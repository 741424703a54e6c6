"""The host's side of `experts.cuh`, and what a cost model may assume of offsets that it never sees."""

from __future__ import annotations

import functools
import math

from gemm import Spec, Unsupported
from gemm_kit import Address, Struct, StructType, ceil_div, check_count, divisor, macros
from gemm_nvidia_common.compiler import KERNELS

#: What a kernel can declare once it takes groups along both axes. The routing is `NvidiaBackend`'s own.
EXPERT_FEATURES = frozenset({"grouped", "grouped_k", "routing"})

_EXPERTS = StructType(KERNELS / "experts.cuh", "Experts")
_FEWEST_ENTRIES, _MOST_ENTRIES, _ENTRY_BYTES = 32, 1024, 8

#: How far from the mean, in standard deviations, the cost model tries an expert's share of the tokens.
_DEVIATIONS = (-1.3, -0.5, 0.0, 0.5, 1.3)
#: A router's own imbalance, as a share of the mean.
_IMBALANCE = 0.3


def check_groups(backend: str, spec: Spec, transposable: bool) -> None:
    """`transposable` says whether the kernel takes the factors MN-major, as groups along K need."""
    if spec.offsets and spec.batch[0] > _MOST_ENTRIES:
        raise Unsupported(
            f"{backend} takes up to {_MOST_ENTRIES:,} groups in one call, not {spec.batch[0]:,}"
        )
    if spec.groups_along_k and not transposable:
        kind = "tf32" if spec.precision == "tf32" else spec.a.dtype
        raise Unsupported(f"{backend} takes no groups along K in {kind}; use fp16 or bf16")


def table_entries(spec: Spec) -> int:
    """The room in the table of experts, or 0 if there is none. A power of two serves many counts."""
    return max(_FEWEST_ENTRIES, 1 << (spec.batch[0] - 1).bit_length()) if spec.offsets else 0


def table_bytes(entries: int) -> int:
    return entries and _ENTRY_BYTES * (entries + 1)


def likely_depth(spec: Spec) -> int:
    """The K of one tile."""
    return ceil_div(spec.k, spec.batch[0]) if spec.groups_along_k else spec.k


def likely_loads(spec: Spec) -> list[tuple[int, int]]:
    """Stand-ins for the offsets, in rising order: so many rows in each of so many matrices."""
    if not spec.has_row_groups:
        return [(spec.m, math.prod(spec.batch))]
    tokens, experts = spec.m, spec.batch[0]
    busy = max(1, round(experts * (1 - (1 - 1 / experts) ** tokens)))
    mean = tokens / busy
    spread = math.hypot(math.sqrt(mean), _IMBALANCE * mean) * (1 - 1 / busy)
    return [(max(1, round(mean + deviations * spread)), busy) for deviations in _DEVIATIONS]


def likely_load(spec: Spec) -> tuple[int, int]:
    """The middle one of `likely_loads`."""
    loads = likely_loads(spec)
    return loads[len(loads) // 2]


def likely_strides(spec: Spec, height: int) -> int:
    """How many tiles of this height cover the rows, over all the matrices."""
    loads = likely_loads(spec)
    return ceil_div(sum(ceil_div(m, height) * matrices for m, matrices in loads), len(loads))


def most_jobs(spec: Spec, grid: tuple[int, int], swap: bool = False) -> int:
    """For the product that the kernel sees. Each expert may end in a stride that is nearly empty."""
    if not spec.has_row_groups:
        return math.prod((*grid, *spec.batch))
    tokens, strides, across = _sizes(spec, grid, swap)
    return check_count("the number of tiles", min(tokens, strides + spec.batch[0] - 1) * across)


def experts_argument(spec: Spec, grid: tuple[int, int], band: int, swap: bool = False) -> Struct:
    """An `Experts`, for the product that the kernel sees. A product with no groups never reads it."""
    if not spec.offsets:
        return _no_experts()
    tokens, _, across = _sizes(spec, grid, swap)
    return _EXPERTS(
        offsets=Address("offsets"),
        offset_stride=spec.offsets.layout.strides[0],
        count=spec.batch[0],
        tokens=spec.k if spec.groups_along_k else tokens,
        across=divisor(across),
        band=divisor(band),
    )


@functools.cache
def _no_experts() -> Struct:
    return _EXPERTS(offsets=None, offset_stride=0, count=0, tokens=0, across=divisor(1), band=divisor(1))


def expert_parameters(spec: Spec, table_offset: int, swap: bool = False) -> dict[str, object]:
    return macros(
        {
            "MOST_EXPERTS": table_entries(spec),
            "TOKENS_ALONG_N": spec.has_row_groups and swap,
            "TOKENS_ALONG_K": spec.groups_along_k,
            "TABLE_OFFSET": table_offset,
        }
    )


def _sizes(spec: Spec, grid: tuple[int, int], swap: bool) -> tuple[int, int, int]:
    """The tokens, the strides that would cover them for one expert, and the tiles across the features."""
    rows, columns = grid
    return (spec.n, columns, rows) if swap else (spec.m, rows, columns)
