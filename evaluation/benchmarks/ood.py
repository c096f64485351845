"""GQA-OOD (Kervadec et al., 2021): accuracy on frequent and on rare answers."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Mapping
from typing import Any

from compvqa.evaluation.benchmarks.benchmark import Answered, Benchmark, Scores
from compvqa.evaluation.metrics.gqa import score_gqa
from compvqa.evaluation.metrics.scorer import add_file_arguments
from compvqa.evaluation.metrics.scores import UNAVAILABLE
from compvqa.sources.datasets.gqa import read_gqa
from compvqa.sources.io.predictions import read_predictions
from compvqa.sources.questions.question import Question
from compvqa.sources.settings import Settings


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


class OodSettings(Settings):
    ood: bool | None = None  # score GQA-OOD; null: if its files are there


class Ood(Benchmark):
    """GQA-OOD: head, tail and their gap."""

    name, settings_type, based_on = "ood", OodSettings, "testdev"
    files = {f"ood_{part}": [[f"ood_testdev_{part}.json"]] for part in ("head", "tail")}
    figures = ("head", "tail", "gap")

    @property
    def applies(self) -> bool:
        return self.data.data_set.style == "gqa"

    def score(self, answered: Answered) -> Scores:
        predictions = {**answered.predictions("ood_head"), **answered.predictions("ood_tail")}
        return score_ood(answered.questions("ood_head"), answered.questions("ood_tail"), predictions)

    @classmethod
    def add_arguments(cls, parser: ArgumentParser) -> None:
        add_file_arguments(parser, nargs=2, metavar=("HEAD", "TAIL"))

    @classmethod
    def score_files(cls, options: Namespace) -> Scores:
        head, tail = (read_gqa([path]) for path in options.truth)
        return score_ood(head, tail, read_predictions(options.predictions), options.partial)
