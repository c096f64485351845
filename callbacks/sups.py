"""SUPS: train on each sample's reconstruction from its support sets. See docs/sups.md."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import cached_property
from typing import Any, Literal, cast

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from compvqa.callbacks.sups_bank import Bank
from compvqa.callbacks.sups_draws import Pool, SupportDraws
from compvqa.callbacks.sups_math import contrastive_loss, cosine, reconstruct, reconstruct_aligned
from compvqa.datamodules import Draws, Regions, Targets
from compvqa.lightning_modules import Backbone, Encoding, Regulariser, RegulariserSettings, TaskPass, Term
from compvqa.sources.cache import Artefact
from compvqa.sources.corpus import Corpus
from compvqa.sources.errors import UserError


class SupsSettings(RegulariserSettings):
    variant: Literal["sups", "da", "osb"] = "sups"  # the method, or one of the controls of Table 4
    modality: Literal["both", "question", "image"] = "both"
    k_q: PositiveInt = 10
    k_v: PositiveInt = 10
    lambda_q: NonNegativeFloat = 0.5
    lambda_v: NonNegativeFloat = 0.5
    lambda_c: NonNegativeFloat = 1.0
    alignment: Literal["position", "token"] = "position"
    shuffled: bool = False  # a control: every row gets the support set of a random other
    # Cheaper methods than the paper's: no gradient through supports; or that, and image supports from a bank.
    shortcut: Literal["none", "frozen", "bank"] = "none"
    bank_size: PositiveInt = 80_000  # images; GQA trains on about 72,000


class Sups(Regulariser):
    """Adds lambda_q loss(Q_r, V) + lambda_v loss(Q, V_r) + lambda_c L_c to the task loss (equations 6, 8).

    `da` puts one support in place of each reconstruction and has no L_c. `osb` reconstructs from other
    rows of the batch.
    """

    settings_type = SupsSettings
    settings: SupsSettings

    def mining_steps(self) -> tuple[str, ...]:
        return () if self.settings.variant == "osb" else tuple(f"{name}_supports" for name in self._counts())

    def draws(self, corpus: Corpus, mined: Mapping[str, Artefact], backbone: Backbone) -> Draws:
        counts, batch_size = self._counts(), getattr(corpus.settings, "batch_size", None)
        sets = {name: mined[name] for name in self.mining_steps()}
        for modality, count in counts.items():
            if (artefact := sets.get(f"{modality}_supports")) is not None:
                limit, holder = artefact.array("supports").shape[1], f"a set of {modality} supports holds"
            else:
                limit, holder = batch_size - 1 if batch_size else count, "the other rows of a batch number"
            if count > limit:
                key = f"regularisers.{self.name}.{'k_q' if modality == 'question' else 'k_v'}"
                raise UserError(f"{key} is {count}, but {holder} {limit}.")
        if batch_size == 1 and self.settings.variant != "da":
            raise UserError("SUPS takes its negatives from the batch, so data.batch_size must be at least 2.")
        return SupportDraws(
            self.name,
            counts.get("question", 0),
            counts.get("image", 0),
            sets.get("question_supports"),
            sets.get("image_supports"),
            negatives=self.settings.variant != "da",
            shuffled=self.settings.shuffled,
        )

    def losses(self, backbone: Backbone, heads: None, drawn: dict[str, Pool], task: TaskPass | None) -> dict[str, Term]:
        assert task is not None
        originals = {"question": task.question, "image": task.image}
        substitutes, positives, negatives = {}, [], []
        for modality, draw in drawn.items():
            pool = self._pool(backbone, modality, originals[modality], draw)
            if draw.negatives is None:
                substitutes[modality] = self._as_supports(pool)[draw.supports[:, 0]]
            else:
                substitutes[modality], positive, negative = self._reconstruct(pool, draw.supports, draw.negatives)
                positives.append(positive)
                negatives.append(negative)

        # (Q_r, V) and (Q, V_r) share one pass through the fusion layers.
        pairs = [{**originals, modality: substitute} for modality, substitute in substitutes.items()]
        questions, images = (Encoding.concatenate([pair[side] for pair in pairs]) for side in originals)
        targets = Targets(*(torch.cat([part] * len(pairs)) for part in task.targets))
        task_losses = backbone.task_loss(backbone.fuse(questions, images), targets).view(len(pairs), -1)
        weights = {"question": self.settings.lambda_q, "image": self.settings.lambda_v}
        terms = {name: Term(rows.mean(), weights[name]) for name, rows in zip(drawn, task_losses, strict=True)}
        if positives:
            terms["contrastive"] = Term(contrastive_loss(positives, negatives).mean(), self.settings.lambda_c)
        return terms

    def caveats(self) -> list[str]:
        shortcut = self.settings.shortcut
        return [f"SUPS with shortcut={shortcut} is a cheaper method, not the paper's."] * (shortcut != "none")

    @cached_property
    def _bank(self) -> Bank:
        return Bank(self.settings.bank_size)

    def _pool(self, backbone: Backbone, modality: str, own: Encoding, draw: Pool) -> Encoding:
        """The pass's own rows, then its other supports and negatives."""
        encode: Callable[[Any], Encoding] = backbone.encode_image if modality == "image" else backbone.encode_question
        rows, banked = len(own.mask), modality == "image" and self.settings.shortcut == "bank"
        if banked:
            self._bank.put(draw.images[:rows], own)
        if draw.others is None:
            return own
        with nullcontext() if self.settings.shortcut == "none" else torch.no_grad():
            others = (
                self._bank.encodings(draw.images[rows:], cast(Regions, draw.others), encode)
                if banked
                else encode(draw.others)
            )
        return Encoding.concatenate([own, others.to(own.states.dtype)])

    def _as_supports(self, pool: Encoding) -> Encoding:
        """Under a shortcut the pass's own rows are cut off too, or the gradient would depend on the ranks."""
        return pool if self.settings.shortcut == "none" else pool.detach()

    def _counts(self) -> dict[str, int]:
        counts = {"question": self.settings.k_q, "image": self.settings.k_v}
        return {
            modality: 1 if self.settings.variant == "da" else count
            for modality, count in counts.items()
            if self.settings.modality in (modality, "both")
        }

    def _reconstruct(self, pool: Encoding, supports: Tensor, negatives: Tensor) -> tuple[Encoding, Tensor, Tensor]:
        """The reconstruction of the pool's first B rows, and their cosines with it and with the negatives."""
        method = reconstruct if self.settings.alignment == "position" else reconstruct_aligned
        precise = torch.promote_types(pool.states.dtype, torch.float32)  # bfloat16 cannot rank close cosines
        with torch.autocast(pool.states.device.type, enabled=False):
            exact = pool.to(precise)
            original, exact = exact[: len(supports)], self._as_supports(exact)
            rebuilt = method(original, exact, supports)
            return (
                rebuilt.to(pool.states.dtype),
                cosine(original, rebuilt),
                cosine(original, exact[negatives]),
            )
