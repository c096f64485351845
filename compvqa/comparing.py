"""`compvqa compare`: reads run folders and groups them into variants. Imports no torch."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from compvqa.evaluation.comparison import compare
from compvqa.evaluation.reports import as_text, write_reports
from compvqa.evaluation.run_records import FinishedRun
from compvqa.setting_keys import RUN_FORMAT_VERSION, essential, flatten
from compvqa.sources.atomic import read_json
from compvqa.sources.cache import check_format, digest
from compvqa.sources.errors import UserError

# Runs of one variant may differ in these. What the data is, is told by its fingerprints.
_WITHIN_A_VARIANT = ("name", "seed", "data.holdout", "data.root")


def compare_folders(
    paths: Sequence[Path], out: Path | None, holdouts: Sequence[str] = (), baseline: str | None = None
) -> str:
    comparison = compare(_read_runs([run for path in paths for run in _runs_in(path)]), holdouts, baseline)
    if out is None:
        return as_text(comparison)
    write_reports(comparison, out)
    return f"{as_text(comparison)}\nThe report is {out / 'report.html'}, with .md, .csv and .tex beside it."


def _runs_in(path: Path) -> list[Path]:
    """The run itself, or those of a sweep's folder in the sweep's order."""
    if (path / "sweep.json").exists():
        return [
            path / name for name in read_json(path / "sweep.json")["runs"] if (path / name / "metrics.json").exists()
        ]
    if not ((path / "run.json").exists() and (path / "metrics.json").exists()):
        raise UserError(f"{path} is neither a finished run nor a sweep's folder.")
    return [path]


def _read_runs(paths: Sequence[Path]) -> list[FinishedRun]:
    if not paths:
        raise UserError("No run is finished, so there is nothing to compare.")
    configs: list[Any] = [OmegaConf.to_container(OmegaConf.load(path / "config.yaml")) for path in paths]
    settings = [_variant_settings(config) for config in configs]
    names = [config.get("variant") or config["name"] for config in configs]
    runs = []
    for path, config, own, name in zip(paths, configs, settings, names, strict=True):
        manifest = read_json(path / "run.json")
        check_format(manifest.get("format_version"), RUN_FORMAT_VERSION, path / "run.json")
        # Runs that share a name but not their settings are told apart, and never averaged.
        namesakes = [other for other, other_name in zip(settings, names, strict=True) if other_name == name]
        keys = sorted({key for other in namesakes for key in {*own, *other} if own.get(key) != other.get(key)})
        detail = (
            ", ".join(f"{key.rpartition('.')[2]}={own.get(key)}" for key in keys) if len(keys) < 4 else digest(own)[:6]
        )
        label = f"{name} ({detail})" if keys else name
        metrics = read_json(path / "metrics.json")
        runs.append(FinishedRun(path, label, config["seed"], config["data"].get("holdout"), manifest, metrics))
    return runs


def _variant_settings(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in essential(dict(flatten(config))).items() if key not in _WITHIN_A_VARIANT}
