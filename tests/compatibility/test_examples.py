"""Every example in the first release's docs still runs. `tutorial.md` runs beside today's tutorial."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from gemm.runtime.tuning import read_tuning
from gemm_tools.bench.suite import read_suite

_, *PARTS = re.split(r"^## (.*)", Path(__file__).with_name("examples.md").read_text("utf-8"), flags=re.M)
PAGES = dict(zip(PARTS[::2], PARTS[1::2], strict=True))


def examples(language):
    """Each page that has some, with them."""
    found = {page: text.split(f"```{language}\n")[1:] for page, text in PAGES.items()}
    return {page: [text.partition("```")[0] for text in texts] for page, texts in found.items() if texts}


PROGRAMS, COMMANDS, COMMANDS_FOR_CARDS = examples("python"), examples("sh"), examples("sh hardware")
PLUGIN = PROGRAMS.pop("cli.md")
del COMMANDS["README.md"]  # they are `make run` and `make test`


@pytest.fixture
def shell(tmp_path, monkeypatch):
    """Runs a script's lines, less those that install, among the files that they name and with no GPU."""
    from safetensors.numpy import save_file

    monkeypatch.chdir(tmp_path)
    for name, value in {"CUDA_VISIBLE_DEVICES": "", "GEMM_TUNING_FILE": "tuning.json"}.items():
        monkeypatch.setenv(name, value)
    np.save("a", np.eye(8, dtype=np.float16))
    np.save("b", np.eye(8, dtype=np.float16))
    save_file({"up.weight": np.eye(16, 8, dtype=np.float32)}, "model.safetensors")
    Path("my-model.toml").write_text(*examples("toml")["benchmarks.md"])

    def run(script):
        for words in (shlex.split(line, comments=True) for line in script.splitlines()):
            if words[0] != "pip":
                yield subprocess.run([sys.executable, "-m", *words], capture_output=True, text=True)

    return run


@pytest.mark.parametrize("page", PROGRAMS)
@pytest.mark.slow_unless(lambda page: page != "models.md")
def test_a_program_runs_and_its_assertions_hold(page):
    exec(compile("".join(PROGRAMS[page]), page, "exec"), {})


@pytest.mark.slow
@pytest.mark.parametrize("page", COMMANDS)
def test_commands_succeed(page, shell):
    for done in shell("".join(COMMANDS[page])):
        assert done.returncode == 0, done


@pytest.mark.slow
@pytest.mark.parametrize("page", COMMANDS_FOR_CARDS)
def test_commands_for_a_card_lack_only_the_card(page, shell):
    for done in shell("".join(COMMANDS_FOR_CARDS[page])):
        assert done.returncode == 2, done
        assert re.search(r"no \w+ driver|sees no GPU", done.stderr), done


def test_a_plugin_adds_its_command(shell, tmp_path, monkeypatch):
    files = {text.split()[1]: text for text in PLUGIN}  # each opens with a comment that names it
    files["mine-1.dist-info/METADATA"] = "Name: mine\nVersion: 1\n"
    files["mine-1.dist-info/entry_points.txt"] = "[gemm]\nmine = my_plugin\n"
    for name, text in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    assert [done.stdout for done in shell("gemm flops 2x3x4")] == ["48\n"]


@pytest.mark.usefixtures("shell")
def test_the_examples_of_files_open():
    assert [(case.m, case.batch) for case in read_suite(Path("my-model.toml"))] == [(512, 4), (1024, 4)]
    (path := Path("tuning.json")).write_text(*examples("json")["benchmarks.md"], "utf-8")
    assert list(read_tuning(path)["winners"]["NVIDIA H100 80GB HBM3"]) == ["cublas"]
