"""`compvqa sweep`: crosses variants, hold-outs and seeds, trains what is missing, and compares."""

import os
import re
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import torch
from omegaconf import OmegaConf
from pydantic import Field, NonNegativeInt, PositiveInt

from compvqa.comparing import compare_folders
from compvqa.config import Experiment, load_experiment
from compvqa.experiment_files import parse_overrides, read_yaml, shipped
from compvqa.preparation import check_without_device, checked_corpus, mine, run_length
from compvqa.run_folder import RunFolder
from compvqa.sources.atomic import write_json, write_text
from compvqa.sources.cache import digest
from compvqa.sources.errors import UserError, suggestion
from compvqa.sources.progress import notice
from compvqa.sources.settings import Settings, Text
from compvqa.submission import submit
from compvqa.topology import devices_per_node
from compvqa.validation import validated

_OWN_KEYS = ("seeds", "holdouts", "parallel", "run_dir")


class SweepSettings(Settings):
    experiment: str  # a shipped name, or a file beside the sweep's
    variants: dict[Text, list[str]] = Field(min_length=1)  # each one's overrides; the first is the baseline
    seeds: list[NonNegativeInt] = Field([0, 1, 2], min_length=1)
    holdouts: list[str] = []
    parallel: PositiveInt | None = None  # runs side by side; default: as many as the GPUs hold, or one
    run_dir: Text | None = None


@dataclass(frozen=True)
class Sweep:
    settings: SweepSettings
    folder: Path
    jobs: dict[str, Experiment]  # by their folder below the sweep's


def load_sweep(name: str, overrides: Sequence[str] = ()) -> Sweep:
    """Every run's config is checked here. Overrides go to every run, and a variant's own come after them."""
    path = shipped("sweeps").get(name, Path(name))
    if not path.is_file():
        raise UserError(f"Unknown sweep '{name}'. {suggestion(name, shipped('sweeps'))}")
    own = [word for word in overrides if word.partition("=")[0] in _OWN_KEYS]
    shared = [word for word in overrides if word not in own]
    body, preset = (
        read_yaml(path),
        parse_overrides([word for word in shared if word.startswith("preset=")]).get("preset"),
    )
    for_preset = (body.pop("presets", None) or {}).get(preset or "", {})
    values: Any = OmegaConf.to_container(OmegaConf.merge(body, for_preset, parse_overrides(own)))
    settings = validated(SweepSettings, values)
    for key, remedy in (("seed", "seeds=[...]"), *[("data.holdout", "holdouts=[...]")] * bool(settings.holdouts)):
        if any(word.startswith(f"{key}=") for word in shared):
            raise UserError(f"A sweep sets {key} itself. Use {remedy}.")
    results = [word for word in shared if not word.startswith(("allow_code_change=", "cluster", "wandb."))]
    default = "-".join(filter(None, [path.stem, preset, digest(sorted(results))[:8]]))
    folder = Path(settings.run_dir).expanduser() if settings.run_dir else Path("runs", default)
    experiment = settings.experiment if settings.experiment in shipped() else path.parent / settings.experiment
    jobs = {}
    for seed, holdout, variant in product(dict.fromkeys(settings.seeds), settings.holdouts or [""], settings.variants):
        place = "/".join(re.sub(r"[^\w+-]+", "_", part) for part in (variant, holdout, f"seed{seed}") if part)
        if place in jobs:
            raise UserError(f"Two runs of {path} would share the folder {place}. Rename a variant.")
        words = [*shared, *settings.variants[variant], f"seed={seed}", *[f"data.holdout={holdout}"] * bool(holdout)]
        loaded = load_experiment(experiment, [*words, f"run_dir={folder / place}"])
        wandb = loaded.config.wandb.model_copy(update={"group": loaded.config.wandb.group or folder.name})
        jobs[place] = replace(loaded, config=loaded.config.model_copy(update={"variant": variant, "wandb": wandb}))
    return Sweep(settings, folder, jobs)


def run_sweep(sweep: Sweep) -> tuple[str, list[str]]:
    """Returns the comparison, and the runs that failed. On a cluster it submits what is missing, and returns."""
    write_json(sweep.folder / "sweep.json", {"format_version": 1, "runs": list(sweep.jobs)})
    waiting = {place: experiment for place, experiment in sweep.jobs.items() if not _is_done(experiment)}
    notice(f"{len(sweep.jobs) - len(waiting)} of {len(sweep.jobs)} runs are finished.")
    if waiting and all(experiment.config.cluster for experiment in waiting.values()):
        return "\n".join([*map(submit, waiting.values()), "Run this again when they are done, to compare them."]), []
    failed = _run_locally(waiting, sweep.settings.parallel) if waiting else []
    if len(failed) == len(sweep.jobs):
        return "", failed
    baseline = next(iter(sweep.settings.variants))
    return compare_folders([sweep.folder], sweep.folder, sweep.settings.holdouts, baseline), failed


def _is_done(experiment: Experiment) -> bool:
    """A finished run with other settings, data or code is an error, and never passed off as this one."""
    run = RunFolder(experiment.run_dir())
    if not run.finished:
        return False
    run.check_settings(experiment)
    corpus = checked_corpus(experiment)
    run.check_inputs(mine(experiment, corpus).fingerprints(), steps := run_length(experiment, corpus))
    return run.finished_at(steps)


def _run_locally(jobs: dict[str, Experiment], parallel: int | None) -> list[str]:
    """One process per run, so that a failure costs only that run."""
    first = next(iter(jobs.values()))
    check_without_device(first)  # missing data is said once, and not by every run
    trainer, per_run = first.config.trainer, devices_per_node(first.config.trainer)
    count = 0 if trainer.accelerator == "cpu" else torch.cuda.device_count()
    gpus = (os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(count)))).split(",")[:count]
    groups = [gpus[start : start + per_run] for start in range(0, len(gpus) - per_run + 1, per_run)]
    parallel = parallel or len(groups) or 1
    slots: SimpleQueue[dict[str, str]] = SimpleQueue()
    for slot in range(parallel):
        threads = {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // parallel))}
        slots.put(threads | ({"CUDA_VISIBLE_DEVICES": ",".join(groups[slot % len(groups)])} if groups else {}))

    def succeeds(place: str) -> bool:
        folder, variables = jobs[place].run_dir(), slots.get()
        try:
            write_text(folder / "request.yaml", jobs[place].to_yaml())
            notice(f"Training {place}; its output is in {folder / 'output.log'}")
            with (folder / "output.log").open("a") as log:
                command = [sys.executable, "-m", "compvqa", "train", str(folder / "request.yaml"), "--here"]
                status = subprocess.run(
                    command, env=os.environ | variables, stdout=log, stderr=log, check=False
                ).returncode
        finally:
            slots.put(variables)
        if status:
            ending = (folder / "output.log").read_text(errors="replace").strip().rpartition("\n")[2]
            notice(f"{place} failed with status {status}: {ending}")
        return status == 0

    pool = ThreadPoolExecutor(parallel)
    try:
        return [place for place, succeeded in zip(jobs, pool.map(succeeds, jobs), strict=True) if not succeeded]
    finally:
        pool.shutdown(cancel_futures=True)  # after Ctrl-C, start no further run
