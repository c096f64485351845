"""The prepared data of one experiment: question tables, a visual store and an answer list."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc

from compvqa.sources.answers import answers_digest, count_answers, read_answer_list
from compvqa.sources.author_labels import read_author_labels
from compvqa.sources.catalogue import download_remedy
from compvqa.sources.corpus_settings import CorpusSettings
from compvqa.sources.errors import UserError, some_of
from compvqa.sources.features import open_feature_store
from compvqa.sources.holdout import HoldOut, HoldOutRule, check_singular, rows_by_authors, rows_by_rule
from compvqa.sources.inputs import find_inputs
from compvqa.sources.layouts import LAYOUTS
from compvqa.sources.photos import Photos
from compvqa.sources.store import VisualStore
from compvqa.sources.table import QuestionTable, build_table

# Builds a store from each split's photos by image id.
Extract = Callable[[Sequence[dict[str, Path]]], VisualStore]


@dataclass(frozen=True)
class Corpus:
    settings: CorpusSettings
    root: Path
    files: dict[str, list[Path]]  # per split
    tables: dict[str, QuestionTable]
    store: VisualStore
    answers: list[str]
    store_rows: dict[str, np.ndarray]  # per split: the store row of each of its table's `image_ids`
    holdout: HoldOut | None

    @property
    def train(self) -> QuestionTable:
        return self.tables[self.settings.train]

    @property
    def labelled_rows(self) -> np.ndarray:
        rows = np.arange(len(self.train))
        return np.setdiff1d(rows, self.holdout.train_rows) if self.holdout else rows

    def photos(self) -> Photos:
        return Photos(self.root, download_remedy(self.settings.name, self.root))

    def fingerprints(self) -> dict[str, Any]:
        questions = {f"questions.{split}": table.artefact.fingerprint for split, table in self.tables.items()}
        features = {f"features.{split}": self.store.fingerprint(rows) for split, rows in self.store_rows.items()}
        return {**questions, **features, "answers": answers_digest(self.answers)}


def open_corpus(
    settings: CorpusSettings, *, training: bool, answers: list[str] | None = None, extract: Extract | None = None
) -> Corpus:
    """Check that every input is there, convert what the cache lacks, and check coverage.

    Args:
        training: whether the training split is needed beside the evaluation splits.
        answers: a checkpoint's answer list, in place of the one that the settings describe.
        extract: how to get features where the root has only photos.
    """
    splits = list(dict.fromkeys([settings.train] * training + settings.evaluation_splits))
    counted = [] if answers or settings.answers.file else settings.answers.splits
    counted = [settings.train] if counted == ["train"] else counted
    inputs = find_inputs(settings, splits, counted, can_extract=extract is not None)
    inputs.require(settings.name)
    root, remedy = inputs.root, download_remedy(settings.name, inputs.root)
    if answers is None and settings.answers.file:
        answers = read_answer_list(settings.answers.file, root, "data.answers.file", settings.answers.digest)

    tables = {split: build_table(paths, LAYOUTS[settings.name].read) for split, paths in inputs.questions.items()}
    if answers is None:
        labels = (answer for split in counted for answer in tables[split].stream("main_answer"))
        answers = count_answers(labels, settings.answers.min_count)
    tables = {split: tables[split] for split in splits}
    for split, table in tables.items():
        _check_labels(split, table, required=training and split in (settings.train, "val"))
        if training and split != settings.train:
            _check_unseen(split, table, tables[settings.train])
    holdout = _checked_holdout(settings, inputs.questions, tables, training)

    if inputs.features:
        store = open_feature_store(settings.name, inputs.features, settings.features)
    elif extract is None:
        raise UserError("data.features.source is photos, but these weights need their published features.")
    else:
        photos, ids = Photos(root, remedy), [table.image_ids.tolist() for table in tables.values()]
        store = extract([dict(zip(each, photos.paths(each, "feature extraction"), strict=True)) for each in ids])
    store_rows = {split: store.rows_of(table.image_ids) for split, table in tables.items()}
    if gaps := [_gap(split, tables[split], rows) for split, rows in store_rows.items() if (rows < 0).any()]:
        raise UserError("\n".join([f"Images lack features in {some_of(inputs.features)}:", *gaps, remedy]))
    return Corpus(settings, root, inputs.questions, tables, store, answers, store_rows, holdout)


def held_out_rows(
    settings: CorpusSettings, rule: HoldOutRule, files: list[Path], table: QuestionTable, test: bool
) -> np.ndarray:
    if settings.author_labels:
        return rows_by_authors(rule, read_author_labels(files[0], table))
    return rows_by_rule(rule, table, check_answers=test)


def _checked_holdout(
    settings: CorpusSettings, files: dict[str, list[Path]], tables: dict[str, QuestionTable], training: bool
) -> HoldOut | None:
    rule = settings.holdout_rule
    if rule is None or (not training and "val" not in tables):
        return None
    if "val" not in tables:
        raise UserError("`novel` is a part of val, so a run with data.holdout needs val in data.evaluate.")
    train_rows = np.empty(0, int)
    if training:
        check_singular(rule, tables[settings.train])
        train_rows = held_out_rows(settings, rule, files[settings.train], tables[settings.train], test=False)
    novel_rows = held_out_rows(settings, rule, files["val"], tables["val"], test=True)
    if not len(novel_rows) or (training and not len(train_rows)):
        split = settings.train if len(novel_rows) else "val"
        raise UserError(f"data.holdout={rule.name} matches no {split} question ({some_of(rule.concepts, 10)}).")
    return HoldOut(rule, train_rows, novel_rows)


def _check_labels(split: str, table: QuestionTable, required: bool) -> None:
    unlabelled = table.artefact.report["unlabelled"]
    if unlabelled and (required or unlabelled < len(table)):
        ids = table.column("id").filter(pc.is_null(table.column("main_answer")))[:6].to_pylist()
        raise UserError(f"{unlabelled} of {len(table)} {split} questions have no answer ({some_of(ids)}).")


def _check_unseen(split: str, table: QuestionTable, train: QuestionTable) -> None:
    """Ids alone prove nothing, since users number each of their own files from 0."""
    if not np.isin(table.image_ids, train.image_ids).any():
        return
    keys = ["id", "image_id", "text"]
    shared = table.dataset.data.table.select(keys).join(train.dataset.data.table.select(keys), keys, join_type="inner")
    if len(shared):
        ids = some_of(sorted(shared["id"].to_pylist()))
        raise UserError(
            f"{len(shared)} {split} questions are also in the training split ({ids}), so their score would "
            f"mean nothing. Remove them from training, or remove {split} from data.evaluate."
        )


def _gap(split: str, table: QuestionTable, rows: np.ndarray) -> str:
    questions = int((rows < 0)[table.image_numbers].sum())
    images = table.image_ids[rows < 0]
    return f"  {split}: {len(images)} of {len(rows)} images, with {questions} questions ({some_of(images, 10)})"
