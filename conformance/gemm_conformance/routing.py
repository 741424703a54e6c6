"""Running a step of routing on guarded arrays, and holding it to its definition."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

import gemm
from gemm import DType, Layout, Operand
from gemm.contract import Combine, Device, Kernel, Operands, RoutingStep, Sort, Spread
from gemm.verification import round_to, widen
from gemm_conformance.case import Case
from gemm_conformance.certificate import Failure
from gemm_conformance.storage import Guarded

Arrays = dict[str, NDArray[Any]]

#: Choices that name no expert. As int32, the last would name the first.
_NOBODY = (-1, 2**31 - 1, -(2**31), 2**32)


def step_of(case: Case) -> RoutingStep:
    if case.routing == "sort":
        return Sort(case.m, case.k, case.n, case.dtype)
    traits = (case.m, case.k, case.n, case.dtype, case.dtype_b)
    return Combine(*traits) if case.routing == "combine" else Spread(*traits, has_dots=case.routing == "dots")


def run_step(case: Case, kernel: Kernel, device: Device) -> float:
    """Gives the worst error as a share of its bound."""
    step = step_of(case)
    inputs = _inputs(case, step)
    arrays = {
        slot: Guarded(_as_matrix(operand), device, is_output=slot in step.results)
        for slot, operand in (step.inputs | step.results).items()
    }
    for slot, guarded in arrays.items():
        guarded.write(inputs.get(slot))
    addresses = {slot: guarded.array.address for slot, guarded in arrays.items()}
    kernel.run(Operands._make(addresses.get(field, 0) for field in Operands._fields), device.stream())
    device.synchronize()
    images = {slot: guarded.read() for slot, guarded in arrays.items()}
    for slot, guarded in arrays.items():
        if (changes := guarded.changes(images[slot], outside_only=slot in step.results)).size:
            raise Failure("memory", f"{changes.size:,} bytes changed around {slot}, or in an input")
    results = {slot: arrays[slot].elements(images[slot]) for slot in step.results}
    if isinstance(step, Sort):
        return _check_order(step, inputs["a"], results)
    return _check_sums(step, inputs, results, "general" if case.data == "normal" else "exact")


def _as_matrix(operand: Operand) -> Operand:
    return Operand(operand.dtype, Layout.dense((1, *operand.layout.shape)[-2:]))


def _inputs(case: Case, step: RoutingStep) -> Arrays:
    random, pairs = np.random.default_rng(case.seed), (step.tokens, step.top_k)
    if isinstance(step, Sort):  # low experts are busy, and some high ones have nothing
        choices = (random.random(pairs) ** 3 * step.experts).astype(np.int64)
        if case.data == "nonfinite":
            strays = [step.experts, *(_NOBODY if step.dtype is DType.int64 else _NOBODY[:-1])]
            choices.flat[random.integers(choices.size, size=len(strays))] = strays
        return {"a": choices.astype(step.dtype.numpy)}
    found = {"rows": random.permutation(step.tokens * step.top_k).astype(np.int32).reshape(pairs)}
    for slot, operand in ((slot, x) for slot, x in step.inputs.items() if slot != "rows"):
        shape = operand.layout.shape
        values = (
            random.standard_normal(shape) if case.data == "normal" else random.integers(-60, 61, shape) * 1.0
        )
        if case.data == "nonfinite":
            values.flat[random.integers(values.size, size=2)] = np.nan, np.inf
        found[slot] = round_to(values, operand.dtype)
    return found


def _check_order(step: Sort, choices: NDArray[Any], results: Arrays) -> float:
    experts = [expert if 0 <= expert < step.experts else step.experts for expert in choices.ravel().tolist()]
    order = np.array(sorted(range(len(experts)), key=experts.__getitem__))
    expected = {
        "d": np.argsort(order),
        "rows": order // step.top_k,
        "offsets": np.searchsorted(np.sort(experts), np.arange(step.experts), "right"),
    }
    for slot, wanted in expected.items():
        for index in np.flatnonzero((got := results[slot].ravel()) != wanted)[:1]:
            raise Failure(
                "wrong", f"element {index} of {slot} is {got[index]}, and should be {wanted[index]}"
            )
    return 0.0


def _check_sums(step: Combine | Spread, inputs: Arrays, results: Arrays, bound: Any) -> float:
    """Each result is a batch of small products, so it has a product's bound."""
    working, places = np.float64 if step.dtype is DType.fp64 else np.float32, inputs["rows"]
    a = widen(inputs["a"], working)
    weights = widen(inputs["scale_a"], working) if step.weights else np.ones(places.shape, working)
    if isinstance(step, Combine):
        products = {"d": (results["d"][:, None], weights[:, None], a[places])}
    else:
        products = {"d": (results["d"][places], weights[..., None], a[:, None])}
    if "z_out" in results:
        products["z_out"] = (results["z_out"][..., None], widen(inputs["c"], working)[places], a[..., None])
    verdicts = {slot: gemm.verify(*arrays, bound=bound) for slot, arrays in products.items()}
    for slot, verdict in verdicts.items():
        if not verdict:
            raise Failure("wrong", f"in {slot}, by token: {str(verdict).removeprefix('wrong: ')}")
    return max(verdict.worst for verdict in verdicts.values())
