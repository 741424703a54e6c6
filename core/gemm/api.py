"""`matmul`, `grouped_matmul`, `plan` and `warm`."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any, TypeVar

from gemm.contract import Backend
from gemm.epilogue import Activation
from gemm.errors import InvalidInput
from gemm.formats import Scale
from gemm.operands import POSITIONS
from gemm.packed import Packed
from gemm.runtime import warming
from gemm.runtime.built_plan import Plan
from gemm.runtime.call import Call
from gemm.runtime.plans import multiply, refuse_obstacles
from gemm.spec import Precision
from gemm.torch_plugin import is_tensor

Array = TypeVar("Array")


def matmul(
    a: Array | Packed,
    b: Array | Packed,
    *,
    c: Array | None = None,
    alpha: float = 1.0,
    beta: float | None = None,
    bias: Array | None = None,
    activation: Activation | None = None,
    scale_a: Array | Scale | float | None = None,
    scale_b: Array | Scale | float | None = None,
    out: Array | None = None,
    out_dtype: object = None,
    precision: Precision | None = None,
    batch_invariant: bool = False,
    backend: str | Backend | None = None,
    device: object = None,
    config: object = None,
) -> Array:
    """activation(alpha · (scale_a · a) @ (scale_b · b) + beta · c + bias), rounded once.

    Shapes follow `numpy.matmul`, and any strides work. The result is the same kind of array as `a`, on the
    same device, and is ordered on the caller's current stream. PyTorch tensors get gradients, and JAX arrays
    may be traced.

    `b` may be the `T` of a `Packed`, beside an `a` of fp16, bf16 or fp32, or one that is packed too.

    Args:
        c: Broadcasts to the result. `beta` defaults to 1 with it, and at 0 it is not read.
        bias: N elements, added to each row.
        activation: With a gate, such as "swiglu", `b`, `c`, `bias` and `scale_b` have 2N columns: the
            gate's, and then the up projection's.
        scale_a, scale_b: One value, one for each row of `a` or column of `b`, or a `Scale` of blocks.
        out: Takes the result. It may be `c`, and may overlap no other input.
        out_dtype: By default the inputs' type, except bf16 from FP8 and int32 from int8. From K = 131,072
            int32 could overflow, and is refused: ask for int64 or a floating type.
        precision: "tf32" for fp32 inputs, or "fast" for FP8. Precision is never lowered otherwise.
        backend: By default the best one for the arrays' device. A named backend never falls back.
        device: Where host arrays are copied to be multiplied: such as "cuda:0" or "emulator".
        config: Fields of the backend's configuration to fix, as a mapping or as "name=value,…".
    """
    call = Call(
        a,
        b,
        out,
        c,
        bias,
        scale_a,
        scale_b,
        None,
        alpha,
        beta,
        activation,
        out_dtype,
        precision,
        batch_invariant,
        backend,
        device,
        config,
    )
    torch = sys.modules.get("torch")
    is_traced = torch is not None and torch.compiler.is_dynamo_compiling() and is_tensor(call.arrays[0])
    result: Array = _detour(call) if is_traced else multiply(call, _detour)
    return result


def grouped_matmul(
    a: Array | Packed,
    b: Array | Packed,
    offsets: Array | Sequence[int],
    *,
    alpha: float = 1.0,
    bias: Array | None = None,
    activation: Activation | None = None,
    scale_a: Array | Scale | float | None = None,
    scale_b: Array | Scale | float | None = None,
    out: Array | None = None,
    out_dtype: object = None,
    precision: Precision | None = None,
    batch_invariant: bool = False,
    backend: str | Backend | None = None,
    device: object = None,
    config: object = None,
) -> Array:
    """Multiply each group of the rows of `a` [M, K] by its own matrix of `b` [G, K, N], in one launch.

    With `b` as [K, N], the groups divide K instead, as they do in the gradient of the experts' weights. The
    result is then [G, M, N], an empty group's matrix is zero, and there is no bias, activation or array of
    scales.

    The other arguments are those of `matmul`. There are gradients, unless it has scales or a packed `a`.

    Args:
        offsets: G integers: where each group's rows end. A group may be empty, and rows after the last are
            set to zero. Offsets on a GPU are read there, and one that falls or exceeds the axis is clamped.
        bias: [G, N], or [N] for all groups.
        scale_b: One value, [G], [G, N], or a `Scale` of blocks with G matrices.
    """
    if offsets is None:
        raise InvalidInput("offsets must be an array of integers, not None")
    call = Call(
        a,
        b,
        out,
        None,
        bias,
        scale_a,
        scale_b,
        offsets,
        alpha,
        None,
        activation,
        out_dtype,
        precision,
        batch_invariant,
        backend,
        device,
        config,
    )
    torch = sys.modules.get("torch")
    is_traced = torch is not None and torch.compiler.is_dynamo_compiling() and is_tensor(call.arrays[0])
    result: Array = _detour(call) if is_traced else multiply(call, _detour)
    return result


def _detour(call: Call) -> Any:
    """`torch.compile` comes straight here, since it must not trace the plan cache."""
    if is_tensor(call.arrays[POSITIONS["a"]]):
        import gemm.torch.calls

        return gemm.torch.calls.detour(call)
    if (jax := sys.modules.get("jax")) and any(isinstance(x, jax.core.Tracer) for x in call.arrays):
        from gemm.arrays.traced import traced_product

        return traced_product(call)
    return refuse_obstacles(call)


def plan(
    a: Array | Packed,
    b: Array | Packed,
    *,
    c: Array | None = None,
    alpha: float = 1.0,
    beta: float | None = None,
    bias: Array | None = None,
    activation: Activation | None = None,
    scale_a: Array | Scale | float | None = None,
    scale_b: Array | Scale | float | None = None,
    out: Array | None = None,
    out_dtype: object = None,
    precision: Precision | None = None,
    batch_invariant: bool = False,
    backend: str | Backend | None = None,
    device: object = None,
    config: object = None,
    offsets: Array | Sequence[int] | None = None,
) -> Plan:
    """Choose and build the kernel that `matmul` would run with these arguments, and run nothing.

    With `offsets`, it is the kernel of `grouped_matmul`.
    """
    return Plan(**locals())


def warm(
    a: Any,
    b: Any,
    *,
    c: Any = None,
    alpha: float = 1.0,
    beta: float | None = None,
    bias: Any = None,
    activation: str | None = None,
    scale_a: Any = None,
    scale_b: Any = None,
    offsets: Any = None,
    out: Any = None,
    out_dtype: object = None,
    precision: str | None = None,
    batch_invariant: bool = False,
    backend: object = None,
    device: object = None,
    config: object = None,
) -> list[str]:
    """Build what `matmul` needs for these arguments, and for any fewer rows of `a`. Gives the kernels' names.

    It compiles in parallel, and runs any pending self-check. No array is read or written. With `offsets`, it
    is for `grouped_matmul`.
    """
    arguments = dict(locals())
    tensors = {name: arguments[name] for name in ("a", "b", "c", "bias") if arguments[name] is not None}
    if isinstance(b, Packed) and is_tensor(a):  # autocast is shown its bytes, which it leaves alone
        tensors["b"] = b.beside(a, backend).data
    if out is None and is_tensor(a) and b is not None and all(map(is_tensor, tensors.values())):
        from gemm.torch.calls import autocast, torch_dtype

        tensors, arguments["precision"] = autocast(tensors, torch_dtype(out_dtype), precision)
    if isinstance(b, Packed):
        tensors["b"] = b
    return warming.warm(**arguments | tensors)
