import json
from pathlib import Path

import pytest

from gemm_conformance.clauses import CLAUSES

ROOT = Path(__file__).parents[2]

LACKS = (
    "in true fp32; backend sm80 can",
    "block scales only with FP8",
    "takes no groups along K in",
    "a gate needs N to be whole blocks of scale_b",
    "no experts with two packed factors",
)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "card", "level", "seed"),
    [
        ("sm80", "sm_80", "quick", 1),
        ("sm80", "sm_89", "quick", 2),
        ("sm90", "sm_90", "quick", 1),
        ("sm100", "sm_103", "quick", 1),
        ("sm100", "sm_110", "quick", 2),
        *(("sm100", "sm_100", "full", seed) for seed in range(3)),
    ],
)
def test_a_backend_conforms_on_other_emulated_cards_and_schedules(
    command, monkeypatch, backend, card, level, seed
):
    """Four SMs hold one or two clusters, so each takes several tiles."""
    for name, value in {"ARCH": card, "SEED": seed, "SMS": 4}.items():
        monkeypatch.setenv(f"GEMM_EMULATOR_{name}", str(value))
    status, text, _ = command(
        "conform", "--backend", backend, "--device", "emulator", "--level", level, "--json"
    )
    certificate = json.loads(text)
    assert status == 0, certificate["smallest_failures"]
    assert certificate["evidence"] == "emulated"
    assert all(certificate["variants"].values())
    # The only refusals are of a forced config, and of the few things that these backends are known to lack.
    lacks = (*LACKS, *["no tcgen05 instruction for int8"] * (card == "sm_103"))
    if backend != "sm100":  # their weights have an order that `pack` makes with the array's own library
        lacks = (*lacks, "in this order")
    if card == "sm_80":
        lacks = (*lacks, "no instruction that rounds to FP8")
    refusals = [case for case in certificate["cases"] if case["status"] == "refused"]
    refused = [case["case"] for case in refusals if not any(lack in case["detail"] for lack in lacks)]
    assert [case for case in refused if "variant=" not in case and "config=" not in case] == []


def test_the_written_specification_is_the_suites():
    page = (ROOT / "docs" / "conformance.md").read_text()
    assert "".join(f"| `{name}` | {text} |\n" for name, text in CLAUSES.items()) in page
