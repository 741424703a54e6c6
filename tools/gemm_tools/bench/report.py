"""Results as text for a terminal, and as Markdown."""

from __future__ import annotations

import re
import statistics
from collections.abc import Sequence

from gemm.cli.kit import table
from gemm_tools.bench.case import Case
from gemm_tools.bench.race import RACE_NAMES
from gemm_tools.bench.results import Results, Row, Summary, Timing

_FIGURE_WIDTH = 9
_NAME_HEADINGS = ("group", "MxNxK", "type")


class RowPrinter:
    """Lays rows out one at a time, in columns that suit all the cases to come."""

    def __init__(self, cases: Sequence[Case], figures: Sequence[str], last: str) -> None:
        names = [_NAME_HEADINGS, *map(case_names, cases)]
        self._widths = [max(map(len, column)) for column in zip(*names, strict=True)]
        self._figure_widths = [max(_FIGURE_WIDTH, len(heading)) for heading in figures]
        self.heading = self.line(_NAME_HEADINGS, figures, last)

    def failed(self, case: Case, failures: Sequence[str]) -> str:
        return "\n    ".join([self.line(case_names(case), [], "FAILED"), *failures])

    def line(self, names: Sequence[str], figures: Sequence[str], last: str) -> str:
        cells = [name.ljust(width) for name, width in zip(names, self._widths, strict=True)]
        cells += [figure.rjust(width) for figure, width in zip(figures, self._figure_widths, strict=False)]
        return "  ".join([*cells, last]).rstrip()


def case_names(case: Case) -> tuple[str, str, str]:
    return case.group, case.shape, case.kind


def title(results: Results) -> str:
    return f"{contestants(results)}, {RACE_NAMES[results.race]}"


def contestants(results: Results) -> str:
    against = f" against {results.against}" if results.against else ""
    settings = f" ({results.config})" if results.config else " (tuned)" if results.tuned else ""
    return f"{results.backend}{settings}{against} on {results.card}"


def figure_headings(results: Results) -> list[str]:
    return ["us", "TFLOPS", *(["peer us", "ratio", "to first", "noise"] if results.against else [])]


def row_text(row: Row, results: Results, printer: RowPrinter) -> str:
    if row.failures:
        return printer.failed(row.case, row.failures)
    return printer.line(case_names(row.case), _figures(row, results), _remark(row))


def summary_text(results: Results) -> str:
    heading, *rows = _summary_rows(results)
    return "\n".join([table([heading, *rows], right=range(1, len(heading))), "", *_closing(results)])


def markdown(results: Results) -> str:
    heading, *summaries = _summary_rows(results)
    figures = figure_headings(results)
    shapes = [
        [*case_names(row.case), *(_figures(row, results) or ["-"] * len(figures)), _remark(row)]
        for row in results.rows
    ]
    parts = [
        _escaped(f"{title(results)} ({results.driver}, {results.date})."),
        _markdown_table(heading, summaries, right=range(1, len(heading))),
        _markdown_table([*_NAME_HEADINGS, *figures, "kernel"], shapes, right=range(3, 3 + len(figures))),
        _escaped(" ".join(_closing(results))),
    ]
    return "\n\n".join(parts)


def microseconds(timing: Timing | None) -> str:
    return "-" if timing is None else f"{timing.seconds * 1e6:.1f}"


def _figures(row: Row, results: Results) -> list[str]:
    if row.tflops is None:
        return []
    figures = [microseconds(row.ours), _tflops(row.tflops)]
    if results.against:
        noise = "-" if row.noise is None else f"{row.noise:.1%}"
        figures += [microseconds(row.peer_best), _ratio(row.ratio), _ratio(row.ratio_to_first), noise]
    return figures


def _remark(row: Row) -> str:
    if row.failures:
        return f"FAILED: {'; '.join(row.failures)}"
    if row.ours is None:
        return f"refused: {row.refusal}"
    return row.ours.kernel + (f" (peer refused: {row.refusal})" if row.refusal else "")


def _summary_rows(results: Results) -> list[list[str]]:
    def cells(summary: Summary) -> list[str]:
        shapes = str(summary.shapes)
        shapes = shapes if summary.counted == summary.shapes else f"{summary.counted} of {shapes}"
        ratios = (summary.ratio, summary.ratio_to_first, summary.worst_ratio) if results.against else ()
        return [summary.name, shapes, _tflops(summary.tflops), *map(_ratio, ratios)]

    heading = [
        "geometric mean",
        "shapes",
        "TFLOPS",
        *(["ratio", "to first", "worst"] if results.against else []),
    ]
    return [heading, *map(cells, results.group_summaries + results.overall)]


def _closing(results: Results) -> list[str]:
    lines, overall = [], results.overall[0]
    if overall.worst_case:
        group, shape, kind = case_names(overall.worst_case)
        lines += [
            f"A ratio is speed over that of {results.against}'s best configuration: above 1 is faster.",
            f"The worst shape is {shape} ({group}, {kind}), at {_ratio(overall.worst_ratio)}.",
        ]
    if noise := [row.noise for row in results.rows if row.ratio and row.noise is not None]:
        usual, most = statistics.median(noise), max(noise)
        lines.append(f"Against itself, the peer differed by {usual:.1%} (at most {most:.1%}).")
    if overall.counted and results.race == "interleaved":
        lines.append("Each time includes that of the small kernel.")
    if refused := sum(row.ours is None and not row.failures for row in results.rows):
        lines.append(f"Refused: {refused} of {len(results.rows)} shapes.")
    if failed := sum(bool(row.failures) for row in results.rows):
        lines.append(f"FAILED: {failed} of {len(results.rows)} shapes, which are left out of the means.")
    elif overall.counted:
        lines.append("Every timed output was verified.")
    return lines


def _ratio(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.3f}"


def _tflops(tflops: float | None) -> str:
    return "-" if tflops is None else f"{tflops:.1f}" if tflops >= 10 else f"{tflops:.3g}"


def _markdown_table(heading: Sequence[str], rows: Sequence[Sequence[str]], right: range) -> str:
    rule = ["--:" if column in right else "---" for column in range(len(heading))]
    lines = [map(_escaped, heading), rule, *(map(_escaped, row) for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _escaped(text: str) -> str:
    """An underscore within a word is plain text already."""
    return re.sub(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))
