"""The first use of a backend on hardware that it has never run on."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import gemm
from gemm.cli import main
from gemm.runtime import plans, self_check, supervisor
from gemm.runtime.registry import find_backend, registry

A = np.ones((4, 4), np.float32)


def forget():
    """As a new process would start."""
    self_check._findings.clear()
    plans._shelves.clear()
    registry.cache_clear()


@pytest.fixture(autouse=True)
def installed(tmp_path, monkeypatch, declare_plugin):
    declare_plugin(tmp_path, "unproven", "unproven_plugin")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(Path(__file__).parent)
    monkeypatch.setenv("GEMM_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("UNPROVEN_LOG", str(tmp_path / "log"))
    monkeypatch.delenv("GEMM_SELF_CHECK", raising=False)
    (tmp_path / "log").touch()
    forget()
    yield
    forget()


def checks():
    return len(set(Path(os.environ["UNPROVEN_LOG"]).read_text().split()))


def verdicts():
    return list(Path(os.environ["GEMM_CACHE_DIR"]).glob("self-checks/*.json"))


def test_a_pass_is_remembered_until_the_source_card_or_driver_changes(monkeypatch):
    for _ in range(2):
        assert gemm.plan(A, A).backend == "unproven"
        forget()
    assert checks() == 1
    assert json.loads(verdicts()[0].read_text()).items() >= {"version": 1, "passed": True}.items()
    monkeypatch.setenv("UNPROVEN_FAULT", "miscompiled")
    for changed in ("SOURCE", "CARD", "DRIVER"):
        with monkeypatch.context() as change:
            change.setenv(f"UNPROVEN_{changed}", "another")
            with pytest.raises(gemm.Unsupported, match="self-check"):
                gemm.plan(A, A, backend="unproven")
        forget()
    assert checks() == 4


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("wrong", "in variant rare is wrong"),
        ("crash", "killed by signal 11"),
        ("hang", "while running .* no answer"),
        ("miscompiled", "rejects the binary"),
        ("unplannable", "rejects a query"),
    ],
)
def test_a_faulty_backend_is_passed_over_and_refused_by_name(monkeypatch, fault, reason):
    monkeypatch.setenv("UNPROVEN_FAULT", fault)
    if fault == "hang":
        monkeypatch.setattr(supervisor, "RUN_SECONDS", 0.5)
    with pytest.warns(RuntimeWarning, match=f"unproven failed its self-check.*{reason}"):
        assert (gemm.matmul(A, A) == 4).all()
    forget()
    with pytest.raises(gemm.Unsupported, match=reason):
        gemm.matmul(A, A, backend="unproven")
    assert checks() == 1


@pytest.mark.parametrize("obstacle", ["busy", "killed", "full", "no python"])
def test_a_check_that_could_not_run_is_no_verdict(monkeypatch, obstacle):
    monkeypatch.setenv("UNPROVEN_FAULT", obstacle)
    if obstacle == "no python":
        monkeypatch.setattr(sys, "executable", "")
    for named, chosen in ((None, "reference"), ("unproven", "unproven")):
        with pytest.warns(RuntimeWarning, match="could not run"):
            assert gemm.plan(A, A, backend=named).backend == chosen
    assert verdicts() == []


@pytest.mark.parametrize(
    ("variable", "value", "reason"),
    [
        ("OBSTACLE", "import", "No module named 'compiler'"),
        ("OBSTACLE", "disk", "No space left"),
        ("OBSTACLE", "memory", "MemoryError"),
        ("OBSTACLE", "compiler", "too old"),
        ("FAULT", "unreached", "does not reach rare, and takes usual"),
    ],
)
def test_a_variant_that_could_not_be_built_leaves_no_verdict(monkeypatch, variable, value, reason):
    monkeypatch.setenv(f"UNPROVEN_{variable}", value)
    with pytest.warns(RuntimeWarning, match=f"could not run: .*in variant rare.*{reason}"):
        assert gemm.plan(A, A).backend == "reference"
    assert verdicts() == []


def test_a_wrong_result_after_an_obstacle_is_still_a_failure(monkeypatch):
    monkeypatch.setenv("UNPROVEN_OBSTACLE", "disk")
    monkeypatch.setenv("UNPROVEN_FAULT", "wrong at length")
    with pytest.raises(gemm.Unsupported, match=r"failed its self-check.*is wrong"):
        gemm.plan(A, A, backend="unproven")


def test_a_variant_that_only_another_size_reaches_is_checked_there(monkeypatch):
    monkeypatch.setenv("UNPROVEN_FAULT", "by size")
    assert gemm.plan(A, A).backend == "unproven"
    assert json.loads(verdicts()[0].read_text())["passed"]


@pytest.mark.parametrize(
    ("passed", "detail", "stands"),
    [
        (False, "144x160x176 fp32 in variant rare is wrong: d[0, 0] is 1 and should be 2", True),
        (False, "144x160x176 fp32 in variant usual raised ImportError: cannot import name", False),
        (True, "5 products are exact", False),
    ],
)
def test_a_verdict_of_the_first_edition_stands_only_if_it_is_sure(passed, detail, stands):
    gemm.plan(A, A)
    record = json.loads(verdicts()[0].read_text()) | {"passed": passed, "detail": detail}
    del record["edition"]
    verdicts()[0].write_text(json.dumps(record))
    forget()
    if stands:
        with pytest.raises(gemm.Unsupported, match="should be 2"):
            gemm.plan(A, A, backend="unproven")
    else:
        assert gemm.plan(A, A).backend == "unproven"
    assert checks() == (1 if stands else 2)


def test_an_unchecked_backend_runs_when_no_other_can(monkeypatch):
    monkeypatch.setenv("UNPROVEN_FAULT", "busy")
    monkeypatch.setattr(find_backend("reference"), "priority", None)
    with pytest.warns(RuntimeWarning, match="admits one process"):
        assert gemm.plan(A, A).backend == "unproven"


@pytest.mark.parametrize(("evidence", "count"), [("other hardware", 1), ("hardware", 0), (None, 0)])
def test_the_evidence_decides_whether_there_is_a_check(monkeypatch, evidence, count):
    backend = type(find_backend("unproven"))()  # an object that is not installed goes by its pickle
    backend.evidence = evidence
    assert (gemm.matmul(A, A, backend=backend) == 4).all()
    assert checks() == count


def test_a_damaged_verdict_is_none(monkeypatch):
    monkeypatch.setenv("UNPROVEN_FAULT", "miscompiled")
    for damage in ('{"version": 1, "passed": tr', "[true]", ""):
        with pytest.raises(gemm.Unsupported, match="self-check"):
            gemm.plan(A, A, backend="unproven")
        verdicts()[0].write_text(damage)
        forget()
    assert checks() == 3


def test_a_cache_that_cannot_be_written_loses_only_the_memory(monkeypatch, tmp_path):
    monkeypatch.setenv("GEMM_CACHE_DIR", str(tmp_path / "log" / "cache"))
    monkeypatch.setenv("UNPROVEN_FAULT", "wrong")
    with pytest.raises(gemm.Unsupported, match="self-check"):
        gemm.plan(A, A, backend="unproven")


def test_processes_that_start_together_share_one_check():
    script = "import gemm, numpy; a = numpy.ones((4, 4), 'f'); assert gemm.plan(a, a).backend == 'unproven'"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    processes = [subprocess.Popen([sys.executable, "-c", script], env=environment) for _ in range(3)]
    assert [process.wait(120) for process in processes] == [0, 0, 0]
    assert checks() == 1


def test_run_moves_on_and_conform_still_examines_a_backend_that_failed(monkeypatch, capsys):
    monkeypatch.setenv("UNPROVEN_FAULT", "wrong")
    with pytest.raises(SystemExit, match="0"):
        main(["run", "--shape", "8", "--dtype", "fp32", "--device", "cpu", "--json"])
    report, remarks = capsys.readouterr()
    assert json.loads(report)["backend"] == "reference"
    assert "unproven failed its self-check" in remarks
    with pytest.raises(SystemExit, match="1"):
        main(["conform", "--backend", "unproven", "--clause", "memory", "--jobs", "1", "--json"])
    assert json.loads(capsys.readouterr().out)["smallest_failures"][0]["variants"] == ["rare"]


def test_a_check_that_can_start_no_thread_could_not_run(monkeypatch):
    def start(_):
        raise RuntimeError("can't create new thread at interpreter shutdown")  # as from Python 3.12

    monkeypatch.setattr("threading.Thread.start", start)
    with pytest.warns(RuntimeWarning, match="could not run: can't create new thread"):
        assert gemm.plan(A, A, backend="unproven").backend == "unproven"
    assert verdicts() == []


def test_a_first_call_at_exit_gives_its_product():
    script = """if True:
        import atexit, concurrent.futures, numpy, gemm
        a = numpy.ones((4, 4), "f4")
        atexit.register(lambda: print(gemm.matmul(a, a, backend="unproven").sum()))
    """
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) == "64.0\n"
