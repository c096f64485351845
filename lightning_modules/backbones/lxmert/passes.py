"""LXMERT's network on transformers' modules, cut between its unimodal and its cross layers."""

from typing import Any

import torch
from torch import Tensor

from compvqa.datamodules.batches import Regions, Tokens
from compvqa.lightning_modules.backbones.common.answer_heads import start_at_the_prior
from compvqa.lightning_modules.backbones.common.two_streams import cross, encode_regions, encode_words, prepare_encoder
from compvqa.lightning_modules.passes import ClassifierPasses, Encoding, Fused


class LxmertPasses(ClassifierPasses):
    """Parameters keep the names of `LxmertForQuestionAnswering`, under `model`."""

    def build_network(self, answers: int, feature_width: int, dropout: float, **architecture: Any) -> None:
        """With random weights. `architecture` holds fields of `LxmertConfig`."""
        from transformers import LxmertConfig, LxmertForQuestionAnswering

        config = LxmertConfig(
            **architecture,
            num_qa_labels=answers,
            visual_feat_dim=feature_width,
            hidden_dropout_prob=dropout,
            attention_probs_dropout_prob=dropout,
        )
        self.model: Any = LxmertForQuestionAnswering(config)
        self.width = config.hidden_size
        start_at_the_prior(self.model.answer_head.logit_fc[-1])
        prepare_encoder(self.model.lxmert.encoder)

    def encode_question(self, tokens: Tokens) -> Encoding:
        embedded = self.model.lxmert.embeddings(tokens.ids, torch.zeros_like(tokens.ids))
        return encode_words(self.model.lxmert.encoder, embedded, tokens.mask, self.run_layer)

    def encode_image(self, regions: Regions) -> Encoding:
        return encode_regions(self.model.lxmert.encoder, regions, self.run_layer)

    def fuse(self, question: Encoding, image: Encoding) -> Fused:
        words, regions = cross(self.model.lxmert.encoder, question, image, self.run_layer)
        return Fused(words, regions, self.model.lxmert.pooler(words))

    def logits(self, fused: Fused) -> Tensor:
        return self.model.answer_head(fused.summary)
