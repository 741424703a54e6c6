"""`gemm.pack`, `gemm.Packed`, and the order of its bits."""

import copy
import pickle

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import gemm
from gemm.codec.planes import reordered, split
from gemm.packing import PlaneOrder, parse_packing

#: Each way to pack, and the most that an element may move, as a share of its block's largest magnitude.
RECIPES = [
    ("int4", {}, 1 / 14.8),
    ("int4", {"group_size": 32, "zero_points": True}, 1 / 14.8),
    ("int4", {"group_size": 64}, 1 / 14.8),
    ("int4", {"group_size": "row", "zero_points": True}, 1 / 14.8),
    ("fp8", {}, 1 / 27.9),
    ("fp8", {"group_size": 128}, 1 / 27.9),
    ("fp8", {"group_size": "row"}, 1 / 27.9),
    ("mxfp8", {}, 1 / 16),
    ("mxfp4", {}, 1 / 5),
    ("nvfp4", {}, 1 / 5.6),
]
each_recipe = pytest.mark.parametrize(("format", "options", "step"), RECIPES)
each_format = pytest.mark.parametrize("format", ["int4", "fp8", "mxfp8", "mxfp4", "nvfp4"])


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(0).standard_normal(shape).astype(dtype)


def block_peaks(x, w):
    height, width = w.packing.format.scales[0].block or (1, x.shape[-1])
    peaks = np.empty_like(x)
    for top in range(0, x.shape[-2], height):
        for left in range(0, x.shape[-1], width):
            block = (..., slice(top, top + height), slice(left, left + width))
            peaks[block] = abs(x[block]).max((-2, -1), keepdims=True)
    return peaks


@each_recipe
@pytest.mark.parametrize("shape", [(1, 1), (3, 33), (130, 257), (2, 5, 96)])
def test_each_value_moves_by_at_most_half_a_step(format, options, step, shape):
    x = normal(*shape) * np.exp2(np.arange(shape[-1], dtype=np.float32) // 32 % 5)
    w = gemm.pack(x, format, **options)
    values = w.dequantize()
    assert (w.shape, w.format, values.shape, values.dtype) == (shape, format, shape, np.float32)
    assert (abs(values - x) <= step * block_peaks(x, w)).all()
    assert w.T.shape == x.swapaxes(-1, -2).shape
    assert np.array_equal(w.T.dequantize(), values.swapaxes(-1, -2))


@each_recipe
@pytest.mark.parametrize("size", [2.0**-100, 2.0**100])
def test_accuracy_does_not_depend_on_magnitude(format, options, step, size):
    w = gemm.pack(x := normal(4, 64) * np.float32(size), format, **options)
    assert (abs(w.dequantize() - x) <= step * block_peaks(x, w)).all()


def test_a_subnormal_fp16_scale_clips_nothing():
    x = (np.array([[11, -11, 4]]) * 2.0**-24).astype(np.float16)
    assert abs(gemm.pack(x, "int4").dequantize() - x).max() <= 2.0**-24


@each_recipe
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_tensors_and_arrays_get_the_same_bits(format, options, step, device):
    for dtype, shape in [
        ("bfloat16", (2, 130, 161)),
        ("float16", (1, 1)),
        ("float32", (0, 4)),
        ("float64", (4, 0)),
    ]:
        tensor = torch.from_numpy(normal(*shape[::-1]).T).to(device, getattr(torch, dtype))
        tensor[..., 1:2, :1], tensor[..., 2:3, :], tensor[..., 129:, 160:] = np.nan, 0, np.inf
        array = tensor.float().cpu().numpy().astype(getattr(ml_dtypes, dtype, dtype))
        w, expected = gemm.pack(tensor, format, **options), gemm.pack(array, format, **options)
        assert np.array_equal(w.numpy().data, expected.data)
        assert w.dequantize().device == w.device == tensor.device
        np.testing.assert_array_equal(w.dequantize().cpu(), expected.dequantize(), strict=True)
        assert torch.equal(expected.to(device).data, w.data)


def test_e2m1_rounds_as_ml_dtypes_does():
    x = np.tile(np.float32(6), (449, 32))
    x[:, 0] = np.arange(-224, 225) / 32 * (1 - 2.0**-20 * (abs(np.arange(-224, 225)) == 224))
    expected = x.astype(ml_dtypes.float4_e2m1fn).astype(np.float32)
    assert gemm.pack(x, "mxfp4").dequantize().tobytes() == expected.tobytes()


@each_format
def test_a_value_that_is_not_finite_spoils_its_own_block_alone(format):
    x = normal(130, 256)
    x[0, 0], x[129, 255] = np.inf, np.nan
    w = gemm.pack(x, format)
    assert np.array_equal(np.isnan(w.dequantize()), ~np.isfinite(block_peaks(x, w)))


@each_format
def test_zeros_stay_zero(format):
    assert not gemm.pack(np.zeros((3, 40)), format).dequantize().any()


@each_format
def test_each_matrix_of_a_stack_is_packed_alone(format, monkeypatch):
    x = normal(3, 5, 40) * np.float32([1, 100, 0.01])[:, None, None]
    expected = np.stack([gemm.pack(matrix, format).data for matrix in x])
    assert np.array_equal(gemm.pack(x, format).data, expected)
    monkeypatch.setattr("gemm.codec.encoding._ELEMENTS_AT_ONCE", 0)
    assert np.array_equal(gemm.pack(x, format).data, expected)


def test_the_public_order_is_as_documented():
    w = gemm.pack(np.array([[0.5, -6, 1], [2, 4, 24]]), "mxfp4")
    rows = [bytes([0xF1, 0x02]), bytes([0x21, 0x07]), bytes([127, 129])]
    assert w.data.tobytes() == b"".join(row.ljust(16, b"\0") for row in rows)

    w = gemm.pack(np.float16([[-1, 6.5, 0]]), "int4", zero_points=True)
    planes = [bytes([0xF0, 0x02]), np.float16(0.5).tobytes(), bytes([2])]
    # The codes past K are padding, and not the zero point.
    assert w.data.tobytes() == b"".join(plane.ljust(16, b"\0") for plane in planes)

    w = gemm.pack(np.array([[6.0, -3.0]]), "nvfp4")
    planes = [bytes([0xD7]), bytes([0x7E]), np.float32(1).tobytes(), np.float32(448).tobytes()]
    assert w.data.tobytes() == b"".join(plane.ljust(16, b"\0") for plane in planes)


@pytest.mark.parametrize(
    ("format", "bits"), [("int4", 4.125), ("fp8", 8.002), ("mxfp8", 8.25), ("mxfp4", 4.25), ("nvfp4", 4.504)]
)
def test_a_weight_takes_its_formats_bits(format, bits):
    assert round(gemm.pack(normal(256, 256), format).nbytes * 8 / 256**2, 3) == bits


@st.composite
def plane_orders(draw):
    rows, columns = (tuple(draw(st.lists(st.integers(1, 4), max_size=2))) for _ in range(2))
    return PlaneOrder(rows, (*columns, 2), tuple(draw(st.permutations(range(len(rows) + len(columns) + 3)))))


ORDERS = plane_orders()


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(st.sampled_from(RECIPES), st.integers(1, 9), st.integers(1, 70), ORDERS, ORDERS, st.booleans())
def test_a_private_order_keeps_the_values_and_reaches_no_pickle(recipe, n, k, codes, scales, as_tensor):
    public = gemm.pack(normal(2, n, k), recipe[0], **recipe[1])
    start = public.to("cpu") if as_tensor else public
    packing = public.packing.in_order({"codes": codes, "scales": scales})
    private = gemm.Packed(reordered(start.data, public.packing, packing), packing)
    assert parse_packing(packing.text) == packing
    assert np.array_equal(private.dequantize(), public.dequantize())
    for restored in (private.numpy(), pickle.loads(pickle.dumps(private)), copy.deepcopy(private)):
        assert restored.packing == public.packing
        assert np.array_equal(restored.data, public.data)


def test_a_tiling_is_a_reshape_and_a_transposition():
    w = gemm.pack(normal(130, 160), "mxfp8")
    # Blackwell's order of scales.
    packing = w.packing.in_order({"scales": PlaneOrder((4, 32), (4,), (0, 3, 2, 1, 4))})
    data, scales = reordered(w.data, w.packing, packing), split(w.data, w.packing)["scales"]
    for (row, column), scale in np.ndenumerate(scales):
        tile = row // 128 * 2 + column // 4
        place = 512 * tile + 16 * (row % 32) + 4 * (row % 128 // 32) + column % 4
        assert data[packing.planes["scales"].offset + place] == scale


@pytest.mark.parametrize(
    ("tiled", "message"),
    [
        ({"zero_points": PlaneOrder((), (2,), (0, 1, 2))}, "no plane 'zero_points'"),
        ({"codes": PlaneOrder((), (2,), (0, 1, 1))}, "each of its axes once"),
        ({"codes": PlaneOrder((), (0,), (0, 1, 2))}, "positive sizes"),
        ({"codes": PlaneOrder((3,), (), (0, 1, 2))}, "whole number of bytes"),
    ],
)
def test_a_tiling_that_would_lose_elements_is_refused(tiled, message):
    with pytest.raises(gemm.InvalidInput, match=message):
        gemm.pack(normal(2, 2), "int4").packing.in_order(tiled)


def test_it_is_immutable_and_shares_nothing_with_its_source():
    w = gemm.pack(x := normal(4, 32), "fp8")
    before = w.dequantize()
    x[:] = 0
    w.dequantize()[:] = 0
    w.to("cpu").data.zero_()
    with pytest.raises(ValueError, match="read-only"):
        w.data[0] = 0
    with pytest.raises(AttributeError):
        w.data = None
    assert np.array_equal(w.dequantize(), before)


def test_a_parameter_can_be_packed_and_an_activation_that_needs_a_gradient_cannot():
    weight = torch.nn.Linear(8, 4).weight
    assert not gemm.pack(weight, "int4").dequantize().requires_grad
    for activations in (weight * 2, torch.ones(4, 8, requires_grad=True)):
        with pytest.raises(gemm.Unsupported, match="no gradient"):
            gemm.pack(activations, "int4")


@pytest.mark.parametrize(
    ("x", "format", "options", "message"),
    [
        (normal(2, 2), "int3", {}, "unknown format 'int3'; choose from int4, fp8"),
        (normal(2, 2), ["int4"], {}, "unknown format"),
        (normal(2, 2), "int4", {"group_size": 48}, r"blocks of \(1, 48\); its blocks are \(1, 32\)"),
        (normal(2, 2), "mxfp4", {"group_size": "row"}, "blocks of a row"),
        (normal(2, 2), "int4", {"group_size": 32.5}, "whole number"),
        (normal(2, 2), "nvfp4", {"zero_points": True}, "only int4 has zero points"),
        (normal(2, 2), "int4", {"zero_points": "no"}, "True or False"),
        (normal(2), "int4", {}, r"not float32 of shape \(2,\)"),
        (np.ones((2, 2), np.int8), "int4", {}, "not int8"),
        ([[1.0]], "int4", {}, "not list"),
        (np.ma.masked_array(normal(2, 2)), "int4", {}, "mask"),
        (torch.eye(2).to_sparse(), "int4", {}, "sparse"),
    ],
)
def test_bad_arguments_are_refused(x, format, options, message):
    with pytest.raises(gemm.GemmError, match=message):
        gemm.pack(x, format, **options)
