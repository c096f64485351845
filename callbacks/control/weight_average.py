"""A moving average of the backbone's weights, which stands in for them in every evaluation."""

from typing import Any

import torch
from lightning import Callback, Trainer
from torch.optim.swa_utils import get_ema_multi_avg_fn

from compvqa.datamodules import Batch


class WeightAverage(Callback):
    """As in TensorFlow, the decay starts low, so that the random start is soon forgotten.

    Lightning's `WeightAveraging` starts from the weights after the first step, and lays checkpoints out differently.
    """

    def __init__(self, decay: float) -> None:
        self._decay = decay

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        pl_module.averaged_weights = {
            name: pl_module.averaged_weights.get(name, weight).detach().to(weight.device, copy=True)
            for name, weight in _trained(pl_module).items()
        }

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Batch, batch_idx: int) -> None:
        if batch.closes_step:
            decay = min(self._decay, (1 + batch.position) / (10 + batch.position))
            update = get_ema_multi_avg_fn(decay)
            update(list(pl_module.averaged_weights.values()), list(_trained(pl_module).values()), batch.position)

    def _swap(self, trainer: Trainer, pl_module: Any) -> None:
        if not pl_module.averaged_weights or trainer.sanity_checking:
            return
        with torch.no_grad():
            for name, weight in _trained(pl_module).items():
                held = weight.clone()
                weight.copy_(pl_module.averaged_weights[name])
                pl_module.averaged_weights[name].copy_(held)

    on_validation_start = on_validation_end = on_test_start = on_test_end = on_predict_start = on_predict_end = _swap


def _trained(module: Any) -> dict[str, torch.Tensor]:
    return {name: weight for name, weight in module.backbone.named_parameters() if weight.requires_grad}
