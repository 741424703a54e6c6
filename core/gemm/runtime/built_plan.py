"""`gemm.Plan`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

from gemm.formats import Scale
from gemm.operands import SCALES
from gemm.packing import PackedBytes
from gemm.runtime.binding import check_factors
from gemm.runtime.call import NUMBERS, Call, Options
from gemm.runtime.plans import binding_for, multiply
from gemm.spec import Spec

Array = TypeVar("Array")

#: Each call brings its own blocks and packings, which are the options from here on.
_OWN_OPTIONS = Options._fields.index("block_a")


class Plan:
    """A built kernel. It keeps no arrays, and gives the same bits on every run."""

    def __init__(self, **arguments: Any) -> None:
        """The arguments are those of `gemm.plan`."""
        binding = binding_for(call := Call(**arguments))
        check_factors(binding.problem.spec, call.alpha, call.beta)
        offer, kernel = binding.offer, binding.offer.build()
        self.backend: str = offer.backend.name
        self.device: str = offer.device.name
        self.emulated: bool = offer.device.emulated
        self.kernel: str = kernel.name
        self.variants: frozenset[str] = kernel.variants
        self.scratch_bytes: int = kernel.scratch_bytes
        self.config: Any = offer.configs[0]
        #: What the backend was given: batches are folded, and a column-major output is transposed.
        self.spec: Spec = binding.problem.spec

        scales = (arguments.get(role.argument) for role in SCALES)
        scales = (scale if isinstance(scale, NUMBERS) else None for scale in scales)
        self._numbers: tuple[Any, ...] = (arguments.get("alpha", 1.0), arguments.get("beta"), *scales)
        options = call.options._replace(config=None, planned=binding)
        self._options: tuple[Any, ...] = options[:_OWN_OPTIONS]

    def __call__(
        self,
        a: Array | PackedBytes,
        b: Array | PackedBytes,
        *,
        c: Array | None = None,
        alpha: float | None = None,
        beta: float | None = None,
        bias: Array | None = None,
        scale_a: Array | Scale | float | None = None,
        scale_b: Array | Scale | float | None = None,
        out: Array | None = None,
        offsets: Array | Sequence[int] | None = None,
    ) -> Array:
        """Run on arrays like those that it was planned with. A scalar that is left out keeps its value."""
        own_alpha, own_beta, own_a, own_b = self._numbers
        scale_a, scale_b = own_a if scale_a is None else scale_a, own_b if scale_b is None else scale_b
        alpha, beta = own_alpha if alpha is None else alpha, own_beta if beta is None else beta
        result: Array = multiply(
            Call(a, b, out, c, bias, scale_a, scale_b, offsets, alpha, beta, *self._options)
        )
        return result

    def __repr__(self) -> str:
        return f"<gemm.Plan {self.kernel} of {self.backend} on {self.device}>"
