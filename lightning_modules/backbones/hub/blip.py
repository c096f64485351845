"""BLIP for question answering, on transformers' own layers.

The passes are ours, since transformers' let the decoder see the question's padding, and project a photo's keys and
values again for each question.

B rows, L tokens, N real ones, P photos, R regions, H heads, d state width.
"""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor, nn
from torch.nn import functional as F

from compvqa.datamodules.batches import NO_TOKEN, Regions, Tokens
from compvqa.lightning_modules.backbone import Blueprint
from compvqa.lightning_modules.backbones.common.packing import Layout, sees_own_answer
from compvqa.lightning_modules.backbones.hub.backbone import (
    Encoded,
    HubBackbone,
    KeysAndValues,
    next_tokens,
)
from compvqa.lightning_modules.backbones.hub.loading import Unsupported, load_config, load_with_processor, small_blip
from compvqa.lightning_modules.backbones.hub.lora import Factors, PhotoAdapter
from compvqa.lightning_modules.backbones.hub.prompts import Frame, PromptTokeniser, Reply
from compvqa.lightning_modules.backbones.hub.settings import BLIP_VQA, HubSettings
from compvqa.lightning_modules.footprint import Footprint, Sizes
from compvqa.lightning_modules.passes import Encoding, Fused
from compvqa.sources.settings import Text
from compvqa.sources.vision.pixels import PhotoEncoder, cell_boxes

ARCHITECTURE = "BlipForQuestionAnswering"
_ON_THE_PHOTO = re.compile(r"text_encoder\..*\.crossattention\.self\.(key|value)")
Attend = Callable[[Any, Tensor], Tensor]  # an attention's projections and packed states [N, d], to [N, d]


class BlipSettings(HubSettings):
    type: str = "blip"
    # A hub name or a folder; null for a small model with random weights that knows the toy world's words.
    model: Text | None = BLIP_VQA

    def photo_encoder(self) -> PhotoEncoder:
        return Blip.photo_encoder(self)


class Blip(HubBackbone):
    """The question is cut off after its first self-attention, just before it first meets the photo."""

    settings_type = BlipSettings

    def __init__(self, settings: BlipSettings, blueprint: Blueprint) -> None:
        super().__init__(settings, blueprint)
        config, words = self.model.config, self.processor.tokenizer
        self.width = config.text_config.hidden_size
        self._heads = config.text_config.num_attention_heads
        self._start_id, self._end_id = config.text_config.bos_token_id, config.text_config.sep_token_id
        self.stop_ids = [self._end_id]
        if config.vision_config.hidden_size != self.width:
            raise Unsupported(settings.model, "its image encoder is not as wide as its text encoder")
        before, after = f"{words.cls_token}{settings.prompt}{words.sep_token}".split("{question}")
        prompt_length = len(words.tokenize(settings.prompt.replace("{question}", " ")))
        self.tokeniser = PromptTokeniser(
            words.backend_tokenizer.to_str(),
            settings.max_tokens,
            words.pad_token,
            words.mask_token,
            Frame(before, after, (len(before), len(after))),
            Reply("", "", self._end_id, settings.max_new_tokens),
            capacity=config.text_config.max_position_embeddings - prompt_length,
        )
        linear = (name for name, module in self.model.named_modules() if isinstance(module, nn.Linear))
        adaptable = [name for name in linear if re.match(r"text_.*\.layer\.", name) and not _ON_THE_PHOTO.match(name)]
        self.choose_what_trains(adaptable, [], self.width)

    @classmethod
    def load_model(cls, settings: Any, revision: str) -> tuple[Any, Any]:
        from transformers import BlipForQuestionAnswering

        if settings.model is None:
            return small_blip(revision)
        found = load_config(settings, revision).architectures
        if found and ARCHITECTURE not in found:
            raise Unsupported(settings.model, f"it is a {found[0]}, and no {ARCHITECTURE}")
        return load_with_processor(BlipForQuestionAnswering, settings, revision)

    @classmethod
    def footprint(cls, settings: Any, sizes: Sizes, is_mixed: bool) -> Footprint | None:
        from compvqa.lightning_modules.backbones.hub.footprint import blip_footprint

        return blip_footprint(settings, sizes, is_mixed) if settings.model else None

    def language_parts(self) -> list[nn.Module]:
        return [self.model.text_encoder, self.model.text_decoder]

    def question_parts(self) -> list[nn.Module]:
        return [self.model.text_encoder.embeddings, self.model.text_encoder.encoder.layer[0].attention]

    def photo_factors(self, adapter: PhotoAdapter) -> dict[str, Factors]:
        """W (x + B A x) = (W + (W B) A) x, for the keys and values of each layer."""
        layers = {name: each for name, each in self.model.named_modules() if _ON_THE_PHOTO.fullmatch(name)}
        return {
            name: (each, adapter.down.weight, each.weight.float() @ adapter.up.weight) for name, each in layers.items()
        }

    def encode_photos(self, photos: Sequence[Image]) -> Encoded:
        pixels = self.processor.image_processor(list(photos), return_tensors="pt")["pixel_values"]
        vision = self.model.vision_model
        states = vision(pixel_values=pixels.to(vision.device, vision.dtype)).last_hidden_state
        side = round((states.shape[1] - 1) ** 0.5)
        boxes = np.vstack([[0, 0, 1, 1], cell_boxes(side, side)])  # the class token stands for the whole photo
        return [(each, boxes) for each in states]

    def encode_image(self, regions: Regions) -> Encoding:
        features, _, mask = self.as_regions(regions)
        if self.photo_adapter:
            features = self.photo_adapter(features)
        return Encoding(features.to(self.model.text_encoder.dtype), mask)

    def encode_question(self, tokens: Tokens) -> Encoding:
        encoder, layout = self.model.text_encoder, Layout(tokens.mask)
        states = layout.pack(encoder.embeddings(tokens.ids))
        attention = encoder.encoder.layer[0].attention
        states = attention.output(self._among(layout, tokens.mask[:, None], attention.self, states), states)
        return Encoding(layout.unpack(states), tokens.mask)

    def fuse(self, question: Encoding, image: Encoding) -> Fused:
        layout = Layout(question.mask)
        among = partial(self._among, layout, question.mask[:, None])
        to_photo = self._to_photo(layout, image)
        states = layout.pack(question.states)
        for depth, layer in enumerate(self.model.text_encoder.encoder.layer):
            states = self.run_layer(partial(_layer, layer, among if depth else None, to_photo), states)
        words = layout.unpack(states)
        return Fused(words, image.states, words[:, 0], {"mask": question.mask})

    def answer_logits(self, fused: Fused, ids: Tensor) -> Tensor:
        inputs = F.pad(ids[..., :-1], (1, 0), value=self._start_id).clamp(min=0)
        states = self._decode(inputs, ids != NO_TOKEN, self._memory(fused), fused.extras["mask"])
        return self.model.text_decoder.cls(states[ids.flatten(1) != NO_TOKEN])

    def replies(self, fused: Fused) -> list[list[int]]:
        memory, mask = self._memory(fused), fused.extras["mask"]
        ids = torch.full((len(mask), 1, 1), self._start_id, device=mask.device)
        rows = torch.arange(len(mask), device=mask.device)
        found: dict[int, list[int]] = {}
        while len(rows) and ids.shape[2] <= self.settings.max_new_tokens:
            states = self._decode(ids, torch.ones_like(ids, dtype=torch.bool), memory, mask)
            chosen = next_tokens(self.model.text_decoder.cls(states[:, -1]))
            going = chosen != self._end_id
            found |= dict(zip(rows[~going].tolist(), ids[~going, 0, 1:].tolist(), strict=True))
            ids = torch.cat([ids, chosen[:, None, None]], dim=2)
            if not going.all():
                ids, rows, mask, memory = ids[going], rows[going], mask[going], memory[going]
        found |= dict(zip(rows.tolist(), ids[:, 0, 1:].tolist(), strict=True))
        return [found[row] for row in range(len(found))]

    def text_of(self, ids: Sequence[int]) -> str:
        """WordPiece makes "t - shirt" of "t-shirt", and "3. 5" of "3.5"."""
        text = re.sub(r"(?<=\w) ([-':/]) (?=\w)", r"\1", super().text_of(ids))
        return re.sub(r"(?<=\d) ?\. (?=\d)", ".", text)

    def _memory(self, fused: Fused) -> KeysAndValues:
        """Each decoder layer's keys and values of the question."""
        layout = Layout(fused.extras["mask"])
        words = layout.pack(fused.words)
        attentions = (layer.crossattention.self for layer in self.model.text_decoder.bert.encoder.layer)
        return KeysAndValues([self._keys_and_values(layout, each, words) for each in attentions])

    def _decode(self, ids: Tensor, real: Tensor, memory: KeysAndValues, mask: Tensor) -> Tensor:
        """[B, K, T] tokens to [B, K * T, d] states."""
        decoder, layout = self.model.text_decoder.bert, Layout(real.flatten(1))
        states = layout.pack(decoder.embeddings(ids.flatten(0, 1)).view(len(ids), -1, self.width))
        among = partial(self._among, layout, sees_own_answer(ids.shape[1], ids.shape[2], ids.device)[None])
        for layer, pair in zip(decoder.encoder.layer, memory.layers, strict=True):
            to_question = partial(self._attend, layout, mask[:, None], *pair)
            states = self.run_layer(partial(_layer, layer, among, to_question), states)
        return layout.unpack(states)

    def _keys_and_values(self, layout: Layout, attention: Any, states: Tensor) -> tuple[Tensor, Tensor]:
        return layout.by_head(attention.key(states), self._heads), layout.by_head(attention.value(states), self._heads)

    def _attend(
        self, layout: Layout, allowed: Tensor, keys: Tensor, values: Tensor, attention: Any, states: Tensor
    ) -> Tensor:
        queries = layout.by_head(attention.query(states), self._heads)
        if queries.device.type != "cpu":
            return layout.attend(queries, keys, values, allowed, self._dropout(attention))
        # On sequences this short, a CPU's kernel takes several times as long in half precision.
        with torch.autocast("cpu", enabled=False):
            mixed = layout.attend(queries.float(), keys.float(), values.float(), allowed, self._dropout(attention))
        return mixed.to(queries.dtype)

    def _dropout(self, attention: Any) -> float:
        return attention.dropout.p if self.training else 0.0

    def _among(self, layout: Layout, allowed: Tensor, attention: Any, states: Tensor) -> Tensor:
        return self._attend(layout, allowed, *self._keys_and_values(layout, attention, states), attention, states)

    def _to_photo(self, layout: Layout, image: Encoding) -> Attend:
        """Attention from the question's packed states to its photo. Rows that share a photo share its keys and values.

        A CPU is fastest when it takes one photo at a time, with no copy of its states for each question.
        """
        first_rows, places = image.distinct_rows()
        photos = image.states[first_rows]

        def in_one_batch(attention: Any, states: Tensor) -> Tensor:
            keys, values = _keys_and_values_of_photos(attention, photos)
            return self._attend(layout, image.mask[:, None], keys[places], values[places], attention, states)

        if photos.device.type != "cpu" or not image.mask.all():
            return in_one_batch
        counts = layout.mask.sum(dim=1).tolist()
        owners = torch.arange(len(photos))[places].tolist()
        each_photo = photos.unbind()
        has_few_words = sum(counts) * self._heads < len(photos) * self.width

        def on_a_cpu(attention: Any, states: Tensor) -> Tensor:
            if attention.key.weight.requires_grad or self._dropout(attention):
                return in_one_batch(attention, states)
            if has_few_words:
                return _through_the_queries(attention, states, counts, [each_photo[owner] for owner in owners])
            return _photo_by_photo(attention, states, counts, photos, owners)

        return on_a_cpu


def _layer(layer: Any, among: Attend | None, across: Attend, states: Tensor) -> Tensor:
    if among:
        states = layer.attention.output(among(layer.attention.self, states), states)
    states = layer.crossattention.output(across(layer.crossattention.self, states), states)
    return layer.feed_forward_chunk(states)


def _keys_and_values_of_photos(attention: Any, photos: Tensor) -> tuple[Tensor, Tensor]:
    """States [P, R, d] to two of [P, H, R, d / H]."""
    heads = attention.num_attention_heads
    keys = attention.key(photos).unflatten(2, (heads, -1)).transpose(1, 2)
    values = attention.value(photos).unflatten(2, (heads, -1)).transpose(1, 2)
    return keys, values


def _photo_by_photo(attention: Any, states: Tensor, counts: list[int], photos: Tensor, owners: list[int]) -> Tensor:
    """[N, d]. Question i has `counts[i]` of the packed `states`, and attends to `photos[owners[i]]`.

    No token sees another here, so neighbouring questions about one photo are taken as one.
    """
    keys, values = _keys_and_values_of_photos(attention, photos)
    queries = attention.query(states).unflatten(1, (attention.num_attention_heads, -1)).transpose(0, 1)
    photo_of_token = torch.tensor(owners).repeat_interleave(torch.tensor(counts))
    in_turn, lengths = photo_of_token.unique_consecutive(return_counts=True)
    mixed = [
        _unmasked_attention(own, keys[owner], values[owner])
        for own, owner in zip(queries.split(lengths.tolist(), dim=1), in_turn.tolist(), strict=True)
    ]
    return torch.cat(mixed, dim=1).transpose(0, 1).flatten(1)


def _unmasked_attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """[H, n, d / H], on a CPU. Its fused kernel is the faster in float32, and the slower in bfloat16."""
    if queries.dtype != torch.bfloat16:
        return F.scaled_dot_product_attention(queries[None], keys[None], values[None])[0]
    scores = (queries * queries.shape[2] ** -0.5) @ keys.contiguous().mT
    return scores.softmax(dim=2) @ values.contiguous()


def _through_the_queries(attention: Any, states: Tensor, counts: list[int], photos: Sequence[Tensor]) -> Tensor:
    """The same attention with no keys or values: q (W x) is (q W) x, and a mix of the W x is W of the mixed x.

    A question has a dozen tokens and a photo 577, so this takes a quarter of the work. The keys' bias is the same
    for every region, and so changes no weight.
    """
    heads = attention.num_attention_heads
    to_keys = attention.key.weight.unflatten(0, (heads, -1))
    to_values = attention.value.weight.unflatten(0, (heads, -1))
    queries = attention.query(states).unflatten(1, (heads, -1)) * attention.attention_head_size**-0.5
    wide = torch.einsum("nhe,hed->nhd", queries, to_keys).contiguous().split(counts)
    mixed = torch.cat([(own @ photo.T).softmax(dim=2) @ photo for own, photo in zip(wide, photos, strict=True)])
    return torch.einsum("nhd,hed->nhe", mixed, to_values).flatten(1) + attention.value.bias
