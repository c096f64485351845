"""Finds photos by image id, and decodes them in one way."""

import os
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from compvqa.sources.errors import UserError, some_of
from compvqa.sources.io.limits import MAX_PIXELS
from compvqa.sources.questions.question import image_key

_FOLDERS = (
    "images",
    "allImages/images",
    "train2014",
    "val2014",
    "test2015",
    "images/train2014",
    "images/val2014",
)
_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp")


def load_photo(path: Path) -> Image.Image:
    """The photo, upright and in RGB, whatever its mode. Transparent parts become white."""
    try:
        with Image.open(path) as stored:
            if stored.width * stored.height > MAX_PIXELS:
                raise ValueError(f"it has more than {MAX_PIXELS:,} pixels")
            photo = ImageOps.exif_transpose(stored)
        if photo.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
            photo = Image.fromarray((np.asarray(photo) >> 8).astype(np.uint8))
        if photo.has_transparency_data:
            photo = Image.alpha_composite(Image.new("RGBA", photo.size, "white"), photo.convert("RGBA"))
        return photo.convert("RGB")
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise UserError(f"Cannot decode the photo {path}: {error}. Replace the file.") from error


def usual_folders(root: Path) -> list[Path]:
    return [root / name for name in _FOLDERS]


class Photos:
    """The photos of a data root, by id in GQA's or COCO's folders or in the given ones, or by path below the root."""

    def __init__(self, root: Path, remedy: str, folders: Sequence[Path] | None = None) -> None:
        self._folders = usual_folders(root) if folders is None else folders
        self.root, self._remedy = root, remedy

    @cached_property
    def _paths(self) -> dict[str, str]:
        paths: dict[str, str] = {}
        for folder in self._folders:
            if folder.is_dir():
                with os.scandir(folder) as entries:
                    for entry in sorted(entries, key=lambda entry: entry.name):
                        stem, dot, suffix = entry.name.rpartition(".")
                        if (dot + suffix).lower() in _SUFFIXES:
                            paths.setdefault(image_key(stem), entry.path)
        return paths

    def __len__(self) -> int:
        return len(self._paths)

    def find(self, image_id: str) -> Path | None:
        if image_id not in self._paths and "." in image_id:
            places = (folder / image_id for folder in (self.root, *self._folders))
            if found := next(filter(Path.is_file, places), None):
                self._paths[image_id] = str(found)
        return Path(self._paths[image_id]) if image_id in self._paths else None

    def paths(self, image_ids: Iterable[str], purpose: str) -> list[Path]:
        wanted = list(image_ids)
        if missing := [image_id for image_id in wanted if self.find(image_id) is None]:
            raise UserError(
                f"Photos are needed for {purpose}, and {self.root} lacks {len(missing)} of {len(wanted)} "
                f"({some_of(missing)}). {self._remedy}"
            )
        return [Path(self._paths[image_id]) for image_id in wanted]
