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
from compvqa.sources.fingerprints import model_fingerprint, sizes_fingerprint
from compvqa.sources.io.hub import loading_model
from compvqa.sources.vision.features import ExtractorSettings
from compvqa.sources.vision.photos import load_photo
from compvqa.sources.vision.pixels import cell_boxes
from compvqa.sources.vision.store import ImageRegions, VisualStore, build_store_part

_PART_SIZE = 8192
# Photos to each one's features [regions, width] and boxes [regions, 4] in 0..1.
Extract = Callable[[list[Image]], list[tuple[np.ndarray, np.ndarray]]]


class PendingStore(VisualStore):
    """Stands for features that are yet to be extracted, so that everything else can be checked first."""

    def __init__(self, extractor: str, splits: Sequence[dict[str, Path]]) -> None:
        self.extractor, self.colour_order, self.width = extractor, "RGB", 0

    def rows_of(self, image_ids: np.ndarray) -> np.ndarray:
        return np.zeros(len(image_ids), int)

    def fingerprint(self, rows: np.ndarray) -> str:
        return "pending"


def extractor_name(settings: ExtractorSettings) -> str:
    """All that decides the features, since a checkpoint accepts only its own extractor's."""
    model = model_fingerprint(settings.model)
    if settings.library == "timm":
        return f"timm:{model}:grid{settings.grid}"
    return f"detector:{model}:{settings.min_regions}-{settings.max_regions}@{settings.threshold}"


def load_extractor(settings: ExtractorSettings, device: str) -> Extract:
    with loading_model(settings.model, "data.features.from_photos.model"):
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
        key = {"extractor": name, "ids": digest([key for key, _ in photos])}
        key["photos"] = sizes_fingerprint(path for _, path in photos)
        return build_store_part("photos", key, partial(read, photos), dtype, wait=wait)

    lists = [sorted(photos.items()) for photos in splits]
    parts = [photos[start : start + _PART_SIZE] for photos in lists for start in range(0, len(photos), _PART_SIZE)]
    for part in parts:
        with suppress(Busy):
            build(part, wait=False)
    return VisualStore([build(part, wait=True) for part in parts], name, "RGB")


def _grid(settings: ExtractorSettings, device: str) -> Extract:
    import timm

    name = f"local-dir:{settings.model}" if Path(settings.model).is_dir() else settings.model
    model: Any = timm.create_model(name, pretrained=True).to(device).eval()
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
    model = AutoModelForObjectDetection.from_pretrained(settings.model).to(device).eval()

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
