"""Regularisers, and the callbacks that control a run."""

from compvqa.callbacks.sups import Sups, SupsSettings

__all__ = ["Sups", "SupsSettings"]
