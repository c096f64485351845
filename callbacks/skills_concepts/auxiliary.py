"""What the skills paper's objectives share: they act on auxiliary steps, and on unlabelled questions too."""

from pydantic import NonNegativeFloat

from compvqa.lightning_modules import Regulariser, RegulariserSettings


class AuxiliaryLossSettings(RegulariserSettings):
    # Beside a task loss that is a mean. The released code sums its task loss over a batch of 64.
    weight: NonNegativeFloat = 1 / 64


class ReferenceLossSettings(AuxiliaryLossSettings):
    shuffled: bool = False  # a control: every target gets the references of a random other


class AuxiliaryRegulariser(Regulariser):
    auxiliary = reads_word_states = True
    settings: AuxiliaryLossSettings

    @property
    def active(self) -> bool:
        """Even a zero gradient moves weights under Adam, so a zero weight must plan no step."""
        return self.settings.weight > 0
