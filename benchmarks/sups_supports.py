"""Whether an experiment's paraphrases could teach the synonyms that its word pairs ask about."""

from argparse import ArgumentParser
from statistics import mean

import numpy as np

from compvqa.config import load_experiment
from compvqa.run.preparation import checked_corpus, mine
from compvqa.sources.language.concept_words import words_of
from compvqa.sources.questions.mined import Texts


def swap(before: str, after: str) -> tuple[set[str], set[str]]:
    """The words that went, and those that came."""
    old = set(words_of(before)) - {"a", "an"}
    new = set(words_of(after)) - {"a", "an"}
    return old - new, new - old


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("experiment")
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    experiment = load_experiment(options.experiment, [*options.overrides, "data.sps=[word]"])
    corpus = checked_corpus(experiment)
    supports = mine(experiment, corpus).mined["question_supports"]
    texts, questions = Texts(supports.folder), corpus.train.distinct_texts()[0]
    sets = zip(questions, supports.array("supports"), strict=True)
    paraphrases = [(text, texts[index]) for text, own in sets for index in np.unique(own) if texts[index] != text]
    print(f"{len(paraphrases) / len(questions):.2f} paraphrases a question differ from it.")

    taught = {(old, new) for went, came in (swap(*each) for each in paraphrases) for old in went for new in came}
    sides = (corpus.tables[f"sps_word_{side}"].stream("text") for side in "ab")
    swaps = [swap(*pair) for pair in zip(*sides, strict=True)]
    covered = mean(any((old, new) in taught for old in went for new in came) for went, came in swaps)
    print(f"Some paraphrase makes the swap of {covered:.1%} of the {len(swaps)} word pairs.")


if __name__ == "__main__":
    main()
