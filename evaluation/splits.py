"""Scores a model's answers to the splits of a corpus."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import compress
from typing import Any

import numpy as np

from compvqa.evaluation.benchmarks.ood import score_ood
from compvqa.evaluation.benchmarks.rephrasings import score_rephrasings
from compvqa.evaluation.benchmarks.sps.scores import Scorer, harmonic_mean, score_sps
from compvqa.evaluation.metrics.gqa import gqa_score, score_gqa
from compvqa.evaluation.metrics.scores import UNAVAILABLE
from compvqa.evaluation.metrics.vqa import score_vqa, vqa_score
from compvqa.sources.corpus import Corpus
from compvqa.sources.datasets.gqa import read_choices
from compvqa.sources.io.files import find_file
from compvqa.sources.questions.question import Question


def question_scorer(corpus: Corpus) -> Scorer:
    return gqa_score if corpus.settings.name == "gqa" else partial(vqa_score, rule=corpus.settings.scoring_rule)


def by_id(corpus: Corpus, split: str, answers: Sequence[str]) -> dict[str, str]:
    return dict(zip(corpus.tables[split].stream("id"), answers, strict=True))


def score_split(corpus: Corpus, split: str, answers: Sequence[str], rows: np.ndarray | None = None) -> dict[str, Any]:
    """The data set's official metrics, on the whole split or on the given rows of it."""
    table = corpus.tables[split]
    if table.artefact.report["unlabelled"]:
        return {"accuracy": UNAVAILABLE, "count": len(table)}
    predictions, questions = by_id(corpus, split, answers), table.questions()
    if rows is not None:
        questions = compress(questions, np.isin(np.arange(len(table)), rows))
    if corpus.settings.name != "gqa":
        return score_vqa(questions, predictions, rule=corpus.settings.scoring_rule)
    choices = find_file(corpus.root, f"{split.removesuffix('_all')}_choices.json")
    if split == "val" and corpus.settings.set_aside:
        choices = find_file(corpus.root, "train_choices.json")
    return score_gqa(questions, predictions, choices=read_choices([choices]) if choices else None)


def score_all(corpus: Corpus, answers: Mapping[str, Sequence[str]]) -> dict[str, dict[str, Any]]:
    """One entry per evaluated split, one for the held-out part of val, and one per benchmark."""
    metrics = {split: score_split(corpus, split, answers[split]) for split in corpus.settings.evaluate}
    if corpus.holdout and "val" in answers:
        novel = score_split(corpus, "val", answers["val"], corpus.holdout.novel_rows)
        metrics["novel"] = {**novel, "holdout": corpus.holdout.rule.name}
    return metrics | _score_benchmarks(corpus, answers)


def _score_benchmarks(corpus: Corpus, answers: Mapping[str, Sequence[str]]) -> dict[str, dict[str, Any]]:
    def truth(split: str) -> Iterator[Question]:
        return corpus.tables[split].questions()

    def predicted(split: str) -> dict[str, str]:
        return by_id(corpus, split, answers[split])

    settings, pairs = corpus.settings, {}
    for kind in settings.sps or ():
        a, b = f"sps_{kind}_a", f"sps_{kind}_b"
        sides = (truth(a), truth(b)), (predicted(a), predicted(b))
        pairs[kind] = score_sps(*sides, question_scorer(corpus), settings.sps_correct)
    metrics = {f"sps_{kind}": scores for kind, scores in pairs.items()}
    if pairs or corpus.awaiting_features:
        metrics["sps"] = harmonic_mean(pairs)
    if settings.ood:
        metrics["ood"] = score_ood(truth("ood_head"), truth("ood_tail"), predicted("ood_head") | predicted("ood_tail"))
    if settings.rephrasings:
        name = "rephrasings"
        metrics[name] = score_rephrasings(truth(name), predicted(name), rule=settings.scoring_rule)
    return metrics
