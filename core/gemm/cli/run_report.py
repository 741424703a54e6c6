"""What `gemm run` reports: one record, printed as JSON or for people."""

from __future__ import annotations

import dataclasses
from typing import Any

import gemm
from gemm.cli.execution import Outcome
from gemm.cli.factors import brief
from gemm.cli.job import Job
from gemm.cli.output import duration, table
from gemm.cli.roofline import bound
from gemm.contract import Device
from gemm.runtime.config import config_text

REPORT_VERSION = 1

Report = dict[str, Any]

#: Each kind of warning, for the last line.
_TROUBLES = {
    "flushed_input": "input values became zero",
    "non_finite_input": "the output has infinities or NaNs",
    "overflow": "the output overflowed",
    "underflow": "the output underflowed",
}


def make_report(job: Job, plan: gemm.Plan, device: Device, outcome: Outcome, seed: int) -> Report:
    spec = job.problem.spec
    # The speed of a wrong result means nothing, and nor does that of a product with no terms.
    seconds = outcome.seconds if outcome.verified and spec.flops else None
    least = bound(spec, _traffic(job), device.roofline) if seconds else None
    return {
        "version": REPORT_VERSION,
        "backend": plan.backend,
        "kernel": plan.kernel,
        "config": config_text(plan.config) if dataclasses.is_dataclass(plan.config) else "",
        "device": device.name,
        "device_description": device.description,
        "emulated": device.emulated,
        "shape": [spec.m, spec.n, spec.k],
        "batch": [] if spec.offsets else list(spec.batch),
        "experts": job.request.experts,
        "along_k": spec.groups_along_k,
        "dtype": spec.a.dtype,
        "out_dtype": spec.d.dtype,
        "layout": job.inputs["a"].order + job.inputs["b"].order,
        "precision": spec.precision,
        "alpha": job.request.alpha,
        "beta": None if spec.c is None else 1.0 if job.request.beta is None else job.request.beta,
        "activation": spec.activation,
        "block_a": spec.block_a,
        "block_b": spec.block_b,
        "seed": seed,
        "inputs": {
            name: {
                "source": given.source,
                "shape": list(given.shape),
                "dtype": brief(given.format) if given.format else given.dtype,
                "transposed": given.is_transposed,
                "conversion": str(outcome.conversions[name]) if name in outcome.conversions else None,
            }
            for name, given in job.inputs.items()
        },
        "verified": outcome.verified,
        "warnings": [dataclasses.asdict(warning) for warning in outcome.warnings],
        "error": outcome.verdict.worst,
        "checks": {"data": outcome.verdict.to_json(), "exact": outcome.exact_verdict.to_json()},
        "seconds": seconds,
        "tflops": spec.flops / seconds / 1e12 if seconds else None,
        "roofline_share": least.least_seconds / seconds if seconds and least else None,
        "roofline_limit": least and least.limit,
        "out": None,
    }


def report_text(report: Report) -> str:
    rows = [("product", _product(report))]
    if any(given["source"] != "random" for given in report["inputs"].values()):
        rows += [(name, _input(given)) for name, given in report["inputs"].items()]
    rows += [
        ("kernel", f"{report['kernel']}, of backend {report['backend']}"),
        ("config", report["config"]),
        ("device", f"{report['device']} ({report['device_description']})"),
        ("error", report["checks"]["data"]["summary"]),
        ("integers", report["checks"]["exact"]["summary"]),
        ("time", _speed(report)),
        ("out", _saved(report) if report["out"] else ""),
        *(("warning", f"{warning['text']}; {warning['cure']}") for warning in report["warnings"]),
        ("result", _result(report)),
    ]
    return table(row for row in rows if row[1])


def _result(report: Report) -> str:
    verdict = ("verified" if report["verified"] else "WRONG") + (", emulated" if report["emulated"] else "")
    troubles = dict.fromkeys(_TROUBLES[warning["kind"]] for warning in report["warnings"])
    return verdict + (f", but {' and '.join(troubles)}" if troubles and report["verified"] else "")


def _traffic(job: Job) -> int:
    read = [job.inputs[name].operand for name in job.read]
    return sum(operand.nbytes for operand in (*read, job.result))


def _product(report: Report) -> str:
    types = " and ".join(dict.fromkeys(str(report["inputs"][name]["dtype"]) for name in "ab"))
    parts = [
        "x".join(map(str, report["shape"])) + " (MxNxK)",
        report["batch"] and f"batch {'x'.join(map(str, report['batch']))}",
        report["experts"] and f"{report['experts']} experts" + " along K" * report["along_k"],
        f"{types} to {report['out_dtype']}",
        report["precision"] and f"precision {report['precision']}",
        f"layout {report['layout']}",
        report["alpha"] != 1 and f"alpha {report['alpha']:g}",
        report["beta"] is not None and f"beta {report['beta']:g}",
        *(_scales(name, report[f"block_{name}"]) for name in "ab" if f"scale_{name}" in report["inputs"]),
        "bias" in report["inputs"] and "bias",
        report["activation"],
        any(given["source"] == "random" for given in report["inputs"].values()) and f"seed {report['seed']}",
    ]
    return ", ".join(part for part in parts if part)


def _scales(factor: str, block: tuple[int, int] | None) -> str:
    return f"{factor.upper()} scaled" + (f" in blocks of {block[0]}x{block[1]}" if block else "")


def _input(given: Report) -> str:
    parts = [given["source"], given["transposed"] and "transposed", str(given["shape"]), given["conversion"]]
    return ", ".join(part for part in parts if part)


def _speed(report: Report) -> str:
    if report["emulated"]:
        return "not measured, since the run was emulated"
    if not (seconds := report["seconds"]):
        return ""
    tflops = report["tflops"]
    rate = f"{tflops:.4g} TFLOP/s" if tflops >= 1 else f"{tflops * 1e3:.4g} GFLOP/s"
    share = report["roofline_share"]
    roofline = f"{share:.0%} of the {report['roofline_limit']} roofline" if share else "no roofline is known"
    return f"{duration(seconds)}, {rate}, {roofline}"


def _saved(report: Report) -> str:
    path, dtype = report["out"]["path"], report["out"]["dtype"]
    if dtype is report["out_dtype"]:
        return f"{path}, as {dtype}"
    return f"{path}, widened exactly to {dtype}, since NumPy has no {report['out_dtype']}"
