"""Line charts: each loss term over training, and scores against the number of supports."""

import io
from collections import defaultdict
from collections.abc import Iterable, Mapping
from colorsys import hls_to_rgb
from pathlib import Path

import numpy as np

from compvqa.evaluation.reports.comparison import Comparison
from compvqa.evaluation.reports.run_records import ACCURACY, CONSISTENCY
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
        axes.locator_params("x", integer=True, min_n_ticks=1, nbins=6)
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


def k_sweep(comparison: Comparison) -> str:
    """One line for each set of variants that differ in SUPS's K alone, starting from their baseline at 0."""
    lines: dict[str, dict[int, str]] = defaultdict(dict)
    labels = {}
    for run in comparison.runs:
        if modality := run.settings.get("regularisers.sups.modality"):
            key = "k_v" if modality == "image" else "k_q"
            varied = ("seed", "name", "data.holdout", f"regularisers.sups.{key}")
            varied += ("regularisers.sups.k_v",) * (modality == "both")
            rest = repr(sorted((name, value) for name, value in run.settings.items() if name not in varied))
            lines[rest][run.settings[f"regularisers.sups.{key}"]] = run.variant
            labels[rest] = f"{run.settings['backbone.type']}, {modality} supports ({key})"
    series = {labels[rest]: line for rest, line in lines.items() if len(line) > 1}
    series = {label: {0: comparison.against[line[min(line)]]} | line for label, line in series.items()}
    series = {
        label: {k: v for k, v in line.items() if k or list(line.values()).count(v) == 1}
        for label, line in series.items()
    }

    charts, rows = {}, comparison.rows
    for column in comparison.sections.get(CONSISTENCY) or comparison.sections.get(ACCURACY, []):
        charts[column] = {
            label: np.array(points)
            for label, line in series.items()
            if (points := [(k, rows[name][column].mean) for k, name in sorted(line.items()) if column in rows[name]])
        }
    return _section(charts, series, "K (0 is the baseline)", dots=True)
