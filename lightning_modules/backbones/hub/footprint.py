"""The memory of BLIP and of the decoder-only models, from a model that is built without weights.

The counts follow what transformers' and peft's layers keep for the backward pass. `benchmarks/step_memory.py`
compares them with real steps. R photo positions, n question and answer positions, d width; amounts are in bytes.
"""

import json
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from PIL import Image
from torch import nn

from compvqa.lightning_modules.backbones.hub.decoder_entry import check_config, model_inputs
from compvqa.lightning_modules.backbones.hub.loading import KEY, Unsupported, refuse_quantised
from compvqa.lightning_modules.backbones.hub.settings import HubSettings
from compvqa.lightning_modules.footprint import Footprint, Sizes
from compvqa.sources.errors import UserError
from compvqa.sources.io.hub import loading_model

_SIDE = 640  # of the square photo that stands for the data's until they are encoded; none of COCO's is larger
_MARKS = 8  # positions that a chat template adds, before the photo and again around the question
_NF4 = 0.5 + 1 / 64  # for each weight: 4 bits, and a scale of 8 bits for each block of 64


@dataclass(frozen=True)
class _Reckoning:
    """The parts of a footprint that do not depend on the kind of model."""

    settings: HubSettings
    is_mixed: bool
    model: Any  # on the meta device
    language: nn.Module  # what trains although the image encoder is frozen
    layers: list[nn.Module]  # those of them that LoRA adapts

    @property
    def stored(self) -> int:
        """The size of a number in the language model's weights, and so in the states between its layers."""
        return 4 if self.settings.lora is None else _size(self.settings.weights_dtype)

    @property
    def computed(self) -> int:
        """The size of a number that a linear layer gives."""
        return 2 if self.is_mixed else self.stored

    def footprint(self, regions: int, width: int, **activations: float) -> Footprint:
        """`activations` are the fields that depend on the kind of model."""
        return Footprint(
            weights=self._weights(),
            trained=self._trained(),
            loading=self._loading(),
            regions=regions,
            encoding=4 * regions * width,
            per_step=self._passing_weights(),
            **activations,
        )

    def _trained(self) -> int:
        if self.settings.lora is None:
            return _count(self.model if self.settings.trains_image_encoder else self.language)
        sides = sum(each.in_features + each.out_features for layer in self.layers for each in self._adapted(layer))
        return self.settings.lora.get("r", 8) * sides

    def _weights(self) -> float:
        published, size = _count(self.model), _size(self.settings.weights_dtype)
        if self.settings.lora is None:
            return published * size + self._trained() * (4 - size)
        quantised = self._in_linear_layers() if self.settings.quantise else 0
        return (published - quantised) * size + quantised * _NF4 + self._trained() * 4

    def _loading(self) -> float:
        """Weights are quantised, or turned to float32, only once they are loaded."""
        return max(self._weights(), _count(self.model) * _size(self.settings.weights_dtype))

    def weight_copies(self) -> float:
        """What one call of the layers keeps of weights that autocast converts."""
        if self.stored == self.computed or self.settings.quantise or self.settings.activation_checkpointing:
            return 0
        return self._in_linear_layers() * self.computed

    def _passing_weights(self) -> float:
        """A layer's weights as they are converted or unpacked, and the largest gradient before it is added up."""
        is_converted = self.stored != self.computed or self.settings.quantise
        layer = self._in_linear_layers() / len(self.layers) * self.computed if is_converted else 0
        if self.settings.lora is not None:
            return layer
        return layer + max(weight.numel() for weight in self.language.parameters()) * (4 + self.computed)

    def linear_inputs(self, layer: nn.Module) -> float:
        """For one position. A frozen layer keeps none, and layers share an input unless each converts it."""
        lora = self.settings.lora
        widths = [each.in_features for each in self._adapted(layer)]
        if lora and (lora.get("lora_dropout") or lora.get("use_dora")):
            return sum(widths) * 2 * (2 if self.is_mixed else 4)
        if self.is_mixed:
            return sum(widths) * 2
        if self.stored < 4:
            return sum(widths) * 4
        return 4 * (sum(set(widths)) + min(widths, default=0))

    def image_encoder(self, patches: int) -> float:
        """What it keeps of one photo, if it is trained."""
        if not self.settings.trains_image_encoder:
            return 0
        vision = self.model.config.vision_config
        depth = getattr(vision, "depth", None) or vision.num_hidden_layers
        wide = getattr(vision, "intermediate_size", 4 * vision.hidden_size)
        return patches * depth * (8 * vision.hidden_size + (7 * vision.hidden_size + 3 * wide) * self.computed)

    def _adapted(self, layer: nn.Module) -> list[nn.Linear]:
        """Without LoRA, all. A regular expression is taken to choose all too."""
        targets = (self.settings.lora or {}).get("target_modules")
        linear = {name: each for name, each in layer.named_modules() if isinstance(each, nn.Linear)}
        if isinstance(targets, list):
            last_names = {target.rpartition(".")[2] for target in targets}
            return [each for name, each in linear.items() if name.rpartition(".")[2] in last_names]
        return list(linear.values())

    def _in_linear_layers(self) -> int:
        return sum(each.weight.numel() for each in nn.ModuleList(self.layers).modules() if isinstance(each, nn.Linear))


def decoder_footprint(settings: HubSettings, sizes: Sizes, is_mixed: bool) -> Footprint:
    """A photo's positions run once. Then the question's run, and the answer's, each over a copy of the photo's keys."""
    from transformers import AutoModelForImageTextToText

    config = _read_config(*_source(settings))
    check_config(str(settings.model), config)
    model = _without_weights(AutoModelForImageTextToText.from_config, *_source(settings))
    text = config.get_text_config()
    layers = list(model.get_decoder().layers)
    language = nn.ModuleList([model.get_decoder(), model.get_output_embeddings()])
    reckoning = _Reckoning(settings, is_mixed, model, language, layers)
    stored, computed = reckoning.stored, reckoning.computed

    regions, patches = _photo_size(*_source(settings), json.dumps(settings.processor))
    regions = sizes.regions or regions
    later = _MARKS + len(settings.prompt) // 4 + sizes.question_tokens + sizes.answer_tokens  # n
    width, heads = text.hidden_size, text.num_attention_heads
    head_width = getattr(text, "head_dim", None) or width // heads
    queries = heads * head_width
    keys_and_values = 2 * (getattr(text, "num_key_value_heads", None) or heads) * head_width
    wide = text.intermediate_size
    if experts := getattr(text, "num_experts_per_tok", None):
        wide = experts * getattr(text, "moe_intermediate_size", wide)

    # One layer, for one position. A norm keeps its input in float32, and its output too if it is trained.
    gains = [weight.numel() for name, weight in layers[0].named_parameters() if "norm" in name]
    normed = sum(width if each == width else queries for each in gains)
    position = normed * (8 if settings.lora is None else 4) + reckoning.linear_inputs(layers[0])
    position += (2 * queries + 3 * wide + keys_and_values) * computed
    if getattr(text, "attn_logit_softcapping", None):  # the plain kernel keeps the weights of all heads
        position += heads * (regions + later) * (4 + 2 * computed)
    # Attention under a mask gets keys and values for every head. A GPU's kernel also pads a copy of the mask.
    attended = 2 * (regions + later) * 2 * queries * computed
    if is_mixed:
        attended += later * (regions + later) * computed
    photo_layer = regions * position
    if getattr(text, "sliding_window", None):  # the photo's pass has a mask too
        photo_layer += attended / 2
    question_layer = later * position + attended
    cached = len(layers) * keys_and_values * stored
    passing = regions * (2 * wide * computed + 4 * max(wide, 2 * width))  # the largest that are made and dropped

    if settings.activation_checkpointing:
        kept = len(layers) * width * stored + cached
        per_photo = regions * kept
        per_question = later * kept
        # One layer is computed again, and the gradients of all layers' keys and values wait for the photo's pass.
        per_row = max(photo_layer, question_layer) + passing + regions * cached
    else:
        per_photo = len(layers) * photo_layer
        per_question = len(layers) * question_layer
        per_row = 0  # the backward pass frees more than it makes
    per_photo += regions * width * (4 + 2 * stored)  # before the first layer, and after the last
    per_question += sizes.answer_tokens * text.vocab_size * 8 + (regions + later) ** 2  # logits, and the mask
    if getattr(text, "use_bidirectional_attention", False):  # the photo sees the question, so nothing is shared
        per_question += per_photo
        per_photo = 0

    return reckoning.footprint(
        regions,
        width,
        per_pass=3 * reckoning.weight_copies(),  # for the photo, the question and the answer
        per_row=per_row,
        per_question=per_question,
        per_photo=per_photo,
        per_encoded=regions * width * (2 + 2 * computed) + reckoning.image_encoder(patches),
        per_evaluated=(regions + 2 * later) * cached + passing + attended + 16 * regions * width + 8 * text.vocab_size,
    )


def blip_footprint(settings: HubSettings, sizes: Sizes, is_mixed: bool) -> Footprint:
    """Each of the encoder's layers projects the photo to keys and values, and copies those for each question."""
    from transformers import BlipForQuestionAnswering

    config = _read_config(*_source(settings))
    if config.model_type != "blip":
        raise Unsupported(settings.model, "it is no BLIP")
    model = _without_weights(BlipForQuestionAnswering, *_source(settings))
    text = config.text_config
    layers = [*model.text_encoder.encoder.layer, *model.text_decoder.bert.encoder.layer]
    reckoning = _Reckoning(settings, is_mixed, model, nn.ModuleList([model.text_encoder, model.text_decoder]), layers)
    width, depth, computed = text.hidden_size, text.num_hidden_layers, reckoning.computed

    regions = sizes.regions or (config.vision_config.image_size // config.vision_config.patch_size) ** 2 + 1
    position = 16 * width + reckoning.linear_inputs(layers[0]) + (9 * width + text.intermediate_size) * computed
    photo = regions * width * computed
    question_layer = (sizes.question_tokens + sizes.answer_tokens) * position + 2 * photo
    kept_layers = 1 if settings.activation_checkpointing else depth
    return reckoning.footprint(
        regions,
        width,
        per_pass=reckoning.weight_copies(),
        per_row=4 * photo,
        per_question=kept_layers * question_layer + sizes.answer_tokens * text.vocab_size * 8,
        per_photo=kept_layers * photo if settings.lora is None else photo,
        per_encoded=regions * width * (2 + computed) + reckoning.image_encoder(regions),
        per_evaluated=8 * photo + 8 * text.vocab_size,
    )


def _source(settings: HubSettings) -> tuple[str, str | None]:
    """A name and a revision. A folder's is its last change, since `revision_of` would read all of its weights."""
    if folder := settings.folder:
        return str(folder.absolute()), str(max((file.stat().st_mtime_ns for file in folder.glob("*.json")), default=0))
    return str(settings.model), settings.revision


@lru_cache(maxsize=1)  # a search for settings that fit asks many times
def _read_config(name: str, revision: str | None) -> Any:
    from transformers import AutoConfig

    with loading_model(name, KEY):
        config = AutoConfig.from_pretrained(name, revision=revision)
    refuse_quantised(name, config)
    return config


@lru_cache(maxsize=1)
def _without_weights(build: Any, name: str, revision: str | None) -> Any:
    with torch.device("meta"):
        return build(_read_config(name, revision))


@lru_cache
def _photo_size(name: str, revision: str | None, options_as_json: str) -> tuple[int, int]:
    """R, and the patches that the image encoder sees. The processor knows them; the config gives a family's usual."""
    from transformers import AutoProcessor

    config, options = _read_config(name, revision), json.loads(options_as_json)
    vision = config.vision_config
    patch = _area(vision.patch_size)
    with suppress(UserError), loading_model(name, KEY):  # there may be no files of it
        processor = AutoProcessor.from_pretrained(name, revision=revision, **options)
        if hasattr(processor, "image_processor"):
            inputs = model_inputs(processor, Image.new("RGB", (_SIDE, _SIDE)), "What is this?")
            last = (inputs["input_ids"][0] == config.image_token_id).nonzero()[-1]
            return int(last) + 1, inputs["pixel_values"].numel() // (3 * patch)

    merge = getattr(vision, "spatial_merge_size", None) or getattr(config, "spatial_merge_size", None)
    if merge:  # the photo keeps its size
        patches = min(_SIDE**2, options.get("max_pixels", math.inf)) // patch
        return _MARKS + patches // merge**2, patches
    patches = _area(vision.image_size) // patch
    tiles = 1
    if hasattr(config, "image_grid_pinpoints"):
        tiles += 2 * 2
    elif hasattr(config, "scale_factor") and options.get("do_image_splitting", True):
        tiles += 4 * 4
    per_tile = getattr(config, "mm_tokens_per_image", patches // getattr(config, "scale_factor", 1) ** 2)
    return _MARKS + tiles * per_tile, tiles * patches


def _area(side: int | Sequence[int]) -> int:
    return side**2 if isinstance(side, int) else math.prod(side)


def _count(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def _size(dtype: str) -> int:
    return getattr(torch, dtype).itemsize
