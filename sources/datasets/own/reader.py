"""Reads the rows of a user's table into questions."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from compvqa.sources.datasets.vqa import soft_targets
from compvqa.sources.errors import UserError
from compvqa.sources.io.hub_tables import picture_id
from compvqa.sources.io.rows import table_records
from compvqa.sources.io.rows.cells import cell_text, id_text, is_blank, listed
from compvqa.sources.io.rows.columns import NoSuchColumn, either, required_roles
from compvqa.sources.io.rows.roles import ColumnSettings
from compvqa.sources.questions.answers import commonest
from compvqa.sources.questions.question import Question
from compvqa.sources.questions.same_answer import answer_key

_MOST_SKIPPED = 0.5
_HOW_TO_NAME = (
    "Name the columns with data.columns={image: NAME, question: NAME, answer: NAME}. "
    "If they have no names, give each one's position, counted from 0, as in {image: 0, question: 1, answer: 2}. "
    "`compvqa score table` takes them as --columns image=NAME question=NAME answer=NAME."
)


def read_own_table(columns: ColumnSettings, paths: Sequence[Path]) -> Iterator[Question]:
    return TableReader(columns)(paths)


@dataclass
class TableReader:
    """Reads the files of one split.

    Attributes:
        training: skip and count the rows that cannot be used. Otherwise such a row is an error.
        has_features: the images are known by id in feature files, so an id column goes before a file name's.
        renamed: for each file, the image cells that stand for another id.
        report: the columns that were used, and the rows that were skipped.
    """

    columns: ColumnSettings
    training: bool = False
    has_features: bool = False
    renamed: Sequence[Mapping[str, str]] = ()
    report: dict[str, Any] = field(default_factory=dict)

    func = staticmethod(read_own_table)  # its name is part of the cache key

    def __call__(self, paths: Sequence[Path]) -> Iterator[Question]:
        self.report |= {"skipped": 0, "first_skipped": None}
        number = 0
        for path, renamed in zip(paths, self.renamed or [{}] * len(paths), strict=True):
            for place, row in self._rows(path):
                number += 1
                try:
                    question = _question(row, place, number, needs_answer=self.training)
                except UserError as fault:
                    if not self.training:
                        raise
                    self.report["skipped"] += 1
                    self.report["first_skipped"] = self.report["first_skipped"] or str(fault)
                    continue
                question.image_id = renamed.get(question.image_id, question.image_id)
                yield question
        if self.report["skipped"] > _MOST_SKIPPED * number:
            raise UserError(
                f"{self.report['skipped']} of {number} training rows cannot be used. The first: "
                f"{self.report['first_skipped']} Are these the right columns: {self.report.get('columns')}?"
            )

    def _rows(self, path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
        names, required = self.columns.names(), self.columns.required()
        if self.has_features and not self.columns.image:
            names["image"] = tuple(sorted(names["image"], key=lambda name: name == "img_name"))
        answered = False
        try:
            for count, (place, record) in enumerate(table_records(path, names, required)):
                # Only the first row must have every column: a later one without is merely unusable.
                roles = required_roles(list(record), names, required * (not count), place)
                self.report["columns"] = roles | self.report.get("columns", {})
                self.report.setdefault("header", list(record))
                answered = answered or "answer" in roles
                yield place, {role: record[name] for role, name in roles.items()}
            if self.training and not answered and "header" in self.report:
                found = ", ".join(self.report["header"])
                raise NoSuchColumn(f"{path} has no column {either(names['answer'])}. It has: {found}.")
        except NoSuchColumn as error:
            raise UserError(f"{error} {_HOW_TO_NAME}") from error


def _question(row: dict[str, Any], place: str, number: int, needs_answer: bool) -> Question:
    if empty := [
        role for role in ("id", "image", "question") if is_blank(row.get(role, number if role == "id" else ""))
    ]:
        raise UserError(f"{place} has an empty {empty[0]}.")
    key = id_text(row["id"], place, "id") if "id" in row else str(number)
    image = picture_id(row["image"], place) if isinstance(row["image"], dict) else id_text(row["image"], place, "image")
    question = Question(
        key, image.strip().replace("\\", "/"), " ".join(cell_text(row["question"], place, "question").split())
    )
    cell = listed(row.get("answer"))
    given = (
        each.get("answer") if isinstance(each, dict) else each for each in (cell if isinstance(cell, list) else [cell])
    )
    question.answers = ["" if is_blank(each) else cell_text(each, place, "answer").strip() for each in given]
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for answer in question.answers:
        spellings[answer_key(answer)][answer] += 1
    if not any(question.answers):
        if needs_answer:
            raise UserError(f"{place} has no answer.")
        question.answers = []
        return question
    counts = Counter({commonest(each): each.total() for each in spellings.values()})
    question.targets, question.target_scores = list(counts), soft_targets(list(counts.values()))
    question.main_answer = max(filter(None, counts), key=counts.__getitem__)
    return question
