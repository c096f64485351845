"""Line charts in SVG: each loss term over training, and scores against the number of supports."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from html import escape

import numpy as np

from compvqa.evaluation.reports.comparison import Comparison
from compvqa.evaluation.reports.run_records import ACCURACY, CONSISTENCY

_MAX_POINTS = 150
Curves = Mapping[str, np.ndarray]  # each [points, 2]


def _colours(names: Iterable[str]) -> dict[str, str]:
    return {name: f"hsl({(215 + index * 137) % 360} 65% 40%)" for index, name in enumerate(names)}


def _legend(colours: Mapping[str, str]) -> str:
    keys = (f'<span class="key" style="color:{colour}">■ {escape(name)}</span>' for name, colour in colours.items())
    return f"<p>{' '.join(keys)}</p>"


def _chart(title: str, x_label: str, curves: Curves, colours: Mapping[str, str], dots: bool = False) -> str:
    points = np.vstack(list(curves.values()))
    low, high = points.min(axis=0), points.max(axis=0)

    def placed(curve: np.ndarray) -> np.ndarray:
        return (50, 165) + (curve - low) / (high - low).clip(min=1e-9) * (280, -155)

    marks = []
    for name, curve in curves.items():
        line = " ".join(f"{x:.1f},{y:.1f}" for x, y in placed(curve))
        marks.append(f'<polyline fill="none" stroke-width="1.5" stroke="{colours[name]}" points="{line}"/>')
        if dots or len(curve) == 1:
            marks += [f'<circle r="3" cx="{x:.1f}" cy="{y:.1f}" fill="{colours[name]}"/>' for x, y in placed(curve)]
    ticks = [(41, 14, "end", f"{high[1]:.3g}"), (41, 168, "end", f"{low[1]:.3g}"), (190, 184, "middle", x_label)]
    ticks += [(50, 184, "middle", f"{low[0]:.0f}"), (330, 184, "middle", f"{high[0]:.0f}")]
    labels = "".join(f'<text x="{x}" y="{y}" text-anchor="{anchor}">{text}</text>' for x, y, anchor, text in ticks)
    axes = f'<path d="M45 5V170H335" fill="none" stroke="#868e96"/>{labels}'
    picture = f'<svg width="355" height="190">{axes}{"".join(marks)}</svg>'
    return f"<figure><figcaption>{escape(title)}</figcaption>{picture}</figure>"


def loss_curves(comparison: Comparison) -> str:
    seen: dict[str, dict[str, dict[float, list[float]]]] = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for run in comparison.runs:
        for row in run.log():
            for term in (name for name in row if name.startswith("loss/")):
                seen[term][run.variant][row["step"]].append(row[term])

    def curve(steps: Mapping[float, list[float]]) -> np.ndarray:
        points = np.array([(step, np.mean(steps[step])) for step in sorted(steps)])
        return np.array([part.mean(axis=0) for part in np.array_split(points, min(len(points), _MAX_POINTS))])

    colours = _colours(comparison.rows)
    charts = [
        _chart(term, "step", {name: curve(steps) for name, steps in variants.items()}, colours)
        for term, variants in seen.items()
    ]
    intro = '<p class="quiet">Unweighted, and averaged over a variant\'s runs.</p>'
    return intro + _legend(colours) + "".join(charts) if charts else ""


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

    colours, charts, rows = _colours(series), [], comparison.rows
    for column in comparison.sections.get(CONSISTENCY) or comparison.sections.get(ACCURACY, []):
        curves = {
            label: np.array(points)
            for label, line in series.items()
            if (points := [(k, rows[name][column].mean) for k, name in sorted(line.items()) if column in rows[name]])
        }
        charts += [_chart(column, "K (0 is the baseline)", curves, colours, dots=True)] if curves else []
    return _legend(colours) + "".join(charts) if charts else ""
