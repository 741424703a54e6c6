"""Gates under PyTorch: their gradients, and the MLPs that `convert` fuses or leaves alone."""

import copy
import pickle
from contextlib import nullcontext
from dataclasses import replace

import pytest

import gemm

torch = pytest.importorskip("torch")
llama = pytest.importorskip("transformers.models.llama.modeling_llama")
from torch import nn  # noqa: E402
from torch.nn import functional  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

import gemm.torch  # noqa: E402
from gemm.runtime.registry import find_backend  # noqa: E402
from gemm.torch import mlp, offers  # noqa: E402

ACTIVATIONS = {"swiglu": functional.silu, "geglu": functional.gelu, "geglu_tanh": nn.GELU("tanh")}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def random(*shape, like=None):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)), dtype=torch.float64)
    return (values if like is None else values.to(like)).requires_grad_()


def stock_mlp(act="silu", width=6, inner=7, bias=True):
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_attention_heads": 1}
    return llama.LlamaMLP(llama.LlamaConfig(**sizes, hidden_act=act, mlp_bias=bias)).double()


def both(stock, **settings):
    return gemm.torch.convert(copy.deepcopy(stock), **settings), stock


def with_gradients(function, *inputs):
    result = function(*inputs)
    upstream = torch.linspace(-1, 2, result.numel()).reshape(result.shape).to(result)
    tensors = [*inputs, *(function.parameters() if isinstance(function, nn.Module) else ())]
    return [result, *torch.autograd.grad(result, [x for x in tensors if x.requires_grad], upstream)]


def assert_alike(modules, x):
    torch.testing.assert_close(*(with_gradients(module, x) for module in modules))


def operators_of(function, *inputs):
    """gemm's that ran, in order, and PyTorch's elementwise ones that would be part of a gate."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function(*inputs)
    names = (event.name for event in profile.events())
    return [x.partition("::")[2] for x in names if x.startswith(("gemm::gate", "aten::silu", "aten::mul"))]


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_gated_matmul_has_first_and_second_gradients(activation):
    x, weight, bias, c = random(2, 3, 5), random(6, 5), random(6), random(3, 6)

    def gated(x, weight, bias, c):
        return gemm.matmul(x, weight.T, bias=bias, c=c, beta=0.5, alpha=2.0, activation=activation)

    z = 2 * x @ weight.T + 0.5 * c + bias
    torch.testing.assert_close(gated(x, weight, bias, c), ACTIVATIONS[activation](z[..., :3]) * z[..., 3:])
    assert torch.autograd.gradcheck(gated, (x, weight, bias, c), fast_mode=True)
    assert torch.autograd.gradgradcheck(gated, (x, weight, bias, c), fast_mode=True)


@pytest.mark.slow
def test_a_gated_matmul_compiles_for_any_size_and_is_counted_in_full():
    def gated(x, weight):
        return gemm.matmul(x, weight.T, activation="swiglu") + 1

    compiled = torch.compile(gated, backend="aot_eager", fullgraph=True, dynamic=True)
    for n in (6, 10):
        given = random(2, 3, 5), random(n, 5)
        torch.testing.assert_close(with_gradients(compiled, *given), with_gradients(gated, *given))
    with FlopCounterMode(display=False) as counter:
        gated(*given)
    assert counter.get_total_flops() == 2 * 6 * 10 * 5


@pytest.mark.parametrize("act", ["silu", "swish", "gelu", "gelu_pytorch_tanh"])
@pytest.mark.parametrize("lines", [(2, 3), (), (0,)])
def test_a_converted_mlp_and_its_gradients_are_stocks(act, lines):
    modules, x = both(stock_mlp(act, bias=act != "swish")), random(*lines, 6)
    assert "gate_gradient" in operators_of(with_gradients, modules[0], x)
    assert_alike(modules, x)
    with torch.inference_mode():
        torch.testing.assert_close(*(module(x) for module in modules))


@pytest.mark.parametrize("device", DEVICES)
def test_the_gate_is_part_of_a_product_in_both_passes_and_no_parameter_changes(device):
    module = stock_mlp(width=64, inner=96).to(device, torch.bfloat16)
    before = {name: (x, x.data_ptr()) for name, x in module.named_parameters()}
    gemm.torch.convert(module)
    x = random(2, 5, 64, like=module.up_proj.weight)
    assert operators_of(with_gradients, module, x) == ["gated_mlp", "gate", "gate_gradient"]
    assert list(module.state_dict()) == list(before)
    assert all(
        x is before[name][0] and x.data_ptr() == before[name][1] for name, x in module.named_parameters()
    )
    assert isinstance(module, llama.LlamaMLP)
    assert type(module).__name__ == "LlamaMLP"


def test_a_gelu_is_fused_in_the_form_that_it_has_now():
    modules, x = both(stock_mlp()), random(4, 6)
    for form in ("tanh", "none"):
        for module in modules:
            module.act_fn = nn.GELU(form)
        assert "gate" in operators_of(modules[0], x)
        assert_alike(modules, x)


@pytest.mark.parametrize("has_bias", [False, True])
def test_an_mlp_whose_halves_are_one_layer_is_fused_too(has_bias):
    phi3 = pytest.importorskip("transformers.models.phi3.modeling_phi3")
    stock = phi3.Phi3MLP(phi3.Phi3Config(hidden_size=6, intermediate_size=7, num_attention_heads=1))
    stock.gate_up_proj = nn.Linear(6, 14, has_bias)
    modules, x = both(stock.double()), random(2, 3, 6)
    assert operators_of(with_gradients, modules[0], x) == ["gated_mlp", "gate", "gate_gradient"]
    assert_alike(modules, x)
    assert gemm.torch.warm(modules[0], 2)
    torch.testing.assert_close(torch.compile(modules[0], backend="eager", fullgraph=True)(x), stock(x))


@pytest.mark.parametrize("trained", range(7))
def test_any_one_tensor_may_be_trained_alone(trained):
    stock, x = stock_mlp(), random(4, 6)
    for index, tensor in enumerate((x, *stock.parameters())):
        tensor.requires_grad_(index == trained)
    assert_alike(both(stock), x)


def test_with_frozen_weights_the_input_may_be_overwritten():
    def residual(module, x):
        stream = x * 1
        stream += module(stream)
        return torch.autograd.grad(stream.square().sum(), x)

    x = random(4, 6)
    torch.testing.assert_close(*(residual(module, x) for module in both(stock_mlp().requires_grad_(False))))


@pytest.mark.parametrize(
    "alter",
    [
        lambda m: setattr(m.up_proj.weight, "data", m.up_proj.weight.data.T.contiguous().T),
        lambda m: setattr(m.gate_proj, "bias", None),
        lambda m: setattr(m.up_proj, "weight", m.gate_proj.weight),
    ],
    ids=["orders differ", "one bias", "tied"],
)
@pytest.mark.parametrize("act", ["silu", "gelu"])
def test_the_halves_may_be_unlike_or_the_same(alter, act):
    modules = both(stock_mlp(act))
    for module in modules:
        alter(module)
    assert_alike(modules, random(2, 3, 6))


@pytest.mark.parametrize("act", ["silu", "gelu", "gelu_pytorch_tanh"])
def test_second_batched_and_forward_mode_gradients_are_stocks(act):
    def gradients(module, x):
        tensors = [x, *module.parameters()]
        first = torch.autograd.grad(module(x).square().sum(), tensors, create_graph=True)
        second = torch.autograd.grad(sum(one.square().sum() for one in first), tensors)
        batched = torch.autograd.grad(module(x), tensors, random(2, 4, 6).detach(), is_grads_batched=True)
        with torch.autograd.forward_ad.dual_level():
            dual = torch.autograd.forward_ad.make_dual(x, x.cos())
            tangent = torch.autograd.forward_ad.unpack_dual(module(dual)).tangent
        return second, batched, tangent, torch.func.vmap(module)(x)

    x = random(4, 6)
    torch.testing.assert_close(*(gradients(module, x) for module in both(stock_mlp(act))))


@pytest.mark.parametrize("device", DEVICES)
def test_under_autocast_it_is_as_accurate_as_stock(device):
    precise = stock_mlp(width=256, inner=384).to(device)
    x = random(300, 256, like=precise.up_proj.weight)
    exact, x = with_gradients(precise, x), x.detach().float().requires_grad_()
    with torch.autocast(device, torch.bfloat16):
        found, theirs = (with_gradients(module, x) for module in both(precise.float()))
    for ours, other, true in zip(found, theirs, exact, strict=True):
        assert (ours.dtype, ours.shape) == (other.dtype, other.shape)
        assert (ours - true).norm() <= 1.5 * (other - true).norm() + 2**-9 * true.norm()


@pytest.mark.parametrize(
    ("device", "compiler"),
    [
        ("cpu", "aot_eager"),
        pytest.param("cpu", "inductor", marks=pytest.mark.slow),
        pytest.param("cuda", "inductor", marks=pytest.mark.gpu),
    ],
)
def test_it_compiles_whole_and_fused_under_autocast_for_any_number_of_rows(device, compiler):
    module = gemm.torch.convert(stock_mlp(width=32, inner=48, bias=False).to(device, torch.float32))
    compiled = torch.compile(module, backend=compiler, fullgraph=True, dynamic=True)
    for rows in (24, 40):
        x = random(2, rows, 32, like=module.up_proj.weight)
        with torch.autocast(device, torch.bfloat16):
            found, wanted = with_gradients(compiled, x), with_gradients(module, x)
            assert {"gate", "gate_gradient"} <= set(operators_of(with_gradients, compiled, x))
        torch.testing.assert_close(found, wanted, rtol=2**-6, atol=2**-6)


def test_a_counter_sees_the_same_arithmetic_as_in_stock():
    counts = []
    for module in both(stock_mlp()):
        with FlopCounterMode(display=False) as counter:
            module.forward(random(4, 6)).sum().backward()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


def test_a_copy_or_a_pickle_is_fused_on_its_own_parameters():
    module, x = gemm.torch.convert(stock_mlp()), random(4, 6)
    wanted = module(x)
    copies = copy.deepcopy(module), pickle.loads(pickle.dumps(module))
    nn.init.zeros_(module.up_proj.weight)
    for other in copies:
        assert "gate" in operators_of(other, x)
        assert torch.equal(gemm.torch.convert(other)(x=x).round(decimals=9), wanted.round(decimals=9))


@pytest.mark.parametrize("x", [torch.ones(3, 5).double(), torch.ones(3, 6), torch.ones(()).double(), None])
def test_a_bad_input_gets_pytorchs_own_error(x):
    errors = []
    for module in both(stock_mlp()):
        with pytest.raises((RuntimeError, TypeError)) as error:
            module(x)
        errors.append(str(error.value))
    assert errors[0] == errors[1]


def test_it_is_not_fused_on_a_backend_that_lacks_the_gate(monkeypatch):
    backend = find_backend("reference")
    lesser = replace(backend.capabilities, features=backend.capabilities.features - {"gate_gradient"})
    monkeypatch.setattr(backend, "capabilities", lesser)
    monkeypatch.setattr(mlp, "_has_gate", mlp._has_gate.__wrapped__)
    modules, x = both(stock_mlp(), backend="reference"), random(4, 6)
    assert offers.backend_of_layers(torch.float64, "cpu", False, False, "reference") is backend
    assert operators_of(modules[0], x) == ["silu", "mul"]
    assert_alike(modules, x)


def test_warm_builds_the_gates_kernel(monkeypatch):
    built, build = [], (backend := find_backend("reference")).build
    monkeypatch.setattr(backend, "build", lambda spec, *rest: built.append(spec) or build(spec, *rest))
    gemm.torch.warm(gemm.torch.convert(stock_mlp(width=10, inner=13)), 2)
    assert {spec.m for spec in built if spec.activation == "swiglu" and spec.b_up and spec.bias_up} == {1, 2}


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def with_own_class(module):
    def forward(self, x):
        return 2 * self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))

    module.__class__ = type("Own", (type(module),), {"forward": forward})


def with_adapter(module):
    module.up_proj.__class__ = Doubled


@pytest.mark.parametrize("converts_first", [False, True])
@pytest.mark.parametrize(
    "alter",
    [
        lambda m: m.register_forward_hook(lambda _, x, y: 2 * y),
        lambda m: m.up_proj.register_forward_pre_hook(lambda _, x: 2 * x[0]),
        lambda m: m.act_fn.register_forward_hook(lambda _, x, y: 2 * y),
        lambda m: m.down_proj.register_full_backward_hook(lambda _, of_x, of_y: (2 * of_x[0],)),
        lambda m: setattr(m.act_fn, "forward", torch.tanh),
        with_adapter,
        lambda m: nn.utils.parametrizations.weight_norm(m.gate_proj),
        lambda m: setattr(m, "act_fn", nn.ReLU()),
        with_own_class,
    ],
)
@pytest.mark.filterwarnings("ignore:convert left")
def test_an_mlp_that_does_more_or_other_is_left_alone(alter, converts_first):
    ours, stock, x = stock_mlp(), stock_mlp(), random(4, 6)
    steps = [alter, gemm.torch.convert]
    for step in steps[::-1] if converts_first else steps:
        step(ours)
    alter(stock)
    assert "gate" not in operators_of(ours, x)
    assert_alike((ours, stock), x)


def test_a_patch_of_the_class_or_a_hook_on_every_module_is_followed(monkeypatch):
    module, x, seen = gemm.torch.convert(stock_mlp()), random(4, 6), []
    with nn.modules.module.register_module_forward_hook(lambda child, *_: seen.append(child)):
        module(x)
    assert module.act_fn in seen
    monkeypatch.setattr(llama.LlamaMLP, "forward", lambda self, x: x)
    assert module(x) is x


@pytest.mark.parametrize(
    ("act", "owner", "name"),
    [
        ("silu", lambda m: type(m.act_fn), "forward"),
        ("gelu", lambda m: type(m.act_fn), "forward"),
        ("swish", lambda m: functional, "silu"),
        ("silu", lambda m: type(m.up_proj), "forward"),
    ],
)
def test_a_patch_of_what_a_child_runs_is_followed(act, owner, name, monkeypatch):
    module, x = gemm.torch.convert(stock_mlp(act, inner=6)), random(4, 6)
    before = module(x)
    monkeypatch.setattr(owner(module), name, lambda *given, **_: given[-1].tanh())
    assert torch.equal(module(x), llama.LlamaMLP.forward(module, x))
    assert not torch.allclose(module(x), before)


def test_inference_mode_holds_even_where_gradients_are_enabled():
    modules, x = both(stock_mlp()), random(4, 6)
    with torch.inference_mode(), torch.enable_grad():
        ours, theirs = (module(x) for module in modules)
    torch.testing.assert_close(ours, theirs)
    assert not ours.requires_grad


@pytest.mark.parametrize("name", ["gate_proj", "up_proj", "down_proj"])
def test_a_weight_that_was_never_loaded_gives_no_result(name):
    module = gemm.torch.convert(stock_mlp(bias=False))
    getattr(module, name).to("meta")
    with pytest.raises((RuntimeError, gemm.InvalidInput), match="meta"):
        module(random(4, 6))


@pytest.mark.parametrize("name", ["gate_proj", "up_proj", "down_proj"])
def test_a_weight_that_changes_before_the_backward_pass_is_noticed(name):
    module = gemm.torch.convert(stock_mlp())
    loss = module(random(4, 6)).sum()
    nn.init.zeros_(getattr(module, name).weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("tracer", [torch.fx.symbolic_trace, torch.jit.script])
def test_a_tracer_sees_the_mlps_own_forward(tracer):
    (ours, stock), x = both(stock_mlp()), random(4, 6)
    torch.testing.assert_close(tracer(ours)(x), stock(x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torchscript_is_refused_a_forward_that_it_would_not_see(monkeypatch):
    module = gemm.torch.convert(stock_mlp())
    monkeypatch.setattr(llama.LlamaMLP, "forward", lambda self, x: x)
    with pytest.raises(gemm.Unsupported, match="TorchScript would not see"):
        torch.jit.script(module)


@pytest.mark.parametrize("child", ["up_proj", "act_fn"])
@pytest.mark.slow_unless(lambda child: child == "up_proj")
def test_a_forward_that_comes_after_compiling_is_followed(child):
    torch.compiler.reset()
    module, x = gemm.torch.convert(stock_mlp(inner=6)), random(4, 6)
    compiled = torch.compile(module, backend="eager", fullgraph=True)
    assert "gate" in operators_of(compiled, x)
    getattr(module, child).forward = torch.tanh
    torch.testing.assert_close(compiled(x), llama.LlamaMLP.forward(module, x))


@pytest.mark.skipif(torch.__version__ < "2.8", reason="it does not show its checkpoints' hooks")
@pytest.mark.parametrize("hooked_pass", ["forward", "backward"])
@pytest.mark.parametrize("child", ["up_proj", "act_fn"])
def test_a_hook_may_come_or_go_before_a_checkpoint_is_recomputed(child, hooked_pass):
    def gradients(module, x):
        def watched(stage):
            is_hooked = stage == hooked_pass
            return (
                getattr(module, child).register_forward_hook(lambda *_: None) if is_hooked else nullcontext()
            )

        first = checkpoint(lambda x: module(module(x)), x, use_reentrant=False)
        with watched("forward"):
            second = checkpoint(module, first, use_reentrant=False)
        with watched("backward"):
            return torch.autograd.grad(second.square().sum(), [x, *module.parameters()])

    (ours, stock), x = both(stock_mlp()), random(4, 6)
    torch.testing.assert_close(gradients(ours, x), gradients(stock, x))
    assert "gate_gradient" in operators_of(gradients, ours, x)
