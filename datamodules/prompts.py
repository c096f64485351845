"""Tokenises questions and answers as they stand in a language model's prompt."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import tokenizers
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from compvqa.datamodules.batches import NO_TOKEN, Targets, TextTargets, Tokens
from compvqa.datamodules.tokeniser import Tokeniser


@dataclass(frozen=True)
class Frame:
    """The text around a question, which decides how its first and last characters are split into tokens.

    Attributes:
        margins: how many characters of `before` and of `after` count as the question's own.
    """

    before: str
    after: str
    margins: tuple[int, int]

    def tokens(self, encoder: tokenizers.Tokenizer, text: str) -> list[tuple[int, int, int]]:
        """The question's tokens: each one's id, and its characters in `text`."""
        found = encoder.encode(self.before + text + self.after, add_special_tokens=False)
        spans = [(start - len(self.before), end - len(self.before)) for start, end in found.offsets]
        return [
            (token, min(max(start, 0), len(text)), min(max(end, 0), len(text)))
            for token, (start, end) in zip(found.ids, spans, strict=True)
            if end > -self.margins[0] and start < len(text) + self.margins[1]
        ]


@dataclass(frozen=True)
class Reply:
    """How an answer goes on from the prompt."""

    context: str  # the end of the prompt
    lead: str  # what stands between that and the answer, such as a space
    end_id: int
    max_tokens: int  # counting the end token


class PromptTokeniser(Tokeniser):
    """For a model that writes its answer. The fixed parts of its prompt are left to the backbone."""

    def __init__(
        self, definition: str, max_tokens: int, pad: str, mask: str, frame: Frame, reply: Reply, capacity: int = 0
    ) -> None:
        super().__init__(definition, max_tokens, pad, mask, capacity)
        self._frame, self._reply = frame, reply
        self._context_length = len(self.text_ids(reply.context))

    @property
    def longest_row(self) -> int:
        """A margin's character may be a token, and so may a split word's part."""
        return self.max_tokens + sum(self._frame.margins) + 2

    def limit_answers(self, tokens: int) -> None:
        self._reply = replace(self._reply, max_tokens=tokens)

    def __call__(self, texts: Sequence[str]) -> Tokens:
        kept = (text[: self.kept_characters(text)] if self.length(text) > self.max_tokens else text for text in texts)
        rows = [torch.tensor(self._frame.tokens(self._tokenizer, text), dtype=torch.long).view(-1, 3) for text in kept]
        table = pad_sequence([row[: self.longest_row] for row in rows], batch_first=True, padding_value=-1)
        mask = table[..., 0] >= 0
        return Tokens(table[..., 0].masked_fill(~mask, self.pad_id), mask, table[..., 1:].clamp(min=0))

    def answer_ids(self, answer: str) -> list[int]:
        """Without the end token, and uncut."""
        return self.text_ids(self._reply.context + self._reply.lead + answer)[self._context_length :]

    def targets(self, scores: Tensor, answers: Sequence[Sequence[str]], values: Sequence[Sequence[float]]) -> Targets:
        reply = self._reply
        spelt = [[[*self.answer_ids(each), reply.end_id][: reply.max_tokens] for each in row] for row in answers]
        longest = max((len(each) for row in spelt for each in row), default=1)
        ids = torch.full((len(spelt), max(1, *map(len, spelt)), longest), NO_TOKEN)
        weights = torch.zeros(ids.shape[:2])
        for row, (sequences, shares) in enumerate(zip(spelt, values, strict=True)):
            for place, (sequence, share) in enumerate(zip(sequences, shares, strict=True)):
                ids[row, place, : len(sequence)] = torch.tensor(sequence)
                weights[row, place] = share / (sum(shares) or 1)
        return TextTargets(scores, ids, weights)  # type: ignore[return-value]
