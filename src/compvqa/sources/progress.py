"""Progress bars and notices. They go to stderr, so that stdout holds only results."""

import os
import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def launcher_rank() -> int:
    """This process's global rank, as torchrun, Lightning or SLURM set it before any rendezvous."""
    if "RANK" in os.environ:
        return int(os.environ["RANK"])
    if int(os.environ.get("LOCAL_RANK", 0)):
        return int(os.environ["LOCAL_RANK"])
    if "SLURM_STEP_ID" in os.environ:
        return int(os.environ.get("SLURM_PROCID", 0))
    return int(os.environ.get("NODE_RANK", 0))


class _LineBar(tqdm):
    """For log files: each update is a line of its own."""

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if msg is None:
            _write_line(str(self))


def progress(items: Iterable[Any] | None, description: str, **options: Any) -> "tqdm[Any]":
    """A bar that appears once the work has taken a moment, and seldom repeats itself in a log file."""
    if sys.stderr.isatty():
        return tqdm(items, desc=description, delay=1, dynamic_ncols=True, **options)
    return _LineBar(items, desc=description, delay=5, mininterval=15, position=0, **options)


def notice(message: str) -> None:
    """Tell the user something, once however many ranks run."""
    if launcher_rank() != 0:
        return
    if sys.stderr.isatty():
        tqdm.write(message, file=sys.stderr)
    else:
        _write_line(message)


def _write_line(text: str) -> None:
    """In one write, or two threads' texts would share a line."""
    print(f"{text}\n", end="", file=sys.stderr, flush=True)


def readable_time(seconds: float) -> str:
    if seconds < 100:
        return f"{max(seconds, 1):.0f} s"
    if seconds < 6000:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:,.1f} h"
