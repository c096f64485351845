"""Writes pairs under the released file names, with a page of examples."""

from collections.abc import Sequence
from html import escape
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import numpy as np

from compvqa.sources.atomic import write_json, write_text
from compvqa.sources.datasets.layouts import LAYOUTS, REDRAWN_PHOTOS
from compvqa.sources.errors import UserError
from compvqa.sources.io.predictions import vqa_id
from compvqa.sources.questions.question import Question

_EXAMPLES = 50
_PAGE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><title>{title}</title>
<style>body{{font:16px sans-serif;margin:2em}}td,th{{padding:.4em .8em;text-align:left;border-bottom:1px solid #ddd}}
table{{border-collapse:collapse}}img{{max-width:320px;display:block}}</style>
<h1>{title}</h1><p>{shown} of {count} pairs, drawn at random.</p>
<table><tr><th>id<th>before (A)<th>after (B)<th>answer
{rows}
</table></html>
"""


class Pair(NamedTuple):
    a: Question
    b: Question  # with A's id and answer


def write_pairs(pairs: Sequence[Pair], kind: str, data_set: str, folder: Path) -> Path:
    """Returns the page of examples."""
    if not pairs:
        raise UserError(f"No question allows a {kind} substitution, so nothing was written.")
    for side, questions in zip("ab", zip(*pairs, strict=True), strict=True):
        paths = [folder / name for name in LAYOUTS[data_set].alternatives(f"sps_{kind}_{side}")[0]]
        if data_set == "gqa":
            write_json(paths[0], {question.id: _gqa_record(question) for question in questions}, None)
        else:
            write_json(paths[0], {"questions": [{**_vqa_ids(q), "question": q.text} for q in questions]}, None)
            write_json(paths[1], {"annotations": [_vqa_annotation(question) for question in questions]}, None)
    shown = [pairs[index] for index in np.random.default_rng(0).permutation(len(pairs))[:_EXAMPLES]]
    page = folder / f"sps-{kind}-examples.html"
    rows = "\n".join(_row(pair) for pair in shown)
    write_text(page, _PAGE.format(title=f"{kind} substitutions", shown=len(shown), count=len(pairs), rows=rows))
    return page


def _gqa_record(question: Question) -> dict[str, Any]:
    record: dict[str, Any] = {"imageId": question.image_id, "question": question.text, "answer": question.main_answer}
    if question.structural:
        record["types"] = {name: getattr(question, name) for name in ("structural", "semantic", "detailed")}
    return {**record, "isBalanced": question.balanced, "groups": {"global": question.group}}


def _vqa_ids(question: Question) -> dict[str, Any]:
    return {"question_id": vqa_id(question.id), "image_id": vqa_id(question.image_id)}


def _vqa_annotation(question: Question) -> dict[str, Any]:
    answers = [{"answer": answer, "answer_id": number} for number, answer in enumerate(question.answers, 1)]
    types = {"question_type": question.question_type, "answer_type": question.answer_type}
    return {**_vqa_ids(question), **types, "multiple_choice_answer": question.main_answer, "answers": answers}


def _row(pair: Pair) -> str:
    before, after = (escape(question.text) for question in pair)
    if pair.a.image_id != pair.b.image_id:
        before += f'<img alt="original" src="{REDRAWN_PHOTOS}/{quote(pair.a.image_id)}.jpg">'
        after += f'<img alt="redrawn" src="{REDRAWN_PHOTOS}/{quote(pair.b.image_id)}_hl.jpg">'
    return f"<tr><td>{escape(pair.a.id)}<td>{before}<td>{after}<td>{escape(pair.a.main_answer or '')}"
