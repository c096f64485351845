"""Regularisers, and the callbacks that control a run."""

from compvqa.callbacks.concept_grounding import ConceptGrounding
from compvqa.callbacks.masked_words import MaskedWords
from compvqa.callbacks.skill_matching import SkillMatching
from compvqa.callbacks.sups import Sups, SupsSettings

__all__ = ["ConceptGrounding", "MaskedWords", "SkillMatching", "Sups", "SupsSettings"]
