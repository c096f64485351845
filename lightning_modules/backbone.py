"""The surface that every backbone offers. B rows, L tokens, R regions, d state width, A answers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from compvqa.datamodules import Regions, Targets, Tokeniser, Tokens
from compvqa.sources.corpus import Corpus
from compvqa.sources.errors import UserError
from compvqa.sources.pixels import PixelGrid
from compvqa.sources.settings import Settings, Text


@dataclass(frozen=True)
class Encoding:
    """One modality before fusion."""

    states: Tensor  # [B, L or R, d]
    mask: Tensor  # [B, L or R], True on real positions
    extras: Mapping[str, Tensor] = field(default_factory=dict)  # each [B, ...], such as a sentence vector

    def __getitem__(self, rows: Tensor | slice) -> "Encoding":
        return Encoding(self.states[rows], self.mask[rows], {name: x[rows] for name, x in self.extras.items()})

    def detach(self) -> "Encoding":
        return Encoding(self.states.detach(), self.mask, {name: x.detach() for name, x in self.extras.items()})

    def to(self, dtype: torch.dtype) -> "Encoding":
        return Encoding(self.states.to(dtype), self.mask, {name: x.to(dtype) for name, x in self.extras.items()})

    @staticmethod
    def concatenate(parts: Sequence["Encoding"]) -> "Encoding":
        """Stack the rows, padding to the longest part."""
        length = max(part.mask.shape[1] for part in parts)
        gaps = [(part, length - part.mask.shape[1]) for part in parts]
        states = [F.pad(part.states, (0, 0, 0, gap)) if gap else part.states for part, gap in gaps]
        masks = [F.pad(part.mask, (0, gap)) if gap else part.mask for part, gap in gaps]
        extras = {name: torch.cat([part.extras[name] for part in parts]) for name in parts[0].extras}
        return Encoding(torch.cat(states), torch.cat(masks), extras)


@dataclass(frozen=True)
class Fused:
    words: Tensor  # [B, L, d], position for position with the question's tokens
    regions: Tensor  # [B, R, d], from the last layer that trains them
    summary: Tensor  # [B, d]
    extras: Mapping[str, Tensor] = field(default_factory=dict)  # what else the head reads, such as a decoder's mask


class Pretrained(Settings):
    """Published weights, and the facts that a result from them depends on."""

    weights: Text  # a hub name, a folder, a file or a URL
    answers: Text | None = None  # path or URL of the list that orders their answer head
    extractor: Text | None = None  # the features that they were trained on
    colour_order: str | None = None
    seen: list[str] = []  # splits in their training data, as in `gqa/val`


class BackboneSettings(Settings):
    type: str  # a built-in name or an import path
    pretrained: Pretrained | None = None
    pixels: PixelGrid | None = None  # a model that reads photos gets their patches as its regions
    activation_checkpointing: bool = False  # recompute each layer in the backward pass, to save memory
    compile: bool = False  # train through torch.compile


class Blueprint(Settings):
    """What, beside its settings, rebuilds a backbone from a checkpoint without data or network."""

    answers: list[str]
    feature_width: int
    tokeniser: str  # as `tokenizers` JSON
    architecture: dict[str, Any] = {}


class Backbone(nn.Module, ABC):
    """Subclasses take `(settings, blueprint)`, start from random weights, and set `tokeniser` and `width`."""

    settings_type: ClassVar[type[BackboneSettings]] = BackboneSettings
    lacks_word_states: ClassVar[str | None] = None  # if `Fused.words` cannot depend on the image, the reason
    tokeniser: Tokeniser
    width: int

    def __init__(self, settings: BackboneSettings, blueprint: Blueprint) -> None:
        super().__init__()
        self.settings, self.blueprint = settings, blueprint

    @classmethod
    @abstractmethod
    def design(cls, settings: Any, corpus: Corpus) -> Blueprint:
        """Fit the architecture and vocabulary to the data."""

    @classmethod
    def fetch(cls, settings: Any, root: Path) -> None:
        """Download what `design` and `initialise` will read, so that they need no network."""

    def initialise(self, corpus: Corpus) -> None:
        """Load whatever a new run starts from."""

    def look_up_words(self, texts: Iterable[str], root: Path) -> None:
        """Called with all text that the model is about to read, for backbones that can learn words without training."""

    @abstractmethod
    def encode_question(self, tokens: Tokens) -> Encoding: ...

    @abstractmethod
    def encode_image(self, regions: Regions) -> Encoding: ...

    @abstractmethod
    def fuse(self, question: Encoding, image: Encoding) -> Fused: ...

    @abstractmethod
    def task_loss(self, fused: Fused, targets: Targets) -> Tensor:
        """[B], one loss per row."""

    @abstractmethod
    def answer(self, fused: Fused) -> list[str]: ...

    def forward(self, tokens: Tokens, regions: Regions) -> Fused:
        return self.fuse(self.encode_question(tokens), self.encode_image(regions))

    def compile_passes(self) -> None:
        """With dynamic shapes, since lengths and the number of distinct supports change with every batch."""
        for name in ("encode_question", "encode_image", "fuse"):
            setattr(self, name, torch.compile(getattr(self, name), dynamic=True))

    def run_layer(self, layer: Callable[..., Any], *inputs: Any) -> Any:
        """`layer(*inputs)`, under activation checkpointing if that is set."""
        if self.settings.activation_checkpointing and torch.is_grad_enabled():
            return checkpoint(layer, *inputs, use_reentrant=False)
        return layer(*inputs)

    def parameter_groups(self) -> list[dict[str, Any]]:
        """Optimiser groups. `lr_scale` multiplies the scheduled rate; `weight_decay` replaces the setting."""
        return [{"params": [parameter for parameter in self.parameters() if parameter.requires_grad]}]


class ClassifierBackbone(Backbone):
    """Picks from the answer list, trained with sigmoid BCE summed over answers."""

    @abstractmethod
    def logits(self, fused: Fused) -> Tensor:
        """[B, A]"""

    def task_loss(self, fused: Fused, targets: Targets) -> Tensor:
        logits = self.logits(fused).float()
        return F.binary_cross_entropy_with_logits(logits, targets.scores.float(), reduction="none").sum(dim=1)

    def answer(self, fused: Fused) -> list[str]:
        logits = self.logits(fused)
        if logits.isnan().any():  # argmax would still name an answer
            raise UserError("The model's logits are NaN, so it has no answers. Try trainer.precision=32-true.")
        return [self.blueprint.answers[index] for index in logits.argmax(dim=1).tolist()]
