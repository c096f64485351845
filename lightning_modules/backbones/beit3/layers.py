"""BEiT-3's Multiway layer: photo and text have their own weights, and meet only in the attention."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Expert(nn.Module):
    """One modality's half of a layer. Beside the usual pre-norms, each block has one before its last projection."""

    def __init__(self, width: int, ffn_width: int) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.query, self.key, self.value = (nn.Linear(width, width) for _ in range(3))
        self.attended_norm = nn.LayerNorm(width)
        self.attention_output = nn.Linear(width, width)
        self.ffn_norm = nn.LayerNorm(width)
        self.ffn_input = nn.Linear(width, ffn_width)
        self.hidden_norm = nn.LayerNorm(ffn_width)
        self.ffn_output = nn.Linear(ffn_width, width)

    def project(self, states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values, each [B, N, d] as the states are."""
        normalised = self.attention_norm(states)
        return self.query(normalised), self.key(normalised), self.value(normalised)

    def update(
        self, states: Tensor, attended: Tensor, attention_gate: Tensor | None, ffn_gate: Tensor | None
    ) -> Tensor:
        """Both residual steps on [B, N, d]. A gate [B, 1, 1] scales its step."""
        states = states + _gated(self.attention_output(self.attended_norm(attended)), attention_gate)
        hidden = F.gelu(self.ffn_input(self.ffn_norm(states)))
        return states + _gated(self.ffn_output(self.hidden_norm(hidden)), ffn_gate)


class MultiwayLayer(nn.Module):
    def __init__(self, width: int, heads: int, ffn_width: int, drop_path: float) -> None:
        super().__init__()
        self.heads, self.drop_path = heads, drop_path
        self.image, self.text = Expert(width, ffn_width), Expert(width, ffn_width)

    def forward(self, image: Tensor, text: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """New states for image [B, N, d] and text [B, L, d]. The mask [B, N + L] is True on real positions."""
        query, key, value = (
            torch.cat(halves, dim=1).unflatten(2, (self.heads, -1)).transpose(1, 2)
            for halves in zip(self.image.project(image), self.text.project(text), strict=True)
        )
        attended = F.scaled_dot_product_attention(query, key, value, attn_mask=mask[:, None, None, :])
        for_image, for_text = attended.transpose(1, 2).flatten(2).split([image.shape[1], text.shape[1]], dim=1)
        gates = self._gate(image), self._gate(image)  # a row skips a block with both its modalities
        return self.image.update(image, for_image, *gates), self.text.update(text, for_text, *gates)

    def _gate(self, states: Tensor) -> Tensor | None:
        """[B, 1, 1] for stochastic depth: 0, or the factor that keeps the mean. None when nothing is dropped."""
        if not (self.training and self.drop_path):
            return None
        return F.dropout(torch.ones(len(states), 1, 1, device=states.device), self.drop_path)


def _gated(step: Tensor, gate: Tensor | None) -> Tensor:
    return step if gate is None else step * gate
