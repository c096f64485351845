import runpy
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from compvqa.evaluation.reports import formats
from compvqa.evaluation.reports.comparison import Cell, Comparison
from compvqa.evaluation.reports.intervals import paired_difference

SIMULATION = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks/interval_level.py"))
DESIGNS, share_excluding_zero = SIMULATION["DESIGNS"], SIMULATION["share_excluding_zero"]


def interval(differences, per_image=1):
    count = np.shape(differences)[1]
    return paired_difference(np.array(differences, float), np.arange(count) // per_image, np.full(count, 1 / count))


@pytest.mark.parametrize("seeds", [2, 3, 5])
@pytest.mark.parametrize(
    "design", ["both effects", "10 uneven photos", "30 very uneven photos", "60 questions, few differ"]
)
def test_the_interval_holds_its_level(design, seeds):
    assert share_excluding_zero(DESIGNS[design], seeds, 0.0, 500) <= 7


def test_it_finds_a_real_gain():
    assert share_excluding_zero(DESIGNS["noise alone"], 3, 0.5, 300) > 70
    assert share_excluding_zero(DESIGNS["both effects"], 5, 0.5, 300) > 70


def test_one_seed_covers_the_photos_and_not_the_training():
    assert share_excluding_zero(DESIGNS["a photo effect"], 1, 0.0, 500) <= 7
    assert share_excluding_zero(DESIGNS["a strong seed effect"], 1, 0.0, 100) > 40


def test_equal_images_give_the_t_interval_of_their_means():
    differences = np.random.default_rng(0).normal(3, 40, (1, 60))
    expected = stats.ttest_1samp(differences.reshape(12, 5).mean(axis=1), 0).confidence_interval()
    found = interval(differences, per_image=5)
    assert (found.low, found.high) == pytest.approx(expected)


def test_uneven_images_give_the_jackknife_with_its_own_degrees_of_freedom():
    rng, images = np.random.default_rng(0), np.repeat(np.arange(6), [1, 2, 3, 5, 9, 30])
    values, weights = rng.normal(0, 60, 50), rng.dirichlet(np.full(50, 5.0))
    without = np.array([weights * (images != image) for image in range(6)])
    moves = without / without.sum(axis=1, keepdims=True) - weights  # each is linear in the values
    covariance = moves @ moves.T
    quantile = stats.t.ppf(0.975, np.trace(covariance) ** 2 / np.trace(covariance @ covariance))
    expected = quantile * np.sqrt(5 / 6 * ((moves @ values) ** 2).sum())
    assert paired_difference(values[None], images, weights).margin == pytest.approx(expected)


def test_seeds_that_agree_by_chance_do_not_narrow_it():
    assert interval(100 * np.eye(2, 200)).low < 0
    losses = np.zeros((2, 120))
    losses[0, :32:4] = losses[1, 28:60:4] = -100
    assert interval(losses, 4).margin >= interval(losses.mean(axis=0, keepdims=True), 4).margin > 3


@pytest.mark.parametrize(
    ("differences", "per_image", "shown"),
    [
        (np.zeros((3, 9)), 1, "+0.00 [-33.63, +33.63]"),  # the exact binomial bound for none of nine
        (np.full((3, 9), 100), 1, "+100.00 [+66.37, +100.00]*"),
        ([[60] * 9, [-20] * 9], 1, "+20.00 [-100.00, +100.00]"),
        ([[100, 0]], 2, "+50.00 [-100.00, +100.00]"),
        (np.zeros((2, 100_000)), 1, "+0.00 [-0.01, +0.01]"),
    ],
)
def test_it_has_a_width_and_stays_in_range_in_every_format(differences, per_image, shown):
    found = interval(differences, per_image)
    comparison = Comparison({"Accuracy": ["val"]}, {"b": {"val": Cell(50, 1, 2, found, None)}}, {"b": "a"}, [], [])
    [rows] = formats.tables(comparison)
    assert [row.cells[1] for row in rows if row.kind == "gain"] == [shown]
    low, high = map(float, formats.as_csv(comparison).splitlines()[1].split(",")[6:8])
    assert -100 <= low < high <= 100 and (low, high) == (found.low, found.high)
