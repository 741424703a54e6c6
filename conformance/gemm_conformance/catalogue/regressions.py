"""Failures that were reported against other libraries, each reduced to a case. `about` names the report."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from gemm import DType
from gemm_conformance.case import Case
from gemm_conformance.catalogue.scope import Cases, Scope, with_output

#: By GitHub repository and number: (m, n, k), and what else differs from a product of dense ones.
REPORTS: dict[str, tuple[tuple[int, int, int], dict[str, Any]]] = {
    # 2^31 outputs overflow a 32-bit count. NVIDIA/raft#3098 is the same fault.
    "ml-explore/mlx#1051": ((2**24, 128, 32), {"procedure": "tall"}),
    # A bias, and then int8 rows, that are less aligned than the chosen kernel assumes.
    "pytorch/pytorch#194497": ((64, 64, 64), {"dtype": DType.fp16, "bias": True, "vectors": "offset"}),
    "pytorch/pytorch#107671": ((17, 16, 16), {"dtype": DType.int8}),
    # An empty K leaves the output as it was.
    "pytorch/pytorch#31421": ((2, 3, 0), {}),
    # C, which is all NaN, is read at beta = 0.
    "MooreThreads/torch_musa#52": ((8, 8, 8), {"c": "r:dense", "beta": 0.0}),
    # The stride of an axis of size 1 is believed.
    "cupy/cupy#5205": ((3, 2, 4), {"batch": (2, 1), "a": "r:padded", "b": "c:shared"}),
    # A stride of zero, and then a negative one, are not.
    "huggingface/candle#3744": ((32, 32, 32), {"batch": (32,), "a": "r:shared"}),
    "cupy/cupy#10172": ((2, 2, 2), {"data": "ramp", "a": "r:mirrored"}),
    # The output overwrites an input that is still being read.
    "cupy/cupy#6214": ((999, 999, 999), {"d": "a"}),
    # The halves of a split K are rounded to 16 bits.
    "flagos-ai/FlagGems#5876": ((16, 16, 8192), {"dtype": DType.bf16, "data": "balance"}),
    # A grid's y and z stop at 65,535.
    "NVIDIA/cutlass#1369": ((16, 16, 8), {"batch": (65536,)}),
    # The stream of the first call is kept, and so a captured graph is empty.
    "pytorch/helion#2817": ((64, 64, 64), {"procedure": "replay"}),
    # Threads share a buffer.
    "numpy/numpy#29391": ((100000, 3, 3), {"data": "ramp", "procedure": "threads", "count": 4}),
    # Processes race to fill one kernel cache.
    "deepseek-ai/DeepGEMM#301": ((128, 128, 128), {"procedure": "processes", "count": 8}),
    # An autotuner's trial runs each add to C.
    "triton-lang/triton#4544": ((64, 64, 64), {"c": "d"}),
    # fp32 silently runs as tf32, in which 4097 is 4096.
    "ml-explore/mlx#3860": ((512, 512, 512), {"dtype": DType.fp32, "data": "identity"}),
    # int8 is summed in 8 bits.
    "triton-lang/triton#2296": ((16, 16, 2), {"dtype": DType.int8, "data": "hundreds"}),
    # A race in the epilogue spoils one run in many.
    "NVIDIA/cutlass#2147": (
        (256, 256, 256),
        {"dtype": DType.fp16, "c": "c:dense", "d": "c:dense", "procedure": "repeat", "count": 1000},
    ),
    # Stream-K hangs.
    "NVIDIA/cutlass#1917": ((16, 2560, 8192), {}),
}


def cases(scope: Scope) -> Cases:
    for mode in scope.modes[:1]:
        for report, ((m, n, k), fields) in REPORTS.items():
            dense = Case("regressions", m, n, k, mode.small.dtype, a="r:dense", b="c:dense", d="r:dense")
            case = replace(dense, **{"data": "ones", "about": report, **fields})
            if case.d != "a" or mode.small.output is case.dtype:
                yield case if "dtype" in fields else with_output(case, mode.small.output)
