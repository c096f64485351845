"""What weights were trained and selected on. A checkpoint carries this, so every later evaluation knows it."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from compvqa.config import Experiment
from compvqa.evaluation.blind import learn_guesses
from compvqa.run.notes import skipped_rows
from compvqa.sources.corpus import Corpus
from compvqa.sources.corpus.inputs import find_questions, open_table
from compvqa.sources.corpus.leaks import Exposure
from compvqa.sources.errors import UserError


@dataclass(frozen=True)
class History:
    """The past of some weights, as far as it is known.

    Attributes:
        exposure: the questions that the weights have met here.
        guesses: what `blind` answers, by a question's first words.
        notes: what the results must say about it.
    """

    exposure: Exposure | None = None
    guesses: Mapping[str, str] | None = None
    notes: Sequence[str] = ()

    @classmethod
    def of(cls, experiment: Experiment, corpus: Corpus) -> "History":
        """Of the weights that the experiment ends with."""
        data = corpus.settings
        if experiment.config.trainer.trains:
            guesses = learn_guesses(corpus.train, corpus.labelled_rows, data.data_set.answer_key)
            return cls(Exposure.of(corpus, experiment.reported_checkpoint == "best"), guesses, skipped_rows(corpus))
        with suppress(UserError):  # weights that are not trained here need no training split
            if not (data.holdout or data.set_aside) and (paths := find_questions(data, data.train).paths):
                return cls(guesses=learn_guesses(open_table(data, data.train, paths), None, data.data_set.answer_key))
        return cls()

    def without_selection(self) -> "History":
        return replace(self, exposure=self.exposure and Exposure(self.exposure.trained))

    def saved(self) -> dict[str, Any]:
        """As plain values and tensors, for a checkpoint."""
        assert self.exposure is not None and self.guesses is not None
        hashes = {name: torch.tensor(getattr(self.exposure, name).view(np.int64)) for name in ("trained", "selected")}
        return {
            **hashes,
            "selected_from": self.exposure.selected_from,
            "guesses": dict(self.guesses),
            "notes": list(self.notes),
        }

    @classmethod
    def restored(cls, saved: Mapping[str, Any]) -> "History":
        trained, selected = (saved[name].numpy().view(np.uint64) for name in ("trained", "selected"))
        return cls(Exposure(trained, selected, saved["selected_from"]), saved["guesses"], saved["notes"])
