"""How often a report's 95% interval excludes 0, in simulated comparisons with and without a true gain.

Run `python benchmarks/interval_level.py`; it takes about two minutes.
"""

from typing import NamedTuple

import numpy as np

from compvqa.evaluation.reports.intervals import paired_difference


class Design(NamedTuple):
    """Whether an answer is right follows a logistic model. Effects are standard deviations, in logits."""

    photos: int
    questions: int  # per photo, on average
    unevenness: float = 0.0  # the log-normal spread of that number
    photo_effect: float = 0.0  # how much a variant's skill depends on the photo
    seed_effect: float = 0.0  # and on the seed
    free: float = 1.0  # the share of the questions on which the variants can differ


DESIGNS = {
    "noise alone": Design(50, 10),
    "a photo effect": Design(50, 10, photo_effect=0.5),
    "a seed effect, 4,000 questions": Design(400, 10, seed_effect=0.15),
    "both effects": Design(50, 10, photo_effect=0.5, seed_effect=0.15),
    "both effects, uneven photos": Design(50, 10, 1.0, 0.5, 0.15),
    "a strong seed effect": Design(50, 10, 0.5, 0.3, 0.5),
    "10 uneven photos": Design(10, 30, 1.0, 0.5),
    "30 very uneven photos": Design(30, 10, 1.5, 0.5),
    "100 very uneven photos, a strong effect": Design(100, 10, 1.5, 1.5),
    "60 questions, few differ": Design(30, 2, free=0.1),
    "200 questions, few differ": Design(100, 2, free=0.1),
    "200 questions, the same few differ": Design(100, 2, photo_effect=6.0, free=0.06),
}

# The two main comparisons of `blip_study`, each with gains in logits. A logit is about 17 points of the free questions.
STUDY = {
    "untaught synonyms": (Design(143, 9, 0.5, 0.3, 0.1, free=0.25), (0.25, 0.5, 0.75)),
    "CARETS's negations": (Design(153, 2, 0.5, 0.5, 0.2), (0.5, 1.0, 1.5)),
}


def share_excluding_zero(design: Design, seeds: int, gain: float, trials: int) -> float:
    """In percent. `gain` is the variant's true advantage in logits; 0.5 is 8 to 9 points."""
    rng, found = np.random.default_rng(seeds), 0
    for _ in range(trials):
        sizes = design.questions * rng.lognormal(-(design.unevenness**2) / 2, design.unevenness, design.photos)
        images = np.repeat(np.arange(design.photos), sizes.round().clip(min=1).astype(int))
        count = len(images)
        logits = rng.normal(0, 1.5, count) + rng.normal(0, 0.5, design.photos)[images]
        logits = logits + rng.normal(0, design.photo_effect, (2, 1, design.photos))[..., images]
        logits = logits + rng.normal(0, design.seed_effect, (2, seeds, 1)) + rng.logistic(size=(2, seeds, count))
        differences = 100.0 * (logits[0] + gain > 0) - 100.0 * (logits[1] > 0)
        differences *= rng.random(count) < design.free
        interval = paired_difference(differences, images, np.full(count, 1 / count))
        found += not interval.low <= 0 <= interval.high
    return 100 * found / trials


if __name__ == "__main__":
    counts = (1, 2, 3, 4, 5, 10)
    for title, gain, trials in (("false positives, %", 0.0, 2000), ("a gain of 0.5 logits is found, %", 0.5, 1000)):
        print(f"\n{title:42}", *(f"{seeds:>2} seeds" for seeds in counts))
        for name, design in DESIGNS.items():
            print(f"{name:42}", *(f"{share_excluding_zero(design, seeds, gain, trials):8.1f}" for seeds in counts))
    print("\nblip_study finds a gain, %")
    for name, (design, gains) in STUDY.items():
        print(f"{name:42}", *(f"{gain} logits: {share_excluding_zero(design, 3, gain, 1000):.0f}" for gain in gains))
