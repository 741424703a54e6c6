"""`gemm run`."""

from __future__ import annotations

import functools
import math
import os
from pathlib import Path
from typing import Annotated, Any

import typer

import gemm
from gemm.cli import kit
from gemm.cli.execution import execute, plan_job
from gemm.cli.factors import dtype_for, parse_factors
from gemm.cli.job import Job, Request, Shape, find_layer, make_job
from gemm.cli.output import as_options
from gemm.cli.parsing import parse_block, parse_name, parse_output_dtype
from gemm.cli.placement import in_turn
from gemm.cli.run_report import make_report, report_text
from gemm.contract import Device
from gemm.epilogue import FORMULAS
from gemm.plumbing.array_files import check_output, write_array
from gemm.runtime.call import Options

_GPU_SHAPE = (4096, 4096, 4096)
_CPU_SHAPE = (1024, 1024, 1024)
#: Quick to emulate, and past the edge of the widest tile, 256 × 256 × 128, on every side.
_EMULATED_SHAPE = (264, 392, 200)
#: The same for 32 and 64 bits, whose steps along K are shorter and much slower to emulate.
_EMULATED_WIDE_SHAPE = (264, 264, 72)


def _option(metavar: str, text: str, **more: Any) -> Any:
    return typer.Option(metavar=metavar, help=text, **more)


def run(
    a: Annotated[str | None, typer.Argument(metavar="A", help="FILE, FILE:NAME or random:ROWS.")] = None,
    b: Annotated[
        str | None, typer.Argument(metavar="B", help="FILE, FILE:NAME, CHECKPOINT:LAYER or random:COLUMNS.")
    ] = None,
    shape: Annotated[str | None, _option("MxNxK", "For random data. The default suits the device.")] = None,
    batch: Annotated[int | None, _option("COUNT", "Make a batch of random matrices.", min=0)] = None,
    experts: Annotated[
        int, _option("G", "Divide A's rows at random among G matrices of B.", min=0, max=1 << 20)
    ] = 0,
    along_k: Annotated[
        bool, typer.Option("--along-k", help="The experts divide K, as in their gradient.")
    ] = False,
    dtype: Annotated[
        str | None,
        _option(
            "TYPE",
            "fp16, bf16, e4m3, e5m2, int8, fp32, tf32 or fp64; or a packed format, such as int4 or "
            "fp16,nvfp4. By default the files', or bf16.",
        ),
    ] = None,
    out_dtype: Annotated[str | None, _option("TYPE", "fp16, bf16, fp32, fp64, int32 or int64.")] = None,
    precision: Annotated[str | None, _option("NAME", "tf32 for fp32, or fast for FP8.")] = None,
    layout: Annotated[
        str | None, _option("ORDERS", "rc, rr, cr or cc: A's order, then B's. By default as stored, or rc.")
    ] = None,
    transpose_a: Annotated[bool, typer.Option("--transpose-a", help="A is stored as [K, M].")] = False,
    transpose_b: Annotated[bool, typer.Option("--transpose-b", help="B is stored as [N, K].")] = False,
    alpha: Annotated[float, _option("NUMBER", "Scales the product.")] = 1.0,
    c: Annotated[str | None, _option("ARRAY", "A matrix to add: FILE, FILE:NAME or random.")] = None,
    beta: Annotated[float | None, _option("NUMBER", "Scales C. By default 1.")] = None,
    bias: Annotated[str | None, _option("ARRAY", "A row to add: FILE, FILE:NAME or random.")] = None,
    activation: Annotated[str | None, _option("NAME", f"One of {', '.join(FORMULAS)}.")] = None,
    scale_a: Annotated[str | None, _option("ARRAY", "A's scales: FILE, FILE:NAME or random.")] = None,
    scale_b: Annotated[str | None, _option("ARRAY", "B's scales: FILE, FILE:NAME or random.")] = None,
    block_a: Annotated[str | None, _option("ROWSxCOLUMNS", "What one scale covers of A, as stored.")] = None,
    block_b: Annotated[str | None, _option("ROWSxCOLUMNS", "What one scale covers of B, as stored.")] = None,
    seed: Annotated[int, _option("NUMBER", "For random data.", min=0)] = 0,
    backend: Annotated[
        str | None, _option("NAME", "By default the best hardware that takes the job.")
    ] = None,
    device: Annotated[str | None, _option("NAME", "Such as cpu, cuda:0 or emulator.")] = None,
    config: Annotated[str | None, _option("K=V,...", "Fix fields of the backend's configuration.")] = None,
    out: Annotated[str | None, _option("FILE", "Save a right result as .npy, .npz or .safetensors.")] = None,
    as_json: kit.JsonFlag = False,
) -> None:
    """Multiply files or random data, verify the result, and report.

    Computes activation(alpha * A @ B + beta * C + bias), with A and B times any scales. For a gate, such
    as swiglu, B has 2N columns. Files are .npy, .npz or .safetensors. A named backend is emulated on the CPU
    when its hardware is absent.

    \b
      gemm run --shape 1024x4096x512 --dtype fp16
      gemm run a.npy b.npy --out d.npy
      gemm run random:512 model.safetensors:up.weight --transpose-b --dtype bf16
      gemm run random:16 ./gptq-model:model.layers.0.mlp.up_proj
    """
    if a is not None and b is None:
        raise gemm.InvalidInput(f"give both A and B; for random rows times that array, write: random:512 {a}")
    if beta and c is None:
        raise gemm.InvalidInput("--beta scales C, and there is none; add --c FILE or --c random")
    if along_k and not experts:
        raise gemm.InvalidInput("--along-k needs --experts G")
    if experts and batch is not None:
        raise gemm.InvalidInput("--experts does not go with --batch")
    if not (math.isfinite(alpha) and math.isfinite(beta or 0)):
        raise gemm.InvalidInput("--alpha and --beta must be finite")
    for name, scale, block in (("a", scale_a, block_a), ("b", scale_b, block_b)):
        if block is not None and scale is None:
            raise gemm.InvalidInput(
                f"--block-{name} needs scales; add --scale-{name} FILE or --scale-{name} random"
            )
    factors = None if (dtype := dtype_for(dtype, backend)) is None else parse_factors(dtype)
    request = Request(
        a="random" if a is None else a,
        b="random" if b is None else b,
        c=c,
        bias=bias,
        scale_a=scale_a,
        scale_b=scale_b,
        shape=None if shape is None else kit.parse_shape(shape),
        batch=batch,
        experts=experts,
        along_k=along_k,
        dtype=factors.dtype if factors else None,
        packed_a=factors.packed_a if factors else None,
        packed_b=factors.packed_b if factors else None,
        layer=None if b is None else find_layer(b),
        layout=None if layout is None else kit.parse_layout(layout),
        transpose_a=transpose_a,
        transpose_b=transpose_b,
        alpha=alpha,
        beta=beta,
        options=Options(
            parse_name(activation),
            parse_output_dtype(out_dtype),
            parse_name(precision) or (factors and factors.precision),
            block_a=parse_block(block_a, transpose_a),
            block_b=parse_block(block_b, transpose_b),
        ),
    )
    if out is not None:
        check_output(out)
    job, placement, plan = _first_that_takes(request, backend, device, config)
    if out is not None:
        _check_is_no_input(out, job)
    if placement.notice:
        kit.note(placement.notice)

    with kit.progress_bar():
        outcome = execute(job, plan, placement.device, seed)
    report = make_report(job, plan, placement.device, outcome, seed)
    if out is not None and outcome.verified:
        report["out"] = {"path": out, "dtype": write_array(out, outcome.result)}
    kit.say(kit.json_text(report) if as_json else report_text(report))
    if not outcome.verified:
        if out is not None:
            kit.note(f"{out} was not written, since the result is wrong")
        raise typer.Exit(1)


def _first_that_takes(
    request: Request, backend: str | None, device: str | None, config: str | None
) -> tuple[Job, kit.Placement, gemm.Plan]:
    refusals: list[str] = []
    found = kit.placements(device, config) if backend is None else [kit.place(backend, device)]
    job_at = functools.cache(functools.partial(make_job, request))
    for placement in in_turn(found, job_at(_default_shape(found[0].device, request.dtype)).problem.spec):
        job = job_at(_default_shape(placement.device, request.dtype))
        try:
            plan = plan_job(job, placement, config)
        except gemm.Unsupported as refusal:
            refusals.append(as_options(str(refusal)))
            continue
        for reason in dict.fromkeys(refusals):
            kit.note(f"passed over a faster backend: {reason}")
        return job, placement, plan
    raise gemm.Unsupported("; ".join(dict.fromkeys(refusals)))


def _default_shape(device: Device, dtype: gemm.DType | None) -> Shape:
    if device.emulated and dtype and dtype.itemsize >= 4:
        return _EMULATED_WIDE_SHAPE
    return _EMULATED_SHAPE if device.emulated else _CPU_SHAPE if device.name == "cpu" else _GPU_SHAPE


def _check_is_no_input(out: str, job: Job) -> None:
    path = os.path.expanduser(out)
    if job.request.layer and os.path.exists(path) and Path(path).parent.samefile(job.request.layer.folder):
        raise gemm.InvalidInput(f"cannot write {out}: it is a file of the checkpoint, which would be lost")
    for given in job.inputs.values():
        if given.stored and os.path.exists(path) and given.stored.path.samefile(path):
            raise gemm.InvalidInput(f"cannot write {out}: it is an input, which would be lost")
