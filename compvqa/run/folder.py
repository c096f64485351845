"""A run folder: its files, its lock, and the rules for going on in one that is not empty."""

import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from compvqa.config import Experiment, load_experiment
from compvqa.configuration.keys import RUN_FORMAT_VERSION, essential
from compvqa.run.provenance import code_hashes, environment
from compvqa.sources.atomic import read_json, remove_leftovers, write_json, write_text
from compvqa.sources.cache import check_format
from compvqa.sources.corpus.settings import CorpusSettings
from compvqa.sources.errors import UserError, some_of

# Fingerprints guard the data wherever it lies, and a run's length is compared in steps.
_MAY_CHANGE = ("name", "data.root", "trainer.max_steps", "trainer.max_epochs")
_LOCK_PATIENCE_SECONDS = 10  # a killed job's loader workers take a moment to go
_RESULTS = ("config.yaml", "metrics.json", "predictions/*", "records/*", "checkpoints/best.ckpt")


@dataclass(frozen=True)
class RunFolder:
    """The folder of one run. To read a run, use `finished`, `metrics` and `experiment`; training uses the rest."""

    path: Path  # the folder, which need not exist yet

    @property
    def checkpoints(self) -> Path:
        """The folder of the checkpoints."""
        return self.path / "checkpoints"

    @property
    def last(self) -> Path:
        """The checkpoint that the run resumes from."""
        return self.checkpoints / "last.ckpt"

    @property
    def exists(self) -> bool:
        """Whether a run has begun here."""
        return (self.path / "run.json").exists()

    def manifest(self) -> dict[str, Any]:
        """`run.json`, or nothing for a new run."""
        if not self.exists:
            return {}
        manifest = read_json(self.path / "run.json")
        check_format(manifest.get("format_version"), RUN_FORMAT_VERSION, self.path / "run.json")
        return manifest

    def update(self, **facts: Any) -> None:
        """Add these entries to `run.json`."""
        write_json(self.path / "run.json", {**self.manifest(), **facts})

    def experiment(self, overrides: tuple[str, ...] = ()) -> Experiment:
        """The run's own settings, with any `key=value` overrides."""
        return load_experiment(self.path / "config.yaml", overrides)

    @property
    def finished(self) -> bool:
        """Whether the run has ended and written its results."""
        return bool(self.manifest().get("finished")) and (self.path / "metrics.json").exists()

    def finished_at(self, steps: int) -> bool:
        """Whether it is finished, and was planned for exactly this many task steps."""
        manifest = self.manifest()  # read once: the first rank may be rewriting it
        return bool(manifest.get("finished")) and manifest["steps"] == steps and (self.path / "metrics.json").exists()

    def metrics(self) -> dict[str, dict[str, Any]]:
        """`metrics.json`: the scores, by split or benchmark."""
        return read_json(self.path / "metrics.json")

    @contextmanager
    def owned(self) -> Iterator[None]:
        """Keep other jobs out. The operating system drops the lock if this one is killed."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / ".lock").acquire(timeout=_LOCK_PATIENCE_SECONDS)
        except Timeout as error:
            raise UserError(f"Another job is using {self.path}. Wait for it, or choose another run_dir.") from error
        with lock:
            for folder in (self.path, self.checkpoints):
                remove_leftovers(folder)
            yield

    def check_settings(self, experiment: Experiment) -> None:
        """Refuse to go on under other settings or other code. Without a checkpoint, nothing binds a run."""
        if not self.last.exists():
            if self.finished:
                raise UserError(f"{self.path} holds finished results but no last.ckpt. Choose another run_dir.")
            return
        before, now = (essential(each.flat()) for each in (self.experiment(), experiment))
        self._refuse_changes("settings", *({k: v for k, v in s.items() if k not in _MAY_CHANGE} for s in (before, now)))
        code, recorded = code_hashes(experiment.plugin_classes()), self.manifest().get("code", {})
        changed = sorted(name for name in code.keys() | recorded.keys() if code.get(name) != recorded.get(name))
        if changed and not experiment.config.allow_code_change:
            raise UserError(
                f"The code has changed since {self.path} was trained: {some_of(changed, 10)}. "
                "Add allow_code_change=true to go on with that run, or choose another run_dir."
            )

    def check_inputs(self, fingerprints: Mapping[str, Any], steps: int, partial: bool = False) -> None:
        """Refuse to go on with other data or fewer steps. With `partial`, compare only the given fingerprints."""
        if self.last.exists():
            manifest = self.manifest()
            recorded = {key: value for key, value in manifest["data"].items() if not partial or key in fingerprints}
            # Benchmarks that join the root later play no part in training.
            data = self.experiment().config.data
            compared = (
                {k: v for k, v in each.items() if _affects_training(data, k)} for each in (recorded, fingerprints)
            )
            self._refuse_changes("data", *compared)
            if steps < manifest["steps"]:
                raise UserError(
                    f"{self.path} was planned for {manifest['steps']} steps, and these settings give {steps}. "
                    "A run can be made longer, but not shorter. Choose another run_dir."
                )

    def begin(self, experiment: Experiment, fingerprints: Mapping[str, Any], **facts: Any) -> None:
        """Record what is about to run, first setting aside the results of a run that is being extended."""
        before = self.manifest()
        if self.finished and self.last.exists():
            self._set_aside(self.path / "earlier" / f"step-{before['steps']}")
        code, history = code_hashes(experiment.plugin_classes()), before.get("earlier_code", [])
        if self.last.exists() and before["code"] != code:
            history = [
                *history,
                {"code": before["code"], "git": before["git"], "versions": before["versions"]},
            ]
        write_text(self.path / "config.yaml", experiment.to_yaml())
        self.update(
            format_version=RUN_FORMAT_VERSION,
            id=before["id"] if self.last.exists() else uuid.uuid4().hex[:12],
            finished=False,
            **facts,
            data=dict(fingerprints),
            approximations=experiment.approximations(),
            axes=[axis for regulariser in experiment.regularisers for axis in regulariser.axes()],
            **environment(),
            code=code,
            earlier_code=history,
        )
        (self.path / "metrics.json").unlink(missing_ok=True)

    def _set_aside(self, folder: Path) -> None:
        for path in (path for pattern in _RESULTS for path in self.path.glob(pattern)):
            target = folder / path.relative_to(self.path)
            target.parent.mkdir(parents=True, exist_ok=True)
            if not target.exists():
                try:
                    os.link(path, target)  # files are replaced and never edited, so a link is a copy
                except OSError:
                    shutil.copy2(path, target)

    def _refuse_changes(self, what: str, before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
        keys = [key for key in {**before, **now} if before.get(key) != now.get(key)]
        if keys:
            lines = [f"  {key}: {before.get(key)!r} -> {now.get(key)!r}" for key in keys]
            head = f"{self.path} holds a run with other {what}:"
            raise UserError("\n".join([head, *lines, "Undo the change to resume it, or choose another run_dir."]))


def _affects_training(data: CorpusSettings, fingerprint: str) -> bool:
    kind, _, split = fingerprint.partition(".")
    benchmark = data.benchmark_of(split) if kind in ("questions", "features") and split != data.train else None
    return kind != "benchmarks" and (benchmark is None or benchmark.selection is not None)
