"""Finds photos by image id, and decodes them in one way."""

import math
import os
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path, PurePosixPath

import numpy as np
from PIL import Image, ImageOps

from compvqa.sources.errors import UserError, some_of
from compvqa.sources.fingerprints import sha256
from compvqa.sources.io.limits import MAX_PIXELS
from compvqa.sources.progress import progress
from compvqa.sources.questions.question import image_key

_FOLDERS = (
    "images",
    "allImages/images",
    "train2014",
    "val2014",
    "test2015",
    "train2017",
    "val2017",
    "test2017",
    "images/train2014",
    "images/val2014",
)
_UNPADDED = "/"  # marks a number whose file name has leading zeros, as COCO's of 2017 have
_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif")


def load_photo(path: Path) -> Image.Image:
    """The photo, upright and in RGB, whatever its mode. Transparent parts become white."""
    try:
        with Image.open(path) as stored:
            if stored.width * stored.height > MAX_PIXELS:
                raise ValueError(f"it has more than {MAX_PIXELS:,} pixels")
            return in_rgb(stored)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise UserError(f"Cannot decode the photo {path}: {error}. Replace the file.") from error


def in_rgb(photo: Image.Image) -> Image.Image:
    """As `load_photo`, for one that is open already."""
    photo = ImageOps.exif_transpose(photo)
    if photo.mode.startswith(("I", "F")):  # deep grey, which `convert` would clip to white
        photo = Image.fromarray(_in_eight_bits(np.asarray(photo)))
    if photo.has_transparency_data:
        photo = Image.alpha_composite(Image.new("RGBA", photo.size, "white"), photo.convert("RGBA"))
    return photo.convert("RGB")


def _in_eight_bits(values: np.ndarray) -> np.ndarray:
    """Sensors put 10, 12 or 14 bits into 16, and no file says which. The fewest that hold the values are assumed."""
    if not np.isfinite(values).all():
        raise ValueError("some of its pixels are not numbers")
    values = values.astype(np.float64) - min(values.min(), 0)
    if values.max() <= 1:  # floats from 0 to 1, or a mask
        return (values * 255).round().astype(np.uint8)
    bits = max(8, 2 * math.ceil(int(values.max()).bit_length() / 2))
    return (values // 2 ** (bits - 8)).astype(np.uint8)


def usual_folders(root: Path) -> list[Path]:
    return [root / name for name in _FOLDERS]


class Photos:
    """The photos of a data root, by id in GQA's or COCO's folders or in the given ones, or by path below the root.

    Args:
        home: the folder of a table whose cells name these photos. What lies there comes first, and an id that fits
            several different photos is an error.
    """

    def __init__(
        self, root: Path, remedy: str, folders: Sequence[Path] | None = None, home: Path | None = None
    ) -> None:
        self._folders = usual_folders(root) if folders is None else folders
        self.root, self._remedy, self._home = root, remedy, home
        near = [*usual_folders(home), home] if home else []
        self._tiers = [near, [folder for folder in self._folders if folder not in near]]
        self._bases = list(map(str, dict.fromkeys([*near[-1:], *near, root, *self._folders])))

    @cached_property
    def _by_id(self) -> list[dict[str, list[str]]]:
        """Per tier of folders, the files that each id may stand for."""
        return [_listed(folders) for folders in self._tiers]

    def __len__(self) -> int:
        return len({key for tier in self._by_id for key in tier if not key.startswith(_UNPADDED)})

    def find(self, image_id: str) -> Path | None:
        if "." in image_id or "/" in image_id:
            places = (os.path.join(base, image_id) for base in self._bases)  # noqa: PTH118 - pathlib is slow
            if found := next(filter(os.path.isfile, places), None):
                is_near = self._home is None or found.startswith(os.path.join(self._home, ""))  # noqa: PTH118
                return Path(found) if is_near or not self._has_its_folder(image_id) else None
        for tier in self._by_id:
            if files := tier.get(image_id) or tier.get(_UNPADDED + image_id.lstrip("0")):
                if self._home and len(files) > 1 and len({sha256(Path(file)) for file in files}) > 1:
                    raise UserError(f"The image id '{image_id}' fits {some_of(files)}. Give the photo's path instead.")
                return Path(files[0])
        return None

    def _has_its_folder(self, image_id: str) -> bool:
        """If the folder that a cell names lies beside the table, a namesake elsewhere is another photo."""
        folder = image_id.rpartition("/")[0]
        return (
            self._home is not None
            and bool(folder)
            and (self._home / folder).is_dir()
            and not (self._home / image_id).exists()
        )

    def paths(self, image_ids: Iterable[str], purpose: str) -> list[Path]:
        found = [(image_id, self.find(image_id)) for image_id in progress(image_ids, "finding photos", unit=" photos")]
        if missing := [image_id for image_id, path in found if path is None]:
            raise UserError(
                f"Photos are needed for {purpose}, and {self._home or self.root} lacks {len(missing)} of {len(found)} "
                f"({some_of(missing)}). {self._remedy}"
            )
        return [path for _, path in found if path]


def _listed(folders: Iterable[Path]) -> dict[str, list[str]]:
    files: dict[str, list[str]] = {}
    for folder in filter(Path.is_dir, folders):
        with os.scandir(folder) as entries:
            named = [(entry.name.rpartition("."), entry.path) for entry in entries]
        suffixes = {suffix.lower(): rank for rank, suffix in enumerate(_SUFFIXES)}
        photos = [
            (rank, path, stem)
            for (stem, _, end), path in named
            if (rank := suffixes.get(f".{end.lower()}")) is not None
        ]
        for _, path, stem in sorted(photos):
            files.setdefault(image_key(stem), []).append(path)
            if stem.isdecimal() and stem.startswith("0"):
                files.setdefault(_UNPADDED + stem.lstrip("0"), []).append(path)
    return files


def other_names(image_id: str) -> list[str]:
    """What a feature file may call the photo that a table names by file name, or by a padded or unpadded number."""
    name = PurePosixPath(image_id)
    stem = name.stem if name.suffix.lower() in _SUFFIXES else name.name
    numbers = [stem.lstrip("0") or "0", stem.zfill(12)] if stem.isdecimal() else []
    return [name.name, image_key(stem), *numbers]
