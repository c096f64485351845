"""A probe with the simplest negation, to tell whether BLIP can learn any. docs/results.md has the command.

It is not built in, since English speakers answer "Is there no cup?" either way.
"""

import re

from compvqa.probing import Probe
from compvqa.sources.questions.question import Question

_EXISTENCE = re.compile(r"(Is|Are) there (?:an?|any) (.+)")
_HAS_LOGIC = re.compile(r"\b(and|no|not)\b")


class ThereIsNo(Probe):
    """Turns "Is there a cup?" into "Is there no cup?"."""

    name = "there_is_no"

    def variant(self, question: Question) -> str | None:
        found = _EXISTENCE.fullmatch(question.text)
        if found is None or _HAS_LOGIC.search(question.text):
            return None
        return f"{found[1]} there no {found[2]}"

    def expected(self, answer: str) -> str | None:
        return {"yes": "no", "no": "yes"}.get(answer)
