"""Reads predictions as the official formats and other tools write them, and pairs them with their questions."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any

from compvqa.sources.atomic import write_json
from compvqa.sources.errors import UserError, some_of
from compvqa.sources.io.json_records import is_json_object, json_records, wrapped_lists
from compvqa.sources.io.rows import file_kind, table_records
from compvqa.sources.io.rows.cells import cell_text, id_text
from compvqa.sources.io.rows.columns import NoSuchColumn, Record, plain, required_roles, roles_in
from compvqa.sources.io.rows.pairing import Row, is_the_truth, pair_by_image, pair_by_position
from compvqa.sources.questions.question import Question

_IDS, _POSITIONS, _IMAGES = ("questionId", "id"), ("doc_id", "index"), ("image", "image_id", "image_path")
_CERTAIN = ("prediction", "filtered_resps", "pred", "predicted_answer", "pred_answer", "model_answer", "predictions")
_LIKELY = ("result", "text", "response", "output")
_DOUBTFUL = "answer"  # the prediction in VQA's format, and the truth in other tools'
_ASKED, _TRUTHS = ("question", "query", "prompt", "input"), ("target", "answer")
_NO_ANSWERS = ("score", "confidence", "probability", "logprob", *_IDS, *_POSITIONS, *_IMAGES)
_SAMPLE, _MOST_WITHOUT_IDS = 1000, 1_000_000  # rows

Truth = Callable[[], Iterable[Question]]


def read_predictions(path: Path) -> dict[str, str]:
    """Question id to answer, from GQA's or VQA's result format, a table of the same, or an `{id: answer}` object."""
    return PredictionFile(path).read()


@dataclass
class PredictionFile:
    """A file of predictions from any tool.

    Attributes:
        truth: gives the questions. They are read only to pair rows that have no id, or to tell a column from the truth.
        prediction_column, id_column: as the user named them.
        notes: what was assumed in reading it.
    """

    path: Path
    truth: Truth | None = None
    prediction_column: str | None = None
    id_column: str | None = None
    notes: list[str] = field(default_factory=list)

    def read(self) -> dict[str, str]:
        """Question id to answer."""
        try:
            records = self._records()
            head = list(islice(records, _SAMPLE))
            if not head:
                raise UserError(f"{self.path} holds no predictions. Is it another split's file, or an empty one?")
            header = list(dict.fromkeys(name for _, record in head for name in record))
            keyed = self._with_ids(chain(head, records), header)
            sample = list(islice(keyed, _SAMPLE))
            column, predictions = self._prediction_column({key: record for key, _, record in sample}, header), {}
            for key, place, record in chain(sample, keyed):
                if key in predictions:
                    raise UserError(f"{place}: question {key} is predicted twice. Keep one prediction.")
                predictions[key] = _answer(_cell(record, column, place), place, column)
        except NoSuchColumn as error:
            raise UserError(f"{error} Name the columns with --id-column and --prediction-column.") from error
        return predictions

    @cached_property
    def questions(self) -> list[Question]:
        return list(self.truth()) if self.truth else []

    def _records(self) -> Iterator[Record]:
        columns = {
            "id": (self.id_column,) if self.id_column else (*_IDS, *_POSITIONS, *_IMAGES),
            "prediction": (self.prediction_column,) if self.prediction_column else (*_CERTAIN, _DOUBTFUL, *_LIKELY),
        }
        if _maps_ids_to_answers(self.path):
            for key, value in json_records(self.path):
                yield f"{self.path}, key '{key}'", {columns["id"][0]: key, columns["prediction"][0]: value}
            return
        for place, record in table_records(self.path, columns, list(columns)):
            row = record.get("doc")  # lmms-eval once kept the data set's own row
            own = (
                {name: row[name] for name in (*_IDS, "question_id", self.id_column or "") if name in row}
                if isinstance(row, dict)
                else {}
            )
            yield place, own | record

    def _column(self, header: Sequence[str], names: Sequence[str]) -> str | None:
        return roles_in(header, {"": names}, self.path).get("")

    def _with_ids(self, records: Iterable[Record], header: Sequence[str]) -> Iterator[tuple[str, str, dict[str, Any]]]:
        """Each record after its question's id and its place."""
        names = (self.id_column,) if self.id_column else (*_IDS, *_POSITIONS, *_IMAGES)
        if (column := self._column(header, names)) is None:
            raise UserError(f"{self.path} has no column '{names[0]}'. It has: {some_of(header, 20)}. Use --id-column.")
        keyed = ((id_text(_cell(record, column, place), place, column), place, record) for place, record in records)
        by_image = plain(column) in map(plain, _IMAGES)
        if not by_image and plain(column) not in map(plain, _POSITIONS):
            return keyed
        if self.truth is None:
            raise UserError(f"{self.path} has '{column}', but no question id. Name one with --id-column.")
        asked, truths = self._column(header, _ASKED), self._column(header, _TRUTHS)
        if truths == self._column(
            header, (self.prediction_column,) if self.prediction_column else (*_CERTAIN, _DOUBTFUL)
        ):
            truths = None
        found = list(islice(keyed, _MOST_WITHOUT_IDS + 1))
        if len(found) > _MOST_WITHOUT_IDS:
            raise UserError(f"{self.path} has more than {_MOST_WITHOUT_IDS:,} rows, and no question ids.")
        rows = [Row(place, key, record.get(asked or ""), record.get(truths or "")) for key, place, record in found]
        ids = (
            pair_by_image(rows, self.questions)
            if by_image
            else pair_by_position(rows, self.questions, column, bool(self.id_column))
        )
        return ((key, place, record) for key, (_, place, record) in zip(ids, found, strict=True))

    def _prediction_column(self, sample: Mapping[str, dict[str, Any]], header: Sequence[str]) -> str:
        """`sample` holds the first records, by question id."""

        def those_of(names: Sequence[str]) -> list[str]:
            return [column for name in names if (column := self._column(header, [name]))]

        if self.prediction_column:
            if named := those_of([self.prediction_column]):
                return named[0]
            raise UserError(f"{self.path} has no column '{self.prediction_column}'. It has: {some_of(header, 20)}.")
        certain, likely, doubtful = those_of(_CERTAIN), those_of(_LIKELY), self._column(header, [_DOUBTFUL])
        if certain:
            return self._only(certain[:1] if plain(certain[0]) == _CERTAIN[0] else certain, header)
        if doubtful is None:
            return self._only(likely, header)
        harmless = those_of([*_NO_ANSWERS, _DOUBTFUL, self.id_column or _DOUBTFUL])
        if len(set(harmless)) == len(header):
            return doubtful
        if self.truth is None:
            return self._only([doubtful, *likely], header)
        if not is_the_truth({key: record.get(doubtful) for key, record in sample.items()}, self.questions):
            self.notes += [f"The predictions are taken from '{doubtful}', and not from '{name}'." for name in likely]
            return doubtful
        answers = [name for name in likely if not str(next(iter(sample.values())).get(name)).rstrip().endswith("?")]
        if len(answers) != 1:
            raise UserError(
                f"The column '{doubtful}' of {self.path} holds the true answers. Are truth and predictions swapped? "
                f"Otherwise name the predictions with --prediction-column. The columns are: {some_of(header, 20)}."
            )
        self.notes.append(f"The predictions are taken from '{answers[0]}', since '{doubtful}' holds the true answers.")
        return answers[0]

    def _only(self, candidates: Sequence[str], header: Sequence[str]) -> str:
        if len(candidates) != 1:
            raise UserError(
                f"Which column of {self.path} holds the predictions: {some_of(candidates or header, 20)}? "
                "Name it with --prediction-column."
            )
        return candidates[0]


def _maps_ids_to_answers(path: Path) -> bool:
    if file_kind(path) != "json" or not is_json_object(path) or wrapped_lists(path):
        return False
    return not isinstance(next(json_records(path), (None, None))[1], dict | list)


def _cell(record: dict[str, Any], column: str, place: str) -> Any:
    if column not in record:  # files that were joined may spell it in two ways
        column = required_roles(list(record), {column: [column]}, [column], place)[column]
    return record[column]


def _answer(cell: Any, place: str, column: str) -> str:
    while isinstance(cell, list) and len(cell) == 1:  # as lmms-eval wraps a reply
        (cell,) = cell
    return cell_text(cell, place, column)


def write_predictions(path: Path, predictions: Mapping[str, str]) -> None:
    """For a data set with no result format of its own."""
    write_json(path, [{"id": key, "prediction": answer} for key, answer in predictions.items()], None)
