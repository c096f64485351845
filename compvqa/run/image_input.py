"""How a backbone's image input is made from photos: as patches, as extracted features, or by its own encoder."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from compvqa.config import Experiment
from compvqa.launch.topology import preparation_device
from compvqa.mining.encoders.feature_extraction import (
    PendingStore,
    extract_store,
    extracted,
    extractor_name,
    load_extractor,
)
from compvqa.sources.vision.encoded import EncodedStore, PhotoEncoder, WholePhotoStore
from compvqa.sources.vision.features import FeatureSettings
from compvqa.sources.vision.photos import load_photo
from compvqa.sources.vision.pixels import PixelGrid, checked_pixel_store, with_photos_checked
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


@dataclass(frozen=True)
class OwnEncoding:
    encoder: PhotoEncoder
    dtype: str
    device: str

    def extractor(self, dry: bool = False) -> Extract:
        name, load = self.encoder.name(), partial(self.encoder.load, self.device)
        if not self.encoder.is_cached:
            return lambda splits: with_photos_checked(WholePhotoStore(name, splits), splits)
        if dry:
            return partial(PendingStore, name)
        return partial(extracted, name, load, 4 if self.device == "cpu" else 32, self.dtype, EncodedStore)

    def fetch(self) -> None:
        """The backbone fetches its own."""


def image_input(experiment: Experiment) -> Patches | ExtractedFeatures | OwnEncoding:
    config, settings = experiment.config, experiment.backbone_settings
    if encoder := settings.photo_encoder():
        return OwnEncoding(encoder, config.data.features.dtype, preparation_device(config.trainer))
    if settings.pixels:
        return Patches(settings.pixels)
    required = settings.pretrained.extractor if settings.pretrained else None
    return ExtractedFeatures(config.data.features, required, preparation_device(config.trainer))
