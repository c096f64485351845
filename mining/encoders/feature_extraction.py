"""Region features from photos: a timm model's grid, or a transformers detector's objects."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch.nn import functional as F

from compvqa.sources.cache import Artefact, Busy, digest
from compvqa.sources.fingerprints import contents_fingerprint, file_hashes, model_fingerprint
from compvqa.sources.io.hub import check_numbers, load_pretrained, loading_model
from compvqa.sources.vision.conversion import ImageRegions, build_store_part
from compvqa.sources.vision.features import ExtractorSettings
from compvqa.sources.vision.photos import load_photo
from compvqa.sources.vision.pixels import cell_boxes
from compvqa.sources.vision.store import ExtractedStore, FromPhotos, VisualStore

_PART_SIZE = 8192
_KEY = "data.features.from_photos.model"
# Photos to each one's features [regions, width] and boxes [regions, 4] in 0..1.
Extract = Callable[[list[Image]], list[tuple[np.ndarray, np.ndarray]]]


class PendingStore(FromPhotos):
    """Stands for features that are yet to be extracted, so that everything else can be checked first."""

    def __init__(self, extractor: str, splits: Sequence[dict[str, Path]]) -> None:
        self.extractor, self.colour_order, self.width = extractor, "RGB", 0
        self.image_ids = np.array([key for photos in splits for key in photos])
        self.paths = np.array([str(path) for photos in splits for path in photos.values()])
        self._by_id = np.argsort(self.image_ids, kind="stable")

    def fingerprint(self, rows: np.ndarray) -> str:
        return "pending"


def extractor_name(settings: ExtractorSettings) -> str:
    """All that decides the features, since a checkpoint accepts only its own extractor's."""
    model = model_fingerprint(settings.model)
    if settings.library == "timm":
        return f"timm:{model}:grid{settings.grid}"
    return f"detector:{model}:{settings.min_regions}-{settings.max_regions}@{settings.threshold}"


def load_extractor(settings: ExtractorSettings, device: str) -> Extract:
    with loading_model(settings.model, _KEY):
        return (_grid if settings.library == "timm" else _detector)(settings, device)


def extract_store(
    settings: ExtractorSettings, dtype: str, device: str, splits: Sequence[dict[str, Path]]
) -> VisualStore:
    """Extract what the cache lacks. Processes that run this together take different parts.

    Args:
        splits: per split, its photos by image id.
    """
    name, extractor = extractor_name(settings), cache(lambda: load_extractor(settings, device))

    def read(photos: list[tuple[str, Path]], skip: int) -> Iterator[ImageRegions]:
        for start in range(skip, len(photos), settings.batch_size):
            batch = photos[start : start + settings.batch_size]
            pictures = [load_photo(path) for _, path in batch]
            for (key, path), picture, (features, boxes) in zip(batch, pictures, extractor()(pictures), strict=True):
                yield ImageRegions(key, features, boxes * np.tile(picture.size, 2), picture.size, str(path))

    def build(photos: list[tuple[str, Path]], wait: bool) -> Artefact:
        ids, files = [key for key, _ in photos], [path for _, path in photos]
        key = {"extractor": name, "ids": digest(ids), "photos": contents_fingerprint(files, [hashes[p] for p in files])}
        return build_store_part("photos", key, partial(read, photos), dtype, wait=wait, files=files)

    lists = [sorted(photos.items()) for photos in splits]
    paths = [path for photos in lists for _, path in photos]
    hashes = dict(zip(paths, file_hashes(paths), strict=True))
    parts = [photos[start : start + _PART_SIZE] for photos in lists for start in range(0, len(photos), _PART_SIZE)]
    built = {}
    for number, part in enumerate(parts):
        with suppress(Busy):
            built[number] = build(part, wait=False)
    return ExtractedStore(
        [built.get(number) or build(part, wait=True) for number, part in enumerate(parts)], name, paths
    )


def _grid(settings: ExtractorSettings, device: str) -> Extract:
    import timm

    name = f"local-dir:{settings.model}" if Path(settings.model).is_dir() else settings.model
    model: Any = timm.create_model(name, pretrained=True).to(device).eval()
    check_numbers(settings.model, model.state_dict())
    # The whole photo is squashed in: a centre crop would lose objects and falsify the cells' boxes.
    config = timm.data.resolve_model_data_config(model) | {"crop_pct": 1.0, "crop_mode": "squash"}
    transform, side = timm.data.create_transform(**config), settings.grid
    cells = cell_boxes(side, side)

    @torch.inference_mode()
    def extract(photos: list[Image]) -> list[tuple[np.ndarray, np.ndarray]]:
        maps = model.forward_features(torch.stack([transform(photo) for photo in photos]).to(device))
        if maps.ndim == 3:  # a transformer's tokens
            tokens = maps[:, getattr(model, "num_prefix_tokens", 0) :]
            maps = tokens.transpose(1, 2).unflatten(2, (round(tokens.shape[1] ** 0.5), -1))
        elif getattr(model, "output_fmt", "NCHW") == "NHWC":
            maps = maps.permute(0, 3, 1, 2)
        pooled = F.adaptive_avg_pool2d(maps, side).flatten(2).transpose(1, 2)
        return [(features, cells) for features in pooled.float().cpu().numpy()]

    return extract


def _detector(settings: ExtractorSettings, device: str) -> Extract:
    from transformers import AutoImageProcessor, AutoModelForObjectDetection

    processor = AutoImageProcessor.from_pretrained(settings.model)
    model = load_pretrained(AutoModelForObjectDetection, settings.model, _KEY)[0].to(device).eval()

    @torch.inference_mode()
    def detect(photo: Image) -> tuple[np.ndarray, np.ndarray]:
        """One photo at a time: padding to a batch would change its features."""
        outputs = model(**processor(photo, return_tensors="pt").to(device))
        logits, centred = outputs.logits[0], outputs.pred_boxes[0]
        has_no_object_class = logits.shape[1] > model.config.num_labels
        confidence = (logits.softmax(dim=1)[:, :-1] if has_no_object_class else logits.sigmoid()).amax(dim=1)
        count = int((confidence >= settings.threshold).sum().clamp(settings.min_regions, settings.max_regions))
        kept = confidence.argsort(descending=True)[:count]
        boxes = torch.cat([centred[:, :2] - centred[:, 2:] / 2, centred[:, :2] + centred[:, 2:] / 2], dim=1)
        states = outputs.last_hidden_state[0, -len(logits) :]  # the object queries come last
        return states[kept].float().cpu().numpy(), boxes[kept].clamp(0, 1).float().cpu().numpy()

    return lambda photos: [detect(photo) for photo in photos]
