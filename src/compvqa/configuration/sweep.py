"""Reads a sweep's YAML, and crosses its variants, grids, hold-outs and seeds into checked experiments."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from omegaconf import OmegaConf
from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from compvqa.config import Experiment, load_experiment
from compvqa.configuration.compose import escaped, parse_overrides, read_yaml, share_of_preset, shipped, unescaped
from compvqa.configuration.keys import essential, flatten
from compvqa.evaluation.reports.run_records import GridPoint
from compvqa.evaluation.reports.swept import VAL, point_name
from compvqa.migrations import SWEEP_FORMAT
from compvqa.migrations.runs import formerly_naming_a_sweep
from compvqa.sources.cache import digest
from compvqa.sources.errors import UserError, suggestion
from compvqa.sources.settings import Settings, Text, validated

_OWN_KEYS = ("experiment", "grid", "seeds", "holdouts", "tuning", "best_by", "only", "rerun", "parallel", "run_dir")
_NOT_IN_A_GRID = {"seed": "seeds", "data.holdout": "holdouts", "experiment": "variants"}  # with what varies each
EARLIER = "earlier."  # begins the name of a folder of runs that were set aside; no variant's folder has a dot
_TUNING = "tuning"  # the folder of the tuning runs, in the sweep's


def _checked_grid(grid: Any) -> Any:
    """Its keys may be nested, as the command line's `grid.optimiser.lr=[...]` makes them."""
    if not isinstance(grid, dict):
        return grid
    flat = dict(flatten(grid))
    for key, values in flat.items():
        if key in _NOT_IN_A_GRID:
            raise ValueError(f"{key} is varied by `{_NOT_IN_A_GRID[key]}`, and not by a grid")
        if not (isinstance(values, list) and values):
            raise ValueError(f"{key} needs a list of values, and has {values!r}")
    return flat


Grid = Annotated[dict[str, list[Any]], BeforeValidator(_checked_grid)]


class Variant(Settings):
    overrides: list[str] = []  # `key=value` overrides, which win over the sweep's and the command line's
    experiment: str | None = None  # an experiment to use in place of the sweep's
    against: Text | None = None  # the variant that it is compared with; null for the first
    # Values by full key. The variant becomes one for each combination, whose values follow its name or fill its `{lr}`.
    grid: Grid = {}


class Tuning(Settings):
    seeds: list[NonNegativeInt] = Field([0], min_length=1)  # each combination of a grid is trained once with each
    # `key=value` overrides for these runs alone, such as to score nothing but val. They win over the command line's.
    overrides: list[str] = []


class Row(NamedTuple):
    """One variant of the report: a variant of the file, or one combination of a grid."""

    name: str
    variant: Variant
    point: GridPoint | None = None

    @property
    def overrides(self) -> list[str]:
        values = self.point["values"] if self.point else {}
        return [*self.variant.overrides, *_overrides_of(values)]

    @property
    def names(self) -> set[str]:
        """Those by which `only` and `rerun` find it: its own, its folder's, and its grid's."""
        names = {self.name, _folder_name(self.name)}
        if self.point and self.point["grid"]:
            names.add(self.point["grid"])
        return names


def _rows_of(name: str, variant: Variant) -> Iterator[Row]:
    if not variant.grid:
        yield Row(name, variant)
        return
    combinations = list(product(*variant.grid.values()))
    for combination in combinations:
        values = dict(zip(variant.grid, combination, strict=True))
        yield Row(point_name(name, values), variant, GridPoint(grid=name, values=values, size=len(combinations)))


def _folder_name(name: str) -> str:
    return re.sub(r"[^\w+-]+", "_", name)


class SweepSettings(Settings):
    experiment: str  # the experiment to vary: a shipped name, or a file beside the sweep's
    overrides: list[str] = []  # `key=value` overrides for every run
    # The configurations to compare, by name; the first is the baseline. A plain list stands for `overrides`.
    variants: dict[Text, Variant] = {}
    grid: Grid = {}  # values by full key; each combination is a further variant, after those in `variants`
    # Train the grids first with these seeds and overrides, and then only the best of each with the sweep's.
    tuning: Tuning | None = None
    # The report's columns whose mean on val names a grid's best. One in which lower is better counts negative.
    best_by: list[str] = Field([VAL], min_length=1)
    # Settings, by full key, that a variant with an experiment of its own takes from the sweep's experiment.
    common: list[str] = []
    only: list[Text] = []  # run just these variants; empty for all
    rerun: list[Text] = []  # train these variants again, and keep their earlier runs aside
    seeds: list[NonNegativeInt] = Field([0, 1, 2], min_length=1)  # each variant is trained once with each
    # Values of `data.holdout` to train each variant with; null in the list stands for a run on all labels.
    holdouts: list[str | None] = []
    # Runs at a time on this machine; null for as many as there are GPUs for, or one.
    parallel: PositiveInt | None = None
    run_dir: Text | None = None  # the sweep's folder; null for one under `runs/`, named after the sweep

    @field_validator("variants", mode="before")
    @classmethod
    def _a_list_is_overrides(cls, variants: Any) -> Any:
        if not isinstance(variants, dict):
            return variants
        return {name: each if isinstance(each, dict) else {"overrides": each or []} for name, each in variants.items()}

    @model_validator(mode="after")
    def _names_exist(self) -> "SweepSettings":
        rows = self.rows()
        if not rows:
            raise ValueError("a sweep needs variants or a grid")
        names = [row.name for row in rows]
        for name in filter(None, (variant.against for variant in self.variants.values())):
            if name not in names:
                raise ValueError(f"there is no variant '{name}'. {suggestion(name, names)[:-1]}")
        for name in (*self.only, *self.rerun):
            if not any(name in row.names for row in rows):
                raise ValueError(f"there is no variant '{name}'. {suggestion(name, names)[:-1]}")
        for name in self.rerun:
            if not any(name in row.names for row in self.chosen()):
                raise ValueError(f"rerun names '{name}', which `only` leaves out")
        return self

    @model_validator(mode="after")
    def _can_be_tuned(self) -> "SweepSettings":
        if not self.tuning:
            return self
        baselines = {variant.against for variant in self.variants.values()}
        for row in self.rows():
            if _folder_name(row.name) == _TUNING:
                raise ValueError(f"the variant '{row.name}' would take the folder of the tuning runs. Rename it")
            if row.point and row.name in baselines:
                raise ValueError(f"against names '{row.name}', which tuning may not choose. Name one without a grid")
        return self

    def rows(self) -> list[Row]:
        rows = [row for name, variant in self.variants.items() for row in _rows_of(name, variant)]
        if self.grid:
            rows += _rows_of("", Variant(grid=self.grid))
        return rows

    def chosen(self) -> list[Row]:
        return [row for row in self.rows() if row.names.intersection(self.only) or not self.only]

    def tuned(self) -> list[Row]:
        """The rows of the grids that tuning chooses from. Where `only` takes a part of a grid, the choice is made."""
        if not self.tuning:
            return []
        chosen = self.chosen()
        sizes = Counter(row.point["grid"] for row in chosen if row.point)
        return [row for row in chosen if row.point and sizes[row.point["grid"]] == row.point["size"]]


@dataclass(frozen=True)
class Sweep:
    """A sweep's settings, and the checked experiment of each of its runs. `load_sweep` makes one."""

    settings: SweepSettings  # the keys of its YAML file
    folder: Path  # where its runs and its report are written
    jobs: dict[str, Experiment]  # each run's experiment, by its folder below the sweep's
    tuning: "Sweep | None" = None  # the runs that have yet to choose among the grids' `jobs`
    notes: Sequence[str] = ()  # on what tuning chose

    def keeping(self, best: Collection[str], notes: Sequence[str]) -> "Sweep":
        """Once tuning has named the `best` variants: without the other combinations of their grids."""
        dropped = {row.name for row in self.settings.tuned()} - set(best)
        kept = [row.name for row in self.settings.chosen() if row.name not in dropped]
        jobs = {place: each for place, each in self.jobs.items() if each.config.variant in kept}
        return Sweep(self.settings.model_copy(update={"only": kept}), self.folder, jobs, notes=notes)

    def plan(self) -> dict[str, Any]:
        """`sweep.json`: what a comparison must know beside the runs."""
        rows = self.settings.chosen()
        points = {} if self.settings.tuning else {row.name: row.point for row in rows if row.point}
        return {
            "format_version": SWEEP_FORMAT,
            "runs": list(self.jobs),
            "holdouts": [name for name in self.settings.holdouts if name],
            "against": {row.name: row.variant.against or rows[0].name for row in rows},
            "points": points,
            "best_by": self.settings.best_by,
            "notes": list(self.notes),
        }

    def to_rerun(self) -> dict[str, Experiment]:
        """The `jobs` of the variants that `rerun` names."""
        named = {row.name for row in self.settings.chosen() if row.names.intersection(self.settings.rerun)}
        return {place: experiment for place, experiment in self.jobs.items() if experiment.config.variant in named}


def load_sweep(name: str, overrides: Sequence[str] = ()) -> Sweep:
    """Read a shipped sweep or a YAML file, and check every run's config.

    A later override wins: first the sweep's, then `overrides`, then the variant's.
    """
    path = shipped("sweeps").get(name, Path(name))
    if not path.is_file():
        raise UserError(f"Unknown sweep '{name}'. {suggestion(name, shipped('sweeps'))}")
    own = [word for word in overrides if word.partition("=")[0].partition(".")[0] in _OWN_KEYS]
    shared = [word for word in overrides if word not in own]
    preset = parse_overrides([word for word in shared if word.startswith("preset=")]).get("preset")
    body = read_yaml(path, literal=True)  # its overrides are resolved in each run's experiment
    for_preset = share_of_preset(body, preset or "")
    body.pop("presets", None)
    values = unescaped(OmegaConf.merge(body, for_preset, parse_overrides(own, literal=True)))
    settings = validated(SweepSettings, values)
    if any(word.startswith("seed=") for word in shared):
        raise UserError("A sweep sets seed itself. Use seeds=[...].")
    if settings.holdouts and any(word.startswith("data.holdout=") for word in shared):
        raise UserError("A sweep sets data.holdout itself. Use holdouts=[...].")
    other_experiment = [word for word in own if word.startswith("experiment=")]
    naming = [*shared, *other_experiment]
    folder = Path(settings.run_dir).expanduser() if settings.run_dir else _folder_of(path.stem, preset, naming)
    source = settings.experiment if other_experiment else _beside(path, settings.experiment)
    jobs = _jobs(path, source, settings, shared, folder)
    return Sweep(settings, folder, jobs, _tuning_of(path, source, settings, shared, folder))


def _tuning_of(path: Path, source: str, settings: SweepSettings, shared: Sequence[str], folder: Path) -> Sweep | None:
    """A sweep of the grids alone. It holds nothing out, since val would then hold the test questions."""
    rows = settings.tuned()
    if not (settings.tuning and rows):
        return None
    changes = {"only": [row.name for row in rows], "seeds": settings.tuning.seeds, "holdouts": [], "tuning": None}
    grids = settings.model_copy(update=changes)
    words = [*shared, *settings.tuning.overrides]
    return Sweep(grids, folder / _TUNING, _jobs(path, source, grids, words, folder, is_tuning=True))


def _beside(path: Path, experiment: str) -> str:
    return experiment if experiment in shipped() else str(path.parent / experiment)


def _jobs(
    path: Path, source: str, settings: SweepSettings, shared: Sequence[str], folder: Path, is_tuning: bool = False
) -> dict[str, Experiment]:
    """`source` is the sweep's experiment, `shared` are further overrides for every run, and `folder` is the sweep's."""
    home = folder / _TUNING if is_tuning else folder
    for_all = [*settings.overrides, *shared]
    common = _overrides_of(_common_values(source, for_all, settings.common))
    jobs = {}
    for seed, holdout, row in product(dict.fromkeys(settings.seeds), settings.holdouts or [None], settings.chosen()):
        place = "/".join(_folder_name(part) for part in (row.name, holdout, f"seed{seed}") if part)
        if place in jobs:
            raise UserError(f"Two runs of {path} would share the folder {place}. Rename a variant, or drop a value.")
        words = [*for_all, *row.overrides, f"seed={seed}", escaped(f"run_dir={home / place}")]
        if settings.holdouts:
            words.append(f"data.holdout={holdout or 'null'}")
        if row.variant.experiment:
            loaded = load_experiment(_beside(path, row.variant.experiment), [*common, *words])
        else:
            loaded = load_experiment(source, words)
        group = loaded.config.wandb.group or folder.name
        if is_tuning:  # in one group, a variant's figures on val and on the test split would be averaged
            group += f"-{_TUNING}"
        wandb = loaded.config.wandb.model_copy(update={"group": group})
        jobs[place] = replace(loaded, config=loaded.config.model_copy(update={"variant": row.name, "wandb": wandb}))
    return jobs


def _common_values(source: str, overrides: Sequence[str], keys: Sequence[str]) -> dict[str, Any]:
    if not keys:
        return {}
    values = dict(flatten(load_experiment(source, overrides).config.model_dump()))
    for key in keys:
        if key not in values and not key.startswith("mining."):  # a step that it does not need has no settings
            raise UserError(f"common: {source} has no setting {key}. {suggestion(key, values)}")
    return escaped({key: values[key] for key in keys if key in values})


def _overrides_of(values: Mapping[str, Any]) -> list[str]:
    return [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in values.items()]


def _folder_of(name: str, preset: str | None, overrides: Sequence[str]) -> Path:
    """Named by the overrides that affect results."""

    def named_by(words: Iterable[str]) -> Path:
        return Path("runs", "-".join(filter(None, [name, preset, digest(sorted(words))[:8]])))

    def affects_results(word: str) -> bool:
        values: Any = OmegaConf.to_container(parse_overrides([word]))
        return bool(essential(dict(flatten(values))))

    former = named_by(formerly_naming_a_sweep(overrides))
    return former if former.is_dir() else named_by(filter(affects_results, overrides))


def stored_experiments(folder: Path, overrides: Sequence[str] = ()) -> list[Experiment]:
    """Those of a sweep folder's runs that have begun or been submitted."""
    patterns = ("jobs/*/[0-9]*.yaml", "**/seed*/request.yaml", "**/seed*/config.yaml")
    paths = (path for pattern in patterns for path in sorted(folder.glob(pattern)))
    current = (path for path in paths if not _is_apart(folder / path.relative_to(folder).parts[0]))
    loaded = (load_experiment(path, overrides) for path in current)
    found = {experiment.run_dir(): experiment for experiment in loaded}
    if not found:
        raise UserError(f"{folder} holds no runs of a sweep.")
    return list(found.values())


def _is_apart(child: Path) -> bool:
    """Whether a folder in a sweep's holds earlier runs, or tuning, which is a sweep of its own."""
    return child.name.startswith(EARLIER) or (child / "sweep.json").exists()
