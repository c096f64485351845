import csv
import json

import pytest

from compvqa.evaluating import evaluate_run
from compvqa.evaluation.benchmarks.ce import PARTS
from compvqa.sources.datasets.toy.scenes import ToySettings
from compvqa.sources.datasets.toy.writer import write_toy_world
from compvqa.sources.errors import UserError
from helpers import dump, on_root, trained


@pytest.fixture
def command(cli, tmp_path):
    """Question k has k annotators of ten who agree with the prediction: it scores 0, 30, 60, 90 or 100."""
    rows = [{"question_id": k, "image_id": 1, "answers": ["y"] * k + ["n"] * (10 - k)} for k in range(5)]
    dump(tmp_path / "val.json", {"annotations": rows})
    dump(tmp_path / "p.json", dict.fromkeys(range(5), "y"))
    dump(tmp_path / "counterexamples.json", [0, 1])
    dump(tmp_path / "hard.json", ["2"])

    def score(*more):
        files = ["--predictions", tmp_path / "p.json", "--truth", tmp_path / "val.json"]
        status, output, error = cli("score", "ce", "--json", *files, *more)
        return error if status else json.loads(output)

    return score


def test_the_lists_are_found_beside_the_annotations_or_named(command, tmp_path):
    scores = command()
    assert [scores[name] for name in ("accuracy", *PARTS, "count", "count_easy")] == pytest.approx(
        [56, 15, 60, 95, 5, 2]
    )
    assert "notes" not in scores
    assert command(dump(tmp_path / "a/b/hard.json", [4]))["hard"] == 100
    assert command("--hard", dump(tmp_path / "other.json", [3]))["hard"] == pytest.approx(90)


def test_a_part_of_val_is_not_passed_off_as_the_benchmark(command, tmp_path):
    dump(tmp_path / "hard.json", [77])
    scores = command()
    assert (scores["hard"], scores["easy"]) == ("unavailable", pytest.approx(250 / 3))
    assert "1 of the 3 questions" in scores["notes"][0]
    dump(tmp_path / "counterexamples.json", [78])
    assert "name none of the scored questions" in command()


@pytest.mark.parametrize(
    ("content", "message"),
    [([1], "in both of VQA-CE's lists"), ({"2": 1}, "list of question ids"), ([2.5], "row 1"), (None, "github.com")],
)
def test_wrong_lists_are_refused(command, tmp_path, content, message):
    if content is None:
        (tmp_path / "hard.json").unlink()
    else:
        dump(tmp_path / "hard.json", content)
    assert message in command()


def test_real_rows_give_the_official_scorers_figure_for_each_answer_type(cli, samples, tmp_path):
    """With yes/no as the counterexamples and numbers as the hard part, the parts are the official breakdown."""
    from compvqa.sources.datasets.vqa import read_vqa_truth

    (truth,) = (samples / "vqa2-text").glob("*val2014_annotations*")
    flags = ["--truth", truth, "--predictions", samples / "vqa2-text/predictions_baseline.json", "--partial", "--json"]
    for part, kind in (("counterexamples", "yes/no"), ("hard", "number")):
        ids = [int(question.id) for question in read_vqa_truth([truth]) if question.answer_type == kind]
        flags += [f"--{part}", dump(tmp_path / f"{part}.json", ids)]
    scores = json.loads(cli("score", "ce", *flags)[1])
    assert [round(scores[name], 4) for name in ("accuracy", *PARTS)] == [46.7724, 69.5245, 32.1592, 46.2972]


def test_a_run_finds_it_and_the_report_and_the_score_command_agree(cli, tmp_path):
    root = tmp_path / "root"
    write_toy_world(root, ToySettings(train_images=20, evaluation_images=10), "vqa2")
    truth = root / "v2_mscoco_val2014_annotations.json"
    ids = [row["question_id"] for row in json.loads(truth.read_text())["annotations"]]
    dump(root / "counterexamples.json", ids[:17])
    dump(root / "hard.json", ids[17:30])
    run = trained(tmp_path / "run", "vqa2_base", *on_root(root), "trainer.max_steps=6")
    metrics = run.metrics()
    figures = [metrics["ce"][part] for part in PARTS]
    assert len(set(figures)) == 3
    assert metrics["ce"]["accuracy"] == pytest.approx(metrics["val"]["accuracy"])
    again = cli("score", "ce", "--truth", truth, "--predictions", run.path / "predictions/val.json", "--json")[1]
    assert [json.loads(again)[part] for part in PARTS] == figures
    assert cli("compare", run.path, "--out", tmp_path)[0] == 0
    cells = {each["column"]: float(each["mean"]) for each in csv.DictReader((tmp_path / "report.csv").open())}
    assert [cells[f"ce_{part}"] for part in PARTS] == pytest.approx(figures)

    dump(root / "hard.json", ids[17:20])  # other lists are another evaluation, and no reason to train again
    assert evaluate_run(run.path).path.parent == run.path / "evals"
    with pytest.raises(UserError, match=r"scored on other data.*benchmarks\.ce"):
        trained(run.path, "vqa2_base", *on_root(root), "trainer.max_steps=6")
    assert run.metrics() == metrics
