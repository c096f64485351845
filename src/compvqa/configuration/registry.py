"""The built-in plug-ins, and how any plug-in is found by name or by import path.

A class is listed as a string and imported when it is asked for, so every layer may use this module.
"""

import sys
from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from compvqa.sources.errors import UserError, suggestion

DATA_SETS = {
    "gqa": "compvqa.sources.datasets.gqa.Gqa",
    "vqa2": "compvqa.sources.datasets.vqa2.Vqa2",
    "vqacp2": "compvqa.sources.datasets.vqa2.VqaCp2",
    "table": "compvqa.sources.datasets.own.OwnTables",
}
STAND_INS = {"toy": "compvqa.sources.datasets.toy.writer.ToyWorld"}
BENCHMARKS = {
    "sps": "compvqa.probing.sps.benchmark.Sps",
    "ood": "compvqa.evaluation.benchmarks.ood.Ood",
    "rephrasings": "compvqa.evaluation.benchmarks.rephrasings.Rephrasings",
    "ce": "compvqa.evaluation.benchmarks.ce.Ce",
    "sgl": "compvqa.evaluation.benchmarks.sgl.Sgl",
    "probes": "compvqa.probing.benchmark.Probes",
    "carets": "compvqa.probing.carets.CaretsBenchmark",
}
PROBES = {
    "synonym": "compvqa.probing.synonym.Synonym",
    "synonym_taught": "compvqa.probing.synonym.TaughtSynonym",
    "synonym_untaught": "compvqa.probing.synonym.UntaughtSynonym",
    "order": "compvqa.probing.rules.order.Order",
    "negation": "compvqa.probing.rules.negation.Negation",
    "mirror": "compvqa.probing.rules.mirror.Mirror",
    "referent": "compvqa.probing.referent.Referent",
    "paraphrase": "compvqa.probing.given.Paraphrase",
    "entailed": "compvqa.probing.given.Entailed",
    "repeat": "compvqa.probing.given.Repeat",
    "carets": "compvqa.probing.carets.Carets",
}
BACKBONES = {
    "base": "compvqa.lightning_modules.backbones.base.Base",
    "lxmert": "compvqa.lightning_modules.backbones.lxmert.model.Lxmert",
    "beit3": "compvqa.lightning_modules.backbones.beit3.model.Beit3",
    "blip": "compvqa.lightning_modules.backbones.hub.blip.Blip",
    "mac": "compvqa.lightning_modules.backbones.mac.Mac",
    "mplug": "compvqa.lightning_modules.backbones.mplug.Mplug",
    "stacknmn": "compvqa.lightning_modules.backbones.stacknmn.StackNmn",
    "vilt": "compvqa.lightning_modules.backbones.vilt.Vilt",
    "vlm": "compvqa.lightning_modules.backbones.hub.vlm.Vlm",
    "vlt5": "compvqa.lightning_modules.backbones.vlt5.VlT5",
    "xatt": "compvqa.lightning_modules.backbones.xatt.XAtt",
    "xbert": "compvqa.lightning_modules.backbones.xbert.XBert",
    "xnm": "compvqa.lightning_modules.backbones.xnm.Xnm",
}
ZERO_SHOT_MODELS = {"zero_shot": "compvqa.lightning_modules.backbones.hub.zero_shot.ZeroShot"}
BY_HUB_NAME = "zero_shot"  # asks a model that is given by its hub name or folder, which goes into its `model`
REGULARISERS = {
    "agreement": "compvqa.callbacks.agreement.Agreement",
    "grounding": "compvqa.callbacks.skills_concepts.concept_grounding.ConceptGrounding",
    "mlm": "compvqa.callbacks.skills_concepts.masked_words.MaskedWords",
    "skill": "compvqa.callbacks.skills_concepts.skill_matching.SkillMatching",
    "sups": "compvqa.callbacks.sups.callback.Sups",
}
MINING_STEPS = {
    "ccc_references": "compvqa.mining.references.ccc_references.CccReferences",
    "concepts": "compvqa.mining.references.concepts.Concepts",
    "skill_references": "compvqa.mining.references.skill_references.SkillReferences",
    "image_supports": "compvqa.mining.supports.image_supports.ImageSupports",
    "probe_variants": "compvqa.mining.probe_variants.ProbeVariants",
    "question_supports": "compvqa.mining.supports.question_supports.QuestionSupports",
}
# A hold-out needs concepts for its leak audit, and so that a baseline's records name the same ones.
HOLDOUT_STEP = "concepts"

DATA_SET_BASE = "compvqa.sources.datasets.DataSet"
BENCHMARK_BASE = "compvqa.evaluation.benchmarks.Benchmark"
_BACKBONE_BASE = "compvqa.lightning_modules.Backbone"
# Each kind's built-in classes, and the class that a user's own must derive from.
_KINDS = {
    "data set": (DATA_SETS, DATA_SET_BASE),
    "benchmark": (BENCHMARKS, BENCHMARK_BASE),
    "probe": (PROBES, "compvqa.probing.Probe"),
    "backbone": (BACKBONES, _BACKBONE_BASE),
    "regulariser": (REGULARISERS, "compvqa.lightning_modules.Regulariser"),
    "mining step": (MINING_STEPS, "compvqa.mining.MiningStep"),
}


def find_class(kind: str, name: object, key: str) -> Any:
    """The class that the setting `key` names, by built-in name or by import path."""
    built_in, base = _KINDS[kind]
    return load_class(name, kind, built_in, [base], key)


def find_model_class(name: object, key: str) -> Any:
    """A backbone, or a model that is only asked."""
    bases = [_BACKBONE_BASE, "compvqa.lightning_modules.ZeroShotModel"]
    return load_class(name, "backbone", BACKBONES | ZERO_SHOT_MODELS, bases, key)


def data_set_class(name: str) -> Any:
    return find_class("data set", name, "data.name")


def benchmark_class(name: str) -> Any:
    return find_class("benchmark", name, "data.benchmarks")


def benchmark_classes(own: Sequence[str] = ()) -> list[Any]:
    """The built-in ones, then those at the import paths `own`."""
    return [benchmark_class(name) for name in dict.fromkeys([*BENCHMARKS, *own])]


def load_class(name: object, kind: str, built_in: Mapping[str, str], bases: Sequence[str], key: str) -> Any:
    """One of `built_in`, or else the class at that import path, which must derive from one of `bases`."""
    if str(name) in built_in:
        return imported(built_in[str(name)])
    path = str(name)
    if "." not in path.strip("."):
        raise UserError(
            f"{key}: unknown {kind} '{name}'. {suggestion(path, built_in)} "
            "Your own is named by import path, as in `my_module.MyClass`."
        )
    if str(Path.cwd()) not in sys.path:  # last, so that a user's `datasets.py` hides no library
        sys.path.append(str(Path.cwd()))
    try:
        found = imported(path)
    except (ModuleNotFoundError, AttributeError) as error:
        raise UserError(f"{key}: cannot import '{path}' ({error}). Is it in the working folder?") from error
    if not (isinstance(found, type) and issubclass(found, tuple(map(imported, bases)))):
        raise UserError(f"{key}: '{path}' is not a subclass of {bases[0]}.")
    return found


def imported(path: str) -> Any:
    module, _, name = path.lstrip(".").rpartition(".")
    return getattr(import_module(module), name)
