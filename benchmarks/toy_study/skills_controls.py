"""Two controls for `shuffled_skills.yaml`."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

from compvqa.callbacks.skills_concepts.auxiliary import AuxiliaryLossSettings, AuxiliaryRegulariser
from compvqa.callbacks.skills_concepts.concept_grounding import ConceptGrounding, GroundingDraws
from compvqa.datamodules import Draws, Loader, Step
from compvqa.datamodules.batches import Samples
from compvqa.lightning_modules import Backbone, TaskPass, Term
from compvqa.sources.corpus import Corpus
from compvqa.sources.questions.mined import Mentions, Mined


class LabelledGrounding(ConceptGrounding):
    """The grounding loss, with no held-out row as a target or a reference."""

    def draws(self, corpus: Corpus, mined: Mapping[str, Mined], backbone: Backbone) -> Draws:
        mentions = Mentions(mined["concepts"])
        held_rows = corpus.holdout.train_rows
        held_mentions = np.flatnonzero(np.isin(mentions.row, held_rows))
        array = mined["ccc_references"].array
        stays = ~np.isin(array("targets"), held_mentions)
        kept = {
            "targets": array("targets")[stays],
            "positives": _without(array("positives")[stays], held_mentions),
            "negatives": _without(array("negatives")[stays], held_rows),
        }
        references: Any = SimpleNamespace(array=kept.get)
        return GroundingDraws(self.name, corpus, mentions, references, backbone.tokeniser, self.settings.shuffled)


def _without(lists: np.ndarray, unwanted: np.ndarray) -> np.ndarray:
    """The unwanted entries become padding, which is -1 and goes last."""
    padded = np.where(np.isin(lists, unwanted), -1, lists)
    return -np.sort(-padded, axis=-1)


class EmptySteps(AuxiliaryRegulariser):
    """A zero gradient for the weights that the contrastive losses train, so that only Adam's momentum moves them."""

    settings_type = AuxiliaryLossSettings

    def draws(self, corpus: Corpus, mined: Mapping[str, Mined], backbone: Backbone) -> Draws:
        return _one_row

    def losses(self, backbone: Backbone, heads: None, drawn: Samples, task: TaskPass | None) -> dict[str, Term]:
        words = backbone.forward_by_photo(drawn.questions, drawn.images, drawn.photos).words
        return {"zero": Term(0 * words.sum())}


def _one_row(step: Step, load: Loader) -> Samples:
    return load.samples(step.rows[:1])
