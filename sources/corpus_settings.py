"""The settings that say which data an experiment reads."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveInt, model_validator

from compvqa.sources.answers import AnswerSettings
from compvqa.sources.features import FeatureSettings
from compvqa.sources.holdout import HoldOutRule
from compvqa.sources.settings import Settings, Text
from compvqa.sources.toy.scenes import ToySettings
from compvqa.sources.vqa_text import Rule


class GroundingSettings(Settings):
    boxes: dict[str, Text] = {}  # per split: scene graphs or COCO instances, in place of the official names
    k: list[PositiveInt] = [1, 5]
    max_cases: NonNegativeInt = 2000  # 0 turns grounding recall off


class CorpusSettings(Settings):
    name: Literal["gqa", "vqa2"]
    root: Text | None = None  # default: data/<name>
    toy: ToySettings | None = None  # generate the toy world, in this data set's formats, and read that
    train: str = "train"
    evaluate: list[str] = ["val"]
    sps: list[str] = []  # substitution pairs to score, such as `word`
    files: dict[str, list[Text]] = {}  # per split, in place of the official names
    visual_genome: bool = False  # also train on MCAN's Visual Genome questions
    holdout: str | None = None  # SKILL:CONCEPT+CONCEPT, or CONCEPT
    concept_groups: dict[str, list[str]] = {}  # beside the paper's four
    author_labels: bool = False  # read the skills paper's sc and scr files, whose labels decide the hold-out
    vqa_rule: Rule | None = None  # default: legacy with the authors' labels, else official
    answers: AnswerSettings = AnswerSettings()
    features: FeatureSettings = FeatureSettings()
    grounding: GroundingSettings = GroundingSettings()

    @model_validator(mode="after")
    def _consistent(self) -> "CorpusSettings":
        if self.toy and self.root:
            raise ValueError("the toy world and data.root exclude each other; for real data use preset=tiny")
        if not self.evaluation_splits:
            raise ValueError("data.evaluate names no split")
        if self.name != "vqa2" and (self.visual_genome or self.author_labels):
            raise ValueError("visual_genome and author_labels are for VQA v2")
        if self.author_labels and self.scoring_rule != "legacy":
            raise ValueError("the authors' split is scored with vqa_rule=legacy, as their code does")
        if any(kind.startswith("visual") for kind in self.sps):
            raise ValueError("redrawn photos have no features here, and the originals' would give a false consistency")
        _ = self.holdout_rule
        return self

    @property
    def evaluation_splits(self) -> list[str]:
        sides = [f"sps_{kind}_{side}" for kind in self.sps for side in "ab"]
        return list(dict.fromkeys(self.evaluate + sides))

    @property
    def scoring_rule(self) -> Rule:
        return self.vqa_rule or ("legacy" if self.author_labels else "official")

    @property
    def holdout_rule(self) -> HoldOutRule | None:
        return HoldOutRule.parse(self.holdout, self.concept_groups, self.author_labels) if self.holdout else None
