"""Reads a file that `compvqa score` was given, as its flags say, and notes what would cost it points unfairly."""

from argparse import ArgumentParser, Namespace
from collections.abc import Collection, Iterator
from pathlib import Path

from compvqa.evaluation.metrics.free_text import short_answer
from compvqa.sources.io.predictions import PredictionFile, Truth

_NEARLY_ALL = 0.95


def add_reading_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--prediction-column", metavar="C", help="the column that holds the predictions")
    parser.add_argument("--id-column", metavar="C", help="the column that holds the question ids")
    parser.add_argument(
        "--short-answers", action="store_true", help="first shorten free text, such as 'Yes.', to an answer, 'yes'"
    )


def predictions_in(path: Path, options: Namespace, truth: Truth) -> dict[str, str]:
    """Question id to answer, from a file that `compvqa score` was given, read as its flags say.

    Args:
        truth: gives the questions that the file answers. It is called only where the file needs that.
    """
    flags = vars(options)
    file = PredictionFile(path, truth, flags.get("prediction_column"), flags.get("id_column"))
    predictions = file.read()
    shortened = {key: short_answer(answer) for key, answer in predictions.items()}
    notes = [*file.notes, *_doubts(file, predictions.values())]
    flags["reading_notes"] = flags.get("reading_notes", []) + notes
    flags["has_free_text"] = flags.get("has_free_text") or shortened != predictions
    return shortened if flags.get("short_answers") else predictions


def _doubts(file: PredictionFile, answers: Collection[str]) -> Iterator[str]:
    if empty := sum(not answer.strip() for answer in answers):
        yield f"{empty} of the {len(answers)} predictions in {file.path.name} are empty."
    if sum(answer.isdecimal() for answer in answers) >= _NEARLY_ALL * len(answers):
        numeric = sum((question.main_answer or "").isdecimal() for question in file.questions)
        if numeric < len(file.questions) / 2:
            yield (
                f"The predictions in {file.path.name} are numbers, and most true answers are not. "
                "If they are class indices, replace each by its answer's text."
            )
    words = {"true", "false"}
    if any(answer.lower() in words for answer in answers) and not any(
        (question.main_answer or "").lower() in words for question in file.questions
    ):
        yield f"{file.path.name} predicts true or false, and no true answer is either. Are yes and no meant?"
