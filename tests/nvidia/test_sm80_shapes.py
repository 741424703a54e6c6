"""sm80's kernels for a matrix times a few vectors and for batches of tiny matrices, at their own shapes."""

import itertools
import random
from dataclasses import replace

import numpy as np
import pytest

import gemm
from gemm.verification import normal
from gemm_nvidia_sm80 import Sm80
from gemm_tools.bench.case import Case

H100 = Sm80().cards()["h100"]
on_both = pytest.mark.parametrize(
    "device",
    [pytest.param("emulator", marks=pytest.mark.slow), pytest.param("cuda:0", marks=pytest.mark.gpu)],
)


def chosen(case, **fixed):
    return Sm80().configs(case.problem().spec, H100, fixed)[0]


def stored(shape, dtype, rng):
    """In either order, and dense, or a view with padded or spaced lines, or reversed."""
    *batch, rows, columns = shape
    if is_turned := rng.random() < 0.5:
        rows, columns = columns, rows
    style = rng.choice(["dense", "dense", "padded", "spaced", "reversed"])
    pitch = {"padded": columns + 4, "spaced": 2 * columns}.get(style, columns)
    whole = normal((*batch, rows, pitch), dtype, seed=rng.randrange(1000))
    view = {"spaced": whole[..., ::2], "reversed": whole[::-1, ..., ::-1]}.get(style, whole[..., :columns])
    return view.swapaxes(-1, -2) if is_turned else view


def check(kernel, device, a, b, rng):
    options = {}
    if rng.random() < 0.25:
        c = stored(np.matmul(a, b).shape, a.dtype, rng)
        options = {"c": c, "beta": 0.5, "bias": normal(b.shape[-1:], a.dtype), "activation": "relu"}
    plan = gemm.plan(a, b, backend="sm80", device=device, **options)
    assert plan.config.kernel == kernel
    verdict = gemm.verify(
        plan(a, b, **{x: options[x] for x in options if x != "activation"}), a, b, **options
    )
    assert verdict, f"{plan.spec} under {plan.config}: {verdict}"


@on_both
@pytest.mark.parametrize("seed", range(40))
def test_a_batch_of_tiny_matrices_is_right_however_it_is_stored(seed, device):
    rng = random.Random(seed)
    m, n, k = (rng.choice([1, 2, 3, 4, 6, 8, 9, 12, 31, 32]) for _ in "mnk")
    count = min(97, 20_000 // (m * n * k) + 2) * (1 if device == "emulator" else 41)
    batches = rng.choice([[(count,), (count,)], [(count, 1), (1, 3)], [(2, count), (count,)], [(), (count,)]])
    dtype = rng.choice([np.float32, np.float64])
    check(
        "tiny", device, stored((*batches[0], m, k), dtype, rng), stored((*batches[1], k, n), dtype, rng), rng
    )


@on_both
@pytest.mark.parametrize("seed", range(40))
def test_a_matrix_times_vectors_is_right_however_it_is_stored(seed, device):
    rng = random.Random(seed)
    lines, k = rng.choice([(1, 9000), (7, 3001), (36, 2048), (132, 260), (515, 70), (1200, 3), (900, 1)])
    m, n = rng.sample([rng.choice([1, 1, 2, 3, 8]), lines], 2)
    batch, dtype = rng.choice([(), (), (2,)]), rng.choice([np.float32, np.float64])
    check("thin", device, stored((*batch, m, k), dtype, rng), stored((*batch, k, n), dtype, rng), rng)


@pytest.mark.parametrize(
    ("case", "fixed", "kernel"),
    [
        (Case("", 1, 4096, 4096, "fp32"), {}, "thin"),
        (Case("", 4096, 2, 4096, "fp64", "cr"), {"start_early": False}, "thin"),
        (Case("", 6, 1, 6, "fp32", batch=1000), {}, "tiny"),
        (Case("", 1, 4096, 4096, "fp32"), {"tile_m": 16}, "tiled"),
        (Case("", 1, 4096, 4096, "fp32", batch_invariant=True), {}, "tiled"),
        (Case("", 1, 4096, 4096, "fp32", activation="swiglu"), {}, "tiled"),
        (Case("", 1, 4096, 4096, "tf32"), {}, "tiled"),
        (Case("", 2048, 2048, 2048, "fp32"), {"limbs": True}, "tiled"),
        (Case("", 4, 4, 4, "bf16", batch=1000), {}, "tiled"),
    ],
)
def test_each_kernel_takes_its_own_products_and_reads_its_own_config_back(case, fixed, kernel):
    config = chosen(case, **fixed)
    assert config.kernel == kernel
    assert chosen(case, **vars(config)) == config


@pytest.mark.parametrize(
    ("case", "fixed", "rule"),
    [
        (Case("", 1, 64, 64, "bf16"), {"kernel": "thin"}, "for true fp32 and fp64"),
        (Case("", 1, 64, 64, "fp32"), {"team": 3}, "team divides threads"),
        (Case("", 1, 64, 64, "fp32"), {"kernel": "thin", "threads": 0}, "threads is 128"),
        (Case("", 1, 64, 64, "fp32"), {"kernel": "thin", "tile_m": 0}, "1, 2, 4 or 8 vectors"),
        (Case("", 1, 64, 64, "fp32"), {"kernel": "thin", "parts": 99}, "too short for 99 parts"),
        (Case("", 1, 64, 64, "fp32"), {"kernel": "thin", "band": 2}, "no use for band"),
        (Case("", 64, 64, 64, "fp32"), {"threads": 128}, "no use for threads"),
        (Case("", 3, 3, 3, "fp32", batch=9), {"products": 3}, "a multiple of 4"),
        (Case("", 4, 4, 4, "fp32", batch=9), {"kernel": "tiny", "products": 0}, "at least 1"),
        (Case("", 8, 8, 9000, "fp32", batch=9), {"kernel": "tiny"}, "do not fit in shared memory"),
        (Case("", 64, 64, 64, "bf16"), {"turn": "b"}, "true fp32"),
    ],
)
def test_a_config_is_refused_with_its_rule(case, fixed, rule):
    with pytest.raises(gemm.Unsupported, match=rule):
        chosen(case, **fixed)


@pytest.mark.slow
@pytest.mark.parametrize("batch", [1, 500])
@pytest.mark.parametrize(("dtype", "layout"), [("fp32", "rc"), ("fp32", "rr"), ("fp64", "cr")])
def test_a_catalogue_holds_the_kernels_of_thin_tiny_and_turned_products(dtype, layout, batch):
    kind, backend = Case("", 256, 256, 256, dtype, layout, batch), Sm80()
    listed = {one.program for one in backend.catalogue(kind.problem().spec, H100)}
    for m, n, k in itertools.product([4, 8, 32, 512, 4096], [4, 8, 32, 512, 4096], [16, 4096, 65536]):
        launches = backend.design(
            (case := replace(kind, m=m, n=n, k=k)).problem().spec, chosen(case), H100
        ).launches
        assert {one.program for one in launches} <= listed, case


@pytest.mark.parametrize(
    ("shape", "layout", "orders", "mebibytes"),
    [
        ((2048, 1024, 1024), "rc", "cr", 12),
        ((512, 8192, 1024), "rc", "cc", 2),
        ((65536, 1024, 1024), "rc", "rr", 4),
        ((128, 8192, 8192), "rc", "rc", 0),
        ((2048, 2048, 2048), "rr", "cr", 16),
        ((2048, 1024, 1024), "rr", "rr", 0),
    ],
)
def test_fp32_turns_the_factors_that_repay_a_copy_of_bounded_size(shape, layout, orders, mebibytes):
    case = Case("", *shape, "fp32", layout)
    design = Sm80().design(case.problem().spec, chosen(case, parts=1), H100)
    assert f"_{orders}_" in design.name
    assert design.scratch_bytes == mebibytes << 20


def test_a_config_that_only_small_tiles_can_meet_is_taken_beside_a_turn():
    config = chosen(Case("", 2048, 2048, 2048, "fp32"), blocks_per_sm=4, stages=4, step_bytes=128)
    assert (config.blocks_per_sm, config.stages, config.step_bytes) == (4, 4, 128)
    assert config.turn != "none"


@pytest.mark.parametrize("dtype", ["fp32", "fp64"])
def test_the_largest_tiny_matrices_fit_the_smallest_card(dtype):
    for m, n, k, layout in itertools.product((47, 48), (47, 48), (63, 64), ("rr", "rc", "cr")):
        spec = Case("", m, n, k, dtype, layout, 9999).problem().spec
        assert Sm80().configs(spec, Sm80().cards()["rtx4090"], {})[0].kernel == "tiny"


@on_both
@pytest.mark.parametrize("turn", ["a", "b", "ab"])
def test_turning_a_factor_changes_no_bit(turn, device):
    a, b = normal((2, 70, 100), np.float32), normal((100, 67), np.float32, seed=1, order="c")
    fields = {"tile_m": 64, "tile_n": 64, "step_bytes": 32}
    a = a[::-1]  # or the batch would be folded into the rows
    first, second = (
        gemm.matmul(a, b, backend="sm80", device=device, config=fields | {"turn": one})
        for one in ("none", turn)
    )
    assert gemm.verify(second, a, b)
    assert first.tobytes() == second.tobytes()
