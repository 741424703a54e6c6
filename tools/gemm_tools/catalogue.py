"""`gemm warm` with no shapes: every kernel of the kinds of product that models are made of."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor
from dataclasses import dataclass, replace
from typing import Any

from gemm import DeviceError, DType, Layout, Operand, Spec, Unsupported
from gemm.cli import kit
from gemm.cli.placement import in_turn
from gemm.contract import progress
from gemm.diagnostics import DataSheet
from gemm.epilogue import GATES
from gemm.operands import UPS
from gemm.plumbing.parallel import parallel_map
from gemm.runtime.call import Options
from gemm.runtime.dispatch import Refusal, survey
from gemm.runtime.problem import Problem, folded_problem
from gemm.runtime.self_check import self_check
from gemm.spec import Precision
from gemm_kit import in_processes, usable_cores
from gemm_tools.bench.case import Case

DTYPES = ("bf16", "fp16")
_MLP_DTYPES = (*DTYPES, "tf32", "fp32", "fp64")
LAYOUTS = ("rc", "rr", "cr", "cc")
#: The size of the product that stands for its kind.
SIDE = 2048
#: Added to N, these leave the rows of D aligned to a pair of elements, and to one.
_RAGGED = (2, 1)

Compilation = Callable[[], object]


@dataclass(frozen=True)
class Kind:
    """Types, layouts and an epilogue, with one product that stands for all sizes."""

    name: str
    problem: Problem
    #: Whether a model does without it where no backend takes it.
    is_optional: bool = False


def kinds(
    cases: Sequence[Case],
    out_dtype: DType | None,
    precision: Precision | None,
    *,
    ragged: bool,
    addend: bool,
    scaled: bool,
) -> Iterator[Kind]:
    """Those of the cases, as the flags change them."""
    for case, excess in itertools.product(cases, _RAGGED if ragged else (0,)):
        problem = replace(case, n=case.n + excess).problem(out_dtype, precision)
        name = case.kind + (" addend" if addend else "") + (f" N%8={excess}" if ragged else "")
        spec = replace(problem.spec, c=problem.spec.d) if addend else problem.spec
        for scales, one in _with_scales(spec) if scaled else [("", spec)]:
            yield Kind(f"{name} {scales}".strip(), replace(problem, spec=one))


def mlp_kinds(cases: Sequence[Case], precision: Precision | None) -> Iterator[Kind]:
    """Those of the gated MLPs that `convert` fuses, for each case that could be the gate of one."""
    for case in cases:
        is_dense = case.dtype in _MLP_DTYPES and not (case.experts or case.block_scaled)
        if not (is_dense and case.activation in GATES and case.layout == "rc"):
            continue
        half = replace(case, activation="").arguments()
        d = half.pop("out")
        z = Operand(d.dtype, Layout.dense((case.m, 2 * case.n)))
        halves = half | {UPS[name]: x for name, x in half.items() if name in UPS}
        passes = {
            "MLP": halves,
            "MLP in training": halves | {"z_out": z},
            "MLP's gradient": {
                "a": half["a"],
                "b": replace(case, activation="", layout="rr").operands[1],
                "z_in": z,
            },
        }
        options = Options(**case.options)._replace(precision=precision or case.precision)
        for name, operands in passes.items():
            yield Kind(f"{case.kind} {name}", folded_problem(operands, options), is_optional=True)


def _with_scales(spec: Spec) -> Iterator[tuple[str, Spec]]:
    for name, (m, n) in {"tensor scales": (1, 1), "row scales": (spec.m, spec.n)}.items():
        scale_a = Operand(DType.fp32, Layout.dense((m, 1)).broadcast_to((*spec.batch, spec.m, 1)))
        scale_b = Operand(DType.fp32, Layout.dense((1, n)).broadcast_to((*spec.batch, 1, spec.n)))
        yield name, replace(spec, scale_a=scale_a, scale_b=scale_b)


def orders_at_any_size(placements: Sequence[kit.Placement], largest: Spec) -> list[list[kit.Placement]]:
    """The orders in which `matmul` asks the backends: two, if the first gives way on small products."""
    a, b, d = (Operand(operand.dtype, Layout.dense((1, 1))) for operand in (largest.a, largest.b, largest.d))
    first = in_turn(placements, largest)
    if largest.formats.is_packed or first[0].gives_way(largest):
        return [first]
    second = in_turn(placements, Spec(a, b, d, precision=largest.precision))
    return [first] if first[0] == second[0] else [first, second]


def listed(
    wanted: Sequence[Kind], placements: Sequence[kit.Placement]
) -> tuple[list[dict[str, Any]], list[Compilation]]:
    """A row of the report for each kind, and all their kernels, each once."""
    asked = [(kind, order) for kind in wanted for order in orders_at_any_size(placements, kind.problem.spec)]
    found = parallel_map(lambda one: _catalogue(*one), asked, threads=1, activity="listing")
    rows = [
        {
            "type": kind.name,
            "backend": at.backend.name,
            "card": at.device.description,
            "kernels": len(kernels),
        }
        for (kind, _), (at, kernels) in zip(asked, found, strict=True)
        if kernels
    ]
    return rows, list(dict.fromkeys(kernel for _, kernels in found for kernel in kernels))


def compile_all(compilations: Sequence[Compilation]) -> None:
    waiting, report = iter(compilations), progress.get()
    try:
        for done, outcome in enumerate(in_processes(lambda: next(waiting, None), usable_cores()), 1):
            outcome.result()
            if report:
                report("compiling", done, len(compilations))
    except BrokenExecutor:
        raise DeviceError(
            "a compiling process was killed, perhaps for want of memory; run the command again to go on"
        ) from None


def _catalogue(kind: Kind, placements: Sequence[kit.Placement]) -> tuple[kit.Placement, list[Compilation]]:
    """From the first placement that takes the kind, as `matmul` would choose."""
    refusals = []
    for place in placements:
        check = None if isinstance(place.device, DataSheet) else self_check
        (answer,) = survey(kind.problem, [place.backend], place.device, (), is_proven=check)
        if isinstance(answer, Refusal):
            refusals.append(str(answer.error))
        elif kernels := list(place.backend.catalogue(answer.spec, place.device)):
            return place, kernels
        else:
            refusals.append(
                f"{place.backend.name} on {place.device.name} lists no kernels to compile; name a layer with "
                "--shape MxNxK, or an absent GPU with --card, such as --card h100"
            )
            break
    if kind.is_optional:
        return placements[0], []
    raise Unsupported("; ".join(dict.fromkeys(refusals)))
