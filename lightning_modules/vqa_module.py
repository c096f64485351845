"""The LightningModule: any backbone, with any regularisers."""

from collections.abc import Mapping
from typing import Any

import torch
from lightning import LightningModule
from torch import distributed, nn

from compvqa.datamodules.batches import Batch, Samples
from compvqa.datamodules.plan import stream
from compvqa.datamodules.vqa_datamodule import Training
from compvqa.lightning_modules.backbone import Backbone
from compvqa.lightning_modules.checkpoint_format import FORMAT_VERSION, SECTION
from compvqa.lightning_modules.optimisation import OptimiserSettings, build_optimiser, learning_rate
from compvqa.lightning_modules.passes import Term, task_pass, total_loss
from compvqa.lightning_modules.regulariser import Regulariser
from compvqa.sources.questions.answers import answers_digest


def torch_seed(seed: int, name: str, *counters: int) -> int:
    return int(stream(seed, name, *counters).integers(1 << 62))


class VqaModule(LightningModule):
    """Runs planned steps, and gathers one answer per question in evaluation.

    Attributes:
        backbone: the model.
        features: the identity of the feature store that the weights are trained on.
        optimiser: the settings under `optimiser`.
        schedule: the steps to train; None for a model that is only evaluated.
        heads: the regularisers' own layers, by name.
        regularisers: those that are attached, by name.
        task_steps_done: the task steps trained so far.
    """

    def __init__(
        self,
        backbone: Backbone,
        features: Mapping[str, Any],
        optimiser: OptimiserSettings,
        schedule: Training | None = None,
    ) -> None:
        super().__init__()
        self.backbone, self.features, self.optimiser, self.schedule = (
            backbone,
            dict(features),
            optimiser,
            schedule,
        )
        self.heads = nn.ModuleDict()
        self.regularisers: dict[str, Regulariser] = {}
        self.task_steps_done = 0
        self.averaged_weights: dict[str, torch.Tensor] = {}  # of the backbone, if optimiser.average is set
        self.origin: dict[str, Any] = {}  # further entries for checkpoints: their run's id, and the weights' history
        self.answers: list[str] = []  # to the split evaluated last, in its order, on every rank
        self._answered: dict[int, str] = {}

    def attach(self, regulariser: Regulariser) -> None:
        """Adopt a regulariser and its heads, once, leaving torch's random state as it was."""
        if regulariser.name in self.regularisers:
            return
        self.regularisers[regulariser.name] = regulariser
        seed = self.schedule.plan.seed if self.schedule else 0
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(torch_seed(seed, f"heads of {regulariser.name}"))
            if (heads := regulariser.build_heads(self.backbone)) is not None:
                self.heads[regulariser.name] = heads

    def terms(self, batch: Batch) -> dict[str, Term]:
        """Every loss of one micro-batch, by name."""
        terms, task = {}, None
        if batch.samples is not None:
            task = task_pass(self.backbone, batch.samples)
            terms["task"] = Term(self.backbone.task_loss(task.fused, task.targets).mean())
        for name, drawn in batch.drawn.items():
            heads = self.heads[name] if name in self.heads else None  # noqa: SIM401 - ModuleDict has no get
            losses = self.regularisers[name].losses(self.backbone, heads, drawn, task)
            terms |= {f"{name}/{part}": term for part, term in losses.items()}
        return terms

    def training_step(self, batch: Batch) -> dict[str, Any]:
        terms = self.terms(batch)
        return {"loss": total_loss(terms), "terms": {name: term.value.detach() for name, term in terms.items()}}

    def on_train_epoch_start(self) -> None:
        self.train()  # pre-trained models load in eval mode, and Lightning leaves them in it

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        assert self.schedule is not None
        plan = self.schedule.plan
        seed = torch_seed(plan.seed, "dropout", batch.task_step, batch.samples is None, batch.share)
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        rate = learning_rate(self.optimiser, batch.task_step, self.schedule.validations[-1], plan.epoch_task_steps)
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] = rate * group.get("lr_scale", 1.0)
        self.task_steps_done = batch.task_step + 1

    def configure_optimizers(self) -> torch.optim.Optimizer:
        groups = self.backbone.parameter_groups()
        if heads := [parameter for parameter in self.heads.parameters() if parameter.requires_grad]:
            groups.append({"params": heads})
        grouped = sorted(id(parameter) for group in groups for parameter in group["params"])
        if grouped != sorted(id(parameter) for parameter in self.parameters() if parameter.requires_grad):
            raise ValueError("parameter_groups() must hold each trainable parameter exactly once")
        # A fused step unscales float16 gradients itself, which would be too late for clipping.
        scaled = getattr(self.trainer.precision_plugin, "scaler", None) is not None
        return build_optimiser(self.optimiser, groups, fused=not scaled)

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: Any = None
    ) -> None:
        # Lightning refuses to clip for a fused optimiser under any mixed precision, even without a scaler.
        if gradient_clip_val:
            clip = nn.utils.clip_grad_value_ if gradient_clip_algorithm == "value" else nn.utils.clip_grad_norm_
            clip(self.parameters(), gradient_clip_val)

    def validation_step(self, samples: Samples) -> None:
        answers = self.backbone.answer(self.backbone(samples.questions, samples.images))
        self._answered.update(zip(samples.rows.tolist(), answers, strict=True))

    def on_validation_epoch_end(self) -> None:
        parts: list[Any] = [self._answered]
        if self.trainer.world_size > 1:
            parts *= self.trainer.world_size
            distributed.all_gather_object(parts, self._answered)
        by_row = {row: answer for part in parts for row, answer in part.items()}
        self.answers, self._answered = [by_row[row] for row in range(len(by_row))], {}

    def test_step(self, samples: Samples) -> None:
        self.validation_step(samples)

    def on_test_epoch_end(self) -> None:
        self.on_validation_epoch_end()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # Lightning's loop state counts passes, which depend on the devices; `global_step` does not.
        del checkpoint["loops"]
        checkpoint[SECTION] = {
            "format_version": FORMAT_VERSION,
            "task_step": self.task_steps_done,
            "backbone": self.backbone.settings.model_dump(),
            "blueprint": self.backbone.blueprint.model_dump(),
            "answers_digest": answers_digest(self.backbone.blueprint.answers),
            "features": self.features,
            "averaged_weights": self.averaged_weights,
            **self.origin,
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Put Lightning's counters at the saved step; the DataModule serves what follows it."""
        self.task_steps_done = checkpoint[SECTION]["task_step"]
        self.averaged_weights = checkpoint[SECTION]["averaged_weights"]
        if self.schedule is not None:
            loop, position = self.trainer.fit_loop, checkpoint["global_step"]
            loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.total.completed = position
            epochs: Any = loop.epoch_progress.current
            epochs.ready = epochs.started = epochs.processed = epochs.completed = self.schedule.stretch_of(position)
