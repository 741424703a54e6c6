import json
import os
import re
import shlex
import site
import subprocess
import venv
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"(?:^`(?P<path>[^`]+)`:\n\n)?^```(?P<language>\w+)\n(?P<body>.*?)^```", re.M | re.S)


@pytest.fixture
def shell(tmp_path):
    """Runs a command in a new environment, which sees this one's packages and installs into its own."""
    root = tmp_path / "environment"
    venv.create(root, symlinks=True)
    [packages] = root.glob("lib/*/site-packages")
    lines = (f"import site; site.addsitedir({folder!r})\n" for folder in site.getsitepackages())
    (packages / "outer.pth").write_text("".join(lines))
    for libraries in (Path(folder, "nvidia") for folder in site.getsitepackages()):
        if libraries.exists():  # CUDA's loader looks only in the environment's own folder
            (packages / "nvidia").symlink_to(libraries)
    python = str(root / "bin" / "python")
    programs = {
        "gemm": [python, "-c", "import gemm.cli; gemm.cli.main()"],
        "pip": [python, "-m", "pip"],
    }
    # To pip, 0 turns build isolation off. With no index either, the test needs no network.
    offline = {**os.environ, "PIP_NO_BUILD_ISOLATION": "0", "PIP_NO_INDEX": "1"}

    def run(line, status=0):
        program, *words = shlex.split(line)
        done = subprocess.run(
            programs[program] + words, cwd=tmp_path, env=offline, capture_output=True, text=True
        )
        assert done.returncode == status, f"{line}\n{done.stdout}\n{done.stderr}"
        return done.stdout

    return run


@pytest.mark.parametrize(
    "page",
    ["docs/guides/ship-a-plugin.md", pytest.param("tests/compatibility/tutorial.md", marks=pytest.mark.slow)],
)
def test_the_tutorial_goes_from_the_scaffold_to_a_certified_cuda_kernel(shell, tmp_path, page):
    tutorial, reports = (ROOT / page).read_text(), []
    for block in BLOCK.finditer(tutorial):
        if block["path"]:
            (tmp_path / block["path"]).write_text(block["body"])
        else:
            reports += map(shell, block["body"].splitlines())
    evidence = [
        found[1] for text in reports if (found := re.search(r"tiny conforms .* Evidence: (\w+)", text))
    ]
    assert evidence == ["hardware", "emulated"]
    certificate = json.loads((tmp_path / "tiny.json").read_text())
    assert (certificate["passed"], certificate["plugin_version"]) == (True, "gemm-tiny 0.1.0")
    if "pip wheel" in tutorial:
        with zipfile.ZipFile(tmp_path / "gemm_tiny-0.1.0-py3-none-any.whl") as wheel:
            assert "gemm_tiny/multiply.cu" in wheel.namelist()

    right, wrong, command = re.search(r"change `(.+?)` to `(.+?)`.*?`(gemm .+?)`", tutorial, re.S).groups()
    kernel = tmp_path / "tiny" / "gemm_tiny" / "multiply.cu"
    kernel.write_text(kernel.read_text().replace(right, wrong))
    assert "bytes changed outside the output" in shell(command, status=1)


def test_the_scaffolds_backend_is_short(command, tmp_path):
    status, text, _ = command("new-plugin", "My-Chip", "--folder", tmp_path / "a b", "--json")
    assert (status, json.loads(text)["backend"]) == (0, "my_chip")
    source = (tmp_path / "a b" / "gemm_my_chip" / "__init__.py").read_text()
    compile(source, "scaffold", "exec")
    assert len(source.splitlines()) <= 40


@pytest.mark.parametrize("name", ["", "9lives", "../up", 'a"b', "naïve", "SM_90", "reference", "emulator"])
def test_a_name_that_cannot_work_is_refused_and_nothing_is_written(command, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    status, _, error = command("new-plugin", name)
    assert status == 2
    assert "cannot name a backend" in error or "is taken" in error
    assert not list(tmp_path.iterdir())


def test_a_folder_that_holds_work_is_left_alone(command, tmp_path):
    (tmp_path / "README.md").write_text("mine")
    status, _, error = command("new-plugin", "mine", "--folder", tmp_path)
    assert (status, (tmp_path / "README.md").read_text()) == (2, "mine")
    assert "exists already" in error
