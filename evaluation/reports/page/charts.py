"""Line charts: each loss term over training, and scores against a regulariser's settings."""

import io
from collections import defaultdict
from collections.abc import Iterable, Mapping
from colorsys import hls_to_rgb
from pathlib import Path

import numpy as np

from compvqa.evaluation.reports.axes import lines_by_axis, plotted_columns
from compvqa.evaluation.reports.comparison import Comparison
from compvqa.sources.io.templates import render

_TEMPLATE = Path(__file__).with_suffix(".html")
_MAX_POINTS = 150
_STYLE = {
    "axes.edgecolor": "#868e96",
    "axes.formatter.useoffset": False,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.sans-serif": ["DejaVu Sans"],
    "font.size": 8,
    "lines.linewidth": 1.2,
    "lines.markersize": 4,
    "svg.fonttype": "none",  # text, not outlines
    "svg.hashsalt": "compvqa",  # ids are random otherwise
}
Curves = Mapping[str, np.ndarray]  # each [points, 2]


def _colour(index: int) -> str:
    """Hues a golden angle apart, so that any number of variants get different ones."""
    channels = hls_to_rgb((215 + index * 137) % 360 / 360, 0.4, 0.65)
    return "#" + bytes(round(255 * channel) for channel in channels).hex()


def _svg(curves: Curves, colours: Mapping[str, str], x_label: str, dots: bool) -> str:
    from matplotlib import style
    from matplotlib.figure import Figure

    file = io.StringIO()
    with style.context(_STYLE, after_reset=True):  # whatever the user's matplotlibrc says
        figure = Figure(figsize=(3.7, 2.1), layout="constrained")
        axes = figure.subplots()
        for name, curve in curves.items():
            axes.plot(*curve.T, color=colours[name], marker="o" if dots or len(curve) == 1 else "")
        axes.set_xlabel(x_label)
        is_count = all((curve[:, 0] % 1 == 0).all() for curve in curves.values())
        axes.locator_params("x", integer=is_count or not dots, min_n_ticks=1, nbins=6)
        figure.savefig(file, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    svg = file.getvalue()
    return svg[svg.index("<svg") :]  # an XML prologue has no place inside HTML


def _section(
    charts: Mapping[str, Curves], names: Iterable[str], x_label: str, *, intro: str = "", dots: bool = False
) -> str:
    """Titles and the legend are HTML: matplotlib would read `$x$` as maths, and its font lacks many scripts."""
    colours = {name: _colour(index) for index, name in enumerate(names)}
    drawn = {title: _svg(curves, colours, x_label, dots) for title, curves in charts.items() if curves}
    return render(_TEMPLATE, intro=intro, colours=colours, charts=drawn) if drawn else ""


def loss_curves(comparison: Comparison) -> str:
    seen: dict[str, dict[str, dict[float, list[float]]]] = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for run in comparison.runs:
        for row in run.log():
            for term in (name for name in row if name.startswith("loss/")):
                seen[term][run.variant][row["step"]].append(row[term])

    def curve(steps: Mapping[float, list[float]]) -> np.ndarray:
        points = np.array([(step, np.mean(steps[step])) for step in sorted(steps)])
        return np.array([part.mean(axis=0) for part in np.array_split(points, min(len(points), _MAX_POINTS))])

    charts = {term: {name: curve(steps) for name, steps in variants.items()} for term, variants in seen.items()}
    return _section(charts, comparison.rows, "step", intro="Unweighted, and averaged over a variant's runs.")


def setting_charts(comparison: Comparison) -> dict[str, str]:
    """By heading: scores against each setting that a regulariser asks to have plotted."""
    sections, rows = defaultdict[str, str](str), comparison.rows
    for (heading, x_label), lines in lines_by_axis(comparison).items():
        charts = {}
        for column in plotted_columns(comparison):
            charts[column] = {
                label: np.array(points)
                for label, line in lines.items()
                if (
                    points := [(x, rows[name][column].mean) for x, name in sorted(line.items()) if column in rows[name]]
                )
            }
        sections[heading] += _section(charts, lines, x_label, dots=True)
    return sections


def k_sweep(comparison: Comparison) -> str:
    """`setting_charts` without their headings."""
    return "".join(setting_charts(comparison).values())
