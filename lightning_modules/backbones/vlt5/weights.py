"""Loads VL-T5 from its published checkpoint, or from a plain T5."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from compvqa.lightning_modules.backbones.common.generative import check_tied
from compvqa.lightning_modules.backbones.common.published_weights import load_exactly, published_file, read_tensors
from compvqa.sources.errors import UserError
from compvqa.sources.io.download import is_url
from compvqa.sources.io.hub import check_fit, load_pretrained, loading_model, unmatched

_DRIVE_FOLDER = "https://drive.google.com/drive/folders/1_SBj4sZ0gUqfBon1gFBiNRAmfHv5w_ph"
_EMBEDDINGS = "shared.weight"
_TIED = ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight", "lm_head.weight")
_REGION_ORDER = "encoder.visual_embedding.obj_order_embedding.weight"
# The published model has no place for these two either.
_LEFT_OVER = (
    "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight",
    "encoder.visual_embedding.layer_norm.weight",
)


def checkpoint_file(name: str, root: Path) -> Path:
    try:
        return published_file(name, root, "backbone.pretrained.weights")
    except UserError as error:
        if is_url(name):
            raise
        raise UserError(
            f"{error} VL-T5's weights need a browser: get snap/pretrain/VLT5/Epoch30.pth from {_DRIVE_FOLDER} "
            f"and put it in {root}. To start from plain T5 instead, set backbone.pretrained=null "
            "backbone.t5=google-t5/t5-base."
        ) from error


def load_checkpoint(model: nn.Module, name: str, root: Path) -> None:
    published = read_tensors(str(checkpoint_file(name, root)), root)
    tensors = {key: tensor for key, tensor in published.items() if not key.startswith("vis_encoder.")}
    tensors |= {key.removeprefix("vis_"): tensor for key, tensor in published.items() if key.startswith("vis_encoder.")}
    check_tied(tensors, _EMBEDDINGS, [*_TIED, _REGION_ORDER], name)
    load_exactly(model, tensors, name, unused=[_REGION_ORDER, *_LEFT_OVER])


def load_plain_t5(model: Any, name: str) -> None:
    """The region embedding, and the token rows past T5's own, keep their random start."""
    tensors = plain_t5_tensors(name)
    check_tied(tensors, _EMBEDDINGS, _TIED, name)
    table = torch.cat([tensors[_EMBEDDINGS], model.shared.weight.detach()[len(tensors[_EMBEDDINGS]) :]])
    tensors |= dict.fromkeys([_EMBEDDINGS, *_TIED], table)
    load_exactly(model, tensors, name, fresh=["encoder.visual_embedding.*"])


def plain_t5_config(name: str) -> Any:
    from transformers import T5Config

    with loading_model(name, "backbone.t5"):
        config = T5Config.from_pretrained(name)
    if config.feed_forward_proj != "relu" or not getattr(config, "scale_decoder_outputs", config.tie_word_embeddings):
        raise UserError(f"backbone.t5: {name} is not an original T5. T5 1.1 and Flan-T5 have other layers.")
    return config


def plain_t5_tensors(name: str) -> dict[str, Tensor]:
    from transformers import T5ForConditionalGeneration

    model, report = load_pretrained(T5ForConditionalGeneration, name, "backbone.t5", dtype=torch.float32)
    check_fit(name, lacking=(), unexpected=unmatched(report["unexpected_keys"], _LEFT_OVER), misshapen=())
    return dict(model.state_dict())
