"""A process keeps its choice of backends, so each card gets a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch")
pytest.importorskip("transformers", minversion="5.0")


@pytest.mark.slow
@pytest.mark.parametrize("card", ["sm_100", "sm_89", "sm_80"])
def test_a_program_for_an_h100_runs_on_another_card(card):
    environment = os.environ | {"GEMM_EMULATOR_ARCH": card, "GEMM_SELF_CHECK": "off"}
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("on_an_emulated_card.py")]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
