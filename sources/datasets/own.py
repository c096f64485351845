"""A user's own questions: a table of image, question and answer, in a file or in a Hugging Face data set."""

import ast
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from compvqa.sources.datasets.vqa import VqaStyle, VqaStyleSettings, add_answers
from compvqa.sources.errors import UserError
from compvqa.sources.io.hub_tables import embedded_photos, picture_id, table_files
from compvqa.sources.io.rows import table_rows
from compvqa.sources.questions.question import Question, text_field
from compvqa.sources.questions.table import QuestionTable
from compvqa.sources.settings import Settings, Text

_USUAL_NAMES = {
    "image": ("image", "image_path", "image_id", "img_id", "file_name"),
    "question": ("question", "sent"),
    "answer": ("answers", "answer"),
    "id": ("question_id", "id"),
}


class ColumnSettings(Settings):
    """Each role's column, where it does not have one of the usual names."""

    image: Text | None = None  # the column with a photo's path, an image id or an embedded picture
    question: Text | None = None  # the column with the question's text
    answer: Text | None = None  # the column with one answer, or with a list of several annotators' answers
    id: Text | None = None  # the column with the question's id; without one, the rows are numbered

    def names(self) -> dict[str, tuple[str, ...]]:
        return {role: (name,) if name else _USUAL_NAMES[role] for role, name in self.model_dump().items()}

    def required(self) -> list[str]:
        return [role for role, name in self.model_dump().items() if name or role in ("image", "question")]


def read_own_table(columns: ColumnSettings, paths: Sequence[Path]) -> Iterator[Question]:
    rows = (row for path in paths for row in table_rows(path, columns.names(), columns.required()))
    for number, (place, row) in enumerate(rows, 1):
        key = text_field(row, place, "id").strip() if "id" in row else str(number)
        image = picture_id(row["image"], place) if isinstance(row["image"], dict) else text_field(row, place, "image")
        question = Question(key, image.strip().replace("\\", "/"), " ".join(text_field(row, place, "question").split()))
        if not (key and question.image_id and question.text):
            raise UserError(f"{place} has an empty id, image or question.")
        answers = _listed(row.get("answer"))
        if isinstance(answers, list) and len(answers) > 1:
            add_answers(question, {"answers": answers}, place)
        elif answers not in (None, "", []):
            only = answers[0] if isinstance(answers, list) else answers
            answer = text_field(only if isinstance(only, dict) else {"answer": only}, place, "answer").strip()
            question.answers, question.targets, question.target_scores = [answer], [answer], [1.0]
            question.main_answer = answer
        yield question


def _listed(cell: Any) -> Any:
    """A CSV cell holds several answers as a JSON list, or as the Python list that pandas writes."""
    if isinstance(cell, str) and cell.startswith(('["', "['", "[{")):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, RecursionError, MemoryError):
                return parse(cell)
    return cell


class OwnTableSettings(VqaStyleSettings):
    columns: ColumnSettings = ColumnSettings()  # your table's column names, where they are not the usual ones


class OwnTables(VqaStyle):
    """Its splits are all named under `data.files`."""

    settings_type = OwnTableSettings
    command = "table"
    names_photos_by_path = True

    def read(self, paths: Sequence[Path]) -> Iterator[Question]:  # type: ignore[override]
        return read_own_table(self.settings.columns, paths)

    def default_root(self) -> Path:
        return Path()

    def named_files(self, name: str, key: str) -> list[Path]:
        return table_files(name, self.root, key)

    def open_table(self, split: str, paths: Sequence[Path]) -> QuestionTable:
        columns = self.settings.columns
        return self._converted(paths, partial(read_own_table, columns), columns=columns.model_dump())

    def photo_folders(self, files: Mapping[str, list[Path]]) -> list[Path]:
        tables = [path for split, paths in files.items() if split in self.data.files for path in paths]
        embedded = (embedded_photos(path, self.settings.columns.names()["image"], keyed_by_id=False) for path in tables)
        return [*super().photo_folders(files), *(path.parent for path in tables), *filter(None, embedded)]
