"""Measures which regions a backbone ties to the words that name them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities import move_data_to_device
from torch.nn import functional as F

from compvqa.datamodules import Loader
from compvqa.evaluation.grounding_recall import GroundingCase, correct_regions, grounding_recall
from compvqa.lightning_modules import Backbone
from compvqa.sources.corpus import Corpus

_BATCH_SIZE = 64


@torch.no_grad()
def measure_grounding(
    backbone: Backbone, corpus: Corpus, split: str, cases: Sequence[GroundingCase], device: torch.device
) -> dict[str, Any]:
    """Ranks regions by the cosine between their fused states and the mean fused state of a mention."""
    backbone.to(device).eval()
    load, rankings = Loader(corpus, split, backbone.tokeniser), []
    for start in range(0, len(cases), _BATCH_SIZE):
        chunk = cases[start : start + _BATCH_SIZE]
        samples = load.samples(np.array([case.row for case in chunk]))
        tokens, regions = move_data_to_device((samples.questions, samples.images), device)
        fused = backbone(tokens, regions)
        marked = samples.questions.covering([[case.span] for case in chunk])
        words = (fused.words.float() * marked.to(device)[..., None]).sum(dim=1, keepdim=True)
        similarities = F.cosine_similarity(words, fused.regions.float(), dim=2).cpu()
        for row, case in enumerate(chunk):
            real = samples.images.mask[row]
            correct = correct_regions(samples.images.boxes[row][real].numpy(), case.boxes)
            # A mention that the tokeniser cut off counts as a miss, so that all backbones share the cases.
            ranking = correct[similarities[row][real].argsort(descending=True, stable=True).numpy()]
            rankings.append(ranking & bool(marked[row].any()))
    return grounding_recall(rankings, corpus.settings.grounding.k)
