"""The interface of a probe. It knows nothing of models or reports."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar, NamedTuple

from compvqa.sources.errors import UserError
from compvqa.sources.questions.answer_text import answer_key, short_answer
from compvqa.sources.questions.question import Question

NO_ANSWER = "\0"  # a variant's true answer where none follows from the original's; it matches no reply


@dataclass(frozen=True)
class Variant:
    """What a probe makes of a question."""

    text: str  # the question to ask in its place
    change: str | None = None  # such as "sofa → couch"; a report counts the failures by this
    mirrored: bool = False  # it is asked of the photo's mirror image


@dataclass(frozen=True)
class Pair:
    """A question and its variant, each with its true answers where those are known."""

    probe: str  # the name that it is reported under
    original: Question
    variant: Question
    change: str | None = None  # as in `Variant`
    mirrored: bool = False  # as in `Variant`


class Reply(NamedTuple):
    """A model's answer to one side of a pair."""

    answer: str  # as a short answer, so that "Red." is "red"
    score: float | None = None  # from 0 to 1; None without a true answer

    @property
    def is_right(self) -> bool:
        """As in the SUPS paper, a soft score counts if it is above 0."""
        return bool(self.score)


@dataclass(frozen=True)
class ProbeInputs:
    """What some probes read beside the questions."""

    files: Sequence[Path] = ()  # those that the questions come from
    scenes: Path | None = None  # scene graphs
    paraphrases: Path | None = None  # rewordings of the questions


class Probe:
    """Makes a variant of a question, and says how the two answers must relate.

    A `name` and `variant` are enough for a change that must leave the answer as it is. A question must always get the
    same variant, so that any two models are probed on the same pairs.

    Attributes:
        name: what its figures are reported under.
        by_default: it runs if no probes are named, provided that nothing is in its way.
        asks_again: a variant is asked although the same question has been answered already.
        changes_photo: a variant may be asked of another photo, so it cannot be trained on.
        overlaps: the names of other probes that make some of its variants, and so are taught along with it.
        inputs: what it may read beside the questions.
    """

    name: ClassVar[str]
    by_default: ClassVar[bool] = True
    asks_again: ClassVar[bool] = False
    changes_photo: ClassVar[bool] = False
    overlaps: ClassVar[tuple[str, ...]] = ()

    def __init__(self, inputs: ProbeInputs | None = None) -> None:
        self.inputs = inputs or ProbeInputs()

    def variant(self, question: Question) -> str | Variant | None:
        """The changed question, or None if this one allows no such change."""
        raise NotImplementedError(f"{type(self).__name__} must define `variant` or `pairs`")

    def expected(self, answer: str) -> str | None:
        """The variant's answer that follows from this short answer to the original. None if none follows."""
        return answer

    def is_consistent(self, pair: Pair, original: Reply, variant: Reply) -> bool:
        """Whether the two answers relate as they must, right or wrong."""
        return variant.answer == self.expected(original.answer)

    def obstacle(self, questions: Sequence[Question]) -> str | None:
        """Why it cannot apply to these questions, as in "it needs true answers". None if it can."""
        return None

    def notes(self) -> list[str]:
        """What a reader of its figures must know. It is asked after `pairs`."""
        return []

    def data_files(self) -> list[Path]:
        """The files that it reads, unless its code names them. If one changes, training makes its variants again."""
        return []

    @classmethod
    def read(cls, paths: Sequence[Path]) -> list[Question] | None:
        """For a public set of pairs: its questions, if these paths are that set. Otherwise None."""
        return None

    def pairs(self, questions: Sequence[Question]) -> Iterator[Pair]:
        """At most one for each question. A set whose pairs are given defines this in place of `variant`."""
        for question in questions:
            made = self.variant(question)
            if isinstance(made, str):
                made = Variant(made)
            if made is None:
                continue
            if not (isinstance(made, Variant) and isinstance(made.text, str) and made.text.strip()):
                raise UserError(
                    f"{type(self).__name__}.variant gave {made!r:.80} for {question.text!r:.80}. "
                    "It must return a question's text, a Variant or None."
                )
            if made.text != question.text or made.mirrored or self.asks_again:
                yield Pair(self.name, question, self._reworded(question, made.text), made.change, made.mirrored)

    def _reworded(self, question: Question, text: str) -> Question:
        """With the true answers that follow from the original's."""

        def following(answer: str) -> str:
            return self.expected(comparable(answer)) or NO_ANSWER

        if question.main_answer is None or type(self).expected is Probe.expected:
            return replace(question, text=text)
        return replace(
            question,
            text=text,
            answers=list(map(following, question.answers)),
            targets=list(map(following, question.targets)),
            main_answer=following(question.main_answer),
        )


def comparable(answer: str) -> str:
    """The form in which two answers are compared: "Two." and "2" are the same."""
    return answer_key(short_answer(answer))
