"""The controller and the soft stack of XNM and StackNMN. B rows, D slots, G glimpses, R regions."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from compvqa.lightning_modules.backbone import Encoding
from compvqa.lightning_modules.backbones.common.reasoning import SENTENCE, WordAttention

NO_OP, FIND, TRANSFORM, FILTER, AND, DESCRIBE = MODULES = range(6)


class Controller(nn.Module):
    """Lays out a program from the question alone."""

    def __init__(self, width: int, steps: int, activation: nn.Module) -> None:
        super().__init__()
        self.first_control = nn.Parameter(torch.randn(width) / math.sqrt(width))
        self.per_step = nn.ModuleList(nn.Linear(width, width) for _ in range(steps))
        self.merge = nn.Linear(2 * width, width)
        self.choose = nn.Sequential(nn.Linear(width, width), activation, nn.Linear(width, len(MODULES)))
        self.word_attention = WordAttention(width)

    def forward(self, question: Encoding) -> list[tuple[Tensor, Tensor]]:
        """Per step, the modules' logits [B, 6] and the control [B, d] that is their argument."""
        sentence, program = question.extras[SENTENCE], []
        control = self.first_control.expand_as(sentence)
        for projection in self.per_step:
            query = self.merge(torch.cat([projection(sentence), control], dim=1))
            control = self.word_attention(query, question)
            program.append((self.choose(query), control))
        return program


class Stack(NamedTuple):
    """Attention maps under a soft pointer. Slot 0 means empty, so D slots hold D - 1 maps."""

    maps: Tensor  # [B, D, G, R]
    pointer: Tensor  # [B, D], summing to 1

    @staticmethod
    def empty(regions: Tensor, depth: int, glimpses: int) -> "Stack":
        """For region states [B, R, d], whose type and device it takes."""
        rows, count, _ = regions.shape
        pointer = F.pad(regions.new_ones(rows, 1), (0, depth - 1))
        return Stack(regions.new_zeros(rows, depth, glimpses, count), pointer)

    def top(self) -> Tensor:
        """[B, G, R]"""
        return (self.pointer[..., None, None] * self.maps).sum(dim=1)

    def write(self, attention: Tensor) -> "Stack":
        """Replace the top by [B, G, R]."""
        share = self.pointer[..., None, None]
        return Stack(share * attention[:, None] + (1 - share) * self.maps, self.pointer)

    def push(self, attention: Tensor) -> "Stack":
        """A full stack has its top overwritten."""
        return Stack(self.maps, _shifted_up(self.pointer)).write(attention)

    def pop(self) -> "Stack":
        """An empty stack stays empty."""
        return Stack(self.maps, _shifted_up(self.pointer.flip(1)).flip(1))

    def intersect(self, erase: bool) -> "Stack":
        """Replace the top two maps by their minimum. `erase` zeroes the freed slot, which a soft pointer still sees."""
        upper = self.top()
        rest = (self.write(torch.zeros_like(upper)) if erase else self).pop()
        return rest.write(torch.minimum(rest.top(), upper))

    def valid_modules(self) -> Tensor:
        """[B, 6], True where most of the pointer leaves a module its inputs and room for its output."""
        one_map, two_maps = (self.pointer[:, needed:].sum(dim=1) > 0.5 for needed in (1, 2))
        room = self.pointer[:, :-1].sum(dim=1) > 0.5
        return torch.stack([one_map, room, one_map, one_map, two_maps, one_map], dim=1)

    def run_modules(
        self, weights: Tensor, *, found: Tensor, transformed: Tensor, filtering: Tensor, temperature: float, erase: bool
    ) -> "Stack":
        """Average what the six modules leave by weights [B, 6], and sharpen the pointer.

        `found`, `transformed` and `filtering` are the maps [B, G, R] of Find, of Transform and of Filter's Find.
        """
        outcomes = {
            NO_OP: self,
            FIND: self.push(found),
            TRANSFORM: self.write(transformed),
            FILTER: self.push(filtering).intersect(erase),
            AND: self.intersect(erase),
            DESCRIBE: self,
        }
        maps = torch.stack([outcomes[module].maps for module in MODULES], dim=1)
        pointers = torch.stack([outcomes[module].pointer for module in MODULES], dim=1)
        pointer = (weights[..., None] * pointers).sum(dim=1)
        return Stack((weights[..., None, None, None] * maps).sum(dim=1), (pointer / temperature).softmax(dim=1))


def _shifted_up(pointer: Tensor) -> Tensor:
    """[B, D] moved one slot on; the last slot keeps what it had."""
    return F.pad(pointer[:, :-1], (1, 0)) + F.pad(pointer[:, -1:], (pointer.shape[1] - 1, 0))
