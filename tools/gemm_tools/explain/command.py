"""`gemm explain`."""

from __future__ import annotations

from typing import Annotated, Any

import typer

import gemm
from gemm.cli import kit
from gemm.cli.factors import dtype_for
from gemm_tools.bench import options
from gemm_tools.bench.case import Case
from gemm_tools.explain.report import make_report, report_text
from gemm_tools.explain.selection import Selection, select


def _text(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text, show_default=False)


def explain(
    shape: Annotated[str, typer.Option(metavar="MxNxK", help="The product's sizes.")] = "4096x4096x4096",
    batch: Annotated[int, typer.Option(metavar="COUNT", min=1, help="Matrices in a batch.")] = 1,
    dtype: options.DTypeName = None,
    out_dtype: options.OutDTypeName = None,
    precision: options.PrecisionName = None,
    layout: options.LayoutName = None,
    bias: options.Bias = False,
    activation: options.Activation = "",
    scaled: options.Scaled = False,
    block_scaled: options.BlockScaled = False,
    experts: options.Experts = 0,
    along_k: options.AlongK = False,
    batch_invariant: options.BatchInvariant = False,
    backend: options.BackendName = None,
    device: options.AnyDeviceName = None,
    card: Annotated[str | None, _text("NAME", "Plan for an absent card, such as h100 or b200.")] = None,
    config: Annotated[str | None, _text("K=V,...", "Fix fields of the backend's configuration.")] = None,
    ptx: Annotated[bool, typer.Option("--ptx", help="Print the kernels' PTX instead.")] = False,
    sass: Annotated[bool, typer.Option("--sass", help="Print the kernels' SASS instead.")] = False,
    as_json: kit.JsonFlag = False,
) -> None:
    """Show the kernel that a product would get, and why. It needs no GPU, and multiplies nothing.

    If a named backend's hardware is absent, it plans for that hardware's data sheet.

    \b
      gemm explain --shape 16x4096x14336 --card h100
      gemm explain --backend sm100 --dtype e4m3 --sass
    """
    if ptx + sass + as_json > 1:
        raise gemm.InvalidInput("give only one of --ptx, --sass and --json")
    case = Case(
        "",
        *kit.parse_shape(shape),
        dtype=dtype_for(dtype, backend) or "bf16",
        layout=layout or "rc",
        batch=batch,
        bias=bias,
        activation=activation,
        block_scaled=block_scaled,
        experts=experts,
        batch_invariant=batch_invariant,
        scaled=scaled,
        along_k=along_k,
    )
    problem = case.problem(kit.parse_output_dtype(out_dtype), kit.parse_name(precision))
    selection = select(problem, backend, device, card, config)
    if ptx or sass:
        kit.say(_listing(selection, "ptx" if ptx else "sass"))
        return
    report = make_report(case, problem, selection)
    kit.say(kit.json_text(report) if as_json else report_text(report))
    if selection.device.name == "cpu" and not (backend or device):
        kit.note("To see a GPU's kernel without one, add --card h100, or --backend with its name.")


def _listing(selection: Selection, form: str) -> str:
    launches = [launch for launch in selection.explanation.launches if form in launch.listings]
    if not launches:
        where = f"{selection.backend.name} on {selection.device.description}"
        raise gemm.Unsupported(f"{where} has no {form.upper()}; try --card h100, or --backend sm100")
    return "\n".join(launch.listings[form]() for launch in launches)
