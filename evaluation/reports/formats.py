"""A comparison as text, Markdown, CSV and LaTeX. Names stay text in all of them."""

import csv
import io
import re
from collections.abc import Iterator
from typing import NamedTuple

from tabulate import tabulate

from compvqa.evaluation.reports.comparison import POOLED, Cell, Comparison
from compvqa.evaluation.reports.text_tables import text_table
from compvqa.sources.io.rows.cells import inert

LEGEND = (
    "Percent: mean ± standard deviation over n seeds. Δ is the difference from the baseline, with its paired "
    "95% interval; * marks one over several seeds that excludes 0."
)
_MAX_COLUMNS = 6
_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "±": r"$\pm$",
    "Δ": r"$\Delta$",
}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}"}
_LATEX |= {mark: f"\\{mark}" for mark in "&%$#_{}"}


class Row(NamedTuple):
    kind: str  # header, mean, gain or published
    cells: list[str]


def _mean(cell: Cell) -> str:
    return f"{cell.mean:.2f}" + ("" if cell.spread is None else f" ± {cell.spread:.2f}") + f" (n={cell.seeds})"


def _gain(cell: Cell) -> str:
    if cell.difference is None:
        return ""
    mean, margin, seeds = cell.difference
    return f"{mean:+.2f} [{mean - margin:+.2f}, {mean + margin:+.2f}]" + "*" * (abs(mean) > margin and seeds > 1)


def _published(cell: Cell) -> str:
    return "" if cell.published is None else f"{cell.published:.2f}"


def tables(comparison: Comparison) -> Iterator[list[Row]]:
    """One table per section, or several where it is wide. Rows that would be empty are left out."""
    several_baselines = len(set(comparison.against.values())) > 1
    for title, all_columns in comparison.sections.items():
        for start in range(0, len(all_columns), _MAX_COLUMNS):
            columns = all_columns[start : start + _MAX_COLUMNS]
            rows = [Row("header", [title, *(column.removesuffix(POOLED) for column in columns)])]
            for variant, cells in comparison.rows.items():
                versus = "  Δ" + f" from {_one_line(comparison.against[variant])}" * several_baselines
                for kind, label, show in (
                    ("mean", _one_line(variant), _mean),
                    ("gain", versus, _gain),
                    ("published", "  published", _published),
                ):
                    if any(texts := [show(cells[column]) if column in cells else "" for column in columns]):
                        rows.append(Row(kind, [label, *texts]))
            if len(rows) > 1:
                yield rows


def _one_line(text: str) -> str:
    return " ".join(text.split())


def as_text(comparison: Comparison) -> str:
    blocks = [text_table([row.cells for row in rows]) for rows in tables(comparison)]
    return "\n\n".join([*blocks, "\n".join([LEGEND, *comparison.notes])])


def as_markdown(comparison: Comparison) -> str:
    def plain(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&#~$])", r"\\\1", _one_line(text))

    lines = []
    for rows in tables(comparison):
        header, *body = [list(map(plain, row.cells)) for row in rows]
        lines += [tabulate(body, header, "pipe", colalign=["left"], colglobalalign="right", disable_numparse=True), ""]
    return "\n".join([*lines, plain(LEGEND), "", *(f"- {plain(note)}" for note in comparison.notes), ""])


def as_csv(comparison: Comparison) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    figures = ["mean", "standard_deviation", "seeds", "difference", "low", "high", "published"]
    writer.writerow(["variant", "column", *figures, "baseline"])
    for variant, cells in comparison.rows.items():
        for column, cell in cells.items():
            gain = cell.difference
            interval = [gain.mean, gain.mean - gain.margin, gain.mean + gain.margin] if gain else [None] * 3
            values = [cell.mean, cell.spread, cell.seeds, *interval, cell.published]
            writer.writerow([inert(variant), inert(column), *values, inert(comparison.against[variant])])
    return text.getvalue()


def as_latex(comparison: Comparison) -> str:
    lines, escapes = [f"% {_one_line(line)}" for line in (LEGEND, *comparison.notes)], str.maketrans(_LATEX)
    for rows in tables(comparison):
        header, *body = [" & ".join(cell.translate(escapes) for cell in row.cells) + r" \\" for row in rows]
        start = r"\begin{tabular}{l" + "r" * (len(rows[0].cells) - 1) + "}"
        lines += ["", start, r"\hline", header, r"\hline", *body, r"\hline", r"\end{tabular}"]
    return "\n".join([*lines, ""])
