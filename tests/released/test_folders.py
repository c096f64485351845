"""Runs, a sweep and a cache that a release wrote still open, whole. `write_folders.py` wrote them, at that release."""

import csv
import json
import re
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch

from compvqa.asking import ask
from compvqa.run.folder import RunFolder
from helpers import weights

RUNS = ["sups", "novel", "rephrasings", "table", "whole"]


@pytest.fixture(autouse=True)
def commands(unpack, tmp_path):
    """Works among the released folders, and fails if anything is converted or mined again."""
    unpack("5677dc0.tar.xz")

    def cached():
        return {path: path.stat().st_mtime_ns for path in tmp_path.glob("cache/*/*/*") if path.suffix != ".lock"}

    before = cached()
    yield json.loads(Path("commands.json").read_text())
    assert cached() == before


def cells(path):
    """The ten columns that the release wrote."""

    def value(text):
        try:
            return pytest.approx(float(text))
        except ValueError:
            return text

    return [list(map(value, row[:10])) for row in csv.reader(Path(path).read_text().splitlines())]


@pytest.mark.parametrize("name", RUNS)
def test_a_finished_run_evaluates_to_the_same_results(cli, name):
    run = RunFolder(Path("finished", name))

    def results():
        records = {path.name: pq.read_table(path).to_pylist() for path in run.path.glob("records/*.parquet")}
        return run.metrics(), records, {path.name: path.read_text() for path in run.path.glob("predictions/*")}

    before = results()
    status, output, error = cli("eval", run.path)
    assert (status, output.split()[-1:]) == (0, [str(run.path)]), error
    assert results() == before


@pytest.mark.parametrize("name", RUNS)
def test_a_finished_run_gives_the_same_report_and_is_not_trained_again(cli, commands, name):
    assert cli("compare", f"finished/{name}", "--out", "again")[0] == 0
    assert cells("again/report.csv") == cells(f"reports/{name}/report.csv")
    figures = [
        re.findall(r"[\d.]+\d\d\b", Path(x, "report.tex").read_text().partition("tabular")[2])
        for x in (f"reports/{name}", "again")
    ]
    assert set() < set(figures[0]) <= set(figures[1])
    status, _, message = cli("train", *commands["runs"][name], f"run_dir=finished/{name}", "allow_code_change=true")
    assert (status, "already finished" in message) == (0, True), message


def test_a_finished_run_answers_questions():
    record = pq.read_table("finished/sups/records/val.parquet").to_pylist()[0]
    assert ask(Path("finished/sups"), record["image_id"], record["text"])[0][0] == record["prediction"]


def test_the_same_command_resumes_a_stopped_run_to_the_released_weights(cli, commands):
    (folder,) = Path("runs").iterdir()
    status, _, message = cli("train", *commands["runs"]["whole"], "allow_code_change=true")
    assert (status, f"Resuming {folder}" in message) == (0, True), message
    whole = RunFolder(Path("finished/whole"))
    torch.testing.assert_close(weights(RunFolder(folder)), weights(whole), atol=1e-4, rtol=0)  # processors differ
    metrics = RunFolder(folder).metrics()
    assert metrics.keys() == whole.metrics().keys()
    for entry, released in whole.metrics().items():  # results have gained figures and notes, and lost none
        assert set(released.pop("notes")) <= set(metrics[entry]["notes"])
        assert released.items() <= metrics[entry].items()


def test_a_new_run_reaches_the_released_weights_and_counts_as_the_same_variant(cli, commands):
    assert cli("train", *commands["runs"]["whole"], "run_dir=new")[0] == 0
    torch.testing.assert_close(*(weights(RunFolder(Path(f))) for f in ("new", "finished/whole")), atol=1e-4, rtol=0)
    assert "would count twice" in cli("compare", "new", "finished/whole")[2]


def test_a_sweep_trains_nothing_again_and_gives_the_same_report(cli, commands):
    before = cells("sweep/report.csv")
    status, _, message = cli(*commands["sweep"], "run_dir=sweep", "allow_code_change=true")
    assert (status, "6 of 6 runs are finished" in message) == (0, True), message
    after = cells("sweep/report.csv")
    for rows in (before, after):
        for row in rows:
            del row[6:8]  # the ends of the interval, which that release worked out in another way
    assert after == before
    assert "Number of supports" in Path("sweep/report.html").read_text()
