"""A layer of experts, with its gradients. `torch.compile` traces all of this.

    sort ─▶ up, which gathers the tokens ─▶ gate ─▶ down ─▶ weighted sum

A *pair* is a token and one expert that it chose, and its *place* is its row once the pairs are sorted by
expert. z is the result of up, h that of the gate, and y that of down.

That is four launches where the gate is fused, and none waits for the host. The backward pass mirrors it, and
spreads the tokens out again for the first weights' gradient, so no gathered copy of them is kept.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemm.epilogue import Activation
from gemm.torch.gradients import group_sums, product
from gemm.torch.routing import combine_pairs, experts_product, sort_pairs, spread_pairs
from gemm.torch.schema import Settings

Gradients = tuple[Tensor | None, ...]


class Projection(NamedTuple):
    #: [experts, inputs, outputs], and [experts, outputs].
    weight: Tensor
    bias: Tensor | None


class Routes(NamedTuple):
    """Where the tokens go, as `Sort` gives it, and what multiplies them."""

    places: Tensor
    tokens: Tensor
    offsets: Tensor
    batch_invariant: bool
    backend: str
    #: Whether its products take rows by index. Otherwise a further launch spreads the tokens out.
    can_gather: bool

    def times(
        self,
        a: Tensor,
        by: Projection,
        gathers: bool = False,
        gate: Activation | None = None,
        saves_z: bool = False,
        z_in: Tensor | None = None,
    ) -> list[Tensor]:
        if gathers and not self.can_gather:
            [a] = spread_pairs(a, self.places, None, None, self.backend)
        rows = self.tokens if gathers and self.can_gather else None
        settings = (gate, saves_z, self.batch_invariant, self.backend)
        return experts_product(a, by.weight, self.offsets, by.bias, rows, z_in, *settings)

    def settings(self, gate: Activation | None = None) -> Settings:
        return Settings(activation=gate, batch_invariant=self.batch_invariant, backend=self.backend)


def experts_layer(
    x: Tensor,
    choices: Tensor,
    weights: Tensor,
    up: Projection,
    down: Projection,
    gate: Activation | Callable[[Tensor], Tensor],
    batch_invariant: bool,
    backend: str,
    can_gather: bool,
) -> Tensor:
    """For each row of `x`, the weighted sum of its chosen experts. A choice that names none adds nothing.

    A gate that is given by name is fused into a product in each pass. Any other runs between them.
    """
    places, tokens, offsets = sort_pairs(choices, up.weight.shape[0], backend)
    routes = Routes(places, tokens, offsets, batch_invariant, backend, can_gather)
    result: Tensor
    if not torch.is_grad_enabled():
        [z] = routes.times(x, up, gathers=True, gate=gate if isinstance(gate, str) else None)
        [y] = routes.times(z if isinstance(gate, str) else gate(z).to(z.dtype), down)
        result = combine_pairs(y, places, weights, backend)
    elif isinstance(gate, str):
        result = _Gated.apply(x, *up, *down, weights, gate, *routes)  # type: ignore[no-untyped-call]
    else:
        z = _Up.apply(x, *up, *routes)  # type: ignore[no-untyped-call]
        result = _Down.apply(gate(z).to(z.dtype), *down, weights, *routes)  # type: ignore[no-untyped-call]
    return result


def layer_around(
    experts: Callable[[Tensor, Tensor], Tensor],
    count: int,
    x: Tensor,
    choices: Tensor,
    weights: Tensor,
    backend: str | None,
) -> Tensor:
    """`experts_layer` for a function of the pairs' rows and the offsets. With no backend, PyTorch routes."""
    if backend is None:
        chosen, order = choices.where(choices >= 0, count).flatten().sort(stable=True)
        numbers = torch.arange(count, device=chosen.device)
        offsets = torch.searchsorted(chosen, numbers, right=True, out_int32=True)
        y = experts(x[order // choices.shape[1]], offsets)
        return _combined(y, order.argsort().view(choices.shape), weights)
    places, _, offsets = sort_pairs(choices, count, backend)
    if not torch.is_grad_enabled():
        [rows] = spread_pairs(x, places, None, None, backend)
        return combine_pairs(experts(rows, offsets), places, weights, backend)
    y = experts(_Spread.apply(x, places, backend), offsets)  # type: ignore[no-untyped-call]
    result: Tensor = _Combine.apply(y, weights, places, backend)  # type: ignore[no-untyped-call]
    return result


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, places: Tensor, backend: str) -> Tensor:
        ctx.save_for_backward(places)
        ctx.backend = backend
        return spread_pairs(x, places, None, None, backend)[0]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Gradients:
        [places] = ctx.saved_tensors
        if torch.is_grad_enabled():
            return _padded(ctx, (upstream[places].sum(1),))
        return _padded(ctx, (combine_pairs(upstream, places, None, ctx.backend),))


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, weights: Tensor, places: Tensor, backend: str) -> Tensor:
        ctx.save_for_backward(y, weights, places)
        ctx.backend = backend
        return combine_pairs(y, places, weights, backend)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Gradients:
        y, weights, places = ctx.saved_tensors
        if torch.is_grad_enabled():
            return _by_autograd(ctx, lambda y, own: _combined(y, places, own), (y, weights), upstream)
        rows = y if ctx.needs_input_grad[1] else None
        return _padded(ctx, tuple(spread_pairs(upstream, places, weights, rows, ctx.backend)))


class _Up(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, *routing: Any) -> Tensor:
        _remember(ctx, routes := Routes(*routing), x, weight, bias)
        return routes.times(x, Projection(weight, bias), gathers=True)[0]

    @staticmethod
    def backward(ctx: Any, dz: Tensor) -> Gradients:
        routes, (x, weight, bias) = _recall(ctx)
        if torch.is_grad_enabled():
            return _by_autograd(ctx, lambda *inputs: _up(routes, None, *inputs), (x, weight, bias), dz)
        return _padded(ctx, _of_up(routes, ctx.needs_input_grad, dz, x, Projection(weight, bias)))


class _Down(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, h: Tensor, weight: Tensor, bias: Tensor | None, weights: Tensor, *routing: Any
    ) -> Tensor:
        routes = Routes(*routing)
        [y] = routes.times(h, Projection(weight, bias))
        _remember(ctx, routes, h, weight, bias, weights, y if weights.requires_grad else None)
        return combine_pairs(y, routes.places, weights, routes.backend)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Gradients:
        routes, (h, weight, bias, weights, y) = _recall(ctx)
        if torch.is_grad_enabled():
            return _by_autograd(
                ctx, lambda *inputs: _down(routes, *inputs), (h, weight, bias, weights), upstream
            )
        down = Projection(weight, bias)
        return _padded(ctx, _of_down(routes, ctx.needs_input_grad, upstream, h, down, weights, y))


class _Gated(torch.autograd.Function):
    """Both products are one node, since the gate's gradient is the epilogue of down's."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        up_weight: Tensor,
        up_bias: Tensor | None,
        down_weight: Tensor,
        down_bias: Tensor | None,
        weights: Tensor,
        gate: Activation,
        *routing: Any,
    ) -> Tensor:
        routes, ctx.gate = Routes(*routing), gate
        h, z = routes.times(x, Projection(up_weight, up_bias), gathers=True, gate=gate, saves_z=True)
        [y] = routes.times(h, Projection(down_weight, down_bias))
        kept = (z, h if down_weight.requires_grad else None, y if weights.requires_grad else None)
        _remember(ctx, routes, x, up_weight, up_bias, down_weight, down_bias, weights, *kept)
        return combine_pairs(y, routes.places, weights, routes.backend)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Gradients:
        routes, (*inputs, z, h, y) = _recall(ctx)
        if torch.is_grad_enabled():
            return _by_autograd(
                ctx, lambda *own: _down(routes, _up(routes, ctx.gate, *own[:3]), *own[3:]), inputs, upstream
            )
        x, up, down, weights = inputs[0], Projection(*inputs[1:3]), Projection(*inputs[3:5]), inputs[5]
        of_up, of_down = ctx.needs_input_grad[:3], ctx.needs_input_grad[3:6]
        dz, *later = _of_down(routes, (any(of_up), *of_down), upstream, h, down, weights, y, ctx.gate, z)
        earlier = (None, None, None) if dz is None else _of_up(routes, of_up, dz, x, up)
        return _padded(ctx, (*earlier, *later))


def _of_up(routes: Routes, needs: Sequence[bool], dz: Tensor, x: Tensor, up: Projection) -> Gradients:
    """Of x, the weight and the bias."""
    dx = None
    if needs[0]:
        [by_place] = routes.times(dz, Projection(up.weight.mT, None))
        dx = combine_pairs(by_place, routes.places, None, routes.backend)
    rows = spread_pairs(x, routes.places, None, None, routes.backend)[0] if needs[1] else None
    return dx, *_of_projection(routes, needs[1:], dz, rows, up)


def _of_down(
    routes: Routes,
    needs: Sequence[bool],
    upstream: Tensor,
    h: Tensor | None,
    down: Projection,
    weights: Tensor,
    y: Tensor | None,
    gate: Activation | None = None,
    z: Tensor | None = None,
) -> Gradients:
    """Of h, the weight, the bias and the pairs' weights. With a gate, the first is of its arguments `z`."""
    dy, *dots = spread_pairs(upstream, routes.places, weights, y if needs[3] else None, routes.backend)
    dh = routes.times(dy, Projection(down.weight.mT, None), gate=gate, z_in=z)[0] if needs[0] else None
    return dh, *_of_projection(routes, needs[1:], dy, h, down), dots[0] if dots else None


def _of_projection(routes: Routes, needs: Sequence[bool], dz: Tensor, rows: Any, of: Projection) -> Gradients:
    """Of its weight, in the weight's own order, and of its bias."""
    of_weight = of_bias = None
    if needs[0]:
        is_turned = of.weight.stride(-2) == 1
        left, right = (dz, rows) if is_turned else (rows, dz)
        sums = product({"a": left.mT, "b": right, "offsets": routes.offsets}, routes.settings())
        of_weight = sums.mT if is_turned else sums
    if needs[1] and of.bias is not None:
        of_bias = group_sums(dz, routes.offsets, routes.settings()).to(of.bias.dtype)
    return of_weight, of_bias


def _remember(ctx: Any, routes: Routes, *tensors: Tensor | None) -> None:
    ctx.save_for_backward(routes.places, routes.tokens, routes.offsets, *tensors)
    ctx.batch_invariant, ctx.backend, ctx.can_gather = routes[3:]


def _recall(ctx: Any) -> tuple[Routes, list[Any]]:
    places, tokens, offsets, *tensors = ctx.saved_tensors
    return Routes(places, tokens, offsets, ctx.batch_invariant, ctx.backend, ctx.can_gather), tensors


def _padded(ctx: Any, gradients: Gradients) -> Gradients:
    return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))


def _by_autograd(
    ctx: Any, formula: Callable[..., Tensor], inputs: Sequence[Any], upstream: Tensor
) -> Gradients:
    """Gradients that have gradients. Views keep apart the inputs that were computed from one another."""
    needs = ctx.needs_input_grad[: len(inputs)]
    inputs = [x.view_as(x) if is_needed else x for x, is_needed in zip(inputs, needs, strict=True)]
    wanted = [x for x, is_needed in zip(inputs, needs, strict=True) if is_needed]
    found = iter(torch.autograd.grad(formula(*inputs), wanted, upstream, create_graph=True))
    return _padded(ctx, tuple(next(found) if is_needed else None for is_needed in needs))


def _up(routes: Routes, gate: Activation | None, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _projected(routes, x[routes.tokens], weight, bias, gate)


def _down(routes: Routes, h: Tensor, weight: Tensor, bias: Tensor | None, weights: Tensor) -> Tensor:
    return _combined(_projected(routes, h, weight, bias), routes.places, weights)


def _combined(y: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    wide = weights.to(torch.promote_types(weights.dtype, torch.float32))
    return (y[places] * wide[..., None]).sum(1).to(y.dtype)


def _projected(
    routes: Routes, rows: Tensor, weight: Tensor, bias: Tensor | None, gate: Activation | None = None
) -> Tensor:
    addends = {} if bias is None else {"bias": bias}
    return product({"a": rows, "b": weight, "offsets": routes.offsets, **addends}, routes.settings(gate))
