import json
import os
import shlex
import subprocess
import sys

import pytest
from model_backend import Model

from gemm_conformance.clauses import CLAUSES
from gemm_reference import Reference

pytestmark = pytest.mark.usefixtures("suspects")

ONE_CASE = ["--backend", "reference", "--case"]


def pytest_run(folder, site, *words):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(site), *sys.path])}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *words]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("backend", "takes_all"), [(Model("Model"), False), (Reference(), True)], ids=["Model", "reference"]
)
@pytest.mark.slow_unless(lambda takes_all: not takes_all)
def test_a_backend_conforms_and_its_certificate_names_the_evidence(command, tmp_path, backend, takes_all):
    status, text, _ = command("conform", "--backend", backend.name, "--report", tmp_path / "c.json")
    assert status == 0, text
    assert f"{backend.name} conforms" in text
    assert "limits" in text.partition("no case applies to this backend at this level: ")[2].splitlines()[0]
    certificate = json.loads((tmp_path / "c.json").read_text())
    expected = {"version": 1, "passed": True, "complete": True, "backend": backend.name, "level": "quick"}
    expected |= {"device": "cpu", "evidence": "hardware", "source_hash": backend.fingerprint()}
    assert {name: certificate[name] for name in expected} == expected
    assert certificate["variants"].keys() == {variant.name for variant in backend.variants}
    assert all(certificate["variants"].values())
    assert list(certificate["clauses"]) == list(CLAUSES)
    assert sum(certificate["totals"].values()) == len(certificate["cases"])
    assert (certificate["totals"]["refused"] == 0) == takes_all
    assert all(case["detail"] for case in certificate["cases"] if case["status"] == "skipped")


def test_a_failure_is_shrunk_located_and_given_as_a_command_that_fails_again(command):
    status, text, _ = command("conform", "--backend", "SwapsTwoColumnsWhenFast", "--clause", "edges")
    assert status == 1
    assert "wrong elements: 2 of 31, in rows 0; columns 29-30" in text
    [rerun] = [line.partition("rerun: ")[2] for line in text.splitlines() if "rerun: " in line]
    status, again, _ = command(*shlex.split(rerun)[1:])
    assert status == 1
    assert again.partition("FAILED edges")[2].partition("rerun")[0] in text


@pytest.mark.parametrize(
    ("backend", "fault", "words"),
    [
        ("CrashesWhenFast", "crash", "killed by signal 11"),
        ("ExitsQuietlyWhenFast", "crash", "ended with status 0"),
    ],
)
def test_a_crash_fails_its_clause_and_the_other_cases_still_run(command, backend, fault, words):
    status, text, _ = command("conform", "--backend", backend, "--clause", "shapes", "--json", "--jobs", 1)
    certificate = json.loads(text)
    [failure] = [case for case in certificate["cases"] if case["status"] != "passed"]
    assert (status, failure["fault"], certificate["clauses"]["shapes"]["status"]) == (1, fault, "failed")
    assert words in failure["detail"]
    assert " k=0 " in failure["case"]


def test_a_hang_fails_its_clause(command):
    case = "clause=shapes m=4 n=4 k=0 dtype=bf16 variant=fast"
    status, text, _ = command("conform", "--backend", "HangsWhenFast", "--case", case, "--timeout", 1)
    assert status == 1
    assert "hang: no answer in 1 s" in text


def test_part_of_the_suite_is_not_called_conformance(command):
    status, text, _ = command("conform", "--backend", "Model", "--clause", "memory", "--json")
    assert (status, json.loads(text)["complete"]) == (0, False)


def test_a_run_in_which_nothing_was_tested_does_not_pass(command):
    status, text, _ = command("conform", "--backend", "Model", "--clause", "limits")
    assert status == 2
    assert "was not tested" in text


def test_processes_race_for_one_cache_and_each_result_is_checked(command):
    case = "clause=regressions m=8 n=32 k=8 dtype=bf16 procedure=processes count=2"
    assert command("conform", "--backend", "SwapsTwoColumns", "--case", case)[0] == 1
    assert command("conform", "--backend", "Model", "--case", case)[0] == 0


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--backend", "nonesuch"], "unknown backend 'nonesuch'"),
        (["--backend", "reference", "--device", "emulator"], "runs on cpu, not on emulator"),
        (["--backend", "reference", "--level", "deep"], "quick or full"),
        (["--backend", "reference", "--clause", "speed"], "unknown clause 'speed'"),
        (["--backend", "reference", "--timeout", "nan"], "positive number"),
        (["--backend", "reference", "--report", "no/such/folder.json"], "there is no folder"),
        (["--backend", "reference", "--case", "m=1"], "lacks clause, n, k, dtype"),
        ([*ONE_CASE, "clause=exact m=1 n=1 k=1 dtype=bf16 variant=x"], "no variant 'x'"),
        ([*ONE_CASE, "clause=exact m=1 n=1 k=1 dtype=bf16 reaches=x"], "no variant 'x'"),
        ([*ONE_CASE, "clause=exact m=1 n=1 k=1 dtype=bf16 config=x=1"], "no config field 'x'"),
        ([*ONE_CASE, "clause=exact m=1 n=1 k=1 dtype=int8 bias=true"], "floating"),
        ([*ONE_CASE, "clause=limits m=0 n=1 k=1 dtype=bf16 procedure=tall"], "no size of 0"),
        ([*ONE_CASE, "clause=quantizers m=1 n=1 k=1 dtype=bf16 procedure=quantize about=x"], "called 'x'"),
    ],
)
def test_bad_input_is_named_and_gives_status_2(command, options, cause):
    status, text, error = command("conform", *options)
    assert (status, text) == (2, "")
    assert cause in error


def test_pytest_runs_the_same_cases_from_any_folder(tmp_path, suspects):
    options = ["--pyargs", "gemm_conformance", "--backend", "ReadsCAtBetaZeroWhenFast"]
    result = pytest_run(tmp_path, suspects, *options, "-k", "epilogue or memory or limits")
    assert "1 failed, 1 passed, 1 skipped" in result.stdout
    assert "beta=0.0" in result.stdout.partition("rerun: gemm conform")[2]


def test_another_project_keeps_its_own_backend_option(tmp_path, suspects):
    (tmp_path / "conftest.py").write_text("def pytest_addoption(parser): parser.addoption('--backend')")
    (tmp_path / "test_it.py").write_text("def test(pytestconfig): assert pytestconfig.option.backend == 'x'")
    assert "1 passed" in pytest_run(tmp_path, suspects, "--backend", "x").stdout
