"""A paired 95% interval for the difference between two variants."""

import math
from typing import NamedTuple

import numpy as np


class Difference(NamedTuple):
    mean: float
    margin: float  # half the interval's width
    seeds: int


def paired_difference(differences: np.ndarray, images: np.ndarray, weights: np.ndarray) -> Difference:
    """Seeds and images are both random: the interval is for other seeds on other photos.

    The two variances are weighted by their own t quantiles (Banerjee, 1961). That errs on the wide side, where
    pooling their degrees of freedom would cover too little with three seeds. With one seed, only images count.

    Args:
        differences: [seeds, questions], variant less baseline.
        images: [questions], equal for questions about one image, whose errors go together.
        weights: [questions], summing to 1.
    """
    from scipy.special import stdtrit

    seeds, per_seed = len(differences), differences @ weights
    image_of = np.unique(images, return_inverse=True)[1]
    count = int(image_of.max()) + 1
    if count < 2:
        return Difference(float(per_seed.mean()), math.inf, seeds)
    # [seeds, images]: each image's pull on each seed's mean.
    pulls = np.array(
        [np.bincount(image_of, (row - mean) * weights) for row, mean in zip(differences, per_seed, strict=True)]
    )
    pulls = pulls * math.sqrt(count / (count - 1))
    image_variance, squared_margin = float((pulls.mean(axis=0) ** 2).sum()), 0.0
    if seeds > 1:
        # Noise of one seed on one image shows in both variances, and is counted once.
        image_variance = max(0.0, image_variance - pulls.var(axis=0, ddof=1).sum() / seeds)
        squared_margin = stdtrit(seeds - 1, 0.975) ** 2 * per_seed.var(ddof=1) / seeds
    squared_margin += stdtrit(count - 1, 0.975) ** 2 * image_variance
    return Difference(float(per_seed.mean()), math.sqrt(squared_margin), seeds)
