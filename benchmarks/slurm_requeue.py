"""Starts a private two-node SLURM on loopback, and checks that a requeued run equals an uninterrupted one.

The first run also waits for an array that prepares its data.

Needs root and Debian's slurm-wlm and munge. Usage: python benchmarks/slurm_requeue.py
"""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

_CONFIG = """\
ClusterName=trial
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdSpoolDir={folder}/spool-%n
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmdLogFile={folder}/slurmd-%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
ReturnToService=2
WaitTime=1
SlurmdParameters=config_overrides
NodeName=first NodeAddr=127.0.0.1 NodeHostname={host} Port={ports[1]} CPUs=1
NodeName=second NodeAddr=127.0.0.1 NodeHostname={host} Port={ports[2]} CPUs=1
PartitionName=trial Nodes=first,second Default=YES State=UP
"""
_EXPERIMENT = [
    "gqa_lxmert_sups",
    "preset=toy",
    "cluster=slurm_cpu",
    "trainer.num_nodes=2",
    "data.toy.train_images=1100",  # two shards of image vectors, so that an array prepares them
    "trainer.max_epochs=3",
    "backbone.dropout=0.1",
    "data.num_workers=1",
    "regularisers.grounding={}",
    "wandb.mode=offline",
    "cluster.env.OMP_NUM_THREADS=1",
]


# A site that exports nothing, and a submission from inside an interactive job.
_AWKWARD = {
    "SBATCH_EXPORT": "NONE",
    "SLURM_CPU_BIND": "quiet,mask_cpu:0xF000",
    "SLURM_MEM_PER_CPU": "1",
    "SLURM_MEM_PER_NODE": "1",
}


def output_of(*command: object, **variables: str) -> str:
    words, environment = list(map(str, command)), os.environ | variables
    return subprocess.run(words, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout


def wait_until(condition: Callable[[], object], what: str, seconds: int = 600) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise SystemExit(f"Gave up waiting for {what}.")
        time.sleep(0.5)


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


@contextmanager
def daemon(*command: object) -> Iterator[None]:
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            yield
        finally:
            process.terminate()


@contextmanager
def private_slurm(folder: Path) -> Iterator[None]:
    for name in ("state", "spool-first", "spool-second"):
        (folder / name).mkdir()
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "munge.key").chmod(0o600)
    host = socket.gethostname().partition(".")[0]
    (folder / "slurm.conf").write_text(_CONFIG.format(host=host, folder=folder, ports=free_ports(3)))
    os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
    files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
    with ExitStack() as stack:
        stack.enter_context(daemon("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files))
        wait_until((folder / "munge.socket").exists, "munged", 30)
        stack.enter_context(daemon("slurmctld", "-D"))
        for node in ("first", "second"):
            stack.enter_context(daemon("slurmd", "-D", "-N", node))
        wait_until(lambda: output_of("sinfo", "-h", "-t", "idle", "-o", "%D").strip() == "2", "two idle nodes", 60)
        try:
            yield
        finally:
            output_of("scancel", "--partition=trial")
            wait_until(lambda: not output_of("squeue", "-h"), "the jobs to end", 120)


def train(run: Path, interrupt: bool) -> int:
    """Submit, wait for the end, and return how often the job was restarted."""
    compvqa, settings = (sys.executable, "-P", "-m", "compvqa"), (*_EXPERIMENT, f"run_dir={run}")
    if interrupt:
        print(output_of(*compvqa, "doctor", *settings), end="")
    message = output_of(*compvqa, "train", *settings, **_AWKWARD)
    print(message, output_of(*compvqa, "status", run), sep="", end="", flush=True)
    if ("waits for an array" in message) != interrupt:
        raise SystemExit("Only the first run has data to prepare, and it should wait for an array.")
    job = re.findall(r"job (\d+)", message)[0]

    def state(field: str) -> str:
        return re.findall(rf"\b{field}=(\S+)", output_of("scontrol", "show", "job", job))[0]

    def ended() -> bool:
        return not output_of("squeue", "-h")

    if interrupt:
        wait_until(lambda: (run / "checkpoints/last.ckpt").exists() or ended(), "the first checkpoint")
        time.sleep(2)
        output_of("scancel", "--signal=USR1", job)  # what SLURM sends before the time limit
        wait_until(lambda: state("JobState") == "PENDING" or ended(), "the requeue")
        print(output_of(*compvqa, "status", run), end="", flush=True)
        output_of("scontrol", "update", f"JobId={job}", "StartTime=now+5")  # SLURM would wait two minutes
    wait_until(ended, "the job")
    log = "".join(path.read_text() for path in run.glob("jobs/*/slurm-*.log"))
    if state("JobState") != "COMPLETED":
        raise SystemExit(f"Job {job} ended as {state('JobState')}:\n{log}")
    print(*(f"  {line}\n" for line in log.splitlines() if line.startswith(("Start", "Stop", "Resum"))), sep="", end="")
    return int(state("Restarts"))


def main() -> None:
    if os.geteuid() != 0 or not all(map(shutil.which, ("munged", "slurmctld", "slurmd", "sbatch"))):
        raise SystemExit("Run this as root, after `apt-get install slurm-wlm munge`.")
    with TemporaryDirectory() as name, private_slurm(folder := Path(name)):
        os.environ["COMPVQA_CACHE"] = str(folder / "cache")
        runs = folder / "requeued", folder / "whole"
        restarts = [train(runs[0], interrupt=True), train(runs[1], interrupt=False)]
        if restarts != [1, 0]:
            raise SystemExit(f"Expected one restart and none, but saw {restarts}.")
        for checkpoint in ("last.ckpt", "best.ckpt"):
            both = [torch.load(run / "checkpoints" / checkpoint, weights_only=True)["state_dict"] for run in runs]
            torch.testing.assert_close(*both, atol=0, rtol=0)
        if len({json.dumps(json.loads((run / "metrics.json").read_text())) for run in runs}) != 1:
            raise SystemExit("The scores differ.")
    print("The requeued run has the weights and scores of the uninterrupted one.")


if __name__ == "__main__":
    main()
