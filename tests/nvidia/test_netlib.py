"""netlib's own tester of sgemm, from Debian's libblas-test, judges fp32 in limbs."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import gemm
from gemm import DeviceArray

TESTER = shutil.which("xblat3s") or next(Path("/usr/lib").glob("*/blas/xblat3s"), None)
#: The values of M, N and K, of alpha and of beta. The tester takes each with each, in nine pairs of orders.
EMULATED = ("2 65", "0.7", "0.0 1.3")
ON_A_CARD = ("0 1 5 33 65", "0.0 1.0 0.7", "0.0 1.0 1.3")
#: One kernel for every size.
TILE = {"tile_m": 64, "tile_n": 64, "split": 1, "parts": 1, "persistent": False, "store": "direct"}

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not (TESTER and shutil.which("cc")), reason="needs libblas-test and a C compiler"),
]


def settings(lists):
    """With netlib's own threshold, and no test of its error exits."""
    counted = [line for values in lists for line in (len(values.split()), values)]
    return "".join(f"{line}\n" for line in ("'summary'", 7, "'snap'", -1, *"FFF", 16.0, *counted, "SGEMM  T"))


def answer(header, calls, device, **options):
    """The whole of C's memory, so that the tester also sees a write between its columns."""
    turns_a, turns_b, m, n, k, lda, ldb, ldc = np.frombuffer(header, np.int32).tolist()
    alpha, beta = np.frombuffer(calls.read(8), np.float32).tolist()

    def matrix(rows, columns, pitch, is_turned):
        memory = np.frombuffer(calls.read(4 * pitch * (rows if is_turned else columns)), np.float32)
        memory = DeviceArray.from_numpy(memory, device)
        return memory, memory.view((rows, columns), (pitch, 1) if is_turned else (1, pitch))

    (_, a), (_, b), (memory, c) = (
        matrix(m, k, lda, turns_a),
        matrix(k, n, ldb, turns_b),
        matrix(m, n, ldc, False),
    )
    gemm.matmul(a, b, c=c, out=c, alpha=alpha, beta=beta, backend="sm90", config=TILE, **options)
    return memory.to_numpy().tobytes()


def summary(folder, lists, device, **options):
    relay, source = folder / "relay.so", Path(__file__).with_name("sgemm_relay.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", relay, source], check=True)
    (folder / "settings").write_text(settings(lists))
    theirs, ours = os.pipe()
    environment = os.environ | {"LD_PRELOAD": str(relay), "RELAY_ANSWERS": str(theirs)}
    with (
        (folder / "settings").open() as given,
        subprocess.Popen(
            TESTER, stdin=given, stdout=subprocess.PIPE, cwd=folder, env=environment, pass_fds=[theirs]
        ) as tester,
        open(ours, "wb") as answers,
    ):
        os.close(theirs)
        while header := tester.stdout.read(32):
            answers.write(answer(header, tester.stdout, device, **options))
            answers.flush()
    return (folder / "summary").read_text()


def test_it_passes(device, tmp_path):
    sizes, alphas, betas = lists = EMULATED if device.emulated else ON_A_CARD
    calls = 9 * len(sizes.split()) ** 3 * len(alphas.split()) * len(betas.split())
    text = summary(tmp_path, lists, device)
    assert re.search(rf"SGEMM +PASSED THE COMPUTATIONAL TESTS \( *{calls} CALLS\)", text), text


def test_it_fails_tf32(device, tmp_path):
    text = summary(tmp_path, ("2", "1.0", "0.0"), device, precision="tf32")
    assert re.search("SUSPECT|FAILED", text), text
