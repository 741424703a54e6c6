"""Each example in the docs runs. The guide to plugins and installation have tests of their own."""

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

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in (*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"))}
#: The commands that take more than a few seconds.
SLOW = re.compile(r"conform|bench|tune|warm|pytest")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text("utf-8"), re.DOTALL | re.MULTILINE)


def commands(page, language):
    lines = [
        shlex.split(line, comments=True) for block in blocks(page, language) for line in block.splitlines()
    ]
    return [words for words in lines if words[0] not in ("make", "pip")]


def pages_with(find, language):
    return [page for page in PAGES if page != "ship-a-plugin.md" and find(page, language)]


def run(words, folder):
    return subprocess.run([sys.executable, "-m", *words], cwd=folder, capture_output=True, text=True)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """With the files that examples name. A GPU would turn short examples into long benchmarks."""
    from safetensors.numpy import save_file

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("GEMM_TUNING_FILE", str(tmp_path / "tuning.json"))
    for name in "ab":
        np.save(tmp_path / name, np.ones((8, 8), np.float16))
    save_file({"up.weight": np.ones((16, 8), np.float32)}, tmp_path / "model.safetensors")
    (tmp_path / "my-model.toml").write_text(blocks("benchmarks.md", "toml")[0])
    return tmp_path


@pytest.mark.parametrize("page", [page for page in pages_with(blocks, "python") if page != "cli.md"])
def test_python_examples_run_and_their_assertions_hold(page, request):
    namespace = {}
    for example in blocks(page, "python"):
        if example.endswith("gemm.torch.enable()\n"):  # the README's first, which has no result to check
            request.addfinalizer(lambda: namespace["gemm"].torch.disable())
        else:
            assert "assert" in example
        exec(compile(example, page, "exec"), namespace)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.slow] * bool(SLOW.search(str(commands(page, "sh")))))
        for page in pages_with(commands, "sh")
    ],
)
def test_commands_succeed(page, folder):
    for words in commands(page, "sh"):
        done = run(words, folder)
        assert done.returncode == 0, (words, done.stdout, done.stderr)


@pytest.mark.parametrize("page", pages_with(commands, "sh hardware"))
def test_commands_for_a_card_lack_only_the_card(page, folder):
    for words in commands(page, "sh hardware"):
        done = run(words, folder)
        assert (done.returncode, bool(re.search(r"no \w+ driver|sees no GPU", done.stderr))) == (2, True), (
            done
        )


def test_the_example_of_a_command_can_be_installed(folder, monkeypatch, declare_plugin):
    for example in blocks("cli.md", "python"):
        (path := folder / example.split()[1]).parent.mkdir(exist_ok=True)
        path.write_text(example)
    declare_plugin(folder, "mine", "my_plugin")
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    assert run(["gemm", "flops", "10x10x10"], folder).stdout == "2,000\n"


def test_the_examples_of_files_can_be_read(folder):
    assert [case.batch for case in read_suite(folder / "my-model.toml")] == [4, 4]
    (path := folder / "example.json").write_text(blocks("benchmarks.md", "json")[0], "utf-8")
    assert list(read_tuning(path)["winners"]) == ["NVIDIA H100 80GB HBM3"]


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, _, anchor in (
        link.partition("#") for link in re.findall(r"\]\(([^):]+)\)", PAGES[page].read_text("utf-8"))
    ):
        path = PAGES[page].parent / (target or page)
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
