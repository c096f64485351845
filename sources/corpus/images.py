"""Finds each question's image: in the feature files, or among the photos that features are extracted from."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath

import numpy as np

from compvqa.sources.cache import digest
from compvqa.sources.corpus.checks import describe_gap
from compvqa.sources.corpus.inputs import Inputs, find_photos, find_questions
from compvqa.sources.corpus.prepared import Corpus
from compvqa.sources.corpus.settings import CorpusSettings
from compvqa.sources.datasets.catalogue import download_remedy
from compvqa.sources.errors import UserError, some_of
from compvqa.sources.questions.question import Question
from compvqa.sources.questions.table import QuestionTable, derived_table
from compvqa.sources.vision.features import open_feature_store
from compvqa.sources.vision.photos import Photos, check_namesakes, other_names
from compvqa.sources.vision.store import Extract, FromPhotos, VisualStore

_MOST_WITHOUT_PHOTO = 0.02  # more points to a wrong folder, or to a download that did not finish
Rows = dict[str, np.ndarray]


def open_images(
    settings: CorpusSettings, inputs: Inputs, tables: Mapping[str, QuestionTable], extract: Extract | None
) -> tuple[VisualStore, Rows]:
    """The store, and per split the store row of each of its table's `image_ids`."""
    if inputs.features:
        store = open_feature_store(settings.name, inputs.features, settings.features)
        rows = {split: store.rows_of(table.image_ids) for split, table in tables.items()}
        if settings.data_set.names_photos_by_path:
            _find_under_other_names(store, tables, rows)
            homes = {split: _photos_of(settings, inputs, split) for split in tables}
            for split, table in tables.items():
                check_namesakes(table.image_ids.tolist(), homes[split], list(homes.values()))
    elif extract is None:
        raise UserError("data.features.source is photos, but these weights need their published features.")
    else:
        store, rows = _from_photos(settings, inputs, tables, extract)
    if gaps := [describe_gap(split, tables[split], each) for split, each in rows.items() if (each < 0).any()]:
        head = f"Images lack features in {some_of(inputs.features)}:"
        raise UserError("\n".join([head, *gaps, download_remedy(settings.name, inputs.root)]))
    return store, rows


def check_new_tables(corpus: Corpus, trained: CorpusSettings) -> None:
    """A table that is scored on a run's feature files must not give their names to other photos."""
    if corpus.settings.data_set.names_photos_by_path and not isinstance(corpus.store, FromPhotos):
        for split, table in corpus.tables.items():
            check_namesakes(table.image_ids.tolist(), corpus.photos(split), photos_by_table(trained))


def photos_by_table(settings: CorpusSettings) -> list[Photos]:
    """For each split that `data.files` names, and for the data root, its photos."""
    tables: list[dict[str, list[Path]]] = []
    for split in settings.files:
        with suppress(UserError):  # the photos may outlive their tables
            tables.append({split: find_questions(settings, split).paths})
    return [find_photos(settings, settings.data_set.root, each) for each in [*tables, {}]]


def with_photos(settings: CorpusSettings, inputs: Inputs, train: QuestionTable) -> QuestionTable:
    """A user's training table, less the few rows whose photo is missing."""
    if not settings.data_set.names_photos_by_path:
        return train
    photos = _photos_of(settings, inputs, settings.train)
    lacking = np.array([path is None for path in photos.find_all(train.image_ids.tolist())])
    missing, count = set(train.image_ids[lacking].tolist()), int(lacking[train.image_numbers].sum())
    if not missing or (len(missing) > 1 and count > _MOST_WITHOUT_PHOTO * len(train)) or count > len(train) / 5:
        return train

    def read(paths: object) -> Iterator[Question]:
        return (question for question in train.questions() if question.image_id not in missing)

    before, reason = train.artefact.report, f"There is no photo {min(missing)}."
    skipped = {"skipped": before.get("skipped", 0) + count, "first_skipped": before.get("first_skipped") or reason}
    vars(read)["report"] = before | skipped
    key = {"of": train.artefact.fingerprint, "without": digest(sorted(missing))}
    return derived_table(key, [Path("the training split")], read)


def _photos_of(settings: CorpusSettings, inputs: Inputs, split: str) -> Photos:
    source = settings.train if split == "val" and settings.set_aside else split
    return find_photos(settings, inputs.root, {source: inputs.questions[source]})


def _from_photos(
    settings: CorpusSettings, inputs: Inputs, tables: Mapping[str, QuestionTable], extract: Extract
) -> tuple[VisualStore, Rows]:
    """Splits share a photo, as benchmarks share val's, only if it is the very same file."""
    known: dict[str, Path] = {}
    parts, names = [], {}
    shared = None if settings.data_set.names_photos_by_path else find_photos(settings, inputs.root, inputs.questions)
    for split, table in tables.items():
        ids, photos = table.image_ids.tolist(), _photos_of(settings, inputs, split) if shared is None else shared
        paths = photos.paths(ids, f"the {split} questions")
        names[split] = [
            key if known.get(key, path) == path else f"{split}:{key}" for key, path in zip(ids, paths, strict=True)
        ]
        parts.append({name: path for name, path in zip(names[split], paths, strict=True) if name not in known})
        known |= parts[-1]
    store = extract(parts)
    return store, {split: store.rows_of(np.array(each)) for split, each in names.items()}


def _find_under_other_names(store: VisualStore, tables: Mapping[str, QuestionTable], rows: Rows) -> None:
    """A feature file has `700` or `a` where a table has `COCO_val2014_000000000700.jpg` or `images/a.png`."""
    if not any((each < 0).any() for each in rows.values()):
        return
    row_of = {key: row for row, key in reversed(list(enumerate(store.image_ids.tolist())))}
    taken: dict[int, str] = {}
    for split, table in tables.items():
        for place in np.flatnonzero(rows[split] < 0):
            key = str(table.image_ids[place])
            row = rows[split][place] = next((row_of[name] for name in other_names(key) if name in row_of), -1)
            if row >= 0 and PurePosixPath(other := taken.setdefault(row, key)).parent != PurePosixPath(key).parent:
                raise UserError(
                    f"{other} and {key} would both get the features of the image {store.image_ids[row]}. "
                    "Give the images the same ids in the tables and in the feature files."
                )
