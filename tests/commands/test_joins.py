"""Every prediction meets its own question, or `score` says why it cannot."""

import json

import pandas as pd
import pytest

from cards import write_table
from helpers import dump

TRUTH = {"image": ["0.png", "1.png", "2.png"], "question": ["Q0?", "Q1?", "Q2?"], "answer": ["red", "green", "blue"]}
IDS, ANSWERS = {"id": ["07", "18", "29"]}, TRUTH["answer"]


@pytest.fixture
def score(cli, tmp_path):
    """Takes columns or a file's bytes. Gives the accuracy, or the refusal; `score.notes` has the last notes."""

    def written(name, content):
        if isinstance(content, dict):
            content = pd.DataFrame(content).to_csv(index=False).encode()
        (tmp_path / name).write_bytes(content)
        return tmp_path / name

    def run(truth, predictions, *flags, scorer="table"):
        files = ["--truth", written("truth", truth), "--predictions", written("mine", predictions)]
        status, output, error = cli("score", scorer, *files, "--json", *flags)
        run.notes = "" if status else " ".join(json.loads(output).get("notes", ()))
        return error if status else round(json.loads(output)["accuracy"], 2)

    return run


def as_json(columns):
    return pd.DataFrame(columns).to_json(orient="records").encode()


@pytest.mark.parametrize("scorer", ["table", "gqa", "vqa"])
@pytest.mark.parametrize(("column", "named"), [("image", "photo"), ("question", "question"), ("answer", "true answer")])
def test_whatever_both_files_hold_must_agree(score, scorer, column, named):
    truth = as_json(IDS | TRUTH | {"image_id": ["0", "1", "2"], "answers": [[each] for each in ANSWERS]})
    assert score(truth, IDS | {column: TRUTH[column], "prediction": ANSWERS}, scorer=scorer) == 100
    refusal = score(truth, IDS | {column: TRUTH[column][::-1], "prediction": ANSWERS}, "--partial", scorer=scorer)
    assert f"line 2 does not fit the question 07 of the truth: it gives the {named} as" in refusal


def test_a_question_may_stand_in_a_prompt_but_not_in_a_longer_question(score):
    truth = IDS | TRUTH | {"question": ["Is it red?", "What's that?", "Q2?"]}
    prompts = ["<image>\nIs it red?\nBe brief.", "whats that", "Question: Q2? Short answer:"]
    assert score(truth, IDS | {"prompt": prompts, "text": ANSWERS}) == 100
    assert score(truth, IDS | {"prompt": ["Be brief."] * 3, "text": ANSWERS}) == 100
    assert "does not fit" in score(truth, IDS | {"prompt": ["Is it red or blue?", *prompts[1:]], "text": ANSWERS})


def test_a_photo_is_compared_by_as_much_of_its_path_as_the_truth_has(score):
    truth = IDS | TRUTH | {"image": ["a/0.png", "b/0.png", "42"]}
    photos = ["/data/a/0.png", "b\\0.png", "COCO_val2014_000000000042.jpg"]
    assert score(truth, IDS | {"image": photos, "prediction": ANSWERS}) == 100
    assert "the photo as" in score(truth, IDS | {"image": [photos[1], photos[0], photos[2]], "prediction": ANSWERS})
    renamed = IDS | TRUTH | {"image": list("xyz"), "prediction": ANSWERS}
    assert score(truth, renamed) == 100
    assert "the photo as" in score(truth, {name: cells for name, cells in renamed.items() if name != "answer"})


def test_row_numbers_are_checked_like_any_id(score):
    repeated = {"question": TRUTH["question"], "prediction": ANSWERS}
    assert score(TRUTH, {"id": [0, 1, 2]} | repeated, "--partial") == 100
    assert "does not fit" in score(TRUTH, {"id": [3, 2, 1]} | repeated)
    assert "to confirm that" in score(TRUTH, {"id": [0, 1, 2], "prediction": ANSWERS}, "--partial")


def test_a_position_is_refused_where_another_order_would_fit_too(score):
    truth = IDS | TRUTH | {"question": ["Q?", "Q?", "R?"]}
    mine = {"index": [0, 1, 2], "question": truth["question"], "prediction": ANSWERS}
    assert "nothing to tell its question from another" in score(truth, mine)
    assert score(truth, mine, "--id-column", "index") == 100
    assert score(truth, mine | {"image": TRUTH["image"]}) == score(truth, mine | {"answer": ANSWERS}) == 100


def test_rows_without_ids_find_their_question_by_photo_wording_and_true_answer(score):
    truth = IDS | TRUTH | {"image": ["n1"] * 3, "question": ["Q?", "R?", "Q?"]}
    sheet = {"index": ["n1_3", "n1_2", "n1_1"], "image_path": ["n1.jpg"] * 3, "question": truth["question"]}
    sheet |= {"prediction": ["blue", "green", "blue"]}
    assert "fits 2 questions with different answers" in score(truth, sheet)
    sheet |= {"answer": ANSWERS[::-1]}
    assert score(truth, sheet) == score(truth, sheet, "--id-column", "image_path") == score(sheet, sheet) == 66.67
    assert "predicted twice" in score(truth, sheet | {"answer": ["red", "green", "red"]})


@pytest.mark.parametrize("key", [IDS, {"doc_id": [0, 1, 2], "target": ANSWERS}, {"image": TRUTH["image"]}])
def test_predictions_that_the_truth_lacks_need_partial(score, key):
    cut = {name: cells[:2] for name, cells in (IDS | TRUTH).items()}
    assert "1 predictions in" in score(cut, key | {"prediction": ANSWERS})
    assert score(cut, key | {"prediction": ANSWERS}, "--partial") == 100
    assert "They are left out" in score.notes


def test_ids_that_became_numbers_still_find_their_question(score):
    mine = as_json({"question_id": [7, 18, 29], "pred_ans": ["no", "green", "blue"], "gt_ans": ANSWERS})
    assert score(IDS | TRUTH, mine) == 66.67
    assert "leading zeros" in score.notes


def test_sides_with_the_same_ids_must_be_told_apart_by_more_than_their_order(cli, tmp_path):
    texts = {"A": "Is the sofa red?", "B": "Is the couch red?"}
    rows = {side: {"1": {"imageId": "i", "question": text, "answer": "yes"}} for side, text in texts.items()}
    truth = [dump(tmp_path / f"{side}.json", rows[side]) for side in texts]
    mine = [dump(tmp_path / f"{answer}.json", {"1": answer}) for answer in ("no", "yes")]
    command = ["score", "sps", "--json", "--truth", *truth, "--predictions", *mine]
    assert "Nothing but their order" in cli(*command)[2]
    for path, side in zip(mine, "BA", strict=True):
        dump(path, [{"id": 1, "question": texts[side], "prediction": path.stem}])
    assert [json.loads(cli(*command)[1])[name] for name in ("acc1", "acc2")] == [100, 0]


def test_a_file_that_ends_in_the_start_of_an_answer_may_be_cut(score):
    truth, mine = b"id,answer\n1,red\n2,blue", b"id,prediction\n1,red\n2,blue"
    assert score(truth, mine) == 100
    assert "mine ends without a line break, in 'bl'" in score(truth, mine[:-2])
    assert "mine ends without a line break, in ''" in score(truth, mine[:-4])
    assert "truth ends without a line break, in 'bl'" in score(truth[:-2], mine)
    assert score(truth, mine[:-2] + b"\n") == score(truth, mine[:-4] + b"green") == 50


def test_a_truth_needs_no_questions_or_photos(score):
    for truth in ({"answer": ANSWERS}, TRUTH | {"question": ["Q0?", "", ""], "image": ["", "1.png", ""]}):
        assert score(IDS | truth, IDS | TRUTH | {"prediction": ANSWERS}) == 100


@pytest.mark.parametrize(
    ("page", "answers"),
    [
        ("cp1251", ["да", "нет", "да"]),
        ("gbk", ["红色", "绿色", "蓝色"]),
        ("cp1250", ["żółty", "biały", "różowy"]),
        ("cp932", ["はい", "いいえ", "赤"]),
        ("cp1252", ["crème brûlée", "très", "piñata"]),
        ("cp1253", ["ψάρι", "μήλο", "κόκκινο"]),
        ("mac_roman", ["café", "niño", "grün"]),
    ],
)
def test_a_code_page_is_read_and_noted_or_refused(score, page, answers):
    truth = IDS | TRUTH | {"question": ["What is the colour of the thing on the left?"] * 3, "answer": answers}
    result = score(pd.DataFrame(truth).to_csv().encode(page), IDS | {"prediction": answers})
    if page in ("cp1253", "mac_roman"):
        assert "its code page cannot be told" in result
    else:
        assert (result, answers[0] in score.notes) == (100, True)


@pytest.mark.parametrize("scorer", ["gqa", "vqa"])
def test_an_accent_is_the_same_as_one_character_and_as_two(score, scorer):
    forms = ["caf\u00e9", "cafe\u0301", "cafe"]
    truth = as_json(IDS | TRUTH | {"image_id": [0, 1, 2], "answer": forms, "answers": [[each] for each in forms]})
    assert score(truth, IDS | {"prediction": [forms[1], forms[0], forms[0]]}, scorer=scorer) == 66.67


@pytest.mark.parametrize("form", ["({})", "{})", "['{}']", "{}."])
def test_the_letter_a_is_no_article(score, form):
    truth = IDS | TRUTH | {"answer": ["A", "B", "A, B"]}
    assert score(truth, IDS | {"prediction": [form.format(letter) for letter in "ABB"]}) == 66.67


@pytest.mark.parametrize("write", [dict, as_json])
def test_an_answer_of_several_parts_is_one_answer(score, write):
    parts = ["[1998, 2004]", "[1.5, 1.7]", "[Avon, Bray]"]
    truth = write(IDS | TRUTH | {"answer": parts})
    assert score(truth, IDS | {"prediction": parts}) == 100
    assert score(truth, IDS | {"prediction": ["1998", "1.7", "Avon"]}) == 0


def test_the_relaxed_rule(score):
    truth = IDS | {"answer": ["100", "0.2", "Left"]}
    assert score(truth, IDS | {"prediction": ["104", "20%", "left"]}, "--rule", "relaxed") == 100
    assert score(truth, IDS | {"prediction": ["106", "20", "left."]}, "--rule", "relaxed") == 0


@pytest.mark.parametrize(
    ("sheet", "rule", "figure"),
    [("GQA_TestDev_Balanced", "table", 46.6), ("TextVQA_VAL", "normalized", 73.16), ("ChartQA_TEST", "relaxed", 74.2)],
)
def test_real_sheets_score_as_they_are(score, samples, sheet, rule, figure):
    content = (samples / f"other-tools/vlmevalkit/Base_SmolVLM2_2B_{sheet}.xlsx").read_bytes()
    assert score(content, content, "--rule", rule) == figure


def test_real_files_find_their_questions_in_the_official_truth(score, samples):
    truth = (samples / "gqa-testdev/testdev_balanced_questions.json.gz").read_bytes()
    sheet = (samples / "other-tools/vlmevalkit/Base_SmolVLM2_2B_GQA_TestDev_Balanced.xlsx").read_bytes()
    assert score(truth, sheet, "--partial") == 46.6
    log = [samples / "other-tools/lmms-eval" / name for name in ("truth_made_from_it.json", "samples_gqa-ru.jsonl")]
    assert score(*(path.read_bytes() for path in log), "--short-answers", scorer="gqa") == 55


def scored(cli, folder, header, truth, predictions, *flags, prediction_header=("id", "prediction")):
    write_table(folder / "truth.csv", truth, header)
    write_table(folder / "given.csv", predictions, prediction_header)
    files = ["--truth", folder / "truth.csv", "--predictions", folder / "given.csv"]
    status, output, message = cli("score", "table", *files, "--json", *flags)
    return message if status else json.loads(output)["accuracy"]


def test_choices_may_be_predicted_as_the_truth_gives_them_or_in_mixed_ways(cli, tmp_path):
    header = ("id", "answer", "choices")
    numbers = [("a", 0, [4, 5, 6]), ("b", 2, [7, 8, 9])]
    assert scored(cli, tmp_path, header, numbers, [("a", 0), ("b", 2)]) == 100
    assert scored(cli, tmp_path, header, [("a", 4, [4, 5, 6]), ("b", 9, [7, 8, 9])], [("a", 0), ("b", 2)]) == 0
    words = [(key, "fig", ["axe", "fig"]) for key in "abc"]
    assert scored(cli, tmp_path, header, words, [("a", "B"), ("b", "fig"), ("c", "fig")]) == 100


def test_answers_that_name_no_choice_in_any_way_are_refused(cli, tmp_path):
    truth = [("a", "1.0E+00", ["axe", "fig"]), ("b", "0.0E+00", ["axe", "fig"])]
    found = scored(cli, tmp_path, ("id", "answer", "choices"), truth, [("a", "fig"), ("b", "axe")])
    assert "'1.0E+00' is none of the 2 choices" in found


def test_a_column_that_only_has_the_name_of_choices_can_be_ignored(cli, tmp_path):
    files = ("id", "answer", "options"), [("a", "red", "outdoor")], [("a", "red")]
    assert "choices=false" in scored(cli, tmp_path, *files)
    assert scored(cli, tmp_path, *files, "--columns", "choices=false") == 100


def test_a_prediction_that_repeats_a_whole_list_of_annotators_is_in_doubt(cli, tmp_path):
    rows = [("a", "[10, 20, 30, 40]"), ("b", "[1, 2]")]
    assert "write it in the truth as ['[10, 20, 30, 40]']" in scored(cli, tmp_path, ("id", "answer"), rows, rows)
    assert scored(cli, tmp_path, ("id", "answer"), [(key, [cell]) for key, cell in rows], rows) == 100


@pytest.mark.parametrize(
    ("asked", "fits"),
    [("Q: what is on the small table by the open window Short answer:", True), ("What is on", False)],
)
def test_a_prompt_may_drop_the_question_mark(cli, tmp_path, asked, fits):
    truth = [("a", "What is on the small table by the open window?", "cup"), ("b", "Is it red?", "no")]
    found = scored(
        cli,
        tmp_path,
        ("id", "question", "answer"),
        truth,
        [("a", asked, "cup"), ("b", "Is it red?", "no")],
        prediction_header=("id", "prompt", "prediction"),
    )
    assert (found == 100) == fits
