"""The settings that say which data an experiment reads."""

from typing import Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from compvqa.sources.datasets.own import ColumnSettings
from compvqa.sources.datasets.toy.scenes import ToySettings
from compvqa.sources.questions.answers import AnswerSettings
from compvqa.sources.questions.holdout import HoldOutRule
from compvqa.sources.questions.vqa_text import Rule
from compvqa.sources.settings import Settings, Text
from compvqa.sources.vision.features import FeatureSettings

PAPER_PAIRS = ("word", "visual_entity", "referent")
REDRAWN_SPLITS = ("sps_visual_entity_a", "sps_visual_entity_b")
SpsCorrect = Literal["above_zero", "full", "soft"]


class GroundingSettings(Settings):
    boxes: dict[str, Text] = {}  # per split: scene graphs or COCO instances, in place of the official names
    k: list[PositiveInt] = [1, 5]
    max_cases: NonNegativeInt = 2000  # 0 turns grounding recall off


class CorpusSettings(Settings):
    name: Literal["gqa", "vqa2", "vqacp2", "table"]
    root: Text | None = None  # default: data/<name>, or for a table the working folder
    toy: ToySettings | None = None  # generate the toy world, in this data set's formats, and read that
    train: str = "train"
    evaluate: list[str] = ["val"]
    set_aside: float = Field(0.0, ge=0, lt=1)  # take this share of the training images out, and call them val
    sps: list[str] | None = None  # substitution pairs to score; None: those of the paper's three that are there
    sps_root: Text | None = None  # where their files are, if not in the root
    sps_correct: SpsCorrect = "above_zero"  # what a soft VQA score must be to count as right in a pair
    redrawn_features: list[Text] = []  # for both sides of the visual-entity pair, from the run's extractor
    ood: bool | None = None  # GQA-OOD; None: if its files are there
    rephrasings: bool = False  # score VQA-Rephrasings, and keep its originals out of checkpoint selection
    columns: ColumnSettings = ColumnSettings()  # of a table
    photo_tables: list[Text] = []  # tables of `id` and embedded `image`, as in lmms-lab's GQA
    files: dict[str, list[Text]] = {}  # per split, in place of the official names
    visual_genome: bool = False  # also train on MCAN's Visual Genome questions
    holdout: str | None = None  # SKILL:CONCEPT+CONCEPT, or CONCEPT
    concept_groups: dict[str, list[str]] = {}  # beside the paper's four
    author_labels: bool = False  # read the skills paper's sc and scr files, whose labels decide the hold-out
    vqa_rule: Rule | None = None  # default: legacy with the authors' labels, else official
    answers: AnswerSettings = AnswerSettings()
    features: FeatureSettings = FeatureSettings()
    grounding: GroundingSettings = GroundingSettings()

    @field_validator("files", mode="before")
    @classmethod
    def _one_file_needs_no_list(cls, files: Any) -> Any:
        return {k: [v] if isinstance(v, str) else v for k, v in files.items()} if isinstance(files, dict) else files

    @field_validator("sps")
    @classmethod
    def _either_spelling(cls, kinds: list[str] | None) -> list[str] | None:
        return kinds and [kind.replace("-", "_") for kind in kinds]

    @model_validator(mode="after")
    def _consistent(self) -> "CorpusSettings":
        if self.toy and self.root:
            raise ValueError("the toy world and data.root exclude each other; for real data use preset=tiny")
        if self.ood and self.name != "gqa":
            raise ValueError("ood is for GQA")
        if self.toy and self.name == "table":
            raise ValueError("the toy world is not written as a table; use preset=tiny")
        if not self.evaluation_splits:
            raise ValueError("data.evaluate names no split")
        if self.name != "vqa2" and (self.visual_genome or self.author_labels or self.rephrasings):
            raise ValueError("visual_genome, author_labels and rephrasings are for VQA v2")
        if self.author_labels and self.scoring_rule != "legacy":
            raise ValueError("the authors' split is scored with vqa_rule=legacy, as their code does")
        if self.set_aside and (self.author_labels or self.rephrasings):
            raise ValueError("set_aside replaces val, which author_labels and rephrasings describe")
        _ = self.holdout_rule
        return self

    @property
    def evaluation_splits(self) -> list[str]:
        sides = [f"sps_{kind}_{side}" for kind in self.sps or () for side in "ab"]
        others = ["ood_head", "ood_tail"] * bool(self.ood) + ["rephrasings"] * self.rephrasings
        return list(dict.fromkeys(self.evaluate + sides + others))

    @property
    def scoring_rule(self) -> Rule:
        return self.vqa_rule or ("legacy" if self.author_labels else "official")

    @property
    def holdout_rule(self) -> HoldOutRule | None:
        return HoldOutRule.parse(self.holdout, self.concept_groups, self.author_labels) if self.holdout else None
