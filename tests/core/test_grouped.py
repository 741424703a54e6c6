"""`gemm.grouped_matmul` and `gemm.quantize`, on the host. The conformance suite covers the kernels."""

import itertools

import numpy as np
import pytest

import gemm
from gemm.verification import normal

X, WEIGHTS = normal((9, 6), "fp64"), normal((4, 6, 5), "fp64", seed=1)
OFFSETS = [2, 2, 3, 8]
PACKED = {"a": gemm.pack(X, "mxfp4"), "b": gemm.pack(WEIGHTS.swapaxes(1, 2), "mxfp4").T}


def by_loop(product):
    rows = [product(g, slice(*ends)) for g, ends in enumerate(itertools.pairwise([0, *OFFSETS]))]
    return np.concatenate([*rows, np.zeros((1, 5))])


@pytest.mark.parametrize("kind", [list, tuple, np.array, np.int32, np.uint8])
def test_each_group_meets_its_own_matrix_and_spare_rows_are_zero(kind):
    got = gemm.grouped_matmul(X, WEIGHTS, kind(OFFSETS), out=np.full((9, 5), np.nan))
    np.testing.assert_allclose(got, by_loop(lambda g, rows: X[rows] @ WEIGHTS[g]))


def test_each_group_has_its_own_bias_and_scale():
    bias, scale_a, scale_b = normal((4, 5), "fp64"), normal((9,), "fp32"), normal((4,), "fp32")
    keywords = {"bias": bias, "scale_a": scale_a, "scale_b": scale_b, "activation": "relu"}
    got = gemm.grouped_matmul(X, WEIGHTS, OFFSETS, **keywords)
    want = by_loop(lambda g, r: np.maximum(scale_a[r, None] * X[r] @ WEIGHTS[g] * scale_b[g] + bias[g], 0))
    np.testing.assert_allclose(got, want)
    assert gemm.verify(got, X, WEIGHTS, offsets=OFFSETS, **keywords)


@pytest.mark.parametrize("index", [(0, 0), (7, 4), (8, 1)])
def test_a_verdict_finds_a_wrong_element_in_any_group_or_none(index):
    got = gemm.grouped_matmul(X, WEIGHTS, OFFSETS)
    got[index] += 1e-3
    verdict = gemm.verify(got, X, WEIGHTS, offsets=OFFSETS)
    assert (verdict.ok, verdict.index) == (False, index)


def test_groups_along_k_sum_their_own_terms_alone():
    a, b = X.T.copy(), normal((9, 5), "fp64", seed=2)
    a[:, 2] = b[2] = a[:, 8] = b[8] = np.nan
    got = gemm.grouped_matmul(a, b, OFFSETS, alpha=2, out=np.full((4, 6, 5), np.nan))
    want = [2 * a[:, start:end] @ b[start:end] for start, end in itertools.pairwise([0, *OFFSETS])]
    np.testing.assert_allclose(got, want)
    assert np.isnan(got).any((1, 2)).tolist() == [False, False, True, False]
    assert gemm.verify(got, a, b, offsets=OFFSETS, alpha=2)
    for index in [(1, 0, 0), (3, 5, 4)]:
        wrong = got.copy()
        wrong[index] += 1e-9
        verdict = gemm.verify(wrong, a, b, offsets=OFFSETS, alpha=2)
        assert (verdict.ok, verdict.index) == (False, index)


def test_a_plan_takes_new_offsets():
    plan = gemm.plan(X, WEIGHTS, offsets=OFFSETS)
    np.testing.assert_allclose(plan(X, WEIGHTS, offsets=[0, 9, 9, 9]), X @ WEIGHTS[1])


def test_tensors_take_the_int64_that_cumsum_gives():
    torch = pytest.importorskip("torch")
    got = gemm.grouped_matmul(torch.tensor(X), torch.tensor(WEIGHTS), torch.tensor([2, 0, 1, 5]).cumsum(0))
    assert np.array_equal(got, gemm.grouped_matmul(X, WEIGHTS, OFFSETS))
    assert torch.equal(gemm.grouped_matmul(torch.tensor(X), torch.tensor(WEIGHTS), OFFSETS), got)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"offsets": [2, 0, 1, 5]}, r"offsets\[1\] is 0.*running total"),
        ({"offsets": [2, 2, 3, 10]}, "to M = 9"),
        ({"offsets": [2, 2, 3, 2**32 + 8]}, "to M = 9"),
        ({"offsets": [-1, 2, 3, 8]}, r"offsets\[0\] is -1"),
        ({"offsets": [0, 2, 2, 3, 8]}, "4"),
        ({"offsets": [2.0, 2, 3, 8]}, "must be integers"),
        ({"offsets": [[2], 2, 3, 8]}, "must be integers"),
        ({"offsets": None}, "not None"),
        ({"b": WEIGHTS[0, 0]}, r"\[G, K, N\]"),
        ({"b": WEIGHTS[0]}, "to K = 6"),
        ({"b": WEIGHTS[0], "offsets": []}, "G ≥ 1"),
        ({"b": WEIGHTS[0].T, "offsets": [2]}, r"shapes \(9, 6\) and \(5, 6\)"),
        ({"b": WEIGHTS[0], "offsets": [2], "bias": WEIGHTS[0, 0]}, "along K and take no bias"),
        ({"b": WEIGHTS[0], "offsets": [2], "activation": "relu"}, "along K takes no activation"),
        ({"a": X[None]}, r"\[M, K\]"),
        ({**PACKED, "offsets": [2, 0, 1, 5]}, r"offsets\[1\] is 0.*running total"),
        ({**PACKED, "offsets": [2, 2, 3, 10]}, "to M = 9"),
        ({**PACKED, "a": gemm.pack(X[None], "mxfp4")}, r"\[M, K\]"),
    ],
)
def test_a_bad_grouped_call_is_refused_with_the_cause(changes, message):
    with pytest.raises(gemm.InvalidInput, match=message):
        gemm.grouped_matmul(**{"a": X, "b": WEIGHTS, "offsets": OFFSETS} | changes)


def restored(values, scale):
    factors = np.asarray(scale.array).repeat(scale.block[0], -2).repeat(scale.block[1], -1)
    return values.astype(np.float32) * factors[..., : values.shape[-2], : values.shape[-1]]


@pytest.mark.parametrize(("dtype", "largest", "step"), [("e4m3", 448, 2**-4), ("e5m2", 57344, 2**-3)])
@pytest.mark.parametrize("block", [(1, 128), (128, 128), (128, 1)])
@pytest.mark.parametrize("order", ["r", "c"])
def test_quantizing_fills_each_blocks_range_and_keeps_the_order(dtype, largest, step, block, order):
    x = normal((2, 130, 300), "fp32", order=order)
    x[:, 128:] *= 1e6
    values, scale = gemm.quantize(x, block, dtype)
    assert values.strides[-1 if order == "r" else -2] == 1
    assert np.abs(values[0, : block[0], : block[1]].astype(np.float32)).max() == largest
    np.testing.assert_allclose(restored(values, scale), x, rtol=step, atol=1e-5 * np.abs(x).max())
    np.testing.assert_allclose(restored(values, scale)[:, :128], x[:, :128], rtol=step, atol=1e-4)


def test_quantizing_keeps_zeros_and_confines_what_is_not_finite():
    x = np.array([[0, 0, 0], [np.inf, 2, np.nan]], np.float32)
    np.testing.assert_allclose(restored(*gemm.quantize(x)), [[0, 0, 0], [np.nan, 2, np.nan]], rtol=1e-6)
    assert gemm.quantize(x[:0])[0].shape == (0, 3)


def test_numpy_and_pytorch_quantize_alike():
    torch = pytest.importorskip("torch")
    x = normal((130, 300), "fp32", order="c")
    (ours, our_scale), (theirs, their_scale) = gemm.quantize(x), gemm.quantize(torch.tensor(x.T).T)
    assert np.array_equal(ours.view(np.uint8), theirs.view(torch.uint8))
    assert np.array_equal(our_scale.array, their_scale.array)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((X[0],), "takes a matrix"),
        ((X.astype(np.int16),), "takes a matrix of fp16, bf16, fp32, fp64, not int16"),
        ((X, (0, 128)), "block"),
        ((X, (1, 128), "int8"), "makes e4m3 or e5m2"),
    ],
)
def test_bad_arguments_to_quantize_are_refused(arguments, message):
    with pytest.raises(gemm.InvalidInput, match=message):
        gemm.quantize(*arguments)


def test_quantize_takes_a_subclass_of_numpys_array():
    values, _ = gemm.quantize(X.view(np.matrix))
    assert np.array_equal(values, gemm.quantize(X)[0])


def test_quantize_refuses_a_masked_array():
    with pytest.raises(gemm.InvalidInput, match="masked"):
        gemm.quantize(np.ma.masked_greater(np.arange(8.0).reshape(2, 4), 5))


def test_quantize_refuses_to_drop_a_gradient():
    torch = pytest.importorskip("torch")
    with pytest.raises(gemm.Unsupported, match="quantize has no gradient"):
        gemm.quantize(weight := torch.ones(2, 4, requires_grad=True))
    with torch.no_grad():
        assert gemm.quantize(weight)[0].tolist() == [[448] * 4] * 2


@pytest.mark.parametrize("batch", [(7, 1), (4, 5), (2, 3, 5)])
@pytest.mark.parametrize("height", [1, 4])
def test_a_quantized_batch_is_one_taller_product_unless_its_blocks_span_rows(batch, height):
    a, scale_a = gemm.quantize(normal((*batch, 300), "fp32"), (height, 128))
    b, scale_b = gemm.quantize(normal((300, 9), "fp32"), (128, 128))
    keywords = {"scale_a": scale_a, "scale_b": scale_b, "out_dtype": "fp32"}
    assert bool(gemm.plan(a, b, **keywords).spec.batch) == (height > 1)
    want = restored(a, scale_a) @ restored(b, scale_b)
    np.testing.assert_allclose(gemm.matmul(a, b, **keywords), want, atol=1e-4)
