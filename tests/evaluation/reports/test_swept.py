"""Grids and other code in a report, on the released sweep with its plan and records edited."""

import csv
import json
import shutil
import tarfile
from dataclasses import replace
from pathlib import Path

import pytest

from compvqa.commands.compare import _compare_runs
from compvqa.evaluation.reports.charts import all_charts
from compvqa.evaluation.reports.code_versions import marking_other_code
from compvqa.evaluation.reports.comparison import compare
from compvqa.evaluation.reports.formats import as_csv, as_markdown, as_text
from compvqa.evaluation.reports.latex import as_latex
from compvqa.evaluation.reports.swept import best_on_val
from compvqa.run.provenance import code_hashes, hashes_here

NAMES = ["baseline", "K_q 1", "K_q 5"]


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("swept")
    with tarfile.open(Path(__file__).parents[2] / "released/5677dc0.tar.xz") as archive:
        archive.extractall(folder, [each for each in archive if each.name.startswith("./sweep/")], filter="data")
    return folder / "sweep"


@pytest.fixture(scope="module")
def runs(released):
    """With no mark, and no record of their code."""
    found = _compare_runs([released]).runs
    return [replace(run, variant=run.name, changed_files=(), manifest={**run.manifest, "code": {}}) for run in found]


def on_a_grid(runs, values=(0.001, 0.01, 0.1), val=(50.0, 60.0, 55.0)):
    def placed(run):
        index = NAMES.index(run.name)
        metrics = {**run.metrics, "val": {**run.metrics["val"], "accuracy": val[index] + run.seed}}
        metrics["testdev"] = {**run.metrics["testdev"], "accuracy": 100 - val[index]}
        return replace(run, metrics=metrics, point={"grid": "", "values": {"optimiser.lr": values[index]}, "size": 3})

    return list(map(placed, runs))


def test_a_plan_of_format_1_has_no_grid_and_keeps_its_regularisers_axis(released):
    assert json.loads((released / "sweep.json").read_text())["format_version"] == 1
    comparison = _compare_runs([released])
    marked = [f"{name} [other code]" for name in NAMES]
    assert comparison.swept == {"regularisers.sups.k_q": dict(zip(marked, (0, 1, 5), strict=True))}
    assert not comparison.best


def test_a_newer_plan_is_refused(cli, released, tmp_path):
    plan = Path(shutil.copy(released / "sweep.json", tmp_path))
    plan.write_text(json.dumps({**json.loads(plan.read_text()), "format_version": 3}))
    assert "Upgrade compvqa" in cli("compare", tmp_path)[2]


def test_the_best_is_chosen_on_val_and_plotted_on_a_wide_axis(runs):
    comparison = compare(on_a_grid(runs))
    assert "The best of the grid on val is K_q 1, with an accuracy of 60.50." in comparison.notes
    rows = csv.DictReader(as_csv(comparison).splitlines())
    assert {row["variant"] for row in rows if row["best_on_val"]} == {"K_q 1"}
    (charts,) = all_charts(comparison)["Scores against optimiser.lr"]
    expected = [[place, comparison.rows[name]["val"].mean] for place, name in zip((-3, -2, -1), NAMES, strict=True)]
    assert charts.curves["val"]["the grid"].tolist() == expected


def test_values_that_are_no_numbers_stand_side_by_side(runs):
    (charts,) = all_charts(compare(on_a_grid(runs, [None, "<b>", ["a", "b"]])))["Scores against optimiser.lr"]
    assert charts.ticks == {"null": 0, "<b>": 1, "a+b": 2}
    assert "&lt;b&gt;" in charts._svg("val")


def test_part_of_a_grid_has_no_best(runs):
    best, (note,) = best_on_val([run for run in on_a_grid(runs) if run.name != "K_q 1"])
    assert (best, "only 2 of its 3 combinations" in note) == ([], True)


def test_a_variant_does_not_win_by_lacking_a_seed(runs):
    finished = [run for run in on_a_grid(runs, val=(50.0, 50.25, 40.0)) if (run.name, run.seed) != ("K_q 1", 1)]
    assert best_on_val(finished)[0] == ["K_q 1"]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda run: {"metrics": {"testdev": run.metrics["testdev"]}}, "there is no val score"),
        (lambda run: {"settings": {**run.settings, "data.holdout": "dog"}}, "val contains the held-out questions"),
        (lambda run: {"metrics": {"val": {**run.metrics["val"], "overlap": 3}}}, "val overlaps the training data"),
        (lambda run: {"best_by": ["val", "testdev"]}, "'testdev', which is not scored on val"),
    ],
)
def test_a_test_never_chooses(runs, change, reason):
    best, (note,) = best_on_val([replace(run, **change(run)) for run in on_a_grid(runs)])
    assert (best, reason in note) == ([], True)


def with_plugin(runs, versions):
    return [replace(run, manifest={**run.manifest, "code": versions.get(run.name, {})}) for run in runs]


def test_every_format_says_which_rows_are_of_other_code(runs):
    versions = {"K_q 1": {"mine.py": "old"}, "K_q 5": {"mine.py": "new"}}
    comparison = compare(marking_other_code(with_plugin(runs, versions), {"mine.py": "new"}))
    assert list(comparison.rows) == ["baseline", "K_q 1 [other code]", "K_q 5"]
    assert "Warning: the runs differ in code (mine.py): K_q 1 against K_q 5." in comparison.notes
    assert "K_q 1 [other code]" in as_text(comparison)
    assert r"K\_q 1 [other code]" in as_markdown(comparison).replace("\\[", "[").replace("\\]", "]")
    assert r"K\_q 1 {[}other code{]} &" in as_latex(comparison)
    rows = {(row["variant"], row["other_code"]) for row in csv.DictReader(as_csv(comparison).splitlines())}
    assert rows == {("baseline", ""), ("K_q 1", "mine.py"), ("K_q 5", "")}
    (charts,) = all_charts(comparison)["Number of supports"]
    assert all(name.endswith("[other code]") for name in charts.names)


def test_no_version_of_a_disputed_file_that_is_not_here_is_current(runs):
    versions = {"K_q 1": {"mine.py": "old"}, "K_q 5": {"mine.py": "new"}}
    assert set(compare(marking_other_code(with_plugin(runs, versions), {})).other_code) == {
        "K_q 1 [other code]",
        "K_q 5 [other code]",
    }


def test_a_file_that_cannot_be_checked_is_named(runs):
    comparison = compare(marking_other_code(with_plugin(runs, {"K_q 1": {"mine.py": "any"}}), {}))
    assert not comparison.other_code
    assert "mine.py cannot be found from here, and may have changed since runs of K_q 1 were" in comparison.notes[0]


def test_a_run_whose_code_changed_on_the_way_is_not_current(runs):
    manifest = {**runs[0].manifest, "code": {"mine.py": "new"}, "earlier_code": [{"code": {"mine.py": "old"}}]}
    (run,) = marking_other_code([replace(runs[0], manifest=manifest)], {"mine.py": "new"})
    assert run.changed_files == ["mine.py"]


def test_files_are_found_as_an_import_would_find_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("own_losses").mkdir()
    for name in ("own_losses/__init__.py", "own_losses/loss.py", "own_loss.py"):
        Path(name).write_text("raise SystemExit('imported')")
    package = code_hashes([])
    here = hashes_here([*package, "own_loss.py", "own_losses/loss.py", "own_losses/gone.py", "elsewhere.py"])
    assert package.items() <= here.items()
    assert here["own_loss.py"] == here["own_losses/loss.py"] != here["own_losses/gone.py"] == ""
    assert "elsewhere.py" not in here
