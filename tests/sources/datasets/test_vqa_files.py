import numpy as np
import pytest

from compvqa.config import load_experiment
from compvqa.sources.corpus import open_corpus
from compvqa.sources.corpus.settings import CorpusSettings
from compvqa.sources.datasets.vqa import read_vqa
from compvqa.sources.errors import UserError
from compvqa.sources.language.glove import glove_vectors
from compvqa.sources.questions.answers import count_answers
from helpers import dump, regions


def write_split(root, name, ids, image=42, answers=("yes",) * 10, files=None):
    questions = [{"question_id": key, "image_id": image, "question": f"Is it {key}?"} for key in ids]
    annotations = [{"question_id": key, "image_id": image, "answers": [{"answer": a} for a in answers]} for key in ids]
    files = files or [f"v2_OpenEnded_mscoco_{name}_questions.json", f"v2_mscoco_{name}_annotations.json"]
    return [
        dump(root / files[0], {"info": {}, "questions": questions}),
        dump(root / files[1], {"info": {}, "annotations": annotations[::-1]}),
    ]


def write_npz(root, name, image, count):
    features, boxes = regions(image, count, width=16)
    (root / "feats" / name).mkdir(parents=True, exist_ok=True)
    path = root / "feats" / name / f"COCO_{name}_{image:012d}.jpg.npz"
    np.savez(path, x=features.T, bbox=boxes, image_w=200, image_h=100, info=np.array({"pickled": 1}))
    return features


def test_soft_targets_count_normalised_answers(tmp_path):
    answers = ["Two", "2", "2", "2", "t-shirt", "t shirt", "a t shirt", "dog", "dog.", "cat"]
    (question,) = read_vqa(write_split(tmp_path, "val2014", [1], answers=answers))
    assert dict(zip(question.targets, question.target_scores, strict=True)) == {
        "2": 1,
        "t shirt": 0.9,
        "dog": 0.6,
        "cat": 0.3,
    }
    assert (question.answers, question.main_answer, question.image_id) == (answers, "2", "42")


def test_the_answer_rule_counts_nine_in_train_and_val():
    rule = load_experiment("vqa2_base").config.data.answers
    assert (rule.splits, rule.min_count) == (["train", "val"], 9)
    assert count_answers([""] * 9 + ["kept"] * 9 + ["dropped"] * 8, rule.min_count) == ["", "kept"]


def test_questions_and_annotations_must_match(tmp_path):
    questions, _ = write_split(tmp_path / "a", "val2014", [1, 2])
    _, annotations = write_split(tmp_path / "b", "val2014", [1])
    with pytest.raises(UserError, match=r"1 questions have no annotation \(2\)"):
        read_vqa([questions, annotations])


@pytest.fixture
def root(tmp_path):
    write_split(tmp_path, "train2014", [1, 2], image=7)
    write_split(tmp_path, "val2014", [3], image=8)
    write_split(tmp_path, "test-dev2015", [4], image=9)
    write_split(tmp_path, "vg", [1], image=8, answers=["A dog."], files=["VG_questions.json", "VG_annotations.json"])
    for name, image, count in (("train2014", 7, 10), ("val2014", 8, 100), ("test2015", 9, 16)):
        write_npz(tmp_path, name, image, count)
    return tmp_path


def opened(root, **settings):
    return open_corpus(CorpusSettings(name="vqa2", root=str(root), **settings), training=True)


def test_mcan_features_with_10_to_100_regions(root):
    store = opened(root, evaluate=["val", "testdev"]).store
    assert store.identity == {"extractor": "bottom-up-10-100", "colour_order": "BGR", "width": 16}
    features, _, mask = store.gather(store.rows_of(np.array(["7", "8", "9"])))
    assert mask.sum(axis=1).tolist() == [10, 100, 16]
    np.testing.assert_array_equal(features[0, :10], regions(7, 10, 16)[0])
    np.testing.assert_array_equal(features[2, :16], regions(9, 16, 16)[0])


def test_visual_genome_joins_training_but_never_a_run_scored_on_val(root):
    extra = list(opened(root, visual_genome=True, evaluate=["testdev"]).train.questions())[-1]
    assert (extra.id, extra.targets, extra.target_scores) == ("vg-1", ["dog"], [1.0])
    for settings in ({"visual_genome": True}, {"files": {"train": ["VG_questions.json", "VG_annotations.json"]}}):
        with pytest.raises(UserError, match="cannot be scored on val"):
            opened(root, **settings)


def test_glove_text_files(tmp_path):
    path = tmp_path / "glove.txt"
    path.write_text("at name@domain.com 9 9\nat 1 2\r\ndog 3 4\nDog 5 6\n")
    vectors, found = glove_vectors(path, ["dog", "cat", "at"], 2)
    assert (vectors.tolist(), found.tolist()) == ([[3, 4], [0, 0], [1, 2]], [True, False, True])
    with pytest.raises(UserError, match="line 2 has 2 numbers"):
        glove_vectors(path, ["at"], 300)


def test_real_files_in_the_official_and_in_lxmerts_layout(samples):
    folder = samples / "vqa2-text"
    official = {question.id: question for question in read_vqa(sorted(folder.glob("*val2014*")))}
    assert len(official) == 11_765
    for question in read_vqa([folder / "skill_groups" / "count.json.gz"]):
        assert (question.image_id, question.text) == (official[question.id].image_id, official[question.id].text)
