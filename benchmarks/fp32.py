"""True fp32 against the FMA kernel and cuBLASLt's best of 16, with a kernel between."""

import torch
from arena import Arena

from gemm_tools.bench.case import Case

ROUNDS, RECORDING_SECONDS = 5, 4e-3
CASES = (
    Case("", 1024, 1024, 1024, "fp32", "rc"),
    *(Case("", 4096, 4096, 4096, "fp32", layout) for layout in ("rc", "rr", "cr", "cc")),
    Case("", 8192, 8192, 1024, "fp32", "rc"),
)


def main() -> None:
    print(torch.cuda.get_device_name())
    for case in CASES:
        arena = Arena(case)
        plans = [arena.plan(None), arena.plan("sm80"), *arena.peers()]
        ours, by_fmas, *peers = arena.microseconds(plans, ROUNDS, RECORDING_SECONDS)
        times = f"{ours:8.1f} µs, by FMAs {by_fmas:8.1f}, cuBLASLt {min(peers):8.1f}"
        print(f"{case.shape:16}{case.layout}{times}{min(peers) / ours:6.2f}  {plans[0].kernel}", flush=True)


if __name__ == "__main__":
    main()
