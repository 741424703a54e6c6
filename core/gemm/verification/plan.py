"""A plan for any call, those that only `gemm.torch` makes among them."""

from __future__ import annotations

from typing import Any

from gemm.runtime.built_plan import Plan as PublicPlan
from gemm.runtime.call import Call, Options
from gemm.runtime.plans import multiply


class Plan(PublicPlan):
    """It also takes `gate` and `rows`: the further arrays that `gemm.torch` gives, as a `Call` does."""

    def __call__(self, *factors: Any, **arguments: Any) -> Any:
        if "gate" not in arguments and "rows" not in arguments:
            return super().__call__(*factors, **arguments)
        arguments |= zip(Options._fields, self._options, strict=False)
        return multiply(Call(*factors, **arguments))
