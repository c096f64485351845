"""What must hold of the splits before anything is trained or scored on them."""

import numpy as np
import pyarrow.compute as pc

from compvqa.sources.errors import UserError, some_of
from compvqa.sources.questions.table import QuestionTable


def check_labels(split: str, table: QuestionTable, required: bool) -> None:
    unlabelled = table.artefact.report["unlabelled"]
    if unlabelled and (required or unlabelled < len(table)):
        ids = table.column("id").filter(pc.is_null(table.column("main_answer")))[:6].to_pylist()
        raise UserError(f"{unlabelled} of {len(table)} {split} questions have no answer ({some_of(ids)}).")


def check_targets(split: str, table: QuestionTable) -> None:
    """A reader that gives answers but no targets would train a model to answer nothing."""
    if not any(len(chunk.values) for chunk in table.column("targets").chunks):
        raise UserError(f"No {split} question has `targets`, so there is nothing to learn. See the data set's reader.")


def check_unseen(split: str, table: QuestionTable, train: QuestionTable) -> None:
    """Ids alone prove nothing, since users number each of their own files from 0."""
    if not np.isin(table.image_ids, train.image_ids).any():
        return
    keys = ["id", "image_id", "text"]
    # A join holds one side in memory, so it gets only the training rows whose id comes again.
    suspects = train.dataset.data.table.select(keys).filter(pc.is_in(train.column("id"), table.column("id")))
    shared = table.dataset.data.table.select(keys).join(suspects, keys, join_type="inner")
    if len(shared):
        ids = some_of(sorted(shared["id"].to_pylist()))
        raise UserError(
            f"{len(shared)} {split} questions are also in the training split ({ids}), so their score would "
            f"mean nothing. Remove them from training, or remove {split} from data.evaluate."
        )


def describe_gap(split: str, table: QuestionTable, rows: np.ndarray) -> str:
    """Of the images whose store row is -1."""
    questions = int((rows < 0)[table.image_numbers].sum())
    images = table.image_ids[rows < 0]
    return f"  {split}: {len(images)} of {len(rows)} images, with {questions} questions ({some_of(images, 10)})"
