"""The product under `jvp` and `grad`. Each rule is made of products, so a gradient has gradients too."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from gemm import epilogue
from gemm.arrays.traced.primitive import Arrays, Settings, bind, problem_of
from gemm.epilogue import FORMULAS, GATES, Activation, Function, interpret
from gemm.errors import Unsupported
from gemm.runtime.call import Options

_FUNCTIONS: dict[Function, Callable[..., Any]] = {
    epilogue.relu: jax.nn.relu,
    epilogue.at_most: jnp.minimum,
    epilogue.sigmoid: jax.nn.sigmoid,
    epilogue.normal_cdf: lambda x: jax.lax.erfc(x * -math.sqrt(0.5)) / 2,
}


def tangent_rule(
    primals: Sequence[Any], tangents: Sequence[Any], *, names: tuple[str, ...], settings: Settings
) -> tuple[Any, Any]:
    """An activation's slope needs its argument, so JAX applies it to a product that is not yet rounded."""
    arrays = dict(zip(names, primals, strict=True))
    changes = {name: x for name, x in zip(names, tangents, strict=True) if not isinstance(x, ad.Zero)}
    spec, activation = problem_of(arrays, settings).spec, settings.options.activation
    if spec.is_scaled or spec.a.dtype.itemsize == 1:
        raise Unsupported("under JAX, a product of 8-bit inputs, or with arrays of scales, has no gradient")
    dtype, wide = spec.d.dtype.numpy, jnp.promote_types(spec.a.dtype.numpy, jnp.float32)
    z = bind(arrays, settings.with_options(activation=None, out_dtype=wide) if activation else settings)

    terms, factors = [], {name: arrays[name] for name in names if name in ("a", "b", "offsets")}
    for name in (name for name in "ab" if name in changes):
        terms.append(bind(factors | {name: changes[name]}, _plain(settings, dtype)).astype(wide))
    if "c" in changes and settings.beta:
        terms.append(settings.beta * changes["c"].astype(wide))
    if "bias" in changes:
        terms.append(_by_row(changes["bias"].astype(wide), arrays))
    change = jnp.broadcast_to(sum(terms[1:], terms[0]), z.shape) if terms else jnp.zeros_like(z, wide)
    if activation:
        z, change = jax.jvp(lambda z: _activated(activation, z), (z,), (change,))
    return z.astype(dtype), change.astype(dtype)


def transpose_rule(upstream: Any, *values: Any, names: tuple[str, ...], settings: Settings) -> list[Any]:
    """Of a product that is linear in one factor. It is taken in the wider of the input and output types."""
    arrays = dict(zip(names, values, strict=True))
    name, *more = (name for name in names if ad.is_undefined_primal(arrays[name]))
    if more or settings.options.activation or not arrays.keys() <= {"a", "b", "offsets"}:
        raise Unsupported("only a plain product can be transposed, in one factor; use jax.vjp")
    if isinstance(upstream, ad.Zero):
        return [None] * len(names)
    own, other = arrays[name].aval, arrays["b" if name == "a" else "a"]
    wide = jnp.promote_types(upstream.dtype, own.dtype)
    upstream, other, plain = upstream.astype(wide), other.astype(wide), _plain(settings, own.dtype)
    if "offsets" in arrays:
        gradient = _of_groups(name, upstream, other, arrays["offsets"], plain)
    else:
        left, right = (upstream.mT, other.mT) if name == "a" else (other, upstream)
        gradient = _contracted(left, right, own.shape, plain)
    return [gradient if one == name else None for one in names]


def _plain(settings: Settings, dtype: Any) -> Settings:
    """For another product than the caller's, which its config may not suit."""
    given = settings.options
    options = Options(out_dtype=dtype, precision=given.precision, backend=given.backend, device=given.device)
    return Settings(options._replace(batch_invariant=given.batch_invariant), settings.alpha, 0.0)


def _activated(activation: Activation, z: Any) -> Any:
    values = dict(zip(("z", "up"), jnp.split(z, 2, -1), strict=True)) if activation in GATES else {"z": z}
    return interpret(FORMULAS[activation], values, _FUNCTIONS)


def _by_row(bias: Any, arrays: Arrays) -> Any:
    """What a bias adds to each row. With groups, that is its group's, or nothing."""
    if "offsets" not in arrays:
        return bias
    ends = jax.lax.cummax(arrays["offsets"])
    groups = jnp.searchsorted(ends, jnp.arange(len(arrays["a"])), side="right")
    return jnp.broadcast_to(bias, (len(ends), bias.shape[-1])).at[groups].get(mode="fill", fill_value=0)


def _of_groups(name: str, upstream: Any, other: Any, offsets: Any, settings: Settings) -> Any:
    def grouped(a: Any, b: Any) -> Any:
        return bind({"a": a, "b": b, "offsets": offsets}, settings)

    if upstream.ndim == 3:  # the groups divide K
        return grouped(other, upstream.mT).mT if name == "a" else grouped(other.mT, upstream)
    return grouped(upstream, other.mT) if name == "a" else grouped(other.mT, upstream)


def _contracted(left: Any, right: Any, shape: tuple[int, ...], settings: Settings) -> Any:
    """leftᵀ @ right, with this shape. The batch axes along which it was broadcast join the sum."""
    rank = max(left.ndim, right.ndim)
    wanted = (1,) * (rank - len(shape)) + shape
    left, right = (jnp.expand_dims(x, range(rank - x.ndim)) for x in (left, right))
    summed = [axis for axis in range(rank - 2) if wanted[axis] == 1 != left.shape[axis]]
    kept = rank - 2 - len(summed)

    def folded(x: Any) -> Any:
        x = jnp.moveaxis(x, summed, range(kept, rank - 2))
        return x.reshape(*x.shape[:kept], math.prod(x.shape[kept:-1]), x.shape[-1])

    return bind({"a": folded(left).mT, "b": folded(right)}, settings).reshape(shape)
