"""Layers that quantise their inputs: `convert`'s `activations`, and the FP8 layers of `transformers`."""

import copy
import pickle

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch._functorch import config as functorch_config
from torch.utils.flop_counter import FlopCounterMode

import gemm
import gemm.torch
from gemm.codec.scaling import scaled
from gemm.contract import Kernel, PlaneOrder
from gemm.runtime import quantizers
from gemm.torch import packed_layers, quantized
from gemm_reference import Reference

pytestmark = pytest.mark.filterwarnings("ignore:convert left")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def layer(k=300, n=140, device="cpu", **options):
    torch.manual_seed(0)
    return gemm.torch.convert(nn.Linear(k, n).bfloat16().to(device), **{"weights": "fp8"} | options)


def rounded(x, format="fp8"):
    rows = x.detach().reshape(-1, x.shape[-1]).float().cpu().numpy()
    matrix = gemm.pack(rows, format, group_size=128 if format == "fp8" else None)
    return torch.from_numpy(matrix.dequantize()).reshape(x.shape).to(x.device)


def expected(module, x, format="fp8"):
    return nn.functional.linear(
        rounded(x, format), module.matrices()["weight"].dequantize(), module.bias.float()
    )


def assert_rounded_once(found, exact):
    """Leaving the input unquantised would miss this by far."""
    assert found.dtype == torch.bfloat16
    torch.testing.assert_close(found.float(), exact, rtol=2**-8, atol=2e-3)


def rows(*shape, device="cpu"):
    return torch.randn(shape, device=device).bfloat16()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shape", [(5, 300), (2, 3, 300), (4, 1, 300), (300,)])
def test_fp8_weights_bring_fp8_activations(shape, device):
    module, x = layer(device=device), rows(*shape, device=device)
    with torch.no_grad():
        assert_rounded_once(module(x), expected(module, x))
        assert module(x.new_empty(0, 300)).shape == (0, 140)
    assert "activations=fp8" in repr(module)


@pytest.mark.parametrize(("weights", "activations"), [("fp8", "fp8"), ("mxfp4", "mxfp8"), ("nvfp4", "nvfp4")])
@pytest.mark.parametrize("compiler", [None, "aot_eager", "inductor"])
@pytest.mark.slow_unless(lambda compiler: compiler is None)
@functorch_config.patch(enable_autograd_cache=False)  # whose key leaves out the backward pass
def test_gradients_pass_straight_through_the_rounding(weights, activations, compiler):
    torch.compiler.reset()
    module = layer(weights=weights, activations=activations)
    run = torch.compile(module, backend=compiler, fullgraph=True, dynamic=True) if compiler else module
    for count in (3, 6):
        x, upstream = rows(2, count, 300).requires_grad_(), rows(2, count, 140)
        assert_rounded_once(y := run(x), expected(module, x, activations))
        of_x, of_bias = torch.autograd.grad(y, (x, module.bias), upstream)
        assert_rounded_once(
            of_x, upstream.float() @ module.matrices()["weight"].dequantize().bfloat16().float()
        )
        assert_rounded_once(of_bias, upstream.float().sum((0, 1)))
        with torch.no_grad():
            assert torch.equal(run(x), y)


class Quantizes(Reference):
    def quantizer(self, job, device):
        def run(operands, stream):
            results = scaled(np, job.x.view(operands.a), job.block, job.values.dtype)
            job.values.view(operands.d)[...], job.scales.view(operands.scale_a)[...] = results

        return Kernel("quantizer", run)


@pytest.mark.parametrize("device", DEVICES)
def test_with_a_quantiser_the_native_module_serves_both_steps(device, monkeypatch):
    module = layer(384, 136, device)
    if device == "cpu":
        monkeypatch.setattr(quantizers, "automatic_backends", lambda device: [Quantizes()])
    monkeypatch.delattr(quantized, "_factors")
    for x in (rows(7, 384, device=device), rows(3, 2, 384, device=device).transpose(0, 1)):
        with torch.no_grad():
            assert_rounded_once(module(x), expected(module, x))


@pytest.mark.gpu
def test_a_captured_layer_reads_new_inputs():
    module, x = layer(1024, 512, "cuda").requires_grad_(False), rows(16, 1024, device="cuda")
    module(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = module(x)
    x.normal_()
    graph.replay()
    assert_rounded_once(y, expected(module, x))


def test_a_layer_that_has_run_in_inference_mode_still_passes_gradients():
    module, x = layer(), rows(3, 300).requires_grad_()
    with torch.inference_mode():
        y = module(x)
    assert torch.equal(trained := module(x), y)
    assert torch.autograd.grad(trained.sum(), x)[0].any()


def test_autocast_export_warming_and_the_flop_counter():
    module, x = layer().float(), rows(3, 300)
    with torch.autocast("cpu", torch.bfloat16), FlopCounterMode(display=False) as counter, torch.no_grad():
        y = module(x.float())
    assert_rounded_once(y, expected(module, x))
    assert counter.get_total_flops() == 2 * 3 * 300 * 140
    assert gemm.torch.warm(module, 4)
    program = torch.export.export(module.requires_grad_(False), (x,))
    assert "gemm.quantized_linear" in str(program.graph)
    assert torch.equal(program.module()(x), module(x))


def test_copies_and_new_weights_keep_the_activations_whatever_order_a_backend_has(monkeypatch):
    order = {"codes": PlaneOrder((2, 8), (4, 2), (3, 0, 2, 5, 1, 4))}
    monkeypatch.setattr(Reference, "plane_orders", lambda *_: order)
    module, x = layer(), rows(3, 300)
    y = module(x)
    other = gemm.torch.convert(nn.Linear(300, 140).bfloat16(), weights="fp8")
    assert not torch.equal(other(x), y)
    other.load_state_dict(module.state_dict())
    for twin in (
        other,
        copy.deepcopy(module),
        pickle.loads(pickle.dumps(module)),
        gemm.torch.convert(module),
    ):
        assert torch.equal(twin(x), y)
    assert_rounded_once(y, expected(module, x))
    gemm.torch.convert(module, activations="dense")
    assert module.matrices()["weight"].packing.orders
    assert not torch.equal(module(x), y)


def test_where_no_backend_has_block_scales_the_input_stays_dense(monkeypatch):
    monkeypatch.setattr(packed_layers, "multiplies_fp8_blocks", lambda *_: False)
    x = rows(3, 300)
    assert torch.equal(layer()(x), layer(activations="dense")(x))


def test_nvfp4_inputs_that_another_choice_leaves_in_place_are_not_called_invariant():
    model = torch.nn.ModuleList([layer(weights="nvfp4", activations="nvfp4"), layer()])
    with pytest.raises(gemm.InvalidInput, match="not batch-invariant"):
        gemm.torch.convert(model, activations="fp8", batch_invariant=True)
    gemm.torch.convert(model, activations="dense", batch_invariant=True)


def test_bad_requests_and_inputs_are_refused():
    for options, message in [
        ({"activations": "int4"}, "unknown activations"),
        ({"weights": "int4", "activations": "fp8"}, "no packed weights that fp8 activations can meet"),
        ({"weights": "nvfp4", "activations": "nvfp4", "batch_invariant": True}, "not batch-invariant"),
    ]:
        with pytest.raises(gemm.InvalidInput, match=message):
            layer(**options)
    for x in (rows(3, 299), rows(3, 300).double(), rows(3, 300).int()):
        with torch.no_grad(), pytest.raises(gemm.InvalidInput, match="rows of 300"):
            layer()(x)


def with_experts(device):
    sizes = {"hidden_size": 256, "moe_intermediate_size": 128, "num_experts": 3, "num_hidden_layers": 1}
    config = transformers.Qwen3MoeConfig(vocab_size=9, num_experts_per_tok=2, **sizes)
    return transformers.Qwen3MoeModel(config).to(device, torch.bfloat16)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.slow_unless(lambda: False)
def test_experts_multiply_in_fp8(device):
    model = gemm.torch.convert(with_experts(device), weights="fp8")
    experts, x = model.layers[0].mlp.experts, rows(6, 256, device=device).requires_grad_()
    chosen = torch.tensor([2, 0, 2, 2, 0, 2], device=device)
    y = experts(x, chosen[:, None], torch.ones(6, 1, device=device))

    def product(x, name):
        through = x.float() + (rounded(x) - x.float()).detach()
        return (experts.matrices()[name].dequantize()[chosen] @ through[..., None])[..., 0].bfloat16()

    wanted = product(nn.functional.silu(product(x, "gate_proj")) * product(x, "up_proj"), "down_proj")
    assert (y - wanted).norm() < 0.01 * wanted.norm()
    found, exact = (torch.autograd.grad(z.sum(), x)[0] for z in (y, wanted))
    assert (found - exact).norm() < 0.02 * exact.norm()


@pytest.mark.parametrize("device", DEVICES)
def test_the_fp8_layers_of_transformers_run_on_gemm(device):
    library = pytest.importorskip("transformers.integrations.finegrained_fp8")
    module = library.FP8Linear(300, 140, block_size=(128, 128), has_bias=True).to(device)
    weight = torch.randn(140, 300, device=device) / 16
    values, scale = gemm.quantize(weight, (128, 128))
    module.load_state_dict({"weight": values, "weight_scale_inv": scale.array, "bias": torch.randn(140)})
    keys, x = list(module.state_dict()), rows(2, 3, 300, device=device).requires_grad_()
    gemm.torch.convert(module, batch_invariant=True)
    dense = gemm.pack(weight.cpu(), "fp8").dequantize().to(device)
    assert_rounded_once(y := module(x), nn.functional.linear(rounded(x), dense, module.bias))
    assert_rounded_once(torch.autograd.grad(y.sum(), x)[0], dense.bfloat16().float().sum(0).expand(2, 3, 300))
    with torch.no_grad():
        assert torch.equal(module(x), y)
    assert list(module.state_dict()) == keys
    assert gemm.torch.warm(module, 2)

    module.activation_scheme = "static"
    with pytest.raises(gemm.Unsupported, match="fixed scale"):
        module(x)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("compiler", [None, "aot_eager"])
@pytest.mark.slow_unless(lambda compiler: compiler is None)
def test_the_fp8_experts_of_transformers_run_on_gemm(device, compiler):
    library = pytest.importorskip("transformers.integrations.finegrained_fp8")
    ours = with_experts(device)
    theirs = copy.deepcopy(ours)
    settings = transformers.FineGrainedFP8Config()
    library.replace_with_fp8_linear(theirs, quantization_config=settings, pre_quantized=True)
    module, state = theirs.layers[0].mlp.experts, {}
    for name, weight in ours.layers[0].mlp.experts.state_dict().items():
        state[name], scale = gemm.quantize(weight, (128, 128))
        state[f"{name}_scale_inv"] = scale.array
    module.load_state_dict(state, assign=True)
    gemm.torch.convert(module, batch_invariant=True)
    packed = gemm.torch.convert(ours, weights="fp8").layers[0].mlp.experts

    x, weights = (
        rows(6, 256, device=device).requires_grad_(),
        torch.rand(6, 2, device=device, requires_grad=True),
    )
    choices = torch.tensor([[2, 0], [0, 2], [2, 3]] * 2, device=device)
    run = torch.compile(module, backend=compiler, fullgraph=True) if compiler else module
    found, wanted = (
        (y := one(x, choices, weights), *torch.autograd.grad(y.square().sum(), (x, weights)))
        for one in (run, packed)
    )
    for got, exact in zip(found, wanted, strict=True):
        assert (got - exact).norm() < 0.01 * exact.norm()
    assert module.state_dict().keys() == state.keys()

    module.config._experts_implementation = "deepgemm"
    with pytest.raises(gemm.Unsupported, match="implementation is deepgemm"):
        module(x, choices, weights)


@pytest.mark.parametrize("is_trained", [False, True])
def test_a_bias_that_was_never_loaded_gives_no_result(is_trained):
    module = layer()
    module.bias = nn.Parameter(module.bias.to("meta"), requires_grad=is_trained)
    with pytest.raises(gemm.InvalidInput, match="on meta and has no values"):
        module(torch.ones(2, 300).bfloat16())
