"""Follows training: averages each loss term, shows progress, scores validation, and catches divergence."""

import math
import time
from typing import Any

import torch
from lightning import Callback, Trainer
from torch import Tensor

from compvqa.callbacks.control.run_logger import RunLogger
from compvqa.datamodules import Batch, VqaDataModule
from compvqa.evaluation.metrics.scorer import numeric_scores, scorer_of
from compvqa.sources.errors import UserError
from compvqa.sources.progress import notice, progress


class Journal(Callback):
    """Terms are summed on the device and read only when logged, so a step never waits for the host."""

    def __init__(self, logger: RunLogger, data: VqaDataModule, every_n_steps: int, show_progress: bool) -> None:
        self._logger, self._data, self._show_progress = logger, data, show_progress
        self._every_n_steps = every_n_steps
        self._sums: dict[str, Tensor] = {}
        self._passes: dict[str, int] = {}
        self._since = (time.perf_counter(), 0)
        self._bar: Any = None
        self.val_accuracy: float | None = None

    def state_dict(self) -> dict[str, Any]:
        return {"log_rows": self._logger.rows}

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        steps, hidden = (
            pl_module.schedule.validations[-1],
            not (self._show_progress and trainer.is_global_zero),
        )
        self._bar = progress(None, "training", total=steps, initial=pl_module.task_steps_done, disable=hidden)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._since = (time.perf_counter(), pl_module.task_steps_done)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Batch, batch_idx: int) -> None:
        for name, value in outputs["terms"].items():
            self._sums[name] = self._sums.get(name, 0) + value.float()
            self._passes[name] = self._passes.get(name, 0) + 1
        if batch.closes_step:
            self._bar.update(batch.samples is not None)
            due = batch.samples is not None and pl_module.task_steps_done % self._every_n_steps == 0
            if due or trainer.is_last_batch:
                self.flush(trainer, pl_module)

    def flush(self, trainer: Trainer, pl_module: Any) -> None:
        """Log the means since the last call. All ranks call this together, with the same names."""
        if not self._sums:
            return
        names = sorted(self._sums)
        local = torch.stack([self._sums[name] / self._passes[name] for name in names])
        means = dict(zip(names, trainer.strategy.reduce(local, reduce_op="mean").tolist(), strict=True))
        self._sums, self._passes = {}, {}
        if broken := [name for name, mean in means.items() if not math.isfinite(mean)]:
            raise diverged(f"The loss term {', '.join(broken)} is not finite", pl_module.task_steps_done)
        now, steps = time.perf_counter(), pl_module.task_steps_done
        rate = (steps - self._since[1]) * pl_module.schedule.plan.batch_size / (now - self._since[0])
        self._since = (now, steps)
        row = {f"loss/{name}": mean for name, mean in means.items()}
        row |= {"lr": trainer.optimizers[0].param_groups[0]["lr"], "questions_per_second": rate}
        self._log(trainer, steps, {"epoch": steps / pl_module.schedule.plan.epoch_task_steps, **row})
        if "task" in means:
            self._bar.set_postfix(task_loss=f"{means['task']:.3f}", refresh=False)

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        scores = pl_module.scores
        self.val_accuracy = scores["accuracy"]
        self._log(
            trainer,
            pl_module.task_steps_done,
            numeric_scores("val", scores, scorer_of(self._data.settings.data_set).breakdowns),
        )
        if self._show_progress:
            notice(f"step {pl_module.task_steps_done}: val accuracy {scores['accuracy']:.2f}")

    def _log(self, trainer: Trainer, step: int, row: dict[str, float]) -> None:
        self._logger.log_metrics(row)
        for logger in trainer.loggers:
            if logger is not self._logger:
                logger.log_metrics(row, step)
                logger.save()

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._bar.close()

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        if self._bar is not None:
            self._bar.close()


def diverged(what: str, task_step: int) -> UserError:
    return UserError(
        f"{what} by step {task_step}. The run is stopped, and its last good checkpoint is kept. "
        "Try a lower optimiser.lr, a lower weight for that term, or trainer.precision=32-true."
    )
