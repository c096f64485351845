"""Turns a path, a PIL image or a stored image's id into the regions that a trained model reads."""

import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from compvqa.datamodules import DataSettings
from compvqa.library.saved import Saved
from compvqa.lightning_modules import Backbone
from compvqa.mining.encoders.feature_extraction import FROM_PHOTOS, extractor_name, load_extractor
from compvqa.sources.corpus.inputs import find_photos, find_questions
from compvqa.sources.errors import UserError, some_of
from compvqa.sources.progress import progress
from compvqa.sources.validation import validated
from compvqa.sources.vision.features import FeatureSettings, find_feature_files, open_feature_store
from compvqa.sources.vision.photos import in_rgb, load_photo, other_names
from compvqa.sources.vision.store import VisualStore

Picture = Path | Image.Image
Found = Picture | tuple[VisualStore, int]
FeaturesAndBoxes = tuple[np.ndarray, np.ndarray]


class ImageReader:
    """Reads images as the model's training did."""

    def __init__(self, saved: Saved, backbone: Backbone, device: str) -> None:
        self._saved, self._pixels, self._device = saved, backbone.settings.pixels, device
        self._own = backbone.read_photos if backbone.settings.photo_encoder() else None
        self.extractor: str = saved.section["features"]["extractor"]
        self.reads_photos = bool(self._pixels or self._own) or self.extractor.startswith(FROM_PHOTOS)
        self._stores: dict[bool, VisualStore | None] = {}

    @cached_property
    def features(self) -> FeatureSettings:
        values = self._saved.config.get("data", {}).get("features")
        if values is None and (
            grid := re.fullmatch(r"timm:(.*):grid(\d+)", self.extractor)
        ):  # a lone, older checkpoint
            values = {"from_photos": {"model": grid[1], "grid": int(grid[2])}}
        return validated(FeatureSettings, values or {}, "data.features")

    @cached_property
    def data(self) -> DataSettings | None:
        """The settings that say where its stored images are. An export has no such place, unless it is given one."""
        values = self._saved.config.get("data")
        return (
            validated(DataSettings, values, "data")
            if values and (values["root"] or not self._saved.is_export)
            else None
        )

    def find_all(self, images: Sequence[Any]) -> list[Found]:
        """Every image is found and every photo decoded first, so that a bad one does not end the work halfway."""
        found = [self._find(image) for image in progress(images, "finding images", unit=" images")]
        if missing := [str(image) for image, each in zip(images, found, strict=True) if each is None]:
            raise UserError(
                f"Cannot find {len(missing)} of the {len(images)} images ({some_of(missing)}). {self._remedy()}"
            )
        files = [each for each in found if isinstance(each, Path)]
        with ThreadPoolExecutor() as pool:
            faults = list(filter(None, progress(pool.map(_fault_of, files), "checking photos", total=len(files))))
        if faults:
            raise UserError(
                "\n".join(faults[:10] + [f"{len(faults)} photos cannot be read in all."] * (len(faults) > 10))
            )
        return [each for each in found if each is not None]

    def regions(self, images: Sequence[Found]) -> list[FeaturesAndBoxes]:
        if not self.reads_photos:
            return [each[0].regions(each[1]) for each in images if isinstance(each, tuple)]
        photos = [
            load_photo(each) if isinstance(each, Path) else in_rgb(each)
            for each in images
            if not isinstance(each, tuple)
        ]
        if self._pixels:
            return list(map(self._pixels.regions, photos))
        return [as_stored(each, self.features.dtype) for each in (self._own or self._extract)(photos)]

    @cached_property
    def _extract(self) -> Callable[[list[Image.Image]], list[FeaturesAndBoxes]]:
        if extractor_name(self.features.from_photos) != self.extractor:
            raise UserError(
                f"The model was trained on the features {self.extractor}, and '{self.features.from_photos.model}' is "
                "missing or has changed. Name its folder with data.features.from_photos.model=FOLDER."
            )
        return load_extractor(self.features.from_photos, self._device)

    def _find(self, image: Any) -> Found | None:
        path = None if isinstance(image, Image.Image) else Path(str(image)).expanduser()
        if self.reads_photos:
            if path is None or path.is_file():
                return path or image
            fitting = {found.resolve() for photos in self._photos if (found := photos.find(str(image)))}
            if len(fitting) > 1:
                raise UserError(f"The image '{image}' fits {some_of(sorted(fitting))}. Give the photo's path.")
            return next(iter(fitting), None)
        # A file elsewhere may share a name with a stored image and show something else.
        if path is None or (path.is_file() and not any(self._is_stored(path))):
            raise UserError(
                f"This model reads precomputed region features ({self.extractor}), so it cannot read a new photo. "
                "Give the id of an image in its feature files. A model can read any photo if it was trained with "
                "data.features.source=photos, or on a backbone that takes pixels."
            )
        names = np.array([str(image), *other_names(str(image))])
        stores = filter(None, map(self._store, (False, True)))
        return next(((store, int(row)) for store in stores for row in store.rows_of(names) if row >= 0), None)

    def _is_stored(self, path: Path) -> Iterator[bool]:
        found = (photos.find(name) for photos in self._photos for name in other_names(path.name))
        return (each is not None and each.samefile(path) for each in found)

    @cached_property
    def _photos(self) -> list[Any]:
        """For each of the data's splits, its photos."""
        if self.data is None:
            return []
        tables: list[dict[str, list[Path]]] = []
        for split in self.data.files:
            with suppress(UserError):  # the photos may outlive their tables
                tables.append({split: find_questions(self.data, split).paths})
        return [find_photos(self.data, self.data.data_set.root, each) for each in [*tables, {}]]

    def _store(self, with_training: bool) -> VisualStore | None:
        """The evaluated splits' features are tried first, which may spare converting all the training images."""
        if with_training not in self._stores and (data := self.data):
            splits = [*data.evaluate, *[data.train] * with_training]
            files = find_feature_files(data.name, data.data_set.root, data.features, splits)
            store = self._stores[with_training] = open_feature_store(data.name, files, data.features) if files else None
            if store and store.identity != self._saved.section["features"]:
                raise UserError(
                    f"The model needs the features {self._saved.section['features']}, not {store.identity}."
                )
        return self._stores.get(with_training)

    def _remedy(self) -> str:
        if self.reads_photos:
            return "Give each photo's path."
        return f"This model reads stored features ({self.extractor}). Say where they are with data.root=FOLDER."


def as_stored(image: FeaturesAndBoxes, dtype: str) -> FeaturesAndBoxes:
    """Rounded as in a feature store, so that the answers are those of an evaluation."""
    features, boxes = image
    return features if features.dtype == np.uint8 else features.astype(dtype), boxes.astype(np.float32)


def _fault_of(path: Path) -> str | None:
    try:
        load_photo(path)
    except UserError as error:
        return str(error)
    return None
