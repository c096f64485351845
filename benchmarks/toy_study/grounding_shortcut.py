"""Does a trained run need the image to solve concept grounding? Prints the loss with its own images and with others.

Usage: python benchmarks/toy_study/grounding_shortcut.py RUN...
"""

import sys
from pathlib import Path

import torch

from compvqa.datamodules import Loader, Regions
from compvqa.evaluating import restored_backbone
from compvqa.evaluation.reports.text_tables import text_table
from compvqa.lightning_modules import VqaModule
from compvqa.lightning_modules.checkpoint_format import read_checkpoint
from compvqa.preparation import checked_corpus, mine, plan_training
from compvqa.run.folder import RunFolder

STEPS, ROWS_PER_TARGET = 20, 4


@torch.no_grad()
def losses(run: RunFolder) -> list[float]:
    experiment, checkpoint = run.experiment(), read_checkpoint(run.last)
    prepared, backbone = mine(experiment, checked_corpus(experiment)), restored_backbone(checkpoint)
    schedule = plan_training(experiment, prepared, backbone)
    module = VqaModule(backbone, {}, experiment.config.optimiser, schedule)
    for regulariser in experiment.regularisers:
        module.attach(regulariser)
    module.eval().load_state_dict(checkpoint["state_dict"])
    load, grounding = Loader(prepared.corpus, "train", backbone.tokeniser), module.regularisers["grounding"]

    def loss(position: int, shift: int) -> torch.Tensor:
        drawn = schedule.auxiliary_draws["grounding"](schedule.plan.step(position), load)
        drawn = drawn._replace(images=Regions(*(part.roll(shift, 0) for part in drawn.images)))
        return grounding.losses(backbone, module.heads["grounding"], drawn, None)["nce"].value

    return [float(sum(loss(position, shift) for position in range(STEPS)) / STEPS) for shift in (0, ROWS_PER_TARGET)]


if __name__ == "__main__":
    rows = [[path, *losses(RunFolder(Path(path)))] for path in sys.argv[1:]]
    print(text_table([["run", "own images", "other images"], *rows]))
