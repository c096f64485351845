"""Turns SIGTERM and SLURM's warning signal into a request that all ranks honour at the same step."""

import signal
import threading
from typing import Any

import torch
from lightning import Callback, Trainer
from torch import distributed

from compvqa.datamodules.workers import STOP_SIGNALS


class Interrupted(Exception):
    """Raised on every rank, once `last.ckpt` holds the step that was reached."""

    EXIT_STATUS = 75  # EX_TEMPFAIL: try again

    def __init__(self, task_step: int) -> None:
        super().__init__(f"Stopped by a signal and saved at step {task_step}. The same command resumes.")


class StopSignals(Callback):
    """The handler only sets a flag; `Checkpoints` asks for it at each step boundary."""

    def __init__(self) -> None:
        self._requested = False
        self._group: Any = None
        self._previous: dict[int, Any] = {}

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.world_size > 1:  # on the CPU, so that agreeing never waits for a GPU
            self._group = distributed.new_group(backend="gloo")
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._request) for number in STOP_SIGNALS}

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        self.on_train_end(trainer, pl_module)

    def _request(self, number: int, frame: Any) -> None:
        self._requested = True

    def agreed(self) -> bool:
        """Whether any rank was signalled. All ranks call this together."""
        if self._group is None:
            return self._requested
        flag = torch.tensor(int(self._requested))
        distributed.all_reduce(flag, group=self._group)
        return bool(flag)
