import subprocess
import sys
import textwrap

import pytest


@pytest.fixture
def start():
    """Start a Python program. Whatever is still running at the end is killed."""
    children = []

    def started(script, *arguments):
        command = [sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)]
        children.append(subprocess.Popen(command, stdin=-1, stdout=-1, stderr=-1, text=True))
        return children[-1]

    yield started
    for child in children:
        with child:
            child.kill()


@pytest.fixture
def output_of(start):
    """What a Python program prints. It must succeed."""

    def run(script, *arguments):
        child = start(script, *arguments)
        out, errors = child.communicate(timeout=900)
        assert child.returncode == 0, errors
        return out.strip()

    return run


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GEMM_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(params=["emulator", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def place(request):
    return request.param
