"""Scores a model's answers to the splits of a corpus."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from compvqa.evaluation.gqa import gqa_score, score_gqa
from compvqa.evaluation.scores import UNAVAILABLE
from compvqa.evaluation.sps import Scorer, score_sps
from compvqa.evaluation.vqa import Rule, score_vqa, vqa_score
from compvqa.sources.corpus import Corpus
from compvqa.sources.files import find_file
from compvqa.sources.gqa import read_choices


def question_scorer(corpus: Corpus, rule: Rule) -> Scorer:
    return gqa_score if corpus.settings.name == "gqa" else partial(vqa_score, rule=rule)


def by_id(corpus: Corpus, split: str, answers: Sequence[str]) -> dict[str, str]:
    return dict(zip(corpus.tables[split].stream("id"), answers, strict=True))


def score_split(corpus: Corpus, split: str, answers: Sequence[str], rule: Rule) -> dict[str, Any]:
    table = corpus.tables[split]
    if table.artefact.report["unlabelled"]:
        return {"accuracy": UNAVAILABLE, "count": len(table)}
    predictions = by_id(corpus, split, answers)
    if corpus.settings.name != "gqa":
        return score_vqa(table.questions(), predictions, rule=rule)
    choices = find_file(corpus.root, f"{split.removesuffix('_all')}_choices.json")
    return score_gqa(table.questions(), predictions, choices=read_choices([choices]) if choices else None)


def score_all(corpus: Corpus, answers: Mapping[str, Sequence[str]], rule: Rule) -> dict[str, dict[str, Any]]:
    """One entry per evaluated split, and one per substitution pair."""
    metrics = {split: score_split(corpus, split, answers[split], rule) for split in corpus.settings.evaluate}
    for kind in corpus.settings.sps:
        a, b = f"sps_{kind}_a", f"sps_{kind}_b"
        truth = corpus.tables[a].questions(), corpus.tables[b].questions()
        predictions = by_id(corpus, a, answers[a]), by_id(corpus, b, answers[b])
        metrics[f"sps_{kind}"] = score_sps(truth, predictions, question_scorer(corpus, rule))
    return metrics
