"""Audits a run's hold-out, and counts the paper's hold-outs in a data root."""

from typing import Any

import numpy as np

from compvqa.callbacks.skills_concepts.concept_grounding import GroundingDraws
from compvqa.datamodules.vqa_datamodule import Training
from compvqa.preparation import Prepared
from compvqa.sources.corpus import held_out_rows
from compvqa.sources.corpus.inputs import find_inputs, open_table
from compvqa.sources.corpus.settings import CorpusSettings
from compvqa.sources.errors import UserError, some_of
from compvqa.sources.language.concept_words import singular
from compvqa.sources.progress import notice
from compvqa.sources.questions.holdout import MIN_TEST, MIN_TRAIN, PAPER_HOLDOUTS, HoldOutRule, leak_audit
from compvqa.sources.questions.mentions import Mentions


def audit_holdout(prepared: Prepared, schedule: Training) -> dict[str, Any]:
    """The leak audit. Grounding targets are those that the run draws from, or else those that it could."""
    holdout, mentions = prepared.corpus.holdout, Mentions(prepared.mined["concepts"])
    assert holdout is not None
    counts = np.bincount(mentions.concept[mentions.present], minlength=len(mentions.concepts)).tolist()
    available = dict(zip(mentions.concepts, counts, strict=True))
    for draws in schedule.auxiliary_draws.values():
        if isinstance(draws, GroundingDraws):
            available = draws.targets_per_concept()
    targets = {
        concept: sum(count for name, count in available.items() if singular(name) == concept)
        for concept in holdout.rule.concepts
    }
    if unreachable := [concept for concept, count in targets.items() if not count]:
        raise UserError(
            f"The held-out concept {some_of(unreachable, 10)} has no grounding target in the training questions, "
            "so nothing could teach it. Check its spelling, or take it out of data.holdout."
        )
    audit = leak_audit(holdout, prepared.corpus.train, targets)
    notice(
        f"Hold-out {audit['holdout']}: {audit['held_out']} training questions lose their labels, and novel has "
        f"{audit['novel']}. Of the labelled ones, {audit['labelled_mentions']} still mention a held-out concept "
        f"and {audit['labelled_answers']} have one as an answer."
    )
    if audit["held_out"] < MIN_TRAIN or audit["novel"] < MIN_TEST:
        notice(f"Warning: that is below the paper's minimum of {MIN_TRAIN} training and {MIN_TEST} test questions.")
    return audit


def holdout_sizes(settings: CorpusSettings) -> list[list[Any]]:
    """A header, then each hold-out's questions in train and in novel. No features are needed."""
    inputs = find_inputs(settings, [], [settings.train, "val"], can_extract=False)
    inputs.require(settings.name, ("questions", "manual"))
    tables = {split: open_table(settings, split, paths) for split, paths in inputs.questions.items()}
    rows: list[list[Any]] = [["data.holdout", "train", "novel"]]
    for name in dict.fromkeys([*PAPER_HOLDOUTS, *filter(None, [settings.holdout])]):
        rule = HoldOutRule.parse(name, settings.concept_groups, settings.author_labels)
        found = (held_out_rows(settings, rule, inputs.questions[s], table, s == "val") for s, table in tables.items())
        rows.append([name, *map(len, found)])
    return rows
