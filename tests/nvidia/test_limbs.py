"""True fp32 on tensor cores meets fp32's own bounds on any data, and is chosen only where it pays."""

import numpy as np
import pytest

import gemm
from gemm import DeviceArray
from gemm.runtime.dispatch import automatic_backends, find_backend, survey
from gemm.verification import PATTERNS, exact_operands, normal
from gemm_nvidia_common import sections
from gemm_tools.bench.case import Case

LARGEST = float(np.finfo(np.float32).max)
#: One small kernel for every size.
CONFIGS = {
    "sm90": {"tile_m": 64, "tile_n": 64, "split": 1, "persistent": False},
    "sm100": {"tile_n": 64, "pair": False, "cluster_m": 1, "cluster_n": 1, "split": 1},
    "sm80": {"tile_m": 64, "tile_n": 64, "limbs": True, "blocks_per_sm": 1},
}
CUTS = {
    "sm90": [
        {"tile_m": 256, "tile_n": 128, "persistent": True, "stream_k": 0},
        {"tile_m": 128, "tile_n": 128, "persistent": True, "cluster_m": 2, "stream_k": 0},
        {"tile_m": 128, "tile_n": 104, "persistent": True, "stream_k": 1},
        {"tile_m": 128, "tile_n": 64, "split": 2, "parts": 2},
    ],
    "sm100": [
        {"tile_n": 128, "pair": True, "cluster_m": 2, "cluster_n": 1, "stages": 3},
        {"tile_n": 96, "pair": True, "cluster_m": 2, "cluster_n": 2},
        {"tile_n": 16, "pair": False, "cluster_m": 1, "parts": 2},
        {"tile_n": 32, "split": 2},
    ],
    "sm80": [
        {"limbs": True, "tile_m": 128, "tile_n": 128},
        {"limbs": True, "tile_m": 128, "tile_n": 64, "stages": 2},
        {"limbs": True, "tile_m": 16, "tile_n": 128},
        {"limbs": True, "tile_m": 64, "tile_n": 64, "parts": 3},
    ],
}
PLACES = [
    pytest.param(("sm90", "emulator"), id="sm90"),
    *(pytest.param((name, "emulator"), id=name, marks=pytest.mark.slow) for name in ("sm100", "sm80")),
    *(pytest.param((name, "cuda:0"), id=f"{name}-gpu", marks=pytest.mark.gpu) for name in ("sm90", "sm80")),
]


@pytest.fixture(params=PLACES)
def where(request):
    """The keywords of `matmul` that force limbs."""
    backend, device = request.param
    return {
        "backend": backend,
        "device": device,
        "config": CONFIGS[backend] | {"parts": 1, "store": "direct"},
    }


def product(where, a, b):
    plan = gemm.plan(a, b, **where)
    assert "mma-limbs" in plan.variants
    return plan(a, b)


def binades(random, most, shape):
    return np.exp2(random.integers(-most, most + 1, shape))


def opposed(a, b, random, most):
    """Each term is ordinary, but its factors are as far apart as the range allows."""
    factors = binades(random, most, len(b))
    return a * factors, b / factors[:, None]


def below_the_last_bit(a, b, random):
    """Each run starts with a 1, beside which a tensor core cuts off all of the other terms."""
    a = np.full(a.shape, 2.0**-25 * 0.996)
    a[:, ::32] = np.resize([1, -1], a[:, ::32].shape[1]) ** np.arange(len(a))[:, None]
    return a, np.ones(b.shape)


def cancelling(a, b, random):
    half = len(b) // 2
    a[:, half : 2 * half], b[half : 2 * half] = a[:, :half], -b[:half] * (1 + 2**-20)
    return a, b


def not_finite(a, b, random):
    for matrix in (a, b):
        matrix.flat[random.integers(matrix.size, size=8)] = [np.inf, -np.inf, np.nan, 0] * 2
    return a, b


#: Each turns normal A and B into data of its kind.
DATA = {
    "normal": lambda a, b, random: (a, b),
    "positive": lambda a, b, random: (abs(a), abs(b)),
    "wide rows": lambda a, b, random: (a * binades(random, 30, a.shape), b * binades(random, 30, b.shape)),
    "far apart": lambda a, b, random: opposed(a, b, random, 100),
    "the whole range": lambda a, b, random: opposed(a, b, random, 125),
    "subnormal a": lambda a, b, random: (a * 2.0**-135, b * 2.0**100),
    "subnormal b": lambda a, b, random: (a * 2.0**100, b * 2.0**-145),
    "subnormal results": lambda a, b, random: (abs(a) * 2.0**-73, abs(b) * 2.0**-73),
    "the largest": lambda a, b, random: (np.sign(a) * LARGEST, b * 2.0**-20),
    "sums that overflow when scaled": lambda a, b, random: (a * 2.0**40, b * 2.0**40),
    "terms that overflow when scaled": lambda a, b, random: cancelling(a * 2.0**50, b * 2.0**50, random),
    "sums that overflow": lambda a, b, random: (a * 2.0**62, b * 2.0**62),
    "the largest small limbs": lambda a, b, random: [x * 0 + 1 + 2**-8 - 2**-17 - 2**-23 for x in (a, b)],
    "below the last bit": below_the_last_bit,
    "cancelling": cancelling,
    "not finite": not_finite,
}


def data(kind, m, n, k):
    random = np.random.default_rng(k)
    factors = DATA[kind](random.standard_normal((m, k)), random.standard_normal((k, n)), random)
    return [x.astype(np.float32) for x in factors]


@pytest.mark.parametrize("k", [1, 19, 70, 700, 4100])
@pytest.mark.parametrize("kind", DATA)
@pytest.mark.slow_unless(lambda kind, k: k == 70 and kind in ("subnormal b", "the whole range", "not finite"))
def test_it_meets_the_bound_of_fp32(where, kind, k):
    a, b = data(kind, 40, 56, k)
    bound = "tight" if kind in ("normal", "positive") else "general"
    verdict = gemm.verify(product(where, a, b), a, b, bound=bound)
    assert verdict, verdict


@pytest.mark.parametrize("k", [1, 2, 200])
@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.slow_unless(lambda pattern, k: (pattern, k) == ("selection", 200))
def test_exact_data_gives_exact_results(where, pattern, k):
    a, b = exact_operands(pattern, 40, 56, k, "fp32", layout="cc")
    assert gemm.verify(product(where, a, b), a, b, bound="exact")


def test_the_identity_keeps_every_bit_of_every_finite_value(where):
    values = np.random.default_rng(0).integers(0, 0x7F800000, (64, 64), np.uint32).view(np.float32)
    values[:32] = np.minimum(values[:32], 2.0**81)  # or most sums would be worked out again
    identity = np.eye(64, dtype=np.float32)
    assert np.array_equal(product(where, values, identity), values)
    assert np.array_equal(product(where, identity, -values.T), -values.T)


@pytest.mark.slow
def test_an_element_has_the_same_bits_whatever_other_rows_and_columns_hold(where):
    a, b = data("normal", 40, 56, 200)
    before = product(where, a, b)
    a[3, 5], b[7, 9] = np.nan, LARGEST
    others = np.ix_(np.arange(40) != 3, np.arange(56) != 9)
    assert np.array_equal(product(where, a, b)[others], before[others])


@pytest.mark.slow
@pytest.mark.parametrize("index", range(4))
def test_sums_are_mended_under_every_way_of_cutting_k(where, index):
    where["config"] = CUTS[where["backend"]][index]
    a, b = data("not finite", 264, 136, 300)
    a[::50, ::70], b[::70] = LARGEST, b[::70] * 2.0**-120
    assert gemm.verify(product(where, a, b), a, b)


@pytest.mark.slow
def test_mended_sums_go_through_the_epilogue_in_place(where):
    a, b = data("the whole range", 72, 40, 100)
    c, bias = normal((72, 40), "fp32"), normal((40,), "fp32")
    options = {"bias": bias, "alpha": 0.5, "beta": 2.0, "activation": "gelu"}
    d = c.copy()
    gemm.matmul(a, b, c=d, out=d, **where, **options)
    assert gemm.verify(d, a, b, c=c, **options)


@pytest.mark.slow
def test_any_strides_and_broadcast_batches_are_split_and_mended(where):
    a, b = data("the whole range", 120, 63, 70)
    a = a.reshape(3, 1, 40, 70)
    device = find_backend(where["backend"]).open(where["device"])
    whole_a, whole_b = DeviceArray.from_numpy(a, device), DeviceArray.from_numpy(b, device)
    backwards = whole_a.view((3, 1, 40, 70), (2800, 0, -70, 1), 39 * 70)
    every_third = whole_b.view((2, 70, 21), (1, 63, 3), 1)
    d = gemm.matmul(backwards, every_third, **where)
    assert gemm.verify(d, a[:, :, ::-1], np.stack([b[:, 1::3], b[:, 2::3]]))


@pytest.mark.slow
@pytest.mark.parametrize(("batch", "m", "n"), [((), 600, 522), ((), 257, 514), ((3, 2), 100, 140)])
def test_a_product_whose_limbs_would_not_fit_is_done_in_sections(device, monkeypatch, batch, m, n):
    monkeypatch.setattr(sections, "MOST_LIMB_BYTES", 200 << 10)
    a, b = normal((*batch, m, 50), "fp32"), normal((*batch, 50, n), "fp32", seed=1)
    a[..., -1, -1], b[..., -1, :] = LARGEST, 2.0**-120
    terms = {
        "c": normal((*batch, m, n), "fp32", seed=2),
        "bias": normal((n,), "fp32", seed=3),
        "scale_a": normal((m,), "fp32", seed=4),
    }
    plan = gemm.plan(a, b, backend="sm90", device=device.name, **terms)
    assert plan.scratch_bytes <= 201 << 10
    assert gemm.verify(plan(a, b, **terms), a, b, **terms)


def chosen(case, card="h100"):
    sheet = find_backend("sm80").cards()[card]
    backends = [one for one in automatic_backends("cuda") if card in getattr(one, "cards", dict)()]
    return next(one for one in survey(case.problem(), backends, sheet, ()) if hasattr(one, "configs"))


@pytest.mark.parametrize(
    ("case", "backend"),
    [
        (Case("", 1024, 1024, 1024, "fp32", "rc"), "sm90"),
        (Case("", 512, 512, 512, "fp32", "cr", 16), "sm90"),
        (Case("", 16, 4096, 4096, "fp32", "rc"), "sm80"),
        (Case("", 4096, 4096, 8, "fp32", "rr"), "sm80"),
        (Case("", 128, 128, 128, "fp32", "rr"), "sm80"),
        (Case("", 16, 16, 16, "fp32", "rr", 20_000), "sm80"),
        (Case("", 1024, 1024, 1 << 20, "fp32", "cr"), "sm80"),
        (Case("", 4096, 4096, 4096, "fp32", batch_invariant=True), "sm80"),
        (Case("", 4096, 4096, 4096, "fp32", activation="swiglu"), "sm80"),
        (Case("", 4096, 4096, 4096, "fp32", experts=4), "sm80"),
    ],
    ids=lambda value: getattr(value, "shape", value),
)
def test_it_is_the_default_only_where_it_can_run_and_pays(case, backend):
    assert chosen(case).backend.name == backend


@pytest.mark.parametrize("card", ["a100", "rtx4090", "b200"])
def test_it_is_the_default_on_no_card_whose_rounding_has_not_been_seen(card):
    offer = chosen(Case("", 4096, 4096, 4096, "fp32"), card)
    assert (offer.backend.name, offer.configs[0].limbs) == ("sm80", False)


def test_scratch_memory_is_bounded_however_large_the_product():
    offer = chosen(Case("", 30_000, 20_001, 16_384, "fp32"))
    design = offer.backend._whole_design(offer.spec, offer.configs[0], offer.device)
    assert "mma-limbs" in design.variants
    assert design.scratch_bytes <= (1 << 30) + (64 << 20)


def test_a_named_backend_says_which_one_takes_a_gate():
    a = np.ones((64, 64), np.float32)
    with pytest.raises(gemm.Unsupported, match=r"gates .* in true fp32; backend sm80 can"):
        gemm.matmul(a, a, activation="swiglu", backend="sm90", device="emulator")


def hard_for_any_kernel(kind, side):
    random = np.random.default_rng(0)
    if kind != "ill-conditioned":
        return data(kind, side, side, side)
    (u, _), (v, _) = (np.linalg.qr(random.standard_normal((side, side))) for _ in "uv")
    values = np.logspace(0, -6, side)
    return [x.astype(np.float32) for x in ((u * values) @ v.T, (v / values) @ u.T)]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["normal", "positive", "wide rows", "far apart", "ill-conditioned"])
def test_its_error_is_no_worse_than_that_of_cublas(kind):
    a, b = hard_for_any_kernel(kind, 1024)
    exact, size = a.astype(np.float64) @ b, abs(a).astype(np.float64) @ abs(b)
    ours, theirs = (
        abs(gemm.matmul(a, b, backend=backend, device="cuda") - exact) / size
        for backend in ("sm90", "cublas")
    )
    print(kind, *(f"mean {error.mean():.2e}, most {error.max():.2e};" for error in (ours, theirs)))
    assert ours.mean() <= theirs.mean()
    assert ours.max() <= theirs.max()
