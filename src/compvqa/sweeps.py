"""`compvqa sweep`: trains what a sweep lacks, here or on a cluster, and compares."""

import json
import os
import shlex
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from queue import SimpleQueue
from typing import NamedTuple

import torch

from compvqa.commands.compare import best_of_grids, compare_folders
from compvqa.config import Experiment
from compvqa.configuration.sweep import Sweep
from compvqa.configuration.trainer import TrainerSettings
from compvqa.evaluating import has_initial_results, without_training
from compvqa.evaluation.tracking.summary import mark_superseded
from compvqa.launch.forking import ForkServer
from compvqa.launch.sbatch import submit_array
from compvqa.launch.trainer import devices_per_node
from compvqa.run.assembly import check_without_device, run_length
from compvqa.run.folder import FAILURE, RunFolder
from compvqa.run.preparation import finished_corpus, mine, on_its_recorded_model
from compvqa.run.reruns import Reruns
from compvqa.sources.atomic import write_json, write_text
from compvqa.sources.errors import Damaged, UserError, some_of
from compvqa.sources.progress import notice


class _OtherRun(UserError):
    """A run's folder holds one that its experiment cannot go on with."""


class _Outcome(NamedTuple):
    report: str
    failed: list[str]
    is_submitted: bool = False  # the runs have gone to a cluster, and `report` says so


def run_sweep(sweep: Sweep, here: bool = False) -> tuple[str, list[str]]:
    """Train the runs that are unfinished or named by `rerun`. Returns the comparison as text, and the runs that failed.

    On a cluster it submits those runs and returns at once. Any tuning comes first, and must finish.

    Args:
        here: train on this machine even if the runs name a cluster.
    """
    if tuning := sweep.tuning:
        if not is_finished(tuning):  # a test split that is missing must not come to light only after the tuning
            check_without_device(next(iter(sweep.jobs.values())), builds_model=False)
        notice(f"Tuning comes first, in {tuning.folder}.")
        is_past_tuning = bool(Reruns(sweep.folder).under_way())
        outcome = _run(tuning, {} if is_past_tuning else tuning.to_rerun(), here)
        if outcome.is_submitted or outcome.failed or not is_finished(tuning):
            return outcome.report, outcome.failed
        sweep = as_tuned(sweep)
        notice("\n".join(sweep.notes))
    outcome = _run(sweep, sweep.to_rerun(), here)
    return outcome.report, outcome.failed


def is_finished(sweep: Sweep) -> bool:
    return all(RunFolder(experiment.run_dir()).finished for experiment in sweep.jobs.values())


def as_tuned(sweep: Sweep) -> Sweep:
    """With only the best of each grid, by its finished tuning."""
    assert sweep.tuning is not None
    best, notes = best_of_grids(sweep.tuning.folder, sweep.tuning.plan())
    grids = {row.point["grid"] for row in sweep.settings.tuned() if row.point}
    if len(set(best)) < len(grids):
        raise UserError("\n  ".join([f"The tuning in {sweep.tuning.folder} cannot choose. Its runs are kept.", *notes]))
    return sweep.keeping(best, notes)


def _run(sweep: Sweep, again: Mapping[str, Experiment], here: bool) -> _Outcome:
    """`again` are those of its jobs to train anew."""
    others = {place: experiment for place, experiment in sweep.jobs.items() if place not in again}
    waiting = _waiting(others, is_rerun=bool(sweep.settings.rerun))  # any refusal comes before a run is set aside
    reruns = Reruns(sweep.folder)
    if again:
        waiting |= _begin_rerun(again, reruns)
    wandb = [experiment.config.wandb for experiment in sweep.jobs.values()]
    mark_superseded(reruns.earlier_runs(), wandb)
    write_json(sweep.folder / "sweep.json", sweep.plan())
    finished = [place for place in sweep.jobs if place not in waiting and RunFolder(sweep.folder / place).finished]
    notice(f"{len(finished)} of {len(sweep.jobs)} runs are finished.")
    if waiting and not here and all(experiment.config.cluster for experiment in waiting.values()):
        submitted = submit_array(list(waiting.values()), sweep.folder)
        advice = "Run this again afterwards: it resubmits what failed, or else compares."
        return _Outcome(f"{submitted}\n{advice}", [], is_submitted=True)
    failed = _run_locally(waiting, sweep.settings.parallel) if waiting else []
    if len(failed) == len(sweep.jobs):
        return _Outcome("", failed)
    report = compare_folders([sweep.folder], sweep.folder, wandb)
    reruns.end_if_complete()
    return _Outcome(report, failed)


def _waiting(jobs: Mapping[str, Experiment], is_rerun: bool) -> dict[str, Experiment]:
    """Those that have yet to train. Beside a rerun, a run of other code is left as it is, and the report marks it."""
    waiting, refused = {}, {}
    for place, experiment in jobs.items():
        changed = _changed_code(experiment)
        is_allowed = experiment.config.allow_code_change
        if changed and is_rerun and RunFolder(experiment.run_dir()).finished:
            _check_all_but_its_code(experiment)
            continue
        if changed and not is_allowed:
            refused[place] = changed
        elif not _is_done(experiment):
            waiting[place] = experiment
    if refused and not is_rerun:
        files = sorted({name for changed in refused.values() for name in changed})
        raise UserError(
            f"The code has changed since these runs were trained ({some_of(files, 10)}): {some_of(refused, 10)}.\n"
            f"Add {_rerun_of(jobs[place] for place in refused)} to train their variants again, or name only some. "
            "Add allow_code_change=true to go on with the runs as they are. The report marks any row of other code."
        )
    if refused:
        notice(f"These unfinished runs began with other code, and are left as they are: {some_of(refused, 10)}.")
    return waiting


def _check_all_but_its_code(experiment: Experiment) -> None:
    """A finished run that stays beside a rerun must have the settings, the data and the length that are asked now."""
    config = experiment.config.model_copy(update={"allow_code_change": True})
    if not _is_done(replace(experiment, config=config)):
        with _offering_a_rerun(experiment):
            raise UserError(f"{experiment.run_dir()} is shorter than the sweep asks. Give the sweep its former length.")


def _begin_rerun(jobs: Mapping[str, Experiment], reruns: Reruns) -> dict[str, Experiment]:
    """Set their earlier runs aside, and return those that have yet to train.

    A rerun of them that is under way goes on, except for runs whose code, settings or data have changed once more.
    """
    under_way = reruns.under_way()
    has_ended = {}  # of the runs that stay
    if under_way and under_way <= jobs.keys():
        notice("This goes on with the rerun that was begun before. Once that is reported, it would begin another.")
        for place in under_way:
            with suppress(_OtherRun, Damaged):
                if not _changed_code(jobs[place]):
                    has_ended[place] = _is_done(jobs[place])
    reruns.begin(jobs, replaced=[place for place in jobs if place not in has_ended])
    return {place: experiment for place, experiment in jobs.items() if not has_ended.get(place)}


def _changed_code(experiment: Experiment) -> list[str]:
    """The source files that have changed since its run saved anything."""
    run = RunFolder(experiment.run_dir())
    if not (run.has_checkpoint or run.finished):
        return []
    return run.changed_code(experiment if experiment.config.trainer.trains else without_training(experiment))


def _is_done(experiment: Experiment) -> bool:
    """A run with other settings, data or code is an error, and never passed off as this one."""
    if not experiment.config.trainer.trains:
        with _offering_a_rerun(experiment):
            return has_initial_results(experiment)
    run = RunFolder(experiment.run_dir())
    if not (run.has_checkpoint or run.finished):
        return False
    with _offering_a_rerun(experiment):
        run.check_settings(experiment)
    if not run.finished:
        return False
    experiment = on_its_recorded_model(experiment)
    corpus = finished_corpus(experiment)
    steps = run_length(experiment, corpus)
    fingerprints = mine(experiment, corpus).fingerprints()
    with _offering_a_rerun(experiment):
        run.check_inputs(fingerprints, steps, corpus=corpus)
    return run.finished_at(steps)


@contextmanager
def _offering_a_rerun(experiment: Experiment) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise _OtherRun(f"{error}\nOr add {_rerun_of([experiment])} to train that variant again.") from error


def _rerun_of(experiments: Iterable[Experiment]) -> str:
    """The override, as a shell takes it."""
    variants = dict.fromkeys(str(experiment.config.variant) for experiment in experiments)
    words = [name if name.isidentifier() else json.dumps(name, ensure_ascii=False) for name in variants]
    return shlex.quote(f"rerun=[{','.join(words)}]")


def _run_locally(jobs: dict[str, Experiment], parallel: int | None) -> list[str]:
    """One process per run, so that a failure costs only that run."""
    first = next(iter(jobs.values()))
    check_without_device(first, builds_model=True)  # missing data is said once, and not by every run
    servers = list(map(ForkServer, _slots(first.config.trainer, parallel)))
    free: SimpleQueue[ForkServer] = SimpleQueue()
    for server in servers:
        free.put(server)

    def succeeds(place: str) -> bool:
        server = free.get()
        try:
            number, log = list(jobs).index(place) + 1, jobs[place].run_dir() / "output.log"
            notice(f"Training {number} of {len(jobs)}, with its output in {log}")
            return _trains_in_a_process(place, jobs[place], server)
        finally:
            free.put(server)

    pool = ThreadPoolExecutor(len(servers))
    try:
        return [place for place, succeeded in zip(jobs, pool.map(succeeds, jobs), strict=True) if not succeeded]
    finally:
        pool.shutdown(cancel_futures=True)  # after Ctrl-C, start no further run
        for server in servers:
            server.close()


def _slots(trainer: TrainerSettings, parallel: int | None) -> list[dict[str, str]]:
    """For each of the runs that train at once, the environment variables that give it its threads and GPUs."""
    count = 0 if trainer.accelerator == "cpu" else torch.cuda.device_count()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = visible.split(",")[:count] if visible else [str(index) for index in range(count)]
    per_run = devices_per_node(trainer)
    groups = [gpus[start : start + per_run] for start in range(0, len(gpus) - per_run + 1, per_run)]
    parallel = parallel or len(groups) or 1
    slots = []
    for slot in range(parallel):
        variables = {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // parallel))}
        if groups:
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(groups[slot % len(groups)])
        slots.append(variables)
    return slots


def _trains_in_a_process(place: str, experiment: Experiment, server: ForkServer) -> bool:
    folder = experiment.run_dir()
    write_text(folder / "request.yaml", experiment.to_yaml())
    status = server.call(["train", str(folder / "request.yaml"), "--here"], folder / "output.log")
    if status:
        ending = (folder / "output.log").read_text(errors="replace").strip().rpartition("\n")[2]
        notice(f"{place} failed with status {status}: {ending}")
    if status < 0:  # killed, so it could not say so itself
        write_text(folder / FAILURE, f"It was killed by signal {-status}. Did the machine run out of memory?\n")
    return status == 0
