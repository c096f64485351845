"""A finished run as a report sees it: its name, its axes, and per-question scores for each column of the table."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from compvqa.configuration.registry import BENCHMARKS, benchmark_class
from compvqa.evaluation.metrics.grounding_recall import RECALLS, ranks_of
from compvqa.sources.atomic import read_json
from compvqa.sources.errors import Damaged, UserError, first_line

ACCURACY = "Accuracy"
NOVEL = "Novel splits"
GROUNDING = "Grounding recall"
ASKED = ("id", "image_id", "text", "truth")


@dataclass(frozen=True)
class Scored:
    """Scores in percent, ordered by question id."""

    questions: str  # a digest of what was asked, and of its answers
    images: pa.Array
    scores: np.ndarray  # NaN where a question does not count for this model
    blind: float | None = None  # their mean for the blind guess, or by chance
    shuffled: float | None = None  # their mean with the images shuffled
    lower_is_better: bool = False


class Column(NamedTuple):
    """One column of a report for one run: its table's heading, its own name, and the per-question scores."""

    section: str
    name: str
    parts: list[Scored]  # the figure is the unweighted mean of their means


class GridPoint(TypedDict):
    """Where a variant stands in a grid, as `sweep.json` keeps it."""

    grid: str  # the name of the variant that has the grid; empty for the sweep's own
    values: dict[str, Any]  # by full key
    size: int  # how many combinations the grid has


@dataclass(frozen=True)
class FinishedRun:
    """A run as a report reads it: its folder, its settings by full key, its `run.json` and its `metrics.json`."""

    path: Path
    name: str
    variant: str  # the name, and whatever tells the run from others of that name
    settings: Mapping[str, Any]  # flat
    manifest: Mapping[str, Any]
    metrics: Mapping[str, Mapping[str, Any]]
    point: GridPoint | None = None  # if a sweep's grid made it
    best_by: Sequence[str] = ("val",)  # the columns by which that grid's best is named
    changed_files: Sequence[str] = ()  # the source files that runs of its variant had otherwise than they are here
    absent_files: Sequence[str] = ()  # those of its source files that cannot be found here

    @property
    def seed(self) -> int:
        return self.settings["seed"]

    @property
    def holdout(self) -> str | None:
        return self.settings.get("data.holdout")

    @property
    def code_versions(self) -> list[Mapping[str, str]]:
        """The hashes of its source files: once, and again for each time that it went on with changed code."""
        return [each["code"] for each in (*self.manifest.get("earlier_code", ()), self.manifest)]

    @cached_property
    def _loaded_benchmarks(self) -> dict[str, Any]:
        loaded: dict[str, Any] = {}
        for name in (*BENCHMARKS, *self.settings.get("data.benchmarks", ())):
            try:
                loaded[name] = benchmark_class(name)
            except UserError:  # a colleague may have the run without its author's code
                loaded[name] = None
        return loaded

    @property
    def benchmarks(self) -> list[Any]:
        """The classes of the benchmarks that its results may hold."""
        return list(filter(None, self._loaded_benchmarks.values()))

    @property
    def missing_benchmarks(self) -> list[str]:
        """Its benchmarks whose classes cannot be imported here."""
        return [name for name, kind in self._loaded_benchmarks.items() if kind is None]

    @cached_property
    def columns(self) -> list[Column]:
        """All that it adds to a report's tables."""
        return [column for columns in self._columns_by_entry.values() for column in columns]

    @cached_property
    def headings(self) -> dict[str, str]:
        """Its benchmarks' own words for their columns, by column name."""
        headings: dict[str, str] = {}
        for entry, columns in self._columns_by_entry.items():
            if owner := self._owner(entry):
                headings |= {column.name: owner.heading(column.name) for column in columns}
        return headings

    @cached_property
    def _columns_by_entry(self) -> dict[str, list[Column]]:
        return {name: list(self._columns(name, scores)) for name, scores in self.metrics.items()}

    def _owner(self, entry: str) -> Any:
        return next((kind for kind in self.benchmarks if kind.owns(entry, self.metrics[entry])), None)

    def log(self) -> list[dict[str, float]]:
        """The rows of `log.jsonl`."""
        return self._log

    @cached_property
    def _log(self) -> list[dict[str, float]]:
        path = self.path / "log.jsonl"
        try:
            rows = list(map(json.loads, path.read_bytes().splitlines())) if path.exists() else []
            return [{"step": row["step"], **row} for row in rows]
        except (ValueError, KeyError, TypeError) as error:
            raise Damaged(f"{path} is damaged ({error}). Delete it to report without this run's curves.") from error

    def records(self, split: str) -> pa.Table:
        """The split's per-question records."""
        path = self.path / "records" / f"{split}.parquet"
        try:
            return pq.read_table(path)
        except (OSError, pa.ArrowInvalid) as error:
            raise UserError(f"Cannot read {path} ({first_line(error)}). `compvqa eval` writes it again.") from error

    def accuracy(self, split: str) -> Scored:
        """The per-question scores whose mean is the split's accuracy."""
        records = self.records(split)
        return scored(records.filter(records["balanced"]))

    def with_controls(self, part: Scored, entry: str, figure: str) -> Scored:
        """Add what the controls score for the `figure` of that entry of `metrics.json`."""
        scores = self.metrics[entry]
        found = {name: scores.get("controls", {}).get(name, {}).get(figure) for name in ("blind", "shuffled")}
        if figure == "accuracy" and isinstance(scores.get("blind"), float):
            found["blind"] = scores["blind"]
        return replace(part, **found)

    def _columns(self, name: str, scores: Mapping[str, Any]) -> Iterator[Column]:
        if owner := self._owner(name):
            yield from owner.columns(self, name)
        elif isinstance(scores.get("accuracy"), float) and name in (*self.settings["data.evaluate"], "novel"):
            parts = [self.with_controls(self.accuracy(name), name, "accuracy")]
            yield Column(NOVEL, scores["holdout"], parts) if "holdout" in scores else Column(ACCURACY, name, parts)
        recall = scores.get("grounding_recall", {})
        for method, label in RECALLS.items():
            for k in ranks_of(recall, method):
                mentions = read_json(self.path / "records" / f"{name}.grounding.json")
                hits = [float(rank is not None and rank <= k) for rank in mentions[f"{method}rank"]]
                part = replace(scored(pa.table({**mentions, "score": hits})), blind=recall[f"chance_at_{k}"])
                yield Column(GROUNDING, f"{name} recall@{k}{label}", [part])


def section_titles(runs: Iterable[FinishedRun]) -> list[str]:
    """The headings of a report's tables, in order."""
    own = (title for run in runs for kind in run.benchmarks for title in kind.sections)
    return list(dict.fromkeys([NOVEL, ACCURACY, *own, GROUNDING]))


def scored(rows: pa.Table, lower_is_better: bool = False) -> Scored:
    """From records with an `id`, an `image_id` and a `score` in 0..1."""
    rows = rows.sort_by("id")
    asked = hashlib.sha256()
    for name in ASKED:
        if name in rows.column_names:
            asked.update("\0".join(rows[name].to_pylist()).encode())
    images = rows["image_id"].combine_chunks()
    return Scored(asked.hexdigest(), images, 100 * rows["score"].to_numpy(), lower_is_better=lower_is_better)


def marked(name: str, marks: Iterable[str]) -> str:
    """The name, followed by each mark that is not already one of its words: `SUPS [frozen]`."""
    words = re.findall(r"[^\W_]+", name)
    return name + "".join(f" [{mark}]" for mark in marks if mark not in words)


class Axis(TypedDict):
    """A setting against which a report plots scores. A regulariser declares its own, and `run.json` keeps them.

    Variants that differ only in `keys` form one line, which starts at their baseline.
    """

    section: str  # the heading of its charts
    label: str  # under the horizontal axis, on which the baseline is at 0
    line: str  # tells this line from others of the same backbone
    keys: list[str]  # flat settings that may vary along the line; the first is the one plotted
