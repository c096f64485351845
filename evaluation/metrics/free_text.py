"""Turns a language model's reply into an answer that the data sets' scorers can match."""

import re

RULE = (
    "short_answer_v1: the first sentence of the first line, in lower case, without a leading 'answer:' or article, "
    "surrounding quotes or final punctuation; 'yes, ...' and 'no, ...' become yes and no"
)


def short_answer(reply: str) -> str:
    text = re.sub(r"^(the answer is:?|answer:)\s*", "", reply.strip().lower()).partition("\n")[0]
    text = re.split(r"(?<=[a-z]{2}[.!])\s", text)[0].strip(" \t\r\"'*`").rstrip(".!?,;: \"'*`")
    if verdict := re.match(r"(yes|no),", text):
        return verdict[1]
    return " ".join(re.sub(r"^(an?|the)\s+(?=\S)", "", text).split())
