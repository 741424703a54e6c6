from dataclasses import replace

import numpy as np
import pytest
from faulty_kernels.repetition import LaunchesOnDefaultStream
from model_backend import Model, QueuedSteps, Steps

import gemm
from gemm import DType, InvalidInput
from gemm.host import HOST
from gemm_conformance.case import Case
from gemm_conformance.catalogue import catalogue, regressions
from gemm_conformance.catalogue.scope import Scope
from gemm_conformance.examination import choose, examine
from gemm_conformance.storage import STYLES, Guarded, arranged
from gemm_conformance.trial import Trial

REFERENCE = Scope(next(info.backend for info in gemm.backends() if info.name == "reference"), HOST, "full")


def test_every_case_reads_back_from_its_text():
    cases, skipped = catalogue(REFERENCE.backend, HOST, "full")
    for case in [*cases[::7], *(outcome.case for outcome in skipped)]:
        assert Case.parse(str(case)) == case


@pytest.mark.parametrize(
    "field",
    ["m=-1", "m=x", "dtype=fp7", "a=diagonal", "data=noise", "bias=maybe", "count=0", "colour=red", "'"],
)
def test_a_malformed_case_is_bad_input(field):
    with pytest.raises(InvalidInput):
        Case.parse(f"clause=exact m=1 n=1 k=1 dtype=bf16 {field}")


@pytest.mark.parametrize("order", "rc")
@pytest.mark.parametrize("style", sorted({*STYLES} - {"repeated", "overlapping", "shared"}))
def test_a_stored_array_holds_its_values_and_shows_a_write_beside_them(order, style):
    values = np.arange(2 * 3 * 5, dtype=np.int8).reshape(2, 3, 5)
    guarded = Guarded(arranged(values.shape, DType.int8, f"{order}:{style}"), HOST, is_output=True)
    guarded.write(values)
    array = guarded.array
    on_device = array.operand.view(array.address)
    assert np.array_equal(on_device, values)
    on_device += 1
    assert guarded.changes(guarded.read(), outside_only=True).size == 0
    assert guarded.changes(guarded.read()).size == values.size
    for offset in (array.operand.byte_span[0] - 1, array.operand.byte_span[1]):
        HOST.fill(array.address + offset, 0, 1)
        assert offset in guarded.changes(guarded.read(), outside_only=True)


def test_a_far_operand_reaches_past_32_bit_offsets():
    for shape in [(2, 8), (144, 8), (3, 16, 8)]:
        assert arranged(shape, DType.fp16, "r:far").layout.span[1] > 2**31


#: The right answer that each report gives. None marks one that is checked in a test of its own.
ANSWERS = {
    "ml-explore/mlx#1051": 32,
    "pytorch/pytorch#194497": 65,
    "pytorch/pytorch#107671": 16,
    "pytorch/pytorch#31421": 0,
    "MooreThreads/torch_musa#52": 8,
    "cupy/cupy#5205": 4,
    "huggingface/candle#3744": 32,
    "cupy/cupy#10172": [[1, 2], [3, 4]],  # stored as [[2, 1], [4, 3]], and read backwards
    "cupy/cupy#6214": None,
    "flagos-ai/FlagGems#5876": -1,
    "NVIDIA/cutlass#1369": 8,
    "pytorch/helion#2817": 64,
    "numpy/numpy#29391": [[1, 2, 3], [4, 5, 6]],
    "deepseek-ai/DeepGEMM#301": 128,
    "triton-lang/triton#4544": 65,
    "ml-explore/mlx#3860": 4097,
    "triton-lang/triton#2296": 20000,
    "NVIDIA/cutlass#2147": 257,
    "NVIDIA/cutlass#1917": 8192,
}
REPORTED = {case.about: case for case in regressions.cases(REFERENCE)}


@pytest.mark.parametrize("report", [name for name in REPORTED if ANSWERS[name] is not None])
def test_each_public_failure_is_a_case_with_the_reported_answer(report):
    case = REPORTED[report]
    case = replace(case, m=2, n=min(case.n, 16), batch=tuple(min(size, 2) for size in case.batch))
    trial = Trial(*choose(case, REFERENCE), HOST)
    trial.run()
    assert np.all(trial.output.elements(trial.output.read()).astype(np.float64) == ANSWERS[report])


class WideInt8(Steps):
    dtypes, features = (DType.int8,), ("wide_int8",)


class WrapsInt8(WideInt8):
    def product(self, a, b):
        return super().product(a, b).astype(np.int64).astype(np.int32)


def deep_outcomes(steps, outputs):
    backend = Model("deep", steps)
    backend.capabilities = replace(backend.capabilities, dtypes={DType.int8: outputs})
    cases = [case for case in catalogue(backend, HOST, "quick")[0] if case.k > 100_000 and not case.variant]
    return [examine(case, Scope(backend, HOST, "quick")) for case in cases]


@pytest.mark.parametrize("wide", [DType.fp32, DType.int64])
def test_a_backend_that_declares_deep_int8_fails_if_its_sums_wrap(wide):
    assert {outcome.status for outcome in deep_outcomes(WideInt8, (DType.int32, wide))} == {"passed"}
    failed = [o for o in deep_outcomes(WrapsInt8, (DType.int32, wide)) if o.status == "failed"]
    assert [(o.case.clause, o.case.k, o.case.output, o.fault) for o in failed] == [
        (clause, k, wide, "wrong")
        for clause, k in (("honesty", 140_000), ("exact", 140_000), ("exact", 131_072))
    ]


def test_deep_int8_cannot_be_declared_with_only_an_int32_output():
    failed = [o for o in deep_outcomes(WideInt8, (DType.int32,)) if o.status == "failed"]
    assert [(outcome.case.about, outcome.fault) for outcome in failed] == [("wide_int8", "dishonest")]


def test_a_deep_case_that_is_refused_is_not_passed_at_a_smaller_k():
    case = Case("exact", 16, 16, 140_000, DType.int8, out_dtype=DType.fp32, variant="fast", data="limits")
    backend = Model("narrow", type("NarrowInt8", (Steps,), {"dtypes": (DType.int8,)}))
    assert examine(case, Scope(backend, HOST, "quick")).status == "refused"


def test_an_int32_output_that_could_overflow_must_be_refused(monkeypatch):
    def outcome():
        return next(o for o in deep_outcomes(WideInt8, (DType.int32,)) if o.case.k == 131_072)

    assert (outcome().status, "could overflow" in outcome().detail) == ("passed", True)
    monkeypatch.setattr("gemm.runtime.dispatch.check_sums_fit", lambda spec: None)
    assert outcome().status == "failed"


def test_an_output_that_is_an_input_may_be_refused():
    outcome = examine(REPORTED["cupy/cupy#6214"], REFERENCE)
    assert outcome.status == "passed"
    assert "out overlaps a" in outcome.detail


@pytest.mark.parametrize("row", [None, 5000, 139_999])
def test_every_row_of_a_tall_product_is_checked(row):
    class SpoilsOneRow(QueuedSteps):
        def store(self, d, z):
            if row:
                z[row, 3] += 2
            Steps.store(self, d, z)

    case = Case("limits", 140_000, 8, 8, DType.bf16, a="r:dense", d="r:dense", procedure="tall")
    outcome = examine(case, Scope(Model("tall", SpoilsOneRow), QueuedSteps.device, "full"))
    assert outcome.fault == (row and "wrong")
    assert not row or f"from {row - row % 4099:,}" in outcome.detail


@pytest.mark.parametrize("procedure", ["queue", "replay"])
def test_each_stream_procedure_sees_a_launch_on_the_wrong_stream(procedure):
    case = Case("streams", 8, 8, 8, DType.bf16, procedure=procedure)
    for steps, status in ((QueuedSteps, "passed"), (LaunchesOnDefaultStream, "failed")):
        assert examine(case, Scope(Model("model", steps), steps.device, "quick")).status == status
