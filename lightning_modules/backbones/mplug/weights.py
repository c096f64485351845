"""Converts mPLUG's published checkpoints, as pre-training or VQA fine-tuning saved them."""

import re
from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from compvqa.lightning_modules.backbones.common.generative import check_tied
from compvqa.lightning_modules.backbones.common.published_weights import load_exactly, resized_positions

_FIRST_FUSION_LAYER = 6  # the fusion encoder is a whole BERT, of which only the upper half runs
_PREDICTIONS = "text_decoder.cls.predictions."
_UNUSED = (
    # Momentum copies, and what pre-training's contrastive, matching and masked-word losses own.
    "*_m.*",
    *("temp", "image_queue", "text_queue", "idx_queue", "queue_ptr", "vision_proj.*", "text_proj.*", "itm_head.*"),
    *("text_encoder.cls.*", "fusion_encoder.cls.*"),
    # CLIP's text tower and its projections.
    *(f"visual_encoder.{name}" for name in ("transformer.*", "token_embedding.weight", "positional_embedding")),
    *(f"visual_encoder.{name}" for name in ("ln_final.*", "text_projection", "logit_scale")),
    "vision.proj",
    "fusion_encoder.embeddings.*",
    f"fusion_encoder.encoder.layer.[0-{_FIRST_FUSION_LAYER - 1}].*",
    "*.embeddings.position_ids",
    "token_head.decoder.*",  # tied copies
)
_RENAMED = (
    (r"^(text_encoder|fusion_encoder)\.(bert|fusion)\.", r"\1."),  # pre-training's wrappers
    (r"^text_encoder\.encoder\.layer\.", "text_encoder.layers."),
    (r"^text_decoder\.bert\.encoder\.layer\.", "text_decoder.layers."),
    (r"^text_decoder\.bert\.", "text_decoder."),
    (r"^text_decoder\.cls\.predictions\.", "token_head."),
    (r"^visual_encoder\.visual\.", "vision."),
    (r"^vision\.transformer\.resblocks\.", "vision.layers."),
    (r"^(vision\.layers\.\d+)\.ln_(\d)\.", r"\1.layer_norm\2."),
    (r"^(vision\.layers\.\d+)\.attn\.", r"\1.self_attn."),
    (r"^(vision\.layers\.\d+)\.mlp\.c_fc\.", r"\1.mlp.fc1."),
    (r"^(vision\.layers\.\d+)\.mlp\.c_proj\.", r"\1.mlp.fc2."),
)


def load_checkpoint(
    model: nn.Module, published: dict[str, Tensor], source: str, grid: tuple[int, int], skip_layers: Sequence[int]
) -> None:
    """`grid` is rows and columns of patches; `skip_layers` are the fusion layers without cross-attention."""
    words = "text_decoder.bert.embeddings.word_embeddings.weight"
    check_tied(published, words, [f"{_PREDICTIONS}decoder.weight"], source)
    check_tied(published, f"{_PREDICTIONS}bias", [f"{_PREDICTIONS}decoder.bias"], source)
    tensors = _with_our_names(published)
    if (positions := tensors.get("vision.positional_embedding")) is not None:
        tensors["vision.positional_embedding"] = resized_positions(positions, 1, grid, "bilinear")
    dead = [f"fusion.{index}.crossattention.*" for index in skip_layers]
    load_exactly(model, tensors, source, unused=[*_UNUSED, *dead])


def _with_our_names(published: Mapping[str, Tensor]) -> dict[str, Tensor]:
    tensors = {}
    for name, tensor in published.items():
        for pattern, replacement in _RENAMED:
            name = re.sub(pattern, replacement, name)
        fusion = re.fullmatch(r"fusion_encoder\.encoder\.layer\.(\d+)\.(.+)", name)
        if fusion and int(fusion[1]) >= _FIRST_FUSION_LAYER:
            name = f"fusion.{int(fusion[1]) - _FIRST_FUSION_LAYER}.{fusion[2]}"
        if stacked := re.fullmatch(r"(vision\..+)\.in_proj_(weight|bias)", name):
            for role, part in zip("qkv", tensor.tensor_split(3), strict=True):
                tensors[f"{stacked[1]}.{role}_proj.{stacked[2]}"] = part
        else:
            tensors[name] = tensor
    return tensors
