import re

import numpy as np
import pytest

from compvqa.sources.datasets.vqa import read_vqa
from compvqa.sources.language.concept_words import ConceptMatcher, masked_text
from compvqa.sources.questions.holdout import PAPER_HOLDOUTS, HoldOutRule, rows_by_rule
from compvqa.sources.questions.skills import implies_absence, skill_of
from compvqa.sources.questions.table import build_table


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("Is the Oven on?", ["oven"]),
        ("Are the ovens by the dog's busses?", ["oven", "dog", "bus"]),
        ("Do the people have knives or puppies?", ["person", "knife", "puppy"]),
        ("Is it a fire-hydrant, or two fire hydrants?", ["fire hydrant"]),
        ("Is the woven bush on fire, doggone?", []),
    ],
)
def test_concepts_match_in_every_inflection_and_only_as_words(text, names):
    assert ConceptMatcher(["oven", "dog", "bus", "person", "knife", "puppy", "fire hydrant"]).names_in(text) == names


def test_masking_replaces_spans():
    assert masked_text("a hot dog, a dog", [(13, 16), (2, 9), (6, 9)]) == "a [MASK], a [MASK]"


@pytest.mark.parametrize(
    ("text", "answer", "skill"),
    [
        ("How many zebras are in this picture?", "two", "counting"),
        ("How many zebras are in this picture?", "striped", None),
        ("What color hair does the woman have?", "dark brown", "colour"),
        ("The cup on the table has what colour?", "red", "colour"),
        ("What color is the sign?", "stop", None),
        ("Is the sky blue?", "yes", "colour"),
        ("What kind of car is parked?", "sedan", "subcategory"),
        ("What vegetable is on this plate?", "carrot", "subcategory"),
        ("Is this desk messy?", "no", "attribute"),
        ("What is the man doing in the street?", "running", "action"),
        ("Are they outside?", "yes", "scene"),
        ("Why is the road wet?", "rain", "commonsense"),
        ("What is the zebra standing on?", "grass", "position"),
        ("What number bus is it?", "12", "text"),
        ("Is the tank the same color as the toilet?", "no", "comparison"),
        ("Is there a dog?", "no", "existence"),
    ],
)
def test_skills_need_their_template_and_a_fitting_answer(text, answer, skill):
    assert skill_of(text, answer) == skill


def test_answers_that_imply_absence():
    asked = [("How many cats?", "0"), ("How many cats?", "none"), ("Is there a cat?", "no"), ("Is the cat wet?", "no")]
    assert [implies_absence(*each) for each in asked] == [True, True, True, False]


def test_rules_from_one_line():
    assert HoldOutRule.parse("color:dishware+Cup", {}).concepts == ("plate", "bowl", "cup")
    assert HoldOutRule.parse("count:people", {}) == HoldOutRule("count:people", "counting", ("person",))
    assert len({HoldOutRule.parse(name, {}) for name in PAPER_HOLDOUTS}) == 17
    with pytest.raises(ValueError, match="Did you mean 'counting'"):
        HoldOutRule.parse("countng:dog", {})


@pytest.fixture(scope="module")
def real_train(samples):
    return build_table(sorted((samples / "vqa2-text").glob("*train2014*")), read_vqa)


@pytest.mark.slow
@pytest.mark.parametrize("concept", PAPER_HOLDOUTS[7:])
def test_no_labelled_real_question_mentions_a_held_out_concept(real_train, concept):
    held = rows_by_rule(HoldOutRule.parse(concept, {}), real_train, check_answers=False)
    names = "fridge|refrigerator" if concept == "fridge" else concept
    mentions = re.compile(rf"\b({names})(s|es)?\b", re.IGNORECASE)
    assert len(held) > 50
    assert np.flatnonzero([bool(mentions.search(text)) for text in real_train.stream("text")]).tolist() == held.tolist()


@pytest.mark.parametrize(("group", "skill"), [("count", "counting"), ("color", "colour")])
def test_the_labeller_agrees_with_vqacl(samples, group, skill):
    questions = list(read_vqa([samples / "vqa2-text" / "skill_groups" / f"{group}.json.gz"]))
    assert np.mean([skill_of(question.text, question.main_answer) == skill for question in questions]) > 0.9
