"""Packed MLPs and experts: their fused gates, and the way of the tokens to the experts and back."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import gemm
import gemm.torch
from gemm.runtime.registry import find_backend

from ..models.watching import Operators
from .tiny_models import language_model, with_dequantised

pytestmark = pytest.mark.filterwarnings("ignore:convert left")

CHOICES = torch.tensor([[0, 3], [3, 1], [1, 0], [3, 0], [0, 1]])


def mlps(kind, weights="int4", **options):
    """A packed one, and a stock one with the same values."""
    ours = gemm.torch.convert(language_model(kind), weights=weights, **options)
    return [x.model.layers[0].mlp for x in (ours, with_dequantised(language_model(kind), ours))]


def operators_of(module, *inputs):
    with torch.no_grad(), Operators() as seen:
        module(*inputs)
    return seen.names


def assert_alike(modules, *inputs):
    with torch.no_grad():
        torch.testing.assert_close(*(module(*inputs) for module in modules), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["llama", "phi3"])
def test_in_inference_an_mlp_is_two_products(kind, monkeypatch):
    modules, x = mlps(kind), torch.randn(2, 3, 64)
    assert operators_of(modules[0], x) == ["packed_gate", "packed_matmul"]
    for rows in (x, x[0, 0], x[:0], x.transpose(0, 1)):
        assert_alike(modules, rows)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16), FlopCounterMode(display=False) as counter:
        assert modules[0](x).dtype == torch.bfloat16
    assert counter.get_total_flops() == 2 * 6 * 3 * 64 * 96

    built, build = [], (backend := find_backend("reference")).build
    monkeypatch.setattr(backend, "build", lambda spec, *rest: built.append(spec) or build(spec, *rest))
    gemm.torch.warm(mlps(kind, batch_invariant=True)[0], 2)  # whose kernels no other test has built
    assert {spec.m for spec in built if spec.activation == "swiglu"} == {1, 2}


def test_halves_that_differ_or_are_watched_are_multiplied_apart():
    x = torch.randn(3, 64)
    unlike = mlps("llama", lambda name, w: gemm.pack(w, "mxfp4" if "up_" in name else "int4"))
    hooked = mlps("llama")
    for module in hooked:
        module.up_proj.register_forward_hook(lambda *call: 2 * call[-1])
    for modules in (unlike, hooked):
        assert "packed_gate" not in operators_of(modules[0], x)
        assert_alike(modules, x)
    assert "packed_gate" not in operators_of(mlps("llama", "fp8")[0], x)  # which quantises its input


def test_in_inference_a_layer_of_experts_is_five_launches():
    modules, given = [x.experts for x in mlps("mixtral")], (torch.randn(5, 64), CHOICES, torch.rand(5, 2))
    launches = ["sort_pairs", "spread_pairs", "packed_gate", "packed_matmul", "combine_pairs"]
    assert operators_of(modules[0], *given) == launches
    assert_alike(modules, *given)
    assert modules[0](*(x[:0] for x in given)).shape == (0, 64)


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize("router", ["backend", "pytorch"])
def test_experts_have_two_gradients_and_ignore_a_choice_that_names_none(kind, router, monkeypatch):
    if router == "pytorch":
        monkeypatch.setattr("gemm.torch.transformers_experts._is_in_units", lambda *_: False)
    monkeypatch.setattr("gemm.torch.quantizers._ELEMENTS_AT_ONCE", 3 * 64 * 96)  # of four experts
    ours, stock = (x.experts for x in mlps(kind))
    leaves = x, weights = torch.randn(5, 64, requires_grad=True), torch.rand(5, 2, requires_grad=True)

    def passes(result):
        first = torch.autograd.grad(result.sin().sum(), leaves, retain_graph=True)
        again = torch.autograd.grad(result.sin().sum(), leaves, create_graph=True)
        return result, *first, *torch.autograd.grad(sum(one.square().sum() for one in again), leaves)

    stock.config._experts_implementation = "eager"
    wanted = passes(stock(x, CHOICES, weights * (CHOICES != 1)))
    for nobody in (-1, 4):
        found = passes(ours(x, CHOICES.masked_fill(CHOICES == 1, nobody), weights))
        for got, exact in zip(found, wanted, strict=True):
            assert (got - exact).norm() < 1e-4 * exact.norm()


def test_experts_keep_their_hooks_and_their_mode():
    model, calls = language_model("mixtral"), []
    mlp, x = model.model.layers[0].mlp, torch.randn(1, 3, 64)
    hook = mlp.experts.register_forward_hook(lambda *_: calls.append(1))
    gemm.torch.convert(model, weights="int4")
    mlp(x)
    hook.remove()
    mlp(x)
    assert calls == [1]
    assert not mlp.experts.training


def test_experts_whose_class_has_a_forward_of_its_own_stay_dense():
    model = language_model("mixtral")
    experts = model.model.layers[0].mlp.experts
    experts.__class__ = type("Own", (type(experts),), {"forward": lambda self, x, *_: x})
    assert gemm.torch.convert(model, weights="int4").model.layers[0].mlp.experts is experts


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["llama", "phi3", "mixtral", "gpt_oss"])
@pytest.mark.parametrize("backend", [None, "sm80"])
def test_on_a_card_a_layer_never_waits_is_captured_and_passes_gradients(kind, backend):
    ours, _ = mlps(kind)
    module = ours.experts if hasattr(ours, "experts") else ours
    x = torch.randn(5, 64).bfloat16()

    def passes(x):
        routing = () if module is ours else (CHOICES.to(x.device), torch.full((5, 2), 0.5, device=x.device))
        y = module(x.requires_grad_(), *routing)
        return y, *torch.autograd.grad(y.sum(), x), routing

    *wanted, _ = passes(x.float())
    gemm.torch.convert(module.to("cuda", torch.bfloat16), backend=backend)
    *found, routing = passes(x := x.cuda())
    with torch.no_grad():
        module(x, *routing)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = module(x, *routing)
    graph.replay()
    for got, exact in zip([*found, result], [*wanted, wanted[0]], strict=True):
        assert (got.cpu() - exact).norm() < (0.15 if kind == "gpt_oss" else 2**-5) * exact.norm()
