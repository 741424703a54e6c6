"""Gradients of `gemm.matmul`, against finite differences and PyTorch's own."""

import pytest

import gemm
from gemm.epilogue import ACTIVATIONS

torch = pytest.importorskip("torch")
forward_ad = torch.autograd.forward_ad
functional = torch.nn.functional


def leaves(*shapes, dtype=torch.float64):
    random = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=random).to(dtype).requires_grad_() for shape in shapes]


def assert_same_gradients(got, want, inputs, **tolerances):
    upstream = torch.randn(got.shape, generator=torch.Generator().manual_seed(1)).to(got.dtype)
    ours = torch.autograd.grad(got, inputs, upstream)
    theirs = torch.autograd.grad(want, inputs, upstream.to(want.dtype))
    torch.testing.assert_close(ours, theirs, **tolerances)


@pytest.mark.parametrize(
    "shapes",
    [
        ((3, 4), (4, 2)),
        ((4,), (4,)),
        ((4,), (2, 4, 3)),
        ((2, 3, 4), (4,)),
        ((2, 3, 4), (4, 2)),
        ((3, 4), (2, 4, 2)),
        ((2, 1, 3, 2), (3, 2, 2)),
        ((0, 3), (3, 2)),
        ((2, 0), (0, 3)),
    ],
    ids=str,
)
def test_each_kind_of_shape_has_first_and_second_gradients(shapes):
    inputs = leaves(*shapes)
    assert torch.autograd.gradcheck(gemm.matmul, inputs)
    assert torch.autograd.gradgradcheck(gemm.matmul, inputs)


@pytest.mark.parametrize("activation", [None, *ACTIVATIONS])
@pytest.mark.parametrize("c_shape", [(2, 3, 2), (3, 1), ()], ids=str)
@pytest.mark.slow_unless(lambda activation, c_shape: c_shape == (3, 1) or activation is None)
def test_each_part_of_the_epilogue_has_first_and_second_gradients(activation, c_shape):
    def fused(a, weight, c, bias):
        return gemm.matmul(a, weight.T, c=c, bias=bias, alpha=0.7, beta=-1.5, activation=activation)

    inputs = leaves((2, 3, 4), (2, 4), c_shape, (2,))
    assert torch.autograd.gradcheck(fused, inputs)
    assert torch.autograd.gradgradcheck(fused, inputs)


@pytest.mark.parametrize(
    ("dtype", "for_second_gradients"),
    [(torch.float64, True), (torch.float64, False), (torch.float32, False), (torch.bfloat16, False)],
    ids=str,
)
def test_pytorchs_fused_gradients_are_the_derivatives_of_the_formulas(dtype, for_second_gradients):
    from gemm.torch.activations import FUSED_GRADIENTS, derived_gradient

    z, upstream = torch.arange(-900, 900).div(100).to(dtype), leaves((1800,), dtype=dtype)[0].detach()
    cancellation = 1e-13 if dtype == torch.float64 else 5e-5
    for activation, fused in FUSED_GRADIENTS.items():
        derived = derived_gradient(activation, upstream, z)
        with torch.set_grad_enabled(for_second_gradients):
            got = fused(upstream, z)
        torch.testing.assert_close(got, derived, rtol=torch.finfo(dtype).eps, atol=cancellation)


@pytest.mark.parametrize("trained", range(4))
def test_any_one_argument_may_be_trained_alone(trained):
    inputs = [x.requires_grad_(i == trained) for i, x in enumerate(leaves((3, 4), (4, 2), (3, 2), (2,)))]
    a, b, c, bias = inputs
    assert_same_gradients(gemm.matmul(a, b, c=c, bias=bias), a @ b + c + bias, [inputs[trained]])


def test_a_c_that_is_not_read_has_a_gradient_of_zero():
    a, b, c = leaves((3, 4), (4, 2), (3, 2))
    gemm.matmul(a, b, c=c, beta=0).backward(torch.full((3, 2), torch.inf, dtype=torch.float64))
    assert not c.grad.any()


@pytest.mark.parametrize(("of_a", "of_b"), [((), (1,)), ((5,), (6,)), ((2, 5, 1), (1, 6))], ids=str)
def test_scales_have_gradients(of_a, of_b):
    inputs = a, b, scale_a, scale_b = leaves((2, 5, 7), (7, 6), of_a, of_b, dtype=torch.float32)
    by_row = scale_a[:, None] if scale_a.ndim == 1 else scale_a
    got = gemm.matmul(a, b, scale_a=scale_a, scale_b=scale_b, activation="silu")
    assert_same_gradients(got, functional.silu((a * by_row) @ (b * scale_b)), inputs, atol=1e-4, rtol=1e-4)


def test_the_block_scales_of_fp8_operands_have_gradients():
    a, b = (x.detach().to(torch.float8_e4m3fn) for x in leaves((3, 7), (7, 5)))
    scales = of_a, of_b = leaves((3, 2), (2, 3), dtype=torch.float32)
    got = gemm.matmul(
        a, b, scale_a=gemm.Scale(of_a, (1, 4)), scale_b=gemm.Scale(of_b, (4, 2)), out_dtype="fp32"
    )
    left = a.float() * torch.kron(of_a, torch.ones(1, 4))[:, :7]
    right = b.float() * torch.kron(of_b, torch.ones(4, 2))[:7, :5]
    assert_same_gradients(got, left @ right, scales)


@pytest.mark.parametrize("out_dtype", [torch.bfloat16, torch.float32])
def test_each_gradient_has_its_own_arguments_type(out_dtype):
    inputs = x, weight, bias = [
        *leaves((300, 8), (4, 8), dtype=torch.bfloat16),
        *leaves(4, dtype=torch.float32),
    ]
    got = gemm.matmul(x, weight.T, bias=bias, out_dtype=out_dtype)
    assert_same_gradients(got, x.double() @ weight.double().T + bias.double(), inputs)


def test_a_weights_gradient_lies_as_the_weight_does():
    x, weight = leaves((3, 4), (2, 4))
    (gradient,) = torch.autograd.grad(gemm.matmul(x, weight.T).sum(), weight)
    assert gradient.is_contiguous()


def test_the_result_may_be_changed_in_place_and_a_saved_input_may_not():
    a, b = leaves((3, 4), (4, 2))
    assert_same_gradients(gemm.matmul(a, b).mul_(2), 2 * a @ b, [a, b])
    loss = gemm.matmul(changed := a * 1, b).sum()
    changed.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_checkpointing_recomputes_it():
    a, b = leaves((3, 4), (4, 2))
    got = torch.utils.checkpoint.checkpoint(gemm.matmul, a, b, activation="gelu", use_reentrant=False)
    assert_same_gradients(got, functional.gelu(a @ b), [a, b])


@pytest.mark.parametrize("name", ["a", "b", "c", "bias", "out"])
def test_a_gradient_through_out_or_a_plan_is_refused(name):
    call = {key: torch.ones(2, 2) for key in ("a", "b", "c", "out")} | {"bias": torch.ones(2)}
    plan = gemm.plan(**call)
    call[name] = torch.nn.Parameter(call[name])
    with torch.no_grad():
        assert (gemm.matmul(**call) == 4).all()
    with pytest.raises(gemm.Unsupported, match="out= has no gradient"):
        gemm.matmul(**call)
    with pytest.raises(gemm.Unsupported, match=f"{name}: it needs a gradient"):
        plan(**call)


@pytest.mark.parametrize(
    ("shapes", "activation"),
    [
        ([(6, 3), (3, 3, 4), (3, 4)], "swiglu"),
        ([(6, 3), (3, 3, 2), (2,)], "relu"),
        ([(6, 3), (3, 3, 2)], None),
        ([(2, 6), (6, 3)], None),
    ],
)
@pytest.mark.parametrize("is_turned", [False, True])
def test_grouped_products_have_first_and_second_gradients(shapes, activation, is_turned):
    def product(a, b, bias=None):
        b = b.mT.contiguous().mT if is_turned else b
        return gemm.grouped_matmul(a, b, [2, 2, 5], bias=bias, alpha=0.5, activation=activation)

    assert torch.autograd.gradcheck(product, leaves(*shapes), fast_mode=True)
    assert torch.autograd.gradgradcheck(product, leaves(*shapes), fast_mode=True)


def test_an_empty_group_has_no_gradient_and_spare_rows_give_none():
    a, b, bias = leaves((6, 3), (3, 3, 2), (3, 2))
    a.data[5] = torch.nan
    upstream = torch.ones(6, 2, dtype=a.dtype).index_fill(0, torch.tensor(5), torch.nan)
    gemm.grouped_matmul(a, b, [2, 2, 5], bias=bias).backward(upstream)
    assert bias.grad.tolist() == [[2, 2], [0, 0], [3, 3]]
    assert not b.grad[1].any()
    assert not a.grad[5].any()
    assert b.grad.isfinite().all()


def test_the_other_gradients_that_it_lacks_are_refused():
    a, b = leaves((2, 2), (2, 2))
    with pytest.raises(gemm.Unsupported, match="grouped_matmul has no gradient"):
        gemm.grouped_matmul(a, b[None], torch.tensor([2]), scale_a=torch.ones(2))
    with pytest.raises(gemm.InvalidInput, match="alpha must be a real number"):
        gemm.matmul(a, b, alpha=a[0, 0])
    a, b = a.detach(), b.detach()
    with forward_ad.dual_level(), pytest.raises(gemm.Unsupported, match="b: gemm has no forward-mode"):
        gemm.matmul(a, forward_ad.make_dual(b, a.clone()))
    for transform in (torch.func.grad, torch.func.vmap, torch.func.jacfwd):
        with pytest.raises(gemm.Unsupported, match=r"torch\.func"):
            transform(lambda x: gemm.matmul(x, b).sum())(a)


def test_autocast_lowers_the_operands_as_it_does_for_linear():
    inputs = x, weight, bias = leaves((5, 8), (4, 8), (4,), dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        got = gemm.matmul(x, weight.T, bias=bias)
        with torch.no_grad():
            assert torch.equal(gemm.matmul(x.detach(), weight.T, bias=bias), got)
        assert gemm.matmul(x.double(), weight.double().T).dtype == torch.float64
    assert got.dtype == torch.bfloat16
    want = x.bfloat16().float() @ weight.bfloat16().float().T + bias
    assert torch.equal(got, want.bfloat16())
    assert_same_gradients(got, want.bfloat16(), inputs)
    assert gemm.matmul(x.detach(), weight.detach().T).dtype == torch.float32


@pytest.mark.slow
def test_a_named_backend_without_fp32_still_gives_the_gradients_of_a_wide_output():
    a, b = (torch.ones(8, 8, dtype=torch.bfloat16, requires_grad=True) for _ in "ab")
    gemm.matmul(a, b, out_dtype="fp32", backend="sm90", device="emulator").sum().backward()
    assert a.grad.unique().tolist() == b.grad.unique().tolist() == [8]


@pytest.mark.parametrize("shapes", [((2, 3, 4), (4, 2), (2,)), ((4,), (2, 4, 3), (3,))], ids=str)
def test_batched_gradients_are_pytorchs_unless_a_promise_rules_that_out(shapes):
    def jacobian(vectorize, **options):
        def fused(a, b, bias):
            return gemm.matmul(a, b, bias=bias, alpha=0.5, activation="gelu", **options)

        return torch.autograd.functional.jacobian(fused, tuple(leaves(*shapes)), vectorize=vectorize)

    torch.testing.assert_close(jacobian(True), jacobian(False))
    with pytest.raises(gemm.Unsupported, match=r"a gradient is batched.*batch_invariant"):
        jacobian(True, batch_invariant=True)


@pytest.mark.parametrize("activation", [None, "relu", "silu"])
@pytest.mark.parametrize("part", [slice(None), slice(1, None)], ids=["whole", "view"])
def test_a_gradient_may_be_a_zero_tensor_with_no_memory(activation, part):
    inputs = x, bias = leaves((4, 4), (4,))
    d = gemm.matmul(x, x, bias=bias, activation=activation)
    torch.cat([x.detach()[: part.start or 0], d]).sgn().sum().backward()
    assert [y.grad.count_nonzero() for y in inputs] == [0, 0]


@pytest.mark.parametrize("name", ["a", "b", "bias", "scale_b"])
@pytest.mark.parametrize("kept", [0, 8])
def test_a_saved_tensor_whose_storage_shrank_is_refused(name, kept):
    names, shapes = ("a", "b", "bias", "scale_b"), ((4, 4), (4, 4), (4,), (4,))
    call = dict(zip(names, leaves(*shapes, dtype=torch.float32), strict=True))
    loss = gemm.matmul(**call, activation="gelu").sum()
    call[name].untyped_storage().resize_(kept)
    with pytest.raises(gemm.InvalidInput, match=f"{name}, which was saved.*no memory"):
        loss.backward()


def test_the_gradient_of_c_is_scaled_before_it_is_rounded():
    a, b = torch.ones(1 << 17, 1).half(), torch.ones(1, 1).half()
    (c,) = leaves((), dtype=torch.float16)
    gemm.matmul(a, b, c=c, beta=2**-10).sum().backward()
    assert c.grad == 128


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_an_activation_whose_argument_is_beyond_fp16_has_a_slope(activation):
    a, b = torch.full((1, 1), -300.0).half().requires_grad_(), torch.full((1, 1), 300.0).half()
    d = gemm.matmul(a, b, activation=activation)
    d.backward()
    assert (d.item(), a.grad.item()) == (0, 0)


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_derived_gradient_is_that_of_the_unfused_expression(dtype, compiles):
    def layer(a, b):
        return gemm.matmul(a, b, activation="relu2")

    a, b = leaves((6, 1), (1, 5), dtype=dtype)
    got = (torch.compile(layer, fullgraph=True, backend="aot_eager") if compiles else layer)(a, b)
    assert_same_gradients(got, (a @ b).relu().square(), [a, b])


def test_a_slope_that_overflows_fp16_is_not_cut_short():
    a, b = torch.full((1, 1), 300.0).half().requires_grad_(), torch.full((1, 1), 300.0).half()
    gemm.matmul(a, b, activation="relu2").backward(torch.full((1, 1), 2.0**-14).half())
    assert a.grad.isinf()


@pytest.mark.parametrize("name", ["c", "bias"])
def test_autocast_never_rounds_an_addend(name):
    a, b, addend = torch.ones(1, 1), -torch.ones(1, 1), torch.tensor([1 + 2**-10])
    with torch.autocast("cpu", torch.bfloat16):
        assert gemm.matmul(a, b, **{name: addend.half()}) == 2**-10
        for dtype in (torch.float64, torch.complex64):
            with pytest.raises(gemm.InvalidInput, match=name):
                gemm.matmul(a, b, **{name: addend.to(dtype)})
