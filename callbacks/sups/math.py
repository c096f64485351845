"""The mathematics of SUPS (Li et al., "Compositional Substitutivity of Visual Reasoning for VQA", section 3).

B rows, P items in a pool, K supports per row, L positions, d state width. Masks are True on real positions.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from compvqa.lightning_modules import Encoding


def flattened(encoding: Encoding) -> Tensor:
    """[B, L * d] with padding zeroed, so that no cosine depends on how far a batch is padded."""
    return encoding.states.masked_fill(~encoding.mask[..., None], 0).flatten(1)


def cosine(first: Encoding, second: Encoding) -> Tensor:
    """Equation 3, row by row: [B]. Both must have the same L."""
    return F.cosine_similarity(flattened(first), flattened(second), dim=1)


def reconstruct(original: Encoding, pool: Encoding, supports: Tensor) -> Encoding:
    """Equations 2 and 4: one softmax weight per support, and a weighted sum position by position.

    Args:
        original: [B, L, d].
        pool: [P, L, d], each distinct item once.
        supports: [B, K] rows of the pool; one that is drawn twice counts twice.

    Returns:
        [B, L, d], real wherever any support is.
    """
    items = flattened(pool)
    # Two [B, P] products replace a [B, K, L, d] copy of the supports.
    similarities = (F.normalize(flattened(original), dim=1) @ items.T) / items.norm(dim=1).clamp(min=1e-12)
    weights = similarities.gather(1, supports).softmax(dim=1)
    per_item = torch.zeros_like(similarities).scatter_add(1, supports, weights)
    states = (per_item @ items).unflatten(1, pool.states.shape[1:])
    return Encoding(states, pool.mask[supports].any(dim=1), _mixed_extras(pool, supports, weights))


def reconstruct_aligned(original: Encoding, pool: Encoding, supports: Tensor) -> Encoding:
    """As `reconstruct`, after reordering each support to follow the original.

    Position i of a support becomes its state that is most similar to the original's state i, so the
    result has the original's mask.
    """
    states, mask = pool.states[supports], pool.mask[supports]  # [B, K, L, d], [B, K, L]
    with torch.no_grad():
        affinity = torch.einsum("bid,bkjd->bkij", original.states, F.normalize(states, dim=3))
        best = affinity.masked_fill(~mask[:, :, None, :], -torch.inf).argmax(dim=3)
    aligned = states.take_along_dim(best[..., None], dim=2).masked_fill(~original.mask[:, None, :, None], 0)
    weights = F.cosine_similarity(flattened(original)[:, None], aligned.flatten(2), dim=2).softmax(dim=1)
    mixed = torch.einsum("bk,bkld->bld", weights, aligned)
    return Encoding(mixed, original.mask, _mixed_extras(pool, supports, weights))


def _mixed_extras(pool: Encoding, supports: Tensor, weights: Tensor) -> dict[str, Tensor]:
    return {name: torch.einsum("bk,bk...->b...", weights, x[supports]) for name, x in pool.extras.items()}


def contrastive_loss(positives: Sequence[Tensor], negatives: Sequence[Tensor]) -> Tensor:
    """Equation 7: -log(sum of e^positive / (sum of e^positive + sum of e^negative)), per row.

    Args:
        positives: per modality, [B] cosines between a sample and its reconstruction.
        negatives: per modality, [B] cosines between a sample and another of the batch.
    """
    return torch.stack([*positives, *negatives]).logsumexp(dim=0) - torch.stack(list(positives)).logsumexp(dim=0)
