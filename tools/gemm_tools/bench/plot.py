"""Results as a chart: one bar a shape, losses included."""

from __future__ import annotations

import importlib.util
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gemm import InvalidInput, Unsupported
from gemm.cli.kit import atomic_write, check_writable
from gemm_tools.bench.race import RACE_NAMES
from gemm_tools.bench.report import contestants
from gemm_tools.bench.results import Results, Row

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_FORMATS = ("png", "svg", "pdf")
_AHEAD, _BEHIND, _FAILED = "#2a7ab9", "#e08a2e", "#c0272d"
_INK, _FAINT, _BAND = "#22262b", "#6f7780", "#f2f4f6"
_STYLE: Any = {
    "font.size": 8.5,
    "text.color": _INK,
    "text.parse_math": False,  # names come from files
    "svg.hashsalt": "gemm",  # the same results give the same file
}
_ROW_INCHES, _HEADER_INCHES, _FOOTER_INCHES = 0.185, 1.15, 0.55
_TALLEST_INCHES = 200
_TICKS = (0.01, 0.03, 0.1, 0.25, 0.5, 0.7, 0.8, 0.9, 1, 1.1, 1.25, 1.5, 2, 3, 5, 10, 30, 100)


def check_plottable(path: Path) -> None:
    """Refuse, before anything is measured, a chart that could not be saved."""
    if _format(path) not in _FORMATS:
        raise InvalidInput(f"cannot tell the format of {path}; end its name with .{', .'.join(_FORMATS)}")
    if importlib.util.find_spec("matplotlib") is None:
        raise Unsupported("--plot needs matplotlib; install it with: pip install matplotlib")
    check_writable(path)


def save_plot(results: Results, path: Path) -> None:
    import matplotlib

    with matplotlib.rc_context(_STYLE), atomic_write(path) as file:
        undated = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}.get(_format(path))
        chart(results).savefig(file, format=_format(path), dpi=160, bbox_inches="tight", metadata=undated)


def chart(results: Results) -> Figure:
    """Speed over the peer's on a logarithmic axis, or with no peer, TFLOPS."""
    from matplotlib.figure import Figure

    rows = [row for group in results.groups.values() for row in group]
    height = min(_HEADER_INCHES + _FOOTER_INCHES + _ROW_INCHES * max(len(rows), 3), _TALLEST_INCHES)
    figure = Figure(figsize=(9, height), facecolor="white")
    figure.subplots_adjust(0.2, _FOOTER_INCHES / height, 0.84, 1 - _HEADER_INCHES / height)
    axes = figure.add_subplot()
    axes.set_yticks(range(len(rows)), [_name(row) for row in rows])
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.tick_params(length=0, labelcolor=_INK)
    axes.spines[:].set_visible(False)
    axes.grid(axis="x", color="#dde1e5", linewidth=0.6)
    axes.set_axisbelow(True)

    if results.against:
        _draw_ratios(axes, rows, results.against)
    else:
        _draw_tflops(axes, rows)
    _draw_groups(axes, results)
    figure.text(0.04, 1 - 0.3 / height, contestants(results), size=13, weight="bold")
    figure.text(0.04, 1 - 0.55 / height, f"Timed {RACE_NAMES[results.race]}.", size=9.5)
    figure.text(0.04, 1 - 0.75 / height, _subtitle(results), color=_FAINT, size=9.5)
    return figure


def _draw_ratios(axes: Axes, rows: list[Row], peer: str) -> None:
    ratios = [row.ratio for row in rows if row.ratio]
    low, high = min([0.9, *ratios]), max([1.1, *ratios])
    room = (high / low) ** 0.09
    axes.set_xscale("log")
    axes.minorticks_off()
    ticks = _spaced([tick for tick in _TICKS if low / room <= tick <= high * room], math.log(high / low) / 16)
    axes.set_xticks(ticks, [f"{tick:g}×" for tick in ticks])
    axes.set_xlim(low / room, high * room)
    axes.set_xlabel(f"Speed over {peer}'s best configuration (right is faster)", color=_FAINT)
    axes.axvline(1, color=_INK, linewidth=0.9, zorder=3)
    for position, row in enumerate(rows):
        if ratio := row.ratio:
            axes.barh(position, ratio - 1, 0.72, left=1, color=_AHEAD if ratio >= 1 else _BEHIND, zorder=2)
            _annotate(axes, f"{ratio:.2f}", ratio, position, 1 if ratio >= 1 else -1)
        else:
            _annotate_absence(axes, row, 1, position)


def _draw_tflops(axes: Axes, rows: list[Row]) -> None:
    axes.set_xlim(0, 1.12 * (max(row.tflops or 0 for row in rows) or 1))
    axes.set_xlabel("TFLOPS", color=_FAINT)
    for position, row in enumerate(rows):
        if tflops := row.tflops:
            axes.barh(position, tflops, 0.72, color=_AHEAD, zorder=2)
            _annotate(axes, f"{tflops:.3g}" if tflops < 100 else f"{tflops:.0f}", tflops, position, 1)
        else:
            _annotate_absence(axes, row, 0, position)


def _draw_groups(axes: Axes, results: Results) -> None:
    top = -0.5
    for index, summary in enumerate(results.group_summaries):
        if index % 2 == 0:
            axes.axhspan(top, top + summary.shapes, color=_BAND, linewidth=0, zorder=0)
        mean = f"  {summary.ratio:.2f}×" if summary.ratio else ""
        middle = top + summary.shapes / 2
        axes.text(1.015, middle, summary.name + mean, transform=axes.get_yaxis_transform(), va="center")
        top += summary.shapes


def _annotate(axes: Axes, text: str, x: float, y: float, side: int, color: str = _INK) -> None:
    alignment = "left" if side > 0 else "right"
    axes.annotate(
        text,
        (x, y),
        (3 * side, 0),
        textcoords="offset points",
        ha=alignment,
        va="center",
        size=7.5,
        color=color,
    )


def _annotate_absence(axes: Axes, row: Row, x: float, y: float) -> None:
    text = "FAILED" if row.failures else "peer refused" if row.ours else "refused"
    _annotate(axes, text, x, y, 1, _FAILED if row.failures else _FAINT)


def _spaced(ticks: list[float], gap: float) -> list[float]:
    """The ticks that leave room for their labels, working outwards from 1."""
    kept: list[float] = []
    for tick in sorted(ticks, key=lambda tick: abs(math.log(tick))):
        if all(abs(math.log(tick / other)) >= gap for other in kept):
            kept.append(tick)
    return sorted(kept)


def _name(row: Row) -> str:
    case = row.case
    batch = "" if case.batch == 1 else f"{case.batch} of "
    batch = f"{case.experts} experts, " if case.experts else batch
    return f"{batch}{case.m}×{case.n}×{case.k}  {case.dtype}"


def _subtitle(results: Results) -> str:
    means = [f"{summary.ratio:.2f}× over {summary.name}" for summary in results.overall if summary.ratio]
    return (f"Geometric mean: {', '.join(means)}.  " if means else "") + f"{results.driver}, {results.date}."


def _format(path: Path) -> str:
    return path.suffix.lower().removeprefix(".")
