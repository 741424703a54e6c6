"""In `gemm.torch.linear`, the weight's scale follows the weight as that is passed."""

import pytest

import gemm

torch = pytest.importorskip("torch")


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def spread(scale, block, shape):
    return torch.kron(scale.contiguous(), torch.ones(block))[: shape[0], : shape[1]]


@pytest.mark.parametrize("block", [(128, 128), (1, 128), (128, 1)], ids=str)
@pytest.mark.parametrize("shape", [(256, 256), (384, 200)], ids=str)
def test_a_quantized_weight_is_restored_by_its_own_scales(shape, block):
    weight = random(*shape)
    weight[:128, 128:] *= 30
    (a, scale_a), (b, scale_b) = gemm.quantize(random(5, shape[1])), gemm.quantize(weight, block)
    got = gemm.torch.linear(a, b, scale_a=scale_a, scale_b=scale_b, out_dtype="fp32")
    left = a.float() * spread(scale_a.array, (1, 128), a.shape)
    right = b.float() * spread(scale_b.array, block, shape)
    torch.testing.assert_close(got, left @ right.T, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize(
    ("k", "shape"),
    [(4, (4,)), (4, (4, 1)), (4, (2, 4, 1)), (6, (4,)), (6, (4, 1)), (6, (1, 4)), (1, (1, 4))],
    ids=str,
)
def test_each_output_may_have_a_scale(k, shape):
    x, weight, scale = random(2, 3, k), random(4, k), random(*shape)
    want = x @ weight.T * scale.reshape(-1, 1, 4)
    torch.testing.assert_close(gemm.torch.linear(x, weight, scale_b=scale), want)


@pytest.mark.parametrize(
    ("n", "scale", "message"),
    [
        (4, torch.ones(1, 4), r"runs along K.*\(4,\) or \(4, 1\)"),
        (6, torch.ones(1, 4), r"runs along K.*\(6,\) or \(6, 1\)"),
        (6, gemm.Scale(torch.ones(2, 3), (2, 2)), r"over a weight of \(6, 4\) need \(3, 2\)"),
    ],
)
def test_a_scale_that_lies_the_other_way_is_refused(n, scale, message):
    with pytest.raises(gemm.InvalidInput, match=message):
        gemm.torch.linear(torch.ones(3, 4), torch.ones(n, 4), scale_b=scale)


@pytest.mark.parametrize("compiles", [False, True])
def test_the_scales_of_a_square_weight_have_gradients(compiles):
    def layers(x, weight, in_blocks, by_output):
        hidden = gemm.torch.linear(x, weight, scale_b=gemm.Scale(in_blocks, (2, 3)))
        return gemm.torch.linear(hidden, weight, scale_b=by_output)

    inputs = [random(*shape).requires_grad_() for shape in ((3, 4), (4, 4), (2, 2), (4, 1))]
    x, weight, in_blocks, by_output = inputs
    got = (torch.compile(layers, fullgraph=True, backend="aot_eager") if compiles else layers)(*inputs)
    want = x @ (weight * spread(in_blocks, (2, 3), (4, 4))).T @ (weight * by_output).T
    torch.testing.assert_close(got, want)
    gradients = (torch.autograd.grad(y.sum(), inputs) for y in (got, want))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float8_e8m0fnu"])
@pytest.mark.slow_unless(lambda dtype, compiles: not compiles or dtype == "bfloat16")
def test_a_narrow_scale_gives_what_its_fp32_copy_does(dtype, compiles):
    def layer(x, weight, scale):
        return gemm.torch.linear(x, weight, scale_b=gemm.Scale(scale, (2, 2)))

    x, weight = random(3, 4).requires_grad_(), random(4, 4)
    wide = torch.tensor([[1.0, 2.0], [0.25, 8.0]], requires_grad=True)
    narrow = wide.detach().to(getattr(torch, dtype)).requires_grad_(dtype != "float8_e8m0fnu")
    got = (torch.compile(layer, fullgraph=True, backend="aot_eager") if compiles else layer)(
        x, weight, narrow
    )
    want = layer(x, weight, wide)
    assert torch.equal(got, want)
    for y in (got, want):
        y.sum().backward()
    torch.testing.assert_close(x.grad, 2 * (weight * spread(wide, (2, 2), (4, 4))).sum(0).expand(3, 4))
    assert not narrow.requires_grad or torch.equal(narrow.grad, wide.grad.to(narrow.dtype))


@pytest.mark.parametrize("compiles", [False, True])
def test_numbers_whose_product_is_beyond_fp32_scale_the_result_and_the_gradients(compiles):
    def layer(x, weight):
        return gemm.torch.linear(x, weight, scale_a=2.0**-80, scale_b=2.0**-80)

    x, weight = (torch.full((1, 1), 2.0**60, requires_grad=True) for _ in range(2))
    d = (torch.compile(layer, fullgraph=True, backend="aot_eager") if compiles else layer)(x, weight)
    d.backward()
    assert (d.item(), x.grad.item(), weight.grad.item()) == (2.0**-40, 2.0**-100, 2.0**-100)


@pytest.mark.slow
def test_a_number_may_change_between_compiled_calls():
    x = torch.ones(1, 1)
    scaled = torch.compile(lambda s: gemm.matmul(x, x, scale_a=s, scale_b=s), fullgraph=True, backend="eager")
    scales = [2.0, 3.0, 0.0, 2.0**-70, 5.0]
    assert [scaled(scale).item() for scale in scales] == [scale**2 for scale in scales]
