"""A user's own questions: a table of image, question and answer, in a file or in a Hugging Face data set."""

import ast
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from hashlib import blake2b
from pathlib import Path
from typing import Any

from compvqa.sources.cache import build_once
from compvqa.sources.datasets.vqa import add_answers
from compvqa.sources.errors import UserError, first_line
from compvqa.sources.fingerprints import model_fingerprint, verified_sha256
from compvqa.sources.io.files import locate
from compvqa.sources.io.rows import file_kind, table_rows
from compvqa.sources.progress import progress
from compvqa.sources.questions.question import Question, text_field
from compvqa.sources.settings import Settings, Text

_USUAL_NAMES = {
    "image": ("image", "image_path", "image_id", "img_id", "file_name"),
    "question": ("question", "sent"),
    "answer": ("answers", "answer"),
    "id": ("question_id", "id"),
}


class ColumnSettings(Settings):
    """Each role's column, where it does not have one of the usual names."""

    image: Text | None = None  # a path, an id, or an embedded picture
    question: Text | None = None
    answer: Text | None = None  # one answer, or a list of several annotators'
    id: Text | None = None

    def names(self) -> dict[str, tuple[str, ...]]:
        return {role: (name,) if name else _USUAL_NAMES[role] for role, name in self.model_dump().items()}

    def required(self) -> list[str]:
        return [role for role, name in self.model_dump().items() if name or role in ("image", "question")]


def read_own_table(columns: ColumnSettings, paths: Sequence[Path]) -> Iterator[Question]:
    rows = (row for path in paths for row in table_rows(path, columns.names(), columns.required()))
    for number, (place, row) in enumerate(rows, 1):
        key = text_field(row, place, "id").strip() if "id" in row else str(number)
        image = _picture_id(row["image"], place) if isinstance(row["image"], dict) else text_field(row, place, "image")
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


def _picture_id(cell: dict[str, Any], place: str) -> str:
    if not cell.get("bytes"):
        return text_field(cell, place, "path")
    return blake2b(cell["bytes"], digest_size=10).hexdigest()


def table_files(name: str, root: Path, key: str) -> list[Path]:
    """A file, a folder of Parquet files or from `save_to_disk`, or `hf:OWNER/NAME[:CONFIG]:SPLIT` from the hub."""
    path = None if name.startswith("hf:") else locate(name, root, key)
    if path and path.is_file():
        return [path]
    if path and (shards := sorted(path.glob("*.parquet"))):
        return shards

    def export(folder: Path) -> dict[str, Any]:
        import datasets

        try:
            if path:
                dataset = datasets.Dataset.load_from_disk(str(path))
            else:
                _, repository, *config, split = name.split(":")
                dataset = datasets.load_dataset(repository, *config, split=split)
        except (OSError, RuntimeError, ValueError) as error:
            raise UserError(
                f"{key}: cannot load '{name}' ({first_line(error)}). Name one split, as in hf:OWNER/NAME:CONFIG:SPLIT."
            ) from error
        dataset.to_parquet(folder / "table.parquet")
        return {"rows": len(dataset)}

    source = {"source": model_fingerprint(str(path)) if path else name}
    return [build_once("hub_tables", source, export).folder / "table.parquet"]


def embedded_photos(path: Path, image_columns: Sequence[str], keyed_by_id: bool) -> Path | None:
    """A folder with a Parquet table's embedded pictures, named as the questions refer to them."""
    if file_kind(path) != "parquet":
        return None
    columns = {"image": image_columns, "id": ("id", "image_id")}

    def unpack(folder: Path) -> dict[str, Any]:
        rows = table_rows(path, columns, ["image", "id"] if keyed_by_id else ["image"])
        for place, row in progress(rows, f"unpacking {path.name}", unit=" rows"):
            if not isinstance(row["image"], dict):
                break
            name = text_field(row, place, "id") if keyed_by_id else _picture_id(row["image"], place)
            if row["image"].get("bytes"):
                if Path(name).name != name:
                    raise UserError(f"{place}: the id '{name}' is not a plain name.")
                (folder / f"{name}.jpg").write_bytes(row["image"]["bytes"])  # decoding goes by content
        return {}

    key = {"file": verified_sha256(path), "columns": list(image_columns), "keyed_by_id": keyed_by_id}
    return build_once("embedded_photos", key, unpack).folder
