"""`compvqa score`: scores anyone's predictions from files. Imports no torch."""

from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

from compvqa.evaluation.benchmarks.ood import score_ood
from compvqa.evaluation.benchmarks.rephrasings import score_rephrasings
from compvqa.evaluation.benchmarks.sps.scores import Scorer, harmonic_mean, score_sps
from compvqa.evaluation.metrics.gqa import gqa_score, score_gqa
from compvqa.evaluation.metrics.vqa import score_vqa, vqa_score
from compvqa.sources.corpus.settings import PAPER_PAIRS
from compvqa.sources.datasets.gqa import read_choices, read_gqa
from compvqa.sources.datasets.vqa import is_vqa_file, read_vqa_truth
from compvqa.sources.errors import UserError
from compvqa.sources.io.predictions import read_predictions
from compvqa.sources.progress import progress


def score_files(options: Namespace) -> dict[str, Any]:
    if options.benchmark == "sps":
        return _score_pairs(options)
    predictions = read_predictions(options.predictions)
    if options.benchmark == "vqa":
        return score_vqa(read_vqa_truth(options.truth), predictions, rule=options.rule, partial=options.partial)
    if options.benchmark == "rephrasings":
        truth = read_vqa_truth(_with_question_file(options.truth))
        return score_rephrasings(truth, predictions, rule=options.rule, partial=options.partial)
    if options.benchmark == "ood":
        return score_ood(read_gqa(options.truth[:1]), read_gqa(options.truth[1:]), predictions, options.partial)
    if bool(options.attentions) != bool(options.scenes):
        raise UserError("Grounding needs both --attentions and --scenes.")
    grounding = None
    if options.attentions:
        from compvqa.evaluation.metrics.gqa_grounding import AttentionGrounding

        grounding = AttentionGrounding(options.attentions, options.scenes)
    choices = read_choices(options.choices) if options.choices else None
    questions = progress(read_gqa(options.truth), "scoring", unit=" questions", unit_scale=True)
    return score_gqa(questions, predictions, choices=choices, grounding=grounding, partial=options.partial)


def _score_pairs(options: Namespace) -> dict[str, Any]:
    if len(options.truth) != len(options.predictions) or len(options.truth) not in (2, 6):
        raise UserError(
            "Give --truth and --predictions two files each (A B), or six for word, visual entity and referent."
        )
    is_vqa = is_vqa_file(options.truth[0])
    score: Scorer = partial(vqa_score, rule=options.rule) if is_vqa else gqa_score
    truth = [read_vqa_truth([path]) if is_vqa else read_gqa([path]) for path in options.truth]
    predictions = [read_predictions(path) for path in options.predictions]
    pairs = [
        score_sps((truth[a], truth[a + 1]), (predictions[a], predictions[a + 1]), score, options.correct)
        for a in range(0, len(truth), 2)
    ]
    if len(pairs) == 1:
        return pairs[0]
    named = dict(zip(PAPER_PAIRS, pairs, strict=True))
    return harmonic_mean(named) | named


def _with_question_file(paths: list[Path]) -> list[Path]:
    """`rephrasing_of` is in the question file, which is looked for beside lone annotations."""
    name = paths[0].name.replace("v2_mscoco", "v2_OpenEnded_mscoco").replace("annotations", "questions")
    beside = paths[0].with_name(name)
    return [beside, *paths] if len(paths) == 1 and beside != paths[0] and beside.is_file() else paths
