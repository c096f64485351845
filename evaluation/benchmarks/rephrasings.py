"""VQA-Rephrasings (Shah et al., 2019): accuracy on originals and on rephrasings, and consensus CS(k)."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from math import comb
from typing import Any

from compvqa.evaluation.metrics.scores import Matching, Mean
from compvqa.evaluation.metrics.vqa import vqa_score
from compvqa.sources.errors import UserError
from compvqa.sources.questions.question import Question
from compvqa.sources.questions.vqa_text import Rule

GROUP_SIZE = 4


def score_rephrasings(
    questions: Iterable[Question], predictions: Mapping[str, str], *, rule: Rule = "official", partial: bool = False
) -> dict[str, Any]:
    """CS(k) is the share of a group's k-subsets that are wholly right, where right is a score above 0.

    As in the reference code, groups of fewer than four are left out of CS.
    """
    means = {name: Mean() for name in ("accuracy", "ori", "rep", "cs1", "cs2", "cs3", "cs4")}
    groups: dict[str, list[bool]] = defaultdict(list)
    matching = Matching(predictions, partial)
    for question, prediction in matching.pairs(questions):
        score = vqa_score(question, prediction, rule)
        means["accuracy"].add(score)
        means["rep" if question.rephrasing_of else "ori"].add(score)
        groups[question.rephrasing_of or question.id].append(score > 0)
    if not means["rep"].count:
        raise UserError(
            "No scored question has `rephrasing_of`. The truth needs the question file beside the annotations."
        )
    whole = [group for group in groups.values() if len(group) >= GROUP_SIZE]
    for group in whole:
        for k in range(1, GROUP_SIZE + 1):
            means[f"cs{k}"].add(comb(sum(group), k) / comb(len(group), k))
    counts = {"groups": len(whole), "incomplete_groups": len(groups) - len(whole), "rule": rule}
    return {**{name: mean.percent() for name, mean in means.items()}, **matching.report(), **counts}
