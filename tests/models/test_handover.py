"""Whatever `nn.Linear` ran gives the same result after `convert`, or is refused by a layer bound to gemm."""

import contextlib
import copy
import functools
import re

import pytest

import gemm

torch = pytest.importorskip("torch")
nn, functional, func, forward_ad = torch.nn, torch.nn.functional, torch.func, torch.autograd.forward_ad
TorchDispatchMode = pytest.importorskip("torch.utils._python_dispatch").TorchDispatchMode
call_for_per_sample_grads = pytest.importorskip("torch.nn.utils._per_sample_grad").call_for_per_sample_grads
tree_map_only = torch.utils._pytree.tree_map_only
pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore:.*(prototype stage|beta state)"
)

PRODUCTS = (functional.linear, torch.matmul, torch.ops.aten.addmm.default, torch.ops.aten.mm.default)


def doubled(function, arguments, keywords):
    result = function(*arguments, **(keywords or {}))
    return 2 * result if function in PRODUCTS else result


class ByFunction(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, arguments=(), keywords=None):
        if function not in PRODUCTS:
            return super().__torch_function__(function, types, arguments, keywords)
        with torch._C.DisableTorchFunctionSubclass():
            return doubled(function, arguments, keywords)


class ByDispatch(torch.Tensor):
    """It unwraps itself for any operator, so one that it does not know runs, and is not doubled."""

    def __new__(cls, values):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, values.shape, values.stride(), dtype=values.dtype)
        wrapper.inner = values
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments=(), keywords=None):
        result = doubled(function, tree_map_only(cls, lambda x: x.inner, arguments), keywords)
        return cls(result) if function.is_view else result


class Marked(torch.Tensor):
    pass


class FunctionMode(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        return doubled(function, arguments, keywords)


class DispatchMode(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        return doubled(function, arguments, keywords)


def replacing(name, change):
    def use(layer, x):
        if name == "input":
            return layer(change(x))
        setattr(layer, name, nn.Parameter(change(getattr(layer, name).data), requires_grad=False))
        return layer(x)

    return use


def under(mode):
    def use(layer, x):
        with mode():
            return layer(x)

    return use


def patched(owner, name):
    def use(layer, x):
        original = getattr(owner, name)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(owner, name, functools.wraps(original)(lambda *given: original(*given) + 1))
            return layer(x)

    return use


def in_type(dtype):
    def use(layer, x):
        for parameter in layer.requires_grad_(False).parameters():
            parameter.data = (40 * parameter.data).to(dtype)
        return layer((9 * x).to(dtype))

    return use


def nested(layout):
    return lambda layer, x: layer(torch.nested.nested_tensor([x[:1], x[1:]], layout=layout)).unbind()


def tangent(layer, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(layer(forward_ad.make_dual(x, x.cos()))).tangent


def with_gradients(use):
    return lambda layer, x: torch.enable_grad()(use)(layer, x.requires_grad_())


@with_gradients
def gradient_of_tangent(layer, x):
    with forward_ad.dual_level():
        upstream = forward_ad.make_dual(torch.ones(3, 4), torch.ones(3, 4))
        return forward_ad.unpack_dual(torch.autograd.grad(layer(x), x, upstream)[0]).tangent


@with_gradients
def batched_gradients(layer, x):
    upstream = torch.arange(24.0).view(2, 3, 4)
    return torch.autograd.grad(layer(x), [x, *layer.parameters()], upstream, is_grads_batched=True)


@with_gradients
def mapped_gradients(layer, x):
    y, inputs = layer(x), [x, *layer.parameters()]
    return func.vmap(lambda v: torch.autograd.grad(y, inputs, v))(torch.arange(24.0).view(2, 3, 4))


def gradients_of_each_sample(layer, x):
    gradient = func.grad(lambda parameters, row: func.functional_call(layer, parameters, row).square().sum())
    return func.vmap(gradient, (None, 0))(dict(layer.named_parameters()), x)


@with_gradients
def expanded_weights(layer, x):
    call_for_per_sample_grads(layer)(x).square().sum().backward()
    return layer.weight.grad_sample


SUBCLASSES = {"function": lambda x: x.as_subclass(ByFunction), "dispatch": ByDispatch}
USES = {
    **{
        f"{name} by {kind}": replacing(name, change)
        for kind, change in SUBCLASSES.items()
        for name in ("input", "weight", "bias")
    },
    "marked input": replacing("input", lambda x: x.as_subclass(Marked)),
    "function mode": under(FunctionMode),
    "dispatch mode": under(DispatchMode),
    "jagged": nested(torch.jagged),
    "strided nested": nested(torch.strided),
    "sparse input": replacing("input", torch.Tensor.to_sparse),
    "sparse weight": replacing("weight", torch.Tensor.to_sparse_csr),
    "mkldnn": lambda layer, x: layer(x.to_mkldnn()).to_dense(),
    "patched forward": patched(nn.Linear, "forward"),
    "patched linear": patched(functional, "linear"),
    "complex": in_type(torch.complex64),
    "int64": in_type(torch.int64),
    "int8": in_type(torch.int8),
    "one bias for all": replacing("bias", lambda x: x[0]),
    "a bias for each element": replacing("bias", lambda x: x.expand(3, 4)),
    "vmap": lambda layer, x: func.vmap(layer)(x),
    "grad": lambda layer, x: func.grad(lambda x: layer(x).square().sum())(x),
    "jvp": lambda layer, x: func.jvp(layer, (x,), (x.cos(),)),
    "functionalize": lambda layer, x: func.functionalize(layer)(x),
    "gradients of each sample": gradients_of_each_sample,
    "expanded weights": expanded_weights,
    "forward mode": tangent,
    "forward over reverse": gradient_of_tangent,
    "batched gradients": batched_gradients,
    "mapped gradients": mapped_gradients,
    "fx": lambda layer, x: torch.fx.symbolic_trace(nn.Sequential(layer))(x),
    "script": lambda layer, x: torch.jit.script(nn.Sequential(layer))(x),
}


@pytest.fixture(params=["native", "python"])
def stock(request, monkeypatch):
    """Its converted copies go through the native module, or as they do where there is no compiler."""
    if request.param == "python":
        monkeypatch.setattr("gemm.torch.native._has_layers", lambda: False)
    torch.manual_seed(0)
    torch.compiler.reset()
    return nn.Linear(4, 4)


def rows():
    return torch.linspace(-2, 2, 12).view(3, 4)


def converted(stock, **options):
    """It has run before, so its plain call is remembered."""
    layer = gemm.torch.convert(copy.deepcopy(stock), **options)
    with torch.no_grad():
        layer(rows())
    return layer


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
@pytest.mark.parametrize("name", USES)
def test_the_result_is_what_it_was(stock, name, mode):
    ours = converted(stock)
    with mode():
        got, want = (USES[name](layer, rows()) for layer in (ours, stock))
    assert type(got) is type(want)
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize("options", [{"batch_invariant": True}, {"backend": "reference"}], ids=str)
@pytest.mark.parametrize("name", USES)
def test_a_layer_that_is_bound_to_gemm_refuses(stock, name, options):
    layer = converted(stock, **options)
    with torch.no_grad(), pytest.raises(gemm.Unsupported, match=f"only PyTorch could.*{next(iter(options))}"):
        USES[name](layer, rows())


@pytest.mark.parametrize("name", ["weight by function", "complex", "function mode"])
@pytest.mark.slow_unless(lambda name: name == "function mode")
def test_a_compiled_layer_hands_over_too(stock, name):
    ours = converted(stock)
    ours.forward, stock.forward = (
        torch.compile(x.forward, fullgraph=True, backend="eager") for x in (ours, stock)
    )
    torch.testing.assert_close(*(USES[name](layer, rows()) for layer in (ours, stock)))


@pytest.mark.parametrize("name", ["patched forward", "patched linear"])
@pytest.mark.slow_unless(lambda stock: stock == "native")
def test_a_patch_reaches_a_layer_that_was_compiled_before_it(stock, name):
    ours = torch.compile(converted(stock), fullgraph=True, backend="eager")
    torch.testing.assert_close(ours(rows()), stock(rows()))
    torch.testing.assert_close(USES[name](ours, rows()), stock(rows()) + 1)


def test_a_patch_from_before_the_conversion_holds_until_it_is_undone(stock, monkeypatch):
    monkeypatch.setattr(nn.Linear, "forward", lambda self, x: -x)
    ours = converted(stock)
    torch.testing.assert_close(ours(rows()), -rows())
    with pytest.raises(gemm.Unsupported, match="TorchScript would not see"):
        torch.jit.script(ours)
    monkeypatch.undo()
    torch.testing.assert_close(gemm.torch.convert(ours, batch_invariant=True)(rows()), stock(rows()))


@pytest.mark.parametrize("name", ["vmap", "jvp", "forward mode"])
@pytest.mark.slow_unless(lambda name: name == "vmap")
def test_a_compiled_transform_hands_over_too(stock, name):
    got = torch.compile(USES[name], fullgraph=True, backend="aot_eager")(converted(stock), rows())
    torch.testing.assert_close(got, USES[name](stock, rows()))


@pytest.mark.parametrize("context", [contextlib.nullcontext, torch.no_grad, lambda: torch.device("cpu")])
def test_a_plain_call_is_not_handed_over(stock, context):
    layer, want = converted(stock), stock(rows())
    with context(), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        torch.testing.assert_close(layer(rows()), want)
        torch.testing.assert_close(func.functional_call(layer, stock.state_dict(), rows()), want)
    assert not {"aten::linear", "aten::addmm"} & {event.name for event in profile.events()}


def test_a_device_with_no_backend_is_left_to_pytorch(stock):
    layer, x = converted(stock).to("meta"), rows().to("meta")
    assert (layer(x).shape, layer(x).is_meta) == ((3, 4), True)
    assert "gemm" not in str(torch.export.export(layer, (x,)).graph)


@pytest.mark.parametrize("names", [["weight", "bias"], ["bias"]], ids=str)
def test_parameters_that_were_never_loaded_get_pytorchs_error(stock, names):
    layer = converted(stock)
    for name in names:
        setattr(layer, name, nn.Parameter(getattr(layer, name).to("meta")))
    with pytest.raises(RuntimeError, match="device meta is not on the expected device"):
        layer(rows())


def test_a_traced_product_gives_no_result_from_a_meta_weight():
    traced = torch.jit.trace(lambda a, b: gemm.matmul(a, b), (rows(), torch.ones(4, 4)))
    with pytest.raises(RuntimeError, match="on meta and has no values"):
        traced(rows(), torch.ones(4, 4, device="meta"))


def test_a_meta_input_of_the_wrong_width_gets_pytorchs_error(stock):
    with pytest.raises(RuntimeError, match="same reduction dim"):
        converted(stock).to("meta")(torch.ones(3, 5, device="meta"))


def test_a_product_that_every_backend_refuses_is_left_to_pytorch(stock, monkeypatch):
    layer, x = converted(stock), torch.ones(11, 13, 4)
    monkeypatch.setattr("gemm.runtime.dispatch.automatic_backends", lambda *_: [])
    with pytest.raises(gemm.Unsupported, match="no backend"):
        gemm.torch.linear(x, layer.weight, layer.bias)
    with pytest.warns(RuntimeWarning, match="leaving a product to PyTorch: no backend"):
        assert torch.equal(layer(x), stock(x))


def test_a_device_that_no_backend_can_open_is_left_with_the_reason(stock, monkeypatch):
    from gemm.torch import handover

    def open_device(*_):
        raise gemm.Unsupported("the driver is too old")

    layer, x = converted(stock), torch.ones(29, 4)
    monkeypatch.setattr(handover, "open_device", open_device)
    monkeypatch.setattr(handover, "_multiplied_on", handover._multiplied_on.__wrapped__)
    with pytest.warns(RuntimeWarning, match="leaving the layers on cpu to PyTorch: the driver is too old"):
        assert torch.equal(layer(x), stock(x))


@pytest.mark.parametrize("options", [{}, {"batch_invariant": True}], ids=str)
@pytest.mark.parametrize(
    "use",
    [
        *(
            replacing("input", change)
            for change in (torch.t, torch.sum, torch.Tensor.half, torch.Tensor.numpy)
        ),
        replacing("input", lambda x: None),
        replacing("bias", lambda x: x[:3]),
        replacing("weight", lambda x: x[None]),
        lambda layer, x: replacing("bias", torch.Tensor.float)(layer.bfloat16(), x.bfloat16()),
    ],
)
def test_bad_arguments_get_pytorchs_own_errors(stock, use, options):
    layer = converted(stock, **options)
    with torch.no_grad():
        with pytest.raises((RuntimeError, TypeError)) as theirs:
            use(stock, rows())
        with pytest.raises(theirs.type, match=re.escape(str(theirs.value))):
            use(layer, rows())


@pytest.mark.parametrize("kind", SUBCLASSES)
@pytest.mark.parametrize("name", ["a", "b", "bias", "scale_b"])
def test_a_direct_call_never_bypasses_a_subclass(kind, name):
    call = {"a": rows(), "b": torch.ones(4, 4)} | {name: rows() if name == "a" else torch.ones(4)}
    d = gemm.matmul(**call)
    call[name] = SUBCLASSES[kind](call[name])

    def linear(a, b, **others):
        return gemm.torch.linear(a, b, **others)

    for use in (gemm.matmul, gemm.plan, linear, lambda **call: gemm.verify(d, **call)):
        with pytest.raises(gemm.Unsupported, match="defines its own operations"):
            use(**call)


def test_a_direct_call_takes_a_subclass_that_overrides_nothing():
    assert gemm.matmul(torch.ones(2).as_subclass(Marked), torch.ones(2)) == 2


@pytest.mark.parametrize("converts_first", [False, True])
@pytest.mark.parametrize("config", ["Int8WeightOnlyConfig", "Int8DynamicActivationInt8WeightConfig"])
def test_torchaos_weights_give_what_they_did(stock, config, converts_first):
    quantization = pytest.importorskip("torchao.quantization")
    ours = nn.Sequential(converted(stock) if converts_first else copy.deepcopy(stock))
    theirs = nn.Sequential(stock)
    for model in (ours, theirs):
        quantization.quantize_(model, getattr(quantization, config)())
    gemm.torch.convert(ours)
    assert torch.equal(ours(rows()), theirs(rows()))
    assert gemm.torch.warm(ours, 2) == []
