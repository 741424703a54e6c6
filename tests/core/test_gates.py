"""Gates on the host: what a call means, what is refused, and what `verify` takes for right."""

import math
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn

import gemm
from gemm import epilogue
from gemm.runtime.call import Call
from gemm.runtime.plans import multiply
from gemm.verification import activate, exact_operands, normal, verify_gradient
from gemm_reference import Reference

INF, NAN = np.inf, np.nan
FIRST_FACTORS = {
    "swiglu": lambda z: z / (1 + np.exp(-z)),
    "geglu": np.vectorize(lambda z: z * math.erfc(-z / math.sqrt(2)) / 2, otypes=[float]),
    "geglu_tanh": lambda z: z / (1 + np.exp(-math.sqrt(8 / math.pi) * (z + 0.044715 * z**3))),
}


def gated(z, gate="swiglu"):
    n = z.shape[-1] // 2
    return FIRST_FACTORS[gate](z[..., :n]) * z[..., n:]


def random(*shape, seed=0):
    return np.random.default_rng((seed, *shape)).standard_normal(shape)


@pytest.mark.parametrize("gate", FIRST_FACTORS)
@pytest.mark.parametrize(
    ("a_shape", "b_batch"),
    [((5, 8), ()), ((8,), ()), ((2, 3, 8), ()), ((3, 8), (2,)), ((0, 8), ()), ((5, 0), ())],
)
def test_a_gate_pairs_the_halves_of_b_and_of_every_term(gate, a_shape, b_batch):
    a, b = random(*a_shape), random(*b_batch, 6, a_shape[-1]).swapaxes(-1, -2)
    c, bias, scale = random(*(a @ b).shape), random(6), random(6, seed=1).astype(np.float32)
    call = {"c": c, "bias": bias, "scale_b": scale, "alpha": 0.5, "beta": 2.0, "activation": gate}
    for _ in range(2):  # the second call is recognised
        d = gemm.matmul(a, b, **call)
        np.testing.assert_allclose(d, gated(0.5 * a @ b * scale + 2 * c + bias, gate), rtol=1e-12)
    assert gemm.verify(d, a, b, **call)


def test_a_column_major_output_is_gated_along_the_callers_columns():
    a, b, out = random(4, 8), random(8, 8), np.empty((4, 4), order="F")
    plan = gemm.plan(a, b, out=out, activation="swiglu")
    np.testing.assert_allclose(plan(a, b, out=out), gated(a @ b))
    assert (plan.spec.n, plan.spec.sum_columns, plan.spec.flops) == (4, 8, 2 * 4 * 8 * 8)


def test_a_backend_with_no_batch_axes_is_given_each_matrix_of_every_half():
    backend = Reference()
    backend.capabilities = replace(backend.capabilities, batch_axes=0)
    a, b, up, z = random(2, 4, 8), random(2, 8, 3), random(2, 8, 3, seed=1), np.empty((2, 4, 6))
    d = multiply(Call(a, b, activation="swiglu", backend=backend, gate={"b_up": up, "z_out": z}))
    np.testing.assert_allclose(z, a @ np.concatenate([b, up], -1))
    np.testing.assert_allclose(d, gated(z))


def test_each_call_reads_its_own_up_half():
    a, b = random(4, 8), random(8, 3)
    for seed in range(3):
        up = random(8, 3, seed=seed + 1)
        d = multiply(Call(a, b, activation="swiglu", gate={"b_up": up}))
        np.testing.assert_allclose(d, gated(a @ np.hstack([b, up])))
    with pytest.raises(gemm.InvalidInput, match=r"b_up is fp64 with strides \(1, 8\), and must be like b"):
        multiply(Call(a, b, activation="swiglu", gate={"b_up": np.asfortranarray(up)}))


def test_experts_are_gated_with_their_own_biases():
    a, b, bias = random(9, 8), random(3, 8, 4), random(3, 4)
    d = gemm.grouped_matmul(a, b, [2, 2, 7], bias=bias, activation="swiglu")
    wanted = [gated(a[:2] @ b[0] + bias[0]), gated(a[2:7] @ b[2] + bias[2]), np.zeros((2, 2))]
    np.testing.assert_allclose(d, np.vstack(wanted))
    assert gemm.verify(d, a, b, offsets=[2, 2, 7], bias=bias, activation="swiglu")


def test_a_block_of_scales_may_cross_from_one_half_to_the_other():
    a, b, scales = random(4, 8), random(8, 6), np.float32([[2, 3], [5, 7]])
    d = gemm.matmul(a, b, scale_b=gemm.Scale(scales, (4, 4)), activation="swiglu")
    np.testing.assert_allclose(d, gated(a @ (b * scales.repeat(4, 0).repeat(4, 1)[:, :6])))


@pytest.mark.parametrize(
    ("b", "arguments", "message"),
    [
        (random(8, 5), {}, r"swiglu needs b as \[K, 2N\].* b has 5 columns"),
        (random(8), {}, "not as a vector"),
        (random(8, 6), {"bias": random(3)}, r"bias has shape \(3,\), and should have 2N = 6 elements"),
        (random(8, 6), {"scale_b": np.ones(3, np.float32)}, r"as shape \(1, 6\)"),
        (random(8, 6), {"c": random(4, 3)}, r"does not broadcast to \(4, 6\)"),
        (random(8, 6), {"out": random(4, 6)}, r"the result has shape \(4, 3\)"),
    ],
)
def test_a_wrong_width_is_named(b, arguments, message):
    with pytest.raises(gemm.InvalidInput, match=message):
        gemm.matmul(random(4, 8), b, activation="swiglu", **arguments)


def test_a_backend_that_declares_every_plain_activation_is_given_no_gate():
    backend = Reference()
    backend.capabilities = replace(backend.capabilities, features=frozenset(epilogue.ACTIVATIONS))
    with pytest.raises(gemm.Unsupported, match="does not support swiglu"):
        gemm.matmul(random(4, 8), random(8, 6), activation="swiglu", backend=backend)


@pytest.mark.parametrize("bound", ["general", "tight"])
@pytest.mark.parametrize("dtype", [bfloat16, float8_e4m3fn, np.float32])
def test_verify_tells_a_gate_from_its_near_misses(dtype, bound):
    a, b = normal((24, 256), dtype), normal((256, 32), dtype, seed=1)
    bias = normal((32,), np.float32, seed=2)
    sums = a.astype(np.float32) @ b.astype(np.float32) / 16
    z = sums + bias

    def is_right(d):
        return gemm.verify(d, a, b, alpha=1 / 16, bias=bias, activation="swiglu", bound=bound).ok

    assert is_right(gated(z))
    assert not is_right(gated(np.roll(z, 16, -1)))
    assert not is_right(gated(np.hstack([z[:, ::2], z[:, 1::2]])))
    assert not is_right(gated(sums + np.tile(bias[:16], 2)))
    assert not is_right(activate(z, "geglu"))
    assert dtype is float8_e4m3fn or not is_right(gated(z.astype(bfloat16).astype(np.float32)))


@pytest.mark.parametrize("half", [0, 1])
def test_one_lost_term_of_either_half_shows_on_exact_data(half):
    a, b = exact_operands("signs", 16, 16, 4096, bfloat16)
    z = a.astype(np.float32) @ b.astype(np.float32)
    assert gemm.verify(activate(z, "swiglu").astype(bfloat16), a, b, activation="swiglu", bound="exact")
    z[:, 8 * half] -= a[:, -1].astype(np.float32) * np.float32(b[-1, 8 * half])
    assert not gemm.verify(activate(z, "swiglu").astype(bfloat16), a, b, activation="swiglu", bound="exact")


def test_rounding_that_piles_up_in_either_half_is_explained_by_that_halfs_terms():
    k = 8192
    steady, piling = np.zeros(k, np.float32), np.full(k, 0.1, np.float32)
    steady[0] = 30
    a = np.ones((1, k), np.float32)
    for b in (np.stack([steady, piling], 1), np.stack([piling, steady], 1)):
        z = b.cumsum(0, np.float32)[-1:]
        assert gemm.verify(activate(z, "swiglu"), a, b, activation="swiglu")
        assert not gemm.verify(activate(z, "swiglu") * np.float32(1.002), a, b, activation="swiglu")


@pytest.mark.parametrize(
    ("z", "up", "right", "wrong"),
    [
        (2, INF, [INF], [-INF, NAN, 0]),
        (INF, -3, [-INF], [INF, NAN, 0]),
        (-INF, 3, [NAN, 0], [-INF, INF, 1]),
        (-100, INF, [-INF, NAN], [0]),  # fp32 has no number for the sigmoid
        (NAN, 0, [NAN], [0, INF]),
        (1e30, 1e30, [INF], [NAN, 3e38]),
        (1e-45, 1e38, [0, 1.4e-7], [1e-5]),
    ],
)
def test_special_values_go_through_a_gate_as_fp32_takes_them(z, up, right, wrong):
    a, b, bias = np.zeros((1, 1), np.float32), np.zeros((1, 2), np.float32), np.float32([z, up])
    found = [gemm.verify(np.float32([[d]]), a, b, bias=bias, activation="swiglu").ok for d in right + wrong]
    assert found == [True] * len(right) + [False] * len(wrong)


@pytest.mark.parametrize("gate", FIRST_FACTORS)
def test_a_gates_gradient_matches_finite_differences(gate):
    a, b, z, step = random(4, 8), random(8, 3), random(4, 6), 1e-6
    d = multiply(Call(a, b, activation=gate, gate={"z_in": z}))
    shifts = step * np.eye(2).repeat(3, 1)
    slopes = [(gated(z + shift, gate) - gated(z - shift, gate)) / (2 * step) for shift in shifts]
    np.testing.assert_allclose(d, np.hstack([a @ b * slope for slope in slopes]), atol=1e-8)
    assert verify_gradient(d, a, b, z, activation=gate)
    d[2, 4] *= 1 + 1e-9
    assert verify_gradient(d, a, b, z, activation=gate).index == (2, 4)


@pytest.mark.slow
def test_a_further_gate_needs_only_its_formula(tmp_path):
    """gpt-oss's, in a copy of the core whose `epilogue.py` alone differs."""
    shutil.copytree(Path(gemm.__file__).parent, tmp_path / "gemm")
    source = tmp_path / "gemm" / "epilogue.py"
    formula = "at_most(Z, 7) * sigmoid(1.702 * at_most(Z, 7)) * (1 - at_most(-1 * at_most(UP, 7), 7))"
    source.write_text(
        source.read_text().replace('    "swiglu": ', f'    "clamped": {formula},\n    "swiglu": ')
    )
    program = """
import torch, gemm
torch.manual_seed(0)
x, weight = (torch.randn(rows, 16).mul(1.5).requires_grad_() for rows in (16, 32))
z, up = (x @ weight.T).chunk(2, -1)
wanted = z.clamp(max=7) * torch.sigmoid(1.702 * z.clamp(max=7)) * (up.clamp(-7, 7) + 1)
found = gemm.matmul(x, weight.T, activation="clamped", backend="sm80", device="emulator")
both = [(y, *torch.autograd.grad(y.sum(), (x, weight))) for y in (found, wanted)]
torch.testing.assert_close(*both, rtol=1e-4, atol=1e-3)
with torch.no_grad():
    assert gemm.verify(found, x, weight.T, activation="clamped")
"""
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    subprocess.run([sys.executable, "-c", program], env={**os.environ, "PYTHONPATH": path}, check=True)
