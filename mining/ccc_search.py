"""Exact search for concept-context contrastive references (skills paper, equation 1).

M mentions, N training questions, T distinct masked texts, I images, C concepts, b targets in a block.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor


@dataclass
class Contexts:
    """The mentions that can be targets and candidates, all on one device."""

    row: Tensor  # [M]
    concept: Tensor  # [M]
    text: Tensor  # [M], into `text_vectors`
    image: Tensor  # [M], into `image_vectors`
    text_vectors: Tensor  # [T, width], of length 1
    image_vectors: Tensor  # [I, width], of length 1
    mentioned: Tensor  # [N, C], 1 where the question mentions the concept

    @cached_property
    def _image_of_row(self) -> Tensor:
        return self.row.new_zeros(len(self.mentioned)).index_put((self.row,), self.image)

    def search(
        self, block: slice, positive_beta: float, negative_betas: list[float], positives: int, negatives: int
    ) -> tuple[Tensor, Tensor]:
        """Positives [b, positives] as mentions, and negatives [b, betas, negatives] as rows, padded with -1.

        Texts and images repeat, so each is scored once and the scores are added.
        """
        texts = self.text_vectors @ self.text_vectors[self.text[block]].T  # [T, b]
        images = self.image_vectors @ self.image_vectors[self.image[block]].T  # [I, b]
        rows, concepts = self.row[block], self.concept[block]

        least_similar = rows.new_full((len(rows), positives), -1)
        for concept in concepts.unique():
            (own,), (others,) = torch.where(concepts == concept), torch.where(self.concept == concept)
            text, image = texts[self.text[others]][:, own], images[self.image[others]][:, own]
            similarity = positive_beta * text + (1 - positive_beta) * image
            found = _best(-similarity, self.row[others, None] == rows[own], positives)
            least_similar[own] = torch.where(found >= 0, others[found], -1)

        # A question with several concepts is one candidate, as similar as its closest masked form.
        by_row = texts.new_full((len(self.mentioned), len(rows)), -torch.inf)
        by_row.scatter_reduce_(0, self.row[:, None].expand(-1, len(rows)), texts[self.text], "amax")
        barred = (self.mentioned @ self.mentioned[rows].T > 0) | by_row.isinf()
        image = images[self._image_of_row]
        most_similar = [_best(beta * by_row + (1 - beta) * image, barred, negatives) for beta in negative_betas]
        return least_similar, torch.stack(most_similar, dim=1)


def _best(scores: Tensor, barred: Tensor, count: int) -> Tensor:
    """[candidates, b] scores to [b, count] candidates, best first, padded with -1."""
    values, indices = scores.masked_fill(barred, -torch.inf).T.topk(min(count, len(scores)), dim=1)
    return torch.nn.functional.pad(indices.masked_fill(values.isinf(), -1), (0, count - indices.shape[1]), value=-1)


def random_references(
    row: np.ndarray, concept: np.ndarray, mentioned: np.ndarray, block: slice, positives: int, negatives: int
) -> tuple[np.ndarray, np.ndarray]:
    """Table 4's control: as `Contexts.search`, from the same candidates, with no regard to context."""
    targets, candidates = range(len(row))[block], np.unique(row)
    members = {value: np.flatnonzero(concept == value) for value in np.unique(concept[block])}
    found = np.full((len(targets), positives), -1), np.full((len(targets), 2, negatives), -1)
    for place, target in enumerate(targets):
        rng, same = np.random.default_rng(target), members[concept[target]]
        drawn = rng.choice(same, min(positives + 1, len(same)), replace=False)
        drawn = drawn[drawn != target][:positives]
        found[0][place, : len(drawn)] = drawn
        for setting in found[1][place]:
            drawn = rng.choice(candidates, min(20 * negatives, len(candidates)), replace=False)
            drawn = drawn[~mentioned[drawn[:, None], np.flatnonzero(mentioned[row[target]])].any(axis=1)][:negatives]
            setting[: len(drawn)] = drawn
    return found
