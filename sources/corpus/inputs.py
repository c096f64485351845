"""Finds an experiment's input files, and says all that is missing at once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from compvqa.sources.corpus.settings import PAPER_PAIRS, REDRAWN_SPLITS, CorpusSettings
from compvqa.sources.datasets.author_labels import AUTHOR_FILES
from compvqa.sources.datasets.catalogue import download_remedy, download_unfinished, manual_sources
from compvqa.sources.datasets.layouts import LAYOUTS
from compvqa.sources.datasets.own import embedded_photos, read_own_table, table_files
from compvqa.sources.datasets.vqa import VISUAL_GENOME_FILES, is_visual_genome
from compvqa.sources.errors import UserError
from compvqa.sources.io.files import find_file, locate
from compvqa.sources.questions.table import QuestionTable, build_table
from compvqa.sources.vision.features import expected_feature_files, find_feature_files
from compvqa.sources.vision.photos import Photos, usual_folders


def data_root(settings: CorpusSettings) -> Path:
    if settings.toy:
        from compvqa.sources.datasets.toy.writer import toy_root

        return toy_root(settings.toy, settings.name)
    if settings.root:
        return Path(settings.root).expanduser()
    return Path() if settings.name == "table" else Path("data", settings.name)


def sps_root(settings: CorpusSettings) -> Path:
    if settings.sps_root and not Path(settings.sps_root).expanduser().is_dir():
        raise UserError(f"data.sps_root: there is no folder {settings.sps_root}.")
    return Path(settings.sps_root).expanduser() if settings.sps_root else data_root(settings)


def with_benchmarks_found(settings: CorpusSettings) -> CorpusSettings:
    """Settle `sps` and `ood` where they are left to the files. Half a benchmark counts, so that it is reported."""

    def has(splits: Sequence[str], root: Path) -> bool:
        return any(split in settings.files or LAYOUTS[settings.name].find(split, root)[0] for split in splits)

    found: dict[str, Any] = {}
    if settings.sps is None:
        found["sps"] = [kind for kind in PAPER_PAIRS if has([f"sps_{kind}_a", f"sps_{kind}_b"], sps_root(settings))]
    if settings.ood is None:
        found["ood"] = settings.name == "gqa" and has(["ood_head", "ood_tail"], data_root(settings))
    return settings.model_copy(update=found)


def open_table(settings: CorpusSettings, split: str, paths: Sequence[Path]) -> QuestionTable:
    if settings.name == "table" and split in settings.files:
        return build_table(paths, partial(read_own_table, settings.columns), columns=settings.columns.model_dump())
    return build_table(paths, LAYOUTS[settings.name].read)


def find_photos(settings: CorpusSettings, root: Path, questions: Mapping[str, list[Path]]) -> Photos:
    folders: list[Path | None] = [*usual_folders(root)]
    if settings.name == "table":
        tables = [path for split, paths in questions.items() if split in settings.files for path in paths]
        folders += [path.parent for path in tables]
        folders += [embedded_photos(path, settings.columns.names()["image"], keyed_by_id=False) for path in tables]
    for name in settings.photo_tables:
        folders += [
            embedded_photos(p, ["image"], keyed_by_id=True) for p in table_files(name, root, "data.photo_tables")
        ]
    return Photos(root, download_remedy(settings.name, root), [folder for folder in dict.fromkeys(folders) if folder])


@dataclass(frozen=True)
class Inputs:
    """What the data root has for some splits.

    Attributes:
        features: empty where they are to be extracted from photos.
        missing: what it lacks, by part: questions, features or manual (files behind a browser).
    """

    root: Path
    questions: dict[str, list[Path]]
    features: list[Path]
    missing: dict[str, list[str]]

    def require(self, data_set: str, parts: Sequence[str] = ("questions", "features", "manual")) -> None:
        if lacking := [part for part in parts if self.missing[part]]:
            state = "lacks" if self.root.is_dir() else "does not exist. It should hold"
            lines = [f"The data root {self.root} {state}:", *(f"  {x}" for part in lacking for x in self.missing[part])]
            remedy = [] if lacking == ["manual"] else [download_remedy(data_set, self.root)]
            raise UserError("\n".join(lines + remedy))


def find_inputs(settings: CorpusSettings, splits: Sequence[str], text_only: Sequence[str], can_extract: bool) -> Inputs:
    """Look for the questions and features of `splits`.

    Args:
        text_only: further splits, of which no images are needed.
        can_extract: whether photos may stand in for feature files.
    """
    root, questions = data_root(settings), {}
    missing: dict[str, list[str]] = {"questions": [], "features": [], "manual": []}

    def manual(names: Sequence[str]) -> list[Path]:
        found = {name: find_file(root, name) for name in names}
        missing["manual"] += [manual_sources(name, root) for name, path in found.items() if path is None]
        return [path for path in found.values() if path]

    for split in dict.fromkeys([*splits, *text_only]):
        if split in settings.files and settings.name == "table":
            questions[split] = [
                p for name in settings.files[split] for p in table_files(name, root, f"data.files.{split}")
            ]
        elif split in settings.files:
            questions[split] = [locate(name, root, f"data.files.{split}") for name in settings.files[split]]
        elif settings.author_labels and split in AUTHOR_FILES:
            questions[split] = manual(AUTHOR_FILES[split])
        else:
            questions[split], lack = LAYOUTS[settings.name].find(
                split, sps_root(settings) if split.startswith("sps_") else root
            )
            missing["questions"] += [lack] if lack else []
    extras = manual(VISUAL_GENOME_FILES) if settings.visual_genome and settings.train in splits else []
    if extras:
        questions[settings.train] += extras
    uses_extras = settings.visual_genome or any(map(is_visual_genome, questions.get(settings.train, [])))
    if uses_extras and (
        tainted := [s for s in settings.evaluation_splits if s.startswith(("val", "sps_", "rephrasings"))]
    ):
        raise UserError(
            f"Visual Genome's questions are about val2014 photos too, so a run that trains on them cannot be scored "
            f"on {tainted[0]}. Set data.evaluate=[testdev], or leave them out."
        )

    source, features = settings.features.source, []
    if source != "photos":
        with_images = [split for split in splits if split not in REDRAWN_SPLITS] + ["val"] * uses_extras
        features = find_feature_files(settings.name, root, settings.features, with_images)
    if not features:
        # A table names its photos by path, so those that are missing are reported one by one later.
        has_photos = settings.name == "table" or len(find_photos(settings, root, questions))
        if source == "photos" and not has_photos:
            missing["features"].append("photos to extract features from")
        elif source != "photos" and not (can_extract and source == "auto" and has_photos):
            missing["features"].append(
                f"region features: {expected_feature_files(settings.name)}, or data.features.files"
            )
    return Inputs(root, questions, features, missing)


def parts_to_download(settings: CorpusSettings, inputs: Inputs, photos: bool) -> list[str]:
    """Which of questions, features and photos the published archives would have to supply."""
    if settings.name == "table":
        return []
    extracts = settings.features.source == "photos"
    lacks = {
        "questions": inputs.missing["questions"],
        "features": inputs.missing["features"] and not extracts,
        "photos": (photos or extracts) and not len(Photos(inputs.root, "")),
    }
    return [part for part, lacking in lacks.items() if lacking or download_unfinished(settings.name, inputs.root, part)]
