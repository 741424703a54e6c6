import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

pytest.importorskip("torch.distributed.tensor")


@pytest.mark.slow
@pytest.mark.parametrize("part", ["models", "placements"])
def test_two_processes_match_stock_under_ddp_fsdp2_and_tensor_parallelism(tmp_path, part):
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}

    def rank(number):
        command = [
            sys.executable,
            Path(__file__).with_name("two_ranks.py"),
            str(number),
            tmp_path / "meet",
            part,
        ]
        return subprocess.run(command, env=os.environ | loopback, capture_output=True, text=True, timeout=240)

    with ThreadPoolExecutor(2) as pool:
        ranks = list(pool.map(rank, range(2)))
    assert all(done.stdout.endswith("matched\n") for done in ranks), "\n".join(done.stderr for done in ranks)
