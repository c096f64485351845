"""SUPS's mathematics from `compvqa.losses`, on encodings. B rows, P items in a pool, K supports, L positions."""

import torch
from torch import Tensor

from compvqa import losses
from compvqa.lightning_modules import Encoding
from compvqa.losses import contrastive_loss

__all__ = ["contrastive_loss", "cosine", "reconstruct", "reconstruct_aligned"]


def cosine(first: Encoding, second: Encoding) -> Tensor:
    """Equation 3, row by row: [B]. Both must have the same L."""
    return losses.flat_cosine(first.states, first.mask, second.states, second.mask)


def reconstruct(original: Encoding, pool: Encoding, supports: Tensor) -> Encoding:
    """Equations 2 and 4, for an `original` [B, L, d] and `supports` [B, K] that are rows of `pool` [P, L, d]."""
    mixed = losses.reconstruct_from_pool(original.states, original.mask, pool.states, pool.mask, supports)
    return _with_extras(mixed, pool, supports)


def reconstruct_aligned(original: Encoding, pool: Encoding, supports: Tensor) -> Encoding:
    """As `reconstruct`, after reordering each support to follow the original."""
    mixed = losses.reconstruct_aligned(original.states, original.mask, pool.states[supports], pool.mask[supports])
    return _with_extras(mixed, pool, supports)


def _with_extras(mixed: losses.Reconstruction, pool: Encoding, supports: Tensor) -> Encoding:
    extras = {name: torch.einsum("bk,bk...->b...", mixed.weights, x[supports]) for name, x in pool.extras.items()}
    return Encoding(mixed.states, mixed.mask, extras)
