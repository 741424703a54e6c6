"""Checking and ranking configurations, and declaring the variants that they lead to."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from gemm import DType, Spec, Unsupported
from gemm.contract import Variant

Config = TypeVar("Config")
Geometry = TypeVar("Geometry", bound=Any)
Fields = Mapping[str, Any]

#: What a floating-point product is commonly written as.
FLOATS = (DType.fp16, DType.bf16, DType.fp32)
#: A backend lists this many configurations, for `gemm tune` to try.
LISTED = 24


def rule_checker(backend: str) -> Callable[[bool, str], None]:
    def require(holds: bool, rule: str) -> None:
        if not holds:
            raise Unsupported(f"{backend} cannot use this config: {rule}")

    return require


def cheapest(
    drafts: Iterable[Fields], priced: Callable[[Fields], Iterable[tuple[Config, float]]]
) -> list[Config]:
    """The configurations that the drafts lead to, by cost. If all are refused, so is the whole."""
    costs: dict[Config, float] = {}
    refusal = None
    for draft in drafts:
        try:
            costs.update(priced(draft))
        except Unsupported as error:
            refusal = refusal or str(error)  # the exception itself would keep its callers' variables
    if refusal and not costs:
        raise Unsupported(refusal)
    return sorted(costs, key=costs.__getitem__)[:LISTED]


def with_defaults(geometry: Geometry, given: Fields, **defaults: Any) -> Geometry:
    """The same dataclass, but the fields of its `config` that were not given take these values."""
    free = {name: value for name, value in defaults.items() if name not in given}
    return replace(geometry, config=replace(geometry.config, **free)) if free else geometry


def band_fields(spec: Spec, height: int, width: int, lines: int) -> dict[str, Any]:
    """`down` and `band` for bands of about so many lines. They run down M if one then spans a tall D."""
    down = spec.m > spec.n and spec.n <= lines
    return {"down": down, "band": lines // (width if down else height)}


def variants_sharing(
    names: str, dtype: DType, config: Fields, tile: tuple[int, int, int], recipe: Any
) -> list[Variant]:
    """Variants that one recipe reaches, which spares the conformance suite a compilation for each.

    `names` are separated by spaces, and `recipe` holds further keywords of `Variant`. `tile` is in the
    kernel's own M and N, and its K is one step over every range.
    """
    down, along = (
        tuple(sorted({side, side * config.get(count, 1)}))
        for side, count in zip(tile, ("cluster_m", "cluster_n"), strict=False)
    )
    edges: dict[str, Any] = {
        "m_edges": along if config.get("swap") else down,
        "n_edges": down if config.get("swap") else along,
        "k_edges": (tile[2], tile[2] * max(2, config["stages"])),
    }
    return [Variant(name, dtype, config=config, **edges, **(recipe or {})) for name in names.split()]
