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


def progress(items: Iterable[Any] | None, description: str, **options: Any) -> "tqdm[Any]":
    """A bar that appears once the work has taken a moment, and seldom repeats itself in a log file."""
    delay, interval = (1, 0.1) if sys.stderr.isatty() else (5, 15)
    return tqdm(items, desc=description, delay=delay, mininterval=interval, dynamic_ncols=True, **options)


def notice(message: str) -> None:
    """Tell the user something, once however many ranks run."""
    if launcher_rank() == 0:
        tqdm.write(message, file=sys.stderr)
