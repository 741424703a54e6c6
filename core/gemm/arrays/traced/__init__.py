"""Products under JAX's transforms: `jit`, `grad`, `vmap` and the rest. Only a tracer loads this package."""

from __future__ import annotations

from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.interpreters import ad, batching, mlir
from numpy.typing import NDArray

from gemm.arrays.dlpack_arrays import JAX
from gemm.arrays.traced import batches, gradients, xla
from gemm.arrays.traced.primitive import PRODUCT, Settings, product
from gemm.contract import ArrayLibrary, Description
from gemm.dtypes import DType
from gemm.errors import InvalidInput, Unsupported
from gemm.operands import ALL_ROLES
from gemm.runtime.call import Call
from gemm.runtime.libraries import library_of

_OLDEST = (0, 10)
_NO_MEMORY = (
    "a traced JAX array has no memory yet; under jit, grad and vmap, gemm takes only matmul and "
    "grouped_matmul, with no packed factor"
)

if jax.__version_info__ < _OLDEST:
    raise Unsupported(f"under jit, grad and vmap, gemm needs JAX 0.10 or later, not {jax.__version__}")

ad.primitive_jvps[PRODUCT] = gradients.tangent_rule
ad.primitive_transposes[PRODUCT] = gradients.transpose_rule
batching.primitive_batchers[PRODUCT] = batches.rule
for _platform in ("cpu", "cuda"):  # a cached rule would not see where its operands come from
    mlir.register_lowering(PRODUCT, xla.lowering, _platform, cacheable=False)


class TracerLibrary(ArrayLibrary):
    """It converts a call's small arrays, and keeps the call from any kernel."""

    name = "JAX"

    def obstacle(self, array: Any) -> str:
        return _NO_MEMORY

    def inspect(self, array: Any) -> NoReturn:
        raise Unsupported(_NO_MEMORY)

    def to_numpy(self, array: Any) -> NoReturn:
        raise Unsupported(_NO_MEMORY)

    def allocator(self, shape: tuple[int, ...], dtype: DType, like: Description) -> NoReturn:
        raise Unsupported(_NO_MEMORY)

    def stream(self, like: Description) -> NoReturn:
        raise Unsupported(_NO_MEMORY)

    def from_numpy(self, values: NDArray[Any], like: Any) -> Any:
        return jnp.asarray(values)

    def converted(self, array: Any, dtype: DType) -> Any:
        return (jnp.clip(array, 0, 2**31 - 1) if dtype is DType.int32 else array).astype(dtype.numpy)


TRACERS = TracerLibrary()


def traced_product(call: Call) -> Any:
    """For a call that has a tracer among its arrays."""
    given, options = call.given, call.options
    if "d" in given:
        raise InvalidInput("out is read-only, as every JAX array is; leave out= off, and use the result")
    if options.packing_a or options.packing_b:
        raise Unsupported(_NO_MEMORY)
    for name, array in given.items():
        if (library := library_of(argument := ALL_ROLES[name].argument, array)) not in (JAX, TRACERS):
            raise InvalidInput(f"the call has a traced JAX array, and {argument} is a {library.name} one")
    return product(given, Settings(options, call.alpha, call.beta))
