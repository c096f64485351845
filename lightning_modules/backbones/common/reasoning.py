"""What MAC and the module networks share: masked attention, their initial weights, and the word-to-region read-out."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from compvqa.lightning_modules.backbone import Encoding

SENTENCE = "sentence"  # the key, in a question's extras, of its RNN's final states [B, d]


def masked_softmax(logits: Tensor, mask: Tensor) -> Tensor:
    """Over the last axis, with no weight where the mask, which is broadcast, is False."""
    return logits.masked_fill(~mask, torch.finfo(logits.dtype).min).softmax(dim=-1)


def attend(logits: Tensor, items: Encoding) -> Tensor:
    """[B, d]: the real states [B, N, d], weighted by the softmax of logits [B, N]."""
    return (masked_softmax(logits, items.mask)[:, None] @ items.states)[:, 0]


class WordAttention(nn.Module):
    """A control vector: the word states, weighted by the softmax of w . (query * word)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.score = nn.Linear(width, 1, bias=False)  # a softmax would cancel a bias

    def forward(self, query: Tensor, question: Encoding) -> Tensor:
        """[B, d] to [B, d]."""
        return attend(self.score(query[:, None] * question.states)[..., 0], question)


def start_from_xavier(model: nn.Module) -> None:
    """Uniform Xavier weights and zero biases in every linear layer, as all three models were published."""
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            nn.init.xavier_uniform_(layer.weight)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)


def read_out(words: Tensor, regions: Tensor, region_mask: Tensor) -> tuple[Tensor, Tensor]:
    """Word states [B, L, d] that depend on the image, and region states [B, R, d], for models that fuse neither.

    Both sides are standardised, which gives them a transformer's scale. Each word then adds the regions that it
    attends to by scaled dot product. This has no weights and the answer does not read it, so the published model
    is unchanged.
    """
    width = words.shape[2]
    # StackNMN's region states are so small that the usual epsilon would shrink them.
    words, regions = (F.layer_norm(states, (width,), eps=1e-8) for states in (words, regions))
    attention = masked_softmax(words @ regions.mT / math.sqrt(width), region_mask[:, None])
    return words + attention @ regions, regions
