"""`torch.compile`, and the other tracers, see a product as one operator."""

import pytest

import gemm

torch = pytest.importorskip("torch")
make_fx = pytest.importorskip("torch.fx.experimental.proxy_tensor").make_fx
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


def compiled(function, **options):
    return torch.compile(function, **{"fullgraph": True, "backend": "aot_eager"} | options)


def layer(x, weight, bias):
    return gemm.matmul(x, weight.T, bias=bias, activation="gelu", alpha=2, out_dtype="fp32") + 1


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_whole_graph_has_the_eager_result_and_gradients(backend, dynamic):
    function = compiled(layer, backend=backend, dynamic=dynamic)
    for rows in (3, 5):
        inputs = [torch.randn(shape, requires_grad=True) for shape in ((2, rows, 8), (4, 8), (4,))]
        got, want = function(*inputs), layer(*inputs)
        torch.testing.assert_close(got, want)
        torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), inputs) for y in (got, want)))


def test_a_graph_holds_one_operator_and_an_eager_call_bypasses_it():
    targets = []

    def spy(graph, _):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    inputs = [torch.randn(shape, requires_grad=True) for shape in ((3, 8), (4, 8), (4,))]
    function = compiled(layer, backend=spy)
    function(*inputs)
    assert targets.count("gemm.matmul.default") == 1
    for call, is_seen in ((function, True), (layer, False)):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            call(*inputs).sum().backward()
        assert ("gemm::matmul" in {event.name for event in profile.events()}) == is_seen


def test_block_scales_groups_and_out_compile():
    def experts(x, weights, offsets, out):
        (a, scale_a), (b, scale_b) = gemm.quantize(x), gemm.quantize(weights.mT, (128, 128))
        gemm.matmul(a, b[0], scale_a=scale_a, scale_b=0.5, out=out, batch_invariant=True, backend="reference")
        return gemm.grouped_matmul(a, b, offsets, scale_a=scale_a, scale_b=scale_b)

    x, weights, outs = torch.randn(9, 200), torch.randn(3, 16, 200), torch.zeros(2, 9, 16)
    function = compiled(experts)
    for offsets in torch.tensor([[2, 2, 9], [0, 5, 7]]):
        assert torch.equal(function(x, weights, offsets, outs[0]), experts(x, weights, offsets, outs[1]))
        assert outs[0].any()
        assert torch.equal(*outs)


def test_autocast_compiles():
    def lowered(a, b):
        with torch.autocast("cpu", torch.bfloat16):
            return gemm.matmul(a, b)

    a, b = torch.randn(2, 4, 4)
    torch.testing.assert_close(compiled(lowered)(a, b), gemm.matmul(a.bfloat16(), b.bfloat16()))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("trace", [torch.jit.trace, lambda function, x: make_fx(function)(x)])
def test_a_trace_replays_a_product_and_refuses_a_plan(trace):
    a, b = torch.ones(2, 2), torch.ones(2, 2)
    gemm.matmul(a, b)
    assert (trace(lambda x: gemm.matmul(x, b), a)(3 * a) == 6).all()
    plan = gemm.plan(a, b)
    with pytest.raises(gemm.Unsupported, match="a trace would not record"):
        trace(lambda x: plan(x, b), a)


def test_a_converted_model_exports():
    model, x = gemm.torch.convert(torch.nn.Linear(8, 4)), torch.randn(3, 8)
    program = torch.export.export(model, (x,))
    assert "gemm.matmul" in str(program.graph)
    assert torch.equal(program.module()(2 * x), model(2 * x))


def test_meta_tensors_give_the_shape_and_type_or_the_refusal():
    a, b = (torch.empty(shape, dtype=torch.int8, device="meta") for shape in ((2, 3, 4), (4, 5)))
    d = gemm.matmul(a, b)
    assert (d.shape, d.dtype, d.is_meta) == ((2, 3, 5), torch.int32, True)
    with pytest.raises(gemm.InvalidInput, match=r"\(4, 5\)"):
        gemm.matmul(b, b)


def test_the_operator_passes_pytorchs_own_checks():
    from gemm.torch.operators import Settings

    a, b, c, bias = (torch.randn(shape, requires_grad=True) for shape in ((3, 4), (4, 2), (3, 2), (2,)))
    arguments = (a, b, c, bias, None, None, *Settings(beta=0.5, activation="relu"))
    assert set(torch.library.opcheck(torch.ops.gemm.matmul.default, arguments).values()) == {"SUCCESS"}


def test_offsets_may_be_a_list_in_a_compiled_function():
    a, b = torch.randn(4, 3), torch.randn(2, 3, 5)
    compiled = torch.compile(lambda: gemm.grouped_matmul(a, b, [1, 4]), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(), torch.cat([a[:1] @ b[0], a[1:] @ b[1]]))
