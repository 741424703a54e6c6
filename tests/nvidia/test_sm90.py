"""sm90 gives exact answers on integer data, and writes nothing outside D."""

import numpy as np
import pytest

import gemm
from gemm import DeviceArray, DType
from gemm.verification import exact_operands, normal

GUARD = 64
MARK = 77


def guarded_output(shape, dtype, device, pitch_multiple, order="r"):
    """A view in the middle of a marked buffer, and a check that the marks around its elements survive."""
    layout = gemm.Layout.dense(shape, order, pitch_multiple)
    host = np.full(layout.span[1] + 2 * GUARD, MARK, DType.parse(dtype).numpy)
    whole = DeviceArray.from_numpy(host, device)

    def surroundings_are_intact():
        after = whole.to_numpy()
        strides = [stride * after.itemsize for stride in layout.strides]
        np.ndarray(shape, after.dtype, after, GUARD * after.itemsize, strides)[...] = MARK
        return np.array_equal(after, host)

    return whole.view(shape, layout.strides, GUARD), surroundings_are_intact


def check(device, m, n, k, dtype="bf16", layout="rc", *, out="", batch=(), pad=1, order="r", **options):
    precision = options.get("precision")
    out = out or DType.parse(dtype).default_output
    a, b = exact_operands("signs", m, n, k, dtype, batch=batch, layout=layout, precision=precision)
    d, surroundings_are_intact = guarded_output((*batch, m, n), out, device, pad, order)
    operands = [DeviceArray.from_numpy(x, device) for x in (a, b)]
    plan = gemm.plan(*operands, out=d, backend="sm90", **options)
    plan(*operands, out=d)
    verdict = gemm.verify(d, a, b, precision=precision, bound="exact")
    assert verdict, f"{plan.kernel}: {verdict}"
    assert surroundings_are_intact(), plan.kernel
    return plan


WIDE = {"swap": False, "tile_m": 128, "tile_n": 256, "cluster_m": 2, "cluster_n": 1, "split": 1, "parts": 1}


@pytest.mark.parametrize("layout", ["rc", "rr", "cr", "cc"])
@pytest.mark.parametrize(("dtype", "out"), [("bf16", "bf16"), ("fp16", "fp32")])
@pytest.mark.slow_unless(lambda layout, dtype: (dtype == "bf16") == (layout in ("rc", "cr")))
def test_every_layout_runs_without_a_copy_across_tile_edges_and_ring_laps(device, layout, dtype, out):
    plan = check(device, 264, 520, 648, dtype, layout, out=out, config=WIDE | {"persistent": True})
    assert plan.scratch_bytes == 0


def test_a_block_takes_many_tiles_even_when_k_has_fewer_steps_than_it_holds_slices(device):
    rows = 256 * (device.card.sm_count + 1) + 8
    for k in (64, 328):
        assert {"persistent", "held-slices"} <= check(device, rows, 264, k, config=WIDE).variants


@pytest.mark.parametrize("steps", [1, 4, 6, 11])
@pytest.mark.parametrize(
    ("out", "n", "tile"),
    [
        ("bf16", 400, {"swap": True, "tile_m": 192, "tile_n": 200, "cluster_m": 1}),
        ("fp32", 400, {"tile_m": 256, "tile_n": 128}),
        ("bf16", 399, {"tile_n": 168}),
    ],
)
@pytest.mark.slow_unless(lambda steps, n, out: steps in (1, 6) or (n, out) == (400, "bf16"))
def test_a_tile_is_staged_in_the_ring_at_whichever_stage_k_ends(device, out, n, tile, steps):
    config = WIDE | tile | {"persistent": False, "stages": 4, "buffers": 0}
    assert "staged-in-ring" in check(device, 392, n, 64 * steps, out=out, config=config).variants


def test_a_ring_is_made_long_enough_for_the_tile_that_is_staged_in_it(device):
    assert check(device, 128, 256, 64, out="fp32", config=WIDE | {"buffers": 0}).config.stages == 4


@pytest.mark.parametrize("layout", ["rc", "cr"])
@pytest.mark.parametrize("cut", [{}, {"split": 2}, {"parts": 2}, {"stream_k": 2}])
@pytest.mark.parametrize("cluster", [{"cluster_m": 4}, {"cluster_m": 1, "cluster_n": 4}])
@pytest.mark.slow_unless(
    lambda cluster, cut, layout: (layout == "rc") == ("cluster_n" in cluster) == (cut in ({}, {"parts": 2}))
)
def test_four_blocks_share_an_operand_however_k_is_cut(device, cluster, cut, layout):
    check(device, 200, 216, 328, layout=layout, config=WIDE | {"tile_m": 64, "tile_n": 72} | cluster | cut)


@pytest.mark.parametrize("piece_steps", [1, 3, 5])
@pytest.mark.parametrize("share", [0.25, 0.75, 1.25, 1.9])
@pytest.mark.slow_unless(lambda share, piece_steps: share == 0.75 or piece_steps == 3)
def test_a_last_wave_is_right_however_it_is_cut_into_pieces(device, share, piece_steps):
    config = {
        "swap": False,
        "tile_m": 128,
        "tile_n": 32,
        "cluster_m": 1,
        "cluster_n": 1,
        "stream_k": piece_steps,
    }
    plan = check(device, 125, 32 * int(share * device.card.sm_count) - 8, 440, config=config)
    assert 0 < plan.scratch_bytes < 64 << 20


def test_pieces_are_added_in_the_same_order_whichever_comes_last(device, monkeypatch):
    a, b = normal((64, 1024), "bf16", seed=1), normal((1024, 64), "bf16", seed=2)
    config = {"swap": False, "tile_m": 64, "tile_n": 64, "cluster_m": 1, "cluster_n": 1, "stream_k": 3}
    plan = gemm.plan(a, b, out_dtype="fp32", backend="sm90", device=device.name, config=config)
    results = set()
    for seed in range(6):
        monkeypatch.setenv("GEMM_EMULATOR_SEED", str(seed))
        results.add(plan(a, b).tobytes())
    assert len(results) == 1


@pytest.mark.parametrize(
    ("m", "n", "k"), [(1, 1, 1), (1, 257, 63), (129, 1, 65), (127, 255, 321), (130, 67, 1031), (3, 5, 0)]
)
@pytest.mark.parametrize("layout", ["rc", "cr"])
@pytest.mark.slow_unless(lambda k, layout: (layout == "rc") == (k in (1, 65, 1031)))
def test_odd_sizes_are_right(device, m, n, k, layout):
    check(device, m, n, k, "fp16", layout)


def test_an_empty_k_has_nothing_to_repack(device):
    assert check(device, 5, 7, 0, config={"repack": True}).scratch_bytes == 0


@pytest.mark.parametrize("order", ["r", "c"])
def test_a_ragged_row_leaves_its_padding_alone(device, order):
    check(device, 131, 133, 128, pad=8, order=order)


def test_batches_take_one_launch_even_when_they_do_not_fold(device):
    a, b = normal((3, 1, 72, 136), "bf16", seed=1), normal((1, 2, 136, 40), "bf16", seed=2)
    plan = gemm.plan(a, b, backend="sm90", device=device.name)
    assert plan.spec.batch == (3, 2)
    assert gemm.verify(plan(a, b), a, b, bound="tight")


def test_repacking_takes_any_strides_and_offsets(device):
    a = normal((2, 150, 300), "bf16", seed=1)[::-1, ::-2, 1:260:2]
    b = np.broadcast_to(normal((131, 75), "bf16", seed=2)[1:, 1:], (2, 130, 74))
    assert gemm.verify(gemm.matmul(a, b, backend="sm90", device=device.name), a, b, bound="tight")


@pytest.mark.parametrize("layout", ["rc", "cr"])
@pytest.mark.parametrize(
    ("dtype", "precision"), [("e4m3", None), ("e5m2", "fast"), ("int8", None), ("fp32", "tf32")]
)
@pytest.mark.slow_unless(lambda dtype, layout: (layout == "rc") == (dtype in ("e4m3", "fp32")))
def test_other_types_are_right_in_either_order(device, dtype, precision, layout):
    check(device, 144, 208, 656, dtype, layout, precision=precision)


@pytest.mark.parametrize(
    ("activation", "config"),
    [
        ("relu", WIDE | {"tile_n": 192, "persistent": True}),
        ("gelu", {"swap": True, "tile_m": 128, "tile_n": 72, "split": 1, "parts": 1}),
        ("gelu_tanh", {"swap": False, "tile_m": 64, "tile_n": 64, "split": 3, "parts": 1}),
        (None, {"swap": False, "tile_m": 128, "tile_n": 72, "stream_k": 1}),
        ("silu", {"swap": False, "tile_m": 64, "tile_n": 64, "split": 1, "parts": 3}),
    ],
)
@pytest.mark.parametrize("n", [136, 135])
@pytest.mark.slow_unless(lambda activation, n: (n == 136) == (activation in ("relu", "gelu_tanh")))
def test_the_whole_epilogue_is_fused_on_every_path(device, activation, config, n):
    a, b = normal((136, 200), "bf16", seed=1), normal((200, n), "bf16", seed=2, order="c")
    terms = {
        "c": normal((136, n), "bf16", seed=3),
        "bias": normal((n,), "fp32", seed=4),
        "scale_a": normal((136,), "fp32", seed=5),
        "scale_b": normal((n,), "fp32", seed=6),
        "alpha": 0.25,
        "beta": -1.5,
        "activation": activation,
    }
    d = gemm.matmul(a, b, backend="sm90", device=device.name, config=config, **terms)
    assert gemm.verify(d, a, b, bound="tight", **terms)


def test_c_is_not_read_at_beta_zero_and_may_be_the_output(device):
    a = DeviceArray.from_numpy(np.ones((64, 64), np.float16), device)
    c = DeviceArray.from_numpy(np.full((64, 64), np.nan, np.float16), device)
    assert (gemm.matmul(a, a, c=c, beta=0, out=c, backend="sm90").to_numpy() == 64).all()
    assert (gemm.matmul(a, a, c=c, beta=0.5, out=c, backend="sm90").to_numpy() == 96).all()


def test_fp32_is_never_lowered_to_tf32_unasked(device):
    a = np.full((8, 8), 4097, np.float32)
    assert (gemm.matmul(a, np.eye(8, dtype=np.float32), backend="sm90", device=device.name) == 4097).all()


@pytest.mark.parametrize(
    ("config", "rule"),
    [
        ("tile_n=100", "multiple of 8"),
        ("tile_m=256,tile_n=256", "registers"),
        ("tile_m=128,tile_n=256,stages=5", "at most 4 fit"),
        ("tile_m=128,tile_n=128,persistent=true,buffers=16", "at most 0 fit"),
        ("split=8,cluster_m=2", "1 to 8"),
        ("split=4", "too short"),
        ("persistent=true,store=tma,buffers=0", "needs persistent=false"),
        ("tile_m=128,tile_n=256,stages=2,store=tma,buffers=0,persistent=false", "stages is at least 4"),
    ],
)
def test_an_illegal_config_is_refused_with_its_rule(config, rule):
    a = np.ones((128, 128), np.float16)
    with pytest.raises(gemm.Unsupported, match=rule):
        gemm.plan(a, a, out_dtype="fp32", backend="sm90", device="emulator", config=config)


def test_a_persistent_cluster_that_the_card_has_no_room_for_is_refused(monkeypatch):
    monkeypatch.setenv("GEMM_EMULATOR_SMS", "2")
    a = np.ones((128, 128), np.float16)
    with pytest.raises(gemm.Unsupported, match="a cluster of 4 blocks does not fit"):
        gemm.plan(a, a, backend="sm90", device="emulator", config="persistent=true,cluster_m=4")
