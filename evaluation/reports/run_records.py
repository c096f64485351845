"""A finished run as a comparison sees it: per-question scores for each column of the table."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from math import comb
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from compvqa.evaluation.benchmarks.rephrasings import GROUP_SIZE
from compvqa.evaluation.benchmarks.sps.scores import CREDIT
from compvqa.sources.atomic import read_json
from compvqa.sources.corpus.settings import PAPER_PAIRS
from compvqa.sources.errors import UserError, first_line

ACCURACY, NOVEL, CONSISTENCY = "Accuracy", "Novel splits", "Consistency under substitution"
SIDES, REPHRASINGS, GROUNDING = "Accuracy on each side of a pair", "Rephrasings", "Grounding recall"
SECTIONS = (NOVEL, ACCURACY, CONSISTENCY, SIDES, REPHRASINGS, GROUNDING)
_ASKED = ("id", "image_id", "text", "truth")


@dataclass(frozen=True)
class Scored:
    """Scores in percent, ordered by question id."""

    questions: str  # a digest of what was asked, and of its answers
    images: pa.Array
    scores: np.ndarray


class Column(NamedTuple):
    section: str
    name: str
    parts: list[Scored]  # the figure is the unweighted mean of their means


@dataclass(frozen=True)
class FinishedRun:
    path: Path
    name: str
    variant: str  # the name, and whatever tells the run from others of that name
    settings: Mapping[str, Any]  # flat
    manifest: Mapping[str, Any]
    metrics: Mapping[str, Mapping[str, Any]]

    @property
    def seed(self) -> int:
        return self.settings["seed"]

    @property
    def holdout(self) -> str | None:
        return self.settings.get("data.holdout")

    @cached_property
    def columns(self) -> list[Column]:
        return [column for name, scores in self.metrics.items() for column in self._columns(name, scores)]

    def log(self) -> list[dict[str, float]]:
        path = self.path / "log.jsonl"
        return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []

    def records(self, split: str) -> pa.Table:
        path = self.path / "records" / f"{split}.parquet"
        try:
            return pq.read_table(path)
        except (OSError, pa.ArrowInvalid) as error:
            raise UserError(f"Cannot read {path} ({first_line(error)}). `compvqa eval` writes it again.") from error

    def _columns(self, name: str, scores: Mapping[str, Any]) -> Iterator[Column]:
        if "cons" in scores:
            kind = name.removeprefix("sps_")
            yield Column(CONSISTENCY, f"{kind} cons", [self._consistency(name)])
            for number, side in enumerate("ab", 1):
                yield Column(SIDES, f"{kind} acc{number}", [_scored(self.records(f"{name}_{side}"))])
        elif name == "sps":
            if isinstance(scores["hm"], float):
                yield Column(CONSISTENCY, "HM", self._harmonic_mean(scores["hm"]))
        elif name == "ood":
            yield from (Column(ACCURACY, split, [self._accuracy(split)]) for split in ("ood_head", "ood_tail"))
        elif name == "rephrasings":
            yield from self._rephrasings()
        elif isinstance(scores["accuracy"], float):
            section, title = (NOVEL, scores["holdout"]) if name == "novel" else (ACCURACY, name)
            yield Column(section, title, [self._accuracy(name)])
        for key in (key for key in scores.get("grounding_recall", ()) if key.startswith("at_")):
            mentions = read_json(self.path / "records" / f"{name}.grounding.json")
            hits = [float(rank is not None and rank <= int(key[3:])) for rank in mentions.pop("rank")]
            yield Column(GROUNDING, f"{name} recall@{key[3:]}", [_scored(pa.table({**mentions, "score": hits}))])

    def _accuracy(self, split: str) -> Scored:
        records = self.records(split)
        return _scored(records.filter(records["balanced"]))

    def _consistency(self, name: str) -> Scored:
        a, b, method = self.records(f"{name}_a"), self.records(f"{name}_b"), self.metrics[name]
        if method["paired_by"] == "id":
            a, b = a.sort_by("id"), b.sort_by("id")
        lower = np.minimum(a["score"].to_numpy(), b["score"].to_numpy())
        credit = np.array(list(map(CREDIT[method["correct"]], lower)), float)
        return _scored(pa.table({**{key: a[key] for key in _ASKED}, "text": b["text"], "score": credit}))

    def _harmonic_mean(self, hm: float) -> list[Scored]:
        """Each pair's scores, rescaled so that their mean is HM and their spread is HM's, to first order."""
        parts = [self._consistency(f"sps_{kind}") for kind in PAPER_PAIRS]
        slopes = [(hm / part.scores.mean()) ** 2 if hm else 0.0 for part in parts]
        return [replace(p, scores=hm + s * (p.scores - p.scores.mean())) for p, s in zip(parts, slopes, strict=True)]

    def _rephrasings(self) -> Iterator[Column]:
        records = self.records("rephrasings")
        original = pc.is_null(records["rephrasing_of"])
        yield Column(REPHRASINGS, "ORI", [_scored(records.filter(original))])
        yield Column(REPHRASINGS, "REP", [_scored(records.filter(pc.invert(original)))])
        groups = pc.coalesce(records["rephrasing_of"], records["id"])
        members = pa.table({"id": groups, "image_id": records["image_id"], "right": pc.greater(records["score"], 0)})
        counts = members.group_by(["id", "image_id"]).aggregate([("right", "sum"), ("right", "count")])
        counts = counts.filter(pc.field("right_count") >= GROUP_SIZE)
        sizes = list(zip(counts["right_sum"].to_pylist(), counts["right_count"].to_pylist(), strict=True))
        for k in range(1, GROUP_SIZE + 1) if sizes else ():
            scores = [comb(right, k) / comb(size, k) for right, size in sizes]
            yield Column(REPHRASINGS, f"CS({k})", [_scored(counts.append_column("score", [scores]))])


def _scored(rows: pa.Table) -> Scored:
    rows, asked = rows.sort_by("id"), hashlib.sha256()
    for name in (name for name in _ASKED if name in rows.column_names):
        asked.update("\0".join(rows[name].to_pylist()).encode())
    return Scored(asked.hexdigest(), rows["image_id"].combine_chunks(), 100 * rows["score"].to_numpy())
