"""Finds the question of a prediction that has no question id, and checks it by what else the row says."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from compvqa.sources.errors import UserError
from compvqa.sources.io.rows.cells import is_blank, listed
from compvqa.sources.questions.question import Question, image_key
from compvqa.sources.questions.same_answer import answer_key

_NEARLY_ALL = 0.95  # no model gets as many right, and a copy of the truth may differ in a few


class Row(NamedTuple):
    """A prediction's row, with the question and the truth that it repeats, if it does."""

    place: str
    key: str
    asked: Any
    truth: Any


def is_the_truth(cells: Mapping[str, Any], questions: Sequence[Question]) -> bool:
    """Whether a column, by question id, repeats the true answers."""
    matches = [_is_an_answer_to(cells[question.id], question) for question in questions if question.id in cells]
    return bool(matches) and sum(matches) >= _NEARLY_ALL * len(matches)


def pair_by_position(rows: Sequence[Row], questions: Sequence[Question], column: str, named: bool) -> list[str]:
    """The column holds ids, or positions from 0 or 1. Whichever agrees with every row is taken.

    Args:
        named: the user said that the column holds ids, so they need no proof.
    """
    ways = [{question.id: question for question in questions}]
    ways += [{str(number): question for number, question in enumerate(questions, first)} for first in (0, 1)]
    faults = []
    for way in (way for way in ways if all(row.key in way for row in rows)):
        verdicts = [_agrees(row, way[row.key]) for row in rows]
        if all(verdicts) or (way is ways[0] and False not in verdicts and (named or not _count_rows(rows))):
            return [way[row.key].id for row in rows]
        row = rows[verdicts.index(False if False in verdicts else None)]
        faults.append((False in verdicts, row, way[row.key]))
    if not faults:
        raise UserError(
            f"{rows[0].place}: '{column}' holds neither the truth's ids nor positions among its {len(questions)} "
            "questions. Are the predictions for another split? Otherwise name the ids with --id-column."
        )
    differs, row, question = faults[0]
    if not differs:
        raise UserError(
            f"{row.place} has no question id, and no question or true answer to confirm that '{column}' is its "
            "position in the truth. If a column holds the ids, name it with --id-column."
        )
    raise UserError(
        f"{row.place} has no question id, and does not fit the question that '{column}' points to: {question.id}, "
        f"{question.text!r}, with the answer {question.main_answer!r}. Give the truth in the order that the tool read."
    )


def pair_by_image(rows: Sequence[Row], questions: Sequence[Question]) -> list[str]:
    """As VizWiz does, where each photo has one question. Otherwise the row must repeat its question."""
    whole, by_name = defaultdict(list), defaultdict(list)
    for question in questions:
        whole[question.image_id].append(question)
        by_name[image_key(PurePosixPath(question.image_id).stem)].append(question)
    ids = []
    for row in rows:
        found = whole.get(row.key) or by_name.get(image_key(PurePosixPath(row.key).stem), [])
        fitting = [question for question in found if _agrees(row._replace(truth=None), question) is not False]
        if len(fitting) > 1 or (found and not fitting):
            raise UserError(
                f"{row.place} has no question id, and fits {len(fitting)} of the {len(found)} questions about "
                f"{row.key}. Add the question ids, and name them with --id-column."
            )
        ids.append(fitting[0].id if fitting else f"about {row.key}")
    return ids


def _count_rows(rows: Sequence[Row]) -> bool:
    return all(row.key.isdecimal() and int(row.key) <= len(rows) for row in rows)


def _agrees(row: Row, question: Question) -> bool | None:
    """None if the row gives nothing to compare."""
    checks = []
    if isinstance(row.asked, str) and row.asked and question.text:
        checks.append(_letters(question.text) in _letters(row.asked))
    if not is_blank(row.truth) and row.truth != "answer":  # lmms-eval's stand-in where a task has no such field
        checks.append(_is_an_answer_to(row.truth, question))
    return all(checks) if checks else None


def _letters(text: str) -> str:
    return "".join(filter(str.isalnum, text.casefold()))


def _is_an_answer_to(cell: Any, question: Question) -> bool:
    cell = listed(cell)
    given = [
        each.get("answer") if isinstance(each, dict) else each for each in (cell if isinstance(cell, list) else [cell])
    ]
    truths = {answer_key(answer) for answer in (*question.answers, question.main_answer or "")}
    return any(answer_key(str(each)) in truths for each in given)
