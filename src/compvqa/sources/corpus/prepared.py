"""The prepared data of one experiment: question tables, a feature store and an answer list."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from compvqa.migrations import IGNORES_CHOICES, PREDATES_MEANING
from compvqa.sources.cache.hashes import are_among
from compvqa.sources.corpus.inputs import find_photos
from compvqa.sources.corpus.settings import CorpusSettings
from compvqa.sources.questions.answers import AnswerPlaces, answers_digest
from compvqa.sources.questions.holdout import HoldOut
from compvqa.sources.questions.table import QuestionTable
from compvqa.sources.vision.photos import Photos
from compvqa.sources.vision.pixels import EncodedStore, PixelStore
from compvqa.sources.vision.store import FromPhotos, VisualStore


@dataclass(frozen=True)
class Derived:
    """Splits that a benchmark makes from another split's questions. It may add fields for its own scoring.

    They are kept out of `Corpus.tables` and join it only to be answered, so that nothing in training depends on them.

    Attributes:
        source: the evaluated split whose images all these questions ask about.
        tables: by the name of each new split.
        altered: for those of them that show changed photos, what makes their store from the originals by id.
        fingerprint: of all that decides its figures, beside the model and the source.
        notes: what to say before training, and again with the results.
    """

    source: str
    tables: Mapping[str, QuestionTable]
    altered: Mapping[str, Callable[[dict[str, Path]], VisualStore]]
    fingerprint: str
    notes: Sequence[str]


@dataclass(frozen=True)
class Corpus:
    """Prepared data. `open_corpus` works out every field, so this knows no data set and no benchmark.

    Attributes:
        files: each split's source files.
        tables: each split's questions.
        store: the feature store.
        answers: the answer list, in the order of a classifier's outputs.
        store_rows: per split, the store row of each of its table's `image_ids`.
        redrawn: the features of photos that a benchmark altered. `own_stores` has them too.
        awaiting_features: images that a benchmark brings, and that cannot be scored for want of features.
        own_stores: by split, where its photos are not the data set's.
        selection_rows: the rows of val that may choose a checkpoint; None for all.
        benchmarks: the name of each one to score, with a digest of what it reads beside questions, if anything.
        derived: by a benchmark's name, the splits that it made from these. They are not among `tables`.
        predates_meaning: whether it is for a run that began before paraphrases were checked for their meaning.
    """

    settings: CorpusSettings  # the settings under `data`
    root: Path  # the data root
    files: dict[str, list[Path]]
    tables: dict[str, QuestionTable]
    store: VisualStore
    answers: list[str]
    store_rows: dict[str, np.ndarray]
    holdout: HoldOut | None  # the rows that lose their answers and the rows of `novel`, if `data.holdout` is set
    redrawn: VisualStore | None = None
    awaiting_features: Sequence[str] = ()
    own_stores: Mapping[str, VisualStore] = field(default_factory=dict)
    selection_rows: np.ndarray | None = None
    benchmarks: Mapping[str, str | None] = field(default_factory=dict)
    derived: Mapping[str, Derived] = field(default_factory=dict)
    predates_meaning: bool = False

    @property
    def derived_tables(self) -> dict[str, QuestionTable]:
        """The questions of each split in `derived`."""
        return {split: table for each in self.derived.values() for split, table in each.tables.items()}

    @property
    def answered_splits(self) -> list[str]:
        """All that an evaluation asks: the evaluation splits, then the derived ones."""
        return [*self.settings.evaluation_splits, *self.derived_tables]

    def table_of(self, split: str) -> QuestionTable:
        """The questions of any split, also of a derived one."""
        return (self.tables | self.derived_tables)[split]

    def store_of(self, split: str) -> VisualStore:
        """The feature store with this split's images."""
        return self.own_stores.get(split, self.store)

    @property
    def train(self) -> QuestionTable:
        """The table of the training split."""
        return self.tables[self.settings.train]

    @property
    def labelled_rows(self) -> np.ndarray:
        """The rows of the training table that no hold-out has taken the answers from."""
        rows = np.arange(len(self.train))
        return np.setdiff1d(rows, self.holdout.train_rows) if self.holdout else rows

    def photos(self, split: str | None = None) -> Photos:
        """Finds the photo files, by image id. Name the split, since two tables may use one id for different photos."""
        source = self.settings.source_of(split) if split else None
        files = {source: self.files[source]} if source in self.files else self.files
        return find_photos(self.settings, self.root, files)

    def photo_paths(self, split: str, purpose: str) -> list[Path]:
        """The photo of each of the table's `image_ids`, with deep ones on the data set's scale."""
        if isinstance(store := self.store_of(split), FromPhotos):
            return list(map(Path, store.paths[self.store_rows[split]].tolist()))
        return self.photos(split).paths(self.tables[split].image_ids.tolist(), purpose)

    def answer_places(self) -> AnswerPlaces:
        """Finds an answer's place in `answers`, by the data set's rule for when two answers are the same."""
        return AnswerPlaces(self.answers, self.settings.data_set.answer_key)

    @cached_property
    def _known_hashes(self) -> dict[str, np.ndarray]:
        return {}

    def _hashes_of(self, split: str) -> np.ndarray:
        """[2, rows]: by what each image shows, and by its bytes."""
        if split not in self._known_hashes:
            table = self.tables[split]
            store = self.store_of(split)
            rows = self.store_rows[split]
            images = np.stack([store.contents(rows), store.stored_contents(rows)])
            self._known_hashes[split] = table.wording_hashes() ^ images[:, table.image_numbers]
        return self._known_hashes[split]

    def question_hashes(self, split: str) -> np.ndarray:
        """[rows] uint64: a hash of each question's wording and of what its image shows. No id plays a part."""
        return self._hashes_of(split)[0]

    def is_among(self, split: str, hashes: np.ndarray) -> np.ndarray:
        """[rows]: whether each question is one of a checkpoint's, which may know its image in either way."""
        by_content, by_bytes = are_among(self._hashes_of(split), hashes)
        return by_content | by_bytes

    def decisions(self) -> dict[str, Any]:
        """What was decided on opening the data, and must stay so for weights that are trained on it."""
        synonyms = list(self.holdout.rule.synonyms) if self.holdout else []
        return {
            "grey_range": self.store.identity.get("grey_range"),
            "holdout_synonyms": synonyms,
            IGNORES_CHOICES: self.settings.ignores_choices,
            PREDATES_MEANING: self.predates_meaning,
        }

    def photo_fingerprints(self) -> dict[str, str]:
        """Of each split's photos, where the model reads them itself. They are the same whichever model that is."""
        found = {}
        for split, rows in self.store_rows.items():
            store = self.store_of(split)
            if isinstance(store, EncodedStore | PixelStore):
                found[split] = store.photos_fingerprint(rows)
        return found

    def fingerprints(self) -> dict[str, Any]:
        """Digests of the questions, features and answers, by which a run notices that its data has changed."""
        questions = {f"questions.{split}": table.artefact.fingerprint for split, table in self.tables.items()}
        features = {
            f"features.{split}": self.store_of(split).fingerprint(rows) for split, rows in self.store_rows.items()
        }
        benchmarks = {f"benchmarks.{name}": files for name, files in self.benchmarks.items() if files}
        derived = {f"derived.{name}": each.fingerprint for name, each in self.derived.items()}
        return {**questions, **features, **benchmarks, **derived, "answers": answers_digest(self.answers)}


def with_derived_splits(corpus: Corpus, reorder: Callable[[np.ndarray], np.ndarray] | None = None) -> Corpus:
    """The data with those splits among its tables. Changed photos are made and encoded unless the cache has them.

    Args:
        reorder: gives the source's images each other's places. A derived question sees what its source's then sees.
    """
    store_rows = dict(corpus.store_rows)
    own_stores = dict(corpus.own_stores)
    for derived in corpus.derived.values():
        shown = corpus.store_rows[derived.source]
        if reorder:
            shown = reorder(shown)
        row_of = dict(zip(corpus.tables[derived.source].image_ids.tolist(), shown.tolist(), strict=True))
        for split, table in derived.tables.items():
            store = corpus.store_of(derived.source)
            rows = np.array([row_of[key] for key in table.image_ids.tolist()])
            if split in derived.altered:
                assert isinstance(store, FromPhotos)
                ids = store.image_ids[rows]
                store = derived.altered[split](dict(zip(ids.tolist(), map(Path, store.paths[rows]), strict=True)))
                rows = store.rows_of(ids)
            own_stores[split] = store
            store_rows[split] = rows
    return replace(corpus, tables=corpus.tables | corpus.derived_tables, store_rows=store_rows, own_stores=own_stores)
