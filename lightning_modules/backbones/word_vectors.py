"""What the models that are trained from scratch share: whole words, with embeddings that start from GloVe."""

import math
from collections.abc import Iterable
from itertools import compress
from pathlib import Path

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from compvqa.datamodules import Tokeniser
from compvqa.datamodules.tokeniser import word_level_definition
from compvqa.lightning_modules.backbone import BackboneSettings, Blueprint, ClassifierBackbone
from compvqa.sources.corpus import Corpus
from compvqa.sources.errors import UserError
from compvqa.sources.files import locate, read_lines
from compvqa.sources.glove import glove_file, glove_vectors
from compvqa.sources.progress import notice
from compvqa.sources.settings import Text


class WordSettings(BackboneSettings):
    pretrained: None = None
    pixels: None = None
    glove: Text | None = "https://nlp.stanford.edu/data/glove.840B.300d.zip"  # None: random word vectors
    extra_words: Text | None = None  # a text file of words to know beside those of the questions
    word_width: PositiveInt = 300
    max_tokens: PositiveInt = 14


class WordBackbone(ClassifierBackbone):
    settings: WordSettings
    looked_up: Tensor  # fixed GloVe vectors of words from outside the training questions

    def __init__(self, settings: WordSettings, blueprint: Blueprint) -> None:
        super().__init__(settings, blueprint)
        self.tokeniser = Tokeniser(blueprint.tokeniser, settings.max_tokens)
        self.embedding = nn.Embedding(len(self.tokeniser), settings.word_width, self.tokeniser.pad_id)
        self.register_buffer("looked_up", torch.zeros(0, settings.word_width), persistent=False)

    @classmethod
    def design(cls, settings: WordSettings, corpus: Corpus) -> Blueprint:
        """Only the training questions' words get trained embeddings, so evaluation sets cannot change the model."""
        texts = corpus.tables.get(corpus.settings.train, next(iter(corpus.tables.values()))).distinct_texts()[0]
        if settings.extra_words:
            lines = read_lines(locate(settings.extra_words, corpus.root, "backbone.extra_words"))
            texts += [line for line in lines if not line.startswith("[")]
        definition = word_level_definition(texts)
        return Blueprint(answers=corpus.answers, feature_width=corpus.store.width, tokeniser=definition)

    @classmethod
    def fetch(cls, settings: WordSettings, root: Path) -> None:
        if settings.glove:
            glove_file(settings.glove, root)

    @torch.no_grad()
    def initialise(self, corpus: Corpus) -> None:
        if self.settings.glove is None:
            return
        vocabulary, width = self.tokeniser.vocabulary(), self.settings.word_width
        words = sorted(vocabulary, key=vocabulary.__getitem__)
        vectors, found = map(
            torch.from_numpy, glove_vectors(glove_file(self.settings.glove, corpus.root), words, width)
        )
        if not found.any():
            raise UserError(f"{self.settings.glove} has none of the questions' words. Is it a GloVe text file?")
        self.embedding.weight /= math.sqrt(width)  # the released scale for MASK; other unknown words share it
        self.embedding.weight[found] = vectors[found]
        notice(f"{int(found.sum())} of {len(words)} words start from GloVe.")

    def look_up_words(self, texts: Iterable[str], root: Path) -> None:
        if self.settings.glove and (words := self.tokeniser.new_words(texts)):
            vectors, found = glove_vectors(glove_file(self.settings.glove, root), words, self.settings.word_width)
            self.tokeniser.extend(list(compress(words, found)))
            self.looked_up = torch.cat([self.looked_up, torch.from_numpy(vectors[found]).to(self.looked_up)])

    def embed_words(self, ids: Tensor) -> Tensor:
        """[B, L] to [B, L, word_width]."""
        trained = len(self.tokeniser)
        vectors = self.embedding(ids.masked_fill(ids >= trained, self.tokeniser.pad_id))
        if not len(self.looked_up):
            return vectors
        return torch.where((ids >= trained)[..., None], self.looked_up[(ids - trained).clamp(min=0)], vectors)


def read_both_ways(rnn: nn.RNNBase, vectors: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """A bidirectional RNN's states [B, L, d], and its two final states side by side [B, d]. Padding is not read."""
    lengths = mask.sum(dim=1).clamp(min=1).cpu()
    # cuDNN runs an RNN in float16 under any autocast, which overflows where bfloat16 was asked for.
    with torch.autocast(vectors.device.type, enabled=False):
        precise = vectors.to(next(rnn.parameters()).dtype)
        states, last = rnn(pack_padded_sequence(precise, lengths, batch_first=True, enforce_sorted=False))
    hidden = last[0] if isinstance(last, tuple) else last
    return pad_packed_sequence(states, batch_first=True, total_length=mask.shape[1])[0], torch.cat(list(hidden), dim=1)
