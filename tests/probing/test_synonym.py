"""The synonym probe: what it swaps, what it leaves alone, and its list."""

import re
import time
from collections import Counter
from importlib.resources import files

import pytest
import yaml

from compvqa.probing.english import verb_forms
from compvqa.probing.parts_of_speech import PARTS_OF_SPEECH
from compvqa.probing.synonym import Synonym, TaughtSynonym, UntaughtSynonym, _entries, swaps
from compvqa.sources.questions.question import Question


def variant(text, *answers):
    return Synonym().variant(Question("1", "1", text, list(answers)))


def rewordings(text):
    return [swap.text for swap in swaps(text)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("What color is the sofa?", "What color is the couch?"),
        ("How many sofas are there?", "How many couches are there?"),
        ("Is this a plane?", "Is this an airplane?"),
        ("Is this an  airplane?", "Is this a  plane?"),
        ("IS THIS AN AIRPLANE?", "IS THIS A PLANE?"),
        ("what is on the sofa", "what is on the couch"),
        ("Is the television on?", "Is the TV on?"),
        ("How many TVs are there?", "How many televisions are there?"),
        ("What is in the child's hand?", "What is in the kid's hand?"),
        ("What is in the children's hands?", "What is in the kids' hands?"),
        ("What is in the kids\u2019 hands?", "What is in the children\u2019s hands?"),
        ("How many dressers are there?", "How many chests of drawers are there?"),
        ("Who is talking to her?", "Who is speaking to her?"),
        ("Where can you purchase this?", "Where can you buy this?"),
        ("Where was it purchased?", "Where was it bought?"),
        ("Is the dog asleep?", "Is the dog sleeping?"),
        ("Is the sofa red or blue?", "Is the couch red or blue?"),
        ("Is the sofa to the left or to the right of him?", "Is the couch to the left or to the right of him?"),
        ("What is on the sofa?\nA. a cat\nB. a big dog", "What is on the couch?\nA. a cat\nB. a big dog"),
        ("What is on the sofa? Answer with a word or phrase.", "What is on the couch? Answer with a word or phrase."),
        ("Is this a soft drink?", "Is this a soda?"),
    ],
)
def test_the_one_swap_agrees_with_its_sentence(text, expected):
    assert rewordings(text) == [expected]


@pytest.mark.parametrize(
    "text",
    [
        # Compounds and set phrases
        "What do the animals have in common?",
        "What does it look like?",
        "What is on the hot dog?",
        "Where is the tennis racket?",
        "Is this a bicycle lane?",
        "Is this a toy car?",
        "How many cars does the train have?",
        "Is this little league?",
        "Is this a children's book?",
        "What is in the picture on the wall?",
        # Other parts of speech
        "Is this a good place to shop?",
        "Did he tie his shoes?",
        "Is he kind?",
        "Where is the sleeping bag?",
        "Is it outside the house?",
        # Options
        "Is this a sofa or a bed?",
        "Is this a bed or sofa?",
        "Is it a sofa, a table or a bed?",
        "Is the sofa or the bed red?",
        "Is it big or small?",
        "Is it big, red or round?",
        "Is it on the sofa? Or on the bed?",
        "Is it a sofa/bed?",
        "Which of the sofa and the bed is red?",
        "What is it? (a) a sofa (b) a bed",
        "What is it: a sofa, a bed?",
        "What is by the sofa?\nA. a couch\nB. a bed",
        # Quotations and names
        'Is "the big sofa" on it?',
        "Is 'the big sofa' on it?",
        "Does it say the sofa?",
        "Is this Big Ben?",
        "Is this the Ocean?",
        # One thing twice
        "Is the sofa a couch?",
        "Is the sofa behind the other sofas?",
        # Other languages
        "Onde fica a TV?",
        "Wat is de kleur van de sofa?",
        "Qui a la main sur le sofa?",
        "这是 the sofa?",
        "",
    ],
)
def test_it_leaves_alone(text):
    assert rewordings(text) == []


@pytest.mark.parametrize("answer", ["sofa", "Couch.", "couches", "left couch"])
def test_no_swap_touches_or_gives_away_any_true_answer(answer):
    assert variant("What is behind the sofa?", "wall") is not None
    assert variant("What is behind the sofa?", "wall", answer) is None


def test_a_content_word_is_chosen_before_a_general_one():
    for color in ("red", "blue", "green", "white", "black", "brown"):
        text = f"Is the man in the photo on the {color} sofas?"
        assert {swap.old for swap in swaps(text)} == {"man", "photo", "sofa"}
        assert variant(text).change == "sofa → couch"


def test_the_choice_is_spread_over_the_synonyms():
    made = [variant(f"Are there {count} dogs in the photo?") for count in range(30)]
    assert {each.change for each in made} == {"photo → picture", "photo → image", "photo → photograph"}


def test_verb_forms():
    assert verb_forms("take part") == ("take part", "takes part", "taking part", "took part", "taken part")
    assert verb_forms("try") == ("try", "tries", "trying", "tried", "tried")
    assert verb_forms("hug") == ("hug", "hugs", "hugging", "hugged", "hugged")


def test_the_list_has_several_hundred_words_and_each_on_one_line():
    text = files("compvqa.probing").joinpath("synonyms.yaml").read_text(encoding="utf-8")
    listed = yaml.safe_load(text)
    general, halves = listed.pop("general"), listed.pop("halves")
    assert set(listed) == set(PARTS_OF_SPEECH)
    lines = [line for part in listed.values() for line in part]
    replaced = Counter(word for line in lines for word in re.split(" [=>] ", re.sub(r" > [^=>]+$", "", line)))
    assert len(replaced) > 300
    assert replaced.most_common(1)[0][1] == 1
    assert {*general, *halves["taught"], *halves["untaught"]} <= set(replaced)


@pytest.mark.parametrize("filler", ["the big sofa and ", "a ", " ", "red ", "x-", "'"])
def test_a_very_long_question_is_quick(filler):
    start = time.process_time()
    assert variant(f"Is the fridge by {filler * 20_000}it?").change == "fridge → refrigerator"
    assert time.process_time() - start < 2


def test_the_halves_share_no_word_and_together_make_every_swap():
    texts = ["Is the man next to the large sofa?", "What kind of fridge does the woman in the photo look at?"]
    for text in texts:
        assert sorted(swaps(text, half="taught") + swaps(text, half="untaught")) == sorted(swaps(text))
    # Published figures rest on this cut.
    assert [swap.new for swap in swaps(texts[0], half="taught")] == ["couch"]
    assert [swap.new for swap in swaps(texts[0], half="untaught")] == ["guy", "beside", "big"]
    question = Question("1", "1", texts[0])
    assert TaughtSynonym().variant(question).change == "sofa → couch"
    assert UntaughtSynonym().variant(question).change == "large → big"


def test_no_swap_of_words_is_in_both_halves():
    """As "piece" for "item" could be, in "piece of clothing" and in "piece of furniture"."""
    changes = {"taught": set(), "untaught": set()}
    for entry in _entries().values():
        for new in entry.synonyms:
            changed = set(entry.base.split()) ^ set(new.split())
            changes[entry.line.half].add(frozenset(re.sub("(?<=g)g?e(r|st)?$", "", word) for word in changed))
    assert {"big", "larg"} in changes["untaught"]
    assert changes["taught"] & changes["untaught"] == set()
