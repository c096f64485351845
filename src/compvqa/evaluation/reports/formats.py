"""A comparison as tables, and those as text, Markdown and CSV. Names stay text in all of them."""

import csv
import io
import math
import sys
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from tabulate import tabulate

from compvqa.evaluation.reports.code_versions import OTHER_CODE
from compvqa.evaluation.reports.comparison import POOLED, Cell, Comparison
from compvqa.evaluation.reports.run_records import GROUNDING, FinishedRun
from compvqa.sources.errors import some_of
from compvqa.sources.io.cells import inert
from compvqa.sources.io.rendering import WIDTH, plain, text_table

_LEGEND_OF_RUNS = (
    "Percent: mean ± standard deviation over n seeds. Δ is the difference from the baseline, with its paired "
    "95% interval; * marks one over several seeds that excludes 0."
)
_LEGEND_OF_MODELS = (
    "Percent. Δ is the difference from the first model, with its paired 95% interval for other photos; "
    "* marks one that excludes 0."
)
_MAX_COLUMNS = 6
COST = "Training time"
SELF_CHECK = "Self-check of "

Figures = dict[str, dict[str, float]]  # by variant and column; each is a mean over the variant's runs


class Row(NamedTuple):
    kind: str  # header, mean, gain, control, published or figures
    cells: list[str]
    sources: Sequence[Cell | None] = ()  # of a row of means or of gains, for each column


def legend(comparison: Comparison) -> str:
    return _LEGEND_OF_RUNS if comparison.runs else _LEGEND_OF_MODELS


def mean_and_spread(cell: Cell) -> str:
    if cell.spread is None:
        return f"{cell.mean:.2f}"
    return f"{cell.mean:.2f} ± {cell.spread:.2f}"


def _mean(cell: Cell | None) -> str:
    if cell is None:
        return ""
    return mean_and_spread(cell) if cell.seeds is None else f"{mean_and_spread(cell)} (n={cell.seeds})"


def _gain(cell: Cell | None) -> str:
    if cell is None or cell.difference is None:
        return ""
    gain = cell.difference
    low, high = gain.low, gain.high
    if round(low, 2) == round(high, 2):  # on a very large split; it would seem to have no width
        low, high = math.floor(100 * low) / 100, math.ceil(100 * high) / 100
    covers_all_chance = gain.seeds > 1 or cell.seeds is None
    star = "*" if covers_all_chance and not gain.low <= 0 <= gain.high else ""
    return f"{gain.mean:+z.2f} [{low:+.2f}, {high:+.2f}]{star}"


def _figure(value: float | None) -> str:
    return "" if value is None else f"{value:z.2f}"


def _beside(cells: Sequence[Cell | None], name: str) -> list[str]:
    return [_figure(getattr(cell, name, None)) for cell in cells]


def tables(comparison: Comparison, max_columns: int = _MAX_COLUMNS) -> Iterator[list[Row]]:
    """One table per section, or several where it is wide; then those of training. Empty rows are left out."""
    for title, columns in comparison.sections.items():
        for start in range(0, len(columns), max_columns):
            part = columns[start : start + max_columns]
            header = [title, *(comparison.heading(column).removesuffix(POOLED) for column in part)]
            rows = _score_rows(comparison, part, "chance" if title.startswith(GROUNDING) else "blind guess")
            if shown := [row for row in rows if any(row.cells[1:])]:
                yield [Row("header", header), *shown]
    checks = {SELF_CHECK + name: figures for name, figures in self_checks(comparison).items()}
    for title, figures in {COST: costs(comparison), **checks}.items():
        if figures:
            yield list(_figure_rows(title, figures))


def _score_rows(comparison: Comparison, columns: list[str], guess: str) -> Iterator[Row]:
    """What guessing scores stands once at the bottom, unless it differs between the variants."""
    by_variant = {variant: [cells.get(column) for column in columns] for variant, cells in comparison.rows.items()}
    blind = {variant: _beside(cells, "blind") for variant, cells in by_variant.items()}
    per_column = [set(filter(None, texts)) for texts in zip(*blind.values(), strict=True)]
    is_shared = all(len(texts) <= 1 for texts in per_column)
    several_baselines = len(set(comparison.against.values())) > 1
    for variant, cells in by_variant.items():
        versus = f"  Δ from {one_line(comparison.against[variant])}" if several_baselines else "  Δ"
        yield Row("mean", [one_line(variant), *map(_mean, cells)], cells)
        yield Row("gain", [versus, *map(_gain, cells)], cells)
        yield Row("control", ["  photos shuffled", *_beside(cells, "shuffled")])
        if not is_shared:
            yield Row("control", [f"  {guess}", *blind[variant]])
        yield Row("published", ["  published", *_beside(cells, "published")])
    if is_shared:
        yield Row("control", [guess, *(min(texts, default="") for texts in per_column)])


def _figure_rows(title: str, figures: Figures) -> Iterator[Row]:
    names = list(dict.fromkeys(name for each in figures.values() for name in each))
    yield Row("header", [title, *names])
    for variant, each in figures.items():
        yield Row("figures", [one_line(variant), *(_figure(each.get(name)) for name in names)])


def one_line(text: str) -> str:
    return " ".join(text.split())


def as_text(comparison: Comparison) -> str:
    whole = tables(comparison, max_columns=sys.maxsize)  # `text_table` divides them by their width
    blocks = [text_table([row.cells for row in rows]) for rows in whole]
    return "\n\n".join([*blocks, "\n".join([textwrap.fill(legend(comparison), WIDTH), *comparison.notes])])


def as_markdown(comparison: Comparison) -> str:
    lines = []
    for rows in tables(comparison):
        header, *body = [list(map(plain, row.cells)) for row in rows]
        lines += [tabulate(body, header, "pipe", colalign=["left"], colglobalalign="right", disable_numparse=True), ""]
    return "\n".join([*lines, plain(legend(comparison)), "", *(f"- {plain(note)}" for note in comparison.notes), ""])


def as_csv(comparison: Comparison) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    figures = ["mean", "standard_deviation", "seeds", "difference", "low", "high", "published"]
    writer.writerow(["variant", "column", *figures, "baseline", "blind", "shuffled", "other_code", "best_on_val"])
    for variant, cells in comparison.rows.items():
        name = inert(variant.removesuffix(OTHER_CODE))  # a script finds the row under one name
        baseline = inert(comparison.against[variant].removesuffix(OTHER_CODE))
        changed = inert(some_of(comparison.other_code.get(variant, ())))
        is_best = "yes" if variant in comparison.best else None
        for column, cell in cells.items():
            gain = cell.difference
            interval = [gain.mean, gain.low, gain.high] if gain else [None, None, None]
            values = [cell.mean, cell.spread, cell.seeds, *interval, cell.published]
            writer.writerow([name, inert(column), *values, baseline, cell.blind, cell.shuffled, changed, is_best])
    return text.getvalue()


def training_seconds(run: FinishedRun) -> float | None:
    """From the logged speeds, so without preparation, validation, and steps that an interruption undid."""
    rows = [row for row in run.log() if row.get("questions_per_second")]
    steps = np.diff([0, *(row["step"] for row in rows)])
    rates = np.array([row["questions_per_second"] for row in rows])
    return float((steps * run.settings["data.batch_size"] / rates).sum()) if rows else None


def costs(comparison: Comparison) -> Figures:
    """Each variant's training time."""
    seconds = defaultdict(list)
    for run in comparison.runs:
        if taken := training_seconds(run):
            seconds[run.variant].append(taken)
    minutes = {variant: float(np.mean(seconds[variant])) / 60 for variant in comparison.rows if variant in seconds}
    figures: Figures = {}
    for variant, own in minutes.items():
        figures[variant] = {"minutes": own}
        if base := minutes.get(_first_baseline(variant, comparison.against)):
            figures[variant]["times the baseline"] = own / base
    return figures


def _first_baseline(variant: str, against: Mapping[str, str]) -> str:
    """Where the chain of comparisons ends, so that a variant of a method does not look cheaper than no method."""
    chain = [variant]
    while (baseline := against.get(chain[-1], variant)) not in chain:
        chain.append(baseline)
    return chain[-1]


def self_checks(comparison: Comparison) -> dict[str, Figures]:
    """The self-checks of each regulariser's loss, by its name."""
    seen: dict[tuple[str, str, str], list[float]] = defaultdict(list)
    for run in comparison.runs:
        entry = next(iter(run.metrics.values()))  # every entry repeats them
        for name, figures in entry.get("self_checks", {}).items():
            for figure, value in figures.items():
                seen[name, run.variant, figure.replace("_", " ")].append(value)
    means: dict[str, Figures] = defaultdict(lambda: defaultdict(dict))
    for (name, variant, figure), values in seen.items():
        means[name][variant][figure] = float(np.mean(values))
    return means
