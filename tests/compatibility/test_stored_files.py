"""The files in `stored` still open and mean the same. The code of commit e0ed952 wrote or read each of them.

The tuning file and the verdicts are about the backend in `core/unproven_plugin.py`. The certificate is
opened in `conformance/test_certify.py`.
"""

import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import float8_e4m3fn

import gemm
from gemm.runtime import self_check
from gemm.runtime.supervisor import Finding
from gemm.runtime.tuning import read_tuning, spec_key
from gemm_tools.bench.results import read_results
from gemm_tools.bench.suite import read_suite
from gemm_tools.bench.winners import store_winner

STORED = Path(__file__).with_name("stored")
PLUGIN = runpy.run_path(str(Path(__file__).parents[1] / "core" / "unproven_plugin.py"))


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


@pytest.fixture
def checks(tmp_path, monkeypatch):
    """Makes a copy of the files the cache folder, and lists each card whose self-check runs."""
    monkeypatch.setenv("GEMM_CACHE_DIR", str(shutil.copytree(STORED, tmp_path / "cache")))
    for name in ("GEMM_SELF_CHECK", "GEMM_TUNING_FILE"):
        monkeypatch.delenv(name, raising=False)
    cards = []
    monkeypatch.setattr(
        self_check, "_run_check", lambda _, device: cards.append(device.description) or Finding(True, "")
    )
    return cards


def test_suites_give_the_same_cases():
    assert len(read_suite(STORED / "default_suite.toml")) == 65
    fused, experts = read_suite(STORED / "mine.toml")
    assert (fused.m, fused.n, fused.k, fused.batch, fused.layout) == (8, 16, 24, 2, "rr")
    assert (fused.dtype, fused.bias, fused.activation) == ("fp16", True, "gelu")
    assert (experts.dtype, experts.experts) == ("e4m3", 2)
    assert (experts.block_scaled, experts.batch_invariant) == (True, True)


def test_results_give_the_same_cases_times_and_means():
    stored, results = json.loads((path := STORED / "results.json").read_text()), read_results(path)
    assert [row.case for row in results.rows] == read_suite(STORED / "mine.toml")
    again = json.loads(results.to_json())
    for part in ("rows", "groups", "overall"):
        for before, after in zip(stored[part], again[part], strict=True):
            assert before.keys() <= after.keys()
            assert all(after[key] == value for key, value in before.items() if not key.endswith("case"))


@pytest.mark.usefixtures("checks")
def test_a_winner_is_still_used_and_survives_another(tmp_path):
    backend, path = PLUGIN["Unproven"](), tmp_path / "cache" / "tuning.json"
    untuned = gemm.plan(ones(9, 32), ones(32, 16), backend=backend)
    assert not untuned.config.rare
    store_winner(path, untuned.spec, backend, backend.open("cpu"), PLUGIN["Config"](rare=True))
    for rows in (8, 9):
        assert gemm.plan(ones(rows, 32), ones(32, 16), backend=PLUGIN["Unproven"]()).config.rare


@pytest.mark.parametrize(
    "call",
    [
        {"a": ones(8, 32), "b": ones(16, 32).T, "c": ones(8, 16), "beta": 2.0, "bias": ones(16)}
        | {"activation": "gelu", "precision": "tf32"},
        {"a": ones(2, 8, 32), "b": ones(2, 32, 16), "scale_a": ones(8), "scale_b": ones(1)}
        | {"batch_invariant": True},
        {"a": ones(8, 256, dtype=float8_e4m3fn), "b": ones(256, 128, dtype=float8_e4m3fn)}
        | {"scale_a": gemm.Scale(ones(8, 2), (1, 128)), "scale_b": gemm.Scale(ones(2, 1), (128, 128))},
        {"a": ones(8, 32), "b": ones(2, 32, 16), "offsets": np.array([3, 8], np.int32)},
    ],
    ids=["epilogue", "batch", "blocks", "experts"],
)
def test_a_product_has_the_key_under_which_its_winner_was_stored(call):
    winners = read_tuning(STORED / "tuning.json")["winners"]["first card"]["unproven"]["first source"]
    assert spec_key(gemm.plan(**call, backend="reference").spec) in winners


def test_a_failed_self_check_still_stands(checks, monkeypatch):
    monkeypatch.setenv("UNPROVEN_CARD", "second card")
    with pytest.raises(gemm.Unsupported, match=r"d\[143, 159\] is 23 and should be 22"):
        gemm.plan(ones(4, 4), ones(4, 4), backend=PLUGIN["Unproven"]())
    assert checks == []


def test_a_passed_self_check_is_replaced_by_todays_stricter_one(checks, tmp_path):
    gemm.plan(ones(4, 4), ones(4, 4), backend=PLUGIN["Unproven"]())
    assert checks == ["first card"]
    assert len(list(tmp_path.glob("cache/self-checks/*.json"))) == 2
