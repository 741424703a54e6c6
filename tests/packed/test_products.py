"""Products with packed factors: on `reference`, under PyTorch, and on a backend with an order of its own."""

import pickle
from dataclasses import replace

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch
from torch._functorch import config as functorch_config
from torch.utils.flop_counter import FlopCounterMode

import gemm
import gemm.torch
from gemm import DType
from gemm.codec.planes import join, split
from gemm.contract import Capabilities, Packing, PlaneOrder
from gemm.runtime.call import Call
from gemm.runtime.plans import multiply
from gemm.runtime.tuning import spec_key
from gemm.verification import Expectation
from gemm_reference import Reference

BF16 = ml_dtypes.bfloat16
FORMATS = ["int4", "fp8", "mxfp8", "mxfp4", "nvfp4"]
each_format = pytest.mark.parametrize("format", FORMATS)


def normal(*shape, dtype=BF16):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def tensor(*shape, dtype=torch.bfloat16):
    return torch.from_numpy(normal(*shape, dtype=np.float32)).to(dtype)


def wide(x):
    return (x.dequantize() if isinstance(x, gemm.Packed) else x).astype(np.float64)


def assert_is_product(d, a, b, **options):
    np.testing.assert_allclose(d, wide(a) @ wide(b), atol=1e-4, rtol=1e-5)
    assert gemm.verify(d, a, b, **options)


@each_format
@pytest.mark.parametrize("dtype", [np.float16, BF16, np.float32])
def test_the_product_is_that_of_the_dequantised_values(format, dtype):
    x, w = normal(5, 161, dtype=dtype), gemm.pack(normal(131, 161), format)
    for _ in range(2):
        assert_is_product(gemm.matmul(x, w.T, out_dtype="fp32"), x, w.T)
    assert_is_product(gemm.matmul(w, x.T, out_dtype="fp32"), w, x.T)
    assert gemm.matmul(x, w.T).dtype == gemm.matmul(w, x.T).dtype == dtype


@each_format
@pytest.mark.parametrize("other", FORMATS)
def test_both_factors_may_be_packed(format, other):
    x, w = gemm.pack(normal(2, 3, 161), other), gemm.pack(normal(7, 161), format)
    assert_is_product(gemm.matmul(x, w.T, out_dtype="fp32"), x, w.T, bound="tight")
    assert gemm.matmul(x, w.T).dtype == BF16


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((40,), (6, 40)),
        ((2, 3, 40), (6, 40)),
        ((3, 40), (2, 6, 40)),
        ((4, 1, 3, 40), (2, 1, 40)),
        ((0, 8), (2, 8)),
        ((3, 0), (2, 0)),
        ((3, 8), (0, 8)),
    ],
)
def test_shapes_follow_numpy(a, b):
    x, w = normal(*a), gemm.pack(normal(*b), "nvfp4")
    assert_is_product(gemm.matmul(x, w.T, out_dtype="fp32"), x, w.T)


@pytest.mark.parametrize("activation", ["gelu", "swiglu"])
def test_the_epilogue_applies(activation):
    x, w = normal(5, 70, dtype=np.float32), gemm.pack(normal(12, 70), "int4", zero_points=True)
    terms = {"c": normal(5, 12, dtype=np.float32), "bias": normal(12, dtype=np.float32), "alpha": 0.3}
    terms |= {"scale_a": normal(5, dtype=np.float32), "scale_b": 2.0, "activation": activation}
    expected = gemm.matmul(x, w.dequantize().T, **terms)
    assert np.array_equal(gemm.matmul(x, w.T, out=np.empty_like(expected, order="F"), **terms), expected)
    assert gemm.verify(expected, x, w.T, **terms)


def test_a_gates_halves_may_be_packed_apart():
    x, (gate, up) = normal(5, 70), (gemm.pack(half, "nvfp4") for half in normal(2, 6, 70))
    stacked = np.concatenate([gate.dequantize(), up.dequantize()])
    d = multiply(Call(x, gate.T, activation="swiglu", out_dtype="fp32", gate={"b_up": up.T}))
    np.testing.assert_allclose(d, gemm.matmul(np.float32(x), stacked.T, activation="swiglu"), atol=1e-4)
    for b, other in [(gate.T, gemm.pack(normal(6, 70), "mxfp4").T), (normal(70, 6), up.T)]:
        with pytest.raises(gemm.InvalidInput):
            multiply(Call(x, b, activation="swiglu", gate={"b_up": other}))


@each_format
@pytest.mark.parametrize("packs_a", [False, True])
def test_experts(format, packs_a):
    x, w, ends = normal(9, 50), gemm.pack(normal(3, 6, 50), format), [2, 2, 7]
    x = gemm.pack(x, format) if packs_a else x
    d = gemm.grouped_matmul(x, w.T, ends, out_dtype="fp32")
    expected = [wide(x)[:2] @ wide(w)[0].T, wide(x)[2:7] @ wide(w)[2].T, np.zeros((2, 6))]
    np.testing.assert_allclose(d, np.concatenate(expected), atol=1e-4)
    assert gemm.verify(d, x, w.T, offsets=ends)
    assert not gemm.verify(d, x, w.T, offsets=[2, 3, 7])


def test_weights_of_one_size_in_bytes_are_told_apart():
    x = normal(3, 32)
    weights = [gemm.pack(normal(n, 32), "int4", group_size=size) for n in (4, 5) for size in (32, 64)]
    weights.append(gemm.pack(normal(4, 32), "mxfp4"))
    assert weights[0].nbytes == weights[-1].nbytes
    for w in weights * 2:
        assert_is_product(gemm.matmul(x, w.T, out_dtype="fp32"), x, w.T)
    assert len({spec_key(gemm.plan(x, w.T).spec) for w in weights}) == len(weights)


def test_a_plan_takes_other_weights_of_its_own_format_alone():
    x, (w, other) = normal(3, 32), (gemm.pack(each, "int4") for each in normal(2, 4, 32))
    plan = gemm.plan(x, w.T, out_dtype="fp32")
    assert_is_product(plan(x, other.T), x, other.T)
    with pytest.raises(gemm.InvalidInput, match="its b is int4:bf16:1x128, not int4:bf16:1x32"):
        plan(x, gemm.pack(normal(4, 32), "int4", group_size=32).T)
    assert gemm.warm(x, w.T) == gemm.warm(gemm.pack(x, "fp8"), w.T) == [plan.kernel]


def test_verify_accepts_exact_weights_and_weights_rounded_once_and_nothing_coarser():
    x, w = normal(8, 4096), gemm.pack(normal(16, 4096), "int4")
    values, expectation = w.dequantize(), Expectation(x, w.T)
    cut = (values.view(np.uint32) & 0xFFFF0000).view(np.float32)
    lost = values.copy()
    lost[:, -8:] = 0
    for weights, is_right in [(values, True), (values.astype(BF16), True), (lost, False)]:
        d = np.float32(wide(x) @ wide(weights).T)
        assert gemm.verify(d, x, w.T).ok == expectation.check(d).ok == is_right
    assert not gemm.verify(np.float32(wide(x) @ wide(cut).T), x, w.T)


W = gemm.pack(normal(8, 8), "mxfp4")


@pytest.mark.parametrize(
    ("a", "b", "options", "message"),
    [
        (normal(8, 8), W, {}, "must run along K; pack b as"),
        (W.T, normal(8, 8), {}, "pass a without .T"),
        (normal(8, 9), W.T, {}, "a has 9 columns and b has 8 rows"),
        (normal(8, 8, dtype=np.float64), W.T, {}, "must be one of fp16, bf16, fp32"),
        (normal(8, 8), W.T, {"scale_b": np.ones(8, np.float32)}, "has its own scales"),
        (normal(8, 8), W.T, {"scale_a": gemm.Scale(np.ones((8, 1), np.float32), (1, 8))}, "has no blocks"),
        (normal(8, 8), W.T, {"precision": "fast"}, "for FP8 inputs"),
        (normal(8, 8), W.T, {"bias": W}, "not Packed"),
        (normal(8, 8), gemm.Packed(W.data[:-1], W.packing).T, {}, "has 144 bytes"),
        (W.data.reshape(9, 16), np.ones((16, 1), np.uint8), {}, "uint8 is not an input type"),
    ],
)
def test_bad_calls_are_refused_by_matmul_and_by_verify(a, b, options, message):
    with pytest.raises(gemm.InvalidInput, match=message):
        gemm.matmul(a, b, **options)
    with pytest.raises(gemm.InvalidInput, match=message):
        gemm.verify(normal(8, 8), a, b, **options)


def test_out_may_not_overlap_a_packed_matrix():
    w = W.to("cpu")
    with pytest.raises(gemm.Unsupported, match="out overlaps b"):
        gemm.matmul(tensor(1, 8), w.T, out=w.data[-16:].view(torch.bfloat16)[None])


class Tiled(Reference):
    """It takes a few formats, one matrix at a time, in an order of its own."""

    name = "tiled"
    capabilities = Capabilities({DType.bf16: [DType.fp32]}, frozenset({"bias"}), packed=[("bf16", "int4")])

    def __init__(self):
        self.addresses = []

    def plane_orders(self, packing, device):
        return {"codes": PlaneOrder((2, 8), (4, 2), (3, 0, 2, 5, 1, 4))}

    def build(self, spec, config, device):
        assert dict(spec.b.packing.orders) == self.plane_orders(None, None)
        kernel = super().build(spec, config, device)

        def run(operands, stream):
            self.addresses.append(operands.b)
            kernel.run(operands, stream)

        return replace(kernel, run=run)


def test_the_core_refuses_what_a_backend_has_not_declared():
    x, w = normal(8, 8), gemm.pack(normal(8, 8), "int4")
    planes = split(w.data, w.packing) | {"permutation": np.arange(8, dtype=np.int32)[None]}
    packing = Packing(w.packing.format._replace(permuted=True), 8, 8)
    for b, message in [
        (W, r"tiled does not multiply bf16 by mxfp4 \(only bf16 by int4\); backend .*reference does"),
        (gemm.pack(x, "int4", zero_points=True), "does not support zero_points"),
        (gemm.Packed(join(planes, packing), packing), "does not support permuted"),
    ]:
        with pytest.raises(gemm.Unsupported, match=message):
            gemm.matmul(x, b.T, backend=Tiled(), out_dtype="fp32")
    with pytest.raises(gemm.Unsupported, match="cublas does not multiply packed matrices"):
        gemm.matmul(x, w.T, backend="cublas")


def test_a_backend_gets_its_own_order_whatever_order_the_weight_has():
    x, w, backend = normal(3, 50), gemm.pack(normal(2, 5, 50), "int4"), Tiled()
    options = {"backend": backend, "out_dtype": "fp32"}
    for _ in range(2):
        assert_is_product(gemm.matmul(x, w.T, **options), x, w.T)
    assert_is_product(gemm.matmul(w, x.T, **options), w, x.T)
    assert_is_product(gemm.plan(x, w.T, **options)(x, w.T), x, w.T)

    own, x = w.to("cpu", backend=backend), tensor(3, 50)
    expected = gemm.matmul(x, own.T, out_dtype="fp32")  # on `reference`, which reads the public order
    assert own.packing.orders
    assert torch.equal(gemm.plan(x, w.to("cpu").T, **options)(x, own.T), expected)
    assert backend.addresses[-2:] == [own.data[0].data_ptr(), own.data[1].data_ptr()]
    assert not pickle.loads(pickle.dumps(own)).packing.orders


def test_a_weight_takes_the_best_backends_order_as_it_arrives(monkeypatch):
    monkeypatch.setattr("gemm.runtime.dispatch.automatic_backends", lambda device: [Tiled()])
    w = gemm.pack(tensor(5, 50), "int4")
    assert w.packing.orders
    assert pickle.loads(pickle.dumps(w)).packing == w.numpy().to("cpu").packing == w.packing
    assert not gemm.pack(tensor(5, 50), "fp8").packing.orders


def test_a_weight_in_numpy_follows_the_other_factor_once():
    w, backend = gemm.pack(normal(5, 50), "int4"), Tiled()
    expected = gemm.matmul(normal(3, 50), w.T, out_dtype="fp32")
    with torch.inference_mode():
        gemm.matmul(tensor(3, 50), w.T, backend=backend, out_dtype="fp32")
    x = tensor(3, 50).requires_grad_()
    assert np.array_equal(gemm.torch.linear(x, w, backend=backend, out_dtype="fp32").detach(), expected)
    assert backend.addresses[0] == backend.addresses[1]
    assert np.array_equal(gemm.matmul(jnp.asarray(normal(3, 50)), w.T, out_dtype="fp32"), expected)


def layer(x, w, bias, activation):
    return gemm.torch.linear(x, w, bias, activation=activation)


@pytest.mark.parametrize("activation", [None, "gelu", "swiglu"])
@pytest.mark.parametrize("compiler", [None, "aot_eager", "inductor"])
@pytest.mark.slow_unless(lambda compiler: compiler is None)
def test_activations_get_gradients_and_no_dense_weight_is_kept(activation, compiler):
    torch.compiler.reset()
    run = torch.compile(layer, backend=compiler, fullgraph=True) if compiler else layer
    for rows, format in [(3, "nvfp4"), (4, "int4")][: 1 + (activation is None)]:
        w, saved = gemm.pack(tensor(30, 70), format), []
        x, bias = (tensor(*shape, dtype=torch.float32).requires_grad_() for shape in [(rows, 70), (30,)])
        with torch.autograd.graph.saved_tensors_hooks(lambda x, to=saved: to.append(x) or x, lambda x: x):
            found = run(x, w, bias, activation)
        expected = layer(x, w.dequantize(), bias, activation)
        torch.testing.assert_close(found, expected)
        upstream = tensor(*found.shape, dtype=torch.float32)
        torch.testing.assert_close(*(torch.autograd.grad(y, (x, bias), upstream) for y in (found, expected)))
        assert max(x.nbytes for x in saved) <= w.nbytes


@pytest.mark.slow
@functorch_config.patch(enable_autograd_cache=False)  # whose key leaves out the backward pass
def test_inductor_gives_the_gradient_by_a_weight_whose_last_block_is_partial():
    torch.compiler.reset()
    w, x = gemm.pack(tensor(140, 300), "mxfp4"), tensor(3, 300, dtype=torch.float32).requires_grad_()
    torch.compile(lambda x: gemm.matmul(x, w.T), fullgraph=True)(x).sum().backward()
    torch.testing.assert_close(x.grad, w.dequantize().sum(0).expand(3, 300), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("bias_shape", [(3, 6), (6,)])
@pytest.mark.parametrize("activation", [None, "relu", "swiglu"])
def test_the_activations_of_packed_experts_get_gradients(activation, bias_shape):
    w, ends = gemm.pack(tensor(3, 6, 40), "mxfp4"), [2, 2, 7]
    x, bias = (tensor(*shape, dtype=torch.float32).requires_grad_() for shape in [(9, 40), bias_shape])
    options = {"activation": activation, "alpha": 0.5}
    found = gemm.grouped_matmul(x, w.T, ends, bias=bias, **options)
    parts = [
        gemm.matmul(x[rows], w.dequantize()[group].T, bias=bias.expand(3, 6)[group], **options)
        for group, rows in [(0, slice(0, 2)), (2, slice(2, 7))]
    ]
    upstream = tensor(*found.shape, dtype=torch.float32)
    expected = torch.autograd.grad(torch.cat(parts), (x, bias), upstream[:7])
    torch.testing.assert_close(torch.autograd.grad(found, (x, bias), upstream), expected)
    with pytest.raises(gemm.Unsupported, match="no gradient"):
        gemm.grouped_matmul(x, w.T, ends, scale_a=torch.ones(9))


def test_the_dense_factor_gets_a_gradient_on_either_side():
    w, x = gemm.pack(tensor(6, 40), "mxfp4"), tensor(40, 3).requires_grad_()
    gemm.matmul(w, x).sum().backward()
    torch.testing.assert_close(x.grad, w.dequantize().sum(0)[:, None].expand(40, 3).bfloat16())


@pytest.mark.slow
def test_a_compiler_sees_experts_and_activations_that_are_packed_on_the_way():
    def experts(x, w, ends):
        return gemm.grouped_matmul(gemm.pack(x, "nvfp4"), w.T, ends)

    arguments = tensor(5, 40), gemm.pack(tensor(2, 6, 40), "nvfp4"), torch.tensor([2, 5])
    assert torch.equal(
        torch.compile(experts, backend="aot_eager", fullgraph=True)(*arguments), experts(*arguments)
    )


@pytest.mark.slow
def test_a_compiler_holds_a_list_of_offsets_to_the_rows_of_a_packed_factor():
    x, w = gemm.pack(tensor(5, 40), "nvfp4"), gemm.pack(tensor(2, 6, 40), "nvfp4")
    compiled = torch.compile(lambda ends: gemm.grouped_matmul(x, w.T, ends), backend="eager", fullgraph=True)
    assert torch.equal(compiled([2, 5]), gemm.grouped_matmul(x, w.T, [2, 5]))
    with pytest.raises(Exception, match="from 0 to M"):
        compiled([2, 6])


def test_groups_along_k_refuse_a_packed_factor_and_not_its_offsets():
    with pytest.raises(gemm.InvalidInput, match="takes no packed factor"):
        gemm.grouped_matmul(gemm.pack(tensor(5, 40), "nvfp4"), tensor(40, 6), [20, 40])


def test_a_compiler_asks_for_a_weight_that_is_a_tensor():
    with pytest.raises(Exception, match=r"with \.to\(device\)"):
        torch.compile(lambda x: gemm.matmul(x, W.T), backend="eager", fullgraph=True)(tensor(2, 8))


def test_autocast_and_the_flop_counter():
    x, w = tensor(3, 40, dtype=torch.float32), gemm.pack(tensor(6, 40), "int4")
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(gemm.matmul(x, w.T), gemm.matmul(x.bfloat16(), w.T))
        assert gemm.matmul(w, x.T).dtype == torch.bfloat16
        assert gemm.warm(x, w.T, bias=tensor(6))
    with FlopCounterMode(display=False) as counter:
        gemm.matmul(x.requires_grad_(), w.T)
    assert counter.get_total_flops() == 2 * 3 * 6 * 40


@pytest.mark.gpu
def test_a_gpu_takes_bf16_beside_a_packed_matrix_and_refuses_fp32():
    for w in (W, W.to("cuda")):
        x = tensor(2, 8).cuda()
        assert gemm.verify(gemm.matmul(x, w.T), x, w.T)
        with pytest.raises(gemm.Unsupported, match="sm90 does not multiply fp32 by"):
            gemm.matmul(x.float(), w.T)
