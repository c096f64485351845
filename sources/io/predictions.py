"""Reads predictions in any of the usual result formats."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from compvqa.sources.atomic import write_json
from compvqa.sources.errors import UserError
from compvqa.sources.io.json_records import json_records
from compvqa.sources.io.rows import file_kind, table_rows
from compvqa.sources.questions.question import text_field

_COLUMNS = {"id": ("questionId", "id"), "prediction": ("prediction", "answer")}


def read_predictions(path: Path) -> dict[str, str]:
    """Question id to answer, from GQA's or VQA's result format, a table of the same, or an `{id: answer}` object."""
    predictions: dict[str, str] = {}
    for place, row in _rows(path):
        identifier = text_field(row, place, "id").strip()
        if identifier in predictions:
            raise UserError(f"{place}: question {identifier} is predicted twice. Keep one prediction.")
        predictions[identifier] = text_field(row, place, "prediction")
    return predictions


def _rows(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    if file_kind(path) != "json" or next(json_records(path), [None])[0] is None:
        yield from table_rows(path, _COLUMNS, list(_COLUMNS))
        return
    for key, value in json_records(path):
        if isinstance(value, dict) and "prediction" not in value:
            raise UserError(f"{path}, key '{key}' is not a prediction. Are truth and predictions swapped?")
        yield (
            f"{path}, key '{key}'",
            {"id": key, "prediction": value["prediction"] if isinstance(value, dict) else value},
        )


def write_predictions(path: Path, predictions: Mapping[str, str]) -> None:
    """For a data set with no result format of its own."""
    write_json(path, [{"id": key, "prediction": answer} for key, answer in predictions.items()], None)
