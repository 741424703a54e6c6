"""Gates in every GPU kernel: the forward, the arguments that it saves, and the gradient that reads them."""

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn

import gemm
from gemm.runtime.call import Call
from gemm.runtime.plans import multiply
from gemm.verification import normal, verify_gradient

SM80 = {"tile_m": 32, "tile_n": 64, "warps_m": 2, "warps_n": 2, "step_bytes": 128, "stages": 2, "parts": 1}
FMA = SM80 | {"tile_m": 64, "step_bytes": 32}
SM90 = {"tile_m": 128, "tile_n": 160, "cluster_m": 1, "cluster_n": 1, "stages": 3, "slabs": 1, "split": 1}
SM90 |= {"parts": 1, "stream_k": 0, "persistent": True}
ONE_TILE = SM90 | {"persistent": False}
SM100 = {"pair": True, "cluster_m": 2, "cluster_n": 1, "tile_n": 160, "stages": 2, "split": 1, "parts": 1}
SINGLE = SM100 | {"pair": False, "cluster_m": 1}

#: The backend, its config, the type, the order of B, and N.
PATHS = {
    "sm80": ("sm80", SM80, bfloat16, "c", 40),
    "sm80-mn-major": ("sm80", SM80 | {"tile_n": 128}, np.float16, "r", 72),
    "sm80-odd": ("sm80", SM80, bfloat16, "r", 37),
    "sm80-parts": ("sm80", SM80 | {"parts": 2}, bfloat16, "c", 37),
    "sm80-fp8": ("sm80", SM80, float8_e4m3fn, "c", 40),
    "sm80-int8": ("sm80", SM80, np.int8, "c", 40),
    "sm80-fp64": ("sm80", SM80, np.float64, "r", 40),
    "sm80-fma": ("sm80", FMA, np.float32, "c", 40),
    "sm80-fma-mn-major": ("sm80", FMA | {"tile_n": 128, "lanes_m": 4}, np.float32, "r", 72),
    "sm90": ("sm90", SM90, bfloat16, "c", 168),
    "sm90-multicast": ("sm90", SM90 | {"cluster_m": 2, "cluster_n": 2, "tile_n": 96}, bfloat16, "c", 104),
    "sm90-mn-major": ("sm90", SM90 | {"tile_n": 256, "cluster_m": 2}, np.float16, "r", 264),
    "sm90-two-strips": ("sm90", SM90 | {"tile_m": 256, "tile_n": 80}, bfloat16, "c", 88),
    "sm90-one-tile": ("sm90", ONE_TILE | {"tile_m": 64, "tile_n": 48, "stages": 5}, bfloat16, "c", 56),
    "sm90-odd": ("sm90", SM90 | {"tile_n": 128}, bfloat16, "r", 83),
    "sm90-direct": ("sm90", ONE_TILE | {"tile_n": 32, "store": "direct"}, bfloat16, "c", 40),
    "sm90-parts": ("sm90", ONE_TILE | {"tile_n": 64, "parts": 2}, bfloat16, "c", 83),
    "sm90-stream-k": ("sm90", SM90 | {"tile_n": 96, "stream_k": 1}, bfloat16, "c", 88),
    "sm90-fp8": ("sm90", SM90 | {"tile_n": 128}, float8_e4m3fn, "c", 72),
    "sm90-int8": ("sm90", SM90 | {"tile_n": 64}, np.int8, "c", 40),
    "sm100": ("sm100", SM100, bfloat16, "c", 88),
    "sm100-multicast": ("sm100", SM100 | {"cluster_m": 4, "cluster_n": 2, "tile_n": 64}, bfloat16, "c", 72),
    "sm100-single": ("sm100", SINGLE | {"cluster_m": 2}, float8_e4m3fn, "c", 88),
    "sm100-mn-major": ("sm100", SINGLE | {"tile_n": 128}, np.float16, "r", 72),
    "sm100-pair-mn-major": ("sm100", SM100, np.float16, "r", 88),
    "sm100-odd": ("sm100", SINGLE | {"tile_n": 128}, bfloat16, "r", 83),
    "sm100-direct": ("sm100", SINGLE | {"tile_n": 32, "store": "direct"}, bfloat16, "c", 24),
    "sm100-parts": ("sm100", SM100 | {"parts": 2}, bfloat16, "c", 83),
    "sm100-split": ("sm100", SM100 | {"tile_n": 96, "split": 3}, bfloat16, "c", 83),
    "musa": ("musa", {"tile": 64}, np.float16, "c", 40),
    "musa-mn-major": ("musa", {"tile": 128, "stages": 2}, bfloat16, "r", 72),
    "musa-odd": ("musa", {"tile": 64}, bfloat16, "r", 37),
}
M, K = 35, 144


class Product:
    def __init__(self, path, device):
        backend, config, self.dtype, self.order, self.n = PATHS[path]
        self.out = self.dtype if np.dtype(self.dtype).itemsize > 1 else bfloat16
        self.where = {"backend": backend, "device": device, "config": config}
        self.a = normal((M, K), self.dtype, seed=1)
        self.options = {"alpha": 1 / (8192 if self.dtype is np.int8 else 8), "out_dtype": self.out}

    def b(self, columns, seed=2):
        return normal((K, columns), self.dtype, seed=seed, order=self.order)

    def run(self, b, gate=None, **arguments):
        return multiply(Call(self.a, b, **arguments, **self.options, **self.where, gate=gate))


def on_every_path(*quick):
    """On the emulator, and on a Hopper card for the backends that run there."""
    emulated = [
        pytest.param(path, "emulator", marks=[pytest.mark.slow] * (path not in quick)) for path in PATHS
    ]
    on_card = [pytest.param(path, "cuda:0", marks=pytest.mark.gpu) for path in PATHS if "sm100" not in path]
    return pytest.mark.parametrize(("path", "device"), emulated + on_card)


@on_every_path("sm80-fma", "sm100")
def test_a_gate_pairs_the_halves_of_every_term(path, device):
    product = Product(path, device)
    b, width = product.b(2 * product.n), 2 * product.n
    terms = {
        "c": normal((M, width), product.out, seed=3),
        "bias": normal((width,), product.out, seed=4),
        "scale_a": normal((M,), np.float32, seed=5),
        "scale_b": normal((width,), np.float32, seed=6),
        "activation": "geglu",
    }
    if path in ("sm90-mn-major", "sm90-two-strips", "sm90-odd", "sm90-fp8"):  # they lack the registers
        del terms["c"], terms["scale_b"]
    verdict = gemm.verify(product.run(b, **terms), product.a, b, **terms, **product.options)
    assert verdict, str(verdict)


@on_every_path("sm80-parts", "sm90", "musa")
def test_separate_halves_give_the_gate_and_its_saved_arguments(path, device):
    product = Product(path, device)
    b, bias = product.b(product.n), normal((product.n,), product.out, seed=4)
    up, bias_up = product.b(product.n, seed=7), normal((product.n,), product.out, seed=8)
    z = np.full((M, 2 * product.n), np.nan, product.out)
    d = product.run(b, {"b_up": up, "bias_up": bias_up, "z_out": z}, bias=bias, activation="swiglu")
    stacked = {"b": np.hstack([b, up]), "bias": np.hstack([bias, bias_up]), **product.options}
    for verdict in (
        gemm.verify(d, product.a, **stacked, activation="swiglu"),
        gemm.verify(z, product.a, **stacked),
    ):
        assert verdict, str(verdict)


@pytest.mark.parametrize(
    "activation", ["swiglu", *(pytest.param(x, marks=pytest.mark.slow) for x in ("geglu", "geglu_tanh"))]
)
@on_every_path("sm80", "sm90")
def test_the_gradient_writes_both_halves(path, device, activation):
    product = Product(path, device)
    b, z = product.b(product.n), normal((M, 2 * product.n), product.out, seed=9, std=3)
    d = product.run(b, {"z_in": z}, activation=activation)
    verdict = verify_gradient(d, product.a, b, z, activation=activation, **product.options)
    assert verdict, str(verdict)


ON_HOPPER = pytest.mark.parametrize(
    "device",
    [pytest.param("emulator", marks=pytest.mark.slow), pytest.param("cuda:0", marks=pytest.mark.gpu)],
)


@ON_HOPPER
@pytest.mark.parametrize("fields", [{"held": 0}, {"held": 3}, {"tile_m": 192, "tile_n": 64}, {"buffers": 1}])
def test_a_block_of_sm90_goes_from_tile_to_tile(device, fields):
    m, n, k = (650, 520, 320) if device == "emulator" else (4100, 2056, 1088)
    where = {"backend": "sm90", "device": device, "config": SM90 | fields, "activation": "swiglu"}
    a, b = normal((m, k), bfloat16, seed=1), normal((k, 2 * n), bfloat16, seed=2, order="c", std=k**-0.5)
    z = np.full((m, 2 * n), np.nan, bfloat16)
    d = multiply(Call(a, b, **where, gate={"z_out": z}))
    gradient = multiply(Call(a, b[:, :n], **where, gate={"z_in": z}))
    for verdict in (
        gemm.verify(d, a, b, activation="swiglu"),
        gemm.verify(z, a, b),
        verify_gradient(gradient, a, b[:, :n], z, activation="swiglu"),
    ):
        assert verdict, str(verdict)


@ON_HOPPER
@pytest.mark.parametrize("tile_n", [128, 96, 48])
def test_each_half_has_its_own_block_scales_on_sm90(device, tile_n):
    a, b = normal((M, 384), float8_e4m3fn, seed=1), normal((384, 512), float8_e4m3fn, seed=2, order="c")
    for block in ((128, 128), (128, 1)):
        call = {
            "scale_a": gemm.Scale(normal((M, 3), np.float32, seed=3), (1, 128)),
            "scale_b": gemm.Scale(normal((3, 512 // block[1]), np.float32, seed=4, std=0.1), block),
            "activation": "swiglu",
        }
        d = gemm.matmul(a, b, **call, backend="sm90", device=device, config=SM90 | {"tile_n": tile_n})
        verdict = gemm.verify(d, a, b, **call)
        assert verdict, str(verdict)


@ON_HOPPER
def test_experts_are_gated_in_both_passes_on_sm90(device):
    ends, n = np.int32([70, 70, 75, 300]), 104
    a, b = normal((310, 128), bfloat16, seed=1), normal((4, 128, 2 * n), bfloat16, seed=2, order="c", std=0.1)
    call = {"offsets": ends, "activation": "swiglu", "backend": "sm90", "device": device, "config": SM90}
    z = np.full((310, 2 * n), np.nan, bfloat16)
    d = multiply(Call(a, b, **call, gate={"z_out": z}))
    assert gemm.verify(d, a, b, offsets=ends, activation="swiglu")
    assert gemm.verify(z, a, b, offsets=ends)
    gradient = multiply(Call(a, b[..., :n], **call, gate={"z_in": z}))
    assert not gradient[300:].astype(np.float32).any()
    for expert, rows in ((0, slice(0, 70)), (2, slice(70, 75)), (3, slice(75, 300))):
        assert verify_gradient(gradient[rows], a[rows], b[expert, :, :n], z[rows], activation="swiglu")
