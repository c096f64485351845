"""The DataModule. One class serves every data set, since prepared data no longer shows its format."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from lightning import LightningDataModule, Trainer
from pydantic import NonNegativeInt, PositiveInt
from torch.utils.data import DataLoader, Dataset

from compvqa.datamodules.batches import Batch, Samples
from compvqa.datamodules.device_store import DeviceStore, Places
from compvqa.datamodules.loading import Draws, Loader
from compvqa.datamodules.plan import StepPlan
from compvqa.datamodules.tokeniser import Tokeniser
from compvqa.datamodules.worker_transfer import send_small_tensors_by_value
from compvqa.datamodules.workers import leave_signals_to_the_trainer
from compvqa.evaluation.splits import score_split
from compvqa.sources.corpus import Corpus
from compvqa.sources.corpus.settings import CorpusSettings


class DataSettings(CorpusSettings):
    """The keys under `data`."""

    # The global batch: the questions of one optimiser step, over all devices and micro-batches.
    batch_size: PositiveInt = 32
    # The most questions on a device at once; gradients are accumulated to fill the global batch. Null for no limit.
    micro_batch_size: PositiveInt | None = None
    eval_batch_size: PositiveInt = 256  # questions per batch on each device in evaluation
    num_workers: NonNegativeInt = 4  # data-loading processes per device; 0 loads in the main process
    shuffle_images: bool = False  # a control: evaluate every question on another image


@dataclass
class Training:
    """What to train on, and for how long.

    Attributes:
        validations: the task steps after which to validate; the last ends the run. Lightning sees the
            stretch up to each as one epoch.
        task_draws, auxiliary_draws: by regulariser name, for each kind of step.
    """

    plan: StepPlan
    validations: list[int]
    task_draws: Mapping[str, Draws] = field(default_factory=dict)
    auxiliary_draws: Mapping[str, Draws] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.stretch_ends = [self.plan.position_after(task_steps) for task_steps in self.validations]

    def stretch_of(self, position: int) -> int:
        return int(np.searchsorted(self.stretch_ends, position, side="right"))


@dataclass
class PlannedBatches(Dataset[Batch]):
    """One rank's passes for a range of steps."""

    training: Training
    load: Loader
    positions: range
    passes: int = 1
    rank: int = 0
    ranks: int = 1

    def __len__(self) -> int:
        return len(self.positions) * self.passes

    def __getitem__(self, index: int) -> Batch:
        offset, turn = divmod(index, self.passes)
        step = self.training.plan.step(self.positions[offset])
        step = step.for_share(turn * self.ranks + self.rank, self.passes * self.ranks)
        draws = {
            **(self.training.task_draws if step.task else {}),
            **(self.training.auxiliary_draws if step.auxiliary else {}),
        }
        samples = self.load.samples(step.rows[step.own], labelled=True) if step.task else None
        drawn = {name: draw(step, self.load) for name, draw in draws.items()}
        return Batch(step.position, step.task_step, step.share, turn == self.passes - 1, samples, drawn)


@dataclass
class EvaluationBatches(Dataset[Samples]):
    """The same batches on any number of ranks, dealt out in turn.

    A rank that runs short repeats an early batch to stay in step; repeats are dropped on gathering.
    """

    load: Loader
    batch_size: int
    rank: int = 0
    ranks: int = 1

    def __post_init__(self) -> None:
        self._batches = math.ceil(len(self.load.table) / self.batch_size)

    def __len__(self) -> int:
        return math.ceil(self._batches / self.ranks)

    def __getitem__(self, index: int) -> Samples:
        if index >= len(self):
            raise IndexError(index)
        start = (index * self.ranks + self.rank) % self._batches * self.batch_size
        return self.load.samples(np.arange(start, min(start + self.batch_size, len(self.load.table))))


def start_worker(worker_id: int) -> None:
    leave_signals_to_the_trainer(worker_id)
    send_small_tensors_by_value()


class VqaDataModule(LightningDataModule):
    """Serves the step plan's micro-batches in training, and whole splits in evaluation, for any data set.

    Attributes:
        corpus: the prepared data.
        settings: the settings under `data`.
        tokeniser: the backbone's.
        training: the steps to train; None for evaluation alone.
    """

    def __init__(
        self, corpus: Corpus, settings: DataSettings, tokeniser: Tokeniser, training: Training | None = None
    ) -> None:
        super().__init__()
        self.corpus, self.settings, self.tokeniser, self.training = corpus, settings, tokeniser, training
        self.test_split = settings.evaluation_splits[-1]  # the one that `Trainer.test` answers
        self._on_device: tuple[Places, DeviceStore] | None = None

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        return self._on_device[1].fill(batch) if self._on_device and isinstance(batch, Batch) else batch

    def train_dataloader(self) -> DataLoader[Any]:
        """What is left of the current stretch, so a resumed run loads nothing that it has used."""
        assert self.training is not None and self.trainer is not None
        trainer = self.trainer
        end = self.training.stretch_ends[self.training.stretch_of(trainer.global_step)]
        load = Loader(self.corpus, self.settings.train, self.tokeniser)
        if self.settings.features.on_device:
            if self._on_device is None:
                places = Places.of(self.corpus.store, self.corpus.store_rows[self.settings.train])
                self._on_device = places, DeviceStore(places, trainer.strategy.root_device)
            load.places = self._on_device[0]
        shares = (trainer.accumulate_grad_batches, trainer.global_rank, trainer.world_size)
        return self._serve(PlannedBatches(self.training, load, range(trainer.global_step, end), *shares), trainer)

    def val_dataloader(self) -> DataLoader[Any]:
        return self._evaluation_loader("val")

    def test_dataloader(self) -> DataLoader[Any]:
        return self._evaluation_loader(self.test_split)

    def score(self, split: str, answers: Sequence[str]) -> dict[str, Any]:
        """The data set's official metrics, given one answer per row. Of val, only the rows that may select count."""
        return score_split(self.corpus, split, answers, self.corpus.selection_rows if split == "val" else None)

    def _evaluation_loader(self, split: str) -> DataLoader[Any]:
        assert self.trainer is not None
        load = Loader(self.corpus, split, self.tokeniser, self.settings.shuffle_images)
        ranks = (self.trainer.global_rank, self.trainer.world_size)
        return self._serve(EvaluationBatches(load, self.settings.eval_batch_size, *ranks), self.trainer)

    def _serve(self, batches: Dataset[Any], trainer: Trainer) -> DataLoader[Any]:
        return DataLoader(
            batches,
            batch_size=None,
            num_workers=self.settings.num_workers,
            worker_init_fn=start_worker,
            pin_memory=trainer.strategy.root_device.type == "cuda",
        )
