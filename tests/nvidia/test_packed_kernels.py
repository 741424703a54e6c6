"""sm90 and sm80 multiply 16-bit activations by packed weights, however the product is cut up."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import gemm
from gemm import DType, Operand
from gemm.codec.planes import join, split
from gemm.formats import parse_format
from gemm.packing import Packing
from gemm.runtime.call import Call
from gemm.runtime.dispatch import packing_on
from gemm.runtime.plans import multiply
from gemm.verification import normal, round_to, verify_gradient
from gemm.verification.packed_data import packed_data

FORMATS = (
    "int4",
    "int4:fp16:1x32:zero_points",
    "int4:fp32:1x32:zero_points:permuted",
    "int4:bf16:row:zero_points",
    "mxfp4",
    "nvfp4",
    "fp8",
    "fp8:1x64",
    "mxfp8",
)
ONE_TILE = {"tile_m": 64, "tile_n": 32, "slabs": 1, "split": 1, "persistent": False, "cluster_m": 1}
PERSISTENT = ONE_TILE | {"tile_m": 128, "persistent": True}
AMPERE = {"tile_m": 16, "tile_n": 256, "warps_m": 1, "warps_n": 4, "parts": 1}
PATHS = {
    "sm90": ("sm90", ONE_TILE),
    "sm90-two-strips": ("sm90", PERSISTENT | {"tile_m": 256, "slabs": 2}),
    "sm90-multicast": ("sm90", PERSISTENT | {"cluster_m": 2, "tile_n": 144}),
    "sm90-parts": ("sm90", ONE_TILE | {"parts": 2}),
    "sm90-stream-k": ("sm90", PERSISTENT | {"stream_k": 2}),
    "sm80": ("sm80", AMPERE),
    "sm80-parts": ("sm80", AMPERE | {"tile_m": 32, "tile_n": 128, "warps_m": 2, "parts": 2}),
}
M, K = 19, 328

everywhere = pytest.mark.parametrize("device", ["emulator", pytest.param("cuda:0", marks=pytest.mark.gpu)])
on_both = pytest.mark.parametrize("backend", ["sm90", "sm80"])


def weights(format, n, k=K, batch=(), seed=0):
    """With every code, and with scales that differ from row to row."""
    operand = Operand.factor("b", parse_format(format), (*batch, k, n))
    drawn = packed_data(operand, "random", seed, is_b=True)
    return gemm.Packed(drawn.data, drawn.packing).T


def on(path, device):
    backend, config = PATHS[path]
    return {"backend": backend, "device": device, "config": config}


def check(a, b, where, **call):
    product = gemm.grouped_matmul if "offsets" in call else gemm.matmul
    verdict = gemm.verify(product(a, b, **call, **where), a, b, **call)
    assert verdict, str(verdict)


def every_pairing(format):
    """256 rows of 256. Each has one scale and every finite code. In FP8, row 1 also has a NaN."""
    packing = Packing(parse_format(format), 256, 256)
    planes = split(np.zeros(packing.nbytes, np.uint8), packing)
    codes = np.tile(np.arange(256, dtype=np.uint8), (256, 1))
    planes["codes"] = (
        codes % 16 if packing.format.element.bits == 4 else np.where(codes & 127 == 127, 0, codes)
    )
    planes["codes"][1, 5] |= 127 * (packing.format.element is DType.e4m3)
    shape, dtype = planes["scales"].shape, packing.format.scales[0].dtype
    patterns = codes.T[:, : shape[1]].astype(f"u{dtype.itemsize}")
    patterns = patterns * (0x01010101 % 2**dtype.bits) if dtype.bits > 8 else patterns
    planes["scales"] = patterns.view(planes["scales"].dtype)
    planes |= {name: np.ones((1, 1), np.float32) for name in ("multiplier", "divisor") if name in planes}
    planes |= {"zero_points": (codes + codes.T)[:, : shape[1]] % 16} if "zero_points" in planes else {}
    return gemm.Packed(join(planes, packing), packing)


@everywhere
@pytest.mark.parametrize("dtype", [bfloat16, np.float16], ids=["bf16", "fp16"])
@pytest.mark.parametrize(
    "format", ["mxfp4", "nvfp4", "mxfp8", "int4", "int4:fp16:1x32:zero_points", "int4:fp32", "fp8:1x32"]
)
@on_both
@pytest.mark.slow_unless(
    lambda format, dtype, backend: (format, dtype, backend) == ("mxfp4", bfloat16, "sm90")
)
def test_each_weight_is_rounded_once_at_every_scale(backend, format, dtype, device, monkeypatch):
    monkeypatch.setenv("GEMM_EMULATOR_ARCH", backend)  # an A100 has no instruction to convert e4m3
    w = every_pairing(format)
    rows = np.eye(256, dtype=dtype)[: 256 if w.packing.format.element.bits == 8 else 32]
    found = gemm.matmul(rows, w.T, out_dtype="fp32", backend=backend, device=device)
    with np.errstate(all="ignore"):
        wanted = round_to(w.dequantize(), DType.parse(dtype)).astype(np.float32).T
    # An infinite weight meets zeros too, and so spoils its whole column.
    is_finite = np.isfinite(wanted).all(0)
    assert is_finite.sum() > 100
    assert np.array_equal(found[:, is_finite], wanted[: len(rows), is_finite])
    assert not np.isfinite(found[:, ~is_finite]).any()


@everywhere
@pytest.mark.parametrize("n", [128, 83, 552])
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("path", ["sm90", "sm80"])
@pytest.mark.slow_unless(lambda format, n: (format, n) == ("int4:fp16:1x32:zero_points", 83))
def test_a_gates_up_half_may_start_at_any_row(path, format, n, device):
    check(
        normal((M, K), bfloat16, seed=1, std=0.1),
        weights(format, 2 * n),
        on(path, device),
        activation="swiglu",
    )


@everywhere
@pytest.mark.parametrize("activation", ["gelu", "geglu"])
@pytest.mark.parametrize("path", PATHS)
@pytest.mark.slow
def test_every_term_of_the_epilogue_applies(path, activation, device):
    terms = {
        "c": normal((M, 272), np.float16, seed=3),
        "bias": normal((272,), np.float16, seed=4),
        "scale_a": normal((M,), np.float32, seed=5),
    }
    if path == "sm90-two-strips":  # which lacks the registers
        del terms["c"], terms["scale_a"]
    a, b = normal((M, K), np.float16, seed=1), weights("nvfp4", 272)
    where = on(path, device)
    if (path, activation) == ("sm90-multicast", "geglu"):  # only a narrower tile has the registers
        where["config"] = where["config"] | {"tile_n": 64}
    check(a, b, where, **terms, activation=activation, alpha=0.01)


@everywhere
@pytest.mark.parametrize("path", PATHS)
@pytest.mark.slow_unless(lambda path: path == "sm90")
def test_separate_halves_keep_their_own_factors_and_save_their_arguments(path, device):
    a, (b, up) = (
        normal((M, K), bfloat16, seed=1, std=0.01),
        (weights("nvfp4", 72, seed=seed) for seed in (0, 1)),
    )
    z = np.full((M, 144), np.nan, bfloat16)
    d = multiply(Call(a, b, **on(path, device), activation="swiglu", gate={"b_up": up, "z_out": z}))
    assert gemm.verify(z[:, :72], a, b)
    assert gemm.verify(z[:, 72:], a, up)
    gate, lift = np.split(z.astype(np.float64), 2, 1)
    assert np.allclose(d.astype(np.float64), gate / (1 + np.exp(-gate)) * lift, rtol=2**-4, atol=2**-8)


@everywhere
@pytest.mark.parametrize("path", ["sm90", "sm80"])
@pytest.mark.slow
def test_a_gates_gradient_takes_packed_weights(path, device):
    a, b, z = normal((M, K), bfloat16, seed=1), weights("mxfp4", 72), normal((M, 144), bfloat16, seed=2)
    d = multiply(Call(a, b, **on(path, device), activation="swiglu", gate={"z_in": z}))
    assert verify_gradient(d, a, b.dequantize().astype(bfloat16), z, activation="swiglu")


@everywhere
@pytest.mark.parametrize("activation", [None, "swiglu"])
@pytest.mark.parametrize("format", ["int4:permuted", "mxfp4", "nvfp4", "fp8"])
@on_both
@pytest.mark.slow_unless(
    lambda backend, format, activation: (backend, format, activation) == ("sm90", "int4:permuted", "swiglu")
)
def test_each_expert_has_its_own_planes(backend, format, activation, device):
    a, b = normal((90, K), bfloat16, seed=1, std=0.1), weights(format, 144, batch=(4,))
    where = {"backend": backend, "device": device}
    check(a, b, where, offsets=np.int32([3, 3, 70, 85]), activation=activation)


@everywhere
@on_both
@pytest.mark.parametrize("format", ["int4", "nvfp4"])
@pytest.mark.slow
def test_an_experts_halves_may_be_separate(backend, format, device):
    a = normal((90, K), bfloat16, seed=1, std=0.01)
    b, up = (weights(format, 72, batch=(4,), seed=seed) for seed in (0, 1))
    call = {"offsets": np.int32([3, 3, 70, 85]), "activation": "swiglu"}
    d = multiply(Call(a, b, **call, gate={"b_up": up}, backend=backend, device=device))
    dtype = bfloat16 if format == "int4" else np.float32  # the kernels keep NVFP4's weights exact
    both = np.concatenate([b.dequantize(), up.dequantize()], -1).astype(dtype)
    verdict = gemm.verify(d, a.astype(dtype), both, **call)
    assert verdict, str(verdict)


@everywhere
@on_both
@pytest.mark.slow
def test_each_matrix_of_a_batch_has_its_own_permutation(backend, device):
    a, b = normal((2, 1, M, K), np.float16, seed=1, order="c"), weights("int4:permuted", 40, batch=(3,))
    check(a, b, {"backend": backend, "device": device})


@everywhere
@pytest.mark.parametrize("split", [2, 3, 8])
@pytest.mark.parametrize("tile_n", [8, 32, 64])
@pytest.mark.slow
def test_two_teams_add_their_sums_across_a_cluster(tile_n, split, device):
    where = on("sm90", device) | {"config": ONE_TILE | {"tile_n": tile_n, "slabs": 4, "split": split}}
    a, b = normal((M, 2880), bfloat16, seed=1), weights("int4", 70, 2880)
    assert "two-teams" in gemm.plan(a, b, **where).variants
    check(a, b, where)


@everywhere
@pytest.mark.slow
def test_an_invariant_row_has_the_same_bits_in_every_tile(device):
    n = 136 if device == "emulator" else 4104  # enough to fill the card, so that more rows take wider tiles
    a, b = normal((300, 1024), bfloat16, seed=1), weights("int4", n, 1024)
    where = {"backend": "sm90", "device": device, "batch_invariant": True, "out_dtype": "fp32"}
    assert len({gemm.plan(a[:m], b, **where).kernel for m in (1, 40, 300)}) > 1
    assert len({gemm.matmul(a[:m], b, **where)[0].tobytes() for m in (1, 40, 300)}) == 1


@on_both
def test_separate_halves_that_are_permuted_are_refused(backend):
    a, b = normal((M, K), bfloat16, seed=1), weights("int4:permuted", 72)
    with pytest.raises(gemm.Unsupported, match="act-order"):
        multiply(Call(a, b, backend=backend, device="emulator", activation="swiglu", gate={"b_up": b}))


def test_on_blackwell_a_weight_takes_the_order_of_the_backend_that_will_multiply_it(monkeypatch):
    monkeypatch.setenv("GEMM_EMULATOR_ARCH", "sm_100")
    packing = Packing(parse_format("nvfp4"), 64, 256)
    orders = {name: packing_on("emulator", packing, name) for name in ("sm80", "sm100")}
    assert orders["sm80"] != orders["sm100"]
    assert packing_on("emulator", packing, a="bf16") == orders["sm80"]
    assert packing_on("emulator", packing, a="nvfp4") == orders["sm100"]

    x, w = normal((16, 256), bfloat16, seed=1), gemm.pack(normal((64, 256), np.float32, seed=2), "nvfp4")
    x = gemm.DeviceArray.from_numpy(x, "emulator")
    assert w.beside(x, None).packing == orders["sm80"]
    assert w.beside(gemm.Packed(x, packing), None).packing == orders["sm100"]


@everywhere
@on_both
@pytest.mark.parametrize("n", [72, 67])
@pytest.mark.slow
def test_the_heaviest_format_and_epilogue_together_still_have_a_kernel(backend, n, device):
    a, b = normal((M, K), bfloat16, seed=1, std=0.1), weights("fp8:1x32", 2 * n)
    terms = {
        "c": normal((M, 2 * n), np.float32, seed=3),
        "bias": normal((2 * n,), np.float32, seed=4),
        "scale_a": normal((M,), np.float32, seed=5),
        "out_dtype": "fp32",
    }
    z = np.full((M, 2 * n), np.nan, np.float32)
    d = multiply(Call(a, b, **terms, activation="geglu", backend=backend, device=device, gate={"z_out": z}))
    assert gemm.verify(d, a, b, **terms, activation="geglu")
    assert gemm.verify(z, a, b, **terms)
