"""Batches, the step plan and the DataModule. They only open finished artefacts."""

from compvqa.datamodules.batches import Batch, Regions, Targets, Tokens
from compvqa.datamodules.loading import Draws, Loader
from compvqa.datamodules.plan import Step, StepPlan
from compvqa.datamodules.tokeniser import Tokeniser
from compvqa.datamodules.vqa_datamodule import DataSettings, VqaDataModule

__all__ = [
    "Batch",
    "DataSettings",
    "Draws",
    "Loader",
    "Regions",
    "Step",
    "StepPlan",
    "Targets",
    "Tokeniser",
    "Tokens",
    "VqaDataModule",
]
