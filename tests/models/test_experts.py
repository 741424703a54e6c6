"""The layer of experts that `convert` selects, on the reference backend. Conformance covers the kernels."""

import copy
import pickle
import subprocess
import sys

import pytest

import gemm

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers", minversion="5.0")

from torch.utils.checkpoint import checkpoint  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

from gemm.torch import convert  # noqa: E402
from gemm.torch.experts import Projection, experts_layer  # noqa: E402

from .watching import Operators  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:convert left")

SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
SIZES |= {
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "initializer_range": 0.3,
}
LATENT = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 4}
FAMILIES = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 8, "moe_intermediate_size": 8, "head_dim": 8},
    "deepseek_v3": {"n_routed_experts": 8, "moe_intermediate_size": 8, "first_k_dense_replace": 0, **LATENT}
    | {"n_group": 2, "topk_group": 1},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 8},
}
TOKENS = torch.arange(14).reshape(2, 7) * 3 % 32


def tiny(family, implementation="eager", **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation=implementation)
    if family == "gpt_oss":  # its biases start at zero, and these reach the clamps
        for bias in (experts_of(model).gate_up_proj_bias, experts_of(model).down_proj_bias):
            torch.nn.init.normal_(bias, std=6)
    return model


def experts_of(model):
    return model.model.layers[0].mlp.experts


def pair(family, dtype=torch.float64, **options):
    """A stock module of experts, and a converted copy."""
    stock = experts_of(tiny(family).to(dtype))
    return stock, convert(copy.deepcopy(stock), **options)


def routed(choices, dtype=torch.float64):
    choices = torch.as_tensor(choices)
    x, weights = torch.randn(len(choices), 16, dtype=dtype), torch.rand(choices.shape, dtype=dtype)
    return x.requires_grad_(), choices, weights.requires_grad_()


def passes(module, x, choices, weights):
    """The result, and every gradient."""
    result = module(x, choices, weights)
    leaves = [one for one in (x, weights, *module.parameters()) if one.requires_grad]
    return result, *torch.autograd.grad(
        result, leaves, torch.linspace(-1, 1, 16).to(result).expand_as(result)
    )


CHOICES = [[0, 3], [3, 1], [1, 0], [3, 0], [0, 1]]  # expert 2 has nothing
LAYER = ["sort_pairs", "experts_product", "experts_product", "combine_pairs"]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_converted_model_gives_stocks_logits_and_gradients(family):
    stock = tiny(family)
    ours = convert(copy.deepcopy(stock))
    assert (stock.config._experts_implementation, ours.config._experts_implementation) == ("eager", "gemm")
    found = []
    for model in (ours, stock):
        output = model(TOKENS, labels=TOKENS)
        output.loss.backward()
        found.append({"logits": output.logits} | {name: x.grad for name, x in model.named_parameters()})
    torch.testing.assert_close(*found, atol=2e-5, rtol=1e-4)
    with torch.no_grad(), Operators() as seen:
        torch.testing.assert_close(ours(TOKENS).logits, found[1]["logits"], atol=2e-5, rtol=1e-4)
    assert [name for name in seen.names if name in LAYER] == LAYER


def test_a_fused_layer_is_four_launches_and_nothing_else():
    _, ours = pair("mixtral")
    given = routed(CHOICES)
    with torch.no_grad(), Operators() as seen:
        ours(*given)
    assert seen.names == LAYER
    with FlopCounterMode(display=False) as counter:
        ours(*given).sum().backward()
    assert counter.get_total_flops() == 3 * 2 * 10 * (3 * 16 * 24)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize(
    "frozen", ["", "gate_up_proj", "down_proj", "x weights", "x gate_up_proj gate_up_proj_bias"]
)
def test_whichever_gradients_are_wanted_are_stocks(family, frozen):
    stock, ours = pair(family)
    x, choices, weights = routed(CHOICES)
    for name, tensor in [("x", x), ("weights", weights), *stock.named_parameters(), *ours.named_parameters()]:
        tensor.requires_grad_(name not in frozen.split())
    torch.testing.assert_close(passes(ours, x, choices, weights), passes(stock, x, choices, weights))


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_an_idle_expert_has_no_gradient_and_a_nan_stays_with_its_own(family):
    _, ours = pair(family)
    x, choices, weights = routed([[0], [3], [1], [3], [0]])
    x.data[2] = ours.gate_up_proj.data[2] = torch.nan
    result, dx, dweights, *of_experts = passes(ours, x, choices, weights)
    for by_token in (result, dx, dweights):
        assert by_token[[0, 1, 3, 4]].isfinite().all()
    assert result[2].isnan().all()
    for gradient in of_experts:
        assert not gradient[2].any()
        assert gradient[[0, 3]].isfinite().all()


@pytest.mark.parametrize("gate", ["swiglu", lambda z: z[:, :24].sin()], ids=["fused", "apart"])
def test_a_backend_that_cannot_gather_gives_the_same_bits(gate):
    stock, _ = pair("mixtral")
    x, choices, weights = routed(CHOICES)
    up, down, found = Projection(stock.gate_up_proj.mT, None), Projection(stock.down_proj.mT, None), []
    for can_gather in (False, True):
        with Operators() as seen:
            result = experts_layer(x, choices, weights, up, down, gate, False, "reference", can_gather)
        assert ("spread_pairs" in seen.names) != can_gather
        found.append([result, *torch.autograd.grad(result.sum(), [x, weights, *stock.parameters()])])
    assert all(map(torch.equal, *found))


def test_a_choice_that_names_no_expert_adds_nothing():
    stock, ours = pair("mixtral")
    x, choices, weights = routed([[0, 4], [4, 4], [1, 0]])
    wanted = passes(stock, x, choices, weights)
    for nobody in (4, -1, 2**40):
        torch.testing.assert_close(
            passes(ours, x, choices.masked_fill(choices == 4, nobody), weights), wanted
        )


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_its_gradients_have_gradients(family):
    found, (x, choices, _) = [], routed(CHOICES)
    for module in pair(family):
        result = module(x, choices, x[:, :2].softmax(-1))
        [slope] = torch.autograd.grad(result.square().sum(), x, create_graph=True)
        found.append(torch.autograd.grad(slope.square().sum(), [x, *module.parameters()]))
    torch.testing.assert_close(*found)


def test_bf16_experts_take_fp32_weights_strided_inputs_and_no_tokens():
    stock, ours = pair("qwen3_moe", torch.bfloat16)
    x, choices, weights = routed(CHOICES, torch.float32)
    x = x.detach().bfloat16().mT.contiguous().mT.requires_grad_()
    found = passes(ours, x, choices.flip(1).int(), weights)
    assert [one.dtype for one in found[:3]] == [torch.bfloat16, torch.bfloat16, torch.float32]
    for got, wanted in zip(found, passes(stock.float(), x.float(), choices.flip(1), weights), strict=True):
        assert (got - wanted).norm() < 2**-6 * wanted.norm()
    assert ours(x[:0], choices[:0], weights[:0]).shape == (0, 16)


@pytest.mark.parametrize("change", ["hook", "own gate", "relu"])
def test_a_gate_that_is_not_stock_is_run(change):
    modules = pair("mixtral")
    for module in modules:
        if change == "hook":
            module.act_fn.register_forward_hook(lambda *call: call[-1] + 1)
        elif change == "own gate":
            module._apply_gate = lambda z: z[:, :24] - z[:, 24:]
        else:
            module.act_fn = torch.nn.ReLU()
    modules[0].config._experts_implementation = "batched_mm"  # unlike the eager one, it calls `_apply_gate`
    given = routed(CHOICES)
    torch.testing.assert_close(*(passes(module, *given) for module in modules))


def test_what_it_cannot_take_goes_to_the_implementation_that_it_replaced():
    stock = experts_of(tiny("mixtral", "batched_mm"))
    ours, (x, choices, weights) = convert(copy.deepcopy(stock)), routed(CHOICES, torch.float32)

    def slope(module):
        return torch.func.grad(lambda x: module(x, choices, weights).sum())(x)

    assert torch.equal(slope(ours), slope(stock))
    with pytest.raises(gemm.Unsupported, match=r"torch\.func.*a named backend"):
        slope(convert(ours, backend="reference"))


@pytest.mark.filterwarnings("ignore:the model has no")
def test_convert_keeps_the_implementation_where_gemm_has_no_layer_or_another_was_chosen():
    for model, options in [
        (tiny("mixtral"), {"backend": "sm80"}),
        (tiny("mixtral").to("meta"), {}),
        (tiny("mixtral", hidden_size=18, head_dim=8), {}),
    ]:
        with pytest.warns(UserWarning, match="MixtralExperts"):
            assert convert(model, **options).config._experts_implementation == "eager"
    model = tiny("mixtral")
    model.config._experts_implementation = "sonicmoe"
    assert convert(model).config._experts_implementation == "sonicmoe"


def test_a_saved_model_does_not_name_gemm(tmp_path):
    convert(tiny("mixtral")).config.save_pretrained(tmp_path)
    assert "gemm" not in (tmp_path / "config.json").read_text()


@pytest.mark.slow
def test_a_pickled_model_runs_in_a_new_process():
    _, ours = pair("mixtral")
    given = routed(CHOICES)
    program = "import pickle, sys; m, x, y = pickle.load(sys.stdin.buffer); assert m(*x).equal(y)"
    subprocess.run(
        [sys.executable, "-c", program], input=pickle.dumps((ours, given, ours(*given).data)), check=True
    )


@pytest.mark.slow
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_it_compiles_whole_for_any_number_of_tokens(family, compiler):
    torch.compiler.reset()
    _, ours = pair(family, backend="reference")
    compiled = torch.compile(ours, fullgraph=True, backend=compiler)
    for choices in (CHOICES, CHOICES[:3], CHOICES * 2):
        given = routed(choices)
        torch.testing.assert_close(passes(compiled, *given), passes(ours, *given))
    with torch.no_grad():  # being bound to a backend, it cannot have handed any of these over
        torch.testing.assert_close(compiled(*given), ours(*given))


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize("tokens", [1, 16, 1500])
@pytest.mark.parametrize("backend", [None, "sm80"])
def test_on_a_card_it_is_near_stock_never_waits_and_repeats_its_bits(family, tokens, backend):
    sizes = {"hidden_size": 264, "intermediate_size": 200, "num_local_experts": 12, "initializer_range": 0.05}
    ours = experts_of(tiny(family, **sizes)).cuda().bfloat16()
    stock = copy.deepcopy(ours).float()
    assert convert(ours, backend=backend).config._experts_implementation == "gemm"
    x, upstream = torch.randn(2, tokens, 264, device="cuda").bfloat16()
    weights, choices = torch.rand(tokens, 11, device="cuda").topk(3)

    def step(module, dtype):
        leaves = [x.to(dtype).detach().requires_grad_(), weights.detach().requires_grad_()]
        result = module(leaves[0], choices, leaves[1])
        return result, *torch.autograd.grad(result, [*leaves, *module.parameters()], upstream.to(dtype))

    first = step(ours, torch.bfloat16)
    torch.cuda.set_sync_debug_mode("error")
    try:
        second = step(ours, torch.bfloat16)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    # Rounding moves a few of gpt-oss's arguments across its clamps, where the slope jumps.
    share = 0.15 if family == "gpt_oss" else 2**-6
    for got, again, wanted in zip(first, second, step(stock, torch.float32), strict=True):
        assert torch.equal(got, again)
        assert (got - wanted).norm() < share * wanted.norm()
    assert not first[3][11].any()

    with torch.no_grad():
        ours(x, choices, weights)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = ours(x, choices, weights)
        choices.copy_((choices + 5) % 12)
        graph.replay()
        assert torch.equal(result, ours(x, choices, weights))


@pytest.mark.skipif(torch.__version__ < "2.8", reason="it does not show its checkpoints' hooks")
def test_a_hook_may_go_before_a_checkpoint_is_recomputed():
    given, found = routed(CHOICES), []
    for module in pair("mixtral"):
        with module.act_fn.register_forward_hook(lambda *_: None):
            result = checkpoint(module, *given, use_reentrant=False)
        found.append(torch.autograd.grad(result.square().sum(), [given[0], *module.parameters()]))
    torch.testing.assert_close(*found)
