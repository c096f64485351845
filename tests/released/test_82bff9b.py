"""What 82bff9b stored still opens, scores and resumes. `write_82bff9b.py` wrote it, at that release."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch

import compvqa
from cards import QUESTION
from compvqa.config import load_experiment
from compvqa.evaluating import evaluate_run
from compvqa.mining.supports.translation import Translator
from compvqa.run.folder import RunFolder
from compvqa.run.preparation import checked_corpus, mine
from compvqa.sources.errors import UserError
from helpers import weights

RUNS = ["sups", "lora", "pixels", "deep", "features", "holdout", "plugin", "choices"]


@pytest.fixture(autouse=True)
def stored(unpack, tmp_path, monkeypatch):
    """Works among the released folders, where nothing may be translated."""
    unpack("82bff9b.tar.xz")
    monkeypatch.setattr(Translator, "round_trips", lambda *arguments: pytest.fail("it translates again"))
    monkeypatch.syspath_prepend(tmp_path)
    yield json.loads(Path("commands.json").read_text())
    for name in ("archived_data", "archived_labels"):
        sys.modules.pop(name, None)


def assert_same_weights(*runs):
    torch.testing.assert_close(*(weights(RunFolder(Path(run))) for run in runs), atol=1e-4, rtol=0)  # processors differ


@pytest.mark.parametrize("name", RUNS)
def test_a_finished_run_gives_its_results_again_and_is_not_trained_again(cli, stored, name):
    run = Path("finished", name)
    assert evaluate_run(run).path == run
    status, _, message = cli("train", *stored["runs"][name], f"run_dir={run}", "allow_code_change=true")
    assert (status, "already finished" in message) == (0, True), message


@pytest.mark.parametrize("name", RUNS)
def test_the_same_command_resumes_a_stopped_run_to_the_released_weights(cli, stored, name):
    status, _, message = cli("train", *stored["runs"][name], "allow_code_change=true")
    assert (status, "Resuming runs/" in message) == (0, True), message
    (resumed,) = (path.parent for path in Path("runs").glob("*/metrics.json"))
    assert_same_weights(resumed, f"finished/{name}")
    assert evaluate_run(resumed).path == resumed
    assert RunFolder(resumed).metrics()["val"]["notes"] == RunFolder(Path("finished", name)).metrics()["val"]["notes"]
    assert (
        RunFolder(resumed).metrics()["val"]["accuracy"]
        == RunFolder(Path("finished", name)).metrics()["val"]["accuracy"]
    )


def test_a_sweep_trains_nothing_again_and_gives_the_same_scores(cli, stored):
    def means():
        return [line.split(",")[:5] for line in Path("sweep/report.csv").read_text().splitlines()]

    before = means()
    status, _, message = cli(*stored["sweep"], "allow_code_change=true")
    assert (status, "4 of 4 runs are finished" in message) == (0, True), message
    assert means() == before


def test_a_cache_export_serves_a_new_run_on_an_empty_cache(cli, stored):
    shutil.rmtree("cache")
    assert cli("cache", "import", "cache.zip")[0] == 0
    assert cli("train", *stored["runs"]["sups"], "run_dir=new")[0] == 0
    assert_same_weights("new", "finished/sups")


@pytest.mark.slow
def test_only_a_new_run_checks_the_meaning_of_its_paraphrases(stored):
    def supports(*overrides):
        name, *settings = stored["runs"]["sups"]
        experiment = load_experiment(name, [*settings, *overrides])
        return mine(experiment, checked_corpus(experiment)).mined["question_supports"]

    (released,) = Path("cache/question_supports").glob("*/supports.npy")
    stopped, new = supports(), supports("run_dir=new")
    as_before = supports("run_dir=new", "mining.question_supports.filters.meaning=false")
    assert stopped.folder.name == as_before.folder.name == released.parent.name != new.folder.name
    assert "meaning" in new.report["dropped"]


@pytest.mark.parametrize("name", ["lora", "pixels", "deep", "script"])
def test_an_export_and_a_scripts_checkpoint_give_the_same_answers(stored, name):
    source, images = ("script.ckpt", [12, 13]) if name == "script" else (f"exports/{name}", stored["photos"])
    found = compvqa.load(source).predict(images, QUESTION, top=1)
    for ((answer, score),), ((released, released_score),) in zip(found, stored["answers"][name], strict=True):
        assert answer == released
        if released_score is None:  # that release gave a generator's answer no score
            assert 0 < score <= 1
        else:
            assert score == pytest.approx(released_score, abs=1e-4)


def test_its_checkpoints_know_their_questions_in_another_dtype_too():
    shutil.copy("train.csv", "again.csv")
    leaking = ["data.files.val=again.csv", "data.features.dtype=float16"]
    with pytest.raises(UserError, match="12 of the 12 val questions are also in the training split"):
        evaluate_run(Path("finished/features"), leaking)
    Path("train.csv").unlink()  # what the checkpoint holds still serves
    with pytest.raises(UserError, match="12 of the 12 val questions are also in the training split"):
        evaluate_run(Path("finished/features"), leaking[:1])
