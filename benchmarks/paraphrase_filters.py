"""What share of the paraphrases that pass the filters is right, with and without the check of meaning.

The first call writes a shuffled sheet that shows no verdict. Fill its column `right` with 1 where the paraphrase reads
as English and has its question's answer on any photo, and otherwise with 0. The same call then prints the figures.
"""

import csv
import hashlib
import random
import time
from argparse import ArgumentParser
from pathlib import Path

from scipy.stats import binomtest
from spacy.lang.en.stop_words import STOP_WORDS

from compvqa.mining.supports.filters import FilterSettings, first_fault
from compvqa.sources.language.concept_words import words_of
from compvqa.sources.questions.mined import read_paraphrases

Pair = tuple[str, str]

# Each half of the questions, by a hash of their text. The check's rules were written on the first half of gqa-mini's.
HALVES = ("development", "test")
_STEM = 4  # letters that two forms of a word share
_BATCH = 16


def share(name: str, hits: list[bool]) -> None:
    result = binomtest(sum(hits), len(hits))
    low, high = result.proportion_ci(method="wilson")
    print(f"{name}: {sum(hits)} of {len(hits)}, {result.statistic:.1%} [{low:.1%}, {high:.1%}]")


def brings_a_word(question: str, paraphrase: str) -> bool:
    """A content word that is no other form of one in the question, nor a part or a joining of its words."""
    letters = "".join(words_of(question))
    return any(word[:_STEM] not in letters for word in set(words_of(paraphrase)) - STOP_WORDS)


def entailed(model: str, pairs: list[Pair], least: float) -> list[Pair]:
    """Those in which each text entails the other with at least this probability."""
    from transformers import pipeline

    classify = pipeline("text-classification", model, top_k=None, batch_size=_BATCH)

    def follows(some: list[Pair]) -> list[Pair]:
        outputs = classify([{"text": premise, "text_pair": hypothesis} for premise, hypothesis in some])
        scores = [{each["label"].lower(): each["score"] for each in output} for output in outputs]
        return [pair for pair, score in zip(some, scores, strict=True) if score["entailment"] >= least]

    start = time.process_time()
    forward = follows(sorted(pairs, key=lambda pair: len("".join(pair))))
    both = follows([(paraphrase, question) for question, paraphrase in forward])
    print(f"{model} takes {(time.process_time() - start) / len(pairs):.3f} CPU-seconds a paraphrase.")
    return [(question, paraphrase) for paraphrase, question in both]


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("paraphrases", type=Path, help="JSON lines, such as a shard of translations")
    parser.add_argument("sheet", type=Path, help="a CSV file for the labels")
    parser.add_argument("--half", choices=HALVES, default="test")
    parser.add_argument("--before", type=int, default=450, help="how many to draw of what the paper's filters keep")
    parser.add_argument("--after", type=int, default=200, help="how many of what all the filters keep")
    parser.add_argument("--entailment", help="a model to try in place of the check of meaning")
    parser.add_argument("--least", type=float, default=0.97, help="the probability that it must give")
    options = parser.parse_args()

    offered = {question: each for _, question, each in read_paraphrases(options.paraphrases)}
    pairs = [(question, " ".join(text.split())) for question, each in offered.items() for text in each]
    pairs = [(question, text) for question, text in dict.fromkeys(pairs) if text != question]
    samples = {}
    for name, filters in (("before", FilterSettings(meaning=False)), ("after", FilterSettings())):
        start = time.process_time()
        kept = [pair for pair in pairs if not first_fault(*pair, filters)]
        each = (time.process_time() - start) / len(pairs)
        covered = len({question for question, _ in kept})
        print(f"{name}: keeps {len(kept)} of {len(pairs)}, for {covered} of {len(offered)} questions, at {each:.1e} s")
        kept = [pair for pair in kept if HALVES[hashlib.sha256(pair[0].encode()).digest()[0] % 2] == options.half]
        random.Random(0).shuffle(kept)
        samples[name] = kept[: getattr(options, name)]

    if not options.sheet.exists():
        drawn = sorted({*samples["before"], *samples["after"]})
        random.Random(1).shuffle(drawn)
        with options.sheet.open("w", newline="") as file:
            csv.writer(file).writerows([("question", "paraphrase", "right"), *((*pair, "") for pair in drawn)])
        print(f"Label the {len(drawn)} rows of {options.sheet}, and run this again.")
        return

    with options.sheet.open(newline="") as file:
        is_right = {(row["question"], row["paraphrase"]): int(row["right"]) == 1 for row in csv.DictReader(file)}
    for name, sample in samples.items():
        share(f"{name}: right", [is_right[pair] for pair in sample])
        share(f"{name}: right ones with a new word", [brings_a_word(*pair) for pair in sample if is_right[pair]])
    right = [pair for pair in samples["before"] if is_right[pair]]
    share("right ones that the check loses", [first_fault(*pair, FilterSettings()) is not None for pair in right])
    if options.entailment:
        kept = entailed(options.entailment, samples["before"], options.least)
        share("entailment: right", [is_right[pair] for pair in kept])
        share("right ones that entailment loses", [pair not in kept for pair in right])


if __name__ == "__main__":
    main()
