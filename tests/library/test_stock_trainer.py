"""Lightning's own Trainer, callbacks and loggers, with nothing of the command line."""

import csv
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger, WandbLogger

import compvqa
from compvqa.callbacks import ConceptGrounding, SkillMatching, Sups
from compvqa.datamodules import GqaDataModule, NovelCompositionDataModule, TableDataModule, Vqa2DataModule
from compvqa.lightning_modules import VqaModule
from compvqa.sources.errors import UserError
from helpers import trained, wandb_records, weights
from scripts import TOY, Rows, assert_same_weights, parts, stock


def sups():
    return Sups(k_q=3, k_v=3)


def both():
    return sups(), ConceptGrounding(), SkillMatching()


def test_a_script_and_the_command_line_reach_the_same_weights_and_scores(tmp_path):
    others = ["regularisers.grounding={}", "regularisers.skill={}", "auxiliary.p_sep=0.5", "checkpoint.report=last"]
    run = trained(tmp_path, "gqa_lxmert_sups", "trainer.max_epochs=2", "seed=3", *others)
    model, data = parts(seed=3, auxiliary={"p_sep": 0.5})
    trainer = stock(*both(), gradient_clip_val=5.0)
    trainer.fit(model, data)
    assert_same_weights(model, weights(run))
    assert {"loss/task", "loss/sups/question", "loss/grounding/nce", "loss/skill/nce"} <= set(trainer.callback_metrics)
    for stage, split, method in (("val", "val", trainer.validate), ("test", "testdev", trainer.test)):
        scores, expected = method(model, data)[0], run.metrics()[split]
        for name in ("accuracy", "blind"):
            assert scores[f"{stage}/{name}"] == pytest.approx(expected[name])
    assert [answer for batch in trainer.predict(model, data) for answer in batch] == model.answers


def test_every_epoch_has_batches_of_its_own_and_accumulation_splits_them():
    whole, split = Rows(), Rows()
    first, second = (parts(optimiser={"eps": 1e-3}) for _ in range(2))
    stock(whole, sups()).fit(*first)
    stock(split, sups(), accumulate_grad_batches=2).fit(*second)
    assert len({tuple(rows) for rows in whole.seen}) == len(whole.seen) == 12
    assert whole.seen == [a + b for a, b in zip(split.seen[::2], split.seen[1::2], strict=True)]
    assert_same_weights(first[0], second[0].state_dict(), 1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"accumulate_grad_batches": 3}, "does not divide"),
        ({"overfit_batches": 1}, "would replace the planned batches"),
        ({"max_epochs": -1}, "needs an end"),
    ],
)
def test_a_trainer_that_would_train_on_other_batches_is_refused(options, message):
    with pytest.raises(UserError, match=message):
        stock(**options).fit(*parts())


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Sups(kq=5), "regularisers.sups.kq.*k_q"),
        (lambda: Sups(k_q=0), "regularisers.sups.k_q"),
        (lambda: GqaDataModule(batchsize=2), "data.batchsize.*batch_size"),
        (lambda: GqaDataModule(mining={"image_supports": {"sise": 2}}), "sise.*size"),
        (lambda: parts("lxmret"), "lxmert"),
        (lambda: parts(optimiser={"rate": 1}), "optimiser.rate"),
        (lambda: stock(sups(), sups()).fit(*parts()), "one name|more than one"),
    ],
)
def test_keywords_are_checked_as_a_yaml_is(build, message):
    with pytest.raises((UserError, RuntimeError), match=f"(?s){message}"):
        build()


@pytest.mark.parametrize("step", [4, 9, 13])
@pytest.mark.parametrize("passes", [1, 2])
def test_a_resumed_fit_equals_a_whole_one(tmp_path, step, passes):
    def fitted(*callbacks, **resume):
        model, data = parts(auxiliary={"p_sep": 0.5}, optimiser={"average": 0.9})
        stock(sups(), SkillMatching(), *callbacks, accumulate_grad_batches=passes).fit(model, data, **resume)
        return model

    whole = fitted(ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=step, save_top_k=-1))
    resumed = fitted(ckpt_path=tmp_path / f"step={step}.ckpt")
    assert_same_weights(resumed, whole.state_dict())
    torch.testing.assert_close(resumed.averaged_weights, whole.averaged_weights, rtol=0, atol=0)


def test_a_checkpoint_needs_no_data_and_resumes_only_its_own_plan(tmp_path):
    model, data = parts(auxiliary={"p_sep": 0.5})
    trainer = stock(SkillMatching(), max_epochs=1)
    trainer.fit(model, data)
    trainer.save_checkpoint(path := tmp_path / "model.ckpt")
    loaded = VqaModule.load_from_checkpoint(path)
    assert_same_weights(loaded.backbone, model.backbone.state_dict())
    assert stock().validate(loaded, GqaDataModule(**TOY)) == trainer.validate(model, data)
    assert (
        compvqa.load(path).predict(data.corpus.tables["val"].image_ids[0], "Is there a dog?")[0]
        in loaded.backbone.blueprint.answers
    )
    with pytest.raises(UserError, match=r"another .?seed"):
        stock(SkillMatching()).fit(*parts(seed=1, auxiliary={"p_sep": 0.5}), ckpt_path=path)
    stock(sups(), max_epochs=1).fit(loaded, data)
    assert list(loaded.regularisers) == ["sups"]


def test_stock_callbacks_and_loggers_see_the_losses_and_scores(tmp_path, monkeypatch):
    from tensorboardX.proto.event_pb2 import Event

    monkeypatch.setenv("WANDB_MODE", "offline")
    loggers = [CSVLogger(tmp_path), TensorBoardLogger(tmp_path, "board"), WandbLogger(save_dir=tmp_path, offline=True)]
    best = ModelCheckpoint(tmp_path / "best", monitor="val/accuracy", mode="max")
    stop = EarlyStopping("val/accuracy", mode="max", min_delta=101, patience=1)
    trainer = stock(sups(), best, stop, LearningRateMonitor("step"), logger=loggers, log_every_n_steps=1, max_epochs=5)
    model, data = parts()
    trainer.fit(model, data)
    loggers[2].experiment.finish()
    assert trainer.current_epoch == 2
    rows = list(csv.DictReader(next(tmp_path.rglob("metrics.csv")).open()))
    assert max(float(row["val/accuracy"] or 0) for row in rows) == pytest.approx(best.best_model_score.item())
    assert [float(row["lr-AdamW"]) for row in rows if row["lr-AdamW"]][:4] == pytest.approx([0, 1e-3, 2e-3, 3e-3])
    assert stock().validate(model, data, best.best_model_path)[0]["val/accuracy"] == pytest.approx(
        best.best_model_score.item()
    )
    tags = set()
    for path in tmp_path.rglob("events.*"):
        content, offset = path.read_bytes(), 0
        while offset < len(content):
            length = int.from_bytes(content[offset : offset + 8], "little")
            tags |= {each.tag for each in Event.FromString(content[offset + 12 :][:length]).summary.value}
            offset += length + 16
    history = [item for record in wandb_records(next(tmp_path.rglob("*.wandb"))) for item in record.history.item]
    for names in (rows[0], tags, {item.key or item.nested_key[0] for item in history}):
        assert {"loss/task", "loss/sups/contrastive", "val/accuracy"} <= set(names)


def test_trial_runs_work_and_their_scores_are_marked_partial():
    trainer = stock(*both(), fast_dev_run=True)
    with pytest.warns(UserWarning, match="val score is partial"):
        trainer.fit(*parts(eval_batch_size=4))
    assert {"val/partial", "loss/skill/nce", "loss/sups/image"} <= trainer.callback_metrics.keys()
    rows = Rows()
    trainer = stock(rows, limit_train_batches=2, limit_val_batches=2, precision="bf16-mixed", gradient_clip_val=1)
    trainer.fit(*parts(eval_batch_size=4))
    assert len({tuple(each) for each in rows.seen}) == 4
    assert (trainer.callback_metrics["val/partial"], trainer.callback_metrics["val/count"]) == (1, 8)
    assert "val/partial" not in stock().validate(*parts())[0]


def test_the_vqa_datamodules_score_val_and_novel():
    stock(max_epochs=1).fit(*parts("base", Vqa2DataModule))
    model, data = parts("base", NovelCompositionDataModule, holdout="counting:animals", toy={"train_images": 40})
    rows = Rows()
    trainer = stock(rows, ConceptGrounding(), max_epochs=1)
    trainer.fit(model, data)
    assert {"val/accuracy", "novel/accuracy"} <= trainer.callback_metrics.keys()
    assert len(held_out := data.corpus.holdout.train_rows) and not set(held_out) & {*sum(rows.seen, [])}  # noqa: RUF017


def test_a_script_cannot_score_what_its_model_trained_on(cards):
    def data(**files):
        return TableDataModule(
            files=files, preset="tiny", batch_size=6, features={"files": ["features"], "extractor": "c"}
        )

    model = VqaModule.from_data(first := data(train="train.csv", val="val.csv"), "base")
    stock(max_epochs=1).fit(model, first)
    with pytest.raises(UserError, match="allow_overlap"):
        stock().validate(model, data(train="val.csv", val="train.csv"))


def test_mined_sets_are_tables_of_texts_and_ids():
    data = GqaDataModule(**TOY)
    texts = dict(zip(*(data.corpus.train.column(name).to_pylist() for name in ("id", "text")), strict=True))
    questions, images, concepts, ccc, skills = (
        data.mined(step).to_pylist()
        for step in ("question_supports", "image_supports", "concepts", "ccc_references", "skill_references")
    )
    assert {row["question"] for row in questions} == set(texts.values())
    assert all(isinstance(text, str) for row in questions for text in row["supports"])
    assert all(set(row["supports"]) <= {each["image_id"] for each in images} - {row["image_id"]} for row in images)
    assert all(row["question"][row["start"] : row["end"]].lower()[:2] == row["concept"][:2] for row in concepts)
    mentioned = {(row["id"], row["concept"]) for row in concepts}
    assert ccc and all((each, row["concept"]) in mentioned for row in ccc for each in row["positives"])
    assert not any((each, row["concept"]) in mentioned for row in ccc for each in row["first_negatives"])
    assert {each for row in skills for each in row["positives"] + row["negatives"]} <= texts.keys()
    assert len(data.mined("image_supports").to_pandas()) == 20


@pytest.mark.slow
def test_two_processes_match_one(tmp_path):
    for devices in (1, 2):
        command = [sys.executable, Path(__file__).parents[1] / "scripts.py", str(devices), tmp_path / f"{devices}-"]
        done = subprocess.run(command, cwd=tmp_path, env=os.environ, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stderr
    one, *two = (torch.load(tmp_path / name) for name in ("1-0", "2-0", "2-1"))
    for rank in two:
        torch.testing.assert_close(rank[0], one[0], rtol=0, atol=1e-5)
        assert rank[1] == one[1]
    assert sorted(two[0][2] + two[1][2]) == sorted(one[2])
