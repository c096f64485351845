"""The prepared data of one experiment: question tables, a visual store and an answer list."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc

from compvqa.sources.corpus.inputs import find_inputs, find_photos, open_table, sps_root, with_benchmarks_found
from compvqa.sources.corpus.settings import REDRAWN_SPLITS, CorpusSettings
from compvqa.sources.datasets.author_labels import read_author_labels
from compvqa.sources.datasets.catalogue import download_remedy
from compvqa.sources.errors import UserError, some_of
from compvqa.sources.questions.answers import answers_digest, count_answers, read_answer_list
from compvqa.sources.questions.holdout import HoldOut, HoldOutRule, check_singular, rows_by_authors, rows_by_rule
from compvqa.sources.questions.set_aside import split_by_image
from compvqa.sources.questions.table import QuestionTable
from compvqa.sources.vision.features import open_feature_store
from compvqa.sources.vision.photos import Photos
from compvqa.sources.vision.redrawn import Extract, check_redrawn, redrawn_image_ids, redrawn_store
from compvqa.sources.vision.store import VisualStore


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
    redrawn: VisualStore | None = None  # the visual-entity pair's own features
    awaiting_features: Sequence[str] = ()  # that pair's image ids, where it cannot be scored for want of them

    def store_of(self, split: str) -> VisualStore:
        return self.redrawn if self.redrawn and split in REDRAWN_SPLITS else self.store

    @property
    def selection_rows(self) -> np.ndarray | None:
        """The rows of val that may choose a checkpoint; None for all."""
        if not self.settings.rephrasings:
            return None
        tested = self.tables["rephrasings"]
        ids = {*tested.stream("id"), *tested.stream("rephrasing_of")}
        return np.flatnonzero([key not in ids for key in self.tables["val"].stream("id")])

    @property
    def train(self) -> QuestionTable:
        return self.tables[self.settings.train]

    @property
    def labelled_rows(self) -> np.ndarray:
        rows = np.arange(len(self.train))
        return np.setdiff1d(rows, self.holdout.train_rows) if self.holdout else rows

    def photos(self) -> Photos:
        return find_photos(self.settings, self.root, self.files)

    def fingerprints(self) -> dict[str, Any]:
        questions = {f"questions.{split}": table.artefact.fingerprint for split, table in self.tables.items()}
        features = {
            f"features.{split}": self.store_of(split).fingerprint(rows) for split, rows in self.store_rows.items()
        }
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
    settings = with_benchmarks_found(settings)
    splits = list(dict.fromkeys([settings.train] * training + settings.evaluation_splits))
    counted = [] if answers or settings.answers.file else settings.answers.splits
    counted = [settings.train] if counted == ["train"] else counted
    sources = [settings.train if split == "val" and settings.set_aside else split for split in splits]
    inputs = find_inputs(settings, sources, counted, can_extract=extract is not None)
    inputs.require(settings.name)
    root, remedy = inputs.root, download_remedy(settings.name, inputs.root)
    if answers is None and settings.answers.file:
        answers = read_answer_list(settings.answers.file, root, "data.answers.file", settings.answers.digest)

    tables = {split: open_table(settings, split, paths) for split, paths in inputs.questions.items()}
    if settings.set_aside:
        tables[settings.train], tables["val"] = split_by_image(tables[settings.train], settings.set_aside)
    if answers is None:
        labels = (answer for split in counted for answer in tables[split].stream("main_answer"))
        answers = count_answers(labels, settings.answers.min_count)
    tables = {split: tables[split] for split in splits}
    for split, table in tables.items():
        _check_labels(split, table, required=training and split in (settings.train, "val"))
        if training and split != settings.train:
            _check_unseen(split, table, tables[settings.train])
    holdout = _checked_holdout(settings, inputs.questions, tables, training)

    main = {split: table for split, table in tables.items() if split not in REDRAWN_SPLITS}
    if inputs.features:
        store, extract = open_feature_store(settings.name, inputs.features, settings.features), None
    elif extract is None:
        raise UserError("data.features.source is photos, but these weights need their published features.")
    else:
        photos = find_photos(settings, root, inputs.questions)
        # Benchmarks reuse val's photos, which need not be extracted again.
        ids = dict.fromkeys(key for table in main.values() for key in table.image_ids.tolist())
        paths = dict(zip(ids, photos.paths(ids, "feature extraction"), strict=True))
        store = extract([{key: paths.pop(key) for key in t.image_ids.tolist() if key in paths} for t in main.values()])
    store_rows = {split: store.rows_of(table.image_ids) for split, table in main.items()}
    if gaps := [_gap(split, tables[split], rows) for split, rows in store_rows.items() if (rows < 0).any()]:
        raise UserError("\n".join([f"Images lack features in {some_of(inputs.features)}:", *gaps, remedy]))
    corpus = Corpus(settings, root, inputs.questions, main, store, answers, store_rows, holdout)
    return corpus if len(main) == len(tables) else _with_redrawn(corpus, tables, extract)


def _with_redrawn(corpus: Corpus, tables: dict[str, QuestionTable], extract: Extract | None) -> Corpus:
    store = redrawn_store(corpus.settings, sps_root(corpus.settings), tables, corpus.store, extract)
    if store is None:
        others = [kind for kind in corpus.settings.sps or () if kind != "visual_entity"]
        settings = corpus.settings.model_copy(update={"sps": others})
        return replace(corpus, settings=settings, awaiting_features=redrawn_image_ids(tables))
    if store.width:  # features that are still to be extracted have none
        check_redrawn(store, tables)
    rows = {split: store.rows_of(tables[split].image_ids) for split in REDRAWN_SPLITS}
    return replace(corpus, tables=tables, redrawn=store, store_rows=corpus.store_rows | rows)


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
    novel_rows = held_out_rows(settings, rule, files.get("val", []), tables["val"], test=True)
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
    # A join holds one side in memory, so it gets only the training rows whose id comes again.
    suspects = train.dataset.data.table.select(keys).filter(pc.is_in(train.column("id"), table.column("id")))
    shared = table.dataset.data.table.select(keys).join(suspects, keys, join_type="inner")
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
