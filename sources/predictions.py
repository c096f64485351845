"""Reads and writes predictions in the data sets' official result formats."""

from collections.abc import Mapping
from pathlib import Path

from compvqa.sources.atomic import write_json
from compvqa.sources.errors import UserError
from compvqa.sources.json_records import json_records
from compvqa.sources.questions import question_id, text_field


def read_predictions(path: Path) -> dict[str, str]:
    """Question id to answer, from GQA's or VQA's result format, or from a plain `{id: answer}` object."""
    predictions: dict[str, str] = {}
    for row, (key, record) in enumerate(json_records(path), 1):
        place = f"{path}, row {row}"
        if not isinstance(record, dict):
            if key is None:
                raise UserError(f"{place}: expected an object with an id and a prediction.")
            record = {"prediction": record}
        identifier = question_id(record, place) if key is None else key
        if identifier in predictions:
            raise UserError(f"{place}: question {identifier} is predicted twice. Keep one prediction.")
        if "prediction" not in record and ("imageId" in record and "question" in record):
            raise UserError(f"{place} is a question, not a prediction. Are truth and predictions swapped?")
        names = ("prediction",) if "prediction" in record else ("answer", "prediction")
        predictions[identifier] = text_field(record, place, *names)
    return predictions


def write_gqa_predictions(path: Path, predictions: Mapping[str, str]) -> None:
    write_json(path, [{"questionId": key, "prediction": answer} for key, answer in predictions.items()], None)


def write_vqa_predictions(path: Path, predictions: Mapping[str, str]) -> None:
    def official_id(key: str) -> int | str:
        return int(key) if key.isdecimal() and str(int(key)) == key else key

    rows = [{"question_id": official_id(key), "answer": answer} for key, answer in predictions.items()]
    write_json(path, rows, None)
