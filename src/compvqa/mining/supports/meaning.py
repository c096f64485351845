"""Whether a paraphrase asks what its English question asks, told from their words alone. In doubt the answer is no.

Both texts are rewritten into a normal form, by rules that keep a question's answer, and the two forms must be equal.
What no rule covers therefore has to stay, in its place: a negation, a number, a side, or either end of a relation.
"""

import re
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

from compvqa.probing import synonym
from compvqa.probing.english import plural, verb_forms

_TOKEN = re.compile(r"(?<!\w)-?\d+(?:[.:]\d+)*|'s\b|\w+|[%$&/+<>=]")
_REQUEST = r"(?:please )?(?:tell me|give me|name|state|identify)(?= (?:the|wh\w+|how|if) )"
_ATTRIBUTE = "color|shape|size|material|gender|race|pattern|brand|breed|height|length|width|age"
_COLOUR = "white|black|red|green|blue|yellow|brown|gray|pink|purple|orange|beige|tan|silver|gold"
# "What kind of dog" is not "which dog", but with these words both ask for the thing's name.
_CATEGORY = "furniture|clothing|animal|vehicle|appliance|device|food|fruit|vegetable|drink|meat|dessert|utensil|toy"
_PLACE = "in|on|at|by|to|left of|right of|behind|above|below|near|next to"
# What is "on the left side of" one of these lies on it, and not beside it.
_SURFACE = "table|desk|counter|countertop|shelf|bed|sofa|couch|bench|floor|wall|room|road|street|field|building"
# After "look", these show that it does not mean "seem".
_GAZE = "like|as|at|to|toward|towards|in|into|on|for|up|down|out|over|away|back|left|right|behind|through|the|a"

_VERBS = "wear hold carry stand hang eat drink play walk watch fly pull push read cover surround grow ride drive use"
_PARTICIPLES = {verb: verb_forms(verb)[2] for verb in _VERBS.split()} | {"sit": "sitting", "lie": "lying"}
_THIRD_PERSONS = {plural(verb): participle for verb, participle in _PARTICIPLES.items()}
_BE = {"does": "is", "do": "are"}

# Each word or phrase, with those that it stands for wherever they occur.
_SAME = {
    "what": "which",
    "who": "whom",
    "what is": "what 's",
    "who is": "who 's",
    "where is": "where 's",
    "that is": "that 's",
    "a": "an",
    "the": "this, these, those",
    "color": "colour",
    "colors": "colours",
    "gray": "grey",
    "middle": "center, centre",
    "picture": "photo, photograph, image",
    "kind of": "type of, sort of",
    "kinds of": "types of, sorts of",
    "piece of": "item of, article of",
    "pieces of": "items of, articles of",
    "piece of furniture": "furniture piece, furniture item",
    "pieces of furniture": "furniture pieces, furniture items",
    "large": "big",
    "wood": "wooden",
    "metal": "metallic",
    "side": "hand side",
    "above": "over",
    "below": "under, underneath, beneath",
    "behind": "behind of",
    "next to": "beside, beside of, alongside",
    "near": "close to, near to",
    "on top of": "on the top of, atop",
    "made of": "made from, made out of",
    "different from": "different than, different to",
    "different colors": "a different colors",
    "do you see": "can you see",
}
_STANDS_FOR = {other: usual for usual, others in _SAME.items() for other in others.split(", ")}

# In order, each pattern with what takes its place. The text is in lower case, without punctuation.
_REWRITES: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    # Words
    (rf"\b(?:{'|'.join(sorted(_STANDS_FOR, key=len, reverse=True))})\b", lambda found: _STANDS_FOR[found[0]]),
    (r"\b(is|are|does|do|of|on|in|behind|below|above|near|to|think) that (?!of )", r"\1 the "),
    (r" inside (?:of )?(?=the |a )", " in "),
    # Requests and opinions become plain questions.
    (r"^(?:can|could) you (?=(?:please )?tell me )", ""),
    (rf"^{_REQUEST} the\b", "what is the"),
    (rf"^{_REQUEST} (what(?: \w+)?|where|who|how \w+) (the .+) (is|are)$", r"\1 \3 \2"),
    (rf"^(?:{_REQUEST} (?:if|whether)|do you think) (there|the .+?)(?<! that) (is|are)\b", r"\2 \1"),
    (rf"^{_REQUEST} (?=what|who|how many)", ""),
    (r"^(what|who) do you think (?=is |are )", r"\1 "),
    # The picture goes without saying.
    (r" (?<! is )(?<! are )(?:in the picture\b|here$|now$)", ""),
    (r" (side|left|right) of the picture\b", r" \1"),
    # Sides
    (rf" on the (left|right) side (?=of (?:the|a) (?!(?:\w+ )?(?:{_SURFACE})\b))", r" on the \1 "),
    (r" (?:to|on) the (left|right)(?: side)? or (?:to |on )?(?:the )?(left|right)(?= of )", r" \1 or \2"),
    (r" (?:to|on) the (left|right) of\b", r" \1 of"),
    (r" (?:to|on) the (left|right)(?: side(?! of))?\b", r" on the \1"),
    (r" on the (left|right) or on the\b", r" on the \1 or the"),
    (r"^on (what side .+?)((?: the (?:left|right) or the (?:left|right))?)$", r"\1 on\2"),
    # Verbs take the form "is wearing", and "looks red" is "is red".
    (r" (?:what|who) (\w+s|are)\b", r" that \1"),
    (
        rf"\b(who|what|that|{_CATEGORY}) ({'|'.join(_THIRD_PERSONS)})\b",
        lambda found: f"{found[1]} is {_THIRD_PERSONS[found[2]]}",
    ),
    (
        rf"\b(does|do) ((?:the|he|she|it|they)\b.*?) ({'|'.join(_PARTICIPLES)})\b",
        lambda found: f"{_BE[found[1]]} {found[2]} {_PARTICIPLES[found[3]]}",
    ),
    (
        rf"^(does|do) (.+) (?:look|appear|seem)(?: to be)? (?!(?:{_GAZE})\b)",
        lambda found: f"{_BE[found[1]]} {found[2]} ",
    ),
    (rf" that looks (?!(?:{_GAZE})\b)", " that is "),
    (rf" (?:located|situated)(?= (?:{_PLACE})\b|$)", ""),
    # In a yes/no question, "that is" tells a thing's description from what is asked about it, so there it stays.
    (rf"^((?:wh|how|is there|are there).+?) that (?:is|are)(?= (?:{_PLACE}|made of|shown|\w+ing)\b)", r"\1"),
    # What is asked for comes first.
    (r"^(the .+?) (is|are) ((?:.+ )?)((?:what|who|where)(?: \w+)?)$", r"\4 \2 \1 \3"),
    (rf"^what (?:kind of|piece of) ({_CATEGORY})\b", r"what \1"),
    (r"^(?:what|how) (is|are) (the .+) called(?=$| a )", r"what \1 the name of \2"),
    (rf"^what (is|are) the name of (the (?:\w+ )?(?:piece of )?(?:{_CATEGORY})s?)\b", r"what \1 \2"),
    # Attributes
    (r" the (\w+) 's (\w+)\b", r" the \2 of the \1"),
    (r" made of (?:the )?same material\b", " the same material"),
    (r" the same as that of\b", " the same as"),
    (r"^does (the .+) have (?=the same color as )", r"is \1 "),
    (rf"^does (the .+) have (?:a )?({_COLOUR}) color$", r"is \1 \2"),
    (rf" the (?!same )(\w+) ({_ATTRIBUTE})(?=$| the same| different)", r" the \2 of the \1"),
    (r"^what (?:material )?(is|are) (the .+) made of$", r"what material \1 \2"),
    (rf"^what ({_ATTRIBUTE}) (?:does|do) (.+) have\b", r"what is the \1 of \2"),
    (rf"^(?:of )?what ({_ATTRIBUTE}) (?:is|are) (.+?)(?: of ?)?$", r"what is the \1 of \2"),
    (r" (is|are|not) made of (wood|metal|plastic|glass|leather|concrete)\b", r" \1 \2"),
    # Whether, and how many
    (r"^do you see (?=(?:either )?a )", "is there "),
    (r"^do you see (?=(?:either )?(?:any |(?:\w+ )?\w+s\b))", "are there "),
    (r"^(is|are) there either\b", r"\1 there"),
    (r"^are there (?:any|some)\b", "are there"),
    (r"^are there ((?:\w+ )?\w+)s\b(?! or | and )", r"is there a \1"),
    (r"^what is the number of(?! the)", "how many"),
    (r"^(how many .+?) (?:are there|there are|do you see|are visible|can be seen|are in the picture)$", r"\1"),
    # Lists
    (r" both(?= .* and )", ""),
    (r" (and|or) (?:the|a)\b", r" \1"),
    (r" (\w+) (and|or) (\w+)(?=$| of )", lambda found: " " + f" {found[2]} ".join(sorted([found[1], found[3]]))),
    # A relation, seen from its other end
    (r"^is (the \w+) right of (the \w+)$", r"is \2 left of \1"),
    (r"^is (the \w+) in front of (the \w+)$", r"is \2 behind \1"),
    (r"^is (the \w+) below (the \w+)$", r"is \2 above \1"),
]
_COMPILED = [(re.compile(pattern), replacement) for pattern, replacement in _REWRITES]


def means_the_same(question: str, paraphrase: str) -> bool:
    """Whether they have one normal form, as they are or once the question has the paraphrase's synonyms."""
    form = _normal_form(paraphrase)
    return form == _normal_form(question) or form == _normal_form(_with_synonyms_of(paraphrase, question))


def is_a_request(text: str) -> bool:
    """As "Tell me the color of the sofa.", which needs no question mark."""
    return re.match(_REQUEST, text, re.IGNORECASE) is not None


def source_files() -> list[Path]:
    """All that decides the verdicts, for a cache's key."""
    return [Path(__file__), *synonym.source_files()]


@lru_cache(maxsize=64)  # a question meets each of its paraphrases, and many languages give the same one
def _normal_form(text: str) -> str:
    form = " ".join(_tokens(text))
    for pattern, replacement in _COMPILED:
        if pattern.search(form):  # much quicker than a `sub` that finds nothing
            form = pattern.sub(replacement, form)
    return form.replace(" ", "")  # "surf board" is "surfboard"


def _tokens(text: str) -> list[str]:
    return _TOKEN.findall(text.lower().replace("\u2019", "'").replace("n't", " not"))


def _with_synonyms_of(paraphrase: str, question: str) -> str:
    """Swaps one listed synonym after another, while that brings the question's words nearer to the paraphrase's."""
    theirs = set(_tokens(paraphrase))
    wordings = _wordings(question)
    nearest = min(wordings, key=lambda text: len(wordings[text] ^ theirs))
    return question if nearest == question else _with_synonyms_of(paraphrase, nearest)


@lru_cache(maxsize=64)
def _wordings(question: str) -> dict[str, set[str]]:
    """The words of the question, which comes first, and of each text that is one synonym away."""
    return {text: set(_tokens(text)) for text in (question, *(swap.text for swap in synonym.swaps(question)))}
