from types import SimpleNamespace

import pytest

from gemm.contract import hookimpl
from gemm.runtime.registry import registry


@pytest.fixture
def cli(command, tmp_path, monkeypatch):
    """Runs `gemm` in an empty folder. Text is split into words, and the rest kept whole."""
    monkeypatch.chdir(tmp_path)
    return lambda line, *words: command(*line.split(), *words)


@pytest.fixture
def install():
    """Adds a plugin, given its hooks, until the test ends."""

    def add(name, **hooks):
        plugin = type(name, (SimpleNamespace,), {"__hash__": object.__hash__})
        registry().add(name, "test 1.0", lambda: plugin(**{key: hookimpl(f) for key, f in hooks.items()}))

    yield add
    registry.cache_clear()
