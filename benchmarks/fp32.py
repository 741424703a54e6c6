"""fp32 and fp64 against cuBLASLt's best of 16, with a kernel between.

Large fp32 products also race the FMA kernel. The others are those that `sm80` takes on any card.
"""

import torch
from arena import Arena

from gemm_tools.bench.case import Case

ROUNDS, RECORDING_SECONDS = 5, 4e-3
LARGE = (
    *(Case("", 1024, 1024, 1024, "fp32", layout) for layout in ("rc", "rr")),
    *(Case("", 4096, 4096, 4096, "fp32", layout) for layout in ("rc", "rr", "cr", "cc")),
    Case("", 8192, 8192, 1024, "fp32", "rc"),
)
OTHERS = (
    *(Case("", 1, 4096, 4096, dtype, layout) for dtype in ("fp32", "fp64") for layout in ("rc", "rr")),
    *(Case("", 4096, 1, 4096, dtype, layout) for dtype in ("fp32", "fp64") for layout in ("rr", "cr")),
    Case("", 2, 4096, 4096, "fp32", "rc"),
    Case("", 4, 4096, 4096, "fp32", "rr"),
    Case("", 1, 1024, 1024, "fp32", "rr"),
    Case("", 1, 4097, 4099, "fp32", "rr"),
    *(Case("", *shape, "fp32", "rr", 50_000) for shape in ((4, 4, 4), (6, 1, 6), (12, 12, 12), (24, 24, 24))),
    Case("", 256, 256, 256, "fp32", "rc"),
    Case("", 4096, 4096, 4096, "fp64", "rr"),
)


def race(case, backends):
    arena = Arena(case)
    plans = list(map(arena.plan, backends))
    times = arena.microseconds([*plans, *arena.peers()], ROUNDS, RECORDING_SECONDS)
    peer = min(times[len(plans) :])
    print(f"{case.shape} {case.dtype} {case.layout}: cuBLASLt {peer:.1f} µs")
    for plan, ours in zip(plans, times, strict=False):
        print(f"{ours:10.1f} µs{peer / ours:7.2f}  {plan.kernel}", flush=True)


def main() -> None:
    print(torch.cuda.get_device_name())
    for case in LARGE:
        race(case, [None, "sm80"])
    for case in OTHERS:
        race(case, [None])


if __name__ == "__main__":
    main()
