"""The interface of a model that is asked without training. In a config it stands where a backbone does."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

from compvqa.lightning_modules.backbone import Backbone, BackboneSettings
from compvqa.sources.corpus import Corpus


class ZeroShotModel(ABC):
    """A model that is asked without training. It is given the photos' files, so its settings must have `pixels`.

    Attributes:
        settings: the values of its settings.
    """

    settings_type: ClassVar[type[BackboneSettings]]  # the class of its settings, which are the keys under `backbone`
    lacks_word_states = "it is only asked, never trained"  # why no regulariser can read its word states

    def __init__(self, settings: Any, device: str = "cpu") -> None:
        self.settings, self._device = settings, device

    @classmethod  # noqa: B027
    def fetch(cls, settings: Any, root: Path) -> None:
        """Download what `replies` will load."""

    @classmethod
    def without_data(cls, settings: Any) -> Backbone | None:
        """The same model as a backbone, if there is one. `compvqa.load` needs it."""
        return None

    def prepare(self, corpus: Corpus) -> None:  # noqa: B027
        """Called once with the data that it is about to be asked, to make room for its texts or refuse them."""

    @abstractmethod
    def replies(self, questions: Sequence[str], photos: Sequence[Path]) -> list[str]:
        """One reply per question, as free text, which is shortened to an answer before it is scored."""

    def facts(self) -> dict[str, Any]:
        """What every split's result states beside its scores."""
        return {}

    def caveats(self) -> list[str]:
        """What a reader of its results must know."""
        return []
