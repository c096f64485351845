"""Joins a DataModule to whichever Trainer, model and regularisers it meets, with the command line's own steps."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import pyarrow as pa
import torch
from lightning import Trainer

from compvqa.config import Experiment, check_experiment, mining_steps
from compvqa.configuration.compose import compose_values
from compvqa.datamodules import DataSettings, VqaDataModule
from compvqa.datamodules.plan import AuxiliarySettings
from compvqa.library.planning import plan_fit
from compvqa.lightning_modules import Regulariser, VqaModule
from compvqa.mining import Mine
from compvqa.preparation import (
    check_features,
    checked_corpus,
    look_up_words,
    mined_by,
    on_local_disk,
)
from compvqa.run.image_input import ExtractedFeatures
from compvqa.sources.corpus import Corpus, open_corpus
from compvqa.sources.errors import UserError
from compvqa.sources.validation import plain_values, validated


class Binding:
    """The settings of one DataModule, and the data that has been opened for it."""

    def __init__(self, parts: Sequence[str], preset: str | None, values: Mapping[str, Any]) -> None:
        composed = compose_values(parts, preset, plain_values(values))
        self.preset, self._values = preset, {key: composed[key] for key in values}
        self.settings = validated(DataSettings, composed["data"], "data")
        validated(AuxiliarySettings, composed["auxiliary"], "auxiliary")
        mining_steps(composed["mining"], ())
        self._corpora: dict[tuple[Any, bool], Corpus] = {}
        self.bound: tuple[Experiment, Corpus] | None = None  # those of the latest Trainer
        self._limit: tuple[Trainer, Any] | None = None

    def experiment(
        self, model: Mapping[str, Any], regularisers: Sequence[Regulariser] = (), **others: Any
    ) -> Experiment:
        """As a YAML would give it, from this data and the settings `backbone`, `optimiser` and `seed`."""
        values = {
            "name": "script",
            "preset": self.preset,
            "trainer": {"max_epochs": 1},
            "checkpoint": {"report": "last"},
        }
        return check_experiment({**values, **self._values, **model, **others}, regularisers)

    def corpus(self, experiment: Experiment, answers: list[str] | None = None) -> Corpus:
        """Opened once for each kind of image input. What was opened for training also serves evaluation."""
        settings, trains = experiment.backbone_settings, experiment.config.trainer.trains
        kind = (encoder.name(), encoder.is_cached) if (encoder := settings.photo_encoder()) else settings.pixels
        if (corpus := self._corpora.get((kind, True)) or self._corpora.get((kind, trains))) is None:
            corpus = self._corpora[kind, trains] = checked_corpus(experiment, None if trains else answers)
        return corpus if answers in (None, corpus.answers) else replace(corpus, answers=answers or [])

    @cached_property
    def corpus_without_a_model(self) -> Corpus:
        extract = ExtractedFeatures(self.settings.features, None, _any_device()).extractor()
        return self._corpora.get((None, True)) or open_corpus(self.settings, training=True, extract=extract)

    def mined_table(self, name: str, corpus: Corpus) -> pa.Table:
        corpus = corpus if corpus.settings.train in corpus.tables else self.corpus_without_a_model
        steps = mining_steps(self._values["mining"], [name])
        for step in steps.values():
            step.check(corpus)
        mined = mined_by(steps, corpus, _any_device())
        return steps[name].table(Mine(corpus, mined), mined[name])

    def bind(self, data: VqaDataModule, trainer: Trainer, fitting: bool) -> None:
        module = trainer.lightning_module
        if not isinstance(module, VqaModule):
            raise UserError(f"{type(data).__name__} serves a VqaModule. For a module of your own, see compvqa.losses.")
        self.release()
        experiment, backbone = self._experiment_of(module, trainer, fitting), module.backbone
        corpus = self.corpus(experiment, backbone.blueprint.answers)
        check_features(module.features, corpus, "The model")
        self.bound = experiment, corpus
        data.settings, data.tokeniser, data.corpus = experiment.config.data, backbone.tokeniser, on_local_disk(corpus)
        if fitting:
            plan_fit(data, module, trainer, experiment, corpus)
            if trainer.limit_train_batches:  # the plan has cut its epochs already, to whole steps
                self._limit, trainer.limit_train_batches = (trainer, trainer.limit_train_batches), 1.0
        else:
            look_up_words(backbone, corpus, {})

    def release(self) -> None:
        """Give the Trainer its own `limit_train_batches` back."""
        if self._limit:
            self._limit[0].limit_train_batches, self._limit = self._limit[1], None

    def _experiment_of(self, module: VqaModule, trainer: Any, fitting: bool) -> Experiment:
        model = {"backbone": module.backbone.settings.model_dump(), "optimiser": module.optimiser.model_dump()}
        length: dict[str, Any] = {"max_epochs": int(fitting), "precision": trainer.precision}
        length["accelerator"] = "cpu" if trainer.strategy.root_device.type == "cpu" else "auto"
        regularisers = [each for each in trainer.callbacks if isinstance(each, Regulariser) and fitting]
        if len({each.name for each in regularisers}) < len(regularisers):
            raise UserError("Two regularisers have one name. Give each its own, with the keyword `name`.")
        selects = any(str(getattr(each, "monitor", "")).startswith(("val/", "novel/")) for each in trainer.callbacks)
        if selects and fitting and self.settings.holdout:
            warnings.warn(
                "A callback selects on val, which holds the novel questions, so their score is biased.", stacklevel=1
            )
        if isinstance(limit := trainer.limit_train_batches, int):
            length["limit_train_batches"] = max(1, limit // trainer.accumulate_grad_batches)
        else:
            length["limit_train_batches"] = limit if 0 < limit < 1 else None
        report = "best" if selects and not self.settings.holdout else "last"
        return self.experiment(model, regularisers, seed=module.seed, trainer=length, checkpoint={"report": report})


def _any_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"
