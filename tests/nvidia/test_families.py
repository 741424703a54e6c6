"""A layer's later sizes are planned from its earlier ones, and get just what a first call would."""

import random
from dataclasses import replace

import pytest

from gemm import DType, Layout, Operand, Spec
from gemm.runtime import families
from gemm.runtime.call import Options
from gemm.runtime.problem import folded_problem
from gemm_nvidia_common import lower
from gemm_nvidia_common.data_sheets import SHEETS
from gemm_nvidia_sm90 import Sm90, candidates
from gemm_nvidia_sm90.winners import Winners


def dense(*shape, dtype=DType.bf16, order="r"):
    return Operand(dtype, Layout.dense(shape, order))


def fp8(m, n, k):
    scales = {"scale_a": dense(m, 1, dtype=DType.fp32), "scale_b": dense(1, n, dtype=DType.fp32)}
    return {"a": dense(m, k, dtype=DType.e4m3), "b": dense(k, n, dtype=DType.e4m3, order="c"), **scales}


def sliced(m, k):
    return Operand(DType.bf16, Layout((m, k), (1, 4099)))


CALLS = {
    "linear": lambda m, n, k: {"a": dense(m, k), "b": dense(k, n, order="c")},
    "bias": lambda m, n, k: {"a": dense(1 + m % 3, m, k), "b": dense(k, n), "bias": dense(n)},
    "addend": lambda m, n, k: {"a": dense(m, k), "b": dense(k, n), "c": dense(n)},
    "ragged": lambda m, n, k: {"a": dense(m, k + 1), "b": dense(k + 1, n + 1, order="c")},
    "one column": lambda m, n, k: {"a": dense(m, k), "b": dense(k, 1), "c": dense(m, 1)},
    "sliced columns": lambda m, n, k: {"a": sliced(m, k), "b": dense(k, n)},
    "transposed": lambda m, n, k: {"a": dense(m, k), "b": dense(k, n), "d": dense(m, n, order="c")},
    "row scales": fp8,
    "gate": lambda m, n, k: {"a": dense(m, k), "b": dense(n, k), "b_up": dense(n, k)},
    "limbs": lambda m, n, k: {"a": dense(m, k, dtype=DType.fp32), "b": dense(k, n, dtype=DType.fp32)},
}
OPTIONS = {"gate": Options("swiglu", b_is_transposed=True)}


def planned(problem):
    backend, card = Sm90(), SHEETS["h100"]
    config = backend.configs(problem.spec, card, {})[0]
    return problem, config, backend.design(problem.spec, config, card)


@pytest.mark.parametrize("layers", [1, pytest.param(20, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", CALLS)
def test_a_later_size_is_planned_as_a_first_call_would_be(monkeypatch, kind, layers):
    rng, calls, options = random.Random(0), [], OPTIONS.get(kind, Options())
    for _ in range(layers):
        n, k = (8 * int(2 ** rng.uniform(4, 10)) for _ in "nk")
        calls += [CALLS[kind](int(2 ** rng.uniform(0, 11)), n, k) for _ in range(30)]
    later = [planned(families.layer_problem(call, options)) for call in calls]

    monkeypatch.setattr(Spec, "family", property(lambda spec: spec))
    monkeypatch.setattr(candidates, "_winners", lambda *_: Winners())
    for call, plan in zip(calls, later, strict=True):
        lower.cache_clear()
        assert plan == planned(folded_problem(call, options))


def test_the_members_of_a_transposed_family_each_get_their_own_choice():
    backend, card = Sm90(), SHEETS["h100"]
    for m in (33, 65, 1001, 4097, 513):
        spec = folded_problem(CALLS["linear"](m, 4096, 1024), Options()).spec.transposed()
        assert backend.configs(spec, card, {})[0] == backend.configs(replace(spec), card, {})[0]


def test_the_model_is_asked_once_about_a_run_of_sizes(monkeypatch):
    asked, estimate = [], candidates.estimate
    monkeypatch.setattr(candidates, "estimate", lambda *given: asked.append(1) or estimate(*given))
    for m in range(520, 760, 7):
        planned(families.layer_problem(CALLS["linear"](m, 2040, 1032), Options()))
    assert len(asked) == 2  # about the first size alone, and then about them all


def test_a_family_is_one_layer_at_sizes_of_one_alignment():
    def family(m, n=64, **fields):
        return replace(folded_problem(CALLS["linear"](m, n, 32), Options()).spec, **fields).family

    assert family(3) is family(1001)
    others = [family(1), family(3), family(6), family(3, n=128), family(3, activation="relu")]
    assert len(set(others)) == len(others)
    assert family(48) is family(4096)
