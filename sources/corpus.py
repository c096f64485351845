"""The prepared data of one experiment: question tables, a visual store and an answer list."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow.compute as pc
from pydantic import model_validator

from compvqa.sources.answers import AnswerSettings, answers_digest, count_answers, read_answer_list
from compvqa.sources.catalogue import download_remedy, download_unfinished
from compvqa.sources.errors import UserError, some_of
from compvqa.sources.features import (
    FeatureSettings,
    expected_feature_files,
    find_feature_files,
    open_feature_store,
)
from compvqa.sources.files import locate
from compvqa.sources.layouts import LAYOUTS
from compvqa.sources.photos import Photos
from compvqa.sources.settings import Settings, Text
from compvqa.sources.store import VisualStore
from compvqa.sources.table import QuestionTable, build_table
from compvqa.sources.toy.scenes import ToySettings


class CorpusSettings(Settings):
    name: Literal["gqa", "vqa2"]
    root: Text | None = None  # default: data/<name>
    toy: ToySettings | None = None  # generate the toy world, in this data set's formats, and read that
    train: str = "train"
    evaluate: list[str] = ["val"]
    sps: list[str] = []  # substitution pairs to score, such as `word`
    files: dict[str, list[Text]] = {}  # per split, in place of the official names
    answers: AnswerSettings = AnswerSettings()
    features: FeatureSettings = FeatureSettings()

    @model_validator(mode="after")
    def _one_source(self) -> "CorpusSettings":
        if self.toy and self.root:
            raise ValueError("the toy world and data.root exclude each other; for real data use preset=tiny")
        if not self.evaluation_splits:
            raise ValueError("data.evaluate names no split")
        return self

    @property
    def evaluation_splits(self) -> list[str]:
        sides = [f"sps_{kind}_{side}" for kind in self.sps for side in "ab"]
        return list(dict.fromkeys(self.evaluate + sides))


@dataclass(frozen=True)
class Corpus:
    settings: CorpusSettings
    root: Path
    tables: dict[str, QuestionTable]
    store: VisualStore
    answers: list[str]
    store_rows: dict[str, np.ndarray]  # per split: the store row of each of its table's `image_ids`

    @property
    def train(self) -> QuestionTable:
        return self.tables[self.settings.train]

    @property
    def labelled_rows(self) -> np.ndarray:
        return np.arange(len(self.train))

    def photos(self) -> Photos:
        return Photos(self.root, download_remedy(self.settings.name, self.root))

    def fingerprints(self) -> dict[str, Any]:
        questions = {f"questions.{split}": table.artefact.fingerprint for split, table in self.tables.items()}
        return {**questions, "features": self.store.fingerprint, "answers": answers_digest(self.answers)}


def data_root(settings: CorpusSettings) -> Path:
    if settings.toy:
        from compvqa.sources.toy.writer import toy_root

        return toy_root(settings.toy, settings.name)
    return Path(settings.root).expanduser() if settings.root else Path("data", settings.name)


def open_corpus(settings: CorpusSettings, *, training: bool, answers: list[str] | None = None) -> Corpus:
    """Check that every input is there, convert what the cache lacks, and check coverage.

    Args:
        training: whether the training split is needed beside the evaluation splits.
        answers: a checkpoint's answer list, in place of the one that the settings describe.
    """
    root = data_root(settings)
    splits = list(dict.fromkeys([settings.train] * training + settings.evaluation_splits))
    counted = [] if answers or settings.answers.file else settings.answers.splits
    counted = [settings.train if split == "train" else split for split in counted]
    question_files, feature_files = _find_inputs(settings, root, splits + counted, splits)
    if answers is None and settings.answers.file:
        answers = read_answer_list(settings.answers.file, root, "data.answers.file", settings.answers.digest)

    tables = {split: build_table(paths, LAYOUTS[settings.name].read) for split, paths in question_files.items()}
    if answers is None:
        labels = (answer for split in counted for answer in tables[split].stream("main_answer"))
        answers = count_answers(labels, settings.answers.min_count)
    tables = {split: tables[split] for split in splits}
    for split, table in tables.items():
        _check_labels(split, table, required=training and split in (settings.train, "val"))
        if training and split != settings.train:
            _check_unseen(split, table, tables[settings.train])

    store = open_feature_store(settings.name, feature_files, settings.features)
    store_rows = {split: store.rows_of(table.image_ids) for split, table in tables.items()}
    if gaps := [_gap(split, tables[split], rows) for split, rows in store_rows.items() if (rows < 0).any()]:
        remedy = download_remedy(settings.name, root)
        raise UserError("\n".join([f"Images lack features in {some_of(feature_files)}:", *gaps, remedy]))
    return Corpus(settings, root, tables, store, answers, store_rows)


def missing_parts(settings: CorpusSettings, root: Path, training: bool, photos: bool) -> list[str]:
    """Which of questions, features and photos the published archives would have to supply."""
    splits = [settings.train] * training + settings.evaluate
    layout = LAYOUTS[settings.name]
    lacks = {
        "questions": any(layout.find(split, root)[1] for split in splits if split not in settings.files),
        "features": not settings.features.files
        and not find_feature_files(settings.name, root, settings.features, splits),
        "photos": photos and not len(Photos(root, "")),
    }
    return [part for part, lacking in lacks.items() if lacking or download_unfinished(settings.name, root, part)]


def _find_inputs(
    settings: CorpusSettings, root: Path, splits: list[str], with_images: list[str]
) -> tuple[dict[str, list[Path]], list[Path]]:
    questions, missing = {}, []
    for split in dict.fromkeys(splits):
        if split in settings.files:
            questions[split] = [locate(name, root, f"data.files.{split}") for name in settings.files[split]]
        else:
            questions[split], lack = LAYOUTS[settings.name].find(split, root)
            missing += [lack] if lack else []
    features = find_feature_files(settings.name, root, settings.features, with_images)
    if not features:
        missing.append(f"region features: {expected_feature_files(settings.name)}, or data.features.files")
    if missing:
        state = "lacks" if root.is_dir() else "does not exist. It should hold"
        lines = [f"The data root {root} {state}:", *(f"  {lack}" for lack in missing)]
        raise UserError("\n".join([*lines, download_remedy(settings.name, root)]))
    return questions, features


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
