"""gemm works when it is installed as a stranger would, far from this checkout. It needs a package index.

GEMM_TEST_PYTHONS may name further interpreters, separated as PATH is.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
PYTHONS = [sys.executable, *filter(None, os.environ.get("GEMM_TEST_PYTHONS", "").split(os.pathsep))]


def output_of(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """`build` makes an sdist of the last commit, and then the wheel from that."""
    folder = tmp_path_factory.mktemp("build")
    output_of("git", "clone", ROOT, "clone", cwd=folder)
    output_of(sys.executable, "-m", "build", "--outdir", folder, "clone", cwd=folder)
    return next(folder.glob("*.whl"))


@pytest.mark.parametrize(
    ("python", "source", "nvrtc"),
    [
        *((python, "{wheel}", "13") for python in PYTHONS),
        (sys.executable, f"git+{ROOT.as_uri()}", "13"),
        (sys.executable, "{wheel}[cu12]", "12"),
    ],
)
def test_a_fresh_installation_runs_and_conforms(python, source, nvrtc, wheel, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setenv("GEMM_CACHE_DIR", str(tmp_path / "cache"))
    output_of(python, "-m", "venv", "venv", cwd=tmp_path)
    output_of("venv/bin/python", "-m", "pip", "install", source.format(wheel=wheel), cwd=tmp_path)

    def gemm(line):
        return output_of("venv/bin/gemm", *line.split(), cwd=tmp_path)

    assert f"NVRTC {nvrtc}." in gemm("doctor")
    # Another library may have loaded the other NVRTC first, for the whole process.
    for other in tmp_path.glob("venv/lib/*/site-packages/nvidia/*/lib/libnvrtc.so.1?"):
        monkeypatch.setenv("LD_PRELOAD", str(other))
        assert f"NVRTC {nvrtc}." in gemm("doctor")
        monkeypatch.delenv("LD_PRELOAD")
    for backend in ("sm100", "sm90", "sm80", "musa"):
        assert json.loads(gemm(f"run --backend {backend} --shape 136x72x200 --json"))["verified"]
    assert json.loads(gemm("run --backend sm100 --json"))["verified"]
    assert json.loads(gemm("conform --backend reference --json"))["passed"]
    assert "HGMMA" in gemm("explain --card h100 --sass")
    gemm("new-plugin mine")
    assert (tmp_path / "mine" / "pyproject.toml").exists()
