"""The gradients of `matmul`. They are made of differentiable steps, so they have gradients too."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from gemm.errors import Unsupported
from gemm.layout import MAX_ALIGNMENT
from gemm.operands import ROLES, SCALES, Role
from gemm.torch import activations
from gemm.torch.obstacles import obstacle, refuse_handover
from gemm.torch.operators import call, compute
from gemm.torch.quantizers import dense_stack, dequantized, spread_scales
from gemm.torch.repeats import is_under_a_mode
from gemm.torch.schema import FIRST_PACKING, PACKED, PRODUCTS, Settings, Tensors, shapes_of, split
from gemm.torch.tensors import check_memory

_SCALE_NAMES = frozenset(role.name for role in SCALES)


def product(tensors: Tensors, settings: Settings) -> Tensor:
    """`matmul` with gradients: through the operator if anything is watching, and otherwise around it."""
    if torch.compiler.is_compiling() or _are_watched(tensors):
        return call(tensors, settings)
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors.values()):
        result: Tensor = _Product.apply(settings, tuple(tensors), *tensors.values())  # type: ignore[no-untyped-call]
        return result
    return compute(tensors, settings)


def _are_watched(tensors: Tensors) -> bool:
    """By a tracer or other mode, or by a subclass or device that has no memory to give."""
    plain = Tensor.__torch_dispatch__
    return (
        is_under_a_mode()
        or torch._C._is_tracing()
        or any(type(x).__torch_dispatch__ is not plain or x.is_meta for x in tensors.values())
    )


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: Settings, names: tuple[str, ...], *values: Tensor) -> Tensor:
        tensors = dict(zip(names, values, strict=True))
        result = compute(tensors, settings)
        _remember(ctx, tensors, settings, result)
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *map(_gradients(ctx, upstream).get, ctx.shapes)


def _remember(ctx: Any, tensors: Tensors, settings: Settings, result: Tensor) -> None:
    """Keep only what the gradients read, since the rest may be freed or overwritten."""
    wanted, shapes, dtypes = [], {}, {}
    for name, tensor in tensors.items():
        shapes[name], dtypes[name] = tensor.shape, tensor.dtype
        if tensor.requires_grad:
            wanted.append(name)
    keeps_result = activations.result_gives_slope(settings.activation)
    if settings.activation is not None and not keeps_result:
        kept = tensors
    elif _SCALE_NAMES.isdisjoint(tensors):
        kept = {name: tensors[name] for name, other in (("a", "b"), ("b", "a")) if other in wanted}
        kept |= {"offsets": tensors["offsets"]} if "offsets" in tensors else {}
    else:
        kept = {name: x for name, x in tensors.items() if ROLES[name].kind != "addend"}
    if settings.packing_a or settings.packing_b:
        shapes = shapes_of(tensors, settings)  # type: ignore[assignment]
        dtypes["a"] = dtypes["b" if settings.packing_a else "a"]
    ctx.save_for_backward(*kept.values(), result if keeps_result else None)
    ctx.settings, ctx.wanted, ctx.kept, ctx.shapes, ctx.dtypes = settings, wanted, tuple(kept), shapes, dtypes
    ctx.b_is_transposed = tensors["b"].ndim > 1 and tensors["b"].stride(-2) == 1


def _gradients(ctx: Any, upstream: Tensor) -> Tensors:
    if not has_gradient(ctx.shapes, ctx.settings):
        refuse_grouped_gradient()
    *saved, z = ctx.saved_tensors
    tensors = dict(zip(ctx.kept, saved, strict=True))
    for name, tensor in (*tensors.items(), ("the result", z)):
        if tensor is not None:
            check_memory(tensor, f"{name}, which was saved for the gradients")
    check_memory(upstream, "the result's gradient")
    settings, wanted, shapes, dtypes = ctx.settings, ctx.wanted, ctx.shapes, ctx.dtypes
    if settings.activation:
        if z is None:  # it is multiplied again, which spares keeping it
            z = product(tensors, settings._replace(activation=None, config=None))
        upstream = activations.gradient(settings.activation, upstream, z)

    if "offsets" in tensors:
        return {name: x.to(dtypes[name]) for name, x in _of_groups(ctx, tensors, upstream).items()}
    needs_factors = any(ROLES[name].kind != "addend" for name in wanted)
    for name, packing in settings.packings.items() if needs_factors else ():
        values = dequantized(tensors[name], packing)
        tensors[name] = values if name == "a" else values.mT
    found = _of_factors(ctx, tensors, upstream) if needs_factors else {}
    if "c" in wanted:
        # beta, and the sum before beta has scaled it, may fit only the epilogue's type.
        epilogue = torch.float64 if dtypes["a"] == torch.float64 else torch.float32
        dtype = dtypes["c"] if settings.beta == 1 else epilogue
        found["c"] = (
            _summed(upstream, shapes["c"], dtype) * settings.beta
            if settings.beta
            else upstream.new_zeros(shapes["c"])
        )
    if "bias" in wanted:
        by_column = upstream[..., None] if len(shapes["b"]) == 1 else upstream
        found["bias"] = _summed(by_column, shapes["bias"][-1:], dtypes["bias"]).reshape(shapes["bias"])
    return {name: x.to(dtypes[name]) for name, x in found.items()}


def _of_groups(ctx: Any, tensors: Tensors, upstream: Tensor) -> Tensors:
    """A product with groups along one axis has gradients with groups along the other, or along its rows."""
    settings, given, found = ctx.settings, ctx.dtypes["a"], {}
    working = given if given in (upstream.dtype, torch.float64) else torch.float32
    plain = _of_gradients(settings, given, working, is_uniform=given == upstream.dtype)
    along_k = plain._replace(precision=None)  # no GPU has TF32 for the order in which those factors lie
    dz = upstream.to(working)

    def times(left: Tensor, right: Tensor) -> Tensor:
        factors = {"a": left.to(working), "b": right.to(working), "offsets": tensors["offsets"]}
        return product(factors, along_k if right.ndim == 2 else plain)

    if len(ctx.shapes["b"]) == 2:
        found = {"a": times(tensors["b"], dz.mT).mT} if "a" in ctx.wanted else {}
        return found | ({"b": times(tensors["a"].mT, dz)} if "b" in ctx.wanted else {})
    if "a" in ctx.wanted and (packing := settings.packings.get("b")):
        size = packing.rows * packing.columns
        found["a"] = times(dz, dense_stack(lambda x: dequantized(x, packing), size, working, tensors["b"]))
    elif "a" in ctx.wanted:
        found["a"] = times(dz, tensors["b"].mT)
    if "b" in ctx.wanted:
        found["b"] = times(dz.mT, tensors["a"]).mT if ctx.b_is_transposed else times(tensors["a"].mT, dz)
    if "bias" in ctx.wanted:
        found["bias"] = _summed(group_sums(dz, tensors["offsets"], along_k), ctx.shapes["bias"])
    return found


def group_sums(rows: Tensor, offsets: Tensor, settings: Settings) -> Tensor:
    """The sum of each group's rows, in at least fp32. It is their product with ones."""
    ones = rows.new_ones(rows.shape[0], MAX_ALIGNMENT // rows.itemsize).mT  # any fewer would be copied
    wide = settings._replace(alpha=1.0, out_dtype=torch.promote_types(rows.dtype, torch.float32))
    return product({"a": ones, "b": rows, "offsets": offsets}, wide)[:, 0]


def _of_gradients(settings: Settings, given: torch.dtype, working: torch.dtype, is_uniform: bool) -> Settings:
    """The settings of the products that make a product's gradients."""
    return Settings(
        alpha=settings.alpha,
        precision=settings.precision if settings.precision == "tf32" else None,
        batch_invariant=settings.batch_invariant and is_uniform,
        backend=settings.backend if working == given else None,  # it may not have true fp32
        device=settings.device,
    )


def _of_factors(ctx: Any, tensors: Tensors, upstream: Tensor) -> Tensors:
    """The gradients of a, b and their scales."""
    settings, given, a_shape, b_shape = ctx.settings, ctx.dtypes["a"], ctx.shapes["a"], ctx.shapes["b"]
    # Nothing is rounded to a narrower type than it has. Where the types differ, that means fp32.
    is_uniform = _SCALE_NAMES.isdisjoint(tensors) and given == upstream.dtype
    working = given if is_uniform or given == torch.float64 else torch.float32
    plain = _of_gradients(settings, given, working, is_uniform)

    def times(left: Tensor, right: Tensor) -> Tensor:
        if not (reason := obstacle(("a gradient", left), ("a gradient", right))):
            return product({"a": left, "b": right}, plain)
        refuse_handover(reason, settings.batch_invariant, settings.backend)
        if settings.alpha == 1:
            return left @ right
        wide: Tensor = left.double() @ right.double() * settings.alpha
        return wide.to(working)

    dz = upstream.to(working)
    dz = dz.unsqueeze(-1) if len(b_shape) == 1 else dz
    dz = dz.unsqueeze(-2) if len(a_shape) == 1 else dz
    left, right = (_Factor(role, ctx, tensors, working) for role in SCALES)
    found = left.gradients(times(dz, right.scaled().mT)) if left.is_wanted else {}
    if right.is_wanted:
        rows = left.scaled()
        if len(b_shape) <= 2:  # one product sums over the batch too
            count = math.prod(dz.shape[:-1])  # batched gradients have no `flatten`
            rows, dz = rows.reshape(count, rows.shape[-1]), dz.reshape(count, dz.shape[-1])
        of_right = times(dz.mT, rows).mT if ctx.b_is_transposed else times(rows.mT, dz)
        found |= right.gradients(of_right)
    return found


class _Factor:
    """A or B with its scale, as matrices. The role is the scale's."""

    def __init__(self, role: Role, ctx: Any, tensors: Tensors, working: torch.dtype) -> None:
        self._role, self._wanted, self._working = role, ctx.wanted, working
        self._values: Any = tensors.get(role.factor)
        self._scale: Any = tensors.get(role.name)
        self._block, self._shape = ctx.settings.blocks.get(role.name), ctx.shapes[role.factor]
        #: The axis that a vector lacks.
        self._axis = 1 - ROLES[role.factor].axes.index("k")
        self.is_wanted = role.factor in ctx.wanted or role.name in ctx.wanted

    def scaled(self) -> Tensor:
        return self._matrices() if self._scale is None else self._matrices() * self._spread()

    def gradients(self, of_scaled: Tensor) -> Tensors:
        found = {}
        if self._role.factor in self._wanted:
            whole = of_scaled if self._scale is None else of_scaled * self._spread()
            whole = whole.squeeze(self._axis - 2) if len(self._shape) == 1 else whole
            found[self._role.factor] = _summed(whole, self._shape)
        if self._role.name in self._wanted:
            terms = of_scaled * self._matrices()
            if self._block:
                (height, width), (down, across) = self._block, self._scale.shape[-2:]
                padding = (0, across * width - terms.shape[-1], 0, down * height - terms.shape[-2])
                blocks = torch.unflatten(torch.nn.functional.pad(terms, padding), -1, (across, width))
                terms = torch.unflatten(blocks.sum(-1), -2, (down, height)).sum(-2)
            found[self._role.name] = _summed(terms, self._scale_matrices().shape).reshape(self._scale.shape)
        return found

    def _matrices(self) -> Tensor:
        values: Tensor = self._values.to(self._working)
        return values.unsqueeze(self._axis) if values.ndim == 1 else values

    def _scale_matrices(self) -> Tensor:
        scale: Tensor = self._scale
        if scale.numel() == 1 and not self._block:
            return scale.reshape(1, 1)
        return scale.unsqueeze(1 - self._axis) if scale.ndim == 1 else scale

    def _spread(self) -> Tensor:
        """A scale that broadcasts to each element."""
        scale = self._scale_matrices()
        if not self._block:
            return scale
        rows, columns = self._matrices().shape[-2:]
        return spread_scales(scale, self._block, rows, columns)


def _summed(terms: Tensor, shape: Any, dtype: torch.dtype | None = None) -> Tensor:
    """Undo a broadcast from `shape`, adding in `dtype` if that is the wider."""
    extra = terms.ndim - len(shape)
    axes = [
        *range(extra),
        *(extra + axis for axis, size in enumerate(shape) if size != terms.shape[extra + axis]),
    ]
    wider = torch.promote_types(terms.dtype, dtype or terms.dtype)
    return terms.sum(axes, dtype=wider).reshape(shape) if axes else terms.to(wider)


def has_gradient(names: Collection[str], settings: Settings) -> bool:
    """Those of a scaled grouped product would be grouped products in true fp32, which no GPU backend has."""
    return "offsets" not in names or (not settings.packing_a and _SCALE_NAMES.isdisjoint(names))


def refuse_grouped_gradient() -> None:
    raise Unsupported(
        "with scales or a packed a, grouped_matmul has no gradient; use torch.no_grad(), or detached tensors"
    )


def _register(operator: str, names: tuple[str, ...]) -> None:
    of_settings = [None] * (len(Settings._fields) if names == PACKED else FIRST_PACKING)

    def remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _remember(ctx, *split(inputs, names), output)

    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return *map(_gradients(ctx, upstream).get, names), *of_settings

    torch.library.register_autograd(f"gemm::{operator}", backward, setup_context=remember)


for _operator, _names in PRODUCTS.items():
    _register(_operator, _names)
