"""One vector per training image, from a pre-trained encoder or from the region features."""

import math
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, Literal

import numpy as np
from PIL.Image import Image
from pydantic import PositiveInt

from compvqa.sources.corpus import Corpus
from compvqa.sources.fingerprints import contents_fingerprint, model_fingerprint, texts_fingerprint
from compvqa.sources.io.hub import check_numbers, load_pretrained, loading_model
from compvqa.sources.settings import Settings, Text
from compvqa.sources.shards import run_shards
from compvqa.sources.vision.photos import load_photo

_SHARD_SIZE = 1024
ImageLibrary = Literal["open_clip", "timm", "transformers", "mean_features"]
Encode = Callable[[list[Image]], np.ndarray]


class ImageEncoderSettings(Settings):
    # What loads the model; `mean_features` averages the region features, and needs no model and no photos.
    library: ImageLibrary = "open_clip"
    model: Text = "ViT-B-32-quickgelu"  # the model's name in that library, or its folder
    weights: Text = "openai"  # for `open_clip` only: the tag or file of the pre-trained weights
    batch_size: PositiveInt = 64  # photos encoded at a time

    @property
    def label(self) -> str:
        if self.library == "mean_features":
            return "mean region features"
        return f"{self.library} {self.model}" + (f" ({self.weights})" if self.library == "open_clip" else "")


class ImageVectors:
    """Encodes the images of the training table, in the order of its `image_ids`.

    Args:
        key: where the settings are in the config, for messages.
    """

    def __init__(self, settings: ImageEncoderSettings, key: str) -> None:
        self._settings, self._key = settings, key
        self.reads_photos = settings.library != "mean_features"

    def fetch(self) -> None:
        if self.reads_photos:
            self._load("cpu")

    def photo_paths(self, corpus: Corpus) -> list[Path]:
        return (
            corpus.photos(corpus.settings.train).paths(corpus.train.image_ids.tolist(), self._key)
            if self.reads_photos
            else []
        )

    def identity(self, corpus: Corpus) -> dict[str, Any]:
        settings = self._settings
        identity = {"images": texts_fingerprint(corpus.train.image_ids.tolist()), "library": settings.library}
        if not self.reads_photos:
            return identity | {"features": corpus.store.fingerprint(corpus.store_rows[corpus.settings.train])}
        weights = model_fingerprint(settings.weights) if settings.library == "open_clip" else None
        photos = contents_fingerprint(self.photo_paths(corpus))
        return identity | {"model": model_fingerprint(settings.model), "weights": weights, "photos": photos}

    def shards(self, corpus: Corpus, identity: dict[str, Any], device: str) -> list[Path]:
        """`.npy` files of [images, width], in order."""
        store_rows = corpus.store_rows[corpus.settings.train]
        encoder, photos = cache(lambda: self._load(device)), cache(lambda: self.photo_paths(corpus))

        def write(index: int, file: BinaryIO) -> None:
            span, size = slice(index * _SHARD_SIZE, (index + 1) * _SHARD_SIZE), self._settings.batch_size
            if self.reads_photos:
                paths = photos()[span]
                batches = ([load_photo(path) for path in paths[i : i + size]] for i in range(0, len(paths), size))
                np.save(file, np.concatenate([encoder()(batch) for batch in batches]))
            else:
                np.save(file, [corpus.store.mean_features(row) for row in store_rows[span]])

        return run_shards("image_vectors", identity, math.ceil(len(store_rows) / _SHARD_SIZE), ".npy", write)

    def _load(self, device: str) -> Encode:
        import torch

        load = {"open_clip": _open_clip, "timm": _timm, "transformers": _transformers}[self._settings.library]
        with loading_model(self._settings.model, f"{self._key}.model"):
            model, transform, forward = load(self._settings)
        check_numbers(self._settings.model, model.to(device).eval().state_dict())

        @torch.inference_mode()
        def encode(photos: list[Image]) -> np.ndarray:
            pixels = torch.stack([transform(photo) for photo in photos]).to(device)
            return forward(pixels).flatten(1).float().cpu().numpy()

        return encode


def _open_clip(settings: ImageEncoderSettings) -> tuple[Any, Any, Any]:
    import open_clip

    # Unlike `create_model`, this refuses to fall back on random weights.
    weights = None if settings.model.startswith(("hf-hub:", "local-dir:")) else settings.weights
    model, transform = open_clip.create_model_from_pretrained(settings.model, weights)
    return model, transform, model.encode_image


def _timm(settings: ImageEncoderSettings) -> tuple[Any, Any, Any]:
    import timm

    name = f"local-dir:{settings.model}" if Path(settings.model).is_dir() else settings.model
    model = timm.create_model(name, pretrained=True, num_classes=0)
    return model, timm.data.create_transform(**timm.data.resolve_model_data_config(model)), model


def _transformers(settings: ImageEncoderSettings) -> tuple[Any, Any, Any]:
    from transformers import AutoImageProcessor, AutoModel

    processor = AutoImageProcessor.from_pretrained(settings.model)
    model, report = load_pretrained(AutoModel, settings.model, "the image encoder's model", fresh=["*pooler*"])
    # A classifier's checkpoint has no pooler, and transformers would give it random weights.
    untrained_pooler = any("pooler" in name for name in report["missing_keys"])

    def forward(pixels: Any) -> Any:
        outputs = getattr(model, "get_image_features", model)(pixel_values=pixels)
        pooled = getattr(outputs, "pooler_output", None)
        return outputs.last_hidden_state[:, 0] if pooled is None or untrained_pooler else pooled

    return model, lambda photo: processor(photo, return_tensors="pt")["pixel_values"][0], forward
