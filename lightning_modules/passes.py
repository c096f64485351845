"""A backbone's tensor work, which needs only torch. B rows, L tokens, R regions, d state width, A answers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from compvqa.datamodules.batches import Regions, Samples, Targets, Tokens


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


class Term(NamedTuple):
    """A loss and its weight in the total. It is logged unweighted.

    `value` is a mean over the pass's rows. Passes are equal shares of the global batch, so DDP's
    averaging and Lightning's accumulation make it a sum over the global count.
    """

    value: Tensor
    weight: float = 1.0


@dataclass(frozen=True)
class TaskPass:
    """The backbone's pass over the labelled rows, which a regulariser may build on."""

    question: Encoding
    image: Encoding
    fused: Fused
    targets: Targets


class Passes(nn.Module, ABC):
    width: int

    @abstractmethod
    def encode_question(self, tokens: Tokens) -> Encoding: ...

    @abstractmethod
    def encode_image(self, regions: Regions) -> Encoding: ...

    @abstractmethod
    def fuse(self, question: Encoding, image: Encoding) -> Fused: ...

    @abstractmethod
    def task_loss(self, fused: Fused, targets: Targets) -> Tensor:
        """[B], one loss per row."""

    def forward(self, tokens: Tokens, regions: Regions) -> Fused:
        return self.fuse(self.encode_question(tokens), self.encode_image(regions))

    def compile_passes(self) -> None:
        """With dynamic shapes, since lengths and the number of distinct supports change with every batch."""
        for name in ("encode_question", "encode_image", "fuse"):
            plain = getattr(self, name)
            setattr(self, name, partial(self._by_mode, torch.compile(plain, dynamic=True), plain))

    def _by_mode(self, compiled: Callable[..., Any], plain: Callable[..., Any], *inputs: Any, **named: Any) -> Any:
        """Evaluation stays plain: it would compile twice more, and could differ from that of `compvqa eval`."""
        return (compiled if self.training else plain)(*inputs, **named)

    def run_layer(self, layer: Callable[..., Any], *inputs: Any) -> Any:
        return layer(*inputs)


class ClassifierPasses(Passes):
    """Trained with sigmoid BCE, summed over answers."""

    @abstractmethod
    def logits(self, fused: Fused) -> Tensor:
        """[B, A]"""

    def task_loss(self, fused: Fused, targets: Targets) -> Tensor:
        logits = self.logits(fused).float()
        return F.binary_cross_entropy_with_logits(logits, targets.scores.float(), reduction="none").sum(dim=1)


def task_pass(backbone: Passes, samples: Samples) -> TaskPass:
    assert samples.targets is not None
    question, image = backbone.encode_question(samples.questions), backbone.encode_image(samples.images)
    return TaskPass(question, image, backbone.fuse(question, image), samples.targets)


def total_loss(terms: Mapping[str, Term]) -> Tensor:
    first, *rest = (term.weight * term.value for term in terms.values())
    return sum(rest, first)
