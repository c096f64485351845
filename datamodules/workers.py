"""Keeps loader workers alive when a scheduler signals the whole process group."""

import os
import signal
import threading

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)


def leave_signals_to_the_trainer(worker_id: int) -> None:
    """A worker that died of the signal would crash the run before it could save.

    The parent's own SIGTERM must still end a worker, or Python would wait for it for ever at exit.
    """
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    if hasattr(signal, "sigwaitinfo"):
        threading.Thread(target=_exit_when_told_by, args=(os.getppid(),), daemon=True).start()
    else:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


def _exit_when_told_by(parent: int) -> None:
    while signal.sigwaitinfo(STOP_SIGNALS).si_pid != parent:
        pass
    os._exit(0)
