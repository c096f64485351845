"""A comparison as text, Markdown, CSV, LaTeX and a self-contained page. Names stay text in all of them."""

import csv
import io
import re
from collections import defaultdict
from html import escape
from pathlib import Path

import numpy as np

from compvqa.evaluation.comparison import Cell, Comparison
from compvqa.evaluation.text_tables import text_table
from compvqa.sources.atomic import write_text

_LEGEND = (
    "Percent: mean ± standard deviation over n seeds; Δ is the difference from the first row, with its 95% interval."
)
_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "±": r"$\pm$",
    "Δ": r"$\Delta$",
}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}"}
_LATEX |= {mark: f"\\{mark}" for mark in "&%$#_{}"}
_STYLE = """body{font:15px sans-serif;margin:2em;color:#222}table{border-collapse:collapse}
td,th{padding:.35em .9em;text-align:right;white-space:nowrap}td:first-child,th:first-child{text-align:left}
th{border-bottom:2px solid #444}tr.mean td{border-top:1px solid #ddd}tr.gain{color:#666;font-size:13px}
figure{display:inline-block;margin:0 1.5em 1em 0}svg text{font-size:11px}span{margin-right:1.2em}"""


def _mean(cell: Cell | None) -> str:
    if cell is None:
        return ""
    return f"{cell.mean:.2f}" + ("" if cell.spread is None else f" ± {cell.spread:.2f}") + f" (n={cell.seeds})"


def _gain(cell: Cell | None) -> str:
    if cell is None or cell.difference is None:
        return ""
    mean, margin, _ = cell.difference
    return f"{mean:+.2f} [{mean - margin:+.2f}, {mean + margin:+.2f}]"


def _grid(comparison: Comparison) -> list[list[str]]:
    """A header, then per variant a row of means and, if it has any, a row of differences."""
    grid = [["variant", *comparison.columns]]
    for variant, cells in comparison.rows.items():
        grid.append([" ".join(variant.split()), *(_mean(cells.get(column)) for column in comparison.columns)])
        if any(gains := [_gain(cells.get(column)) for column in comparison.columns]):
            grid.append(["  Δ", *gains])
    return grid


def as_text(comparison: Comparison) -> str:
    return "\n".join([text_table(_grid(comparison)), "", _LEGEND, *comparison.notes])


def _markdown(comparison: Comparison) -> str:
    def plain(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&#~$])", r"\\\1", text)

    header, *rows = ["| " + " | ".join(map(plain, row)) + " |" for row in _grid(comparison)]
    notes = (f"- {plain(note)}" for note in comparison.notes)
    return "\n".join([header, "|---" + "|--:" * len(comparison.columns) + "|", *rows, "", _LEGEND, "", *notes, ""])


def _csv(comparison: Comparison) -> str:
    def inert(text: str) -> str:  # a spreadsheet would run it as a formula
        return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text

    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(["variant", "column", "mean", "standard_deviation", "seeds", "difference", "low", "high"])
    for variant, cells in comparison.rows.items():
        for column, cell in cells.items():
            gain = cell.difference
            interval = [gain.mean, gain.mean - gain.margin, gain.mean + gain.margin] if gain else [None] * 3
            writer.writerow([inert(variant), inert(column), cell.mean, cell.spread, cell.seeds, *interval])
    return text.getvalue()


def _latex(comparison: Comparison) -> str:
    header, *rows = [
        " & ".join(cell.translate(str.maketrans(_LATEX)) for cell in row) + r" \\" for row in _grid(comparison)
    ]
    comments = [f"% {' '.join(line.split())}" for line in (_LEGEND, *comparison.notes)]
    start = r"\begin{tabular}{l" + "r" * len(comparison.columns) + "}"
    return "\n".join([*comments, start, r"\hline", header, r"\hline", *rows, r"\hline", r"\end{tabular}", ""])


def _loss_curves(comparison: Comparison) -> str:
    """One chart per term, with each variant's mean over its runs."""
    points: dict[str, dict[str, dict[float, list[float]]]] = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for run in comparison.runs:
        for row in run.log():
            for term in (name for name in row if name.startswith("loss/")):
                points[term][run.variant][row["step"]].append(row[term])
    colours = {name: f"hsl({index * 137 % 360} 65% 40%)" for index, name in enumerate(comparison.rows)}
    charts = []
    for term, variants in points.items():
        curves = {
            name: np.array([(step, np.mean(seen[step])) for step in sorted(seen)]) for name, seen in variants.items()
        }
        steps, top = np.vstack(list(curves.values())).max(axis=0).clip(min=1e-9)
        lines = "".join(
            f'<polyline fill="none" stroke="{colours.get(name)}" points="'
            + " ".join(f"{40 + 300 * x / steps:.1f},{170 - 160 * y / top:.1f}" for x, y in curve)
            + '"/>'
            for name, curve in curves.items()
        )
        axes = (
            f'<path d="M40 10V170H340" fill="none" stroke="#888"/><g text-anchor="end">'
            f'<text x="36" y="14">{top:.3g}</text>'
            f'<text x="36" y="170">0</text><text x="340" y="184">step {steps:.0f}</text></g>'
        )
        chart = f'<svg width="350" height="190">{axes}{lines}</svg>'
        charts.append(f"<figure><figcaption>{escape(term)}</figcaption>{chart}</figure>")
    legend = " ".join(f'<span style="color:{colour}">■ {escape(name)}</span>' for name, colour in colours.items())
    return f"<h2>Loss terms, unweighted</h2><p>{legend}</p>{''.join(charts)}" if charts else ""


def _page(comparison: Comparison) -> str:
    header, *rows = _grid(comparison)
    table = "".join(f"<th>{escape(cell)}" for cell in header) + "".join(
        f'<tr class="{"gain" if row[0] == "  Δ" else "mean"}">' + "".join(f"<td>{escape(cell)}" for cell in row)
        for row in rows
    )
    notes = "".join(f"<li>{escape(note)}" for note in comparison.notes)
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><title>Comparison</title><link rel="icon" href="data:,">'
        f"<style>{_STYLE}</style><h1>Comparison</h1><table><tr>{table}</table><p>{_LEGEND}</p><ul>{notes}</ul>"
        f"{_loss_curves(comparison)}</html>\n"
    )


def write_reports(comparison: Comparison, folder: Path) -> None:
    for suffix, render in (("html", _page), ("md", _markdown), ("csv", _csv), ("tex", _latex)):
        write_text(folder / f"report.{suffix}", render(comparison))
