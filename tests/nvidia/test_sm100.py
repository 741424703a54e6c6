"""What sm100 chooses, and those of its paths that no variant's example takes."""

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn

import gemm
from gemm.codec.planes import reordered
from gemm.verification import normal
from gemm_nvidia_sm100 import Sm100
from gemm_tools.bench.case import Case

B200 = Sm100().cards()["b200"]
SINGLE = {"swap": False, "pair": False, "cluster_m": 1, "cluster_n": 1, "split": 1, "parts": 1}
PAIR = SINGLE | {"pair": True, "cluster_m": 2}


def multiply(a, b, config=None, **arguments):
    d = gemm.matmul(a, b, backend="sm100", device="emulator", config=config, **arguments)
    verdict = gemm.verify(d, a, b, **arguments)
    assert verdict, str(verdict)
    return d


def block_scales(shape, block, seed, order="r"):
    counts = [-(-size // side) for size, side in zip(shape[-2:], block, strict=True)]
    return gemm.Scale(normal((*shape[:-2], *counts), np.float32, seed=seed, order=order), block)


@pytest.mark.parametrize("shape", [(16, 6144, 4096), (16, 4096, 14336), (1, 4096, 4096), (32, 2112, 7168)])
def test_a_few_rows_fill_the_card_in_one_launch_with_no_tile_beyond_d(shape):
    spec, (m, n, _) = Case("", *shape).problem().spec, shape
    config = Sm100().configs(spec, B200, {})[0]
    design = Sm100().design(spec, config, B200)
    (height, width, _), blocks = design.tiling.tile, design.tiling.tiles
    assert (len(design.launches), config.prefetch > 0) == (1, True)
    assert height == max(m, 16)
    assert blocks == -(-n // width) * config.split
    assert 100 < blocks <= design.tiling.at_once


@pytest.mark.parametrize("case", [Case("", 16, 4096, 4096), Case("", 1000, 1001, 520, "nvfp4,nvfp4")])
def test_configurations_come_in_the_order_of_their_estimates(case):
    spec = case.problem().in_order_of(Sm100(), B200).spec
    configs = list(Sm100().configs(spec, B200, {}))
    costs = [Sm100().cost(spec, config, B200) for config in configs]
    assert len(set(configs)) == len(configs) > 10
    assert costs == sorted(costs)


@pytest.mark.parametrize(
    ("case", "fixed", "rule"),
    [
        (Case("", 16, 256, 4096, batch_invariant=True), {"split": 2}, "batch_invariant needs split=1"),
        (Case("", 16, 256, 4096, batch_invariant=True), {"parts": 2}, "batch_invariant needs split=1"),
        (Case("", 16, 256, 4096), {"split": 2, "tile_n": 160}, "tile_n is at most 128"),
        (Case("", 16, 256, 4096), {"split": 2, "store": "tma"}, "store=direct"),
        (Case("", 16, 256, 4096), PAIR | {"split": 5}, "split is 1 to 4"),
        (Case("", 16, 256, 4096), {"stages": 0}, "stages is at least 2"),
        (Case("", 16, 256, 4096), {"stages": 17}, "stages is 2 to"),
        (Case("", 16, 256, 128), {"split": 3}, "too short for split × parts"),
        (Case("", 16, 256, 256, "e4m3", block_scaled=True), {"tile_n": 256}, "tile_n is at most 128"),
    ],
)
def test_a_config_is_refused_with_its_rule(case, fixed, rule):
    with pytest.raises(gemm.Unsupported, match=rule):
        Sm100().configs(case.problem().spec, B200, fixed)


@pytest.mark.parametrize("card", ["sm_100", "sm_103", "sm_110"])
@pytest.mark.parametrize("fixed", [{}, SINGLE | {"tile_n": 16, "stages": 2}, {"split": 2}, {"parts": 2}])
def test_no_other_block_fits_beside_one_that_holds_tensor_memory(card, fixed, monkeypatch):
    """One of the launch ahead would wait for that memory, while its holder waited for the launch ahead."""
    monkeypatch.setenv("GEMM_EMULATOR_ARCH", card)
    spec, device = Case("", 16, 512, 1024).problem().spec, Sm100().open("emulator")
    launch = Sm100().design(spec, Sm100().configs(spec, device, fixed)[0], device).launches[0]
    assert launch.starts_early
    assert launch.shared_bytes <= device.card.shared_bytes_per_block
    assert launch.shared_bytes + device.card.reserved_shared_bytes == device.card.shared_bytes_per_sm


@pytest.mark.parametrize(("card", "target"), [("sm_110", "sm_110a"), ("sm_103", "sm_103a")])
def test_another_card_gets_its_own_target(card, target, monkeypatch):
    monkeypatch.setenv("GEMM_EMULATOR_ARCH", card)
    spec, device = Case("", 128, 128, 128).problem().spec, Sm100().open("emulator")
    [launch] = Sm100().design(spec, Sm100().configs(spec, device, {})[0], device).launches
    assert launch.program.target == target
    assert (gemm.DType.int8 in Sm100().capabilities_on(device).dtypes) == (card == "sm_110")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "config"),
    [
        (bfloat16, SINGLE | {"tile_n": 96, "split": 7}),
        (bfloat16, PAIR | {"tile_n": 64, "cluster_n": 2, "split": 2}),
        (bfloat16, SINGLE | {"tile_n": 32, "cluster_m": 2, "split": 3, "parts": 2}),
        (np.int8, PAIR | {"tile_n": 128, "split": 4, "swap": True}),
    ],
)
def test_a_split_goes_with_multicast_parts_and_the_epilogue(dtype, config):
    a, b = normal((150, 656), dtype, seed=1), normal((656, 101), dtype, seed=2, order="c")
    terms = {"c": normal((150, 101), np.float32, seed=3), "bias": normal((101,), np.float32, seed=4)}
    multiply(a, b, config, out_dtype="fp32", activation="relu", **terms)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("block_a", "block_b", "config", "activation"),
    [
        ((1, 128), None, SINGLE | {"tile_n": 16}, None),
        (None, (256, 48), PAIR | {"tile_n": 96}, None),
        ((128, 128), (128, 1), PAIR | {"tile_n": 64, "cluster_n": 2, "parts": 2}, None),
        ((1, 128), (128, 128), PAIR | {"tile_n": 128}, "swiglu"),
        ((3, 384), (128, 1), SINGLE | {"tile_n": 32, "split": 2}, "swiglu"),
    ],
)
def test_blocks_take_any_fp32_scales(block_a, block_b, config, activation):
    a, b = normal((140, 656), float8_e4m3fn, seed=1), normal((656, 256), float8_e4m3fn, seed=2, order="c")
    scales = {
        "scale_a": block_a and block_scales(a.shape, block_a, 3, order="c"),
        "scale_b": block_b and block_scales(b.shape, block_b, 4),
    }
    multiply(a, b, config, activation=activation, out_dtype="fp32", **scales)


def test_blocks_shorter_than_a_step_are_refused():
    a = np.ones((16, 128), float8_e4m3fn)
    with pytest.raises(gemm.Unsupported, match="a multiple of 128 along K"):
        multiply(a, a.T, scale_a=block_scales(a.shape, (1, 64), 1))


@pytest.mark.slow
@pytest.mark.parametrize("in_blocks", [False, True])
def test_an_invariant_product_has_the_same_bits_under_any_tiling(in_blocks):
    a, b = normal((40, 512), float8_e4m3fn, seed=1), normal((512, 136), float8_e4m3fn, seed=2, order="c")
    scales = {"scale_a": normal((40,), np.float32, seed=3), "scale_b": normal((136,), np.float32, seed=4)}
    if in_blocks:
        scales = {
            "scale_a": block_scales(a.shape, (1, 128), 3),
            "scale_b": block_scales(b.shape, (128, 128), 4),
        }
    options = {"backend": "sm100", "device": "emulator", "out_dtype": "fp32", "batch_invariant": True}
    first, second = (
        gemm.matmul(a, b, alpha=0.3, config=config, **scales, **options)
        for config in (PAIR | {"tile_n": 128}, SINGLE | {"tile_n": 16, "swap": True})
    )
    assert gemm.verify(first, a, b, alpha=0.3, out_dtype="fp32", **scales)
    assert first.tobytes() == second.tobytes()


def packed(shape, format, seed, std=1.0):
    """Each block has a scale of its own size, so that one in the wrong place shows."""
    sizes = np.exp2(np.random.default_rng(seed).integers(-2, 3, (*shape[:-1], -(-shape[-1] // 16))))
    values = normal(shape, np.float32, seed=seed) * sizes.repeat(16, axis=-1)[..., : shape[-1]] * std
    return gemm.pack(values.astype(np.float32), format)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("formats", "shape", "config"),
    [
        ("nvfp4 nvfp4", (300, 520, 1300), PAIR | {"tile_n": 256, "cluster_n": 2}),
        ("nvfp4 nvfp4", (5, 300, 1000), SINGLE | {"swap": True, "tile_n": 16, "split": 3}),
        ("nvfp4 nvfp4", (140, 150, 700), PAIR | {"tile_n": 160, "parts": 2}),
        ("mxfp4 mxfp4", (600, 200, 777), PAIR | {"tile_n": 64, "cluster_m": 4}),
        ("mxfp8 mxfp8", (130, 400, 700), PAIR | {"tile_n": 192, "stages": 2}),
        ("mxfp8 mxfp4", (260, 270, 333), PAIR | {"tile_n": 128, "cluster_n": 2}),
        ("mxfp4 mxfp8", (1, 70, 33), None),
    ],
)
def test_packed_factors_go_with_every_cluster_and_cut(formats, shape, config):
    (m, n, k), (of_a, of_b) = shape, formats.split()
    a, b = packed((m, k), of_a, 1), packed((n, k), of_b, 2)
    multiply(a, b.T, config, out_dtype="fp32", bias=normal((n,), np.float32, seed=3))


@pytest.mark.slow
@pytest.mark.parametrize("n", [128, 203])
@pytest.mark.parametrize("formats", ["nvfp4 nvfp4", "mxfp8 mxfp4"])
def test_a_packed_gates_up_half_may_start_inside_an_atom(formats, n):
    of_a, of_b = formats.split()
    a, b = packed((2, 140, 300), of_a, 1), packed((2, 2 * n, 300), of_b, 2, std=0.02)
    multiply(a, b.T, out_dtype="fp32", activation="swiglu")


@pytest.mark.slow
@pytest.mark.parametrize("stds", [(1e34, 1e-30), (1e-30, 1e34), (1e-19, 1e-19)])
def test_nvfp4s_two_matrix_scales_neither_overflow_nor_vanish(stds):
    a, b = (packed((16, 512), "nvfp4", seed, std) for seed, std in enumerate(stds))
    d = gemm.matmul(a, b.T, out_dtype="fp32", backend="sm100", device="emulator")
    exact = a.dequantize().astype(np.float64) @ b.dequantize().astype(np.float64).T
    assert np.abs(d - exact).max() < 1e-5 * np.abs(exact).max()


@pytest.mark.parametrize("fp4", "ab")
def test_mxfp4_beside_mxfp8_may_start_on_any_16_bytes(fp4):
    """TMA widens codes only from 32. The second call has the first one's plan, and another address."""
    device = Sm100().open("emulator")
    a, b = (packed((16, 128), "mxfp4" if name == fp4 else "mxfp8", seed) for seed, name in enumerate("ab"))

    def placed(matrix, offset):
        packing = matrix.packing.in_order(Sm100().plane_orders(matrix.packing, device))
        data = np.pad(reordered(matrix.data, matrix.packing, packing), (offset, 0))
        return gemm.Packed(
            gemm.DeviceArray.from_numpy(data, device).view((packing.nbytes,), (1,), offset), packing
        )

    for offset in (32, 16):
        d = gemm.matmul(placed(a, offset), placed(b, offset).T, backend="sm100")
        assert gemm.verify(d.to_numpy(), a, b.T)


@pytest.mark.parametrize(("tile_n", "cluster_n"), [(32, 1), (96, 2)])
def test_a_packed_tile_cannot_start_within_half_an_atom(tile_n, cluster_n):
    a, config = packed((80, 64), "mxfp8", 1), SINGLE | {"tile_n": tile_n, "cluster_n": cluster_n}
    with pytest.raises(gemm.Unsupported, match="tile_n is a multiple of 64, unless one tile spans D"):
        multiply(a, a.T, config)
