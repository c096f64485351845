"""The `synonym` probe and its two halves: one word becomes an everyday synonym from synonyms.yaml."""

import hashlib
import re
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import ClassVar, Literal, NamedTuple

import yaml

from compvqa.probing.english import plural, replaced, verb_forms
from compvqa.probing.parts_of_speech import ADJECTIVES, PARTS_OF_SPEECH, Place
from compvqa.probing.probe import Probe, Variant
from compvqa.sources.questions.question import Question

# The list is cut in two by whole lines, so that what training teaches can be tested on words that it never swapped.
Half = Literal["taught", "untaught"]

_WITH_PLURALS = ("noun", "the photo", "classifier")
_VERBS = ("verb", "linking verb")
_LONGEST_PHRASE = 3
_NEIGHBOURS = 4
_PARTICLES = {"of", "to", "on", "out", "from", "no", "like"}

_TOKEN = re.compile(r"['\u2019]s\b|\w+(?:[-/]\w+)*|\S", re.IGNORECASE)
_ENGLISH = re.compile(r"\b(the|this|that|these|there|what|which|who|how|are|does|it|she|they|is (he|an?|any\w*))\b")
# Options, instructions, quotations and words that are spoken of as words all come after one of these.
_END_OF_STEM = re.compile(
    r"""[?\n:;(\[{<"“”„«`]|(?<!\w)['\u2018\u2019](?!s\b)|\b[a-e1][.)]\s"""
    r"|\b(says?|saying|words?|reads?|spell\w*|named|called|labell?ed|titled|options?|choices?)\b",
    re.IGNORECASE,
)
_POSSESSIVE = re.compile(r"(['\u2019])(s\b)?", re.IGNORECASE)
_SIDES = re.compile(r"\b(left|right|top|bottom) or (?:(?:to|on|in|at) )?(?:the )?(left|right|top|bottom)\b")


class Swap(NamedTuple):
    """One way to reword a question."""

    text: str  # the whole question after it
    old: str  # in its base form, as in the list
    new: str  # likewise
    is_general: bool  # the word occurs in very many questions, as "photo" and "kind" do


class Synonym(Probe):
    """One word becomes an everyday synonym, and the answer must stay."""

    name = "synonym"
    overlaps: ClassVar[tuple[str, ...]] = ("synonym_taught", "synonym_untaught")
    half: ClassVar[Half | None] = None

    def variant(self, question: Question) -> Variant | None:
        found = swaps(question.text, [*question.answers, *question.targets, question.main_answer or ""], self.half)
        if not found:
            return None
        chosen = min(found, key=lambda swap: (swap.is_general, hashlib.sha256(ascii(swap.text).encode()).digest()))
        return Variant(chosen.text, f"{chosen.old} → {chosen.new}")


class TaughtSynonym(Synonym):
    """With the half of the list that training may use."""

    name = "synonym_taught"
    by_default = False
    overlaps = ("synonym",)
    half = "taught"


class UntaughtSynonym(Synonym):
    """With the half of the list that is kept for testing."""

    name = "synonym_untaught"
    by_default = False
    overlaps = ("synonym",)
    half = "untaught"


def swaps(text: str, answers: Sequence[str] = (), half: Half | None = None) -> list[Swap]:
    """Every safe swap of one word or fixed phrase in an English question, from left to right, by one `half` or both.

    A word stays if it is an option, a name or quoted, or if it or a synonym is in `answers` or elsewhere in the text.
    """
    if not _ENGLISH.search(text.lower()) or any(letter.isalpha() and not letter.isascii() for letter in set(text)):
        return []
    tokens = list(_TOKEN.finditer(text))
    words = [_plain(token[0]) for token in tokens]
    sentence = f" {' '.join(words)} "
    mentions = Counter(re.findall("[a-z]+", " ".join([text, *answers]).lower()))
    free = _free_words(text, tokens, words)
    found = []
    for start, end, entry in _listed(words):
        line = entry.line
        if half and line.half != half:
            continue
        own = Counter(re.findall("[a-z]+", " ".join(words[start:end])))
        if end > free or any(mentions[word] > own[word] for word in line.words):
            continue
        if any(f" {phrase} " in sentence for phrase in line.stays) or _is_in_a_name(text, tokens[start : end + 1]):
            continue
        if not PARTS_OF_SPEECH[line.part](_place(words, start, end, entry.form)):
            continue
        for new, spelling in entry.synonyms.items():
            reworded = _written(text, tokens[start].start(), tokens[end - 1].end(), spelling, is_plural=entry.form == 1)
            found.append(Swap(reworded, entry.base, new, entry.base in line.general))
    return found


def source_files() -> list[Path]:
    """All that decides the `swaps`, for a cache's key."""
    names = ("synonym.py", "synonyms.yaml", "english.py", "parts_of_speech.py")
    return [Path(__file__).with_name(name) for name in names]


def _plain(token: str) -> str:
    return token.lower().replace("\u2019", "'")


def _free_words(text: str, tokens: list[re.Match[str]], words: list[str]) -> int:
    """How many words at the start are sure to be outside any option or quotation."""
    ending = _END_OF_STEM.search(text)
    stem = sum(1 for token in tokens if ending is None or token.start() < ending.start())
    last = next((at for at, word in enumerate(words) if word == "?" and words[at + 1 : at + 2] != ["or"]), len(words))
    asked = words[:last]
    choices = [at for at, word in enumerate(asked) if word in ("or", "vs", "versus", "/")]
    if not choices:
        is_a_list = asked.count(",") > 1 or ("and" in asked and ("," in asked or "which" in asked))
        return 0 if is_a_list else stem
    # Only between two sides or two adjectives is it plain where the options begin and end.
    at = choices[0]
    if len(choices) > 1 or at == 0 or "," in asked:
        return 0
    if _SIDES.match(" ".join(asked[at - 1 : at + 4])):
        return stem
    if asked[at - 1] not in ADJECTIVES or not ADJECTIVES.issuperset(asked[at + 1 :]):
        return 0
    while at > 0 and asked[at - 1] in ADJECTIVES:
        at -= 1
    return min(at, stem)


def _is_in_a_name(text: str, tokens: list[re.Match[str]]) -> bool:
    """Whether a capital shows among a phrase and the word after it, as in "Big Ben" and "big Ben"."""
    words = [token[0] for token in tokens if token.start() > 0]
    has_capital = any(word[0].isupper() and not word.startswith(("TV", "T-")) for word in words)
    return has_capital and not text.isupper()


def _place(words: list[str], start: int, end: int, form: int) -> Place:
    edge = [""] * _NEIGHBOURS
    before = words[max(start - _NEIGHBOURS, 0) : start]
    return Place(before[::-1] + edge, words[end : end + _NEIGHBOURS] + edge, form)


def _written(text: str, start: int, end: int, new: str, is_plural: bool) -> str:
    if is_plural and (possessive := _POSSESSIVE.match(text, end)):
        new += possessive[1] if new.endswith("s") else possessive[1] + "s"
        end = possessive.end()
    if text.isupper():
        return replaced(text.lower(), start, end, new).upper()
    return replaced(text, start, end, re.sub(r"^tv", "TV", new))


@dataclass(frozen=True)
class _Line:
    """What the words on one line of the list share."""

    part: str  # of speech
    words: frozenset[str]  # the single words in all their forms
    stays: tuple[str, ...]  # the phrases that rule it out
    general: frozenset[str]  # its base forms that are in very many questions
    half: Half


class _Entry(NamedTuple):
    """One form of a word that may be replaced."""

    line: _Line
    base: str
    form: int  # 0 for the base form
    synonyms: dict[str, str]  # each base form, with its form that agrees


def _listed(words: list[str]) -> Iterator[tuple[int, int, _Entry]]:
    """The phrases of the list, each with its start and end. "drink" does not count within "soft drink"."""
    entries = _entries()
    covered = 0
    for start in range(len(words)):
        for end in range(min(start + _LONGEST_PHRASE, len(words)), start, -1):
            entry = entries.get(" ".join(words[start:end]))
            if entry is not None and start >= covered:
                yield start, end, entry
                covered = end
                break


@cache
def _entries() -> dict[str, _Entry]:
    """The list, by every form that a question may hold."""
    listed = yaml.safe_load(files(__package__).joinpath("synonyms.yaml").read_text(encoding="utf-8"))
    general = frozenset(listed.pop("general"))
    placed = {word: half for half, words in listed.pop("halves").items() for word in words}
    entries: dict[str, _Entry] = {}
    for part, lines in listed.items():
        for line, stays in lines.items():
            entries |= _read_line(part, line, stays or [], general, placed)
    return entries


def _read_line(
    part: str, text: str, stays: list[str], general: frozenset[str], placed: Mapping[str, Half]
) -> dict[str, _Entry]:
    tiers = [tier.split(" = ") for tier in text.split(" > ")]
    forms = {base: _forms(part, base) for tier in tiers for base in tier}
    words = {word for spellings in forms.values() for word in re.findall("[a-z]+", " ".join(spellings))}
    half = next((placed[base] for base in forms if base in placed), _half_by_checksum(tiers[0][0]))
    line = _Line(part, frozenset(words - _PARTICLES), (*stays, *map(plural, stays)), general.intersection(forms), half)
    entries = {}
    for rank, tier in enumerate(tiers):
        for base in tier:
            others = [other for later in tiers[rank:] for other in later if other != base]
            for spelling in forms[base]:
                slots = [slot for slot, form in enumerate(forms[base]) if form == spelling]
                # "tossed" may be "threw" or "thrown", so it stays.
                clear = [other for other in others if len({forms[other][slot] for slot in slots}) == 1]
                if clear:
                    entries[spelling] = _Entry(line, base, slots[0], {other: forms[other][slots[0]] for other in clear})
    return entries


def _half_by_checksum(first_word: str) -> Half:
    """Nobody chooses, and a new line moves no other."""
    return "untaught" if zlib.crc32(first_word.encode()) % 2 else "taught"


def _forms(part: str, base: str) -> tuple[str, ...]:
    if part in _VERBS:
        return verb_forms(base)
    return (base, plural(base)) if part in _WITH_PLURALS else (base,)
