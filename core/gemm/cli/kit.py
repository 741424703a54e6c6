"""What the author of a command needs, so that it behaves as the built-in ones do.

A command is a Typer function. It raises `gemm.GemmError` for bad input or a refusal, which the user sees as
one message and status 2, and `typer.Exit(1)` for a wrong result or a failed check.
"""

from typing import Annotated

import typer

from gemm.cli.output import duration, json_text, note, progress_bar, say, table
from gemm.cli.parsing import parse_dtype, parse_layout, parse_name, parse_output_dtype, parse_shape
from gemm.cli.placement import Placement, place, placements
from gemm.plumbing.atomic import atomic_write, check_writable

#: The type of a command's `--json` parameter.
JsonFlag = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]

__all__ = [
    "JsonFlag",
    "Placement",
    "atomic_write",
    "check_writable",
    "duration",
    "json_text",
    "note",
    "parse_dtype",
    "parse_layout",
    "parse_name",
    "parse_output_dtype",
    "parse_shape",
    "place",
    "placements",
    "progress_bar",
    "say",
    "table",
]
