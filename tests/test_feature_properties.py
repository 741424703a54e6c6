"""Whatever mix of a packed format, a gate and groups a call has, a backend gives NumPy's answer.

The weights are drawn from their format's own grid, so `pack` must keep them, and the oracle multiplies them
as they were drawn. It shares no code with gemm.
"""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from scipy.special import erf, expit

import gemm

SIZES = (1, 2, 7, 8, 17, 33, 64, 65, 130)
DEPTHS = (2, 15, 16, 34, 64, 127, 130, 264)
E2M1 = (-6, -4, -3, -2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3, 4, 6)
#: A format, its keywords, its block, its grid, and the values that make a block's scale a power of two.
FORMATS = [
    *(
        ("int4", {"group_size": size, "zero_points": True}, (1, width), range(-zero, 16 - zero), ends)
        for size, width, zero in ((32, 32, 0), (64, 64, 5), (128, 128, 15), ("row", 512, 8))
        for ends in [(-zero, 15 - zero)]
    ),
    ("fp8", {}, (128, 128), range(-7, 8), (7, -7)),
    ("fp8", {"group_size": 64}, (1, 64), range(-7, 8), (7, -7)),
    ("mxfp8", {}, (1, 32), range(-7, 8), (7, -7)),
    ("mxfp4", {}, (1, 32), E2M1, (6, -6)),
    ("nvfp4", {}, (1, 16), E2M1, (6, -6)),
]
GATES = {
    "swiglu": lambda z: z * expit(z),
    "geglu": lambda z: z * (1 + erf(z / 2**0.5)) / 2,
    "geglu_tanh": lambda z: z * (1 + np.tanh((2 / np.pi) ** 0.5 * (z + 0.044715 * z**3))) / 2,
}
#: It brings the sums to where the gates curve.
ALPHA = 2.0**-5


def one_of(random, choices):
    return choices[random.integers(len(choices))]


def on_the_grid(random, shape, recipe):
    """The values [..., N, K] in fp64, and the same packed. Each block has its own scale."""
    name, keywords, (height, width), grid, ends = recipe
    values = random.choice(np.float64(grid), shape)
    values[..., 0::16], values[..., 1::16] = ends
    *stack, n, k = shape
    scales = 2.0 ** random.integers(-2, 2, (*stack, -(-n // height), -(-k // width)))
    values *= scales.repeat(height, -2).repeat(width, -1)[..., :n, :k]
    packed = gemm.pack(values.astype(np.float32), name, **keywords)
    assert np.array_equal(packed.dequantize(), values), (name, keywords, shape)
    return values, packed


def dense(random, shape, dtype):
    values = random.integers(-3, 4, shape).astype(np.float64)
    return values, np.asarray(values, dtype, order=one_of(random, "CCF") if len(shape) == 2 else "C")


def random_ends(random, length):
    """Groups may be empty, and may leave some of the axis over."""
    ends = np.sort(random.integers(0, length + 1, one_of(random, (1, 2, 5, 9))))
    ends[-1] = one_of(random, (ends[-1], length))
    return ends.astype(np.int32)


def check_groups_along_k(random, m, n, k, dtype, where):
    (a, stored_a), (b, stored_b) = dense(random, (m, k), dtype), dense(random, (k, n), dtype)
    ends = random_ends(random, k)
    wanted = [ALPHA * a[:, start:end] @ b[start:end] for start, end in zip([0, *ends], ends, strict=False)]
    np.testing.assert_array_equal(gemm.grouped_matmul(stored_a, stored_b, ends, **where), wanted)


@pytest.mark.parametrize(
    ("backend", "device", "seed"),
    [
        *(("reference", "cpu", seed) for seed in range(90)),
        *((name, "emulator", seed) for name in ("sm80", "sm90", "sm100") for seed in range(27)),
        *(
            pytest.param(name, "cuda:0", seed, marks=[pytest.mark.gpu, pytest.mark.slow])
            for name in ("sm80", "sm90")
            for seed in range(27)
        ),
    ],
)
@pytest.mark.slow_unless(lambda device: device == "cpu")
def test_a_random_mix_of_features_gives_numpys_answer(backend, device, seed):
    random = np.random.default_rng([seed, *backend.encode()])
    m, n, k = one_of(random, SIZES), one_of(random, SIZES), one_of(random, DEPTHS)
    dtype = one_of(random, (bfloat16, np.float16))
    where = {"backend": backend, "device": device, "alpha": ALPHA, "out_dtype": "fp32"}
    if seed % 9 == 8:
        return check_groups_along_k(random, m, n, k, dtype, where)

    gate, ends = one_of(random, (None, *GATES)), one_of(random, (None, random_ends(random, m)))
    # sm100 multiplies a packed weight only by activations in its own format, and then takes no experts.
    recipe = one_of(random, FORMATS[-3:] if backend == "sm100" else FORMATS) if seed % 3 else None
    ends = None if recipe and backend == "sm100" else ends
    shape = (*(() if ends is None else ends.shape), 2 * n if gate else n, k)
    w, stored_w = on_the_grid(random, shape, recipe) if recipe else dense(random, shape, dtype)
    packs_x = recipe and (backend == "sm100" or (backend == "reference" and seed % 2))
    x, stored_x = on_the_grid(random, (m, k), recipe) if packs_x else dense(random, (m, k), dtype)
    bias = random.integers(-2, 3, shape[:-1]) * (has_bias := one_of(random, (False, True)))
    options = {"activation": gate, "bias": bias.astype(np.float32) if has_bias else None, **where}

    b = stored_w.T if recipe else stored_w.swapaxes(-1, -2)
    if ends is None:
        got, z = gemm.matmul(stored_x, b, **options), ALPHA * x @ w.T + bias
    else:
        got, z = gemm.grouped_matmul(stored_x, b, ends, **options), np.zeros((m, shape[-2]))
        for row, group in enumerate(np.searchsorted(ends, np.arange(ends[-1]), "right")):
            z[row] = ALPHA * w[group] @ x[row] + bias[group]
    # The sums are exact, and one lost term moves them by ALPHA / 64 or more. Gates and nvfp4's divisor round.
    wanted, up = (GATES[gate](z[:, :n]) * z[:, n:], z[:, n:]) if gate else (z, 0)
    assert got.shape == wanted.shape
    assert (abs(got - wanted) <= 1e-5 * (1 + abs(wanted) + abs(up))).all()
    return None
