"""mPLUG's parts, made of transformers' BERT and CLIP modules. The BERT ones keep their published names."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from compvqa.sources.vision.pixels import PixelGrid


class ClipVision(nn.Module):
    """CLIP's ViT, with its last norm on every token and no projection."""

    def __init__(self, grid: PixelGrid, width: int, layers: int, heads: int, attention_dropout: float) -> None:
        from transformers import CLIPVisionConfig
        from transformers.models.clip.modeling_clip import CLIPEncoderLayer

        super().__init__()
        config = CLIPVisionConfig(
            hidden_size=width,
            intermediate_size=4 * width,
            num_attention_heads=heads,
            hidden_act="quick_gelu",
            layer_norm_eps=1e-5,
            attention_dropout=attention_dropout,
            attn_implementation="sdpa",
        )
        rows, columns = grid.shape
        self.conv1 = nn.Conv2d(3, width, grid.patch, grid.patch, bias=False)
        self.class_embedding = nn.Parameter(torch.randn(width) * width**-0.5)
        self.positional_embedding = nn.Parameter(torch.randn(1 + rows * columns, width) * width**-0.5)
        self.ln_pre = nn.LayerNorm(width)
        self.layers = nn.ModuleList(CLIPEncoderLayer(config) for _ in range(layers))
        self.ln_post = nn.LayerNorm(width)

    def forward(self, embedded: Tensor, run_layer: Callable[..., Any]) -> Tensor:
        """Patches after `conv1`, [B, R, width], to [B, 1 + R, width], the class token first."""
        states = torch.cat([self.class_embedding.expand(len(embedded), 1, -1), embedded], dim=1)
        states = self.ln_pre(states + self.positional_embedding)
        for layer in self.layers:
            states = run_layer(layer, states, None)
        return self.ln_post(states)


class Layer(nn.Module):
    """A BERT layer. transformers' own allows cross-attention only in a causal decoder."""

    def __init__(self, config: Any, crosses: bool) -> None:
        from transformers.models.bert.modeling_bert import BertAttention, BertIntermediate, BertOutput

        super().__init__()
        self.attention = BertAttention(config)
        self.crossattention = BertAttention(config, is_cross_attention=True) if crosses else None
        self.intermediate, self.output = BertIntermediate(config), BertOutput(config)

    def forward(
        self, states: Tensor, allowed: Tensor, context: Tensor | None = None, context_mask: Tensor | None = None
    ) -> Tensor:
        """[B, L, d] to [B, L, d]. Masks are True where attention may go, and broadcast to [B, 1, L, keys]."""
        states = self.attention(states, attention_mask=allowed)[0]
        if self.crossattention is not None:
            states = self.crossattention(states, encoder_hidden_states=context, encoder_attention_mask=context_mask)[0]
        return self.output(self.intermediate(states), states)


class TextStack(nn.Module):
    def __init__(self, config: Any, layers: int, crosses: bool) -> None:
        from transformers.models.bert.modeling_bert import BertEmbeddings

        super().__init__()
        self.embeddings: Any = BertEmbeddings(config)
        self.layers = nn.ModuleList(Layer(config, crosses) for _ in range(layers))


class TokenHead(nn.Module):
    """BERT's language-model head, whose output weights are the decoder's word embeddings."""

    def __init__(self, config: Any) -> None:
        from transformers.models.bert.modeling_bert import BertPredictionHeadTransform

        super().__init__()
        self.transform = BertPredictionHeadTransform(config)
        self.bias = nn.Parameter(torch.zeros(config.vocab_size))

    def forward(self, states: Tensor, word_embeddings: Tensor) -> Tensor:
        return F.linear(self.transform(states), word_embeddings, self.bias)


def start_as_bert(modules: Iterable[nn.Module], spread: float) -> None:
    for module in modules:
        if isinstance(module, nn.Linear | nn.Embedding):
            nn.init.normal_(module.weight, std=spread)
        if isinstance(module, nn.Linear):
            nn.init.zeros_(module.bias)
