"""Base, the skills paper's transformer (Appendix D): words reach the image only through CLS."""

import math
from collections.abc import Iterable
from itertools import compress
from pathlib import Path

import torch
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from compvqa.datamodules import Regions, Tokeniser, Tokens
from compvqa.datamodules.tokeniser import word_level_definition
from compvqa.lightning_modules.backbone import BackboneSettings, Blueprint, ClassifierBackbone, Encoding, Fused
from compvqa.lightning_modules.backbones.answer_heads import start_at_the_prior
from compvqa.sources.corpus import Corpus
from compvqa.sources.errors import UserError
from compvqa.sources.files import locate, read_lines
from compvqa.sources.glove import glove_file, glove_vectors
from compvqa.sources.progress import notice
from compvqa.sources.settings import Text


class BaseSettings(BackboneSettings):
    type: str = "base"
    pretrained: None = None
    glove: Text | None = "https://nlp.stanford.edu/data/glove.840B.300d.zip"  # None: random word vectors
    extra_words: Text | None = None  # a text file of words to know beside those of the questions
    word_width: PositiveInt = 300
    width: PositiveInt = 512
    heads: PositiveInt = 8
    feed_forward: PositiveInt = 2048
    layers: int = Field(6, ge=2)  # with one, no word's state would depend on the image
    max_tokens: PositiveInt = 14
    dropout: float = Field(0.1, ge=0, lt=1)

    @model_validator(mode="after")
    def _width_divides(self) -> "BaseSettings":
        if self.width % self.heads or self.width % 2:
            raise ValueError("width must be even, and a multiple of heads")
        return self


class Block(nn.Module):
    """A post-norm transformer layer."""

    def __init__(self, settings: BaseSettings) -> None:
        super().__init__()
        width, self.heads = settings.width, settings.heads
        self.to_qkv, self.merge = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.Linear(width, settings.feed_forward),
            nn.ReLU(),
            nn.Dropout(settings.dropout),
            nn.Linear(settings.feed_forward, width),
        )
        self.attention_norm, self.output_norm = nn.LayerNorm(width, eps=1e-6), nn.LayerNorm(width, eps=1e-6)
        self.dropout = nn.Dropout(settings.dropout)

    def forward(self, states: Tensor, allowed: Tensor) -> Tensor:
        """states [B, S, d]; allowed [B, S, S] is True where the row's position may attend to the column's."""
        q, k, v = self.to_qkv(states).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, allowed[:, None], self.dropout.p if self.training else 0.0)
        states = self.attention_norm(states + self.dropout(self.merge(mixed.transpose(1, 2).flatten(2))))
        return self.output_norm(states + self.dropout(self.feed_forward(states)))


class Base(ClassifierBackbone):
    settings_type = BaseSettings
    settings: BaseSettings
    looked_up: Tensor  # fixed GloVe vectors of words from outside the training questions

    def __init__(self, settings: BaseSettings, blueprint: Blueprint) -> None:
        super().__init__(settings, blueprint)
        self.tokeniser = Tokeniser(blueprint.tokeniser, settings.max_tokens)
        self.width = width = settings.width
        self.embedding = nn.Embedding(len(self.tokeniser), settings.word_width, self.tokeniser.pad_id)
        self.register_buffer("looked_up", torch.zeros(0, settings.word_width), persistent=False)
        self.lstm = nn.LSTM(settings.word_width, width // 2, batch_first=True, bidirectional=True)
        self.region_projection = nn.Linear(blueprint.feature_width, width)
        self.cls = nn.Parameter(torch.randn(width) / math.sqrt(width))
        self.blocks = nn.ModuleList(Block(settings) for _ in range(settings.layers))
        classifier = nn.Linear(width, len(blueprint.answers))
        start_at_the_prior(classifier)
        self.head = nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width, eps=1e-6), classifier)

    @classmethod
    def design(cls, settings: BaseSettings, corpus: Corpus) -> Blueprint:
        """Only the training questions' words get trained embeddings, so evaluation sets cannot change the model."""
        texts = corpus.tables.get(corpus.settings.train, next(iter(corpus.tables.values()))).distinct_texts()[0]
        if settings.extra_words:
            lines = read_lines(locate(settings.extra_words, corpus.root, "backbone.extra_words"))
            texts += [line for line in lines if not line.startswith("[")]
        definition = word_level_definition(texts)
        return Blueprint(answers=corpus.answers, feature_width=corpus.store.width, tokeniser=definition)

    @classmethod
    def fetch(cls, settings: BaseSettings, root: Path) -> None:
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

    def _embed(self, ids: Tensor) -> Tensor:
        trained = len(self.tokeniser)
        vectors = self.embedding(ids.masked_fill(ids >= trained, self.tokeniser.pad_id))
        if not len(self.looked_up):
            return vectors
        return torch.where((ids >= trained)[..., None], self.looked_up[(ids - trained).clamp(min=0)], vectors)

    def encode_question(self, tokens: Tokens) -> Encoding:
        lengths = tokens.mask.sum(dim=1).clamp(min=1).cpu()
        packed = pack_padded_sequence(self._embed(tokens.ids), lengths, batch_first=True, enforce_sorted=False)
        # cuDNN runs an LSTM in float16 under any autocast, which overflows where bfloat16 was asked for.
        with torch.autocast(tokens.ids.device.type, enabled=False):
            states = pad_packed_sequence(self.lstm(packed)[0], batch_first=True, total_length=tokens.ids.shape[1])[0]
        return Encoding(states, tokens.mask)

    def encode_image(self, regions: Regions) -> Encoding:
        return Encoding(self.region_projection(regions.features.to(self.cls.dtype)), regions.mask)

    def fuse(self, question: Encoding, image: Encoding) -> Fused:
        rows, words = question.mask.shape
        states = torch.cat([self.cls.expand(rows, 1, -1), question.states, image.states], dim=1)
        allowed = bottleneck_mask(question.mask, image.mask)
        for block in self.blocks:
            states = block(states, allowed)
        return Fused(states[:, 1 : 1 + words], states[:, 1 + words :], states[:, 0])

    def logits(self, fused: Fused) -> Tensor:
        return self.head(fused.summary)


def bottleneck_mask(words: Tensor, regions: Tensor) -> Tensor:
    """[B, S, S] over [CLS; words; regions]: CLS and regions see all that is real, words see no region."""
    real = torch.cat([words.new_ones(len(words), 1), words, regions], dim=1)
    allowed = real[:, None, :].repeat(1, real.shape[1], 1)
    allowed[:, 1 : 1 + words.shape[1], 1 + words.shape[1] :] = False
    return allowed
