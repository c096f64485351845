"""From settings to prepared data: finds the inputs, converts what the cache lacks, and checks the result."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow.compute as pc

from compvqa.migrations import IGNORES_CHOICES, PREDATES_MEANING
from compvqa.migrations.cache import adopt_store
from compvqa.sources.cache import digest
from compvqa.sources.corpus.images import open_images, with_photos
from compvqa.sources.corpus.inputs import (
    Inputs,
    doing_without,
    find_inputs,
    has_own_photos,
    open_table,
    with_benchmarks_found,
)
from compvqa.sources.corpus.leaks import Exposure, check_overlap
from compvqa.sources.corpus.prepared import Corpus, with_derived_splits
from compvqa.sources.corpus.settings import CorpusSettings
from compvqa.sources.errors import UserError, some_of
from compvqa.sources.fingerprints import verified_sha256
from compvqa.sources.questions.answers import count_answers, read_answer_list
from compvqa.sources.questions.holdout import HoldOut, HoldOutRule, check_singular, split_by_image
from compvqa.sources.questions.table import QuestionTable
from compvqa.sources.vision.deep_photos import on_one_scale
from compvqa.sources.vision.store import Extract, Unconverted

if TYPE_CHECKING:
    from compvqa.evaluation.benchmarks import Benchmark


def open_corpus(
    settings: CorpusSettings,
    *,
    training: bool,
    answers: list[str] | None = None,
    extract: Extract | None = None,
    images: bool = True,
    decisions: Mapping[str, Any] = {},
) -> Corpus:
    """Check that every input is there, convert what the cache lacks, and check coverage.

    Args:
        training: whether the training split is needed beside the evaluation splits.
        answers: a checkpoint's answer list, in place of the one that the settings describe.
        extract: how to get features where the root has only photos.
        images: if False, read only the questions. Such a corpus cannot be trained on or scored.
        decisions: those of `Corpus.decisions` that existing weights were trained with.
    """
    if decisions.get(IGNORES_CHOICES):
        settings = settings.ignoring_choices()
    settings = with_benchmarks_found(settings)
    splits = settings.evaluation_splits
    if training:
        splits = list(dict.fromkeys([settings.train, *splits]))
    counted = _splits_to_count(settings) if answers is None else []
    pictured = list(map(settings.source_of, splits))
    text_only = list(map(settings.source_of, counted))
    inputs = find_inputs(settings, pictured, text_only, can_extract=extract is not None)
    inputs.require(settings.name, advice=doing_without(settings, inputs, training, text_only))
    benchmarks = settings.active_benchmarks()
    other_files = {benchmark.name: _digest_of_other_files(benchmark) for benchmark in benchmarks}
    if answers is None and settings.answers.file:
        answers = read_answer_list(settings.answers.file, inputs.root, "data.answers.file", settings.answers.digest)

    tables = _open_tables(settings, inputs)
    counted_tables = {split: tables[split] for split in counted}
    tables = {split: tables[split] for split in splits}
    for split, table in tables.items():
        _check_labels(split, table, required=training and split in (settings.train, "val"))
    if training:
        _check_targets(settings.train, tables[settings.train])
    rule = settings.holdout_rule
    if rule and "holdout_synonyms" in decisions:
        rule = replace(rule, synonyms=tuple(decisions["holdout_synonyms"]))
    holdout = _checked_holdout(settings, rule, inputs.questions, tables, training)
    if answers is None:
        labels = _labels(settings, rule, inputs.questions, counted_tables, holdout if training else None)
        answers = count_answers(labels, settings.answers.min_count, settings.data_set.answer_key)

    if not images:
        unread = Unconverted([table.image_ids for table in tables.values()])
        rows = {split: unread.rows_of(table.image_ids) for split, table in tables.items()}
        return Corpus(settings, inputs.root, inputs.questions, tables, unread, answers, rows, holdout)
    main = {split: table for split, table in tables.items() if not has_own_photos(settings, split)}
    if extract:
        extract = partial(on_one_scale, extract, decisions.get("grey_range"))
    store, store_rows = open_images(settings, inputs, main, extract)
    corpus = Corpus(settings, inputs.root, inputs.questions, main, store, answers, store_rows, holdout)
    corpus = replace(corpus, selection_rows=_selection_rows(benchmarks, tables), benchmarks=other_files)
    corpus = replace(corpus, predates_meaning=decisions.get(PREDATES_MEANING, False))
    if inputs.features:
        extract = None
    for benchmark in settings.known_benchmarks():
        if own := {split: tables[split] for split in benchmark.with_own_photos if split in tables}:
            corpus = benchmark.add_own_photos(corpus, own, extract)
    if training:
        adopt_store(store, store_rows[settings.train])
        check_overlap(corpus, Exposure.of(corpus, selects=False))
    return _with_derived(corpus, benchmarks, extract)


def _with_derived(corpus: Corpus, benchmarks: list["Benchmark"], extract: Extract | None) -> Corpus:
    made = {benchmark.name: benchmark.derive(corpus, extract) for benchmark in benchmarks}
    corpus = replace(corpus, derived={name: each for name, each in made.items() if each})
    if taken := corpus.derived_tables.keys() & corpus.tables.keys():
        raise UserError(f"A benchmark makes a split called '{min(taken)}'. Give yours another name.")
    with_derived_splits(corpus)  # changed photos are encoded with the others, and not when training is over
    return corpus


def _open_tables(settings: CorpusSettings, inputs: Inputs) -> dict[str, QuestionTable]:
    """The training table loses the rows without a photo, and then those that are set aside as val."""
    tables = {split: open_table(settings, split, paths) for split, paths in inputs.questions.items()}
    train = settings.train
    if train in tables and not inputs.features and train not in settings.evaluate:
        tables[train] = with_photos(settings, inputs, tables[train])
    if train in tables and settings.set_aside:
        tables[train], tables["val"] = split_by_image(tables[train], settings.set_aside)
    return tables


def _splits_to_count(settings: CorpusSettings) -> list[str]:
    """Those whose answers make the answer list."""
    if settings.answers.file:
        return []
    return [settings.train] if settings.answers.splits == ["train"] else settings.answers.splits


def _digest_of_other_files(benchmark: "Benchmark") -> str | None:
    hashes = list(map(verified_sha256, benchmark.other_files()))
    return digest(hashes) if hashes else None


def _selection_rows(benchmarks: list["Benchmark"], tables: Mapping[str, QuestionTable]) -> np.ndarray | None:
    kept_out = {key for benchmark in benchmarks for key in benchmark.kept_from_selection(tables)}
    if not kept_out or "val" not in tables:
        return None
    return np.flatnonzero([key not in kept_out for key in tables["val"].stream("id")])


def held_out_rows(
    settings: CorpusSettings, rule: HoldOutRule, files: list[Path], table: QuestionTable, test: bool
) -> np.ndarray:
    """The rows of `table` that a hold-out's rule matches: those of `novel` if `test`, else those to unlabel."""
    return settings.data_set.held_out_rows(rule, files, table, test)


def _labels(
    settings: CorpusSettings,
    rule: HoldOutRule | None,
    files: Mapping[str, list[Path]],
    tables: Mapping[str, QuestionTable],
    holdout: HoldOut | None,
) -> Counter[str | None]:
    """The answers that the answer list is counted from: none of a question that the hold-out's wording matches."""
    counts: Counter[str | None] = Counter()
    for split, table in tables.items():
        held_out = np.empty(0, int)
        if holdout and split == settings.train:
            held_out = holdout.train_rows
        elif rule:
            held_out = held_out_rows(settings, rule, files.get(split, []), table, test=False)
        is_counted = ~np.isin(np.arange(len(table)), held_out)
        answers, uses = table.column("main_answer").filter(is_counted).value_counts().flatten()
        counts.update(dict(zip(answers.to_pylist(), uses.to_pylist(), strict=True)))
    return counts


def _checked_holdout(
    settings: CorpusSettings,
    rule: HoldOutRule | None,
    files: dict[str, list[Path]],
    tables: dict[str, QuestionTable],
    training: bool,
) -> HoldOut | None:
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
        rows = np.flatnonzero(pc.is_null(table.column("main_answer")).to_numpy())[:6]
        ids = some_of(table.values("id", rows))
        (text,) = table.values("text", rows[:1])
        raise UserError(
            f"{unlabelled} of {len(table)} {split} questions have no answer ({ids}). The first is {text!r}."
        )


def _check_targets(split: str, table: QuestionTable) -> None:
    """A reader that gives answers but no targets would train a model to answer nothing."""
    if not any(len(chunk.values) for chunk in table.column("targets").chunks):
        raise UserError(f"No {split} question has `targets`, so there is nothing to learn. See the data set's reader.")
