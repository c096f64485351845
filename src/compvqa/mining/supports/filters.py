"""The filters that drop bad paraphrases: the SUPS paper's three, with our thresholds, and our check of meaning."""

import re
from collections import Counter
from functools import lru_cache
from typing import NamedTuple

from pydantic import Field, NonNegativeInt

from compvqa.sources.settings import Settings

_WORD = re.compile(r"\w+(?:'\w+)?")
_STUTTER = re.compile(r"(\w)\1{3,}|(\w{2,4})\2{2,}")
_MISPLACED_MARK = re.compile(r"\s[,.;:?!]|[,.;:?!]{2}|[.?!]\s+\S")
# Characters that English questions do not use: signs of an untranslated word or of markup.
_FOREIGN = re.compile(r"""[^A-Za-z0-9\s,.;:?!'"()\u2019&%$/-]""")


class FilterSettings(Settings):
    # Drop a paraphrase if it or its original has more than this many times the other's words.
    length_ratio: float = Field(1.5, ge=1)
    length_slack: NonNegativeInt = 2  # a difference of up to this many words always passes
    # Drop one unless its words show that it asks the same; false leaves the paper's three filters. Null is true, except
    # for the toy world's own paraphrases and in a run that a release without this check began.
    meaning: bool | None = None

    @property
    def names(self) -> tuple[str, ...]:
        """Of the filters that apply, in their order."""
        papers = ("length", "repetition", "syntax")
        return papers if self.meaning is False else (*papers, "meaning")


def first_fault(original: str, candidate: str, settings: FilterSettings) -> str | None:
    """The name of the first filter that drops the candidate, or None if it is kept.

    Each judges a candidate against its original, so a trait that the original has is no fault.
    """
    theirs, ours = _traits(original), _traits(candidate)
    shorter, longer = sorted((theirs.words, ours.words))
    if not ours.words or (longer - shorter > settings.length_slack and longer > settings.length_ratio * shorter):
        return "length"
    if ours.repeats > theirs.repeats or (ours.stutters and not theirs.stutters):
        return "repetition"
    syntax_faults = (ours.syntax_faults - theirs.syntax_faults) | (ours.foreign - theirs.foreign)
    if settings.meaning is False:
        return "syntax" if syntax_faults else None

    from compvqa.mining.supports.meaning import is_a_request, means_the_same

    if is_a_request(candidate):
        syntax_faults.discard("no question mark")
    if syntax_faults:
        return "syntax"
    return None if means_the_same(original, candidate) else "meaning"


class _Traits(NamedTuple):
    words: int
    repeats: int
    stutters: bool
    syntax_faults: set[str]
    foreign: set[str]


@lru_cache(maxsize=64)  # an original meets each of its candidates, and many languages give the same one
def _traits(text: str) -> _Traits:
    words = _WORD.findall(text.lower())
    stutters = bool(_STUTTER.search(text))
    foreign = set(_FOREIGN.findall(text))
    return _Traits(len(words), _repeats(words), stutters, _syntax_faults(text), foreign)


def _repeats(words: list[str]) -> int:
    """How often a word or a pair of words follows itself, or a run of three words comes again."""
    if len(set(words)) == len(words):
        return 0
    doubled = sum(words[i : i + n] == words[i + n : i + 2 * n] for n in (1, 2) for i in range(len(words) - n))
    runs = Counter(zip(words, words[1:], words[2:], strict=False))
    return doubled + runs.total() - len(runs)


def _syntax_faults(text: str) -> set[str]:
    checks = {
        "no question mark": not text.rstrip().endswith("?"),
        "no capital": not text.lstrip()[:1].isupper(),
        "misplaced mark or second sentence": bool(_MISPLACED_MARK.search(text)),
        "unclosed bracket or quote": text.count("(") != text.count(")") or text.count('"') % 2 == 1,
    }
    return {name for name, failed in checks.items() if failed}
