"""Turns Ctrl-C, SIGTERM and SLURM's warning signal into a request that all ranks honour at the same step."""

import os
import signal
import threading
from itertools import count
from typing import Any

from lightning import Callback, Trainer
from torch import distributed

from compvqa.datamodules.workers import STOP_SIGNALS

_FITS = count()  # the store outlives a fit


class Interrupted(Exception):
    """Raised on every rank, once `last.ckpt` holds the step that was reached."""

    EXIT_STATUS = 75  # EX_TEMPFAIL: try again

    def __init__(self, task_step: int) -> None:
        super().__init__(f"Stopped by a signal and saved at step {task_step}. The same command resumes.")


class StopSignals(Callback):
    """The handler only sets a flag; `Checkpoints` asks for it at each step boundary."""

    def __init__(self) -> None:
        self._requested = False
        self._store: Any = None
        self._ranks, self._ballots = 1, count()
        self._previous: dict[int, Any] = {}

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.world_size > 1:
            # The rendezvous store never waits for a GPU, and unlike a second process group it needs no new connection.
            store = distributed.distributed_c10d._get_default_store()
            self._store, self._ranks = distributed.PrefixStore(f"compvqa/stop/{next(_FITS)}", store), trainer.world_size
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._request) for number in STOP_SIGNALS}

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        self.on_train_end(trainer, pl_module)

    def _request(self, number: int, frame: Any) -> None:
        self._requested = True
        if number == signal.SIGINT:
            signal.signal(number, signal.default_int_handler)
            os.write(2, b"\nSaving after this step. Ctrl-C again stops at once.\n")  # print is not re-entrant

    def agreed(self) -> bool:
        """Whether any rank was signalled. All ranks call this together."""
        if self._store is None:
            return self._requested
        ballot, base = next(self._ballots), self._ranks + 1
        stops, voters = divmod(self._store.add(f"{ballot}/votes", 1 + base * self._requested), base)
        if voters == self._ranks:  # the last to vote, so all have read the result before this one
            for name in ("votes", "result"):
                self._store.delete_key(f"{ballot - 1}/{name}")
            self._store.set(f"{ballot}/result", str(stops))
        return bool(int(self._store.get(f"{ballot}/result")))
