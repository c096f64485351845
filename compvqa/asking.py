"""`compvqa ask`: one question to a trained or pre-trained model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from compvqa.config import Experiment
from compvqa.datamodules import Regions
from compvqa.evaluation.reports.example_pictures import with_boxes
from compvqa.library.images import as_stored
from compvqa.library.model import load
from compvqa.lightning_modules import Backbone
from compvqa.lightning_modules.checkpoint_format import SECTION
from compvqa.preparation import check_features, photo_extractor
from compvqa.run.folder import RunFolder
from compvqa.run.image_input import OwnEncoding, image_input
from compvqa.run.region_ranking import ground_words
from compvqa.run.restoring import restored_backbone
from compvqa.run.results import mined_concepts
from compvqa.sources.atomic import atomic_file
from compvqa.sources.corpus import open_corpus
from compvqa.sources.corpus.inputs import data_root
from compvqa.sources.errors import UserError
from compvqa.sources.language.content_words import ConceptSpans
from compvqa.sources.questions.question import image_key
from compvqa.sources.vision.photos import load_photo


@torch.no_grad()
def ask(
    path: Path, image: str, question: str, top: int = 5, save: Path | None = None, overrides: Sequence[str] = ()
) -> list[tuple[str, float | None]]:
    """The best answers with their sigmoid scores, or a generative backbone's one answer without a score.

    Args:
        path: a finished run; or a checkpoint, an export or an experiment with pre-trained weights.
        image: a photo, if the run extracted its own features; or an image id from its feature store.
        save: where to write the photo, with the region that each concept word is grounded in.
        overrides: as for `compvqa.load`.
    """
    run = RunFolder(Path(path))
    if overrides or not run.exists:
        if save:
            raise UserError("Only a run folder, with no overrides, can draw on the photo.")
        return load(path, overrides).predict(image, question, top)[0]
    if not (run.finished and run.last.exists()):
        raise UserError(f"{path} is not a finished training run.")
    experiment = run.experiment()
    checkpoint = run.checkpoint(experiment.reported_checkpoint)
    backbone = restored_backbone(checkpoint).eval()
    backbone.look_up_words([question], data_root(experiment.config.data))
    found, photo = _regions(experiment, backbone, checkpoint[SECTION], image)
    features, boxes = (torch.tensor(part)[None] for part in found)
    regions = Regions(features, boxes.float(), torch.ones(boxes.shape[:2]).bool())
    if save:
        if photo is None:
            raise UserError(f"The data root has no photo of image {image} to draw on.")
        spans = ConceptSpans(mined_concepts(run.manifest()["mining"]))(question)
        _save(with_boxes(load_photo(photo), ground_words(backbone, [question], regions, [spans])[0]), Path(save), photo)
    return backbone.best_answers(backbone(backbone.tokeniser([question]), regions), top)


def _save(picture: Image.Image, path: Path, original: Path) -> None:
    kind = Image.registered_extensions().get(path.suffix.lower())
    if kind not in Image.SAVE or path.resolve() == original.resolve():
        raise UserError(f"Cannot save as {path}. Name a new .png or .jpg file.")
    with atomic_file(path) as file:
        picture.save(file, kind)


def _regions(
    experiment: Experiment, backbone: Backbone, saved: dict[str, Any], image: str
) -> tuple[tuple[np.ndarray, np.ndarray], Path | None]:
    """The image's features and boxes, and its photo if there is one."""
    data, extractor = experiment.config.data, saved["features"]["extractor"]
    if Path(image).is_file():
        if isinstance(reader := image_input(experiment), OwnEncoding):
            return as_stored(backbone.read_photos([load_photo(Path(image))])[0], reader.dtype), Path(image)
        if found := reader.regions(Path(image), saved["features"]):
            return found, Path(image)
    corpus = open_corpus(
        data, training=False, answers=saved["blueprint"]["answers"], extract=photo_extractor(experiment)
    )
    check_features(saved["features"], corpus, "The run")
    # A file elsewhere may share a name with a stored image and show something else.
    is_foreign = Path(image).is_file() and not Path(image).resolve().is_relative_to(corpus.root.resolve())
    row = next((row for row in corpus.store.rows_of(np.array([image, image_key(Path(image).stem)])) if row >= 0), -1)
    if row < 0 or is_foreign:
        reason = "cannot be computed from a photo here" if Path(image).is_file() else f"include no image '{image}'"
        raise UserError(
            f"This run's features ({extractor}) {reason}. Give an image id, such as {corpus.store.image_ids[0]}."
        )
    return corpus.store.regions(row), corpus.photos().find(str(corpus.store.image_ids[row]))
