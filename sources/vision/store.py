"""The visual store: region features in a few large, memory-mapped files."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from hashlib import blake2b
from pathlib import Path
from typing import Any

import numpy as np

from compvqa.sources.atomic import read_json, write_json
from compvqa.sources.cache import Artefact, build_once, digest
from compvqa.sources.errors import UserError
from compvqa.sources.progress import progress

_COMMIT_EVERY = 1000
_BOX_SLACK = 0.05  # of the image's side; detectors overshoot the frame a little
_FILES = ("features.bin", "boxes.bin", "index.tsv")


@dataclass(frozen=True)
class ImageRegions:
    """One image as a reader found it: features [regions, width], and boxes [regions, 4] as pixel corners."""

    image_id: str
    features: np.ndarray
    boxes: np.ndarray
    size: tuple[float, float]  # width, height
    place: str  # file and row, for messages


# Yields a source's images in a fixed order, after skipping the given number.
RegionReader = Callable[[int], Iterator[ImageRegions]]


class VisualStore:
    """The images of several converted sources under one numbering. Of two equal ids, the first wins."""

    def __init__(self, parts: Sequence[Artefact], extractor: str, colour_order: str) -> None:
        self.parts, self.extractor, self.colour_order = list(parts), extractor, colour_order
        widths = {part.report["width"] for part in parts}
        if len(widths) != 1:
            found = ", ".join(f"{part.report['source']}: {part.report['width']}" for part in parts)
            raise UserError(f"The feature files differ in width ({found}). Use files of one extractor.")
        self.width: int = widths.pop()
        self.image_ids = np.concatenate([part.array("image_ids") for part in parts])
        self._by_id = np.argsort(self.image_ids, kind="stable")
        self._first_rows = np.cumsum([0] + [part.report["images"] for part in parts])
        self._offsets = [np.asarray(part.array("offsets")) for part in parts]
        self._features = [_map(part, "features.bin", part.key["dtype"], self.width) for part in parts]
        self._boxes = [_map(part, "boxes.bin", "float32", 4) for part in parts]

    def __reduce__(self) -> tuple[Any, ...]:
        return VisualStore, (self.parts, self.extractor, self.colour_order)

    @property
    def identity(self) -> dict[str, Any]:
        """What a checkpoint must agree with."""
        return {"extractor": self.extractor, "colour_order": self.colour_order, "width": self.width}

    def fingerprint(self, rows: np.ndarray) -> str:
        """Of the parts that hold `rows`, so that it does not depend on what else was opened."""
        used = np.unique(np.searchsorted(self._first_rows, rows, side="right") - 1)
        return digest([self.parts[part].fingerprint for part in used])

    def rows_of(self, image_ids: np.ndarray) -> np.ndarray:
        """Each id's row, or -1 where the store lacks it."""
        places = np.searchsorted(self.image_ids[self._by_id], image_ids).clip(max=len(self._by_id) - 1)
        rows = self._by_id[places]
        return np.where(self.image_ids[rows] == image_ids, rows, -1)

    def regions(self, row: int) -> tuple[np.ndarray, np.ndarray]:
        """Features [regions, width] and boxes [regions, 4] as x1, y1, x2, y2 in 0..1."""
        part = int(np.searchsorted(self._first_rows, row, side="right")) - 1
        local = row - self._first_rows[part]
        span = slice(self._offsets[part][local], self._offsets[part][local + 1])
        return self._features[part][span], self._boxes[part][span]

    def same_image(self, first: int, second: int) -> bool:
        return np.array_equal(self.regions(first)[0], self.regions(second)[0])

    def gather(self, rows: Sequence[int] | np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Zero-padded features [n, R, width] and boxes [n, R, 4], and a mask [n, R], True on real regions."""
        images = [self.regions(row) for row in rows]
        counts = np.array([len(boxes) for _, boxes in images])
        features = np.zeros((len(images), counts.max(), self.width), images[0][0].dtype)
        boxes = np.zeros((len(images), counts.max(), 4), np.float32)
        for index, (image, count) in enumerate(zip(images, counts, strict=True)):
            features[index, :count], boxes[index, :count] = image
        return features, boxes, np.arange(counts.max()) < counts[:, None]


# Builds a store from each split's photos by image id.
Extract = Callable[[Sequence[dict[str, Path]]], VisualStore]


def _map(part: Artefact, name: str, dtype: str, width: int) -> np.ndarray:
    return np.asarray(np.memmap(part.folder / name, dtype, "r")).reshape(-1, width)


def build_store_part(source: str, key: dict[str, Any], read: RegionReader, dtype: str, wait: bool = True) -> Artefact:
    """Convert one source, streaming. An interrupted conversion goes on from its last commit."""
    build = partial(_convert, source, read, dtype)
    return build_once("features", {**key, "dtype": dtype}, build, resumable=True, wait=wait)


def _convert(source: str, read: RegionReader, dtype: str, folder: Path) -> dict[str, Any]:
    commit = folder / "commit.json"
    state: dict[str, Any] = read_json(commit) if commit.exists() else {"read": 0, "width": None, "sizes": [0, 0, 0]}
    for name, size in zip(_FILES, state["sizes"], strict=True):
        (folder / name).touch()
        os.truncate(folder / name, size)
    contents = {image_id: content for image_id, _, content in _read_index(folder)}
    images = progress(read(state["read"]), f"converting {source}", unit=" images", initial=state["read"])
    with (
        (folder / _FILES[0]).open("ab") as features_file,
        (folder / _FILES[1]).open("ab") as boxes_file,
        (folder / _FILES[2]).open("ab") as index_file,
    ):
        files = (features_file, boxes_file, index_file)
        for image in images:
            state["read"] += 1
            state["width"] = state["width"] or image.features.shape[1]
            features, boxes = _checked_features(image, state["width"], dtype), _scaled_boxes(image)
            content = blake2b(features.tobytes(), digest_size=8).hexdigest()
            if image.image_id not in contents:
                contents[image.image_id] = content
                features_file.write(features.tobytes())
                boxes_file.write(boxes.tobytes())
                index_file.write(f"{image.image_id}\t{len(boxes)}\t{content}\n".encode())
            elif contents[image.image_id] != content:
                raise UserError(f"{image.place}: image {image.image_id} occurs twice, with other features.")
            if state["read"] % _COMMIT_EVERY == 0:
                for file in files:
                    file.flush()
                    os.fsync(file.fileno())
                write_json(commit, {**state, "sizes": [file.tell() for file in files]})
    if not contents:
        raise UserError(f"{source} holds no images.")
    np.save(folder / "image_ids.npy", np.array(list(contents)))
    np.save(folder / "offsets.npy", np.cumsum([0] + [int(count) for _, count, _ in _read_index(folder)]))
    return {"source": source, "images": len(contents), "width": state["width"]}


def _read_index(folder: Path) -> list[list[str]]:
    return [line.split("\t") for line in (folder / "index.tsv").read_text("utf-8").splitlines()]


def _checked_features(image: ImageRegions, width: int, dtype: str) -> np.ndarray:
    if not len(image.features):
        raise UserError(f"{image.place}: image {image.image_id} has no regions.")
    if image.features.shape[1] != width:
        raise UserError(f"{image.place}: features are {image.features.shape[1]} wide, earlier ones {width}.")
    with np.errstate(over="ignore"):
        features = image.features.astype(dtype)
    if not np.isfinite(features).all():
        raise UserError(f"{image.place}: image {image.image_id} has NaN or infinite features in {dtype}.")
    return features


def _scaled_boxes(image: ImageRegions) -> np.ndarray:
    """Pixel corners to corners in 0..1, refusing what would silently give the model wrong positions."""
    width, height = image.size
    where = f"{image.place}: image {image.image_id} ({width:g} x {height:g})"
    if image.boxes.shape != (len(image.features), 4):
        raise UserError(f"{where} has {len(image.features)} regions, but boxes of shape {image.boxes.shape}.")
    if min(width, height) <= 0 or not np.isfinite(image.boxes).all():
        raise UserError(f"{where} has an empty size or boxes that are not numbers.")
    boxes = image.boxes.astype(np.float32) / np.array([width, height, width, height], np.float32)
    if (boxes[:, 2:] < boxes[:, :2]).any():
        raise UserError(f"{where} has a box that ends before it starts. Boxes must be x1, y1, x2, y2.")
    if boxes.min() < -_BOX_SLACK or boxes.max() > 1 + _BOX_SLACK:
        raise UserError(f"{where} has boxes outside the frame. Are width and height swapped?")
    if image.boxes.max() <= 1 and max(width, height) > 2:
        raise UserError(f"{where} has boxes that are all zero or already scaled. They must be in pixels.")
    return boxes.clip(0, 1)
