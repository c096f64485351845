"""The interface of a model that is asked without training. In a config it stands where a backbone does."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

from compvqa.lightning_modules.backbone import BackboneSettings


class ZeroShotModel(ABC):
    """It is given the photos' files, so its settings must have `pixels`."""

    settings_type: ClassVar[type[BackboneSettings]]
    lacks_word_states = "it is only asked, never trained"

    def __init__(self, settings: Any, device: str = "cpu") -> None:
        self.settings, self._device = settings, device

    @classmethod  # noqa: B027
    def fetch(cls, settings: Any, root: Path) -> None:
        """Download what `replies` will load."""

    @abstractmethod
    def replies(self, questions: Sequence[str], photos: Sequence[Path]) -> list[str]:
        """Free text, which is shortened to an answer before it is scored."""

    def facts(self) -> dict[str, Any]:
        """What every split's result states beside its scores."""
        return {}

    def caveats(self) -> list[str]:
        """What a reader of its results must know."""
        return []
