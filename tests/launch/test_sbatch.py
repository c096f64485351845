"""The batch script, run by bash against stand-ins for SLURM's commands. benchmarks/slurm_requeue.py uses real ones."""

import os
import subprocess
from pathlib import Path

import pytest

from compvqa.run.folder import RunFolder
from compvqa.sources.cache.entries import entries
from helpers import SMALL, on_root

JOB = ["gqa_lxmert_sups", *SMALL, "cluster=slurm_cpu", "trainer.max_steps=2"]


def run_job(folder, **variables):
    (script,) = folder.glob("**/jobs/*/job.sh")
    variables = {**os.environ, "SLURM_JOB_ID": "77", **variables}
    return subprocess.run(["bash", script], env=variables, capture_output=True, text=True)


def test_the_script_follows_the_trainer_settings(cli, slurm, tmp_path):
    (tmp_path / "mine.yaml").write_text("cluster: {partition: a100, gpu_type: a100, hours: 1.5}\ntrainer: {devices: 4}")
    status, script, _ = cli(
        "train", "gqa_lxmert_sups", "cluster=mine.yaml", "trainer.num_nodes=2", "cluster.qos=long", "--print-script"
    )
    assert status == 0
    expected = "nodes=2 ntasks-per-node=4 gres=gpu:a100:4 time=90 partition=a100 qos=long signal=USR1@300 requeue"
    assert {f"#SBATCH --{option}" for option in expected.split()} <= set(script.splitlines())
    assert not (tmp_path / "calls").read_text()


@pytest.mark.slow
def test_a_job_runs_the_code_as_submitted_and_text_stays_text(cli, slurm, tmp_path):
    slurm("srun", 'echo "$NOTE" > note; shift 4; exec "$@"')
    plugin = tmp_path / "queued_plugin.py"
    plugin.write_text("from compvqa.callbacks import Sups\nclass Mine(Sups): pass\n")
    odd = "it's 100% $(touch oops); `touch oops`"
    settings = ["regularisers.sups.type=queued_plugin.Mine", f"run_dir=runs/{odd}", f'cluster.env.NOTE="{odd}"']
    status, output, error = cli("train", *JOB, *settings)
    assert (status, output[:16]) == (0, "Submitted job 77"), error
    plugin.write_text("raise SystemExit('the edited code ran')")
    done = run_job(tmp_path)
    assert done.returncode == 0, done.stderr
    assert RunFolder(tmp_path / "runs" / odd).finished
    assert (tmp_path / "note").read_text() == odd + "\n"
    assert not (tmp_path / "oops").exists()
    assert "requeue" not in (tmp_path / "calls").read_text()
    assert "already finished" in cli("train", *JOB, *settings, "allow_code_change=true")[1]


SAVED = 'touch "$COMPVQA_REQUEUE_FILE"; exit 75'


@pytest.mark.parametrize(
    ("ending", "variables", "requeued"),
    [
        (SAVED, {}, True),
        ("exit 138", {}, True),
        ("exit 1", {}, False),
        (f"kill -TERM $PPID; {SAVED}", {"REASON": "None"}, False),
        (f"kill -TERM $PPID; {SAVED}", {"REASON": "TimeLimit"}, True),
        (SAVED, {"SLURM_RESTART_COUNT": "100"}, False),
    ],
    ids=["warned", "warned while mining", "failed", "cancelled", "timed out", "too often"],
)
def test_when_a_job_requeues_itself(cli, slurm, tmp_path, ending, variables, requeued):
    slurm("srun", ending)
    cli("train", *JOB)
    assert (run_job(tmp_path, **variables).returncode == 0) == requeued
    assert ("scontrol requeue 77" in (tmp_path / "calls").read_text()) == requeued


def test_preparation_goes_to_an_array_job(cli, slurm, tmp_path):
    assert cli("prepare", *JOB, "--array", "8")[0] == 0
    script = next(tmp_path.glob("runs/*/jobs/*/job.sh")).read_text()
    assert "#SBATCH --array=0-7" in script
    assert "compvqa prepare" in script


@pytest.mark.parametrize(
    ("lost", "override", "message"),
    [
        ("testdev_balanced_questions.json", "seed=0", "testdev questions"),
        ("paraphrases.jsonl", "seed=0", "paraphrases.jsonl"),
        ("vocab.txt", "backbone.tokeniser=./vocab.txt", "Cannot load the tokeniser"),
        ("images/3000001.jpg", "data.features.files=[]", "3000001"),
        (None, "trainer.num_nodes=3", "does not divide"),
        (None, "cluster.sbatch.ntasks=4", "follows from trainer.devices"),
        (None, 'cluster.partition="a\\nb"', "one line"),
        (None, "cluster=slurm_gpu", "Did you mean"),
    ],
)
def test_nothing_is_submitted_while_an_input_is_wrong(cli, slurm, toy_copy, tmp_path, lost, override, message):
    if lost:
        (toy_copy / lost).unlink()
    status, _, error = cli("train", *JOB, *on_root(toy_copy), override)
    assert status == 2
    assert message in error
    assert not (tmp_path / "calls").read_text()


@pytest.mark.slow
def test_a_sweep_is_one_array_whose_tasks_train_their_own_run(cli, slurm, tmp_path):
    slurm("srun", 'shift 4; exec "$@"')
    slurm("squeue", "echo $QUEUED")
    command = ["sweep", "sups_k", *JOB[1:], "seeds=[0]", "only=[baseline,K_q 1,K_q 5]", "run_dir=my sweep"]
    assert cli(*command)[1].startswith("Submitted job 77")
    assert "#SBATCH --array=0-2" in next(tmp_path.glob("*/jobs/*/job.sh")).read_text()
    assert run_job(tmp_path, SLURM_ARRAY_TASK_ID="1").returncode == 0
    assert [path.parts[-3] for path in tmp_path.glob("my sweep/*/seed0/metrics.json")] == ["K_q_1"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QUEUED", "77")
        assert "still in the queue" in cli(*command)[1]
    assert (tmp_path / "calls").read_text().count("sbatch") == 1
    cli(*command)
    assert sum("--array=0-1" in path.read_text() for path in tmp_path.glob("*/jobs/*/job.sh")) == 1


def test_long_preparation_is_an_array_that_training_waits_for(cli, slurm, tmp_path, cold_cache, monkeypatch):
    monkeypatch.setattr("compvqa.mining.references.skill_references._SHARD_SIZE", 40)
    job = [*JOB, "regularisers.skill={}", "trainer.num_nodes=2"]
    assert "array of 3 jobs" in cli("train", *job)[1]
    first, second = (line.split() for line in (tmp_path / "calls").read_text().splitlines())
    assert {"--array=0-2", "--nodes=1", "prepare"} <= set(Path(first[-1]).read_text().split())
    assert "--dependency=afterok:77" in second and "--nodes=2" in Path(second[-1]).read_text()
    cli("prepare", *job, "--here")
    assert "array" not in cli("train", *job)[1]


def test_a_job_takes_nothing_from_a_parent_job_or_from_the_sites_defaults(cli, slurm, tmp_path, monkeypatch):
    slurm("sbatch", "env > submitted; echo 77")
    slurm("scontrol", "[[ $2 == hostnames ]] && echo node1")  # PrivateData=nodes
    slurm("srun", 'echo "$MASTER_ADDR"')
    for name in ("SLURM_CPU_BIND", "SLURM_MEM_PER_CPU", "SLURM_CONF"):
        monkeypatch.setenv(name, "1")
    cli("train", *JOB)
    assert [line for line in (tmp_path / "submitted").read_text().split() if line[:6] == "SLURM_"] == ["SLURM_CONF=1"]
    assert run_job(tmp_path).stdout == "node1\n"
    assert "--export=ALL --wait=0" in (tmp_path / "calls").read_text()


def test_a_library_that_only_the_gpu_needs_is_missed_before_submission(cli, slurm, tmp_path, monkeypatch):
    monkeypatch.setattr("compvqa.mining.supports.translation.CUBLAS", "libcublas.so.0")
    job = ["gqa_lxmert_sups_quick", *SMALL, "mining.question_supports.source=translator", "cluster=slurm"]
    status, _, error = cli("train", *job, "trainer.accelerator=gpu")
    assert status == 2 and "libcublas.so.0: pip install '.[translate]'" in error
    assert not (tmp_path / "calls").read_text()


def test_prune_spares_what_a_queued_job_needs(cli, slurm, cold_cache, monkeypatch):
    def left_by_pruning():
        assert cli("cache", "prune", "--days", "0", "--yes")[0] == 0
        return {entry.kind for entry in entries()}

    unrelated = cold_cache / "unrelated" / ("0" * 20)
    unrelated.mkdir(parents=True)
    assert cli("train", *JOB)[0] == 0
    (cold_cache / "built_by_an_earlier_job" / ("0" * 20)).mkdir(parents=True)
    needed = {entry.kind for entry in entries()} - {"unrelated"}
    assert needed > {"questions", "features"}
    for answer in ("echo 76; echo 77", "exit 1"):
        slurm("squeue", answer)
        assert left_by_pruning() == needed
    slurm("squeue", "echo 76")
    assert not left_by_pruning()
