"""Features for the visual-entity pair, kept apart from the main store."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from compvqa.evaluation.benchmarks.sps.files import REDRAWN_FEATURES, REDRAWN_PHOTOS, REDRAWN_SPLITS
from compvqa.sources.cache import build_once
from compvqa.sources.corpus.settings import CorpusSettings
from compvqa.sources.errors import UserError, some_of
from compvqa.sources.fingerprints import verified_sha256
from compvqa.sources.io.download import unpack
from compvqa.sources.io.files import find_file, locate
from compvqa.sources.questions.table import QuestionTable
from compvqa.sources.vision.features import convert_feature_file
from compvqa.sources.vision.photos import Photos
from compvqa.sources.vision.pixels import PixelStore
from compvqa.sources.vision.store import Extract, VisualStore, check_agreement


def redrawn_image_ids(tables: Mapping[str, QuestionTable]) -> list[str]:
    """Of both sides. The `_hl` pictures that mark the redrawn objects are never among them."""
    return sorted({key for split in REDRAWN_SPLITS for key in tables[split].image_ids.tolist()})


def redrawn_store(
    settings: CorpusSettings,
    root: Path,
    tables: Mapping[str, QuestionTable],
    main: VisualStore,
    extract: Extract | None,
) -> VisualStore | None:
    """The user's features for both sides, or else the run's own extractor's; None if there are neither."""
    named = (settings.model_extra or {})["redrawn_features"]
    files = [locate(name, root, "data.redrawn_features") for name in named]
    if isinstance(main, PixelStore):
        files = []
    if not files and not extract and (found := find_file(root, REDRAWN_FEATURES)):
        files = [found]
    ids = redrawn_image_ids(tables)
    if files:
        parts = [convert_feature_file(path, settings.features.dtype) for path in files]
        store = VisualStore(parts, main.extractor, main.colour_order)
        check_agreement(store)
        if store.width != main.width:
            raise UserError(f"{some_of(files)} has features of width {store.width}, and the run {main.width}.")
        if missing := np.array(ids)[store.rows_of(np.array(ids)) < 0].tolist():
            raise UserError(f"{some_of(files)} must cover both sides, and lacks {len(missing)}: {some_of(missing)}.")
        return store
    if extract is None:
        return None
    return extract([dict(zip(ids, redrawn_photos(root).paths(ids, "the visual-entity pair"), strict=True))])


def redrawn_photos(root: Path) -> Photos:
    folder, archive = root / REDRAWN_PHOTOS, root / f"{REDRAWN_PHOTOS}.zip"
    if not folder.is_dir() and archive.is_file():
        folder = build_once("redrawn_photos", {"file": verified_sha256(archive)}, lambda f: unpack(archive, f)).folder
    folders = [folder, *(path for path in folder.glob("*") if path.is_dir())]
    return Photos(root, f"They belong in {REDRAWN_PHOTOS}/ or {REDRAWN_PHOTOS}.zip.", folders)


def check_redrawn(store: VisualStore, tables: Mapping[str, QuestionTable]) -> None:
    """An unchanged image would be answered the same, and pass for perfect consistency."""
    a, b = (dict(zip(tables[s].stream("id"), tables[s].stream("image_id"), strict=True)) for s in REDRAWN_SPLITS)
    pairs = {(a[key], b[key]) for key in a} if a.keys() == b.keys() else set(zip(a.values(), b.values(), strict=False))
    ids = np.array(sorted(pairs))
    for (original, redrawn), rows in zip(ids, store.rows_of(ids.ravel()).reshape(-1, 2), strict=True):
        if store.same_image(*rows):
            raise UserError(
                f"The redrawn image {redrawn} has the same features as its original {original}. "
                "Side B needs ids of its own, with features from the redrawn photos."
            )
