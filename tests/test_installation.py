"""gemm works when it is installed as a stranger would, far from this checkout. It needs a package index.

GEMM_TEST_PYTHONS may name further interpreters, separated as PATH is.
"""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
PYTHONS = [sys.executable, *filter(None, os.environ.get("GEMM_TEST_PYTHONS", "").split(os.pathsep))]
#: What PyTorch's wheels on PyPI require of the packages that gemm uses too, at the oldest versions allowed.
PINS = {
    "2.6": ["nvidia-cuda-nvrtc-cu12==12.4.127"],
    "2.7": ["nvidia-cuda-nvrtc-cu12==12.6.77"],
    "2.10": ["nvidia-cuda-nvrtc-cu12==12.8.93", "cuda-bindings==12.9.4"],
    "2.11": ["cuda-toolkit[nvrtc]==13.0.2", "cuda-bindings==13.0.3"],
    "2.13": ["cuda-toolkit[nvrtc]==13.0.3", "cuda-bindings==13.0.3"],
}
#: The backends for which an NVRTC is the oldest that will do.
OLDEST_FOR = {"12.4": ("sm90", "sm80"), "12.8": ("sm100",)}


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


def environment(python, *requirements, folder):
    output_of(python, "-m", "venv", "venv", cwd=folder)
    install(*requirements, folder=folder)


def install(*requirements, folder):
    output_of("venv/bin/python", "-m", "pip", "install", *requirements, cwd=folder)


@pytest.fixture
def gemm(tmp_path, monkeypatch):
    """Runs the command that is installed in the test's folder."""
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setenv("GEMM_CACHE_DIR", str(tmp_path / "cache"))
    return lambda line: output_of("venv/bin/gemm", *line.split(), cwd=tmp_path)


def assert_runs(gemm, *backends):
    for backend in backends:
        line = f"run --backend {backend} --device emulator --shape 136x72x200 --json"
        assert json.loads(gemm(line))["verified"]


@pytest.mark.parametrize(
    ("python", "source"),
    [*((python, "{wheel}") for python in PYTHONS), (sys.executable, f"git+{ROOT.as_uri()}")],
)
def test_a_fresh_installation_runs_and_conforms(python, source, wheel, gemm, tmp_path):
    environment(python, source.format(wheel=wheel), folder=tmp_path)
    assert "NVRTC 13." in gemm("doctor")
    assert_runs(gemm, "sm100", "sm90", "sm80", "musa")
    assert json.loads(gemm("run --backend sm100 --json"))["verified"]
    assert json.loads(gemm("conform --backend reference --json"))["passed"]
    assert "HGMMA" in gemm("explain --card h100 --sass")
    gemm("new-plugin mine")
    assert (tmp_path / "mine" / "pyproject.toml").exists()
    if python == sys.executable:
        assert_enable_takes_a_product(tmp_path)


def assert_enable_takes_a_product(folder):
    """PyTorch takes gigabytes, so this environment lends its own, last on the path."""
    [packages] = folder.glob("venv/lib/*/site-packages")
    (packages / "lent.pth").write_text(str(Path(importlib.util.find_spec("torch").origin).parents[1]))
    program = """if True:
        import torch
        import gemm.torch
        with gemm.torch.enable(backend="reference"):
            assert (torch.ones(4, 8) @ torch.ones(8, 2) == 8).all()
        print(gemm.torch.report().taken, gemm.__file__)
    """
    printed = output_of("venv/bin/python", "-c", program, cwd=folder)
    assert printed.strip() == f"1 {packages / 'gemm' / '__init__.py'}"


@pytest.mark.skipif(sys.platform != "linux", reason="PyTorch has these pins on Linux")
@pytest.mark.parametrize(
    ("torch", "extras", "nvrtc_by_driver"),
    [
        ("2.6", "", {12040: "12.4", 13000: "13."}),
        ("2.7", "[cu12]", {12060: "12.6"}),
        ("2.10", "[cu12]", {12080: "12.8", 13000: "13."}),
        ("2.11", "", {13000: "13.0"}),
        ("2.13", "[cu12]", {12080: "12.9", 13000: "13.0"}),
    ],
)
def test_it_installs_beside_pytorchs_pins_and_compiles(
    torch, extras, nvrtc_by_driver, wheel, gemm, tmp_path, monkeypatch
):
    environment(sys.executable, *PINS[torch], folder=tmp_path)
    before = output_of("venv/bin/python", "-m", "pip", "freeze", cwd=tmp_path).splitlines()
    install(f"{wheel}{extras}", folder=tmp_path)
    assert set(before) <= set(output_of("venv/bin/python", "-m", "pip", "freeze", cwd=tmp_path).splitlines())

    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    for driver, nvrtc in nvrtc_by_driver.items():
        stand_in = [f"-DDRIVER_VERSION={driver}", ROOT / "tests/stand_ins/libcuda.c"]
        output_of("cc", "-shared", "-fPIC", *stand_in, "-o", "libcuda.so.1", cwd=tmp_path)
        # Another library may have loaded either NVRTC first, for the whole process.
        for loaded in ["", *tmp_path.glob("venv/lib/*/site-packages/nvidia/*/lib/libnvrtc.so.1?")]:
            with monkeypatch.context() as preloading:
                preloading.setenv("LD_PRELOAD", str(loaded))
                assert f"NVRTC {nvrtc}" in gemm("doctor")
        knows_blackwell = nvrtc not in ("12.4", "12.6")
        assert_runs(gemm, "sm90", "sm80", "musa", *["sm100"] * knows_blackwell)
        # Only the last wgmma of a group ends it. If ptxas serialises them, each does.
        wgmmas = [line for line in gemm("explain --card h100 --sass").splitlines() if "HGMMA" in line]
        assert any("gsb0" not in line for line in wgmmas)
        # Sums that are kept in local memory would be loaded from there.
        assert "LDL" not in gemm("explain --card h100 --dtype fp8 --shape 4096x4096x4096 --sass")
        for backend in OLDEST_FOR.get(nvrtc, ()):  # which compiles every kind of kernel
            assert json.loads(gemm(f"conform --backend {backend} --device emulator --json"))["passed"]
