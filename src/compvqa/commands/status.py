"""`compvqa status`: where each run below a folder stands. It changes nothing, and imports no torch."""

import fcntl
import json
import os
import shutil
import subprocess
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from textwrap import shorten
from typing import Any, Literal

from compvqa.run.folder import FAILURE, LOCK, read_config, read_manifest
from compvqa.sources.atomic import read_json
from compvqa.sources.errors import UserError
from compvqa.sources.io.rendering import text_table
from compvqa.sources.progress import readable_time


@dataclass(frozen=True)
class Status:
    path: str
    state: Literal["finished", "running", "stopped", "failed", "pending"]
    step: int = 0  # the last task step that was logged
    steps: int | None = None
    seconds_left: float | None = None  # of training, at the last logged speed
    val_accuracy: float | None = None
    cause: str | None = None  # of a failure, or what SLURM says of the job


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, nargs="?", default=Path("runs"), metavar="FOLDER", help="by default runs")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def run(options: Namespace) -> None:
    found = statuses(options.folder)
    print(json.dumps(list(map(vars, found))) if options.json else _table(found))


def statuses(folder: Path) -> list[Status]:
    found = dict(_runs(folder))
    if not found:
        raise UserError(f"{folder} holds no run and no sweep." if folder.is_dir() else f"There is no folder {folder}.")
    queue = _queue() if any(found.values()) else {}
    return [_status(path, [queue[job] for job in jobs if job in queue]) for path, jobs in found.items()]


def _runs(folder: Path) -> Iterator[tuple[Path, list[str]]]:
    """Each run's folder, with the ids of the jobs that were submitted for it."""
    jobs = [path.read_text() for path in sorted(folder.glob("jobs/*/id"))]
    if (folder / "sweep.json").is_file():
        for tuning in folder.glob("*/sweep.json"):
            yield from _runs(tuning.parent)
        yield from ((folder / place, _tasks(folder, place)) for place in read_json(folder / "sweep.json")["runs"])
    elif jobs or any((folder / name).is_file() for name in ("run.json", "request.yaml")):
        yield folder, jobs
    elif folder.is_dir():
        for child in sorted(path for path in folder.iterdir() if path.is_dir()):
            yield from _runs(child)


def _tasks(sweep: Path, place: str) -> list[str]:
    configs = (path for path in sweep.glob("jobs/*/*.yaml") if path.with_name("id").exists())
    return [f"{path.with_name('id').read_text()}_{path.stem}" for path in configs if place in path.read_text("utf-8")]


def _queue() -> dict[str, str]:
    """SLURM's state of each job and array task. An array's own id has that of a running task, if there is one."""
    if not shutil.which("squeue"):
        return {}
    command = ["squeue", "--noheader", "--array", "--format=%i %T (%r)"]
    lines = subprocess.run(command, capture_output=True, text=True, check=False).stdout.splitlines()
    tasks = {}
    for line in sorted(lines, key=lambda line: "RUNNING" in line):
        task, _, state = line.replace(" (None)", "").partition(" ")
        tasks[task] = state
    arrays = {task.partition("_")[0]: state for task, state in tasks.items()}
    return arrays | tasks


def _status(path: Path, queued: Sequence[str]) -> Status:
    """`queued` is SLURM's state of each of the run's jobs that is in the queue."""
    status = Status(str(path), "pending")
    is_finished = False
    failure = (path / FAILURE).read_text("utf-8").strip() if (path / FAILURE).exists() else None
    if (path / "run.json").exists():
        try:
            manifest = read_manifest(path)
            status = _progress(path, manifest)
            is_finished = bool(manifest.get("finished")) and (path / "metrics.json").exists()
        except UserError as error:
            failure = str(error)
    if is_finished:
        return replace(status, state="finished", seconds_left=None)
    if _is_locked(path / LOCK):
        return replace(status, state="running")
    if queued:
        job = queued[0]
        return replace(status, state="running" if job.startswith("RUNNING") else "pending", cause=f"SLURM: {job}")
    if not failure and status.state == "pending":
        failure = _last_words(path)
    return replace(status, state="failed", seconds_left=None, cause=failure) if failure else status


def _progress(path: Path, manifest: Mapping[str, Any]) -> Status:
    latest: dict[str, Any] = {"step": 0}
    with suppress(FileNotFoundError), (path / "log.jsonl").open("rb") as log:
        for line in log:
            with suppress(ValueError):  # the last may be half written
                latest |= json.loads(line)
    steps = manifest.get("steps")
    rate = latest.get("questions_per_second")
    left = None
    if steps and rate:
        left = (steps - latest["step"]) * read_config(path, manifest)["data"]["batch_size"] / rate
    return Status(str(path), "stopped", latest["step"], steps, left, latest.get("val/accuracy"))


def _last_words(path: Path) -> str | None:
    """Of a job that has left the queue before its run began."""
    logs = sorted(path.glob("jobs/*/slurm-*.log"), key=os.path.getmtime)
    if not logs:
        return None
    lines = logs[-1].read_text(errors="replace").strip().splitlines() or ["The job ended without a word."]
    own_lines = [line for line in lines if not line.startswith("srun:")]
    return f"{(own_lines or lines)[-1]} See {logs[-1]}"


def _is_locked(path: Path) -> bool:
    with suppress(FileNotFoundError), path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _table(found: Sequence[Status]) -> str:
    rows = [
        [
            each.path,
            each.state,
            f"{each.step}/{each.steps}" if each.steps else "",
            readable_time(each.seconds_left) if each.seconds_left else "",
            "" if each.val_accuracy is None else each.val_accuracy,
            shorten(each.cause or "", 300),
        ]
        for each in found
    ]
    return text_table([["run", "state", "step", "time left", "val accuracy", ""], *rows], words_last=True)
