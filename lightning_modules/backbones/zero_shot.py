"""Any of transformers' image-text-to-text models, asked without training."""

import json
import math
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, Literal

import torch
from lightning_utilities import apply_to_collection
from pydantic import Field, PositiveInt, field_validator
from torch import Tensor

from compvqa.lightning_modules.backbone import BackboneSettings
from compvqa.lightning_modules.zero_shot_model import ZeroShotModel
from compvqa.sources.fingerprints import contents_fingerprint, input_fingerprint, model_fingerprint, texts_fingerprint
from compvqa.sources.io.hub import load_pretrained, loading_model
from compvqa.sources.settings import Text
from compvqa.sources.shards import run_shards
from compvqa.sources.vision.photos import load_photo
from compvqa.sources.vision.pixels import PixelGrid

_BATCHES_PER_SHARD = 4


class ZeroShotSettings(BackboneSettings):
    file_settings = ("model",)

    type: str = "zero_shot"
    pretrained: None = None  # not used: `model` names the weights
    # Leave this as it is: it only asks for photos, which the model's own processor prepares.
    pixels: PixelGrid = Field(PixelGrid(height=1, width=1, patch=1), exclude=True)
    model: Text = "HuggingFaceTB/SmolVLM-256M-Instruct"  # an image-text-to-text model, by hub name or folder
    # What the model is asked; it must hold `{question}`.
    prompt: str = "{question}\nAnswer with a single word or phrase."
    processor: dict[str, Any] = {}  # options for the model's processor, such as `do_image_splitting`
    max_new_tokens: PositiveInt = 12  # the most tokens in a reply
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"  # the type that the weights are loaded in
    batch_size: PositiveInt = 8  # questions asked at a time

    @field_validator("prompt")
    @classmethod
    def _has_the_question(cls, prompt: str) -> str:
        if "{question}" not in prompt:
            raise ValueError("must hold {question}")
        return prompt


class ZeroShot(ZeroShotModel):
    """Decoding is greedy."""

    settings_type = ZeroShotSettings
    settings: ZeroShotSettings

    def facts(self) -> dict[str, Any]:
        return self.settings.model_dump(include={"model", "prompt"})

    def caveats(self) -> list[str]:
        name = self.settings.model
        return [f"{name} is not trained here, but its own training data may hold these questions or photos."]

    @classmethod
    def fetch(cls, settings: Any, root: Path) -> None:
        _ = cls(settings).loaded

    @cached_property
    def loaded(self) -> tuple[Any, Any]:
        """The processor and the model."""
        from transformers import AutoModelForImageTextToText, AutoProcessor

        with loading_model(self.settings.model, "backbone.model"):
            processor = AutoProcessor.from_pretrained(self.settings.model, **self.settings.processor)
        model, _ = load_pretrained(
            AutoModelForImageTextToText, self.settings.model, "backbone.model", dtype=self.settings.dtype
        )
        if not model.config.is_encoder_decoder:  # the reply goes on from the last token
            processor.tokenizer.padding_side = "left"
        _encode_each_picture_once(model.get_encoder(modality="image"))
        return processor, model.to(self._device).eval()

    @torch.inference_mode()
    def reply(self, questions: Sequence[str], photos: Sequence[Path]) -> list[str]:
        processor, model = self.loaded
        texts = [self.settings.prompt.replace("{question}", question) for question in questions]
        pictures = list(map(load_photo, photos))
        if getattr(processor, "chat_template", None):
            chats = [
                [{"role": "user", "content": [{"type": "image", "image": picture}, {"type": "text", "text": text}]}]
                for picture, text in zip(pictures, texts, strict=True)
            ]
            options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
            inputs = processor.apply_chat_template(chats, **options, processor_kwargs={"padding": True})
        else:
            inputs = processor(images=pictures, text=texts, padding=True, return_tensors="pt")
        inputs = inputs.to(self._device, model.dtype)
        output = model.generate(**inputs, max_new_tokens=self.settings.max_new_tokens, do_sample=False, num_beams=1)
        prompt = inputs["input_ids"]
        if not model.config.is_encoder_decoder and output[:, : prompt.shape[1]].equal(prompt):
            output = output[:, prompt.shape[1] :]
        return processor.batch_decode(output, skip_special_tokens=True)

    def replies(self, questions: Sequence[str], photos: Sequence[Path]) -> list[str]:
        """As `reply`, in batches that are kept in the cache: a stopped job goes on, and several processes share it."""
        size, order = self.settings.batch_size, sorted(range(len(photos)), key=photos.__getitem__)
        questions, photos = [questions[row] for row in order], [photos[row] for row in order]

        def write(shard: int, file: BinaryIO) -> None:
            starts = range(0, len(questions), size)[shard * _BATCHES_PER_SHARD :][:_BATCHES_PER_SHARD]
            found = [text for at in starts for text in self.reply(questions[at : at + size], photos[at : at + size])]
            file.write(json.dumps(found).encode())

        key = self.settings.model_dump() | {"model": model_fingerprint(self.settings.model)}
        key["weights"] = input_fingerprint(self.settings.model, Path())  # a hub's name may come to mean other weights
        key |= {"questions": texts_fingerprint(questions), "photos": contents_fingerprint(photos)}
        shards = run_shards("replies", key, math.ceil(len(questions) / size / _BATCHES_PER_SHARD), ".json", write)
        found = dict(zip(order, (text for path in shards for text in json.loads(path.read_bytes())), strict=True))
        return [found[row] for row in range(len(order))]


def _encode_each_picture_once(tower: Any) -> None:
    """Questions share photos, and the vision tower is most of the work. Unfamiliar inputs pass through as they are."""
    forward = tower.forward

    def without_repeats(*arguments: Any, **options: Any) -> Any:
        tensors = [each for each in (*arguments, *options.values()) if isinstance(each, Tensor)]
        pictures: Any = options.get("pixel_values", next(iter(arguments), None))
        if getattr(pictures, "ndim", 0) != 4 or len({each.shape[:1] for each in tensors}) > 1:
            return forward(*arguments, **options)
        rows = range(len(pictures))
        first = [next(other for other in rows if all(t[other].equal(t[row]) for t in tensors)) for row in rows]
        kept, places = torch.tensor(first, device=pictures.device).unique(return_inverse=True)
        arguments, options = apply_to_collection((arguments, options), Tensor, lambda each: each[kept])
        outputs = forward(*arguments, **options)
        if not isinstance(outputs, dict):
            return apply_to_collection(outputs, Tensor, lambda each: each[places])
        return type(outputs)(**apply_to_collection(dict(outputs), Tensor, lambda each: each[places]))

    if not hasattr(tower, "generate"):  # a model with no tower that transformers can find names itself
        tower.forward = without_repeats
