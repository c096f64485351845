"""Finds an experiment's input files, and says all that is missing at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from compvqa.sources.author_labels import AUTHOR_FILES
from compvqa.sources.catalogue import download_remedy, download_unfinished, manual_sources
from compvqa.sources.corpus_settings import CorpusSettings
from compvqa.sources.errors import UserError
from compvqa.sources.features import expected_feature_files, find_feature_files
from compvqa.sources.files import find_file, locate
from compvqa.sources.layouts import LAYOUTS
from compvqa.sources.photos import Photos
from compvqa.sources.vqa import VISUAL_GENOME_FILES, is_visual_genome


def data_root(settings: CorpusSettings) -> Path:
    if settings.toy:
        from compvqa.sources.toy.writer import toy_root

        return toy_root(settings.toy, settings.name)
    return Path(settings.root).expanduser() if settings.root else Path("data", settings.name)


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
        if split in settings.files:
            questions[split] = [locate(name, root, f"data.files.{split}") for name in settings.files[split]]
        elif settings.author_labels and split in AUTHOR_FILES:
            questions[split] = manual(AUTHOR_FILES[split])
        else:
            questions[split], lack = LAYOUTS[settings.name].find(split, root)
            missing["questions"] += [lack] if lack else []
    extras = manual(VISUAL_GENOME_FILES) if settings.visual_genome and settings.train in splits else []
    if extras:
        questions[settings.train] += extras
    uses_extras = settings.visual_genome or any(map(is_visual_genome, questions.get(settings.train, [])))
    if uses_extras and (tainted := [s for s in settings.evaluation_splits if s.startswith(("val", "sps_"))]):
        raise UserError(
            f"Visual Genome's questions are about val2014 photos too, so a run that trains on them cannot be scored "
            f"on {tainted[0]}. Set data.evaluate=[testdev], or leave them out."
        )

    source, features = settings.features.source, []
    if source != "photos":
        features = find_feature_files(settings.name, root, settings.features, [*splits, *["val"] * uses_extras])
    if not features and source == "photos" and not len(Photos(root, "")):
        missing["features"].append("photos to extract features from")
    elif not features and source != "photos" and not (can_extract and source == "auto" and len(Photos(root, ""))):
        missing["features"].append(f"region features: {expected_feature_files(settings.name)}, or data.features.files")
    return Inputs(root, questions, features, missing)


def parts_to_download(settings: CorpusSettings, inputs: Inputs, photos: bool) -> list[str]:
    """Which of questions, features and photos the published archives would have to supply."""
    extracts = settings.features.source == "photos"
    lacks = {
        "questions": inputs.missing["questions"],
        "features": inputs.missing["features"] and not extracts,
        "photos": (photos or extracts) and not len(Photos(inputs.root, "")),
    }
    return [part for part, lacking in lacks.items() if lacking or download_unfinished(settings.name, inputs.root, part)]
