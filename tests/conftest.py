import contextlib
import gc
import inspect
import json
import os
import weakref
from typing import NamedTuple

import pytest

import gemm
from gemm.cli import main
from gemm.plumbing.parallel import core_count


@pytest.fixture(autouse=True, scope="session")
def private_kernel_cache(request):
    """Keep compiled kernels between test runs, but out of the user's own cache."""
    if cache := getattr(request.config, "cache", None):
        os.environ.setdefault("GEMM_CACHE_DIR", str(cache.mkdir("kernels")))


def pytest_configure(config):
    """For the workers and the many processes that tests start."""
    # With more threads than cores, those of BLAS and PyTorch spin while they wait for each other.
    if workers := config.getoption("tx", None):
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, core_count() // len(workers))))
    os.environ.setdefault("GEMM_COMPILE_AHEAD", "off")
    # Or else each would compile gemm's source again.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


@pytest.hookimpl(tryfirst=True)  # before `-m` picks
def pytest_collection_modifyitems(items):
    needing_gpu = [item for item in items if item.get_closest_marker("gpu")]
    for item in set(items) - set(needing_gpu):
        for mark in item.iter_markers("slow_unless"):
            [is_quick] = mark.args
            if not is_quick(*(item.callspec.params[name] for name in inspect.signature(is_quick).parameters)):
                item.add_marker(pytest.mark.slow)
    if not needing_gpu:
        return
    sm90 = next(info for info in gemm.backends() if info.name in ("sm90", "nvidia_sm90"))
    if not sm90.available:
        for item in needing_gpu:
            item.add_marker(pytest.mark.skip(reason=f"needs a Hopper GPU: {sm90.reason}"))


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=pytest.fail)

    @property
    def refusal(self):
        """The message of a command that refused, which must be all that it printed."""
        assert (self.status, self.out) == (2, "")
        (line,) = self.err.splitlines()
        assert line.startswith("error: ")
        return line


@pytest.fixture
def command(capsys):
    """Runs `gemm` in this process."""

    def run(*words):
        with pytest.raises(SystemExit) as stop:
            main([str(word) for word in words])
        return Outcome(stop.value.code, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def declare_plugin():
    """Writes what pip would into a folder, so that a process with it on its path finds the plugin."""

    def write(folder, name, module):
        (metadata := folder / f"{name}-1.0.dist-info").mkdir(parents=True)
        (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        (metadata / "entry_points.txt").write_text(f"[gemm]\n{name} = {module}\n")
        return folder

    return write


@pytest.fixture
def outlives_its_caller():
    """Whether some work leaves its caller's variables to the garbage collector, as a kept exception does."""

    def caller(work):
        variable = set()
        with contextlib.suppress(gemm.Unsupported):
            work()
        return weakref.ref(variable)

    gc.disable()
    yield lambda work: caller(work)() is not None
    gc.enable()


@pytest.fixture(autouse=True)
def no_garbage_before_a_capture(request):
    """A graph that an earlier test left behind would break a capture, if it were collected during one."""
    if request.node.get_closest_marker("gpu") and "cuda.graph(" in inspect.getsource(request.function):
        gc.collect()
