"""GQA-OOD (Kervadec et al., 2021): accuracy on frequent and on rare answers."""

from collections.abc import Iterable, Mapping
from typing import Any

from compvqa.evaluation.metrics.gqa import score_gqa
from compvqa.evaluation.metrics.scores import UNAVAILABLE
from compvqa.sources.questions.question import Question


def score_ood(
    head: Iterable[Question], tail: Iterable[Question], predictions: Mapping[str, str], partial: bool = False
) -> dict[str, Any]:
    """`gap` is head less tail, in points; `relative_gap` is that in percent of the tail's accuracy."""
    common, rare = (score_gqa(part, predictions, partial=partial) for part in (head, tail))
    count, gap = common["count"] + rare["count"], common["accuracy"] - rare["accuracy"]
    return {
        "accuracy": (common["accuracy"] * common["count"] + rare["accuracy"] * rare["count"]) / count,
        "head": common["accuracy"],
        "tail": rare["accuracy"],
        "gap": gap,
        "relative_gap": 100 * gap / rare["accuracy"] if rare["accuracy"] else UNAVAILABLE,
        "count": count,
        "missing": common["missing"] + rare["missing"],
    }
