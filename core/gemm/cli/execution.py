"""Running a job: plan it, put exact data through the plan, then time and verify the job's own data."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

import gemm
from gemm.cli.conversion import Conversion
from gemm.cli.job import Input, Job
from gemm.cli.placement import Placement
from gemm.cli.range_warnings import RangeWarning, range_warnings
from gemm.contract import Device, progress
from gemm.host import HOST, HostBuffer
from gemm.verification.exact import ExactCall, exact_arrays, poison, uploaded
from gemm.verification.packed import values_in

#: By argument of `gemm.matmul`.
Arrays = dict[str, Any]

#: A sample holds enough calls to take this long, so that starting it does not count.
_SAMPLE_SECONDS = 2e-3
_MOST_CALLS_IN_A_SAMPLE = 100
_TIMING_SECONDS = 0.2
_MOST_SAMPLES = 9


@dataclass(frozen=True)
class Outcome:
    result: NDArray[Any]
    #: On the job's own data, and on exact integers.
    verdict: gemm.Verdict
    exact_verdict: gemm.Verdict
    #: For one product, or None when emulated.
    seconds: float | None
    #: What converting did, for each input that needed it.
    conversions: dict[str, Conversion]
    warnings: list[RangeWarning]

    @property
    def verified(self) -> bool:
        return self.verdict.ok and self.exact_verdict.ok


def plan_job(job: Job, placement: Placement, config: str | None) -> gemm.Plan:
    """Build the job's kernel, or refuse the job, before any of its data is read or allocated."""
    _check_memory(HOST, _host_bytes(job, placement.device))
    # Planning looks at no element, so these need no memory behind them.
    nothing = HostBuffer(0)
    arrays: Arrays = {
        name: operand.holding(
            gemm.DeviceArray(placement.device, operand.stored, nothing.address, nothing), name
        )
        for name, operand in job.operands.items()
    }
    options = job.request.options
    plan = gemm.plan(
        **job.with_blocks(arrays),
        alpha=job.request.alpha,
        beta=job.request.beta,
        activation=options.activation,
        precision=options.precision,
        backend=placement.backend,
        config=config,
    )
    _check_memory(placement.device, sum(x.nbytes for x in job.operands.values()) + plan.scratch_bytes)
    return plan


def execute(job: Job, plan: gemm.Plan, device: Device, seed: int) -> Outcome:
    """The emulator runs the kernel twice. Hardware runs it more often, to time it."""
    loaded = {name: given.load(4 * seed + index) for index, (name, given) in enumerate(job.inputs.items())}
    values: Arrays = {name: array for name, (array, _) in loaded.items()}
    _report_pass(0)
    exact_verdict = _check_exact(job, values, plan, device, seed)  # first, which also warms the kernel up
    _report_pass(1)
    inputs: Arrays = {
        name: _uploaded(values[name], given, plan, device) for name, given in job.inputs.items()
    }
    inputs = job.with_blocks(inputs)
    out = gemm.DeviceArray.empty(job.result, device)
    seconds = _time(lambda: plan(**inputs, out=out), out)
    result, request = out.to_numpy(), job.request
    verdict = gemm.verify(
        result,
        **job.with_blocks(values),
        alpha=request.alpha,
        beta=request.beta,
        activation=request.options.activation,
        precision=request.options.precision,
        bound="general" if any(given.stored or given.layer for given in job.inputs.values()) else "tight",
    )
    _report_pass(2)
    conversions = {name: conversion for name, (_, conversion) in loaded.items() if conversion}
    read = {name: values[name] for name in job.read if name != "offsets"}
    read |= {name: values_in(values[name]) for name, given in job.inputs.items() if given.format}
    warnings = list(range_warnings(job.problem.spec, read, conversions, result, verdict)) if verdict else []
    return Outcome(result, verdict, exact_verdict, seconds, conversions, warnings)


def _check_exact(job: Job, values: Arrays, plan: gemm.Plan, device: Device, seed: int) -> gemm.Verdict:
    options = job.request.options
    arrays = exact_arrays(job.operands, seed) | {name: values[name] for name in values.keys() & {"offsets"}}
    call = ExactCall(job.with_blocks(arrays), options.activation, options.precision)
    return call.verify(call.run(plan, device))


def _report_pass(done: int) -> None:
    if report := progress.get():
        report("exact integers, then the data", done, 2)


def _time(multiply: Callable[[], object], out: gemm.DeviceArray) -> float | None:
    """The median seconds of a call, with warm caches. What is left in the output came from a timed call."""
    device = out.device
    poison(out)
    if device.emulated:
        multiply()
        return None
    first = device.record(multiply)()
    if first >= _TIMING_SECONDS:
        return first
    calls = math.ceil(_SAMPLE_SECONDS / max(first, _SAMPLE_SECONDS / _MOST_CALLS_IN_A_SAMPLE))
    replay = device.record(lambda: [multiply() for _ in range(calls)])
    samples: list[float] = []
    while len(samples) < _MOST_SAMPLES and sum(samples) < _TIMING_SECONDS:
        poison(out)
        samples.append(replay())
    return statistics.median(samples) / calls


def _uploaded(values: Any, given: Input, plan: gemm.Plan, device: Device) -> Any:
    if given.format:
        return uploaded(values, plan, device)
    array = gemm.DeviceArray.empty(given.operand, device)
    dense = np.ascontiguousarray(values.swapaxes(-1, -2) if given.order == "c" else values)
    array.upload_span(dense.ctypes.data)
    return array


def _host_bytes(job: Job, device: Device) -> int:
    """An estimate of the most that a run holds on the host at once."""
    arrays = [*job.inputs.values(), Input(job.problem.result_shape, job.result.dtype)]
    # An empty axis counts as one, which also bounds the other axes of an empty array.
    elements = [math.prod(size or 1 for size in array.shape) for array in arrays]
    one_copy = sum(count * array.dtype.itemsize for count, array in zip(elements, arrays, strict=True))
    total = 2 * one_copy + max(array.stored.nbytes if array.stored else 0 for array in arrays)
    if device.emulated or device.name == HOST.name or job.problem.spec.formats.is_packed:
        working_itemsize = 8 if job.inputs["a"].dtype in (gemm.DType.fp64, gemm.DType.int8) else 4
        total += one_copy + working_itemsize * sum(elements)
    return total


def _check_memory(device: Device, needed: int) -> None:
    if needed > (free := device.free_bytes()):
        where = "the host" if device.name == HOST.name else device.name
        raise gemm.OutOfMemory(
            f"this job does not fit in memory: it needs about {needed / 2**30:,.1f} GiB on {where}, "
            f"which has {free / 2**30:,.1f} GiB free; use smaller sizes"
        )
