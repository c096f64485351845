"""Scales a frozen encoder's features, of which a few are otherwise far larger than the rest."""

import numpy as np
import torch
from torch import Tensor, nn

from compvqa.sources.corpus import Corpus
from compvqa.sources.cost import spread
from compvqa.sources.vision.store import covers_the_photo

_IMAGES = 1024


class Standardiser(nn.Module):
    """Regions that cover the whole photo have statistics of their own, since another layer may have made them."""

    mean: Tensor  # [2, width]: of the parts of a photo, and of the whole
    deviation: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(2, width))
        self.register_buffer("deviation", torch.ones(2, width))

    def measure(self, corpus: Corpus) -> None:
        """On an evenly spaced sample of the training images. Without any, it changes nothing."""
        if not len(rows := list(corpus.store_rows.get(corpus.settings.train, ()))):
            return
        sample = [corpus.store.regions(row) for row in spread(rows, min(_IMAGES, len(rows)))]
        features, boxes = (torch.from_numpy(np.concatenate(part)).float() for part in zip(*sample, strict=True))
        for kind in (0, 1):
            own = features[covers_the_photo(boxes) == kind]
            deviation, self.mean[kind] = torch.std_mean(own if len(own) > 1 else features, dim=0, correction=0)
            # A feature that hardly varies in the sample must not be blown up where it does.
            self.deviation[kind] = deviation.clamp(min=0.1 * float(deviation.mean()) or 1.0)

    def forward(self, features: Tensor, boxes: Tensor) -> Tensor:
        """features [N, width], with their boxes [N, 4] in 0..1."""
        kind = covers_the_photo(boxes.float()).long()
        return (features - self.mean[kind]) / self.deviation[kind]
