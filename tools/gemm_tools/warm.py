"""`gemm warm`."""

from __future__ import annotations

import importlib.util
import time
from dataclasses import replace
from typing import Annotated, Any

import typer

import gemm
from gemm.cli import kit
from gemm.cli.factors import dtype_for, parse_factors
from gemm.contract import UnfitCompiler, cache_folder
from gemm.spec import Precision
from gemm_tools import catalogue
from gemm_tools.bench import options
from gemm_tools.bench.case import Case
from gemm_tools.bench.suite import read_suite
from gemm_tools.cards import places
from gemm_tools.doctor import check_cache

REPORT_VERSION = 1


def warm(
    suite: options.Suite = None,
    shapes: options.Shapes = None,
    dtype: options.DTypeName = None,
    out_dtype: options.OutDTypeName = None,
    precision: options.PrecisionName = None,
    layout: options.LayoutName = None,
    bias: options.Bias = False,
    activation: options.Activation = "",
    block_scaled: options.BlockScaled = False,
    experts: options.Experts = 0,
    batch_invariant: options.BatchInvariant = False,
    ragged: Annotated[
        bool, typer.Option("--ragged", help="With no shapes: for an N that 8 does not divide.")
    ] = False,
    addend: Annotated[bool, typer.Option("--addend", help="With no shapes: with a matrix C to add.")] = False,
    scaled: Annotated[
        bool, typer.Option("--scaled", help="With no shapes: with scales, whole or by row.")
    ] = False,
    backend: options.BackendName = None,
    device: options.AnyDeviceName = None,
    card: Annotated[
        str | None, typer.Option(metavar="NAME", help="With no shapes: for an absent card, such as h100.")
    ] = None,
    as_json: kit.JsonFlag = False,
) -> None:
    """Compile into the cache every kernel that a model can need, and run any pending self-check.

    With no shapes, that is every kernel for bf16 and fp16 in all four layouts, with and without a bias, and
    for a fused SwiGLU MLP. The options name other kinds, and each run adds to the cache. It also builds the
    native module of gemm.torch.

    A shape's M is the most rows that its layer will see. A suite file lists the layers of a whole model.

    \b
      gemm warm --card h100
      gemm warm --dtype e4m3 --layout rc --scaled
      gemm warm --shape 8192x4096x4096 --shape 8192x14336x4096
      gemm warm --shape 4096x7168x2048 --dtype e4m3 --block-scaled --experts 32
    """
    features: dict[str, Any] = {
        "bias": bias,
        "activation": activation,
        "block_scaled": block_scaled,
        "experts": experts,
        "batch_invariant": batch_invariant,
    }
    if suite and (shapes or dtype or layout or any(features.values())):
        raise gemm.InvalidInput("give a suite, or --shape and its options; a suite gives each group its own")
    if (suite or shapes) and (ragged or addend or scaled or card):
        raise gemm.InvalidInput("--ragged, --addend, --scaled and --card are for `gemm warm` with no shapes")
    if scaled and block_scaled:
        raise gemm.InvalidInput("give --scaled or --block-scaled, and not both")
    dtype = dtype_for(dtype, backend)
    cases = read_suite(suite) if suite else []
    for m, n, k in map(kit.parse_shape, shapes or ()):
        cases.append(Case("", m, n, k, dtype or "bf16", layout or "rc", **features))
    if (cache := check_cache()).state == "fault":
        raise gemm.Unsupported(f"{cache.text}; {cache.cure}")

    output, mode = kit.parse_output_dtype(out_dtype), kit.parse_name(precision)
    start = time.perf_counter()
    with kit.progress_bar():
        if suite or shapes:
            report, lines = _warm_layers(cases, backend, device, output, mode)
        else:
            cases = _common_cases(dtype, layout, features)
            kinds = [*catalogue.kinds(cases, output, mode, ragged=ragged, addend=addend, scaled=scaled)]
            if not (output or ragged or addend or scaled):
                usual = [replace(case, activation="swiglu") for case in cases if not (case.bias or layout)]
                kinds += catalogue.mlp_kinds(cases if activation else usual, mode)
            report, lines = _warm_kinds(kinds, places(backend, device, card))
    seconds = time.perf_counter() - start
    if as_json:
        report = {"version": REPORT_VERSION, **report, "seconds": seconds, "cache": str(cache_folder())}
        kit.say(kit.json_text(report))
    else:
        kit.say(f"{lines}\nReady in {seconds:.1f} s. The cache is {cache_folder()}")


def _common_cases(dtype: str | None, layout: str | None, features: dict[str, Any]) -> list[Case]:
    """A column-major A comes from a weight's gradient, which has no bias. Nor has int8's own output."""
    side = catalogue.SIDE
    layout = layout or ("rc" if dtype and parse_factors(dtype).packed_b else None)
    cases = [
        Case("", side, side, side, one, orders, **features)
        for one in ([dtype] if dtype else catalogue.DTYPES)
        for orders in ([layout] if layout else catalogue.LAYOUTS)
    ]
    biased = [replace(case, bias=True) for case in cases if case.layout[0] == "r" and case.dtype != "int8"]
    return list(dict.fromkeys([*cases, *biased]))


def _warm_kinds(kinds: list[catalogue.Kind], placements: list[kit.Placement]) -> tuple[dict[str, Any], str]:
    rows, compilations = catalogue.listed(kinds, placements)
    catalogue.compile_all(compilations)
    native = _build_native()
    table = kit.table([list(rows[0]), *(list(map(str, row.values())) for row in rows)], right=[3])
    report = {"kinds": rows, "kernels": len(compilations), "native_module": native}
    lines = f"{table}\nThey have {len(compilations):,} kernels between them."
    return report, f"{lines} The native module of gemm.torch is {native}."


def _build_native() -> str:
    """What became of it. Kernels are of use without it, so its absence is no failure."""
    if not importlib.util.find_spec("torch"):
        return "not built: PyTorch is not installed"
    from gemm.torch.native import warm_native

    try:
        warm_native()
    except UnfitCompiler as error:
        return f"not built: {error}"
    return "built"


def _warm_layers(
    cases: list[Case],
    backend: str | None,
    device: str | None,
    out_dtype: gemm.DType | None,
    precision: Precision | None,
) -> tuple[dict[str, Any], str]:
    placements = [kit.place(backend, device)] if backend else kit.placements(device)
    if notice := placements[0].notice:
        kit.note(notice)
    layers = [
        _warm(case, order, out_dtype, precision)
        for case in cases
        for order in catalogue.orders_at_any_size(placements, case.problem(out_dtype, precision).spec)
    ]
    rows = [[x["shape"], x["type"], x["backend"], x["device"], str(len(x["kernels"]))] for x in layers]
    heading = ["up to MxNxK", "type", "backend", "device", "kernels"]
    return {"layers": layers}, kit.table([heading, *rows], right=[4])


def _warm(
    case: Case, placements: list[kit.Placement], out_dtype: gemm.DType | None, precision: Precision | None
) -> dict[str, Any]:
    """On the first placement that takes the layer, as `matmul` would choose."""
    refusals = []
    for placement in placements:
        arguments = case.phantoms(placement.device, out_dtype) | case.options
        arguments.update(backend=placement.backend, precision=precision or case.precision)
        try:
            kernels = gemm.warm(**arguments) if case.batch == 1 else [gemm.plan(**arguments).kernel]
        except gemm.Unsupported as refusal:
            refusals.append(str(refusal))
            continue
        where = {"backend": placement.backend.name, "device": placement.device.name}
        return {"shape": case.shape, "type": case.kind, **where, "kernels": kernels}
    raise gemm.Unsupported("; ".join(dict.fromkeys(refusals)))
