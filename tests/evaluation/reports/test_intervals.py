import numpy as np
import pytest

from compvqa.evaluation.reports.intervals import paired_difference


def coverage(seeds, seed_spread, image_spread, cluster=True, trials=600):
    """How often the interval holds a true difference of 1."""
    rng, hits = np.random.default_rng(0), 0
    images = np.repeat(np.arange(60), rng.integers(1, 20, 60))
    weights = np.full(len(images), 1 / len(images))
    for _ in range(trials):
        effects = rng.normal(0, seed_spread, (seeds, 1)) + rng.normal(0, image_spread, 60)[images]
        noise = rng.choice([-100, 0, 100], (seeds, len(images)), p=[0.05, 0.9, 0.05])
        found = paired_difference(1 + effects + noise, images if cluster else np.arange(len(images)), weights)
        hits += abs(found.mean - 1) <= found.margin
    return hits / trials


@pytest.mark.parametrize("seeds", [2, 3, 10])
@pytest.mark.parametrize(("seed_spread", "image_spread"), [(0, 0), (5, 0), (0, 20), (3, 20)])
def test_the_interval_covers_the_truth(seeds, seed_spread, image_spread):
    assert coverage(seeds, seed_spread, image_spread) >= 0.93


def test_it_is_not_merely_wide():
    assert coverage(10, 3, 20) < 0.985


def test_what_leaving_a_source_out_would_cost():
    assert coverage(10, 0, 20, cluster=False) < 0.8
    assert coverage(1, 5, 0) < 0.6 < 0.92 < coverage(1, 0, 20)
