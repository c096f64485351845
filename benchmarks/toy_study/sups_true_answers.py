"""How often a mined support of the toy world has the true answer that SUPS teaches for it.

python benchmarks/toy_study/sups_true_answers.py vqa2_base_sups preset=toy2
"""

import json
from argparse import ArgumentParser
from typing import Any

import numpy as np

from compvqa.config import load_experiment
from compvqa.run.preparation import checked_corpus, mine
from compvqa.sources.datasets.toy.questions import WORDINGS, nouns_for, phrase, wordings_of
from compvqa.sources.datasets.toy.scenes import CONCEPTS, WIDTH

Meaning = tuple[str, str]  # a skill, and the concept or category that it asks about
Objects = list[dict[str, Any]]  # of a scene graph


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("experiment")
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    experiment = load_experiment(options.experiment, options.overrides)
    corpus = checked_corpus(experiment)
    mined = mine(experiment, corpus).mined
    graphs = json.loads((corpus.root / "train_sceneGraphs.json").read_text())
    scenes = {image: list(graph["objects"].values()) for image, graph in graphs.items()}
    meanings = meanings_of_texts()

    rows = range(len(corpus.train))
    images = mined["image_supports"].values("supports", rows)
    paraphrases = mined["question_supports"].values("supports", rows)
    strangers = np.random.default_rng(0).choice(list(scenes), (len(rows), 16))
    skills, shares = [], []
    for row, question in enumerate(corpus.train.questions()):
        meaning, scene = meanings[question.text], scenes[question.image_id]
        label = question.main_answer
        assert true_answer(meaning, scene) == label
        by_rank = [true_answer(meaning, scenes[image]) == label for image in images[row]]
        by_chance = [true_answer(meaning, scenes[image]) == label for image in strangers[row]]
        reworded = [true_answer(meanings[text], scene) == label for text in paraphrases[row]]
        skills.append(meaning[0])
        shares.append([np.mean(each) for each in (by_rank[:1], by_rank[:8], by_rank, by_chance, reworded)])

    percent = 100 * np.array(shares)
    print("| skill | nearest image | nearest 8 | all supports | random images | paraphrases |")
    print("|---|--:|--:|--:|--:|--:|")
    groups = {skill: percent[np.array(skills) == skill] for skill in WORDINGS} | {"all": percent}
    for name, group in groups.items():
        print(f"| {name} |", " | ".join(f"{share:.1f}" for share in group.mean(axis=0)), "|")


def meanings_of_texts() -> dict[str, Meaning]:
    """For every question and paraphrase; the second version's wordings include the first's."""
    return {
        phrase(wording, noun): (skill, nouns[0])
        for skill, wordings in wordings_of(2).items()
        for wording in wordings
        for nouns in nouns_for(skill)
        for noun in nouns
    }


def true_answer(meaning: Meaning, scene: Objects) -> str | None:
    """None if the scene has nothing to ask about, or several things with different answers."""
    skill, noun = meaning
    names = {concept.name for concept in CONCEPTS if noun in (concept.name, concept.category)}
    things = [thing for thing in scene if thing["name"] in names]
    if skill == "count":
        return str(len(things))
    if skill == "existence":
        return "yes" if things else "no"
    if skill == "colour":
        answers = {thing["attributes"][0] for thing in things}
    elif skill == "position":
        answers = {"left" if thing["x"] < WIDTH / 2 else "right" for thing in things}
    else:
        answers = {thing["name"] for thing in things}
    return answers.pop() if len(answers) == 1 else None


if __name__ == "__main__":
    main()
