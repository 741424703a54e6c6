import sys
from pathlib import Path

import pytest

from gemm.runtime.registry import open_device, registry
from gemm_conformance.catalogue import catalogue
from gemm_conformance.catalogue.scope import Scope
from gemm_conformance.examination import examine

# Workers inherit this path, and so can import the same backends.
sys.path.append(str(Path(__file__).parent / "plugin"))


@pytest.fixture
def suspects(tmp_path, monkeypatch, declare_plugin):
    """Install the test backends, for worker processes to find by their entry point."""
    site = declare_plugin(tmp_path / "site", "suspects", "suspects")
    registry()  # this process reads its plugins once, and other tests must not see these
    monkeypatch.syspath_prepend(site)
    return site


@pytest.fixture
def outcomes():
    """Run some clauses in this process, lazily. Workers run the same code, but take longer to start."""

    def run(backend, clauses, level="quick"):
        scope = Scope(backend, open_device(backend), level)
        cases, _ = catalogue(backend, scope.device, level)
        return (examine(case, scope) for case in cases if case.clause in clauses)

    return run
