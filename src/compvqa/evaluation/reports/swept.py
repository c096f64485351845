"""The settings that runs vary: the lines to plot along each, the best of each grid on val, and how they are spelt."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute as pc

from compvqa.evaluation.reports.run_records import Axis, FinishedRun
from compvqa.sources.errors import suggestion

VAL = "val"


class Line(NamedTuple):
    """Variants that differ in one setting alone."""

    section: str  # the heading of its charts
    label: str  # under the horizontal axis
    name: str  # in the legend
    key: str  # the setting
    points: list[tuple[Any, str]]  # each value, with the variant that has it


def lines_along_settings(runs: Sequence[FinishedRun], against: Mapping[str, str]) -> list[Line]:
    """A line of two or more variants for each axis of the runs. That of a regulariser starts at its baseline."""
    lines: dict[tuple[str, str, str, str], Line] = {}
    from_zero = set()
    for run in runs:
        for axis, value, rest in _places(run):
            key = axis["keys"][0]
            identity = (axis["section"], axis["label"], axis["line"], rest)
            line = lines.setdefault(identity, Line(axis["section"], axis["label"], axis["line"], key, []))
            if (value, run.variant) not in line.points:
                line.points.append((value, run.variant))
            if key in _declared_axes(run):
                from_zero.add(identity)
    found = []
    for identity, line in lines.items():
        if len({repr(value) for value, _ in line.points}) < 2:
            continue
        if identity in from_zero:
            baseline = against[min(line.points)[1]]
            is_on_the_line = any(variant == baseline or value == 0 for value, variant in line.points)
            if not is_on_the_line:
                line.points.insert(0, (0, baseline))
        found.append(line)
    return found


def _places(run: FinishedRun) -> Iterator[tuple[Axis, Any, str]]:
    """Each of the run's axes, its value there, and what else the runs of one line have in common.

    A grid makes an axis of each of its settings. One that a regulariser declares keeps the regulariser's wording.
    """
    declared = _declared_axes(run)
    if run.point is None:
        for key, axis in declared.items():
            varied = ("seed", "name", "data.holdout", *axis["keys"])
            rest = sorted((name, value) for name, value in run.settings.items() if name not in varied)
            yield axis, run.settings[key], repr(rest)
        return
    grid, values = run.point["grid"], run.point["values"]
    for key, value in values.items():
        axis = declared.get(key) or Axis(section=f"Scores against {key}", label=key, line=grid, keys=[key])
        name = point_name(axis["line"], values, free=key)
        yield {**axis, "line": name or "the grid"}, value, grid


def _declared_axes(run: FinishedRun) -> dict[str, Axis]:
    """Those of its regularisers, by the setting that is plotted."""
    axes: list[Axis] = run.manifest["axes"]
    return {axis["keys"][0]: {**axis, "line": f"{run.settings['backbone.type']}, {axis['line']}"} for axis in axes}


def best_on_val(runs: Sequence[FinishedRun]) -> tuple[list[str], list[str]]:
    """The best variant of each grid that has one, and a note on each grid."""
    grids = defaultdict(list)
    for run in runs:
        if run.point:
            grids[run.point["grid"]].append(run)
    best, notes = [], []
    for name, members in grids.items():
        grid = f"the grid of {name}" if name else "the grid"
        choosing = [run for run in members if not run.holdout]
        if obstacle := _obstacle(choosing):
            notes.append(f"No best of {grid} is named, since {obstacle}.")
            continue
        scores = _val_scores(choosing)
        size = max(run.point["size"] for run in members if run.point)
        if len(scores) < size:
            notes.append(f"No best of {grid} is named, since only {len(scores)} of its {size} combinations are here.")
            continue
        seeds = set.intersection(*map(set, scores.values()))
        if not seeds:
            notes.append(f"No best of {grid} is named, since no seed is finished for all of it.")
            continue
        means = {variant: fmean(by_seed[seed] for seed in seeds) for variant, by_seed in scores.items()}
        top = max(means.values())
        winner, *tied = [variant for variant, mean in means.items() if np.isclose(mean, top)]
        note = f"The best of {grid} on val is {winner}, with {_described(top, choosing[0].best_by)}"
        if any(len(by_seed) > len(seeds) for by_seed in scores.values()):
            note += " over the seeds that all of it has"
        if tied:
            note += f", as high as {len(tied)} more"
        best.append(winner)
        notes.append(f"{note}.")
    return best, notes


def _obstacle(runs: Sequence[FinishedRun]) -> str | None:
    """Why val cannot choose among these runs, which hold nothing out."""
    if not runs:
        return "val contains the held-out questions, which are the test. Add null to holdouts to choose on val"
    for run in runs:
        if not any(column.name == VAL for column in run.columns):
            return "there is no val score, and a test split never chooses. data.set_aside makes a val from train"
        if "overlap" in run.metrics[VAL]:
            return "val overlaps the training data"
        for kind in run.benchmarks:
            if kind.selection and kind.name in run.metrics:
                return f"val contains test questions of {kind.name}"
        if obstacle := _obstacle_in_columns(run):
            return obstacle
    for name in (VAL, *runs[0].best_by):
        asked = {column.parts[0].questions for run in runs for column in run.columns if column.name == name}
        if len(asked) > 1:
            return f"its variants have different questions as {name}"
    return None


def _obstacle_in_columns(run: FinishedRun) -> str | None:
    columns = {column.name: column for column in run.columns}
    val_images = columns[VAL].parts[0].images
    for name in run.best_by:
        if name not in columns:
            return f"best_by names '{name}', which is no column of the report. {suggestion(name, columns)[:-1]}"
        if not all(pc.all(pc.is_in(part.images, val_images)).as_py() for part in columns[name].parts):
            return f"best_by names '{name}', which is not scored on val, and a test split never chooses"
    return None


def _described(score: float, columns: Sequence[str]) -> str:
    if list(columns) == [VAL]:
        return f"an accuracy of {score:.2f}"
    return f"a score of {score:.2f} (from {', '.join(columns)})"


def _val_scores(runs: Sequence[FinishedRun]) -> dict[str, dict[int, float]]:
    """By variant and seed."""
    scores: dict[str, dict[int, float]] = defaultdict(dict)
    for run in runs:
        scores[run.variant][run.seed] = fmean(_merit(run, name) for name in run.best_by)
    return scores


def _merit(run: FinishedRun, name: str) -> float:
    """The figure in that column, with the sign that makes higher better."""
    if name == VAL:
        return run.metrics[VAL]["accuracy"]
    column = next(column for column in run.columns if column.name == name)
    figure = fmean(np.nanmean(part.scores) for part in column.parts)
    return -figure if column.parts[0].lower_is_better else figure


def point_name(grid: str, values: Mapping[str, Any], free: str | None = None) -> str:
    """The grid's name with these values: each fills its blank, as in `{lr}`, or else follows as `lr=0.001`.

    Args:
        free: a key to leave out, for the name of the line along it.
    """
    name = grid
    for key, value in values.items():
        if key == free:
            continue
        short = _short_key(key, values)
        if f"{{{short}}}" in grid:
            name = name.replace(f"{{{short}}}", as_word(value))
        else:
            name += f" {short}={as_word(value)}"
    return name.strip()


def _short_key(key: str, keys: Collection[str]) -> str:
    """The shortest ending of `key` that tells it from the other `keys`: `lr`, or `grounding.weight`."""
    parts = key.split(".")
    for start in reversed(range(1, len(parts))):
        ending = ".".join(parts[start:])
        if not any(f".{other}".endswith(f".{ending}") for other in keys if other != key):
            return ending
    return key


def as_word(value: Any) -> str:
    """A setting's value, for a name. A list has no commas, so that the name can itself stand in a list."""
    if isinstance(value, list):
        return "+".join(map(as_word, value)) or "none"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
