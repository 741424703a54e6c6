"""The product under `vmap`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from gemm.arrays.traced.primitive import Settings, bind


def rule(
    values: Sequence[Any], axes: Sequence[int | None], *, names: tuple[str, ...], settings: Settings
) -> tuple[Any, int]:
    """The mapped axis becomes the first batch axis. A product has none for a bias, a scale or groups."""
    arrays = dict(zip(names, values, strict=True))
    mapped = {
        name: jnp.moveaxis(arrays[name], axis, 0)
        for name, axis in zip(names, axes, strict=True)
        if axis is not None
    }
    if "offsets" in arrays or not mapped.keys() <= {"a", "b", "c"}:
        return jax.lax.map(lambda one: bind(arrays | one, settings), mapped), 0
    if (
        names == ("a", "b")
        and "a" not in mapped
        and _is_matrix_times_vectors(arrays["a"], mapped["b"], settings)
    ):
        return bind({"a": mapped["b"][..., 0], "b": arrays["a"].T}, settings)[..., None], 0
    if mapped.keys() == {"c"}:
        mapped["a"] = jnp.broadcast_to(arrays["a"], (len(mapped["c"]), *arrays["a"].shape))
    rank = max(mapped[name].ndim if name in mapped else arrays[name].ndim + 1 for name in "ab")
    aligned = {name: jnp.expand_dims(x, range(1, 1 + rank - x.ndim)) for name, x in mapped.items()}
    return bind(arrays | aligned, settings), 0


def _is_matrix_times_vectors(a: Any, b: Any, settings: Settings) -> bool:
    """As one product they read the matrix once, and as a batch once for each vector."""
    return (a.ndim, b.ndim, b.shape[-1]) == (2, 3, 1) and not settings.options.batch_invariant
