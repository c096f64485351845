"""Times contenders in turn, so that a busy machine slows them all alike."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

from compvqa.sources.progress import progress

Results = dict[str, dict[str, Any]]


def interleaved(contenders: Mapping[str, Callable[[], Any]], rounds: int, warm_up: int = 0) -> dict[str, float]:
    """Each one's median seconds."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in progress(range(warm_up + rounds), "timing", unit=" rounds", leave=False):
        for name, run in contenders.items():
            start = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(each[warm_up:]) for name, each in seconds.items()}


def result(ours: float, baseline: float, **facts: Any) -> dict[str, Any]:
    return {"ours": ours, "baseline": baseline, "ratio": baseline / ours, **facts}
