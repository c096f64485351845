"""Reads ViLT checkpoints in transformers' layout, from the hub or a folder."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from compvqa.lightning_modules.backbone import Pretrained
from compvqa.lightning_modules.backbones.common.published_weights import resized_positions
from compvqa.sources.io.hub import load_pretrained, loading_model
from compvqa.sources.questions.answers import read_answer_list

# The heads for masked words and image-text matching, and an index that transformers once saved.
PRETRAINING_ONLY = ("mlm_score.*", "itm_score.*", "*.position_ids")
_POSITIONS = "vilt.embeddings.position_embeddings"
_KEY = "backbone.pretrained.weights"


def published_config(pretrained: Pretrained) -> Any:
    from transformers import ViltConfig

    with loading_model(pretrained.weights, _KEY):
        return ViltConfig.from_pretrained(pretrained.weights)


def published_tensors(pretrained: Pretrained) -> dict[str, Tensor]:
    """The checkpoint by the names of `ViltForQuestionAnswering`. A tensor that has no place there comes back empty."""
    from transformers import ViltForQuestionAnswering

    model, report = load_pretrained(ViltForQuestionAnswering, pretrained.weights, _KEY, fresh=["*"])
    # transformers fills a gap with random numbers and drops a surplus. Undo both, so that they are noticed.
    found = {name: tensor for name, tensor in model.state_dict().items() if name not in report["missing_keys"]}
    return found | {name: torch.empty(0) for name in sorted(report["unexpected_keys"])}


def published_answers(pretrained: Pretrained, root: Path) -> list[str] | None:
    """The answers in the order of the checkpoint's head: the list that is set, or else its config's labels."""
    if pretrained.answers:
        return read_answer_list(pretrained.answers, root, "backbone.pretrained.answers")
    labels = [label for _, label in sorted(published_config(pretrained).id2label.items())]
    return None if labels == [f"LABEL_{row}" for row in range(len(labels))] else labels


def with_positions_for(tensors: dict[str, Tensor], shape: tuple[int, int]) -> dict[str, Tensor]:
    """Resize the patches' position table once, as ViLT does for each photo."""
    if _POSITIONS not in tensors:
        return tensors
    return tensors | {_POSITIONS: resized_positions(tensors[_POSITIONS][0], 1, shape, "bilinear", True)[None]}
