import json

import pytest
import torch

from compvqa.evaluating import evaluate_run
from compvqa.run.preparation import checked_corpus, mine
from compvqa.sources.datasets.toy.scenes import ToySettings
from compvqa.sources.datasets.toy.writer import write_toy_world
from compvqa.sources.errors import UserError
from compvqa.sources.questions.mined import Mentions
from helpers import SMALL, dump, on_root, small, trained, weights

METHOD = "vqa2_base_skills_concepts"
QUICK = ["auxiliary.p_sep=0.5", "trainer.max_epochs=2", "data.answers.min_count=1"]


@pytest.fixture
def root(tmp_path):
    write_toy_world(tmp_path / "root", ToySettings(train_images=30, evaluation_images=20), "vqa2")
    return tmp_path / "root"


def read(path):
    return json.loads(path.read_text())


@pytest.mark.parametrize("name", [METHOD, "gqa_lxmert"])
def test_novel_is_reported_from_the_last_checkpoint_with_an_audit(tmp_path, name, cli):
    sizes = ["data.toy.train_images=40", "data.toy.evaluation_images=30"]
    run = trained(tmp_path, name, *QUICK, "data.holdout=counting:animals", *sizes)
    metrics, audit = run.metrics(), read(run.path / "leak_audit.json")
    assert 0 < metrics["novel"]["count"] == audit["novel"] == len(read(run.path / "predictions/novel.json"))
    assert {(scores["checkpoint"], scores["step"]) for scores in metrics.values()} == {
        ("last", run.manifest()["steps"])
    }
    assert "minimum is 200" in str(metrics["novel"]["notes"])
    assert audit["held_out"] == sum(concept["held_out"] for concept in audit["per_concept"].values()) > 0
    assert min(audit["labelled_mentions"], audit["labelled_answers"]) > 0
    assert all(concept["grounding_targets"] for concept in audit["per_concept"].values())
    assert evaluate_run(run.path).metrics() == metrics
    assert "would select on val" in cli("eval", run.path, "checkpoint.report=best")[2]


@pytest.mark.parametrize("shuffled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_scrambling_held_out_answers_changes_no_weight(root, tmp_path, shuffled):
    """Nor the answer list, which each run counts for itself."""
    settings = [*on_root(root), *QUICK, "regularisers.sups={}", "regularisers.mlm={}"]
    settings += [f"regularisers.{name}.shuffled={shuffled}" for name in ("grounding", "skill")]
    corpus = checked_corpus(small(METHOD, *settings))
    before = trained(tmp_path / "before", METHOD, *settings)

    path, held = root / "v2_mscoco_train2014_annotations.json", corpus.holdout.train_rows
    content = read(path)
    for turn, row in enumerate(held):  # "0" and "red" would trip the absence rule and the answer check
        annotation = content["annotations"][row]
        answer = "0" if annotation["multiple_choice_answer"] != "0" and turn % 2 else "red"
        annotation.update(multiple_choice_answer=answer, answers=[{"answer": answer}] * 10)
    dump(path, content)
    after = trained(tmp_path / "after", METHOD, *settings)
    assert len(held) > 3
    assert before.manifest()["data"]["questions.train"] != after.manifest()["data"]["questions.train"]
    torch.testing.assert_close(weights(after), weights(before), atol=0, rtol=0)


def test_held_out_questions_stay_as_unlabelled_targets(root):
    experiment = small(METHOD, *on_root(root))
    corpus = checked_corpus(experiment)
    mined = mine(experiment, corpus).mined
    targets = Mentions(mined["concepts"]).row[mined["ccc_references"].array("targets")]
    assert set(corpus.holdout.train_rows) <= set(targets) - set(corpus.labelled_rows)


def test_the_answer_check_narrows_only_the_test_split(root):
    before = checked_corpus(small(METHOD, *on_root(root))).holdout
    for split, rows in (("train", before.train_rows), ("val", before.novel_rows)):
        content = read(path := root / f"v2_mscoco_{split}2014_annotations.json")
        content["annotations"][rows[0]]["multiple_choice_answer"] = "red"
        dump(path, content)
    after = checked_corpus(small(METHOD, *on_root(root))).holdout
    assert after.train_rows.tolist() == before.train_rows.tolist()
    assert after.novel_rows.tolist() == before.novel_rows[1:].tolist()


@pytest.mark.parametrize(
    ("holdout", "message"),
    [
        ("oven", "matches no val question"),
        ("counting:animals+unicorn", "unicorn has no grounding target"),
        ("dogs", "Use the singular, 'dog'"),
        ("countin:dog", "Did you mean 'counting'"),
    ],
)
def test_hold_outs_that_would_mislead_are_refused(cli, root, tmp_path, holdout, message):
    status, _, error = cli(
        "train", METHOD, *SMALL, *on_root(root), *QUICK, f"data.holdout={holdout}", f"run_dir={tmp_path}/run"
    )
    assert status == 2
    assert message in error


@pytest.fixture
def authors_root(root):
    """The toy world in the authors' layout, with labels that differ from our rules': "count" is existence."""
    for split, stem in (("train", "train2014_scr"), ("val", "val2014_sc")):
        questions = read(root / f"v2_OpenEnded_mscoco_{split}2014_questions.json")["questions"]
        asked = [row for row, q in enumerate(questions) if q["question"].startswith(("Is there", "Do you see"))]

        def reference(rows, questions=questions):
            return {"index": rows, "question_id": [questions[row]["question_id"] for row in rows]}

        for row, question in enumerate(questions):
            question.update(skill="other", concepts={})
            if row in asked:
                others = [other for other in range(len(questions)) if other not in asked]
                sets = {
                    "pos": reference([r for r in asked if r != row][:5]),
                    "neg1": reference(others[:3]),
                    "neg2": reference(others[3:5]),
                }
                question.update(
                    skill="count" if row % 2 else "color",
                    concepts={"dog": [[len(question["question"].split()) - 1]]},
                    refsets={"dog": sets},
                    skill_refset={"pos": asked[:2], "neg": others[:4]},
                )
        dump(root / f"{stem}_questions.json", {"questions": questions})
        (root / f"v2_mscoco_{split}2014_annotations.json").rename(root / f"{stem}_annotations.json")
    return [*on_root(root), *QUICK, "data.holdout=counting:dog", "mining.concepts.source=authors"]


def test_the_authors_labels_decide_the_split_and_their_references_train(authors_root, root, tmp_path):
    experiment = small(f"{METHOD}_authors", *authors_root)
    corpus = checked_corpus(experiment)
    questions = read(root / "train2014_scr_questions.json")["questions"]
    assert corpus.holdout.train_rows.tolist() == [row for row, q in enumerate(questions) if q["skill"] == "count"]
    mined = mine(experiment, corpus).mined
    mentions, found = Mentions(mined["concepts"]), mined["ccc_references"]
    question = questions[mentions.row[0]]
    assert question["question"][slice(*mentions.spans(0)[0])] == question["question"].split()[-1].rstrip("?")
    assert mentions.row[found.array("positives")[0]].tolist() == question["refsets"]["dog"]["pos"]["index"]
    assert found.array("negatives")[0, 1].tolist() == [*question["refsets"]["dog"]["neg2"]["index"], -1]
    novel = trained(tmp_path / "run", f"{METHOD}_authors", *authors_root).metrics()["novel"]
    assert (novel["rule"], novel["sources"]["skill_references"]) == ("legacy", "the authors' scr file")


def test_a_reordered_scr_file_is_refused(authors_root, root):
    dump(path := root / "train2014_scr_questions.json", {"questions": read(path)["questions"][::-1]})
    experiment = small(f"{METHOD}_authors", *authors_root)
    with pytest.raises(UserError, match="reordered"):
        mine(experiment, checked_corpus(experiment))


def test_files_behind_a_browser_are_named_with_link_and_destination(cli, root):
    status, _, error = cli("prepare", f"{METHOD}_authors", *SMALL, *on_root(root), "--download-only")
    assert status == 2
    assert "https://drive.google.com/file/d/1j6xejSs" in error
    assert f"{root}/train2014_scr_questions.json" in error
