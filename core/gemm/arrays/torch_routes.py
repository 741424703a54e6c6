"""Which calls PyTorch must see, and so go through `gemm.torch`. The rest go straight to their kernel."""

from __future__ import annotations

import sys
from typing import Any

from gemm.errors import Unsupported


class NeedsOperator(Unsupported):
    """A tensor needs autograd, a tracer or its own dispatch. `matmul` provides those, and a plan does not."""


def is_tensor(array: Any) -> bool:
    return "torch" in sys.modules and isinstance(array, sys.modules["torch"].Tensor)


def goes_through_torch(a: Any, b: Any) -> bool:
    """Whether it is plain at a glance. `torch.compile` traces this, and nothing beyond it."""
    torch = sys.modules.get("torch")
    return (
        torch is not None
        and isinstance(a, torch.Tensor)
        and (
            torch.compiler.is_dynamo_compiling()
            or torch._C._is_any_autocast_enabled()
            or ((a.requires_grad or getattr(b, "requires_grad", False)) and torch.is_grad_enabled())
        )
    )
