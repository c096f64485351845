import json
from collections import Counter, defaultdict

import pytest

from compvqa.sources.corpus import open_corpus
from compvqa.sources.corpus.settings import CorpusSettings
from compvqa.sources.datasets.toy.questions import paraphrases, plural
from compvqa.sources.datasets.toy.scenes import CONCEPTS, ToySettings
from compvqa.sources.datasets.toy.writer import write_toy_world


def world(name, version=1):
    toy = ToySettings(train_images=400, evaluation_images=100, version=version)
    features = {"files": ["toy_regions.tsv"]}
    return open_corpus(CorpusSettings(name=name, toy=toy, features=features, sps=["word"]), training=True)


def test_the_seed_decides_every_byte(tmp_path):
    def written(name, seed):
        write_toy_world(tmp_path / name, ToySettings(seed=seed, train_images=3, evaluation_images=2), "gqa")
        return {path.name: path.read_bytes() for path in (tmp_path / name).rglob("*.*")}

    assert written("a", 0) == written("b", 0) != written("c", 1)


@pytest.mark.parametrize("version", [1, 2])
def test_answers_follow_from_the_scene_graphs(version):
    corpus = world("gqa", version)
    graphs = json.loads((corpus.root / "train_sceneGraphs.json").read_text())
    categories = {concept.name: concept.category for concept in CONCEPTS}
    for question in corpus.train.questions():
        words = question.text.rstrip("?").split()
        things = graphs[question.image_id]["objects"].values()
        named = [t for t in things if {t["name"], plural(t["name"]), categories[t["name"]]} & set(words)]
        expected = {
            "count": {str(len(named))},
            "existence": {"yes" if named else "no"},
            "colour": {thing["attributes"][0] for thing in named},
            "position": {"left" if thing["x"] + thing["w"] / 2 < 80 else "right" for thing in named},
            "subcategory": {thing["name"] for thing in named},
        }
        assert {question.main_answer} == expected[question.detailed]


def test_questions_need_the_image():
    corpus, answers = world("gqa"), defaultdict(Counter)
    for question in corpus.train.questions():
        answers[question.text][question.main_answer] += 1
    val = list(corpus.tables["val"].questions())
    blind = sum(q.main_answer in dict(answers[q.text].most_common(1)) for q in val) / len(val)
    assert 0.2 < blind < 0.45


def test_both_formats_hold_the_same_world():
    gqa, vqa = (
        [(q.id, q.image_id, q.text, q.targets) for q in world(name).train.questions()] for name in ("gqa", "vqa2")
    )
    assert gqa == vqa


@pytest.mark.parametrize("name", ["gqa", "vqa2"])
def test_substituted_words_are_absent_from_training(name):
    corpus = world(name)
    known = {word for text in corpus.train.stream("text") for word in text.rstrip("?").split()}
    assert all(set(text.rstrip("?").split()) - known for text in corpus.tables["sps_word_b"].stream("text"))
    assert corpus.photos().paths(corpus.train.image_ids.tolist(), "a test")


def test_the_paraphraser_knows_synonyms_but_not_rare_ones():
    words = {word for texts in paraphrases().values() for text in texts for word in text.rstrip("?").split()}
    assert all(concept.synonym in words and concept.rare_synonym not in words for concept in CONCEPTS)


@pytest.mark.parametrize("version", [1, 2])
def test_only_the_second_version_can_test_the_claims(version):
    import numpy as np

    from compvqa.mining.supports.filters import FilterSettings, first_fault

    corpus = world("gqa", version)
    outside_counting = " ".join(each.text for each in corpus.train.questions() if each.detailed != "count")
    knows_plurals = all(word in outside_counting for word in ("dogs", "cats", "horses"))

    features, boxes = map(np.concatenate, zip(*map(corpus.store.regions, corpus.store_rows["train"]), strict=True))
    features, x = features[boxes[:, 2] - boxes[:, 0] < 1], boxes[boxes[:, 2] - boxes[:, 0] < 1, ::2].mean(axis=1) - 0.5
    shows_position = np.mean((features @ np.linalg.lstsq(features, x)[0] > 0) == (x > 0)) > 0.95

    def looks(split):
        graphs = json.loads((corpus.root / f"{split}_sceneGraphs.json").read_text()).values()
        return {(thing["name"], thing["attributes"][1]) for graph in graphs for thing in graph["objects"].values()}

    lines = map(json.loads, (corpus.root / "paraphrases.jsonl").read_text().splitlines())
    offered = next(line["paraphrases"] for line in lines if line["question"] == "Is there a dog?")
    papers = FilterSettings(meaning=False)
    misleads = any("cat" in text and not first_fault("Is there a dog?", text, papers) for text in offered)
    assert [knows_plurals, shows_position, len(looks("val") - looks("train")) > 10, misleads] == [version == 2] * 4
