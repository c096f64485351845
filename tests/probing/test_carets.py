"""CARETS's folder, its pairs, and its authors' rules."""

import csv
import json
from collections import Counter

import pytest

from compvqa.probing import ProbeInputs
from compvqa.probing.carets import Carets
from compvqa.probing.scoring import judge
from compvqa.sources.errors import UserError
from helpers import dump, on_root, trained

CONFIG = "files_root: data/questions/\ntests:\n  some: {{eval_type: {}, files: [one_test.json, absent.json]}}\n"


def checkout(folder, config):
    labels = {"9-1-0-h": "cat", "9-1-0": "cat", "9-2-0": "dog"}
    rows = [{"img_id": "9", "question_id": key, "sent": key, "label": {answer: 1}} for key, answer in labels.items()]
    for name, text in ("configs/default.yml", config), ("data/questions/one_test.json", json.dumps(rows)):
        (folder / name).parent.mkdir(parents=True)
        (folder / name).write_text(text)
    return folder


def opened(folder):
    probe = Carets(ProbeInputs([folder]))
    return probe, list(probe.pairs(Carets.read([folder])))


@pytest.mark.parametrize(
    ("rule", "verdicts"),
    [
        ("invariance", [True, False, True, False]),
        ("directional_expectation", [False, True, False, True]),
        ("ontological_invariance", [True, False, True, True]),
    ],
)
def test_a_checkout_is_judged_by_each_test_s_rule(tmp_path, rule, verdicts):
    probe, (pair,) = opened(checkout(tmp_path, CONFIG.format(rule)))
    assert (pair.probe, pair.original.text, pair.variant.text) == ("carets/some", "9-1-0", "9-1-0-h")
    answers = [("cat", "Cat."), ("cat", "dog"), ("dog", "dog"), ("dog", "cat")]
    assert [judge(probe, pair, *each).consistent for each in answers] == verdicts
    absent, unpaired = probe.notes()
    assert "absent.json" in absent
    assert unpaired.startswith("1 of")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("tests: [", "not valid YAML"),
        ("tests:\n\tsome: {}", r"Line 2 is '\\tsome"),
        ("", "not a configuration of CARETS: tests must be set"),
        ("tests: {some: {files: [one_test.json]}}", "tests"),
        (CONFIG.format("other"), "`eval_type` of some is 'other'"),
        (CONFIG.format("invariance").replace("one_test", "two_test"), "none of the files"),
    ],
)
def test_a_broken_configuration_is_named(tmp_path, config, message):
    with pytest.raises(UserError, match=message) as raised:
        Carets.read([checkout(tmp_path, config)])
    assert "default.yml" in str(raised.value)


def test_other_questions_are_not_carets(tmp_path):
    assert Carets.read([tmp_path]) is None
    assert "folder" in Carets(ProbeInputs([tmp_path / "val.json"])).obstacle([])


def test_the_true_answers_to_the_real_files_are_consistent(samples):
    probe, pairs = opened(samples / "consistency" / "carets")
    assert Counter(pair.probe for pair in pairs) == {
        "carets/antonym_consistency": 157,
        "carets/ontological_consistency": 72,
        "carets/phrasal_invariance": 553,
        "carets/symmetry_invariance": 446,
        "carets/negation_consistency": 306,
    }
    assert all(judge(probe, pair, pair.original.main_answer, pair.variant.main_answer).consistent for pair in pairs)
    (note,) = probe.notes()
    assert "object_verification_ontology_ontology_test.json" in note


@pytest.mark.slow
def test_a_run_asks_each_question_once_and_gives_the_figures_of_the_probe_command(cli, toy_copy, tmp_path):
    questions = list(json.loads((toy_copy / "val_balanced_questions.json").read_text()).values())[:30]
    folder = tmp_path / "carets"
    folder.mkdir()
    for name, wording in {"same": "Please {}", "other": "Not {}"}.items():
        rows = [
            {"img_id": each["imageId"], "question_id": key, "sent": text, "label": {each["answer"]: 1}}
            for number, each in enumerate(questions)
            for key, text in (
                (f"{number}-0-0", each["question"]),
                (f"{number}-0-0-x", wording.format(each["question"])),
            )
        ]
        dump(folder / f"{name}.json", rows)
    (folder / "default.yml").write_text(
        "tests:\n  same: {eval_type: invariance, files: [same.json, absent.json]}\n"
        "  other: {eval_type: directional_expectation, files: [other.json]}"
    )
    run = trained(
        tmp_path / "run", "gqa_lxmert", *on_root(toy_copy), f"data.carets_root={folder}", "trainer.max_steps=6"
    )
    scores = run.metrics()["carets"]
    distinct = {(each["imageId"], each["question"]) for each in questions}
    assert len(json.loads((run.path / "predictions/carets.json").read_text())) == 3 * len(distinct)
    assert any("absent.json" in note for note in scores["notes"])

    assert cli("probe", folder, "--model", run.path, "--out", tmp_path / "probed")[0] == 0
    probed = json.loads((tmp_path / "probed/probe.json").read_text())["probes"]
    assert {name: scores[name] for name in ("carets/same", "carets/other")} == probed
    assert probed["carets/same"]["inconsistent"] != probed["carets/other"]["inconsistent"]
    assert cli("compare", run.path, "--out", tmp_path)[0] == 0
    cells = {each["column"]: float(each["mean"]) for each in csv.DictReader((tmp_path / "report.csv").open())}
    assert cells["carets/other inconsistent"] == pytest.approx(probed["carets/other"]["inconsistent"])
