"""A sweep that tunes its grids on val, and then tests only the best of each."""

import csv
import json
from pathlib import Path

import pytest

from compvqa.configuration.sweep import load_sweep, stored_experiments
from compvqa.run.folder import RunFolder
from compvqa.sources.errors import UserError
from helpers import SMALL

SWEEP = """
experiment: gqa_lxmert
overrides: [trainer.max_steps=24, "data.evaluate=[testdev]", "data.sps=[]"]
seeds: [1]
tuning: {overrides: ["data.evaluate=[val]", "data.probes=[negation]"]}
variants:
  plain: []
  tuned: {grid: {optimiser.lr: [1e-9, 3e-3]}}
"""
SLOW, FAST = "tuned_lr_1e-09", "tuned_lr_0_003"


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.yaml").write_text(SWEEP)
    return ["sweep", "mine.yaml", *SMALL, "run_dir=s"]


def begun():
    return {path.parent.relative_to("s").as_posix() for path in Path("s").glob("**/run.json")}


def test_only_whole_grids_are_tuned_on_their_own_seeds_and_with_all_labels(command):
    sweep = load_sweep("mine.yaml", ["holdouts=[dog]", "data.evaluate=[val,testdev]"])
    assert list(sweep.tuning.jobs) == [f"{SLOW}/seed0", f"{FAST}/seed0"]
    data = sweep.tuning.jobs[f"{FAST}/seed0"].config.data
    assert (data.evaluate, data.holdout) == (["val"], None)
    assert list(sweep.keeping(["tuned lr=0.003"], []).jobs) == ["plain/dog/seed1", f"{FAST}/dog/seed1"]
    assert load_sweep("mine.yaml", ["wandb.group=x"]).tuning.jobs[f"{FAST}/seed0"].config.wandb.group == "x-tuning"
    assert load_sweep("mine.yaml", [f"only=[{FAST}]"]).tuning is None


@pytest.mark.parametrize(
    ("variant", "message"),
    [("tuning: []", "folder of the tuning runs"), ("other: {against: tuned lr=0.003}", "tuning may not choose")],
)
def test_what_tuning_cannot_do_is_refused(command, variant, message):
    Path("mine.yaml").write_text(f"{SWEEP}  {variant}\n")
    with pytest.raises(UserError, match=message):
        load_sweep("mine.yaml")


@pytest.mark.slow
def test_the_best_on_val_alone_meets_the_test_split(cli, command):
    status, _, error = cli(*command, "data.files.testdev=absent.json")
    assert (status, "absent.json" in error, begun()) == (2, True, set())
    status, _, error = cli(*command, "best_by=[vall]")
    assert (status, "Did you mean 'val'" in error) == (2, True), error
    assert begun() == {f"tuning/{SLOW}/seed0", f"tuning/{FAST}/seed0"}
    slow, fast = (RunFolder(Path("s/tuning", name, "seed0")).metrics() for name in (SLOW, FAST))
    assert "testdev" not in fast
    assert fast["val"]["accuracy"] > slow["val"]["accuracy"]

    status, report, error = cli(*command)
    assert status == 0, error
    assert begun() == {f"tuning/{SLOW}/seed0", f"tuning/{FAST}/seed0", "plain/seed1", f"{FAST}/seed1"}
    assert "The best of the grid of tuned on val is tuned lr=0.003" in report
    assert "No best" not in report
    assert len(json.loads(cli("status", "s", "--json")[1])) == 4
    assert len(stored_experiments(Path("s"))) == 2
    with Path("s/report.csv").open() as file:
        assert {row["variant"] for row in csv.DictReader(file)} == {"plain", "tuned lr=0.003"}

    # Lower is better in this column, so it counts negative.
    plan = json.loads(Path("s/tuning/sweep.json").read_text())
    Path("s/tuning/sweep.json").write_text(json.dumps({**plan, "best_by": ["val", "negation inconsistent"]}))
    scores = [(each["val"]["accuracy"] - each["probes"]["negation"]["inconsistent"]) / 2 for each in (slow, fast)]
    assert f"{max(scores):.2f} (from val, negation inconsistent)" in " ".join(cli("compare", "s/tuning")[1].split())


@pytest.mark.slow
def test_on_a_cluster_the_same_command_submits_each_stage_once(cli, command, slurm):
    slurm("squeue", "echo")
    command += ["cluster=slurm_cpu", "trainer.max_steps=1", "only=[tuned]", "rerun=[tuned]"]

    def worked_off():
        before = set(Path("s").glob("**/jobs/*/*.yaml"))
        assert cli(*command)[0] == 0
        tasks = set(Path("s").glob("**/jobs/*/*.yaml")) - before
        return [cli("train", task, "--here")[0] for task in tasks]

    assert [worked_off() for _ in range(3)] == [[0, 0], [0], []]
    assert Path("s/report.html").exists()
    assert not list(Path("s").glob("**/earlier.*"))
