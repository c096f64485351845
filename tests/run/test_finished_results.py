"""A finished result never changes, and only runs that differ in nothing but the seed are averaged."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest

from cards import (
    FEATURES,
    NUMBERS,
    accuracy,
    experiment,
    fit,
    notes,
    rows_of,
    write_table,
)
from compvqa.configuration.sweep import load_sweep
from compvqa.evaluating import evaluate_initial_weights, evaluate_run
from compvqa.sources.errors import UserError
from compvqa.training import train
from helpers import dump, on_root, trained

pytestmark = pytest.mark.usefixtures("cards")
SCORER = """
from compvqa.evaluation.metrics import Scorer
from compvqa.sources.datasets.own import OwnTables


class Lenient(Scorer):
    def score(self, question, prediction):
        return {score}


class Tables(OwnTables):
    scorer = Lenient
"""


def files_in(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and "evals" not in path.parts}


def test_an_edited_plugin_gets_a_folder_and_a_row_of_its_own(cli, monkeypatch, cards):
    monkeypatch.syspath_prepend(cards)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("edited_scorer.py").write_text(SCORER.format(score="1.0"))
    run = fit(FEATURES, "data.name=edited_scorer.Tables", "trainer.max_steps=1")
    before = files_in("run")
    Path("edited_scorer.py").write_text(SCORER.format(score="0.25"))
    del sys.modules["edited_scorer"]
    again = evaluate_run(run.path)
    assert (accuracy(run), accuracy(again), files_in("run")) == (100, 25, before)
    assert cli("compare", run.path, again.path)[1].count("cards (") >= 2


def test_another_runs_checkpoint_is_refused():
    run, other = (fit(FEATURES, "trainer.max_steps=2", f"seed={seed}", run_dir=f"run{seed}") for seed in (0, 1))
    shutil.copy(other.checkpoints / "best.ckpt", run.checkpoints)
    with pytest.raises(UserError, match=r"best\.ckpt was written by another run"):
        evaluate_run(run.path)


def test_scores_outlive_their_benchmarks_files(toy_copy):
    run = trained("run", "gqa_lxmert", *on_root(toy_copy), "data.sps=null", "trainer.max_steps=1")
    before = files_in("run")
    for path in toy_copy.glob("gqa-sps-*"):
        path.unlink()
    assert "sps_word" not in evaluate_run(run.path).metrics()
    assert ("sps_word" in run.metrics(), files_in("run")) == (True, before)


def test_no_evaluation_lands_on_a_finished_one(cli):
    run = fit(FEATURES)
    assert accuracy(evaluate_run(run.path, ["run_dir=first"])) == 100
    before = files_in("first") | files_in("run")
    assert "already finished" in cli("eval", "run", "run_dir=first")[2]
    for command in (
        ["eval", "run", "run_dir=first", "data.shuffle_images=true"],
        ["eval", "run/config.yaml", "run_dir=first"],
        ["eval", "run/config.yaml", "run_dir=run"],
        ["train", "cards.yaml", FEATURES, "run_dir=first"],
    ):
        status, _, error = cli(*command)
        assert (status, "Choose another run_dir" in error) == (2, True), command
    assert files_in("first") | files_in("run") == before
    shutil.rmtree(run.checkpoints)
    assert (cli("eval", "run/config.yaml", "run_dir=run")[0], accuracy(run)) == (2, 100)


def test_initial_weights_on_other_data_get_another_folder():
    first = evaluate_initial_weights(experiment(FEATURES))
    assert evaluate_initial_weights(experiment(FEATURES)).path == first.path
    write_table("val.csv", rows_of(NUMBERS["val"][:3]))
    second = evaluate_initial_weights(experiment(FEATURES))
    assert [each.metrics()["val"]["count"] for each in (first, second)] == [6, 3]
    assert "These weights are random" in notes(first)


def test_the_best_checkpoint_is_the_runs_whichever_splits_are_evaluated():
    write_table("test.csv", rows_of(NUMBERS["val"], "Which colour?"))
    run = fit(FEATURES, "data.files.test=test.csv", "trainer.max_steps=45")
    steps = {
        report: evaluate_run(run.path, ["data.evaluate=[test]", f"checkpoint.report={report}"]).metrics()["test"][
            "step"
        ]
        for report in ("best", "last")
    }
    assert steps["best"] == run.metrics()["val"]["step"] < steps["last"] == 45
    unselected = fit(FEATURES, "checkpoint.report=last", "trainer.max_steps=1", run_dir="last")
    with pytest.raises(UserError, match="selected no checkpoint"):
        evaluate_run(unselected.path, ["checkpoint.report=best"])


def test_an_evaluation_takes_no_training_setting_and_its_row_names_what_it_changed(cli):
    run = fit(FEATURES, "trainer.max_steps=2")
    for override in (
        "trainer.max_steps=100000",
        "data.batch_size=2",
        "data.files.train=val.csv",
        "trainer.gradient_clip_val=1",
    ):
        with pytest.raises(UserError, match=f"Training fixed {override.partition('=')[0]}"):
            evaluate_run(run.path, [override])
    for override, label in (
        ("data.shuffle_images=true", "shuffle_images=True"),
        ("checkpoint.report=last", "report=last"),
    ):
        assert f"cards ({label})" in cli("compare", evaluate_run(run.path, [override]).path)[1]


def test_seeds_with_other_paraphrases_are_not_averaged(cli, toy_copy):
    def seed(number):
        settings = [*on_root(toy_copy), "trainer.max_steps=1", "regularisers.sups.modality=question", f"seed={number}"]
        return trained(f"run{number}", "gqa_lxmert_sups", *settings).path

    first, second = seed(0), seed(1)
    assert "(n=2)" in cli("compare", first, second)[1]
    with (toy_copy / "paraphrases.jsonl").open("a") as file:
        print(json.dumps({"question": "New?", "paraphrases": []}), file=file)
    table = cli("compare", first, seed(2))[1]
    assert ("(n=2)" in table, len(set(re.findall(r"mining\.question_supports: \w{6}", table)))) == (False, 2)


def test_a_sweep_skips_a_finished_variant_that_trains_nothing(cli):
    dump(
        Path("sweep.yaml"),
        {"experiment": "cards.yaml", "seeds": [0], "variants": {"untrained": ["trainer.max_steps=0"]}},
    )
    (job,) = load_sweep("sweep.yaml", [FEATURES]).jobs.values()
    train(job)
    status, _, message = cli("sweep", "sweep.yaml", FEATURES)
    assert (status, "1 of 1 runs are finished" in message) == (0, True), message
