"""Real tensor cores pass `verify` on the data that is hardest for them. `pytest -s` shows the margins."""

import pytest

import gemm
from gemm import DeviceArray
from gemm.verification import Expectation

from .hard_data import KINDS, operands, share_of_allowance

pytestmark = pytest.mark.gpu

ARITHMETIC = [
    ("bf16", None, 32768),
    ("fp16", None, 16384),
    ("fp32", "tf32", 8192),
    ("fp32", None, 8192),
    ("e4m3", None, 14336),
    ("e4m3", "fast", 2048),
    ("e4m3", "fast", 32768),
]

#: Left to themselves, the backends cut so deep a K into parts. One long sum errs more.
RUNS = [("sm90", {"batch_invariant": True}), ("sm90", {}), ("sm80", {}), ("cublas", {})]


@pytest.mark.parametrize(("dtype", "precision", "k"), ARITHMETIC)
def test_a_card_is_right_on_hard_data(dtype, precision, k):
    available = {info.name for info in gemm.backends() if info.available}
    failures, shares = [], {}
    for kind in KINDS:
        a, b = operands(kind, dtype, k, 16, 16)
        on_device = [DeviceArray.from_numpy(x, "cuda:0") for x in (a, b)]
        expectation = Expectation(a, b, precision=precision)
        for backend, options in RUNS:
            if backend not in available:
                continue
            name = " ".join([backend, *options])
            d = gemm.matmul(*on_device, out_dtype="fp32", precision=precision, backend=backend, **options)
            d = d.to_numpy()
            shares.setdefault(name, []).append((share_of_allowance(d, a, b, precision, count=2), kind))
            if not (verdict := expectation.check(d)):
                failures.append(f"{name}, {kind}: {verdict}")
    for name, found in shares.items():
        worst = ", ".join(f"{kind} {share:.2f}" for share, kind in sorted(found, reverse=True)[:4])
        print(f"\n{dtype} {precision or ''} K={k}, {name}: {worst}", end="")
    assert shares
    assert not failures, "\n".join(failures)
