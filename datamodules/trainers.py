"""What the step plan needs of a Trainer, so that any Trainer serves exactly the planned batches or refuses."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from lightning import Trainer
from torch.utils.data import DataLoader, DistributedSampler

from compvqa.datamodules.plan import StepPlan
from compvqa.sources.errors import UserError


class OwnShare(DistributedSampler[int]):
    """The indices of batches that are already one rank's. Lightning divides any other sampler among the ranks again.

    Args:
        indices: is asked anew for every epoch.
    """

    def __init__(self, length: int, indices: Callable[[], range] | None = None) -> None:
        super().__init__(range(length), num_replicas=1, rank=0, shuffle=False)  # type: ignore[arg-type]
        self._indices = indices

    def __iter__(self) -> Iterator[int]:
        return iter(self._indices() if self._indices else range(len(self)))


class PlannedLoader(DataLoader[Any]):
    """Its state is the Trainer's `global_step`, which a checkpoint holds anyway. These methods tell Lightning so."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


def check_shares(plan: StepPlan, trainer: Any, most_rows: int | None) -> None:
    shares = trainer.world_size * trainer.accumulate_grad_batches
    if plan.batch_size % shares:
        raise UserError(
            f"batch_size={plan.batch_size} is the global batch, and does not divide among {trainer.world_size} devices "
            f"x accumulate_grad_batches={trainer.accumulate_grad_batches}. Accumulation splits the batch here, and "
            "does not enlarge it. Change one of the three."
        )
    if most_rows and plan.batch_size // shares > most_rows:
        raise UserError(
            f"A device would get {plan.batch_size // shares} questions at once, and micro_batch_size is {most_rows}. "
            "Raise the Trainer's accumulate_grad_batches."
        )
    if trainer.overfit_batches:
        raise UserError("overfit_batches would replace the planned batches. Use limit_train_batches, or less data.")


def planned_task_steps(plan: StepPlan, trainer: Trainer) -> float:
    """Until the Trainer stops, which may be never. Its `max_steps` counts auxiliary steps too."""
    by_epochs = math.inf if trainer.max_epochs in (None, -1) else (trainer.max_epochs or 0) * plan.epoch_task_steps
    return min(by_epochs, math.inf if trainer.max_steps == -1 else plan.task_steps_in(trainer.max_steps))
