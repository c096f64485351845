"""The interface that every mining step offers."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from compvqa.sources.cache import Artefact
from compvqa.sources.corpus import Corpus
from compvqa.sources.settings import Settings


class MiningSettings(Settings):
    type: str = ""  # a built-in name or an import path; by default the step's key in the YAML


@dataclass(frozen=True)
class Mine:
    """What a step works from: the corpus, the artefacts of the steps that it needs, and a torch device."""

    corpus: Corpus
    mined: Mapping[str, Artefact] = field(default_factory=dict)
    device: str = "cpu"


class MiningStep(ABC):
    settings_type: ClassVar[type[MiningSettings]] = MiningSettings

    def __init__(self, settings: Any = None) -> None:
        self.settings = settings or self.settings_type()

    def needs(self) -> tuple[str, ...]:
        """Other keys under `mining` that must be built first."""
        return ()

    def reads_photos(self) -> bool:
        return False

    def fetch(self, root: Path) -> None:  # noqa: B027
        """Download the models that `build` will load."""

    def check(self, corpus: Corpus) -> None:  # noqa: B027
        """Fail now on a missing input, and not after hours of an earlier step."""

    @abstractmethod
    def build(self, mine: Mine) -> Artefact:
        """Return the artefact, through `build_once`. Its report's `summary` is shown to the user."""
