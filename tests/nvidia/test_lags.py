"""What the NVIDIA backends tell `gemm.torch.enable` about their speed."""

import pytest

from gemm.runtime.registry import find_backend
from gemm_tools.bench.case import Case


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (Case("", 768, 768, 768, "fp32", "rc"), "stored as [N, K]"),
        (Case("", 8192, 8192, 1024, "fp32", "rc"), None),
        (Case("", 1, 4096, 4096, "fp32", "rr"), None),
        (Case("", 24, 24, 24, "fp32", "rr", 50_000), None),
        (Case("", 32, 500, 1, "fp32", "rr"), "with vectors"),
        (Case("", 24, 24, 24, "bf16", "rr", 50_000), "tiny matrices"),
        (Case("", 4096, 4096, 4096, "fp32", "rr"), None),
        (Case("", 1, 4096, 4096, "tf32", "rc"), None),
        (Case("", 1, 4096, 4096, "bf16", "rc"), None),
        (Case("", 512, 512, 128, "bf16", "rc", 256), None),
    ],
)
def test_a_product_that_was_measured_slower_than_cublas_is_named(case, reason):
    backend = find_backend("sm80")
    lag = backend.lag(case.problem().spec, backend.cards()["h100"])
    assert lag is None if reason is None else reason in lag


def test_only_hopper_has_timed_the_kernels():
    backend = find_backend("sm80")
    assert [name for name, card in backend.cards().items() if backend.is_timed_on(card)] == ["h100", "h200"]
