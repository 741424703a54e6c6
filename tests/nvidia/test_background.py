"""A call that misses the cache has its siblings compiled by another process, which it never depends on."""

import importlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from filelock import FileLock

from gemm_kit import processes
from gemm_nvidia_common import backend, background, compiler, open_emulator

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads the state of processes in /proc")

PLUGIN = Path(__file__).parent / "plugin"
PATIENCE = 300


@pytest.fixture
def ladder(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(PLUGIN)
    monkeypatch.setenv("GEMM_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv(background.VARIABLE)
    monkeypatch.setattr(processes, "_CGROUPS", tmp_path)
    monkeypatch.setattr(background, "_worker", None)
    monkeypatch.setattr(backend, "_built", set())
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2})
    # On a busy machine the worker would get next to no time.
    monkeypatch.setattr(background, "_START", background._START.replace("nice(19)", "nice(1)"))
    yield importlib.import_module("ladder")
    if background._worker:
        background._worker.process.kill()


@pytest.fixture
def other_rank(tmp_path):
    """Its worker has the turn, until the test releases it."""
    with FileLock(tmp_path / "background.lock") as lock:
        yield lock


def finish():
    background._worker.process.wait(PATIENCE)


def wait_until(holds):
    deadline = time.monotonic() + PATIENCE
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_after_one_miss_no_other_size_compiles(ladder, monkeypatch):
    ladder.build(5)
    finish()
    monkeypatch.setattr(compiler, "_compile", None)
    assert len({ladder.build(m).run[0] for m in (5, 50, 500, 5000)}) == 4


def test_a_call_does_not_wait_for_the_worker_and_ranks_take_turns(ladder, other_rank):
    ladder.build(5)
    worker = background._worker
    ladder.build(500)
    assert (ladder.cached(), background._worker, worker.is_running) == ([0, 2], worker, True)
    other_rank.release()
    finish()
    assert ladder.cached() == [0, 1, 2, 3]


def test_a_worker_hears_of_a_layer_whose_kernel_is_already_there(ladder, other_rank):
    ladder.build(5)
    ladder.build(6)
    assert len(background._worker.asked) == 1
    ladder.build(5, n=128)
    assert len(background._worker.asked) == 2


def test_the_compiling_processes_end_when_their_worker_is_killed(ladder, monkeypatch):
    idles = "sys.modules[serve.__module__]._Catalogues.next_kernel = lambda _: __import__('signal').pause"
    start = background._START.replace("serve(cores)", f"{idles}; serve(cores)")
    monkeypatch.setattr(background, "_START", start)
    ladder.build(5)
    pid = background._worker.process.pid
    children = Path(f"/proc/{pid}/task/{pid}/children")
    wait_until(lambda: len(children.read_text().split()) >= 2)
    states = [Path(f"/proc/{child}/status") for child in children.read_text().split()]
    background._worker.process.kill()
    wait_until(lambda: not any(state.exists() and "zombie" not in state.read_text() for state in states))


def test_the_next_miss_replaces_a_worker_that_ctrl_c_has_ended(ladder, other_rank, request):
    # A shell starts a background job with the signal ignored, which the worker would inherit.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    ladder.build(5)
    background._worker.process.send_signal(signal.SIGINT)
    finish()
    other_rank.release()
    assert ladder.cached() == [0]
    ladder.build(50)
    finish()
    assert ladder.cached() == [0, 1, 2, 3]


@pytest.mark.filterwarnings("ignore:cannot write to the kernel cache")
@pytest.mark.parametrize(
    "reason", ["hit", "config", "emulator", "off", "unwritable", "one core", "no python", "local backend"]
)
def test_nothing_is_started_where_it_would_not_help(ladder, monkeypatch, reason):
    arguments = {"config": {"rung": 2}, "emulator": {"device": open_emulator((8, 0))}}.get(reason, {})
    if reason == "hit":
        compiler.compile_cubin(ladder.program_of(0))
    elif reason == "off":
        monkeypatch.setenv(background.VARIABLE, "off")
    elif reason == "unwritable":
        monkeypatch.setenv("GEMM_CACHE_DIR", f"{__file__}/under a file")
    elif reason == "one core":
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0})
    elif reason == "no python":
        monkeypatch.setattr(sys, "executable", None)
    elif reason == "local backend":
        monkeypatch.setattr(ladder, "Ladder", type("Local", (ladder.Ladder,), {}))
    assert ladder.build(5, **arguments).run
    assert background._worker is None


@pytest.mark.parametrize(
    ("files", "spare"),
    [
        ({}, 15),
        ({"cpu.max": "max 100000\n"}, 15),
        ({"cpu.max": "450000 100000\n"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 15),
        ({"cpu/cpu.cfs_quota_us": "100000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 0),
    ],
)
def test_it_leaves_the_caller_a_core_of_a_containers_quota(ladder, tmp_path, monkeypatch, files, spare):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16))
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert background.spare_cores() == spare


def test_a_worker_has_the_least_priority_and_ends_with_its_parent_though_a_fork_lives(ladder, other_rank):
    script = f"""if True:
        import os, sys
        sys.path.append({str(PLUGIN)!r})
        import ladder
        from gemm_nvidia_common import background
        background.spare_cores = lambda: 1
        ladder.build(5)
        worker = background._worker.process.pid
        while os.getpriority(os.PRIO_PROCESS, worker) != 19:
            os.sched_yield()
        print(worker, flush=True)
        if not os.fork():
            os.read(0, 1)
    """
    with subprocess.Popen(
        [sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as parent:
        status = Path(f"/proc/{int(parent.stdout.readline())}/status")
        assert parent.wait(PATIENCE) == 0
        wait_until(lambda: not status.exists() or "zombie" in status.read_text())
    assert ladder.cached() == [0]


def test_a_worker_that_stops_reading_cannot_end_a_program_that_heeds_broken_pipes(ladder):
    script = """if True:
        import signal, threading
        from gemm_nvidia_common import background
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        background._START = "import os; os.read(0, 1)"
        others = set(threading.enumerate())
        worker = background._Worker()
        (feeder,) = set(threading.enumerate()) - others
        worker.ask("more than a pipe holds", bytes(1 << 21))
        feeder.join()
    """
    assert subprocess.run([sys.executable, "-c", script], timeout=PATIENCE).returncode == 0


def test_a_command_compiles_nothing_ahead(ladder):
    script = """if True:
        import gemm.__main__, gemm.cli
        from gemm_nvidia_common import background
        background.spare_cores = lambda: 1
        gemm.cli.main = lambda: print(background.is_wanted())
        gemm.cli.main(), gemm.__main__.main()
    """
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["True", "False"]
