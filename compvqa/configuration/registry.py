"""Finds backbones, regularisers and mining steps by built-in name or by import path."""

import sys
from importlib import import_module
from pathlib import Path
from typing import Any

from compvqa.sources.errors import UserError, suggestion

BUILT_IN = {
    "backbone": {
        "base": "compvqa.lightning_modules.backbones.base.Base",
        "lxmert": "compvqa.lightning_modules.backbones.lxmert.model.Lxmert",
        "beit3": "compvqa.lightning_modules.backbones.beit3.model.Beit3",
        "mac": "compvqa.lightning_modules.backbones.mac.Mac",
        "mplug": "compvqa.lightning_modules.backbones.mplug.model.Mplug",
        "stacknmn": "compvqa.lightning_modules.backbones.stacknmn.StackNmn",
        "vilt": "compvqa.lightning_modules.backbones.vilt.model.Vilt",
        "vlt5": "compvqa.lightning_modules.backbones.vlt5.model.VlT5",
        "xatt": "compvqa.lightning_modules.backbones.xatt.XAtt",
        "xbert": "compvqa.lightning_modules.backbones.xbert.XBert",
        "xnm": "compvqa.lightning_modules.backbones.xnm.Xnm",
    },
    "zero-shot model": {"zero_shot": "compvqa.lightning_modules.backbones.zero_shot.ZeroShot"},
    "regulariser": {
        "grounding": "compvqa.callbacks.skills_concepts.concept_grounding.ConceptGrounding",
        "mlm": "compvqa.callbacks.skills_concepts.masked_words.MaskedWords",
        "skill": "compvqa.callbacks.skills_concepts.skill_matching.SkillMatching",
        "sups": "compvqa.callbacks.sups.callback.Sups",
    },
    "mining step": {
        "ccc_references": "compvqa.mining.references.ccc_references.CccReferences",
        "concepts": "compvqa.mining.references.concepts.Concepts",
        "skill_references": "compvqa.mining.references.skill_references.SkillReferences",
        "image_supports": "compvqa.mining.supports.image_supports.ImageSupports",
        "question_supports": "compvqa.mining.supports.question_supports.QuestionSupports",
    },
}
_BASES = {
    "backbone": "compvqa.lightning_modules.Backbone",
    "zero-shot model": "compvqa.lightning_modules.backbones.zero_shot.ZeroShot",
    "regulariser": "compvqa.lightning_modules.Regulariser",
    "mining step": "compvqa.mining.MiningStep",
}


def find_class(kind: str, name: object, key: str) -> Any:
    """The class that the setting `key` names."""
    path = BUILT_IN[kind].get(str(name), str(name))
    if "." not in path:
        raise UserError(
            f"{key}: unknown {kind} '{name}'. {suggestion(path, BUILT_IN[kind])} "
            "Your own is named by import path, as in `type: my_module.MyClass`."
        )
    if str(Path.cwd()) not in sys.path:  # last, so that a user's `datasets.py` hides no library
        sys.path.append(str(Path.cwd()))
    try:
        found = _import(path)
    except (ModuleNotFoundError, AttributeError) as error:
        raise UserError(f"{key}: cannot import '{path}' ({error}). Is it in the working folder?") from error
    if not (isinstance(found, type) and issubclass(found, _import(_BASES[kind]))):
        raise UserError(f"{key}: '{path}' is not a subclass of {_BASES[kind]}.")
    return found


def _import(path: str) -> Any:
    module, _, name = path.rpartition(".")
    return getattr(import_module(module), name)
