"""The LightningModule, and the surfaces that backbones and regularisers implement."""

from compvqa.lightning_modules.backbone import (
    Backbone,
    BackboneSettings,
    Blueprint,
    ClassifierBackbone,
    Encoding,
    Fused,
)
from compvqa.lightning_modules.regulariser import Regulariser, RegulariserSettings, TaskPass, Term
from compvqa.lightning_modules.vqa_module import VqaModule

__all__ = [
    "Backbone",
    "BackboneSettings",
    "Blueprint",
    "ClassifierBackbone",
    "Encoding",
    "Fused",
    "Regulariser",
    "RegulariserSettings",
    "TaskPass",
    "Term",
    "VqaModule",
]
