"""Writes `last.ckpt` and `best.ckpt` at step boundaries, and stops there when a signal asks."""

from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import torch
from lightning import Trainer
from lightning.pytorch.callbacks import Checkpoint
from pydantic import PositiveInt

from compvqa.callbacks.control.journal import Journal, diverged
from compvqa.callbacks.control.stop_signals import Interrupted, StopSignals
from compvqa.datamodules import Batch
from compvqa.lightning_modules.checkpoint_format import PREVIOUS
from compvqa.sources.settings import Settings


class CheckpointSettings(Settings):
    every_n_steps: PositiveInt = 2000  # task steps between writes of last.ckpt, which each validation writes too
    # The checkpoint whose scores are reported. `best` is chosen by accuracy on val. A run without val reports `last`,
    # and so does a run with a hold-out, which refuses an explicit `best`.
    report: Literal["best", "last"] = "best"


class Checkpoints(Checkpoint):
    """As a `Checkpoint` it runs after all other callbacks, so it saves their state with the step that it saves."""

    def __init__(self, folder: Path, settings: CheckpointSettings, journal: Journal, signals: StopSignals) -> None:
        self._folder, self._settings, self._journal, self._signals = folder, settings, journal, signals
        self._best: float | None = None
        self._stopped_early_of: int | None = None  # the planned steps, once a callback has ended the run before them
        self.last_is_intact = True  # if not, it must not take the place of the checkpoint before it

    def state_dict(self) -> dict[str, Any]:
        return {"best": self._best, "stopped_early_of": self._stopped_early_of}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._best = state_dict["best"]

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Batch, batch_idx: int) -> None:
        # A stretch's last step is saved after its validation, so that a resumed run cannot skip that.
        if not batch.closes_step or trainer.is_last_batch or trainer.should_stop:
            return
        stop = self._signals.agreed()
        if stop or (batch.samples is not None and pl_module.task_steps_done % self._settings.every_n_steps == 0):
            self._check_health(trainer, pl_module)
            self._save_last(trainer, pl_module, stop)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._check_health(trainer, pl_module)
        planned = pl_module.schedule.validations[-1]
        self._stopped_early_of = planned if trainer.should_stop and pl_module.task_steps_done < planned else None
        # Without selection, best.ckpt follows the last validation, so that both files always exist.
        accuracy = self._journal.val_accuracy if self._settings.report == "best" else None
        if accuracy is None or self._best is None or accuracy > self._best:
            self._best = accuracy
            trainer.save_checkpoint(self._folder / "best.ckpt", weights_only=True)
        self._save_last(trainer, pl_module, self._signals.agreed())

    def _check_health(self, trainer: Trainer, pl_module: Any) -> None:
        self._journal.flush(trainer, pl_module)
        names, weights = zip(*pl_module.named_parameters(), strict=True)
        finite = torch.stack([weight.isfinite().all() for weight in weights]).tolist()
        if not all(finite):
            raise diverged(f"The weight {names[finite.index(False)]} is not finite", pl_module.task_steps_done)

    def _save_last(self, trainer: Trainer, pl_module: Any, stop: bool) -> None:
        last, previous = self._folder / "last.ckpt", self._folder / PREVIOUS
        if trainer.is_global_zero and self.last_is_intact and last.exists():
            previous.unlink(missing_ok=True)
            with suppress(OSError):  # a file system without links keeps no spare
                previous.hardlink_to(last)
        trainer.save_checkpoint(last, weights_only=False)
        self.last_is_intact = True
        if stop:
            raise Interrupted(pl_module.task_steps_done)
