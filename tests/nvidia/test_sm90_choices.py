"""What sm90 chooses for an H100. Nothing is compiled or run."""

import itertools
import random

import numpy as np
import pytest

from gemm_nvidia_common.data_sheets import SHEETS
from gemm_nvidia_sm90 import Sm90
from gemm_nvidia_sm90.candidates import estimates
from gemm_nvidia_sm90.catalogue import TO_FILL, Tiling
from gemm_nvidia_sm90.defaults import config_for
from gemm_nvidia_sm90.geometry import Geometry
from gemm_nvidia_sm90.jobs import Jobs
from gemm_nvidia_sm90.traits import traits_of
from gemm_tools.bench.case import Case

H100 = SHEETS["h100"]


def chosen(m, n, k, **fixed):
    return Sm90().configs(Case("", m, n, k).problem().spec, H100, fixed)[0]


def cluster_of(config):
    return config.cluster_m * config.cluster_n * config.split


def test_small_tiles_over_a_deep_k_stand_in_squares_and_wait_for_their_places():
    config = chosen(1152, 896, 9216)
    assert (cluster_of(config), config.start_early, config.prefetch) == (1, False, 0)
    assert 2 <= config.band <= 6


@pytest.mark.parametrize("shape", [(4, 5120, 5120), (5120, 5120, 5120), (512, 512, 256)])
def test_products_that_l2_does_not_bind_start_early(shape):
    assert chosen(*shape).start_early


def test_a_band_leaves_no_lone_row_of_tiles_across_a_wide_output():
    config = chosen(
        5 * 64, 24 * 128, 1024, swap=False, tile_m=64, tile_n=128, cluster_m=1, cluster_n=1, split=1
    )
    assert (config.down, config.band) == (False, 5)


def test_lines_that_cross_those_of_the_cache_are_multicast():
    aligned, crossing = (chosen(1152, 896, k) for k in (9216, 9224))
    assert aligned.cluster_m * aligned.cluster_n == 1 < crossing.cluster_m * crossing.cluster_n


def test_a_split_that_is_asked_for_gets_steps_short_enough():
    fixed = {"swap": False, "tile_m": 64, "tile_n": 64, "split": 3, "parts": 1}
    assert [chosen(136, 136, k, **fixed).slabs for k in (200, 2000)] == [1, 2]


def test_the_model_cuts_a_last_wave_as_the_launch_does():
    rng, widths = random.Random(0), (64, 128, 256)
    tilings = tuple(
        Tiling(False, 128, width, cluster_m, persistent=True, stream_k=TO_FILL)
        for width, cluster_m in itertools.product(widths, (1, 2))
    )
    compared = 0
    for _ in range(40):
        spec = Case("", *(64 * rng.randint(4, 100) for _ in "mnk")).problem().spec
        legal, work, _ = estimates(spec, H100, tilings, {})
        for index in np.flatnonzero(work.is_possible):
            config = config_for(
                spec, H100.card, legal[index]._asdict() | {"stream_k": int(work.stream_k[index])}
            )
            jobs = Jobs.of(spec, Geometry(traits_of(spec, False), config, H100.card), H100)
            assert jobs.pieces == work.pieces[index]
            compared += 1
    assert compared > 50
