"""Any decoder-only vision-language model of transformers. B rows, R photo positions, S prompt positions, d width.

An image's regions are the prompt up to the photo's last token: see `PhotoPrefix`.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor, nn
from torch.nn import functional as F

from compvqa.datamodules.batches import NO_TOKEN, Regions, Tokens
from compvqa.lightning_modules.backbone import Blueprint
from compvqa.lightning_modules.backbones.common.packing import sees_own_answer
from compvqa.lightning_modules.backbones.hub.backbone import Encoded, HubBackbone, next_tokens
from compvqa.lightning_modules.backbones.hub.decoder_cache import Cache, Past, attention_mask, checkpointed
from compvqa.lightning_modules.backbones.hub.decoder_entry import (
    arrangement_of,
    check_config,
    entry_of,
    grid_of,
    model_inputs,
    token_boxes,
)
from compvqa.lightning_modules.backbones.hub.loading import Unsupported, load_config, load_with_processor, small_decoder
from compvqa.lightning_modules.backbones.hub.lora import Factors, PhotoAdapter
from compvqa.lightning_modules.backbones.hub.prompts import PhotoPrefix, prompt_of
from compvqa.lightning_modules.backbones.hub.settings import SMOL_VLM, HubSettings
from compvqa.lightning_modules.footprint import Footprint, Sizes
from compvqa.lightning_modules.passes import Encoding, Fused, TaskPass
from compvqa.migrations import KNOWS_LAYOUTS
from compvqa.sources.corpus import Corpus
from compvqa.sources.progress import notice
from compvqa.sources.questions.answer_text import SHORT_ANSWER_PROMPT
from compvqa.sources.settings import Text
from compvqa.sources.vision.pixels import PhotoEncoder


class VlmSettings(HubSettings):
    type: str = "vlm"
    # A hub name or a folder; null for a small model with random weights that knows the toy world's words.
    model: Text | None = SMOL_VLM
    prompt: str = SHORT_ANSWER_PROMPT  # what the model is asked; it must hold `{question}` once

    def photo_encoder(self) -> PhotoEncoder:
        return Vlm.photo_encoder(self)

    def savings(self) -> list[dict[str, Any]]:
        """Beside the weights' own: fewer positions for each photo, in the two ways that processors offer."""
        smaller: dict[str, Any] = {"do_image_splitting": False, "max_pixels": 448 * 448}
        unset = [key for key in smaller if key not in self.processor]
        return super().savings() + [{"processor": {**self.processor, key: smaller[key]}} for key in unset]


class Vlm(HubBackbone):
    """Both inputs are cut off at their embeddings, since they meet in the first layer.

    `Fused.extras` has what an answer goes on from: the prompt's `mask` [B, S], its last `position` [B], and the `past`,
    which is a `Past`.
    """

    settings_type = VlmSettings

    @torch.inference_mode(False)  # its trial pass looks at the autograd graph
    def __init__(self, settings: VlmSettings, blueprint: Blueprint) -> None:
        super().__init__(settings, blueprint)
        model = self.model
        self.width = model.get_input_embeddings().embedding_dim
        self._arrangement, used = arrangement_of(settings.model, self.processor, model)
        if self._arrangement.row_end and not self._knows_layouts:
            self._arrangement = replace(self._arrangement, connector=None)
        self._prompt = prompt_of(settings, self.processor, model)
        self.tokeniser = self._prompt.tokeniser
        self.stop_ids = self._prompt.stop_ids
        used |= set(map(id, nn.ModuleList(self.language_parts()).parameters()))
        for weight in model.parameters():  # DDP would wait for the gradients of a layer that is never run
            weight.requires_grad_(id(weight) in used)
        names = {module: name for name, module in model.named_modules()}
        adaptable = [names[each] for each in model.get_decoder().modules() if isinstance(each, nn.Linear)]
        photo_width = self.width if self._arrangement.connector else None
        self.choose_what_trains(adaptable, [names[model.get_input_embeddings()]], photo_width)
        if settings.activation_checkpointing:
            for layer in model.get_decoder().layers:
                layer.forward = partial(checkpointed, layer)

    @classmethod
    def design(cls, settings: Any, corpus: Corpus | None) -> Blueprint:
        blueprint = super().design(settings, corpus)
        return blueprint.model_copy(update={"architecture": {**blueprint.architecture, KNOWS_LAYOUTS: True}})

    @property
    def _knows_layouts(self) -> bool:
        return KNOWS_LAYOUTS in self.blueprint.architecture

    def initialise(self, corpus: Corpus) -> None:
        if corpus.settings.train in corpus.tables and "image" in self.frozen_encodings():
            notice(
                f"{self.settings.model} gets no photo adapter, since its connector does not end in a linear layer. "
                "The photo's tokens stay as they are, and no loss before fusion can change them."
            )

    @classmethod
    def load_model(cls, settings: Any, revision: str) -> tuple[Any, Any]:
        from transformers import AutoModelForImageTextToText

        if settings.model is None:
            return small_decoder(revision)
        config = load_config(settings, revision)
        check_config(settings.model, config)
        # The fused kernel cannot cap attention's logits.
        is_capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
        options = {"attn_implementation": "eager"} if is_capped else {}
        return load_with_processor(AutoModelForImageTextToText, settings, revision, **options)

    @classmethod
    def footprint(cls, settings: Any, sizes: Sizes, is_mixed: bool) -> Footprint | None:
        from compvqa.lightning_modules.backbones.hub.footprint import decoder_footprint

        if settings.model is None:
            return None
        try:
            return decoder_footprint(settings, sizes, is_mixed)
        except (AttributeError, KeyError, TypeError):  # its family's config has other names, and it may still train
            return None

    def language_parts(self) -> list[nn.Module]:
        return [self.model.get_decoder(), self.model.get_output_embeddings()]

    def question_parts(self) -> list[nn.Module]:
        return [self.model.get_input_embeddings()]

    def photo_factors(self, adapter: PhotoAdapter) -> dict[str, Factors]:
        """With y = W x + b, y + B A (y - b) = (W + B (A W)) x + b."""
        name = str(self._arrangement.connector)
        layer = self.model.get_submodule(name)
        return {name: (layer, adapter.down.weight @ layer.weight.float(), adapter.up.weight)}

    def encode_photos(self, photos: Sequence[Image]) -> Encoded:
        return list(map(self._encode_photo, photos))

    def _encode_photo(self, photo: Image) -> tuple[Tensor, np.ndarray]:
        inputs = model_inputs(self.processor, photo, "What is this?")
        embeddings = entry_of(self.model, inputs)["inputs_embeds"][0]
        ids = inputs["input_ids"][0].cpu()
        is_photo = ids == self.model.config.image_token_id
        places = is_photo.nonzero()[:, 0]
        grid = grid_of(self.processor, inputs, is_photo)
        needs_one_block = self._arrangement.on_a_grid or self._arrangement.attention == "photo"
        if needs_one_block and (grid is None or places[0] != self._arrangement.start):
            raise Unsupported(self.settings.model, "its processor cuts photos into tiles; see backbone.processor")

        length = int(places[-1]) + 1
        ids, is_photo = ids[:length], is_photo[:length]
        prefix = PhotoPrefix(
            states=embeddings[:length] * is_photo[:, None].to(embeddings),
            word_ids=ids.masked_fill(is_photo, PhotoPrefix.NO_WORD),
            columns=torch.tensor(grid[1] if grid else 1),
        )
        return prefix.as_features(), token_boxes(self.processor, photo, is_photo, grid)

    def encode_image(self, regions: Regions) -> Encoding:
        features, _, mask = self.as_regions(regions)
        prefix = PhotoPrefix.from_features(features, mask)
        states = prefix.states
        is_word = prefix.word_ids != PhotoPrefix.NO_WORD
        is_photo = mask & ~is_word & ~self._arrangement.at_row_ends(self.model, states)
        if self.photo_adapter:
            adapted = self.photo_adapter(states, self.model.get_submodule(self._arrangement.connector).bias)
            states = torch.where(is_photo[..., None], adapted, states) if self._arrangement.row_end else adapted
        words = self._embed(prefix.word_ids.clamp(min=0))
        states = torch.where(is_word[..., None], words, states.to(words.dtype))
        lines = self._arrangement.lines(is_photo, prefix.columns) if self._knows_layouts else None
        return Encoding(states, mask, {"columns": prefix.columns.float()}, lines)

    def encode_question(self, tokens: Tokens) -> Encoding:
        return Encoding(self._embed(tokens.ids), tokens.mask)

    def fuse(self, question: Encoding, image: Encoding) -> Fused:
        return self._fuse(question, image, None)

    def fuse_again(self, question: Encoding, task: TaskPass) -> Fused:
        return self._fuse(question, task.image, task.fused)

    def view_losses(self, views: Sequence[tuple[Encoding, Encoding]], task: TaskPass) -> Tensor:
        """Each view has a pass of its own, so that one with the task's image need not run the photo's positions."""
        losses = []
        for question, image in views:
            fused = self.fuse_again(question, task) if image is task.image else self.fuse(question, image)
            losses.append(self.task_loss(fused, task.targets))
        return torch.stack(losses)

    def _fuse(self, question: Encoding, image: Encoding, earlier: Fused | None) -> Fused:
        """`earlier` is of the same image. Unless the photo's positions see the question, they are taken from it."""
        rows, regions = image.mask.shape
        device = image.mask.device
        head = self._embed(torch.tensor(self._prompt.head, dtype=torch.long, device=device)).expand(rows, -1, -1)
        tail = self._embed(torch.tensor(self._prompt.tail, dtype=torch.long, device=device)).expand(rows, -1, -1)
        text = torch.cat([head, question.states, tail], dim=1).to(head.dtype)
        mask = torch.cat([image.mask, F.pad(question.mask, (head.shape[1], tail.shape[1]), value=True)], dim=1)
        positions = self._arrangement.positions(mask, regions, image.extras["columns"].round().long())
        allowed = self._arrangement.allowed(mask, regions)
        order = mask.cumsum(dim=1)

        if self._arrangement.attention == "prompt":
            states, past = self._run(torch.cat([image.states.to(text.dtype), text], dim=1), positions, allowed, order)
            photo, text = states[:, :regions], states[:, regions:]
        else:
            if earlier is None:
                part = slice(regions)
                photo, past = self._run_photos(image, positions[..., part], allowed[:, part, part], order[:, part])
            else:
                photo, past = earlier.regions, earlier.extras["past"].photos_alone()
            text, past = self._run(text, positions[..., regions:], allowed[:, regions:], order, past)

        words = text[:, head.shape[1] : head.shape[1] + question.mask.shape[1]]
        summary = text[torch.arange(rows, device=device), order[:, regions:].argmax(dim=1)]  # the last real position's
        extras = {"mask": mask, "position": positions.amax(dim=(0, 2)), "past": past}
        return Fused(words, photo, summary, extras)

    def _run_photos(self, image: Encoding, positions: Tensor, allowed: Tensor, order: Tensor) -> tuple[Tensor, Past]:
        """As `_run`, for the photo's R positions. The rows of one photo share a pass."""
        first_rows, places = image.distinct_rows()
        mask = image.mask[first_rows]
        dtype = self._embed(mask.new_zeros(1, dtype=torch.long)).dtype
        inputs = (image.states[first_rows] * mask[..., None]).to(dtype)
        # No real position attends to padding at the end, so that needs no mask, and attention has a faster kernel.
        is_plainly_causal = self._arrangement.attention == "causal" and bool((mask[:, :-1] >= mask[:, 1:]).all())
        pattern = None if is_plainly_causal else allowed[first_rows]
        states, past = self._run(inputs, positions[:, first_rows], pattern, order[first_rows])
        return states[places], Past(past.own, places)

    def answer_logits(self, fused: Fused, ids: Tensor) -> Tensor:
        rows, answers, length = ids.shape
        states = fused.summary[:, None, None].expand(-1, answers, 1, -1)  # these choose each answer's first token
        if length > 1:
            mask = fused.extras["mask"]
            steps = torch.arange(1, length, device=ids.device).repeat(answers)
            own = sees_own_answer(answers, length - 1, ids.device).expand(rows, -1, -1)
            allowed = torch.cat([mask[:, None].expand(-1, len(steps), -1), own], dim=2)
            order = torch.cat([mask.cumsum(dim=1), mask.sum(dim=1, keepdim=True) + steps], dim=1)
            positions = (fused.extras["position"][:, None] + steps)[None]
            inputs = self._embed(ids[..., :-1].flatten(1).clamp(min=0))
            later, _ = self._run(inputs, positions, allowed, order, fused.extras["past"])
            states = torch.cat([states, later.unflatten(1, (answers, -1))], dim=2)
        return self._arrangement.logits(self.model, states[ids != NO_TOKEN])

    def replies(self, fused: Fused) -> list[list[int]]:
        states = fused.summary
        mask, position, past = fused.extras["mask"], fused.extras["position"], fused.extras["past"]
        stops = torch.tensor(self.stop_ids, device=mask.device)
        rows = torch.arange(len(mask), device=mask.device)  # those whose answers go on
        found: list[list[int]] = [[] for _ in rows]
        for step in range(1, self.settings.max_new_tokens + 1):
            chosen = next_tokens(self._arrangement.logits(self.model, states))
            going = ~torch.isin(chosen, stops)
            if not going.all():
                rows, chosen = rows[going], chosen[going]
                mask, position, past = mask[going], position[going], past[going]
            for row, token in zip(rows.tolist(), chosen.tolist(), strict=True):
                found[row].append(token)
            if not len(rows) or step == self.settings.max_new_tokens:
                break
            mask = F.pad(mask, (0, 1), value=True)
            positions = (position + step)[None, :, None]
            later, past = self._run(self._embed(chosen[:, None]), positions, mask[:, None], mask.cumsum(dim=1), past)
            states = later[:, 0]
        return found

    def _embed(self, ids: Tensor) -> Tensor:
        return self.model.get_input_embeddings()(ids)

    def _run(
        self, inputs: Tensor, positions: Tensor, allowed: Tensor | None, order: Tensor, past: Past | None = None
    ) -> tuple[Tensor, Past]:
        """The language model on `inputs` [B, n, d], which follow the `past`.

        Args:
            positions: [1 or 3, B, n].
            allowed: [B, n, S], where S counts the past and the inputs. None for causal attention with no past.
            order: [B, S], each one's place among the real tokens, for a sliding window.

        Returns:
            The states [B, n, d], and the keys and values of all S positions.
        """
        decoder = self.model.get_decoder()
        cache = Cache(past or Past())
        mask = None if allowed is None else attention_mask(decoder.config, allowed, order, inputs.dtype)
        outputs = decoder(
            inputs_embeds=inputs,
            attention_mask=mask,
            position_ids=positions.expand(3, -1, -1) if self._arrangement.on_a_grid else positions[0],
            cache=cache,
            use_cache=True,
        )
        return outputs.last_hidden_state, cache.extended()
