"""Chooses each row's supports and negative, and loads those that the rank's own rows do not cover."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from compvqa.callbacks.sups.objective import Pool
from compvqa.datamodules import Loader, Regions, Step, Tokens
from compvqa.sources.cache import Artefact
from compvqa.sources.io.packed_texts import Texts


@dataclass
class SupportDraws:
    """Draws K of each row's mined supports, or of the global batch's other rows if there is no artefact.

    Attributes:
        k_q, k_v: 0 leaves the modality out.
        negatives: also draw each row a negative from the global batch.
        shuffled: take the set of a random item in place of the row's own.
    """

    name: str
    k_q: int
    k_v: int
    questions: Artefact | None
    images: Artefact | None
    negatives: bool
    shuffled: bool = False

    def __getstate__(self) -> dict[str, Any]:  # a spawned worker maps the files again
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    @cached_property
    def _question_sets(self) -> tuple[np.ndarray, np.ndarray, Texts]:
        assert self.questions is not None
        return (
            self.questions.array("text_of_row"),
            self.questions.array("supports"),
            Texts(self.questions.folder),
        )

    @cached_property
    def _image_sets(self) -> np.ndarray:
        assert self.images is not None
        return self.images.array("supports")

    def __call__(self, step: Step, load: Loader) -> dict[str, Pool]:
        pools = {}
        if self.k_q:
            rng, texts = step.rng(f"{self.name} questions"), load.texts(step.rows)
            if self.questions:
                text_of_row, sets, strings = self._question_sets
                chosen = _sample(self._sets_of(text_of_row[step.rows], sets, rng), self.k_q, rng)[step.own]
                supports = [[strings[index] for index in row] for row in chosen]
            else:
                supports = [[texts[i] for i in row] for row in _batch_mates(len(texts), self.k_q, rng)[step.own]]
            pools["question"] = self._pool(texts, supports, step, rng, load.tokens)
        if self.k_v:
            rng, images = step.rng(f"{self.name} images"), load.images_of(step.rows)
            if self.images:
                chosen = _sample(self._sets_of(images, self._image_sets, rng), self.k_v, rng)
            else:
                chosen = images[_batch_mates(len(images), self.k_v, rng)]
            pools["image"] = self._pool(images.tolist(), chosen[step.own].tolist(), step, rng, load.regions)
        return pools

    def _sets_of(self, items: np.ndarray, sets: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return sets[rng.integers(len(sets), size=len(items)) if self.shuffled else items]

    def _pool(
        self,
        batch: list[Any],
        supports: list[list[Any]],
        step: Step,
        rng: np.random.Generator,
        load: Callable[[list[Any]], Tokens | Regions],
    ) -> Pool:
        own = batch[step.own]
        others: list[Any] = []
        places = {item: place for place, item in enumerate(own)}

        def place_of(item: Any) -> int:
            if item not in places:
                places[item] = len(own) + len(others)
                others.append(item)
            return places[item]

        indices = torch.tensor([[place_of(item) for item in row] for row in supports])
        negatives = None
        if self.negatives:
            negatives = torch.tensor([place_of(batch[row]) for row in choose_negatives(batch, rng)[step.own]])
        return Pool(
            load(others) if others else None, indices, negatives, own + others if isinstance(own[0], int) else ()
        )


def _sample(sets: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """`count` entries of each row, without replacement."""
    return rng.permuted(sets, axis=1)[:, :count]


def _batch_mates(size: int, count: int, rng: np.random.Generator) -> np.ndarray:
    return _sample((np.arange(size)[:, None] + np.arange(1, size)) % size, count, rng)


def choose_negatives(batch: Sequence[Any], rng: np.random.Generator) -> np.ndarray:
    """For each row another row, and one with a different item if there is any: a copy is no negative."""
    kinds = np.unique(np.array(batch), return_inverse=True)[1]
    preference = rng.random((len(batch), len(batch))) + (kinds[:, None] != kinds) - np.eye(len(batch))
    return preference.argmax(axis=1)
