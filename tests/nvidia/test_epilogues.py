"""The device code that comes from the epilogue's expression."""

import numpy as np
import pytest

import gemm
from gemm import DType
from gemm.epilogue import ACTIVATIONS, TERMS, Z, epilogue_of, sigmoid
from gemm_kit.expressions import as_cpp


def arguments(dtype):
    """Values of z from every range in which an activation may go wrong."""
    large = 10.0 ** np.arange(1, 39, 3)
    ranges = [np.linspace(-9, 9, 200), large, -large, 1 / large, -1 / large, [0, np.inf, -np.inf, np.nan]]
    return np.concatenate(ranges).astype(dtype)


@pytest.mark.parametrize(
    ("terms", "code"),
    [
        ({"alpha"}, "(sum * alpha)"),
        ({"alpha", "bias"}, "multiply_add(sum, alpha, bias)"),
        (TERMS, "(add_product((((sum * scale_a) * scale_b) * alpha), c, beta) + bias)"),
    ],
)
def test_the_compiler_is_left_no_choice_of_what_to_fuse(terms, code):
    assert as_cpp(epilogue_of(frozenset(terms)).linear, DType.fp32, {}) == code


def test_a_sigmoids_change_of_base_goes_into_constants_where_there_are_any():
    def code(argument):
        return as_cpp(sigmoid(argument), DType.fp32, {}).replace("1.4426950408889634", "log2_e")

    assert code(Z * (-1 * Z - 1)) == "sigmoid_by_exponent((z * multiply_add(Real(log2_e), z, Real(log2_e))))"
    assert code(Z + 1) == "sigmoid_by_exponent(((z + Real(1)) * Real(-log2_e)))"


def check(backend, device, dtype, k, activation):
    bias = arguments(np.float64 if dtype is np.float64 else np.float32)
    a, b = np.zeros((2, k), dtype), np.zeros((k, len(bias)), dtype)
    call = {"bias": bias, "activation": activation, "out_dtype": bias.dtype}
    verdict = gemm.verify(gemm.matmul(a, b, backend=backend, device=device, **call), a, b, **call)
    assert verdict, str(verdict)


DEVICES = ["emulator", pytest.param("cuda:0", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation_is_right_over_the_whole_range(device, dtype, activation):
    check("sm80", device, dtype, 0, activation)  # with no K, only the smallest kernel is compiled


@pytest.mark.slow
@pytest.mark.parametrize("activation", ["silu", "gelu"])
def test_fp64_functions_do_not_branch_on_sums_beyond_the_edge(activation):
    check("sm80", "emulator", np.float64, 32, activation)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["sm80", "sm90", "sm100", "musa"])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_backend_fuses_each_activation(backend, activation):
    check(backend, "emulator", np.float16, 64, activation)


@pytest.mark.parametrize(
    ("backend", "swap"),
    [("sm90", True), pytest.param("sm90", False, marks=pytest.mark.slow)]
    + [pytest.param("sm100", swap, marks=pytest.mark.slow) for swap in (False, True)],
)
def test_scale_a_meets_the_sum_before_scale_b_does_whichever_way_the_kernel_lies(backend, swap):
    """Either `scale_b` first, or the product of the two scales, would leave fp32's range in some element."""
    a = np.full((2, 16), 16, np.float16)
    scale_a, scale_b = np.exp2([-120, -80], dtype=np.float32), np.exp2([120, -75], dtype=np.float32)
    where = {"backend": backend, "device": "emulator", "config": {"swap": swap}}
    d = gemm.matmul(a, a.T, scale_a=scale_a, scale_b=scale_b, out_dtype="fp32", **where)
    assert d.tolist() == [[2.0**12, 0], [2.0**52, 2.0**-143]]
