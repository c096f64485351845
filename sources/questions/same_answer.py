"""When two answers in a user's table are the same. Training and scoring both go by this."""

import re
import unicodedata
from functools import lru_cache

from compvqa.sources.questions.vqa_text import normalised

_NUMBER = re.compile(r"(-?(?:\d{1,3}(?:,\d{3})+|\d+))(?:\.(\d*?)0*)?\.?")
# VQA's rule drops these marks, and would make one answer of "B+" and "B-", or of "1/2" and "1-2".
_TELLING_MARK = re.compile(r"[+<>=]|(?<!\w)-|-(?!\w)|\d[,/-]\d")


@lru_cache(maxsize=1 << 18)
def answer_key(answer: str) -> str:
    """VQA's normalisation, in any script, with 2.0 as 2, and keeping the marks that carry meaning."""
    text = " ".join(unicodedata.normalize("NFC", answer).casefold().split()).replace("\u2019", "'")
    if number := _NUMBER.fullmatch(text):
        return number[1].replace(",", "") + (f".{number[2]}" if number[2] else "")
    text = text.rstrip(".\u3002") or text
    return text if _TELLING_MARK.search(text) else normalised(text) or text
