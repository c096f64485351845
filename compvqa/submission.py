"""Submits an experiment to SLURM: checks its inputs, freezes its code and config, and calls sbatch."""

import os
import shutil
import subprocess
import sys
import time
import uuid
from pathlib import Path

from compvqa.config import Experiment
from compvqa.preparation import check_without_device, fetch_models
from compvqa.provenance import environment, package_folders, source_files
from compvqa.run_folder import RunFolder
from compvqa.slurm_script import batch_script
from compvqa.sources.atomic import write_json, write_text
from compvqa.sources.cache import cache_folder
from compvqa.sources.errors import UserError
from compvqa.trainers import accumulation


def job_script(experiment: Experiment, folder: Path, array: int | None = None) -> str:
    """The script that trains, or with `array`, that prepares in so many one-device jobs."""
    config = experiment.config
    if config.cluster is None:
        raise UserError("This needs a cluster: add cluster=slurm, or cluster=FILE.yaml with your own.")
    devices = config.trainer.devices
    if not isinstance(devices, int) or devices < 1:
        raise UserError(f"On a cluster, trainer.devices is the number of devices per node, not {devices}.")
    accumulation(config)
    action = ["prepare", "--no-download"] if array else ["train"]
    # -P keeps the working folder off the import path: in a checkout, its `compvqa` would hide the snapshot.
    command = [sys.executable, "-P", "-m", "compvqa", *action, str(folder / "config.yaml"), "--here"]
    command.append(f"run_dir={experiment.run_dir().absolute()}")
    path = os.pathsep.join(filter(None, [str(folder / "code"), os.environ.get("PYTHONPATH")]))
    return batch_script(
        config.cluster,
        name=experiment.run_dir().name,
        folder=folder,
        command=command,
        variables={"PYTHONPATH": path, "COMPVQA_CACHE": str(cache_folder()), "PYTHONUNBUFFERED": "1"},
        nodes=1 if array else config.trainer.num_nodes,
        tasks_per_node=1 if array else devices,
        gpus=config.trainer.accelerator != "cpu",
        array=array,
    )


def write_job(experiment: Experiment, array: int | None = None) -> Path:
    """Write the script beside a copy of the code and the config, so that later edits do not reach the job."""
    stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
    folder = experiment.run_dir().absolute() / "jobs" / stamp
    script = job_script(experiment, folder, array)
    files = source_files(experiment.plugin_classes())
    shipped = package_folders()["experiments"]
    files |= {f"compvqa/experiments/{path.relative_to(shipped)}": path for path in shipped.rglob("*.yaml")}
    for name, path in files.items():
        (folder / "code" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, folder / "code" / name)
    write_json(folder / "code" / "git.json", environment()["git"])
    write_text(folder / "config.yaml", experiment.to_yaml())
    write_text(folder / "job.sh", script)
    return folder / "job.sh"


def submit(experiment: Experiment, array: int | None = None) -> str:
    """Queue the job once nothing that can be checked here is wrong. Returns what to tell the user."""
    run = RunFolder(experiment.run_dir())
    job_script(experiment, run.path, array)
    if not shutil.which("sbatch"):
        raise UserError("There is no sbatch here. Use --print-script to see the job, or --here to run it directly.")
    if not array:
        run.check_settings(experiment)
    fingerprints, steps = check_without_device(experiment)
    if not array:
        run.check_inputs(fingerprints, steps, partial=True)
        if run.finished_at(steps):
            return f"{run.path} is already finished."
        with run.owned():  # refuses while another job is running there
            pass
    fetch_models(experiment)
    script = write_job(experiment, array)
    result = subprocess.run(["sbatch", "--parsable", script], capture_output=True, text=True, check=False)
    if result.returncode:
        raise UserError(f"sbatch refused {script}: {result.stderr.strip()}")
    job = result.stdout.strip().partition(";")[0]
    return f"Submitted job {job}. Its script and log are in {script.parent}"
