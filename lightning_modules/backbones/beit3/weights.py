"""Converts BEiT-3's published checkpoints, which have torchscale's names, to the names and grid of `Beit3`."""

import json
import re
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from compvqa.lightning_modules.backbones.common.published_weights import published_file, resized_positions
from compvqa.sources.errors import UserError
from compvqa.sources.io.files import read_lines
from compvqa.sources.questions.answers import read_answer_list

# For masked prediction and contrastive tuning. The VQA model also goes without the encoder's final norm.
PRETRAINING_ONLY = (
    "beit3.vision_embed.mask_token",
    "beit3.encoder.layer_norm.[AB].*",
    "mlm_head.*",
    "mim_head.*",
    "language_head.weight",
    "vision_head.weight",
    "logit_scale",
)

_FIRST_POSITION = 2  # as in fairseq; the rows before it are never read
_IMAGE_POSITIONS, _TEXT_POSITIONS = "image_positions", "text_positions"
_OUTSIDE_LAYERS = {
    "beit3.text_embed.weight": "word_embeddings.weight",
    "beit3.vision_embed.proj.weight": "patch_projection.weight",
    "beit3.vision_embed.proj.bias": "patch_projection.bias",
    "beit3.vision_embed.cls_token": "image_cls",
    "beit3.encoder.embed_positions.A.weight": _IMAGE_POSITIONS,
    "beit3.encoder.embed_positions.B.weight": _TEXT_POSITIONS,
}
_EXPERTS = {"A": "image", "B": "text"}
_INSIDE_LAYERS = {
    published.format(letter): f"{expert}.{own}"
    for letter, expert in _EXPERTS.items()
    for published, own in {
        "self_attn_layer_norm.{}": "attention_norm",
        "self_attn.q_proj.{}": "query",
        "self_attn.k_proj.{}": "key",
        "self_attn.v_proj.{}": "value",
        "self_attn.inner_attn_ln.{}": "attended_norm",
        "self_attn.out_proj.{}": "attention_output",
        "final_layer_norm.{}": "ffn_norm",
        "ffn.{}.fc1": "ffn_input",
        "ffn.{}.ffn_layernorm": "hidden_norm",
        "ffn.{}.fc2": "ffn_output",
    }.items()
}
_LAYER_TENSOR = re.compile(r"beit3\.encoder\.layers\.(\d+)\.(.+)\.(weight|bias)")


def own_name(published: str) -> str:
    """A name that is not known stays, for the loader to report. The pooler and the head have the published ones."""
    if (match := _LAYER_TENSOR.fullmatch(published)) and match[2] in _INSIDE_LAYERS:
        return f"layers.{match[1]}.{_INSIDE_LAYERS[match[2]]}.{match[3]}"
    return _OUTSIDE_LAYERS.get(published, published)


def converted(published: Mapping[str, Tensor], grid: tuple[int, int]) -> dict[str, Tensor]:
    """The tensors under our names, with positions counted from 0 and the patches' resized to rows and columns."""
    tensors = {own_name(name): tensor for name, tensor in published.items()}
    for name in {_IMAGE_POSITIONS, _TEXT_POSITIONS} & tensors.keys():
        tensors[name] = tensors[name][_FIRST_POSITION:]
    if _IMAGE_POSITIONS in tensors:
        tensors[_IMAGE_POSITIONS] = resized_positions(tensors[_IMAGE_POSITIONS], 1, grid, "bicubic")
    return tensors


def published_answers(name: str, root: Path) -> list[str]:
    """A head's answers in order: from the `answer2label.txt` that the authors' code writes, or from a JSON list."""
    key = "backbone.pretrained.answers"
    if not name.endswith(".txt"):
        return read_answer_list(name, root, key)
    path = published_file(name, root, key)
    try:
        records = [json.loads(line) for line in read_lines(path) if line.strip()]
        by_label = {record["label"]: record["answer"] for record in records}
        return [by_label[label] for label in range(len(records))]
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(
            f'{path} should have one {{"answer": ..., "label": ...}} a line, with each label from 0 up once.'
        ) from error
