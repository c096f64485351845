"""The one question record that every source format is read into."""

import re
from dataclasses import dataclass, field
from typing import Any

from compvqa.sources.errors import UserError

_COCO_NAME = re.compile(r"COCO_[a-z]+\d{4}_0*(\d+)")


@dataclass(slots=True)
class Question:
    """A question with whatever labels its source gives; absent ones are None or empty."""

    id: str
    image_id: str
    text: str
    answers: list[str] = field(default_factory=list)  # as annotated: one for GQA, ten for VQA
    targets: list[str] = field(default_factory=list)  # what training rewards, with these scores
    target_scores: list[float] = field(default_factory=list)
    main_answer: str | None = None  # what an answer vocabulary counts

    balanced: bool = True
    group: str | None = None
    structural: str | None = None
    semantic: str | None = None
    detailed: str | None = None
    steps: int | None = None
    entailed: list[str] | None = None
    pointer_words: list[str] = field(default_factory=list)  # "3" or "5:7", for each of `pointer_objects`
    pointer_objects: list[str] = field(default_factory=list)
    answer_objects: list[str] = field(default_factory=list)

    question_type: str | None = None
    answer_type: str | None = None
    rephrasing_of: str | None = None


def text_field(record: dict[str, Any], place: str, *names: str) -> str:
    """The first of `names` that the record has, as text. Whole numbers count: tools save "2" as 2."""
    for name in names:
        value = record.get(name)
        if isinstance(value, str):
            return value
        if type(value) is int or (type(value) is float and value.is_integer()):
            return str(int(value))
        if value is not None:
            raise UserError(f"{place}: '{name}' should be text, found {value!r:.60}.")
    if names[0] in record:
        raise UserError(f"{place}: '{names[0]}' is null.")
    raise UserError(f"{place} has no '{names[0]}'. Its fields are: {', '.join(record) or 'none'}.")


def question_id(record: dict[str, Any], place: str) -> str:
    return text_field(record, place, "questionId", "question_id", "id").strip()


def image_key(name: str) -> str:
    """An image's id. COCO photos go by a number in some files and by a file name in others."""
    match = _COCO_NAME.fullmatch(name.strip())
    return match[1] if match else name.strip()
