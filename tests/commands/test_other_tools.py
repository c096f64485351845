"""Other tools' predictions score as they are, and the truth is never taken for the prediction."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

from cards import (
    write_table,
)
from helpers import dump

TRUTHS, REPLIES = ["no", "fruit bowl", "yes", "left"], ["no", "basket", "yes", "right"]
IDS, TEXTS = ["900", "901", "902", "903"], ["Is it lit?", "What holds it?", "Is it open?", "Which side?"]


@pytest.fixture
def score(cli, tmp_path):
    rows = zip(IDS, TEXTS, TRUTHS, strict=True)
    truth = dump(
        tmp_path / "truth.json", {key: {"imageId": f"n{key}", "question": q, "answer": a} for key, q, a in rows}
    )

    def run(columns, *flags, form="jsonl"):
        frame, path = pd.DataFrame(columns), tmp_path / f"predictions.{form}"
        writers = {
            "jsonl": lambda: frame.to_json(path, orient="records", lines=True),
            "json": lambda: frame.to_json(path),
            "wrapped": lambda: dump(path, {"model": "m", "results": frame.to_dict("records")}),
            "csv": lambda: frame.to_csv(path, index=False),
            "tsv": lambda: frame.to_csv(path, index=False, sep="\t"),
            "xlsx": lambda: frame.to_excel(path, index=False),
        }
        writers[form]()
        status, output, error = cli("score", "gqa", "--truth", truth, "--predictions", path, "--json", *flags)
        return json.loads(output) if status == 0 else error

    return run


TOOLS = {
    "LLaVA": {"question_id": IDS, "prompt": TEXTS, "text": REPLIES, "answer_id": list("abcd")},
    "lmms-eval": {
        "doc_id": range(4),
        "target": TRUTHS,
        "filtered_resps": REPLIES,
        "input": [f"{t}\nBe brief." for t in TEXTS],
    },
    "VLMEvalKit by id": {"index": list(map(int, IDS)), "question": TEXTS, "answer": TRUTHS, "prediction": REPLIES},
    "VLMEvalKit from 1": {"index": range(1, 5), "question": TEXTS, "answer": TRUTHS, "prediction": REPLIES},
    "ViperGPT": {"result": REPLIES, "answer": TRUTHS, "id": list(map(float, IDS)), "query": TEXTS},
    "by photo": {"image": [f"photos/n{key}.jpg" for key in IDS], "answer": REPLIES},
    "with extras": {"question_id": IDS, "answer": REPLIES, "text": TEXTS, "model": ["m"] * 4},
}


@pytest.mark.parametrize("form", ["jsonl", "json", "wrapped", "csv", "tsv", "xlsx"])
@pytest.mark.parametrize("tool", TOOLS)
def test_every_tool_in_every_format_and_any_order(score, tool, form):
    rng, frame = np.random.default_rng(len(tool + form)), pd.DataFrame(TOOLS[tool])
    shuffled = frame.iloc[rng.permutation(4), rng.permutation(frame.shape[1])]
    assert score(shuffled.to_dict("list"), form=form)["accuracy"] == 50


def test_lmms_evals_older_form_has_its_own_ids(score):
    docs = [{"id": key, "answer": answer} for key, answer in zip(IDS, TRUTHS, strict=True)]
    assert (
        score({"doc_id": [3, 2, 1, 0], "doc": docs, "filtered_resps": [[each] for each in REPLIES]})["accuracy"] == 50
    )


def test_a_position_must_be_confirmed(score):
    assert "does not fit the question" in score(TOOLS["lmms-eval"] | {"doc_id": [1, 0, 2, 3]})
    assert "does not fit the question" in score({"doc_id": range(4), "target": TRUTHS[::-1], "filtered_resps": REPLIES})
    assert "no question or true answer to confirm" in score({"doc_id": range(4), "filtered_resps": REPLIES})


def test_where_the_column_is_in_doubt_the_user_is_asked(score):
    for doubtful in (
        {"mine": REPLIES, "answer": TRUTHS},
        {"result": REPLIES, "output": TRUTHS},
        {"result": REPLIES, "answer": [*TRUTHS[:3], "up"]},
        {"question": TEXTS, "answer": TRUTHS},
    ):
        assert "--prediction-column" in score({"id": IDS, **doubtful})
    columns = {"key": IDS, "mine": REPLIES, "answer": TRUTHS, "prediction": TRUTHS}
    assert "--id-column" in score(columns)
    for form in ("csv", "jsonl"):
        assert score(columns, "--prediction-column", "mine", "--id-column", "key", form=form)["accuracy"] == 50
    assert score({"question_id": IDS, "answer": TRUTHS})["accuracy"] == 100


@pytest.mark.parametrize("replies", [["No", "Fruit bowl", "Yes.", "Right"], [" no", " fruit bowl", " yes", " right"]])
def test_points_lost_to_form_are_named(score, replies):
    official, short = (score({"question_id": IDS, "text": replies}, *flags) for flags in ([], ["--short-answers"]))
    assert (official["accuracy"], short["accuracy"], "notes" in short) == (0, 75, False)
    assert "With --short-answers the accuracy is 75.00" in official["notes"][0]
    assert "notes" not in score({"question_id": IDS, "text": REPLIES})


@pytest.mark.parametrize(
    ("replies", "cause"),
    [([3, 0, 1, 7], "class indices"), ([""] * 4, "4 of the 4 predictions"), ([False, "a", True, "b"], "true or false")],
)
def test_predictions_that_are_no_answers_are_named(score, replies, cause):
    assert cause in str(score({"id": IDS, "prediction": replies})["notes"])


def test_llavas_real_answers(cli, samples):
    folder = samples / "gqa-testdev"
    files = [
        "--truth",
        folder / "testdev_balanced_questions.json.gz",
        "--predictions",
        folder / "answers_llava_v1.5_13b.jsonl.gz",
    ]
    assert round(json.loads(cli("score", "gqa", *files, "--short-answers", "--json")[1])["accuracy"] * 125.78) == 7963
    assert "With --short-answers the accuracy is 63.31" in cli("score", "gqa", *files)[1]


def test_vizwiz_is_keyed_by_photo(cli, tmp_path):
    truth = dump(
        tmp_path / "val.json",
        [{"image": f"{a}.jpg", "question": "Q?", "answers": [{"answer": a}] * 10} for a in ("red", "blue")],
    )
    predictions = dump(tmp_path / "p.json", [{"image": f"{name}.jpg", "answer": "red"} for name in ("blue", "red")])
    for scorer in ("vqa", "table"):
        assert (
            json.loads(cli("score", scorer, "--truth", truth, "--predictions", predictions, "--json")[1])["accuracy"]
            == 50
        )


def test_a_tables_own_column_names(cli, tmp_path):
    write_table(
        tmp_path / "val.csv", [(7, "a.jpg", "Q?", "Yes"), (5, "b.jpg", "Q?", "no")], ("qid", "pic", "question", "label")
    )
    predictions = dump(tmp_path / "p.json", [{"qid": 5, "pred": "yes"}, {"qid": 7, "pred": "yes"}])
    flags = ["--id-column", "qid", "--columns", "id=qid", "image=pic", "answer=label", "--json"]
    assert (
        json.loads(cli("score", "table", "--truth", tmp_path / "val.csv", "--predictions", predictions, *flags)[1])[
            "accuracy"
        ]
        == 50
    )


@pytest.mark.parametrize("names", [("head", "tail"), ("x", "y")])
def test_head_and_tail_are_told_apart_in_either_order(cli, samples, tmp_path, names):
    folder, files = samples / "gqa-testdev", [tmp_path / f"{name}.json.gz" for name in names]
    for part, path in zip(("head", "tail"), files, strict=True):
        shutil.copy(folder / f"ood_testdev_{part}.json.gz", path)
    for truth in (files, files[::-1]):
        scores = json.loads(
            cli("score", "ood", "--truth", *truth, "--predictions", folder / "predictions_m3p.json.gz", "--json")[1]
        )
        assert [round(scores[part], 2) for part in ("head", "tail")] == [50.78, 41.96]


def test_each_side_of_a_pair_needs_its_own_predictions(cli, toy_copy, tmp_path):
    truth = [toy_copy / f"gqa-sps-balanced-word-val-{side}.json" for side in "AB"]
    a, b = (
        dump(tmp_path / f"word_{side}.json", dict.fromkeys(json.loads(truth[0].read_text()), "yes")) for side in "ab"
    )
    for predictions, message in (([a, a], "given for both sides"), ([b, a], "not in its place"), ([a, b], "")):
        status, _, error = cli("score", "sps", "--truth", *truth, "--predictions", *predictions)
        assert (status, message in error) == (2 * bool(message), True)
