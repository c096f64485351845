"""Finds a data root's feature files, works out which extractor made them, and opens the store."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from pydantic import Field, PositiveInt

from compvqa.sources.cache import Artefact, digest
from compvqa.sources.errors import UserError, some_of
from compvqa.sources.fingerprints import sizes_fingerprint, verified_sha256
from compvqa.sources.io.files import find_file, locate
from compvqa.sources.registry import data_set_class
from compvqa.sources.settings import Settings, Text
from compvqa.sources.vision.feature_files import hdf5_chunks, npz_files, read_gqa_hdf5, read_npz_folder, read_tsv
from compvqa.sources.vision.store import VisualStore, build_store_part


class ExtractorSettings(Settings):
    library: Literal["timm", "transformers"] = "timm"  # a grid of cells, or a detector's objects
    model: Text = "resnet101.tv_in1k"
    grid: PositiveInt = 7
    threshold: float = Field(0.2, ge=0, le=1)  # of a detection's confidence
    min_regions: PositiveInt = 10
    max_regions: PositiveInt = 100
    batch_size: PositiveInt = 32


class FeatureSettings(Settings):
    source: Literal["auto", "files", "photos"] = "auto"  # auto: photos only where there are no feature files
    files: list[Text] = []  # without any, the published names are looked for
    extractor: Text | None = None  # a name for what made files that are not the published ones
    colour_order: Literal["BGR", "RGB"] | None = None
    dtype: Literal["float32", "float16"] = "float32"
    stage_to: Text | None = None  # a node-local folder, such as $TMPDIR, to copy the store to first
    on_device: bool = False  # keep the training features in the memory of each GPU
    from_photos: ExtractorSettings = ExtractorSettings()


@dataclass(frozen=True)
class PublishedFeatures:
    """One extractor's region features for a data set.

    Attributes:
        files: each file, or folder of `.npz`, with the splits that need it; none for a file that any split may need.
        partly_covered: splits that need the files for any split beside their own.
    """

    extractor: str
    colour_order: str
    files: dict[str, tuple[str, ...]]
    partly_covered: tuple[str, ...] = ()


def _published(data_set: str) -> Sequence[PublishedFeatures]:
    return data_set_class(data_set).features


def _find(root: Path, name: str) -> Path | None:
    if "." in name:
        return find_file(root, name)
    folders = (root / parent / name for parent in ("feats", "features", "coco_extract", "."))
    return next((folder for folder in folders if any(folder.glob("*.npz"))), None)


def expected_feature_files(data_set: str) -> str:
    return " and ".join(_published(data_set)[0].files) if _published(data_set) else "photos to extract them from"


def find_feature_files(data_set: str, root: Path, settings: FeatureSettings, splits: Collection[str]) -> list[Path]:
    """The named files, or else those of one published set that `splits` need; empty if there is none."""
    if settings.files:
        return [locate(name, root, "data.features.files") for name in settings.files]
    present = {}
    for published in reversed(_published(data_set)):
        if found := {name: path for name in published.files if (path := _find(root, name))}:
            present[published.extractor] = published, found
    if settings.extractor in present:
        present = {settings.extractor: present[settings.extractor]}
    if len(present) > 1:
        raise UserError(
            f"{root} holds features of several extractors ({some_of(present)}), which give different results. "
            "Choose one with data.features.extractor=NAME."
        )
    if not present:
        return []
    ((published, found),) = present.values()
    wanted = {split.removesuffix("_all") for split in splits}
    # Scoring testdev alone should not wait for the conversion of every training image.
    specific = [name for name in found if wanted & set(published.files[name])]
    covered = {split for name in specific for split in published.files[name]} - set(published.partly_covered)
    general = [name for name in found if not published.files[name] and not wanted <= covered]
    return [found[name] for name in specific + general]


def open_feature_store(data_set: str, paths: list[Path], settings: FeatureSettings) -> VisualStore:
    """Convert whichever of the files the cache lacks."""
    origins = {_origin(data_set, path) for path in paths}
    if len(origins) > 1 and not settings.extractor:
        raise UserError(
            f"{some_of(paths)} may come from different extractors. If they come from one, "
            "name it with data.features.extractor=NAME."
        )
    extractor, colour_order = origins.pop() if len(origins) == 1 else ("unnamed", "unknown")
    if settings.extractor and settings.extractor != extractor:
        if extractor != "unnamed" and not settings.files:
            raise UserError(
                f"data.features.extractor is '{settings.extractor}', but the data root holds '{extractor}' "
                f"features ({some_of(paths)}). Name the right files with data.features.files=[FILE]."
            )
        extractor, colour_order = settings.extractor, "unknown"
    parts = [convert_feature_file(path, settings.dtype) for path in paths]
    if extractor == "unnamed":  # nothing but the content tells such files apart
        extractor = f"unnamed-{parts[0].key['files'][0][:8]}"
    return VisualStore(parts, extractor, settings.colour_order or colour_order)


def _origin(data_set: str, path: Path) -> tuple[str, str]:
    for published in _published(data_set):
        if path.name.partition(".")[0] in (name.partition(".")[0] for name in published.files):
            return published.extractor, published.colour_order
    return "unnamed", "unknown"


def convert_feature_file(path: Path, dtype: str) -> Artefact:
    if path.suffix in (".h5", ".hdf5"):
        raise UserError(f"Name the info file that goes with {path}, such as gqa_objects_info.json.")
    if path.is_dir():
        # Reading 100,000 files at every start would cost too much, so their content is sampled.
        files = npz_files(path)
        hashes = [sizes_fingerprint(files), *map(verified_sha256, files[:: len(files) // 32 + 1])]
        return build_store_part(path.name, {"files": [digest(hashes)]}, partial(read_npz_folder, path), dtype)
    is_hdf5 = "_info.json" in path.name
    files = [path, *hdf5_chunks(path)] if is_hdf5 else [path]
    key = {"files": [verified_sha256(file) for file in files]}
    return build_store_part(path.name, key, partial(read_gqa_hdf5 if is_hdf5 else read_tsv, path), dtype)
