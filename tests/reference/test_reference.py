import itertools
import tracemalloc

import numpy as np
import pytest

import gemm
from gemm.epilogue import ACTIVATIONS
from gemm.verification import PATTERNS, exact_operands, normal
from gemm_reference import Reference

pytestmark = pytest.mark.filterwarnings("error")

TYPES = [(dtype, out) for dtype, outs in Reference.capabilities.dtypes.items() for out in outs]


@pytest.mark.parametrize(("dtype", "out"), TYPES, ids=str)
def test_every_type_is_exact_on_exact_data_in_every_layout(dtype, out):
    for pattern, layout in itertools.product(PATTERNS, ("rr", "rc", "cr", "cc")):
        a, b = exact_operands(pattern, 9, 7, 300, dtype, out_dtype=out, layout=layout, batch=(2,))
        d = gemm.matmul(a, b, out_dtype=out, backend="reference")
        assert d.dtype == out.numpy
        assert gemm.verify(d, a, b, bound="exact"), (pattern, layout)


@pytest.mark.parametrize(("dtype", "out"), [pair for pair in TYPES if not pair[1].is_integer], ids=str)
def test_every_epilogue_and_scale_meets_the_tight_bound(dtype, out):
    a, b = normal((2, 9, 70), dtype), normal((70, 11), dtype, seed=1)
    scales = [
        {},
        {"scale_a": normal((9,), "fp32"), "scale_b": normal((3, 1, 1, 11), "fp32")[0]},
        {"scale_a": normal((), "fp32"), "scale_b": gemm.Scale(normal((3, 3), "fp32"), (32, 4))},
        {"scale_a": gemm.Scale(normal((2, 9, 3), "fp32"), (1, 32))},
    ]
    addends = {"c": normal((9, 11), out, seed=2), "beta": -0.7, "bias": normal((11,), "fp32", seed=3)}
    for scale, activation in itertools.product(scales, (None, *ACTIVATIONS)):
        call = {"alpha": 0.1, "activation": activation, "out_dtype": out, **scale, **addends}
        verdict = gemm.verify(gemm.matmul(a, b, **call), a, b, **call, bound="tight")
        assert verdict, str(verdict)


def test_fp64_is_rounded_to_bf16_once():
    d = gemm.matmul(np.array([1, 2**-8, 2**-40]), np.ones(3), out_dtype="bf16")
    assert float(d) == 1 + 2**-7


def test_the_product_is_not_rounded_before_the_epilogue():
    a, b = np.array([[2048, 1]], np.float16), np.ones((2, 1), np.float16)
    assert gemm.matmul(a, b, bias=np.array([-2048], np.float16)).item() == 1


@pytest.mark.parametrize(("value", "k", "want"), [(127, 133_001, 2_145_173_129), (-128, 131_072, 2**31)])
def test_int8_is_exact_at_any_k(value, k, want):
    a = np.full(k, value, np.int8)
    assert gemm.matmul(a, a, out_dtype="int64").item() == want


def test_overflow_and_nan_are_results_and_raise_no_warning():
    a = np.array([[60000, 60000], [np.inf, -np.inf], [-60000, -60000]], np.float16)
    with np.errstate(all="raise"):
        d = gemm.matmul(a, np.ones((2, 1), np.float16), activation="silu")
    assert np.array_equal(d.ravel(), [np.inf, np.nan, 0], equal_nan=True)


def test_a_matrix_that_a_batch_shares_is_converted_once():
    a, b = np.ones((256, 512), np.float16), np.ones((200, 512, 1), np.float16)
    gemm.matmul(a, b)
    tracemalloc.start()
    d = gemm.matmul(a, b)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (d == 512).all()
    assert peak < 200 * a.nbytes / 10


def test_each_declared_variant_is_reached():
    for variant in Reference.variants:
        a = np.ones((2, 2), variant.dtype.numpy)
        assert gemm.plan(a, a).variants == {variant.name}


def test_a_batch_invariant_sum_goes_in_the_order_of_k():
    terms = np.array([2**24, *[1] * 62, -(2**24), 3], np.float32)  # in any other order, some ones survive
    assert gemm.matmul(terms, np.ones_like(terms), batch_invariant=True) == 3


@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
@pytest.mark.parametrize(("value", "scale"), [(2.0**-80, 2.0**60), (2.0**70, 2.0**-60), (2.0**66, 2.0**-8)])
def test_scales_give_the_same_as_numbers_and_as_arrays(dtype, value, scale):
    a = np.full((2, 8), value, gemm.DType.parse(dtype).numpy)
    for given in (scale, np.float32([scale])):
        assert (gemm.matmul(a, a.T, scale_a=given, scale_b=given) == 8 * (value * scale) ** 2).all()


def test_an_epilogue_reaches_every_row_of_a_tall_result_that_overwrites_c():
    a, b, bias = normal((2, 700, 4), "fp32"), normal((4, 130), "fp32", seed=1), normal((130,), "fp32", seed=2)
    c = normal((2, 700, 130), "fp32", seed=3)
    options, out = {"alpha": 0.5, "beta": 2, "bias": bias, "activation": "gelu_tanh"}, c.copy()
    assert gemm.verify(gemm.matmul(a, b, c=out, out=out, **options), a, b, c=c, **options)


def unaligned_tensor(values):
    """As a safetensors file gives them, if its header has an odd length."""
    torch = pytest.importorskip("torch")
    return torch.frombuffer(bytearray(1) + values.tobytes(), dtype=torch.float32, offset=1).view(values.shape)


@pytest.mark.parametrize("rows", [1, 5])
def test_a_weight_that_is_not_aligned_to_its_elements_is_never_copied_whole(rows):
    a, b = exact_operands("integers", rows, 5000, 256, "fp32", layout="rc")
    x, weight = unaligned_tensor(a), unaligned_tensor(b.T)
    gemm.matmul(x, weight.T)
    tracemalloc.start()
    d = gemm.matmul(x, weight.T)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < b.nbytes / 4
    assert d.tolist() == (a @ b).tolist()


@pytest.mark.slow
def test_such_a_weight_is_aligned_on_its_way_to_a_device():
    a, b = exact_operands("integers", 3, 20, 32, "fp32", layout="rc")
    d = gemm.matmul(unaligned_tensor(a), unaligned_tensor(b.T).T, backend="sm80", device="emulator")
    assert d.tolist() == (a @ b).tolist()
