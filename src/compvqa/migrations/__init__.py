"""The versions of what compvqa stores, and all that it knows of earlier formats.

The rest of the code reads and writes only the newest format. It hands anything older to the modules here:
`runs` for run folders and sweeps, `checkpoints` and `history` for weights, and `cache` and `tables` for the cache.
The releases are 5677dc0 and 82bff9b, which both wrote format 1 of everything.
"""

from typing import Any

RUN_FORMAT = 2  # in `run.json`
SWEEP_FORMAT = 2  # in `sweep.json`
CHECKPOINT_FORMAT = 2  # in a checkpoint's `compvqa` entry
EXPORT_FORMAT = 2  # in an export's `config.json`
ARTEFACT_FORMAT = 2  # in `artefact.json`
SHARDS_FORMAT = 1  # in the name of a folder of shards, as in `.v1`
PROBE_FORMAT = 1  # in `probe.json`
WANDB_FORMAT = 1  # in `wandb.json`
CACHE_EXPORT_FORMAT = 1  # in `compvqa-cache.json` in the zip file

IGNORES_CHOICES = "format_1_tables"  # the name under which `run.json` stores that one of `Corpus.decisions`
PREDATES_MEANING = "format_1_paraphrases"  # likewise
# In a decoder's `Blueprint.architecture`. Weights without it go on as they began: their encodings have no `lines`, so
# SUPS mixes them by position, and a family that marks the ends of a photo's rows has no photo adapter.
KNOWS_LAYOUTS = "knows_layouts"

_CE = {"ce": None, "ce_root": None}
_SGL = {"sgl": None, "sgl_root": None}
_CARETS = {"carets_root": None}
_PROBES: dict[str, Any] = {
    "probes": [],
    "probe_split": None,
    "probe_limit": None,
    "probe_scenes": None,
    "probe_paraphrases": None,
}

# By class, the settings that an earlier release lacked, each with the value that does as that release did. At that
# value a setting is left out of run names and cache keys, so that adding one here orphans nothing that is stored.
LATER_SETTINGS: dict[str, dict[str, Any]] = {
    "Config": {"init_from": None, "callbacks": {}, "loggers": {}},
    "TrainerSettings": {"tf32": None, "gpu_memory": None},
    "OptimiserSettings": {"warmup_lr": 0.0},
    "WandbSettings": {"photos": True, "checkpoints": False},
    "ClusterSettings": {"preparation_jobs": 8},
    "DataSettings": {"questions_per_photo": 1, "controls": False},
    # The keys of a data set or a benchmark are also keys of `data`.
    "CorpusSettings": {
        "benchmarks": [],
        "allow_overlap": False,
        "whole_texts": None,
        **_CE,
        **_SGL,
        **_PROBES,
        **_CARETS,
    },
    "CeSettings": _CE,
    "SglSettings": _SGL,
    "CaretsSettings": _CARETS,
    "ProbeSettings": _PROBES,
    "GroundingSettings": {"occlusion": False},
    "ExtractorSettings": {"whole_photo": False, "fast": False, "side": None},
    "ColumnSettings": {"choices": None},
    "ToySettings": {"version": 1},
    "BaseSettings": {"attention": "bottleneck", "standardise": False},
    "HubSettings": {"encoder_dtype": None, "quantise": None},
    "ConceptSettings": {"min_noun_share": 0.0},
    "QuestionSupportSettings": {"min_usable": 0.25, "synonyms": "all"},
    "FilterSettings": {"meaning": None},
    "TranslatorSettings": {"outward_model": None},
}
