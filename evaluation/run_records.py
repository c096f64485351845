"""A finished run as a comparison sees it: per-question scores for each column of the table."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from compvqa.evaluation.sps import CREDIT
from compvqa.sources.cache import digest


@dataclass(frozen=True)
class Scored:
    """One column of one run, ordered by question id. Scores are in percent."""

    questions: str  # a digest of what was asked, and of its answers
    images: np.ndarray
    scores: np.ndarray


@dataclass(frozen=True)
class FinishedRun:
    path: Path
    variant: str
    seed: int
    holdout: str | None
    manifest: Mapping[str, Any]
    metrics: Mapping[str, Mapping[str, Any]]

    def columns(self) -> dict[str, Scored]:
        """With a hold-out, `novel` under its name; otherwise each split's accuracy and each pair's consistency."""
        if self.holdout:
            return {self.holdout: self._accuracy("novel")} if "novel" in self.metrics else {}
        found = {}
        for name, scores in self.metrics.items():
            if "cons" in scores:
                found[f"{name.removeprefix('sps_')} cons"] = self._consistency(name)
            elif isinstance(scores["accuracy"], float) and (self.path / "records" / f"{name}.parquet").exists():
                found[name] = self._accuracy(name)
        return found

    def log(self) -> list[dict[str, float]]:
        path = self.path / "log.jsonl"
        return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []

    def _records(self, split: str) -> list[dict[str, Any]]:
        columns = ["id", "image_id", "text", "truth", "score", "balanced"]
        return pq.read_table(self.path / "records" / f"{split}.parquet", columns=columns).to_pylist()

    def _accuracy(self, split: str) -> Scored:
        return _scored([row for row in self._records(split) if row["balanced"]])

    def _consistency(self, name: str) -> Scored:
        a, b, method = self._records(f"{name}_a"), self._records(f"{name}_b"), self.metrics[name]
        if method["paired_by"] == "id":
            a, b = (sorted(side, key=lambda row: row["id"]) for side in (a, b))
        credit = CREDIT[method["correct"]]
        pairs = zip(a, b, strict=True)
        return _scored([{**x, "text": y["text"], "score": credit(min(x["score"], y["score"]))} for x, y in pairs])


def _scored(rows: list[dict[str, Any]]) -> Scored:
    rows = sorted(rows, key=lambda row: row["id"])
    asked = digest([[row[name] for name in ("id", "image_id", "text", "truth")] for row in rows])
    return Scored(
        asked, np.array([row["image_id"] for row in rows]), 100 * np.array([row["score"] for row in rows], float)
    )
