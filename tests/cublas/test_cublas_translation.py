"""What cuBLASLt is told about a spec. None of this needs a GPU."""

import numpy as np
import pytest

import gemm
from gemm import DType, Layout, Operand, Spec
from gemm_cublas.library import Compute, Epilogue, Reduction, ScaleMode, library
from gemm_cublas.matmul import describe_matrix, describe_operation, describe_preference
from gemm_cublas.product import translate


def operand(dtype, shape, order="r", pitch_multiple=1):
    return Operand(DType.parse(dtype), Layout.dense(shape, order, pitch_multiple))


def spec(dtype="bf16", out=None, m=48, n=32, k=16, **changes):
    operands = {
        "a": operand(dtype, (m, k)),
        "b": operand(dtype, (k, n), "c"),
        "d": operand(out or DType.parse(dtype).default_output, (m, n)),
    }
    return Spec(**operands | changes)


def as_blas_reads_it(matrix, memory, batch):
    strides = [8 * stride for stride in (matrix.batch_stride, 1, matrix.pitch)]
    stored = np.ndarray((batch, matrix.rows, matrix.columns), np.float64, memory, 0, strides)
    return stored.swapaxes(1, 2) if matrix.transposed else stored


@pytest.mark.parametrize("layout", ["rc", "rr", "cr", "cc"])
@pytest.mark.parametrize(("m", "n", "k"), [(5, 7, 3), (1, 7, 3), (5, 1, 3), (5, 7, 1), (1, 1, 1)])
def test_a_column_major_blas_given_the_translation_computes_the_product(layout, m, n, k):
    given = Spec(
        operand("fp64", (2, m, k), layout[0], 4),
        operand("fp64", (2, k, n), layout[1], 4),
        operand("fp64", (2, m, n), "r", 4),
    )
    a, b, d = np.random.default_rng(0).integers(-9, 9, (3, 200)).astype(np.float64)
    product = translate(given)
    assert all(matrix.pitch >= matrix.rows for matrix in (product.a, product.b, product.d))

    as_blas_reads_it(product.d, d, 2)[...] = as_blas_reads_it(product.a, b, 2) @ as_blas_reads_it(
        product.b, a, 2
    )

    expected = given.a.view(a.ctypes.data) @ given.b.view(b.ctypes.data)
    np.testing.assert_array_equal(given.d.view(d.ctypes.data), expected)


@pytest.mark.parametrize(("m", "n"), [(48, 32), (1, 32), (48, 1)])
def test_layout_rc_is_the_tn_form_that_8_bit_kernels_need(m, n):
    product = translate(spec("e4m3", m=m, n=n))
    assert (product.a.transposed, product.b.transposed) == (True, False)


def test_precision_is_lowered_only_when_asked():
    assert translate(spec("fp32")).compute is Compute.FP32
    assert translate(spec("fp32", precision="tf32")).compute is Compute.TF32
    assert not translate(spec("e4m3")).fast_accumulation
    assert translate(spec("e4m3", precision="fast")).fast_accumulation


def test_partial_sums_are_never_rounded_to_16_bits():
    assert translate(spec("bf16")).reductions is Reduction.COMPUTE_TYPE
    assert translate(spec("bf16", "fp32")).reductions is Reduction.MASK


def test_alignment_allows_for_the_address_and_for_each_matrix_of_a_batch():
    assert translate(spec(a=Operand(DType.bf16, Layout((48, 16), (16, 1), 4)))).b.alignment == 4
    odd = Spec(*(operand("bf16", (2, 3, 3)) for _ in "abd"))
    assert translate(odd).d.alignment == 2


def test_bias_and_activation_combine_into_one_epilogue():
    assert translate(spec()).epilogue == Epilogue.DEFAULT
    assert translate(spec(activation="relu")).epilogue == 2
    assert translate(spec(bias=operand("bf16", (1, 32)), activation="relu")).epilogue == 6


ONE_SCALE = Operand(DType.fp32, Layout((48, 1), (0, 0)))
ROW_SCALES, COLUMN_SCALES = operand("fp32", (48, 1)), operand("fp32", (1, 32))


def test_scales_are_scalars_or_a_pair_of_vectors():
    assert translate(spec("e4m3", scale_a=ONE_SCALE)).scale_modes == (ScaleMode.SCALAR,) * 2
    assert (
        translate(spec("e4m3", scale_a=ROW_SCALES, scale_b=COLUMN_SCALES)).scale_modes
        == (ScaleMode.OUTER_VEC,) * 2
    )


@pytest.mark.parametrize(
    ("refused", "reason"),
    [
        (spec(k=0), "empty K"),
        (spec("e5m2"), "e5m2 for both"),
        (spec(a=Operand(DType.bf16, Layout((48, 16), (32, 2)))), r"a with strides \(32, 2\)"),
        (spec(c=operand("fp32", (48, 32))), "c of another type"),
        (spec(c=operand("bf16", (48, 32), "c")), "c with strides"),
        (spec(bias=operand("fp32", (1, 32))), "bias of another type"),
        (spec(bias=operand("bf16", (48, 1))), "column-major output"),
        (spec(bias=Operand(DType.bf16, Layout((1, 32), (0, 1), 2))), "aligned to 16"),
        (spec(scale_a=ONE_SCALE), "only with FP8"),
        (spec("e4m3", scale_a=ROW_SCALES), "vector for each"),
        (spec("e4m3", scale_a=ONE_SCALE, scale_b=COLUMN_SCALES), "vector for each"),
    ],
)
def test_what_cublaslt_cannot_express_is_refused_with_the_reason(refused, reason):
    with pytest.raises(gemm.Unsupported, match=reason):
        translate(refused)


def test_it_is_never_chosen_automatically():
    assert next(info for info in gemm.backends() if info.name == "cublas").backend.priority is None


def test_the_library_accepts_every_attribute_at_the_width_that_it_is_given():
    try:
        library()
    except gemm.Unsupported as absence:
        pytest.skip(str(absence))
    product = translate(
        spec("e4m3", scale_a=ROW_SCALES, scale_b=COLUMN_SCALES, bias=operand("bf16", (1, 32)))
    )
    descriptors = [describe_operation(product), describe_preference(product), describe_matrix(product.a, 3)]
    assert all(descriptor._as_parameter_.value for descriptor in descriptors)
