"""A product as one of JAX's primitives. Its factors are matrices, or stacks of them."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive

from gemm.dtypes import DType
from gemm.errors import InvalidInput, Unsupported
from gemm.layout import Layout
from gemm.operands import ALL_ROLES, Operand
from gemm.runtime.binding import check_factors
from gemm.runtime.call import Options
from gemm.runtime.problem import Problem, literal_problem

#: Arrays, or their abstract values, by the names of their roles.
Arrays = Mapping[str, Any]

#: Its parameters are `names`, which gives the role of each operand, and `settings`.
PRODUCT = Primitive("gemm")
_WHOLE = jax.sharding.PartitionSpec()


@dataclass(frozen=True)
class Settings:
    """All of a call but its arrays."""

    options: Options
    alpha: float
    beta: float

    def with_options(self, **changes: Any) -> Settings:
        return replace(self, options=self.options._replace(**changes))


def product(arrays: Arrays, settings: Settings) -> Any:
    """Check a call as the caller made it, and bind it with each vector as a matrix."""
    shape = problem_of(arrays, settings).result_shape
    matrices = dict(arrays)
    for name, axis in (("b", -1), ("a", -2)):
        if arrays[name].ndim == 1:
            matrices[name] = jnp.expand_dims(arrays[name], axis)
            if "c" in arrays and matrices["c"].ndim >= -1 - axis:
                matrices["c"] = jnp.expand_dims(matrices["c"], axis)
    return bind(matrices, settings).reshape(shape)


def bind(arrays: Arrays, settings: Settings) -> Any:
    return PRODUCT.bind(
        *_varying_alike([*map(_gathered, arrays.values())]), names=tuple(arrays), settings=settings
    )


def operands_of(arrays: Arrays) -> dict[str, Operand]:
    """As XLA lays them out: dense and row-major."""
    operands = {}
    for name, array in arrays.items():
        try:
            operands[name] = Operand(DType.parse(array.dtype), Layout.dense(array.shape))
        except InvalidInput as error:
            raise InvalidInput(f"{ALL_ROLES[name].argument}: {error}") from None
    return operands


def problem_of(arrays: Arrays, settings: Settings) -> Problem:
    problem = literal_problem(operands_of(arrays), settings.options)
    check_factors(problem.spec, settings.alpha, settings.beta)
    if jax.dtypes.canonicalize_dtype((dtype := problem.spec.d.dtype).numpy) != dtype.numpy:
        raise Unsupported(f"JAX has no {dtype} for the result; set jax_enable_x64, or pass another out_dtype")
    return problem


def _gathered(array: Any) -> Any:
    """A kernel needs whole matrices. XLA sees to that by itself, unless the array's type has a sharding."""
    sharding = jax.typeof(array).sharding
    return jax.reshard(array, sharding.update(spec=_WHOLE)) if any(sharding.spec) else array


def _varying_alike(arrays: Sequence[Any]) -> list[Any]:
    """Under `shard_map`, each must vary over every mesh axis that any does, for its gradient to be summed."""
    own = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    missing = [tuple(sorted(frozenset().union(*own) - axes)) for axes in own]
    return [
        jax.lax.pcast(x, axes, to="varying") if axes else x for x, axes in zip(arrays, missing, strict=True)
    ]


def _result_type(*types: Any, names: tuple[str, ...], settings: Settings) -> Any:
    problem = problem_of(dict(zip(names, types, strict=True)), settings)
    whole = types[0].sharding.update(spec=_WHOLE)
    return types[0].update(problem.result_shape, problem.spec.d.dtype.numpy, False, sharding=whole)


@functools.partial(jax.jit, static_argnames=("names", "settings"))
def _compiled(*arrays: Any, names: tuple[str, ...], settings: Settings) -> Any:
    return PRODUCT.bind(*arrays, names=names, settings=settings)


def _run(*arrays: Any, names: tuple[str, ...], settings: Settings) -> Any:
    """For `grad` or `vmap` outside `jit`."""
    with jax.disable_jit(False):
        return _compiled(*arrays, names=names, settings=settings)


PRODUCT.def_abstract_eval(_result_type)
PRODUCT.def_impl(_run)
