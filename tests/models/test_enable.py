"""Under `enable`, PyTorch's operators give what they gave, and `report` says who computed it."""

import copy
import warnings

import pytest

import gemm

torch = pytest.importorskip("torch")
nn = torch.nn
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.fixture(autouse=True)
def disabled():
    torch.manual_seed(0)
    yield
    gemm.torch.disable()


def whole(*shape, dtype=torch.float32):
    """Small integers, whose products are exact whoever computes them."""
    return torch.randint(-3, 4, shape).to(dtype)


def both(work):
    """The result under `enable`, after checking that it is PyTorch's, on a first call and a repeated one."""
    torch.manual_seed(1)
    want = work()
    for _ in range(2):
        torch.manual_seed(1)
        with gemm.torch.enable("reference"):
            got = work()
        torch.testing.assert_close(got, want, equal_nan=True, check_stride=True)
    return gemm.torch.report()


def fp8(*shape):
    return whole(*shape, dtype=torch.float8_e4m3fn)


ONE = torch.ones(())
CALLS = {
    "mm": lambda **out: torch.mm(whole(3, 5), whole(4, 5).T, **out),
    "mm in bf16": lambda **out: torch.mm(whole(3, 5).bfloat16(), whole(5, 8)[:, ::2].bfloat16(), **out),
    "a bias": lambda **out: torch.addmm(whole(4), whole(3, 5), whole(5, 4), alpha=2, **out),
    "a spread bias": lambda **out: torch.addmm(whole(8)[::2].expand(3, 4), whole(3, 5), whole(5, 4), **out),
    "a scaled bias": lambda **out: torch.addmm(whole(4), whole(3, 5), whole(5, 4), beta=-0.5, **out),
    "a column": lambda **out: torch.addmm(whole(3, 1), whole(3, 5), whole(5, 4), **out),
    "a number": lambda **out: torch.addmm(whole(), whole(3, 5), whole(5, 4), **out),
    "an unread NaN": lambda **out: torch.addmm(ONE * torch.nan, whole(3, 5), whole(5, 4), beta=0, **out),
    "bmm": lambda **out: torch.bmm(whole(2, 3, 5), whole(5, 4).expand(2, 5, 4), **out),
    "baddbmm": lambda **out: torch.baddbmm(whole(2, 1, 4), whole(2, 3, 5), whole(2, 5, 4), beta=3, **out),
    "baddbmm of a bias": lambda **out: torch.baddbmm(whole(4), whole(2, 3, 5), whole(2, 5, 4), **out),
    "mv": lambda **out: torch.mv(whole(3, 5), whole(5), **out),
    "addmv": lambda **out: torch.addmv(whole(3), whole(3, 5), whole(10)[::2], alpha=-1, **out),
    "relu": lambda **out: torch._addmm_activation(whole(4), whole(3, 5), whole(5, 4), **out),
    "gelu": lambda **out: torch._addmm_activation(whole(4), whole(3, 5), whole(5, 4), use_gelu=True, **out),
    "int8": lambda **out: torch._int_mm(whole(17, 8).char(), whole(8, 16).char(), **out),
    "fp8": lambda **out: torch._scaled_mm(
        fp8(3, 16), fp8(32, 16).T, ONE * 2, ONE / 4, whole(32).bfloat16(), out_dtype=torch.bfloat16, **out
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_each_operator_is_taken(name):
    assert both(CALLS[name]).backends == {"reference": 1}


@pytest.mark.parametrize("name", CALLS)
def test_each_out_form_is_taken(name):
    like = CALLS[name]()

    def into(out):
        assert CALLS[name](out=out) is out
        return out, out._version

    assert both(lambda: into(torch.full_like(like, -77))).taken == 1
    if name != "int8":
        assert both(lambda: into(like.new_empty(0))).taken == 1
    if name not in ("int8", "fp8"):
        turned = like.new_zeros(like.shape[::-1]).permute(*range(like.ndim)[::-1])
        assert both(lambda: into(turned.clone())).taken == 1
        assert both(lambda: into(like.new_zeros(*like.shape, 2)[..., 1])).taken == 1


@pytest.mark.parametrize(
    "call",
    [
        lambda: whole(1, 4).addmm_(whole(1, 5), whole(5, 4)),
        lambda: whole(4, 3).T.addmm_(whole(3, 5), whole(5, 4), beta=2, alpha=3),
        lambda: whole(2, 3, 4).baddbmm_(whole(2, 3, 5), whole(2, 5, 4)),
        lambda: (whole(3) / 0).addmv_(whole(3, 5), whole(5), beta=0),
        lambda: torch.addmm(c := whole(3, 4), whole(3, 5), whole(5, 4), out=c),
    ],
)
def test_a_product_may_be_added_in_place(call):
    assert both(call).taken == 1


def test_one_route_serves_other_values_and_other_tensors():
    def work():
        x, y, c = whole(3, 4, 4)
        return [x @ x, x @ y, *(torch.addmm(c, x, y, alpha=f, beta=-f) for f in (2, 3, 0.5, 1, -1))]

    assert both(work).taken == 7


def test_scales_of_rows_and_of_blocks_are_applied():
    a, b = fp8(4, 512), fp8(256, 512).T

    def spread(scale, like):
        rows, columns = (size // count for size, count in zip(like.shape, scale.shape, strict=True))
        return like.float() * scale.repeat_interleave(rows, 0).repeat_interleave(columns, 1)

    for scale_a, scale_b in (
        (whole(4, 1), whole(1, 256)),
        (whole(4, 4).T, whole(2, 4).T),
        (whole(4, 4).T, whole(4, 256)),
    ):
        want = spread(scale_a, a) @ spread(scale_b, b)
        with gemm.torch.enable("reference"):
            got = torch._scaled_mm(a, b, scale_a, scale_b, out_dtype=torch.float32, use_fast_accum=True)
        assert torch.equal(got, want)


@pytest.mark.skipif(torch.__version__ < "2.9", reason="it has no _grouped_mm on the CPU")
def test_groups_along_m_and_k_are_taken_and_those_along_n_are_passed_on():
    ends = torch.tensor([8, 8, 24], dtype=torch.int32)
    assert both(lambda: torch._grouped_mm(whole(24, 8), whole(3, 4, 8).mT, ends)).backends == {"reference": 1}
    assert both(lambda: torch._grouped_mm(whole(3, 4, 8), whole(3, 8, 4))).backends == {"reference": 1}
    assert both(lambda: torch._grouped_mm(whole(4, 24), whole(24, 4), ends)).backends == {"reference": 1}
    assert "along N" in str(both(lambda: torch._grouped_mm(whole(3, 4, 8), whole(8, 24), ends)))


def overlapping():
    rows = whole(7, 4)
    return torch.addmm(rows[4], rows[:4].clone(), whole(4, 4), out=rows[3:], beta=0)


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda: whole(3, 5).long() @ whole(5, 4).long(), "no int64 result"),
        (lambda: whole(3, 5).char() @ whole(5, 4).char(), "no int8 result"),
        (lambda: whole(3, 5).cfloat() @ whole(5, 4).cfloat(), "does not multiply complex64"),
        (lambda: (1j * whole(3, 5)).conj() @ whole(5, 4).cfloat(), "conjugated"),
        (lambda: whole(0, 5) @ whole(5, 4), "empty"),
        (lambda: torch.addmm(whole(4), whole(3, 0), whole(0, 4), beta=2), "empty"),
        (lambda: torch.addmm(whole(4), whole(3, 5), whole(5, 4), alpha=0), "alpha is 0"),
        (lambda: torch.addmm(whole(4), whole(3, 5), whole(5, 4), alpha=1e-42), "range of fp32"),
        (overlapping, "out overlaps an input"),
    ],
)
def test_what_gemm_cannot_do_is_passed_on_with_the_reason(call, reason):
    report = both(call)
    assert (report.taken, report.passed) == (0, 1)
    assert reason in str(report)


def test_an_out_that_is_a_factor_is_passed_on_even_after_one_that_is_not():
    x, y, out = whole(3, 4, 4)
    gemm.torch.enable("reference")
    for each in (out, x, y):
        torch.mm(x, y, out=each)
    assert (gemm.torch.report().taken, gemm.torch.report().reasons) == (1, {"out overlaps an input": 2})


def test_an_addend_that_is_also_an_out_of_another_size_keeps_its_values():
    def work():
        c = whole(1)
        with pytest.warns(UserWarning, match="was resized"):
            return torch.baddbmm(c, whole(2, 3, 5), whole(2, 5, 4), out=c)

    assert both(work).reasons == {"out overlaps an input": 1}


def test_a_lazily_negated_factor_is_negated():
    both(lambda: torch._neg_view(whole(3, 5)) @ whole(5, 4))


def test_a_tensor_that_shares_its_memory_until_written_is_copied_only_if_written():
    x, kept = torch._lazy_clone(whole(4, 4)), whole(4, 4)
    out, before = torch._lazy_clone(kept), kept.clone()
    with gemm.torch.enable("reference"):
        torch.mm(x, x, out=out)
    assert torch._C._is_cow_tensor(x)
    assert torch.equal(kept, before)
    assert torch.equal(out, x @ x)


@pytest.mark.skipif(not hasattr(torch.Tensor, "has_names"), reason="this PyTorch has no named tensors")
@pytest.mark.filterwarnings("ignore:Named tensors")
def test_names_reach_the_result():
    gemm.torch.enable("reference")
    a, b = whole(3, 5), whole(5, 4)
    assert (a @ b).names == (None, None)
    assert (a.rename("rows", None) @ b.rename(None, "columns")).names == ("rows", "columns")


def test_a_storage_that_was_shrunk_never_reaches_a_kernel():
    gemm.torch.enable("reference")
    c, a, b = whole(3, 4), whole(3, 5), whole(5, 4)
    torch.addmm(c, a, b, beta=0)
    c.untyped_storage().resize_(8)  # PyTorch does not read it
    torch.addmm(c, a, b, beta=0)
    assert gemm.torch.report().reasons == {"a tensor's storage was freed or shrunk": 1}


def test_an_out_of_another_size_is_resized_with_pytorchs_warning():
    gemm.torch.enable("reference")
    for _ in range(2):
        with pytest.warns(UserWarning, match="An output with one or more elements was resized"):
            assert torch.mm(whole(3, 5), whole(5, 4), out=whole(2)).shape == (3, 4)
    assert gemm.torch.report().taken == 2


@pytest.mark.parametrize(
    "call",
    [
        lambda: torch.mm(whole(3, 5), whole(4, 4)),
        lambda: torch.mm(whole(5), whole(5, 4)),
        lambda: torch.mm(whole(2, 3, 5), whole(5, 4)),
        lambda: torch.mm(whole(3, 5), whole(5, 4).double()),
        lambda: torch.mm(whole(3, 5), whole(5, 4), out=whole(3, 4).half()),
        lambda: torch.mm(whole(3, 5), whole(5, 4), out=whole(0).half()),
        lambda: torch.bmm(whole(1, 3, 5), whole(2, 5, 4)),
        lambda: torch.addmm(whole(3), whole(3, 5), whole(5, 4), beta=0),
        lambda: torch.addmm(whole(1, 3, 4), whole(3, 5), whole(5, 4)),
        lambda: torch.addmm(whole(4), whole(3, 5).half(), whole(5, 4).half()),
        lambda: torch.addmm(whole(4), whole(3, 5), whole(5, 4), alpha=1j),
        lambda: torch.addmm(whole(4), whole(3, 5), whole(5, 4), alpha=1e39),
        lambda: whole(4).addmm_(whole(3, 5), whole(5, 4)),
        lambda: whole(4).expand(3, 4).addmm_(whole(3, 5), whole(5, 4)),
        lambda: torch.addmv(whole(3, 1), whole(3, 5), whole(5)),
        lambda: torch.mv(whole(3, 5), whole(5, 1)),
        lambda: torch._int_mm(whole(17, 8), whole(8, 8)),
        lambda: torch._int_mm(whole(17, 8).char(), whole(8, 8).char(), out=whole(0).int()),
        lambda: torch._scaled_mm(fp8(3, 16), fp8(16, 32).T, ONE, ONE, out_dtype=torch.float32),
        lambda: torch._scaled_mm(fp8(3, 16), fp8(32, 16).T, whole(3), ONE, out_dtype=torch.float32),
    ],
)
@pytest.mark.parametrize(
    ("device", "backend"), [("cpu", "reference"), pytest.param("cuda", None, marks=pytest.mark.gpu)]
)
def test_bad_arguments_get_pytorchs_own_errors(call, device, backend):
    def error():
        try:
            with torch.device(device):
                call()
        except (RuntimeError, IndexError, ValueError) as error:
            return repr(error)

    theirs = error()
    with gemm.torch.enable(backend):
        assert error() == theirs
    assert theirs or device == "cuda"  # where PyTorch lets a few of them through


MODEL = nn.Sequential(nn.Linear(6, 8), nn.GELU(), nn.Linear(8, 3, bias=False))


def gradients(forward):
    x = torch.randn(2, 4, 6, requires_grad=True)
    return torch.autograd.grad(forward(x).float().square().sum(), [x, *MODEL.parameters()])


def checkpointed(x):
    return torch.utils.checkpoint.checkpoint(MODEL, x, use_reentrant=False)


def compiled(backend):
    return lambda: gradients(torch.compile(MODEL, backend=backend, fullgraph=True))


@pytest.mark.parametrize(
    ("work", "products"),
    [
        (lambda: gradients(MODEL), 6),
        (lambda: torch.func.vmap(torch.func.jacfwd(MODEL))(torch.randn(4, 6)), 4),
        (lambda: torch.einsum("bij,bkj->bik", whole(2, 3, 4), whole(2, 5, 4)), 1),
        (lambda: torch.inference_mode()(MODEL)(torch.randn(4, 6)), 2),
        pytest.param(lambda: gradients(checkpointed), 7, marks=pytest.mark.slow),
        pytest.param(compiled("aot_eager"), 6, marks=pytest.mark.slow),
        pytest.param(compiled("inductor"), 6, marks=pytest.mark.slow),
    ],
)
def test_what_lies_above_the_operators_works_as_it_is(work, products):
    assert both(work).taken >= products


def test_autocast_lowers_the_products_that_are_taken():
    exact = copy.deepcopy(MODEL[0])
    exact.weight.data, exact.bias.data = whole(8, 6), whole(8)
    assert both(lambda: torch.autocast("cpu")(exact)(whole(4, 6))).taken == 1


def test_dynamo_does_not_trace_the_planning():
    graphs = []

    def eager_part(x):
        torch._dynamo.graph_break()
        return torch.compiler.disable(lambda: x @ x[:, :2], recursive=False)()

    with gemm.torch.enable("reference"):
        torch.compile(eager_part, backend=lambda graph, _: graphs.append(graph) or graph)(whole(13, 13))
    assert gemm.torch.report().taken == 1
    assert not [code for code in torch._dynamo.convert_frame.input_codes.seen if "gemm/torch" in str(code())]


def test_enable_and_disable_take_effect_at_once_and_blocks_nest():
    def taken_after_a_product():
        whole(2, 2) @ whole(2, 2)
        return gemm.torch.report().taken

    gemm.torch.enable("reference")
    assert taken_after_a_product() == 1
    with gemm.torch.enable():  # which takes only a GPU's tensors
        assert taken_after_a_product() == 0
    assert taken_after_a_product() == 1
    gemm.torch.disable()
    assert taken_after_a_product() == 1


def test_the_report_prints_its_counts_and_reasons():
    with warnings.catch_warnings(), gemm.torch.enable("reference"):
        warnings.simplefilter("error")
        for dtype in (torch.float32, torch.float32, torch.int32):
            whole(2, 2, dtype=dtype) @ whole(2, 2, dtype=dtype)
    assert str(gemm.torch.report()).splitlines() == [
        "gemm took 2 of 3 products",
        "         2  taken by reference",
        "         1  passed on: gemm gives no int32 result from int32",
    ]


def test_an_empty_report_says_that_only_a_gpus_tensors_count():
    with gemm.torch.enable():
        whole(2, 2, dtype=torch.float32) @ whole(2, 2, dtype=torch.float32)
    assert "only the products of tensors on a GPU" in str(gemm.torch.report())


@pytest.mark.parametrize(
    ("backend", "message"), [("sm91", "unknown backend"), ("mublas", "PyTorch does not")]
)
def test_a_backend_that_pytorch_cannot_use_is_refused(backend, message):
    with pytest.raises(gemm.GemmError, match=message):
        gemm.torch.enable(backend)
