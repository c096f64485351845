"""What the part `quick_supports` keeps of the paper's question supports, on real GQA questions."""

import time
from argparse import ArgumentParser
from pathlib import Path
from statistics import mean

import torch

from compvqa.config import load_experiment
from compvqa.mining.supports.filters import FilterSettings, first_fault
from compvqa.mining.supports.translation import Translator
from compvqa.sources.cost import spread
from compvqa.sources.datasets.gqa import read_gqa
from compvqa.sources.language.concept_words import words_of


def supports(texts: list[str], experiment: str, overrides: list[str]) -> tuple[list[set[str]], float]:
    """Each question's other wordings that pass the paper's filters, and the seconds that translating took."""
    words = [f"mining.question_supports.translator.{each}" for each in overrides]
    settings = load_experiment(experiment, words).mining["question_supports"].settings.translator
    translator = Translator(settings, "cuda" if torch.cuda.is_available() else "cpu")
    _, start = translator.loaded, time.perf_counter()
    trips = zip(texts, translator.round_trips(texts), strict=True)
    papers = FilterSettings(meaning=False)
    kept = [{each for each in found if not first_fault(text, each, papers)} - {text} for text, found in trips]
    return kept, time.perf_counter() - start


def new_words(texts: list[str], sets: list[set[str]]) -> list[set[str]]:
    return [set(words_of(" ".join(each))) - set(words_of(text)) for text, each in zip(texts, sets, strict=True)]


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path, help="a GQA question file")
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--both", nargs="+", default=[], help="settings of the translator, as in model=...")
    parser.add_argument("--quick", nargs="+", default=[], help="further ones for the quick recipe")
    options = parser.parse_args()
    texts = spread(list(dict.fromkeys(each.text for each in read_gqa([options.questions]))), options.count)
    full, slow = supports(texts, "gqa_lxmert_sups", options.both)
    quick, fast = supports(texts, "gqa_lxmert_sups_quick", options.both + options.quick)
    for name, sets, seconds in (("full", full, slow), ("quick", quick, fast)):
        each, covered = mean(map(len, sets)), mean(map(bool, sets))
        print(f"{name}: {each:.2f} distinct paraphrases a question, {covered:.0%} have any, {seconds:.1f} s")
    for name, pair in (
        ("paraphrases", (full, quick)),
        ("new words", (new_words(texts, full), new_words(texts, quick))),
    ):
        shared = sum(len(a & b) for a, b in zip(*pair, strict=True)) / sum(map(len, pair[0]))
        print(f"quick has {shared:.0%} of full's {name}")


if __name__ == "__main__":
    main()
