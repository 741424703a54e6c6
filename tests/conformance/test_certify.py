"""The script behind `make certify`: its summaries and its table."""

import importlib.util
import json
import shutil
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
STORED = ROOT / "tests" / "compatibility" / "stored" / "certificate.json"

CERTIFICATE = {
    "version": 1,
    "complete": True,
    "passed": False,
    "backend": "chip",
    "source_hash": "0123456789",
    "device": "cuda:0",
    "device_description": "A | card",
    "driver": "CUDA 13.0",
    "evidence": "hardware",
    "level": "full",
    "totals": {"passed": 1200, "failed": 1, "refused": 2, "skipped": 3},
    "variants": {"fast": 0, "plain": 7},
}


@pytest.fixture
def script(tmp_path):
    """The script in a copy of the folders that it writes to."""
    for folder in ("docs/certificates", "conformance"):
        (tmp_path / folder).mkdir(parents=True)
    shutil.copy(ROOT / "docs" / "conformance.md", tmp_path / "docs")
    path = shutil.copy(ROOT / "conformance" / "certify.py", tmp_path / "conformance")
    module = importlib.util.module_from_spec(spec := importlib.util.spec_from_file_location("certify", path))
    spec.loader.exec_module(module)
    module.fingerprints = lambda: {"chip": "0123456789"}
    return module


@pytest.fixture
def table_only(script, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["certify.py", "--table-only"])

    def run():
        assert script.main() == 0
        return rows_of(script.PAGE)

    return run


def rows_of(page):
    """Less the remark on each source, which depends on the machine."""
    table = page.read_text("utf-8").split("<!-- make certify")[1]
    return [line.rpartition("`")[0] for line in table.splitlines() if line.startswith("| `")]


def test_the_table_shows_a_failure_and_a_source_that_has_changed(script):
    row = "| `chip` | A \\| card; CUDA 13.0 | hardware | full | **fails** | 1,200 | 1 | 2 | 3 | 1 of 2"
    row += " | `01234567`"
    earlier = script.table([CERTIFICATE], {})
    for sources, remark in [("0123456789", ""), ("9123456789", ", since changed"), (None, ", not compared")]:
        assert f"{row}{remark} |" in (text := script.table([CERTIFICATE], {"chip": sources}))
        assert script.table([], {"chip": sources}, earlier) == text


def test_the_committed_files_are_summaries_and_give_the_committed_table(script, table_only):
    shutil.copytree(ROOT / "docs" / "certificates", script.SUMMARIES, dirs_exist_ok=True)
    assert table_only() == rows_of(ROOT / "docs" / "conformance.md")
    assert not script.WHOLE.exists()


def test_no_row_is_dropped_for_want_of_its_certificate(script, table_only):
    before = rows_of(script.PAGE)
    assert table_only() == before != []
    for card in ("first", "second"):
        (script.SUMMARIES / f"{card}.json").write_text(json.dumps(CERTIFICATE | {"device_description": card}))
    assert len(table_only()) == len(before) + 2
    assert set(before) < set(table_only())


def test_a_whole_certificate_of_the_first_release_opens_and_is_cut_to_its_summary(script, table_only):
    whole, count = json.loads(STORED.read_text("utf-8")), len(rows_of(script.PAGE))
    path = Path(shutil.copy(STORED, script.SUMMARIES))
    [row] = [row for row in table_only() if whole["source_hash"][:8] in row]
    assert f"| conforms | {whole['totals']['passed']} | 0 |" in row
    assert len(table_only()) == count + 1
    assert json.loads(path.read_text("utf-8")) | {"cases": whole["cases"]} == whole
    assert path.stat().st_size < STORED.stat().st_size / 2
    assert (script.WHOLE / path.name).read_bytes() == STORED.read_bytes()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (json.dumps(CERTIFICATE | {"complete": False}), "partial"),
        (json.dumps(CERTIFICATE | {"version": 99}), "another version"),
        *((text, "not a certificate") for text in ("{", "[]", "{}")),
    ],
)
def test_a_file_that_certifies_nothing_is_named_and_changes_nothing(script, table_only, capsys, text, cause):
    before = script.PAGE.read_bytes()
    (script.SUMMARIES / "odd.json").write_text(text)
    with pytest.raises(SystemExit):
        table_only()
    error = capsys.readouterr().err
    assert ("odd.json" in error, cause in error, script.PAGE.read_bytes()) == (True, True, before)
