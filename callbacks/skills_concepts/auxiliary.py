"""What the skills paper's objectives share: they act on auxiliary steps, and on unlabelled questions too."""

from typing import Any

from pydantic import NonNegativeFloat
from torch import Tensor, nn

from compvqa.lightning_modules import Backbone, Regulariser, RegulariserSettings


class AuxiliaryLossSettings(RegulariserSettings):
    # The weight of this loss; 0 turns the regulariser off. The default is 1/64 because the task loss here is a mean,
    # whereas the skills paper's code sums it over a batch of 64.
    weight: NonNegativeFloat = 1 / 64


class ReferenceLossSettings(AuxiliaryLossSettings):
    shuffled: bool = False  # a control: every target gets the references of a random other target


def word_states(backbone: Backbone, drawn: Any, heads: nn.Module) -> Tensor:
    """[B, L, d] for the `questions` and `images` of `drawn`, in the heads' type: published weights may have another."""
    return backbone(drawn.questions, drawn.images).words.to(next(heads.parameters()).dtype)


class AuxiliaryRegulariser(Regulariser):
    auxiliary = reads_word_states = True
    settings: AuxiliaryLossSettings

    @property
    def active(self) -> bool:
        """False at weight 0, so that no step is planned: even a zero gradient moves weights under Adam."""
        return self.settings.weight > 0
