"""`compvqa score`: scores anyone's predictions from files. Imports no torch."""

from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from compvqa.evaluation.gqa import gqa_score, score_gqa
from compvqa.evaluation.sps import Scorer, score_sps
from compvqa.evaluation.vqa import score_vqa, vqa_score
from compvqa.sources.errors import UserError
from compvqa.sources.gqa import read_choices, read_gqa
from compvqa.sources.predictions import read_predictions
from compvqa.sources.progress import progress
from compvqa.sources.questions import Question
from compvqa.sources.vqa import is_vqa_file, read_vqa_truth


def score_files(options: Namespace) -> dict[str, Any]:
    if options.benchmark == "sps":
        return _score_pair(options)
    predictions = read_predictions(options.predictions)
    if options.benchmark == "vqa":
        return score_vqa(read_vqa_truth(options.truth), predictions, rule=options.rule, partial=options.partial)
    if bool(options.attentions) != bool(options.scenes):
        raise UserError("Grounding needs both --attentions and --scenes.")
    grounding = None
    if options.attentions:
        from compvqa.evaluation.gqa_grounding import AttentionGrounding

        grounding = AttentionGrounding(options.attentions, options.scenes)
    choices = read_choices(options.choices) if options.choices else None
    questions = progress(read_gqa(options.truth), "scoring", unit=" questions", unit_scale=True)
    return score_gqa(questions, predictions, choices=choices, grounding=grounding, partial=options.partial)


def _score_pair(options: Namespace) -> dict[str, Any]:
    is_vqa = is_vqa_file(options.truth[0])

    def read(path: Path) -> Iterator[Question]:
        return read_vqa_truth([path]) if is_vqa else read_gqa([path])

    score: Scorer = partial(vqa_score, rule=options.rule) if is_vqa else gqa_score
    (truth_a, truth_b), (predictions_a, predictions_b) = options.truth, options.predictions
    predictions = read_predictions(predictions_a), read_predictions(predictions_b)
    return score_sps((read(truth_a), read(truth_b)), predictions, score)
