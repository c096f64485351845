"""Scores a model's answers to the splits of a corpus."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import compress
from typing import Any

import numpy as np

from compvqa.evaluation.gqa import gqa_score, score_gqa
from compvqa.evaluation.scores import UNAVAILABLE
from compvqa.evaluation.sps import Scorer, score_sps
from compvqa.evaluation.vqa import score_vqa, vqa_score
from compvqa.sources.corpus import Corpus
from compvqa.sources.files import find_file
from compvqa.sources.gqa import read_choices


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
    return score_gqa(questions, predictions, choices=read_choices([choices]) if choices else None)


def score_all(corpus: Corpus, answers: Mapping[str, Sequence[str]]) -> dict[str, dict[str, Any]]:
    """One entry per evaluated split, one for the held-out part of val, and one per substitution pair."""
    metrics = {split: score_split(corpus, split, answers[split]) for split in corpus.settings.evaluate}
    if corpus.holdout and "val" in answers:
        novel = score_split(corpus, "val", answers["val"], corpus.holdout.novel_rows)
        metrics["novel"] = {**novel, "holdout": corpus.holdout.rule.name}
    for kind in corpus.settings.sps:
        a, b = f"sps_{kind}_a", f"sps_{kind}_b"
        truth = corpus.tables[a].questions(), corpus.tables[b].questions()
        predictions = by_id(corpus, a, answers[a]), by_id(corpus, b, answers[b])
        metrics[f"sps_{kind}"] = score_sps(truth, predictions, question_scorer(corpus))
    return metrics
