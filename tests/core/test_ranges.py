"""No number is narrowed or wrapped on its way to a kernel: it gives the right value, or is refused."""

import ml_dtypes
import numpy as np
import pytest

import gemm
from gemm import DType, InvalidInput, Unsupported
from gemm.runtime.libraries import library_of

DEEP = 140_000
TINY = 2.0**-80


def kinds(values):
    """The same values as each kind of array."""
    torch, jnp = pytest.importorskip("torch"), pytest.importorskip("jax.numpy")
    words = torch.from_numpy(values.view(f"i{values.itemsize}"))
    return {
        "numpy": values,
        "torch": words.view(getattr(torch, values.dtype.name)),
        "jax": jnp.asarray(values),
        "device": gemm.DeviceArray.from_numpy(values, "cpu"),
    }


def on_host(array):
    return array.to_numpy() if isinstance(array, gemm.DeviceArray) else np.asarray(array)


each_kind = pytest.mark.parametrize("kind", ["numpy", "torch", "jax", "device"])


def test_deep_int8_is_right_in_a_floating_output_and_in_int64():
    a = np.full((2, DEEP), 127, np.int8)
    d = gemm.matmul(a, a.T, scale_a=1 / 127, scale_b=1 / 127, out_dtype="fp32")
    np.testing.assert_allclose(d, DEEP, rtol=1e-6)
    assert gemm.matmul(a, a.T, out_dtype="int64").tolist() == [[127 * 127 * DEEP] * 2] * 2


def test_int32_is_refused_from_the_first_k_that_could_overflow():
    a = np.full((1, 131_072), -128, np.int8)
    assert gemm.matmul(a[:, 1:], a[:, 1:].T).item() == 2**31 - 2**14
    with pytest.raises(Unsupported, match=r"could overflow at K = 131,072.*int64"):
        gemm.matmul(a, a.T)


def test_a_backend_is_given_deep_int8_only_if_it_declares_that(toy):
    a = np.full((2, DEEP), 127, np.int8)
    with pytest.raises(Unsupported, match="does not support wide_int8"):
        gemm.matmul(a, a.T, out_dtype="fp32", backend=toy(features=()))


@pytest.mark.parametrize("more", [{"alpha": 2}, {"activation": "relu"}])
def test_int64_takes_no_epilogue(more):
    a = np.ones((2, 2), np.int8)
    with pytest.raises(InvalidInput, match="floating out_dtype"):
        gemm.matmul(a, a, out_dtype="int64", **more)


@each_kind
@pytest.mark.parametrize(
    ("value", "scale", "wanted"), [(2.0**60, TINY, 2.0**-38), (2.0**-60, 1 / TINY, 2.0**42)]
)
def test_numeric_scales_whose_product_fp32_lacks_act_as_arrays_do(kind, value, scale, wanted):
    a = kinds(np.full((4, 4), value, np.float32))[kind]
    assert (on_host(gemm.matmul(a, a, scale_a=scale, scale_b=scale)) == wanted).all()
    assert (on_host(gemm.plan(a, a, scale_a=scale, scale_b=scale)(a, a)) == wanted).all()


@pytest.mark.parametrize("where", [{}, {"backend": "sm90", "device": "emulator"}], ids=["reference", "sm90"])
@pytest.mark.parametrize(
    ("value", "numbers", "wanted"),
    [
        (1, {"scale_a": TINY, "scale_b": TINY, "alpha": 2.0**33}, 2.0**-123),
        (2.0**-8, {"scale_a": 1 / TINY, "scale_b": -1 / TINY, "alpha": 3 * 2.0**-30}, -3 * 2.0**118),
        (2.0**-20, {"scale_a": 3 * 2.0**130, "scale_b": 1}, 3 * 2.0**94),
    ],
)
def test_no_step_leaves_fp32_unless_the_result_does(value, numbers, wanted, where):
    a = np.full((2, 16), value, ml_dtypes.bfloat16)
    d = gemm.matmul(a, a.T, **numbers, **where)
    assert (d.astype(np.float64) == wanted).all()
    assert gemm.verify(d, a, a.T, **numbers)
    assert not gemm.verify(np.zeros_like(d), a, a.T, **numbers)


@pytest.mark.parametrize(("value", "scale"), [(1e-10, 1e39), (1e10, -1e-50)])
def test_one_scale_may_be_beyond_fp32_as_far_as_alpha_can_share_it(value, scale):
    a = np.full((1, 1), value, np.float32)
    assert gemm.matmul(a, a, scale_b=scale).item() == pytest.approx(value * value * scale, rel=1e-6, abs=0)
    with pytest.raises(InvalidInput, match="runs in fp32"):
        gemm.matmul(a, a, scale_b=scale**3)


@pytest.mark.parametrize(("small", "large"), [(1e-160, 1e300), (1e200, 1e-300)])
def test_the_order_of_the_numbers_does_not_matter_in_fp64(small, large):
    one = np.ones((1, 1))
    d = gemm.matmul(one, one, alpha=small, scale_a=small, scale_b=large)
    assert d.item() == pytest.approx(small * large * small, rel=1e-15, abs=0)


@pytest.mark.parametrize("dtype", [DType.bf16, DType.fp16, DType.e8m0, DType.e4m3, DType.int8], ids=str)
def test_an_element_of_any_real_array_is_a_number(dtype):
    a, two = np.ones((1, 1), np.float32), np.array([2.0]).astype(dtype.numpy)[0]
    numbers = {"scale_a": two, "scale_b": two, "alpha": two}
    assert gemm.matmul(a, a, **numbers).item() == gemm.plan(a, a, **numbers)(a, a).item() == 8
    assert gemm.verify(8 * a, a, a, **numbers)
    with pytest.raises(InvalidInput, match="scale_a must be a real number"):
        gemm.matmul(a, a, scale_a=np.complex64(2))


def test_a_scaled_operand_may_leave_the_range_of_fp32():
    a, b = np.full((2, 1), 2.0**100, np.float32), np.full((1, 2), 2.0**-100, np.float32)
    scale = np.full(1, 2.0**60, np.float32)
    assert (gemm.matmul(a, b, scale_a=scale, scale_b=scale) == 2.0**120).all()


@pytest.mark.parametrize("name", ["alpha", "beta"])
@pytest.mark.parametrize("value", [1e39, -1e39, 1e-40, 1e-50])
def test_a_factor_that_fp32_lacks_is_refused_unless_the_product_is_fp64(name, value):
    one, zero = np.ones((1, 1)), np.zeros((1, 1))
    a, c = (zero, one) if name == "beta" else (one, zero)
    assert gemm.matmul(a, a, c=c, **{name: value}).item() == value
    a, c = a.astype(np.float32), c.astype(np.float32)
    for function in (gemm.matmul, gemm.plan, gemm.plan(a, a, c=c)):
        with pytest.raises(InvalidInput, match="runs in fp32"):
            function(a, a, c=c, **{name: value})


def test_scales_whose_product_fp64_lacks_are_refused():
    a = np.full((1, 1), 1e150)
    with pytest.raises(InvalidInput, match="range of fp64"):
        gemm.matmul(a, a, scale_a=1e-200, scale_b=1e-200)


@each_kind
@pytest.mark.parametrize("dtype", [DType.bf16, DType.fp16, DType.e8m0], ids=str)
def test_scales_are_taken_as_checkpoints_store_them(kind, dtype):
    a = kinds(np.ones((2, 256), ml_dtypes.float8_e4m3fn))[kind]
    b = kinds(np.ones((256, 3), ml_dtypes.float8_e4m3fn))[kind]
    blocks = kinds(np.array([[0.5, 2], [4, 8]]).astype(dtype.numpy))[kind]
    columns = kinds(np.array([1, 2, 0.25]).astype(dtype.numpy))[kind]
    scales = {"scale_a": gemm.Scale(blocks, (1, 128)), "scale_b": columns}
    d = gemm.matmul(a, b, out_dtype="fp32", **scales)
    assert on_host(d).tolist() == [[320, 640, 80], [1536, 3072, 384]]
    assert gemm.verify(d, a, b, **scales)


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_quantize_takes_fp64_beyond_fp32_and_refuses_what_no_scale_restores(library):
    x = pytest.importorskip(library).asarray(np.array([[1e39, -5e38]]))
    values, scale = gemm.quantize(x)
    restored = [float(value) * float(scale.array[0, 0]) for value in values[0]]
    np.testing.assert_allclose(restored, [1e39, -5e38], rtol=1e-6)
    with pytest.raises(InvalidInput, match=r"up to 1\.5e\+41"):
        gemm.quantize(x * 1e3)


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_quantize_refuses_fp64_that_is_all_below_fp32_and_lets_one_block_underflow(library):
    def restored(*rows):
        values, scale = gemm.quantize(pytest.importorskip(library).asarray(np.array(rows)[:, None]))
        return [float(value[0]) * float(each[0]) for value, each in zip(values, scale.array, strict=True)]

    assert restored(1e-60, 448.0) == [0, 448]
    assert restored(0.0, 0.0) == [0, 0]
    with pytest.raises(InvalidInput, match=r"from 1\.2e-38"):
        restored(-1e-60, 0.0)


@pytest.mark.slow
def test_quantizing_fp64_compiles_with_dynamic_shapes():
    torch = pytest.importorskip("torch")
    compiled = torch.compile(lambda x: gemm.quantize(x)[0], backend="eager", fullgraph=True, dynamic=True)
    x = torch.tensor([[896.0, -2.0], [1.0, 0.5]], dtype=torch.float64)
    assert compiled(x).float().tolist() == [[448, -1], [448, 224]]
    with pytest.raises(RuntimeError, match=r"up to 1\.5e\+41"):
        compiled(x * 1e40)


@pytest.mark.parametrize("library", ["numpy", "torch", "array_api_strict"])
def test_wide_offsets_are_clamped_and_do_not_wrap(library):
    ends = pytest.importorskip(library).asarray(np.array([2**32 + 1, 1 - 2**32, 7]))
    assert np.from_dlpack(library_of("offsets", ends).converted(ends, DType.int32)).tolist() == [
        2**31 - 1,
        0,
        7,
    ]


def test_from_numpy_takes_a_device_by_name_and_only_plain_arrays():
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    assert (gemm.DeviceArray.from_numpy(x, "cpu").to_numpy() == x).all()
    with pytest.raises(Unsupported, match="no backend runs on tpu:0"):
        gemm.DeviceArray.from_numpy(x, "tpu")
    for other in ([1.0], np.ma.masked_array(x, x > 2)):
        with pytest.raises(InvalidInput, match="plain NumPy array"):
            gemm.DeviceArray.from_numpy(other, "cpu")
