"""`torch.compile`, and the other tracers, see a product as one operator."""

import importlib
import subprocess
import sys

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
    from gemm.torch.schema import Settings

    a, b, c, bias = (torch.randn(shape, requires_grad=True) for shape in ((3, 4), (4, 2), (3, 2), (2,)))
    arguments = (a, b, c, bias, None, None, *Settings(beta=0.5, activation="relu")[:-2])
    assert set(torch.library.opcheck(torch.ops.gemm.matmul.default, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize(("name", "third"), [("matmul", "Tensor? c"), ("grouped_matmul", "Tensor offsets")])
def test_the_schemas_are_those_that_exported_programs_store(name, third):
    importlib.import_module("gemm.torch")
    assert str(getattr(torch.ops.gemm, name).default._schema) == (
        f"gemm::{name}(Tensor a, Tensor b, {third}, Tensor? bias, Tensor? scale_a, Tensor? scale_b, "
        "int block_a_rows, int block_a_columns, int block_b_rows, int block_b_columns, float alpha, "
        "float beta, str? activation, ScalarType? out_dtype, str? precision, bool batch_invariant, "
        "str? backend, str? device, str? config) -> Tensor"
    )


@pytest.mark.slow
def test_a_processs_first_call_may_be_compiled():
    script = """if True:
        import gemm, torch
        multiply = torch.compile(lambda a: gemm.matmul(a, a, scale_b=2), fullgraph=True, backend="eager")
        assert (multiply(torch.ones(2, 2)) == 4).all()
    """
    subprocess.run([sys.executable, "-c", script], check=True)


def test_offsets_may_be_a_list_in_a_compiled_function():
    a, b = torch.randn(4, 3), torch.randn(2, 3, 5)
    compiled = torch.compile(lambda: gemm.grouped_matmul(a, b, [1, 4]), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(), torch.cat([a[:1] @ b[0], a[1:] @ b[1]]))


@pytest.mark.parametrize("offsets", [[3, 1], [1, 2**32 + 1], [1.5, 4]], ids=str)
@pytest.mark.slow_unless(lambda offsets: offsets == [3, 1])
def test_a_bad_list_of_offsets_is_refused_where_the_operator_cannot_read_it(offsets):
    a, b = torch.empty(4, 3, device="meta"), torch.empty(2, 3, 5, device="meta")
    with pytest.raises(Exception, match="offsets must be integers that never fall"):
        compiled(lambda: gemm.grouped_matmul(a, b, offsets))()


def test_a_compiled_function_drops_no_tangent():
    def derivative(a, b):
        return torch.func.jvp(lambda x: gemm.matmul(x, b), (a,), (a,))[1]

    def dual(a, b):
        with torch.autograd.forward_ad.dual_level():
            d = gemm.matmul(torch.autograd.forward_ad.make_dual(a, a), b)
            return torch.autograd.forward_ad.unpack_dual(d).tangent

    for function in (derivative, dual):
        with pytest.raises(Exception, match=r"transforms of torch\.func|no forward-mode"):
            compiled(function)(torch.ones(2, 2), torch.ones(2, 2))


def test_the_flop_counter_counts_what_it_did_before_convert():
    from torch.utils.flop_counter import FlopCounterMode

    def flops(layer):
        with FlopCounterMode(display=False) as counter:
            layer(torch.ones(2, 3, 8, requires_grad=True)).sum().backward()
        return counter.get_total_flops()

    layer = torch.nn.Linear(8, 4)
    assert flops(layer) == flops(gemm.torch.convert(layer, backend="reference")) == 3 * 2 * 6 * 8 * 4


def test_a_traced_graph_drops_no_tangent():
    a, b = torch.ones(2, 2), torch.ones(2, 2)
    graph = make_fx(lambda x: gemm.matmul(x, b))(a)
    with pytest.raises(gemm.Unsupported, match="no forward-mode"):
        torch.func.jvp(graph, (a,), (a,))
    with torch.autograd.forward_ad.dual_level(), pytest.raises(gemm.Unsupported, match="no forward-mode"):
        graph(torch.autograd.forward_ad.make_dual(a, a))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.slow_unless(lambda dynamic: not dynamic)
def test_a_deep_int8_product_compiles_to_int64_and_never_wraps(dynamic):
    a = torch.full((2, 140000), 127, dtype=torch.int8)
    d = compiled(lambda: gemm.matmul(a, a.T, out_dtype="int64"), dynamic=dynamic)()
    assert (d.dtype, d[0, 0].item()) == (torch.int64, 140000 * 127**2)
    with pytest.raises(Exception, match="int64"):
        compiled(lambda x: gemm.matmul(x, x.T), dynamic=dynamic)(a)
