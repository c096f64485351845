import json

import numpy as np
import pytest

from helpers import dump

# id: balanced, structural type, group, answer, prediction, entailed
ROWS = {
    "1": (True, "query", "color", "red", "red", ["1", "3", "5"]),
    "2": (True, "query", "color", "blue", "red", ["3"]),
    "3": (True, "verify", None, "yes", "yes", []),
    "4": (True, "choose", "color", "red", "red", []),
    "5": (False, "verify", None, "no", "yes", []),
}
STEPS = [{"operation": "select", "argument": "cup (7)"}, {"operation": "query", "argument": "name"}]
TRUTH = {
    key: {
        "imageId": "i",
        "question": "What is it?",
        "isBalanced": balanced,
        "types": {"structural": structural, "semantic": "attr", "detailed": "directOf"},
        "groups": {"global": group},
        "answer": answer,
        "entailed": entailed,
        "semantic": STEPS,
        "annotations": {"question": {"2": "7"}, "fullAnswer": {"1": "7"}},
    }
    for key, (balanced, structural, group, answer, _, entailed) in ROWS.items()
}
PREDICTIONS = [{"questionId": key, "prediction": row[4]} for key, row in ROWS.items()]


@pytest.fixture
def score(cli, tmp_path):
    def run(*flags, truth=TRUTH, predictions=PREDICTIONS):
        files = ["--truth", dump(tmp_path / "t.json", truth), "--predictions", dump(tmp_path / "p.json", predictions)]
        status, output, message = cli("score", "gqa", *files, "--json", *flags)
        return message if status == 2 else json.loads(output)

    return run


def test_the_official_definitions(score, tmp_path):
    choices = dump(tmp_path / "c.json", {key: {"valid": ["red", "blue", "yes"], "plausible": ["red"]} for key in ROWS})
    scores = score("--choices", choices)
    expected = {"accuracy": 75, "binary": 100, "open": 50, "consistency": 50, "validity": 100, "plausibility": 75}
    assert {name: scores[name] for name in expected} == expected
    assert scores["distribution"] == pytest.approx(0.015)
    assert scores["count"] == 4
    assert scores["per_structural"]["query"] == {"accuracy": 50, "count": 2}
    assert scores["per_steps"] == {"1": {"accuracy": 75, "count": 4}}
    assert list(scores["per_length"]) == ["3"]


def test_an_object_named_twice_is_grounded_twice(score, tmp_path):
    attention = np.zeros((7, 7))
    attention[5, 1] = 1  # the first index is x
    scenes = {"i": {"width": 700, "height": 70, "objects": {"7": {"x": 450, "y": 5, "w": 200, "h": 20}}}}
    maps = [{"questionId": key, "attention": attention.tolist()} for key in ROWS]
    files = ["--attentions", dump(tmp_path / "a.json", maps), "--scenes", dump(tmp_path / "s.json", scenes)]
    assert score(*files)["grounding"] == pytest.approx(200)


def test_metrics_without_their_input_are_unavailable(score):
    assert score(predictions=PREDICTIONS[:4])["consistency"] == "unavailable"
    scores = score("--partial", truth=[{"question_id": "1", "img_id": "i", "sent": "?", "label": {"red": 1.0}}])
    assert scores["accuracy"] == 100
    for name in ("binary", "open", "distribution", "validity", "plausibility", "grounding", "per_semantic"):
        assert scores[name] == "unavailable"


def test_answers_are_not_normalised(score):
    assert score(predictions=[{**row, "prediction": row["prediction"].title()} for row in PREDICTIONS])["accuracy"] == 0


def test_a_missing_prediction_is_an_error_unless_partial(score):
    assert "1 of 4 questions have no prediction (1). Use --partial" in score(predictions=PREDICTIONS[1:])
    scores = score("--partial", predictions=PREDICTIONS[1:])
    assert (scores["count"], scores["missing"], round(scores["accuracy"])) == (3, 1, 67)
    assert "another split" in score("--partial", predictions=[])


def test_ambiguous_predictions_are_refused(score):
    assert "question 1 is predicted twice" in score(predictions=PREDICTIONS + PREDICTIONS[:1])
    twins = {"01": TRUTH["1"], "001": TRUTH["1"]}
    assert "no prediction" in score("--partial", truth=twins, predictions=[{"questionId": 1, "prediction": "red"}])
    assert "swapped" in score(predictions=TRUTH)


@pytest.mark.parametrize(
    ("model", "expected", "head", "tail"),
    [("ctrl_muniter", (54.87, 73.77, 38.82, 2.08), 53.09, 44.97), ("m3p", (53.81, 72.08, 38.31, 2.62), 50.78, 41.96)],
)
def test_reference_scores(cli, samples, model, expected, head, tail):
    def scores(truth, *flags):
        folder = samples / "gqa-testdev"
        files = ["--truth", folder / f"{truth}.json.gz", "--predictions", folder / f"predictions_{model}.json.gz"]
        return json.loads(cli("score", "gqa", *files, "--json", *flags)[1])

    testdev = scores("testdev_balanced_questions")
    assert tuple(round(testdev[name], 2) for name in ("accuracy", "binary", "open", "distribution")) == expected
    assert (testdev["count"], testdev["consistency"]) == (12_578, "unavailable")
    assert [round(scores(f"ood_testdev_{part}", "--partial")["accuracy"], 2) for part in ("head", "tail")] == [
        head,
        tail,
    ]
