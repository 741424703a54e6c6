"""`gemm explain`, with no GPU."""

import pytest

import gemm
from gemm.host import HOST
from gemm.runtime.config import config_text
from gemm.runtime.registry import find_backend
from gemm_nvidia_common import listings
from gemm_reference import Reference
from gemm_tools.bench.case import Case
from gemm_tools.bench.winners import store_winner

WIDE = "swap=false,tile_m=128,tile_n=256,cluster_m=2,cluster_n=1,split=1,parts=1"


@pytest.mark.parametrize(
    ("card", "options", "backend"),
    [
        ("H100", "", "sm90"),
        ("h200", "--dtype fp32", "sm90"),
        ("h200", "--dtype fp32 --shape 16x4096x4096", "sm80"),
        ("b200", "", "sm100"),
        ("RTX 4090", "--dtype e4m3", "sm80"),
        ("s4000", "", "musa"),
    ],
)
def test_a_card_gets_the_backend_that_dispatch_would_give_it(cli, card, options, backend):
    report = cli(f"explain --json {options} --card", card).json
    assert (report["backend"], report["device"]) == (backend, None)
    assert report["others"].keys() == {info.name for info in gemm.backends()} - {backend}


def test_the_others_reasons_name_the_cause(cli):
    others = cli("explain --json --card h100 --dtype fp32 --shape 64x64x64").json["others"]
    assert "does not pay at this size" in others["sm90"]
    assert others["sm100"] == "it does not run on the NVIDIA H100 SXM"
    assert others["cublas"] == "it runs only when it is named"


def test_a_rival_of_equal_priority_is_not_called_higher(cli, install):
    install("twin", gemm_backends=lambda: [type("Twin", (Reference,), {"name": "twin", "aliases": ()})()])
    others = cli("explain --json --shape 8 --device cpu --backend reference").json["others"]
    assert "at the same priority" in others["twin"]


def test_tiles_waves_and_the_roofline_are_as_worked_out_by_hand(cli):
    report = cli(f"explain --json --card h100 --shape 4000x4096x1024 --config {WIDE},stream_k=0").json
    tiling, roofline, (launch,) = report["tiling"], report["roofline"], report["launches"]
    assert (tiling["tiles"], tiling["at_once"], tiling["waves"]) == (32 * 16, 132, 4)
    assert tiling["edge_waste"] == pytest.approx(96 / 4096)
    assert tiling["wave_waste"] == pytest.approx(16 / 528)
    assert roofline["bytes"] == 2 * (4000 * 1024 + 4096 * 1024 + 4000 * 4096)
    assert roofline["least_seconds"] == pytest.approx(2 * 4000 * 4096 * 1024 / 989e12)
    assert (launch["blocks"], launch["registers"], launch["spilled_bytes"]) == (132, 168, 0)
    assert 4 * 384 * 128 < launch["shared_bytes"] <= 227 << 10


def test_a_swapped_tile_is_given_in_the_callers_axes(cli):
    line = "explain --json --card h100 --shape 8x4096x4096 --config swap=true,tile_m=64,tile_n=8,cluster_n=1"
    report = cli(line).json
    assert (report["tiling"]["tile"][:2], report["tiling"]["edge_waste"]) == ([8, 64], 0)
    assert report["roofline"]["limit"] == "memory"


@pytest.mark.parametrize("backend", ["sm80", "sm90", "sm100", "musa"])
def test_it_names_the_kernel_that_runs(cli, backend):
    options = f"--json --backend {backend} --device emulator --shape 40x72x64"
    explained, ran = cli(f"explain {options}").json, cli(f"run {options}").json
    assert (explained["kernel"], explained["config"]) == (ran["kernel"], ran["config"])
    assert all(one["estimated_extra"] >= 0 for one in explained["runners_up"][:1])


def test_a_runner_up_can_be_asked_for(cli):
    report = cli("explain --json --card a100").json
    fields = dict(
        field.split("=") for field in f"{report['config']},{report['runners_up'][0]['changes']}".split(",")
    )
    wanted = ",".join(map("=".join, fields.items()))
    assert cli("explain --json --card a100 --config", wanted).json["config"] == wanted != report["config"]


def test_a_tuned_winner_is_shown_as_such(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("GEMM_TUNING_FILE", str(tmp_path / "tuning.json"))
    reference, spec = find_backend("reference"), Case("", 8, 8, 8).problem().spec
    assert "gemm tune" not in cli("explain --shape 8 --device cpu").out
    store_winner(
        tmp_path / "tuning.json", spec, reference, HOST, winner := reference.configs(spec, HOST, {})[0]
    )
    report = cli("explain --json --shape 8 --device cpu").json
    assert ("`gemm tune` measured" in report["why"], report["config"]) == (True, config_text(winner))


@pytest.mark.parametrize(
    ("options", "instruction"),
    [
        ("--card h100 --ptx", "wgmma.mma_async"),
        ("--card h100 --sass", "HGMMA"),
        ("--card b200 --sass", "UTCHMMA"),
    ],
)
def test_listings_hold_the_tensor_cores_instruction(cli, options, instruction):
    assert instruction in cli(f"explain {options}").out


def test_the_text_lists_every_launch(cli):
    text = cli("explain --card h100 --shape 64x4096x4095 --config parts=2,load=tma").out
    assert text.index("gemm_repack") < text.rindex("sm90_bf16") < text.index("gemm_finish")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--card v100", "choose from a100, b200, h100"),
        ("--card a100 --backend sm90", "it has for h100, h200"),
        ("--card a100 --dtype e4m3", "FP8 needs sm_89"),
        ("--card h100 --device cpu", "--card for an absent card"),
        ("--ptx --sass", "only one of"),
        ("--device cpu --ptx", "has no PTX"),
        ("--card h100 --config tile_n=7", "tile_n is a multiple of 8"),
        ("--card h100 --shape 4294967296x8x8", "M is 4,294,967,296"),
        ("--card h100 --block-scaled", "only with FP8"),
    ],
)
def test_bad_input_is_refused_with_its_cause(cli, options, cause):
    assert cause in cli(f"explain {options}").refusal


def test_without_nvdisasm_the_cure_is_named(cli, monkeypatch):
    monkeypatch.setattr(listings.shutil, "which", lambda *_, **__: None)
    assert "pip install nvidia-cuda-nvdisasm" in cli("explain --card h100 --sass").refusal


def test_warm_builds_the_kernel_that_is_explained(cli):
    options = "--json --backend sm90 --device emulator --shape 1x16x16 --dtype int8 --out-dtype bf16 --bias"
    assert cli(f"warm {options}").json["layers"][0]["kernels"] == [cli(f"explain {options}").json["kernel"]]
    assert "needs a floating --out-dtype" in cli("explain --dtype int8 --bias").refusal


def test_warm_refuses_a_cache_that_would_keep_nothing(cli, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("GEMM_CACHE_DIR", str(tmp_path / "file"))
    assert "set GEMM_CACHE_DIR" in cli("warm --shape 2x8x8").refusal
