"""How a backbone's image input is made from photos: as patches of pixels, or as extracted region features."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from compvqa.config import Experiment
from compvqa.launch.topology import preparation_device
from compvqa.mining.encoders.feature_extraction import PendingStore, extract_store, extractor_name, load_extractor
from compvqa.sources.vision.features import FeatureSettings
from compvqa.sources.vision.photos import load_photo
from compvqa.sources.vision.pixels import PixelGrid, checked_pixel_store
from compvqa.sources.vision.store import Extract


@dataclass(frozen=True)
class Patches:
    grid: PixelGrid

    def extractor(self, dry: bool = False) -> Extract:
        return partial(checked_pixel_store, self.grid)

    def fetch(self) -> None:
        """Nothing but the photos is needed."""

    def regions(self, photo: Path, trained_on: Mapping[str, Any]) -> tuple[np.ndarray, np.ndarray]:
        return self.grid.regions(load_photo(photo))


@dataclass(frozen=True)
class ExtractedFeatures:
    settings: FeatureSettings
    required: str | None  # the extractor that the backbone's published weights need
    device: str

    def extractor(self, dry: bool = False) -> Extract | None:
        """None for weights that need published features, which hours of extraction would not give.

        Args:
            dry: encode no photo, so that everything else can be checked first.
        """
        if self.required is not None and self.required != extractor_name(self.settings.from_photos):
            return None
        if dry:
            return partial(PendingStore, extractor_name(self.settings.from_photos))
        return partial(extract_store, self.settings.from_photos, self.settings.dtype, self.device)

    def fetch(self) -> None:
        load_extractor(self.settings.from_photos, "cpu")

    def regions(self, photo: Path, trained_on: Mapping[str, Any]) -> tuple[np.ndarray, np.ndarray] | None:
        """Features and boxes, or None if a model that was `trained_on` other features could not use them."""
        if trained_on["extractor"] != extractor_name(self.settings.from_photos):
            return None
        return load_extractor(self.settings.from_photos, "cpu")([load_photo(photo)])[0]


def image_input(experiment: Experiment) -> Patches | ExtractedFeatures:
    config, settings = experiment.config, experiment.backbone_settings
    if settings.pixels:
        return Patches(settings.pixels)
    required = settings.pretrained.extractor if settings.pretrained else None
    return ExtractedFeatures(config.data.features, required, preparation_device(config.trainer))
