import csv
import shlex
import sys
from pathlib import Path

import pytest
import torch
from filelock import FileLock

from compvqa.configuration.sweep import stored_experiments
from compvqa.run.folder import LOCK, RunFolder
from compvqa.run.reruns import Reruns
from compvqa.sources.errors import UserError
from helpers import SMALL, weights

PLACES = ["a/seed0", "a/seed1"]


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file() and path.name != LOCK)
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


@pytest.fixture
def reruns(tmp_path):
    for name in ("report.html", "figures/loss.pdf", *(f"{place}/run.json" for place in PLACES), "b/seed0/run.json"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    return Reruns(tmp_path)


@pytest.mark.parametrize("moves", range(4))
def test_nothing_is_lost_wherever_it_is_killed(reruns, moves, monkeypatch):
    before, rename, left = contents(reruns.folder), Path.rename, iter(range(moves))

    def dying(path, target):
        if next(left, None) is None:
            raise KeyboardInterrupt
        rename(path, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "rename", dying)
        reruns.begin(PLACES, PLACES)
    assert not reruns.under_way()
    reruns.begin(PLACES, PLACES)
    after = contents(reruns.folder)
    assert {name for name in after if not name.startswith("earlier.")} == {"b/seed0/run.json", "rerun.json"}
    assert set(before.values()) < set(after.values())
    assert (reruns.under_way(), len(reruns.earlier_runs())) == (set(PLACES), 2)


def test_nothing_moves_while_one_of_the_runs_trains(reruns, monkeypatch):
    monkeypatch.setattr("compvqa.run.folder._LOCK_PATIENCE_SECONDS", 0)
    before = contents(reruns.folder)
    with FileLock(reruns.folder / PLACES[1] / LOCK), pytest.raises(UserError, match="Another job is using"):
        reruns.begin(PLACES, PLACES)
    assert contents(reruns.folder) == before


PLUGIN = """
from compvqa.callbacks import MaskedWords

class Mine(MaskedWords):
    def losses(self, *inputs):
        terms = super().losses(*inputs)
        return {name: term._replace(weight=1 * term.weight) for name, term in terms.items()}
"""
SWEEP = """
experiment: vqa2_base
seeds: [0]
overrides: [trainer.max_steps=3, "auxiliary={p_sep: 1, update: joint}"]
variants: {plain: []}
grid:
  regularisers.own.type: [MODULE.Mine]
  regularisers.own.weight: [0.01, 1]
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    return tmp_path


def table(column):
    with Path("s/report.csv").open() as file:
        return {row["variant"]: row[column] for row in csv.DictReader(file)}


@pytest.mark.slow
def test_a_grid_is_run_its_plugin_edited_and_one_variant_rerun(cli, project):
    Path("edited_loss.py").write_text(PLUGIN)
    Path("mine.yaml").write_text(SWEEP.replace("MODULE", "edited_loss"))
    command = ["sweep", "mine.yaml", *SMALL, "run_dir=s"]
    status, report, error = cli(*command)
    assert status == 0, error
    light, heavy = (f"type=edited_loss.Mine weight={weight}" for weight in (0.01, 1))
    names = ["plain", "type_edited_loss_Mine_weight_0_01", "type_edited_loss_Mine_weight_1"]
    folders = [Path("s", name, "seed0") for name in names]
    scores = [RunFolder(folder).metrics()["val"]["accuracy"] for folder in folders[1:]]
    assert f"The best of the grid on val is {light if scores[0] >= scores[1] else heavy}," in report
    assert "Scores against regularisers.own.weight" in Path("s/report.html").read_text()
    assert "other code" not in report
    before = list(map(contents, folders))

    Path("edited_loss.py").write_text(PLUGIN.replace("1 * term", "50 * term"))
    status, _, refusal = cli(*command)
    assert (status, f'rerun=["{light}","{heavy}"]' in shlex.split(refusal.partition("Add ")[2])) == (2, True)
    assert f"{heavy} [other code]" in cli("compare", "s")[1]
    assert cli(*command, "allow_code_change=true")[0] == 0
    assert table("other_code") == {"plain": "", light: "edited_loss.py", heavy: "edited_loss.py"}

    for other_recipe in ("trainer.max_steps=4", "optimiser.lr=0.5"):  # it would confound the difference
        status, _, refusal = cli(*command, f"rerun=[{heavy}]", other_recipe, f"only=[{light},{heavy}]")
        assert (status, light in refusal, list(map(contents, folders))) == (2, True, before)

    status, report, error = cli(*command, f"rerun=[{heavy}]")
    assert status == 0, error
    assert table("other_code") == {"plain": "", light: "edited_loss.py", heavy: ""}
    assert f"the runs differ in code (edited_loss.py): {light} against {heavy}." in report
    earlier, new = RunFolder(Path("s/earlier.1", *folders[2].parts[1:])), RunFolder(folders[2])
    assert [*map(contents, folders[:2]), contents(earlier.path)] == before
    assert earlier.manifest()["id"] != new.manifest()["id"]
    assert not all(map(torch.equal, weights(earlier).values(), weights(new).values()))
    assert len(stored_experiments(Path("s"))) == 3
    assert not Path("s/rerun.json").exists()


@pytest.mark.slow
def test_a_rerun_goes_through_an_array_and_the_same_command_sees_it_to_its_end(cli, project, slurm, monkeypatch):
    slurm("squeue", "echo $QUEUED")
    plugin = Path("queued_loss.py")
    plugin.write_text(PLUGIN)
    Path("mine.yaml").write_text(
        "experiment: vqa2_base\nseeds: [0]\noverrides: [regularisers.own.type=queued_loss.Mine, trainer.max_steps=1]\n"
        "variants: {a: [], b: [optimiser.lr=0.1]}"
    )
    command = ["sweep", "mine.yaml", *SMALL, "cluster=slurm_cpu", "run_dir=s"]

    def submitted(*words):
        """The configs of the array's tasks."""
        before = set(project.glob("s/jobs/*/*.yaml"))
        status, output, error = cli(*command, *words)
        assert (status, output[:16]) == (0, "Submitted job 77"), error
        return sorted(set(project.glob("s/jobs/*/*.yaml")) - before)

    def work(*tasks):
        assert [cli("train", task, "--here")[0] for task in tasks] == [0] * len(tasks)

    def set_aside():
        return [path.relative_to("s").as_posix() for path in sorted(Path("s").glob("earlier.*/*/seed*"))]

    work(*submitted())
    assert "Or add 'rerun=[a]'" in cli(*command, "optimiser.lr=0.5")[2]
    plugin.write_text(PLUGIN + "# edited\n")
    with monkeypatch.context() as patch:
        patch.setenv("QUEUED", "77")
        assert "still in the queue" in cli(*command, "rerun=[a]")[2]
    assert (cli(*command, "rerun=[a]", "--dry-run")[0], set_aside()) == (0, [])

    work(submitted("rerun=[a,b]")[0])  # the other task fails
    (task,) = submitted("rerun=[a,b]")
    work(task)
    status, report, _ = cli(*command, "rerun=[a,b]")
    assert (status, "other code" in report, set_aside()) == (0, False, ["earlier.1/a/seed0", "earlier.1/b/seed0"])

    work(*submitted("rerun=[a]"))  # that rerun is over, so this is another
    assert not Path("s/report.html").exists()
    plugin.write_text(PLUGIN + "# edited again before the report\n")
    assert len(submitted("rerun=[a]")) == 1
    assert set_aside()[2:] == ["earlier.2/a/seed0", "earlier.3/a/seed0"]
