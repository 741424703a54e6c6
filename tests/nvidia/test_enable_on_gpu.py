"""`gemm.torch.enable` on a card: its own kernels, PyTorch's flags, threads, streams, graphs and compilers."""

import contextlib
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import gemm

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu

LONG_SLEEP = 100_000_000


@pytest.fixture(autouse=True)
def enabled():
    torch.manual_seed(0)
    with gemm.torch.enable():
        yield


def whole(*shape, dtype=torch.bfloat16):
    """Their products are exact, whoever computes them."""
    return torch.randint(-1, 2, shape, device="cuda").to(dtype)


def ones(*shape):
    return torch.ones(shape, dtype=torch.bfloat16, device="cuda")


def fp8(*shape):
    return whole(*shape, dtype=torch.float8_e4m3fn)


def scales(*shape):
    return 2.0 ** whole(*shape, dtype=torch.float32)


def scaled(scale_a, scale_b, **keywords):
    return torch._scaled_mm(
        fp8(256, 512), fp8(384, 512).T, scale_a, scale_b, out_dtype=torch.bfloat16, **keywords
    )


def ends(*values):
    return torch.tensor(values, dtype=torch.int32, device="cuda")


CALLS = {
    "mm": lambda: whole(100, 256) @ whole(264, 256).T,
    "repacked": lambda: whole(33, 63) @ whole(63, 70),
    "fp16": lambda: whole(256, 64, dtype=torch.half).T @ whole(256, 72, dtype=torch.half),
    "fp32": lambda: whole(128, 64, dtype=torch.float32) @ whole(64, 128, dtype=torch.float32),
    "fp64": lambda: torch.addmm(*whole(3, 64, 64, dtype=torch.float64), alpha=0.5, beta=2),
    "a bias": lambda: torch.addmm(whole(264), whole(16, 256), whole(264, 256).T),
    "an unread NaN": lambda: torch.addmm(whole(264) / 0, whole(16, 256), whole(264, 256).T, beta=0),
    "in place": lambda: whole(100, 64).addmm_(whole(100, 64), whole(64, 64), alpha=2, beta=-1),
    "a transposed out": lambda: torch.addmm(whole(64), whole(96, 64), whole(64, 64), out=ones(64, 96).T),
    "a resized out": lambda: torch.mm(whole(100, 256), whole(264, 256).T, out=ones(0)),
    "baddbmm": lambda: torch.baddbmm(whole(3, 1, 64), whole(3, 80, 64), whole(3, 64, 64), beta=2),
    "mv": lambda: whole(264, 256) @ whole(256),
    "relu": lambda: torch._addmm_activation(whole(64), whole(80, 64), whole(64, 64).T),
    "int8": lambda: torch._int_mm(whole(32, 64, dtype=torch.int8), whole(64, 64, dtype=torch.int8).T),
    "fp8": lambda: scaled(scales(), scales(), bias=whole(384), use_fast_accum=True),
    "fp8 by rows": lambda: scaled(scales(256, 1), scales(1, 384)),
    "fp8 by blocks": lambda: scaled(scales(4, 256).T, scales(3, 4).T),
    "fp8 by strips": lambda: scaled(scales(4, 256).T, scales(4, 384)),
    "experts": lambda: torch._grouped_mm(whole(256, 64), whole(3, 128, 64).mT, ends(48, 48, 256)),
}


def by_pytorch(work):
    gemm.torch.disable()
    torch.manual_seed(1)
    want = work()
    gemm.torch.enable()
    torch.manual_seed(1)
    return want


@pytest.mark.parametrize("name", CALLS)
def test_each_operator_is_taken_and_gives_pytorchs_result(name):
    for _ in range(2):
        want = by_pytorch(CALLS[name])
        torch.testing.assert_close(CALLS[name](), want, rtol=0, atol=0, check_stride=True)
        assert gemm.torch.report().taken == 1, gemm.torch.report()


def test_the_fused_gelu_has_the_form_that_pytorch_gives_it_on_a_gpu():
    bias, (a, b) = torch.randn(64, device="cuda"), whole(2, 64, 64, dtype=torch.float32)
    want = by_pytorch(lambda: torch.nn.functional.gelu(torch.addmm(bias, a, b), approximate="tanh"))
    got = torch._addmm_activation(bias, a, b, use_gelu=True)
    torch.testing.assert_close(got, want, rtol=1e-5, atol=1e-4)  # the other form is up to 5e-4 away
    assert gemm.torch.report().taken == 1


@pytest.mark.parametrize("shape", [(16, 4096, 4096), (2048, 2304, 768), (128, 128, 32768), (500, 1001, 333)])
def test_the_bits_are_those_of_gemm_matmul_and_a_repeat_runs_no_python(shape):
    m, n, k = shape
    for _ in range(2):
        x, w, bias = (torch.randn(size, device="cuda").bfloat16() for size in ((m, k), (n, k), (n,)))
        entered = []
        sys.setprofile(lambda frame, event, _, entered=entered: event == "call" and entered.append(frame))
        got = torch.nn.functional.linear(x, w, bias)
        sys.setprofile(None)
        assert torch.equal(got, gemm.matmul(x, w.T, bias=bias))
    assert not entered


def test_fp32_is_rounded_to_tf32_only_while_pytorch_allows_it():
    a, b = torch.full((256, 256), 1 + 2**-15, device="cuda"), torch.eye(256, device="cuda")
    try:
        for precision, backend in (("highest", "sm80"), ("high", "sm90"), ("highest", "sm80")):
            torch.set_float32_matmul_precision(precision)
            gemm.torch.enable()
            assert torch.equal(a @ b, a) == (precision == "highest")
            assert gemm.torch.report().backends == {backend: 1}
    finally:
        torch.set_float32_matmul_precision("highest")


def test_a_large_fp32_layer_trains_on_the_tensor_cores_with_no_more_error():
    x, w, upstream = torch.randn(3, 1024, 1024, device="cuda")

    def passes(dtype):
        leaves = [one.to(dtype).detach().requires_grad_() for one in (x, w)]
        y = torch.nn.functional.linear(*leaves)
        return torch.stack([y, *torch.autograd.grad(y, leaves, upstream.to(dtype))])

    exact, stock = by_pytorch(lambda: (passes(torch.float64), passes(torch.float32)))
    ours = passes(torch.float32)
    assert gemm.torch.report().backends == {"sm90": 3}
    assert (ours - exact).norm() <= (stock - exact).norm()


def test_it_runs_on_the_current_stream():
    a, b, out = ones(64, 64), ones(64, 64), ones(64, 64)
    torch.mm(a, b, out=out)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(LONG_SLEEP)  # on any other stream, the product would come before the doubling
        a.mul_(2)
        assert (torch.mm(a, b, out=out) == 128).all()
    assert gemm.torch.report().taken == 2


def test_threads_share_routes_and_scratch_on_their_own_streams():
    def work(value):
        with torch.cuda.stream(torch.cuda.Stream()):
            a, b = ones(130, 31) * value, ones(31, 70)
            return bool((torch.stack([a @ b for _ in range(200)]) == 31 * value).all())

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(1, 9)))
    assert gemm.torch.report().taken == 1600


def test_a_thread_with_no_context_multiplies_and_so_does_autograd():
    a, out = ones(64, 64), ones(64, 64)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(torch.mm, a, a, out=out).result()
    (gradient,) = torch.autograd.grad(a.requires_grad_() @ out, a, out)
    assert (gradient == 64**3).all()
    assert gemm.torch.report().taken == 3


@pytest.mark.parametrize("size", [1024, 1001], ids=["direct", "repacked"])
def test_a_graph_replays_a_chain_that_was_first_planned_in_its_capture(size):
    x = start = torch.randint(-100, 100, (size + 8, size), device="cuda").bfloat16()
    shift, graph = torch.eye(size, device="cuda").roll(1, 1).bfloat16(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for step in range(100):
            x = x @ shift if step % 3 else -(x @ shift)
    for _ in range(2):
        start.mul_(2)
        graph.replay()
        assert torch.equal(x, start.roll(100, 1))
    assert gemm.torch.report().taken == 100


def test_each_product_of_an_eager_chain_waits_for_the_one_before():
    x = start = torch.randint(-100, 100, (1024, 1024), device="cuda").bfloat16()
    shift = torch.eye(1024, device="cuda").roll(1, 1).bfloat16()
    torch.cuda._sleep(LONG_SLEEP)
    for _ in range(300):
        x = x @ shift
    assert torch.equal(x, start.roll(300, 1))


@pytest.mark.parametrize("by_its_stream", [False, True])
def test_a_green_context_gets_routes_of_its_own(by_its_stream):
    a, b = whole(16, 8192), whole(1024, 8192).T
    want = a @ b
    green = pytest.importorskip("torch.cuda.green_contexts").GreenContext.create(num_sms=16, device_id=0)
    torch.cuda.synchronize()
    with contextlib.ExitStack() as confined:
        if by_its_stream:
            confined.enter_context(torch.cuda.stream(green.Stream()))
        else:
            green.set_context()
            confined.callback(green.pop_context)
        for _ in range(3):
            torch.cuda._sleep(LONG_SLEEP)
            assert torch.equal(a.neg_() @ b, want.neg_())
        GREEN_CONTEXTS.append(green)
    assert gemm.torch.report().taken == 4


#: PyTorch's allocator remembers their streams.
GREEN_CONTEXTS = []


@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_a_compiled_model_trains(mode):
    layers = torch.nn.Linear(128, 256), torch.nn.GELU(), torch.nn.Linear(256, 72)
    model, x = torch.nn.Sequential(*layers).cuda().bfloat16(), whole(200, 128)

    def step(forward):
        y = forward(x)
        return [each.clone() for each in (y, *torch.autograd.grad(y.sum(), [*model.parameters()]))]

    want, compiled = by_pytorch(lambda: step(model)), torch.compile(model, fullgraph=True, mode=mode)
    for _ in range(4):
        torch.testing.assert_close(step(compiled), want, atol=0.2, rtol=0.02)
    assert gemm.torch.report().taken >= 5


def test_tensors_on_different_devices_get_pytorchs_error():
    with pytest.raises(RuntimeError, match="same device"):
        ones(8, 8) @ ones(8, 8).cpu()
