"""Our cache, masks and checkpointing for transformers' decoders, with which the rows of one photo share its keys.

B rows, P photos, n new positions, S positions in all.
"""

from dataclasses import dataclass, replace
from functools import partial
from types import EllipsisType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from compvqa.lightning_modules.backbones.hub.backbone import KeysAndValues


def attention_mask(config: Any, allowed: Tensor, order: Tensor, dtype: torch.dtype) -> Tensor | dict[str, Tensor]:
    """[B, 1, n, S] to add to attention's logits. A decoder that names kinds of layer may need one for each kind."""

    def additive(pattern: Tensor) -> Tensor:
        return torch.where(pattern, 0, -torch.inf).to(dtype)[:, None]

    kinds = getattr(config, "layer_types", None)
    window = getattr(config, "sliding_window", None)
    if not window or (kinds and "sliding_attention" not in kinds):
        return additive(allowed)
    distances = order[:, -allowed.shape[1] :, None] - order[:, None]
    sliding = additive(allowed & (distances < window))
    if not kinds:
        return sliding
    return {"full_attention": additive(allowed), "sliding_attention": sliding}


@dataclass(frozen=True)
class Past:
    """The keys and values of the positions so far. Like a tensor, it is indexed by rows.

    A photo's are kept once. Each layer copies them for the rows when it attends, so that in evaluation, and under
    activation checkpointing, no more than one layer's copies are alive.
    """

    photos: KeysAndValues | None = None  # of the P distinct photos' positions
    places: Tensor | EllipsisType = ...  # [B], each row's photo; by default each has its own
    own: KeysAndValues | None = None  # of each row's later positions

    def __getitem__(self, rows: Any) -> "Past":
        own = self.own[rows] if self.own else None
        if self.photos is None:
            return Past(own=own)
        keys, _ = self.photos.layers[0]
        places = torch.arange(len(keys), device=keys.device)[self.places]
        return Past(self.photos, places[rows], own)

    def photos_alone(self) -> "Past":
        return replace(self, own=None)


class Cache:
    """What the decoder needs of transformers' cache. It never changes the past, so a layer can run again."""

    def __init__(self, past: Past) -> None:
        self._past = past
        self._own: dict[int, tuple[Tensor, Tensor]] = {}  # by layer

    def update(self, keys: Tensor, values: Tensor, layer: int, *others: Any, **named: Any) -> tuple[Tensor, Tensor]:
        past = self._past
        if past.own:
            earlier_keys, earlier_values = past.own.layers[layer]
            keys = torch.cat([earlier_keys, keys], dim=2)
            values = torch.cat([earlier_values, values], dim=2)
        self._own[layer] = keys, values
        if past.photos:
            photo_keys, photo_values = past.photos.layers[layer]
            keys = torch.cat([_of_rows(photo_keys, past.places), keys], dim=2)
            values = torch.cat([_of_rows(photo_values, past.places), values], dim=2)
        return keys, values

    def get_seq_length(self, layer: int = 0) -> int:
        return sum(part.layers[0][0].shape[2] for part in (self._past.photos, self._past.own) if part)

    get_query_offset = get_seq_length

    def get_mask_sizes(self, queries: int, layer: int) -> tuple[int, int]:
        """How many keys there will be, and the place of the first."""
        return self.get_seq_length() + queries, 0

    def extended(self) -> Past:
        """The past, and after it what the layers have added."""
        return replace(self._past, own=KeysAndValues([self._own[layer] for layer in sorted(self._own)]))


def _of_rows(tensor: Tensor, places: Tensor | EllipsisType) -> Tensor:
    """`tensor[places]`, whose backward pass would be several times slower on a CPU."""
    return tensor.index_select(0, places) if isinstance(places, Tensor) else tensor


def checkpointed(layer: nn.Module, *inputs: Any, **named: Any) -> Any:
    """A layer's pass, which the backward pass computes again. transformers' own switch would take the cache away."""
    forward = partial(type(layer).forward, layer, **named)
    if torch.is_grad_enabled():
        return checkpoint(forward, *inputs, use_reentrant=False)
    return forward(*inputs)
