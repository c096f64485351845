"""Reads the run folders and sweeps of earlier releases. Imports no torch.

5677dc0 recorded no checksums, settings or scoring files. Where a key has changed since (see `cache`), a run also
recorded another fingerprint for the same input.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from compvqa.configuration.compose import read_yaml, unescaped
from compvqa.configuration.keys import fixed_on_resume, flatten
from compvqa.migrations import IGNORES_CHOICES, PREDATES_MEANING, RUN_FORMAT, SWEEP_FORMAT
from compvqa.migrations.cache import (
    adopted_name,
    former_part_key,
    former_table_key,
    sizes_fingerprint,
    stored_key,
    with_former_names,
)
from compvqa.sources.cache.hashes import digest
from compvqa.sources.errors import UserError
from compvqa.sources.vision.photos import PER_PHOTO

if TYPE_CHECKING:
    from compvqa.evaluation.reports.run_records import FinishedRun
    from compvqa.sources.corpus import Corpus
    from compvqa.sources.vision.store import VisualStore


def predates_checksums(manifest: Mapping[str, Any]) -> bool:
    return manifest["format_version"] == 1 and "settings" not in manifest


def upgrade_manifest(manifest: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The content of a `run.json` of format 1, with the entries that it lacks.

    `format_version` stays until the run goes on, since it tells in which terms the inputs are recorded.
    """
    # Each deep photo was scaled alone, a hold-out had no synonyms, no table was read with its choices, and no
    # paraphrase was checked for its meaning.
    decisions = {"grey_range": PER_PHOTO, "holdout_synonyms": [], IGNORES_CHOICES: True, PREDATES_MEANING: True}
    lacking: dict[str, Any] = {"choices": decisions, "omitted_defaults": {}, "results": {}}
    if predates_checksums(manifest):
        lacking |= _told_by_its_config(folder)
    return lacking | manifest


def _told_by_its_config(folder: Path) -> dict[str, Any]:
    flat = {}
    with suppress(UserError):  # damage is named when the settings are read
        flat = dict(flatten(unescaped(read_yaml(folder / "config.yaml"))))
    shortcuts = (value for key, value in flat.items() if fnmatchcase(key, "regularisers.*.shortcut"))
    modality = flat.get("regularisers.sups.modality")
    told = {
        "settings": fixed_on_resume(flat),
        "approximations": [name for name in shortcuts if isinstance(name, str) and name != "none"],
        "axes": [_support_axis(modality)] if modality else [],
    }
    is_an_evaluation = folder.resolve().parent.name == "evals"
    if is_an_evaluation and flat.get("checkpoint.report") == "last" and not flat.get("data.holdout"):
        told["differs_in"] = ["checkpoint.report"]
    return told


def as_recorded(
    fingerprints: Mapping[str, Any], manifest: Mapping[str, Any], corpus: "Corpus | None"
) -> dict[str, Any]:
    """What the release that wrote `manifest` would have recorded of inputs with these fingerprints."""
    found = dict(fingerprints)
    if manifest["format_version"] == RUN_FORMAT:
        return found
    for key, former in former_fingerprints(fingerprints, corpus).items():
        if manifest["data"].get(key) == former:
            found[key] = former
    if "former_data" not in manifest:  # by 5677dc0
        found = {key: value for key, value in found.items() if not key.startswith(("file.", "scoring."))}
    return found


def former_fingerprints(fingerprints: Mapping[str, Any], corpus: "Corpus | None") -> dict[str, str]:
    """Those that an earlier release had otherwise. A new run records them, so that it compares with that one's runs."""
    by_split = {}  # two splits with the same photos have one fingerprint today, and may have had two
    stores = {}
    if corpus:
        for split, rows in corpus.store_rows.items():
            if today := fingerprints.get(f"features.{split}"):
                by_split[f"features.{split}"] = _former_store_name(corpus.store_of(split), rows)
                if split == corpus.settings.train:  # which mining reads
                    stores[today] = by_split[f"features.{split}"]
    former = {key: by_split.get(key) or _former_name(value, stores, corpus) for key, value in fingerprints.items()}
    return {key: value for key, value in former.items() if value != fingerprints[key]}


def _former_name(fingerprint: str, stores: Mapping[str, str], corpus: "Corpus | None") -> str:
    """Of a store, or else of an entry of the cache, whose key is followed back to the tables and stores."""
    if fingerprint in stores:
        return stores[fingerprint]
    key = stored_key(fingerprint)
    if key is None:
        return adopted_name(fingerprint)
    former = with_former_names(key, partial(_former_name, stores=stores, corpus=corpus))
    if "reader" in key:
        former = former_table_key(former)
    for encoder in (former, former.get("images")):  # a mining step's image encoder, if it reads photos
        if corpus and isinstance(encoder, dict) and encoder.keys() >= {"library", "photos"}:
            with suppress(KeyError, UserError):  # an evaluation need not have the training photos
                encoder["photos"] = sizes_fingerprint(corpus.photo_paths(corpus.settings.train, "mining"))
    return fingerprint if former == key else digest(former)


def _former_store_name(store: "VisualStore", rows: np.ndarray) -> str:
    from compvqa.sources.vision.features import npz_files
    from compvqa.sources.vision.pixels import PixelStore
    from compvqa.sources.vision.store import ExtractedStore

    if isinstance(store, PixelStore):
        return f"{store.extractor}:{sizes_fingerprint(store.paths[rows].tolist())}"
    if isinstance(store, ExtractedStore):
        ends = np.cumsum([part.report["images"] for part in store.parts])
        files = [paths.tolist() for paths in np.split(store.paths, ends[:-1])]
    elif any(source.is_dir() for source in store.sources):
        files = [npz_files(source) if source.is_dir() else [source] for source in store.sources]
    else:
        return store.fingerprint(rows)
    return digest([digest(former_part_key(store.parts[part].key, files[part])) for part in store.parts_with(rows)])


def in_the_same_terms(runs: Sequence["FinishedRun"]) -> list["FinishedRun"]:
    """Where one run has a fingerprint that another knows as the former one of its own, it gets that other's."""
    today: dict[tuple[str, str], set[str]] = {}
    for run in runs:
        for key, former in run.manifest.get("former_data", {}).items():
            today.setdefault((key, former), set()).add(run.manifest["data"][key])
    renamed = {former: min(names) for former, names in today.items() if len(names) == 1}

    def in_todays_terms(run: "FinishedRun") -> "FinishedRun":
        data = {key: renamed.get((key, value), value) for key, value in run.manifest["data"].items()}
        return replace(run, manifest={**run.manifest, "data": data})

    return list(map(in_todays_terms, runs))


def upgrade_plan(plan: dict[str, Any]) -> dict[str, Any]:
    """The content of a `sweep.json` of format 1, which knew no grids."""
    return {**plan, "format_version": SWEEP_FORMAT, "points": {}}


def formerly_naming_a_sweep(overrides: Sequence[str]) -> list[str]:
    """The overrides by which an earlier release named a sweep's folder, with such ones as `trainer.devices`."""
    return [word for word in overrides if not word.startswith(("allow_code_change=", "cluster", "wandb.", "loggers."))]


def _support_axis(modality: str) -> dict[str, Any]:
    """What reports plot for a SUPS run that recorded no axes. The regulariser is not asked, since it imports torch."""
    keys = {"image": ["k_v"], "question": ["k_q"], "both": ["k_q", "k_v"]}[modality]
    return {
        "section": "Number of supports",
        "label": "K (0 is the baseline)",
        "line": f"{modality} supports ({keys[0]})",
        "keys": [f"regularisers.sups.{key}" for key in keys],
    }
