import json
import shutil

import pyarrow.parquet as pq
import pytest
import torch

from compvqa.datamodules import VqaDataModule
from compvqa.evaluating import evaluate_run
from compvqa.sources.errors import UserError
from compvqa.sources.questions.answers import answers_digest
from helpers import SMALL, dump, on_root, trained, wandb_records


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("run"), "gqa_lxmert_sups", "data.sps=[word]", "trainer.max_epochs=2")


def test_with_no_data_the_remedy_is_given_and_nothing_is_trained(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, _, message = cli("train", "gqa_lxmert_sups")
    assert status == 2
    for expected in ("train_balanced_questions.json", "vg_gqa_obj36.tsv", "make data NAME=gqa"):
        assert expected in message
    assert not list(tmp_path.iterdir())


def test_every_figure_can_be_recomputed_from_the_folder(run, cli):
    root = run.experiment().config.data.data_set.root
    metrics = run.metrics()
    for split in ("val", "testdev"):
        files = [
            "--truth",
            root / f"{split}_balanced_questions.json",
            "--predictions",
            run.path / f"predictions/{split}.json",
        ]
        assert json.loads(cli("score", "gqa", *files, "--json")[1]).items() <= metrics[split].items()
        records = pq.read_table(run.path / f"records/{split}.parquet").to_pydict()
        assert 100 * sum(records["score"]) / len(records["id"]) == pytest.approx(metrics[split]["accuracy"])
    assert metrics["sps_word"]["cons"] <= min(metrics["sps_word"]["acc1"], metrics["sps_word"]["acc2"])
    assert metrics["testdev"]["sources"]["question_supports"] == "the file paraphrases.jsonl"
    assert run.manifest()["mining"]["question_supports"]["dropped"]["syntax"] > 0


@pytest.mark.parametrize("name", ["last", "best"])
def test_checkpoints_hold_only_plain_values_and_the_ordered_answers(run, name):
    saved = torch.load(run.checkpoints / f"{name}.ckpt", weights_only=True)["compvqa"]
    answers = saved["blueprint"]["answers"]
    assert "yes" in answers
    assert (saved["format_version"], saved["answers_digest"]) == (2, answers_digest(answers))
    assert saved["features"] == {"extractor": "toy", "colour_order": "RGB", "width": 64}


def test_evaluating_again_gives_the_same_results(run, tmp_path):
    copy = shutil.copytree(run.path, tmp_path / "moved")
    assert evaluate_run(copy).path == copy
    assert json.loads((copy / "metrics.json").read_text()) == run.metrics()


def test_another_evaluation_leaves_the_runs_results_alone(run):
    before = run.metrics()
    control = evaluate_run(run.path, ["data.shuffle_images=true"])
    assert control.path.parent == run.path / "evals"
    assert "shuffled" in str(control.metrics()["val"]["notes"])
    assert run.metrics() == before
    with pytest.raises(UserError, match=r"Training fixed backbone\.max_tokens"):
        evaluate_run(run.path, ["backbone.max_tokens=9"])


def test_the_checkpoints_answers_decode_and_unknown_answers_count_as_wrong(run, toy_copy):
    (toy_copy / "train_balanced_questions.json").unlink()
    questions = json.loads((toy_copy / "val_balanced_questions.json").read_text())
    dump(toy_copy / "val_balanced_questions.json", {key: {**q, "answer": "unheard of"} for key, q in questions.items()})
    other = evaluate_run(run.path, on_root(toy_copy))
    assert [other.metrics()["val"][name] for name in ("accuracy", "count")] == [0, len(questions)]
    assert (other.path / "predictions/val.json").read_text() == (run.path / "predictions/val.json").read_text()


def test_a_checkpoint_refuses_features_of_another_extractor(run):
    with pytest.raises(UserError, match="extractor is 'toy'"):
        evaluate_run(run.path, ["data.features.extractor=other"])


def test_an_unlabelled_split_gets_predictions_and_no_score(run, toy_copy):
    dump(toy_copy / "test_balanced_questions.json", {"01": {"imageId": "3000000", "question": "Is there a dog?"}})
    other = evaluate_run(run.path, [*on_root(toy_copy), "data.evaluate=[test]"])
    assert other.metrics()["test"]["accuracy"] == "unavailable"
    assert json.loads((other.path / "predictions/test.json").read_text())[0]["questionId"] == "01"


def test_the_best_checkpoint_is_chosen_on_val_alone(tmp_path, monkeypatch):
    asked, accuracies = [], iter([10.0, 30.0, 20.0])

    def score(self, split, answers):
        asked.append(split)
        return {"accuracy": next(accuracies)}

    monkeypatch.setattr(VqaDataModule, "score", score)
    run = trained(tmp_path, "gqa_lxmert", "trainer.max_epochs=3")
    assert asked == ["val"] * 3
    assert [run.metrics()["testdev"][name] for name in ("checkpoint", "step")] == ["best", 12]
    assert evaluate_run(run.path).metrics() == run.metrics()
    assert evaluate_run(run.path, ["checkpoint.report=last"]).metrics()["val"]["step"] == 18


def test_a_finished_run_is_not_trained_again(cli, tmp_path):
    command = ["train", "gqa_lxmert", *SMALL, "trainer.max_steps=2", f"run_dir={tmp_path}"]
    first = cli(*command)
    written = (tmp_path / "checkpoints/last.ckpt").stat().st_mtime_ns
    status, output, message = cli(*command)
    assert (status, output) == first[:2]
    assert "already finished" in message
    assert (tmp_path / "checkpoints/last.ckpt").stat().st_mtime_ns == written
    assert "holds a trained run" in cli("eval", *command[1:])[2]


def test_bfloat16_trains(tmp_path):
    run = trained(tmp_path, "gqa_lxmert_sups", "trainer.precision=bf16-mixed", "trainer.max_steps=2")
    assert run.metrics()["val"]["step"] == 2


@pytest.fixture
def no_account(monkeypatch, tmp_path):
    for name in ("WANDB_MODE", "WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))


def test_without_an_account_wandb_logs_offline_what_the_file_logs(no_account, tmp_path):
    run = trained(tmp_path / "run", "gqa_lxmert_sups", "trainer.max_steps=4", "trainer.log_every_n_steps=2")
    (path,) = run.path.glob("wandb/offline-run-*/*.wandb")
    histories = (record.history.item for record in wandb_records(path) if record.HasField("history"))
    sent = [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in items} for items in histories]
    rows = [json.loads(line) for line in (run.path / "log.jsonl").read_text().splitlines()]
    assert [row["step"] for row in rows] == [2, 4, 4]
    assert {"loss/task", "loss/sups/contrastive", "lr"} <= rows[0].keys()
    assert "val/per_structural/query" in rows[2]
    assert all(row.items() <= mirrored.items() for row, mirrored in zip(rows, sent[:-1], strict=True))  # then examples


def test_a_failing_wandb_costs_no_run(no_account, tmp_path, monkeypatch):
    monkeypatch.setattr("wandb.init", lambda **_: 1 / 0)
    assert trained(tmp_path / "run", "gqa_lxmert", "trainer.max_steps=1").finished


def test_a_pair_that_cannot_be_scored_fails_before_training(toy_copy, tmp_path):
    path = toy_copy / "gqa-sps-balanced-word-val-B.json"
    dump(path, dict(list(json.loads(path.read_text()).items())[1:]))
    with pytest.raises(UserError, match="cannot be paired"):
        trained(tmp_path / "run", "gqa_lxmert", *on_root(toy_copy), "data.sps=[word]")
    assert not (tmp_path / "run").exists()
