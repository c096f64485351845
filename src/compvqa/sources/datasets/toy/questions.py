"""The toy world's wordings and questions. Each answer is drawn so that the wording does not give it away."""

from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from compvqa.sources.datasets.toy.scenes import CATEGORIES, CONCEPTS, Scene, Thing

# Per skill: the wordings that questions use, then one that only the paraphraser uses.
WORDINGS: dict[str, tuple[str, ...]] = {
    "count": (
        "How many {plural} are there?",
        "How many {plural} can you see?",
        "What is the number of {plural}?",
    ),
    "colour": (
        "What color is the {noun}?",
        "What is the color of the {noun}?",
        "Which color has the {noun}?",
    ),
    "subcategory": (
        "What kind of {noun} is there?",
        "What type of {noun} is shown?",
        "Which {noun} is there?",
    ),
    "existence": ("Is there {a_noun}?", "Do you see {a_noun}?", "Can you see {a_noun}?"),
    "position": (
        "On which side is the {noun}?",
        "Is the {noun} left or right?",
        "Which side is the {noun} on?",
    ),
}
PLURAL_EXISTENCE = ("Are there any {plural}?", "Do you see any {plural}?")

T = TypeVar("T")

# Per skill: GQA's structural and semantic types, and the last step of its program.
_GQA_TYPES = {
    "count": ("query", "obj", ("query", "number")),
    "colour": ("query", "attr", ("query", "color")),
    "subcategory": ("query", "cat", ("query", "name")),
    "existence": ("verify", "obj", ("exist", "?")),
    "position": ("choose", "attr", ("choose hposition", "left|right")),
}


def wordings_of(version: int) -> dict[str, tuple[str, ...]]:
    """From version 2 on, a plural also occurs outside counting, so that holding that out leaves it a known word."""
    if version == 1:
        return WORDINGS
    return WORDINGS | {"existence": (*PLURAL_EXISTENCE, *WORDINGS["existence"])}


def plural(noun: str) -> str:
    if noun == "sheep":
        return noun
    if noun.endswith("y"):
        return noun[:-1] + "ies"
    return noun + ("es" if noun.endswith(("s", "sh", "ch")) else "s")


def phrase(wording: str, noun: str) -> str:
    article = "an" if noun[0] in "aeiou" and noun != "ewe" else "a"
    return wording.format(noun=noun, plural=plural(noun), a_noun=f"{article} {noun}")


def nouns_for(skill: str) -> list[tuple[str, ...]]:
    """What a skill's questions are about, each with its known synonym if it has one."""
    if skill == "subcategory":
        return [(category,) for category in CATEGORIES]
    return [(concept.name, concept.synonym) for concept in CONCEPTS]


def paraphrases(version: int = 1) -> dict[str, list[str]]:
    """Every possible question, reworded and with synonyms, plus two faulty copies as a translator gives.

    From version 2 on, one more is well formed but asks about another noun, which the paper's filters cannot tell.
    """
    result = {}
    for skill, wordings in wordings_of(version).items():
        every = nouns_for(skill)
        for number, nouns in enumerate(every):
            variants = [phrase(wording, noun) for noun in nouns for wording in wordings]
            for wording in wordings[:-1]:
                question = phrase(wording, nouns[0])
                faulty = [phrase(wording, f"{nouns[0]} the the {nouns[0]}"), question.rstrip("?") + ",,"]
                if version > 1:
                    neighbour = number - 1 if number % 2 else number + 1  # a concept's is of its category
                    faulty.append(phrase(wording, every[neighbour][0]))
                result[question] = [variant for variant in variants if variant != question] + faulty
    return result


def vocabulary(version: int = 1) -> list[str]:
    """All words of the world, as the lines of a BERT `vocab.txt`."""
    nouns = [*CATEGORIES, *(noun for c in CONCEPTS for noun in (c.name, c.synonym, c.rare_synonym))]
    texts = (
        phrase(wording, noun) for wordings in wordings_of(version).values() for wording in wordings for noun in nouns
    )
    words = {word for text in texts for word in text.lower().rstrip("?").split()}
    return ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "?", *sorted(words | {"to"})]


@dataclass(frozen=True)
class ToyQuestion:
    id: str
    image_id: str
    skill: str
    wording: str
    noun: str
    answer: str
    subject: Thing | None  # an object that the noun refers to

    @property
    def text(self) -> str:
        return phrase(self.wording, self.noun)

    def with_synonym(self, kind: str) -> "ToyQuestion | None":
        """The question with its concept's `synonym` or `rare_synonym`; None if it names only a category."""
        concept = next((concept for concept in CONCEPTS if concept.name == self.noun), None)
        return replace(self, noun=getattr(concept, kind)) if concept else None


def with_referent(question: ToyQuestion, scene: Scene) -> ToyQuestion | None:
    """A colour question whose subject is named by its category and by its side of a unique object."""
    subject = question.subject
    if question.skill != "colour" or subject is None:
        return None
    for landmark in (thing for thing in scene.things if len(scene.all_of(thing.concept)) == 1):
        for side, sign in (("left", -1), ("right", 1)):
            alike = (thing for thing in scene.things if thing.concept.category == subject.concept.category)
            there = [thing for thing in alike if sign * (thing.box[0] - landmark.box[0]) > 0]
            if there == [subject] and subject.column != landmark.column:
                return replace(
                    question, noun=f"{subject.concept.category} to the {side} of the {landmark.concept.name}"
                )
    return None


def ask(scene: Scene, rng: np.random.Generator, version: int = 1) -> list[ToyQuestion]:
    def pick(items: list[T]) -> T:
        return items[rng.integers(len(items))]

    present = [concept for concept in CONCEPTS if scene.all_of(concept)]
    absent = [concept for concept in CONCEPTS if concept not in present]
    unique = [thing for thing in scene.things if len(scene.all_of(thing.concept)) == 1]
    counted = pick(absent if rng.random() < 0.2 else present)
    sought = pick(pick([absent, present]))
    coloured = pick(unique)
    placed = pick(unique)
    asked: list[tuple[str, str, str, list[Thing]]] = [
        ("count", counted.name, str(len(scene.all_of(counted))), scene.all_of(counted)),
        ("colour", coloured.concept.name, coloured.colour, [coloured]),
        ("existence", sought.name, "yes" if sought in present else "no", scene.all_of(sought)),
        ("position", placed.concept.name, placed.side, [placed]),
    ]
    members = ([concept for concept in present if concept.category == category] for category in CATEGORIES)
    if alone := [concepts[0] for concepts in members if len(concepts) == 1]:
        kind = pick(alone)
        asked.append(("subcategory", kind.category, kind.name, scene.all_of(kind)))
    return [
        ToyQuestion(
            f"{scene.image_id}{number:03d}",
            scene.image_id,
            skill,
            pick(list(wordings_of(version)[skill][:-1])),
            noun,
            answer,
            things[0] if things else None,
        )
        for number, (skill, noun, answer, things) in enumerate(asked)
    ]


def gqa_record(question: ToyQuestion) -> dict[str, Any]:
    structural, semantic, (operation, argument) = _GQA_TYPES[question.skill]
    words = question.text.rstrip("?").split()
    position = next(i for i, word in enumerate(words) if word in (question.noun.split()[0], plural(question.noun)))
    selected = f"{question.noun} ({question.subject.id if question.subject else '-'})"
    pointers = {str(position): question.subject.id} if question.subject else {}
    return {
        "imageId": question.image_id,
        "question": question.text,
        "answer": question.answer,
        "fullAnswer": f"The answer is {question.answer}.",
        "isBalanced": True,
        "groups": {"global": question.skill, "local": f"{question.skill}-{question.noun}"},
        "entailed": [],
        "equivalent": [question.id],
        "types": {"structural": structural, "semantic": semantic, "detailed": question.skill},
        "annotations": {"question": pointers, "answer": {}, "fullAnswer": {}},
        "semantic": [
            {"operation": "select", "argument": selected, "dependencies": []},
            {"operation": operation, "argument": argument, "dependencies": [0]},
        ],
        "semanticStr": f"select: {selected}->{operation}: {argument} [0]",
    }


def vqa_records(question: ToyQuestion) -> tuple[dict[str, Any], dict[str, Any]]:
    """The question's entries in VQA v2's question file and in its annotation file."""
    ids = {"question_id": int(question.id), "image_id": int(question.image_id)}
    annotation = {
        "question_type": " ".join(question.text.lower().split()[:2]),
        "answer_type": {"count": "number", "existence": "yes/no"}.get(question.skill, "other"),
        "multiple_choice_answer": question.answer,
        "answers": [{"answer": question.answer, "answer_confidence": "yes", "answer_id": i + 1} for i in range(10)],
    }
    return {**ids, "question": question.text}, {**ids, **annotation}
