"""Compares variants over seeds: means, spreads, paired differences from the first, and what to beware of."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from compvqa.evaluation.intervals import Difference, paired_difference
from compvqa.evaluation.run_records import FinishedRun, Scored
from compvqa.sources.errors import UserError

OVERALL = "Overall"
BySeed = dict[int, list[Scored]]  # one part per column; Overall has one per hold-out


@dataclass(frozen=True)
class Cell:
    mean: float
    spread: float | None  # the standard deviation over seeds
    seeds: int
    difference: Difference | None


@dataclass(frozen=True)
class Comparison:
    columns: list[str]
    rows: dict[str, dict[str, Cell]]  # by variant, the baseline first; a missing cell is absent
    notes: list[str]
    runs: Sequence[FinishedRun]


def compare(runs: Sequence[FinishedRun], holdouts: Sequence[str] = (), baseline: str | None = None) -> Comparison:
    """Tabulate the runs.

    Args:
        holdouts: those that Overall must cover, beside the ones that have a run.
        baseline: a variant's name; by default the first run's.
    """
    baseline = baseline or runs[0].variant
    table: dict[str, dict[str, BySeed]] = {baseline: {}}
    for run in runs:
        for column, scored in run.columns().items():
            cell = table.setdefault(run.variant, {}).setdefault(column, {})
            if run.seed in cell:
                raise UserError(f"{run.path} repeats the settings and seed of another run, which would count twice.")
            cell[run.seed] = [scored]
    held_out = list(dict.fromkeys([*holdouts, *(run.holdout for run in runs if run.holdout)]))
    columns = list(dict.fromkeys([*held_out, *(column for cells in table.values() for column in cells)]))
    if len(held_out) > 1:
        columns.insert(len(held_out), OVERALL)
        for cells in table.values():
            seeds = set.intersection(*(set(cells.get(name, ())) for name in held_out))
            if seeds and all(cells[name].keys() == seeds for name in held_out):
                cells[OVERALL] = {seed: [cells[name][seed][0] for name in held_out] for seed in seeds}

    notes, rows = _warnings(runs), {}
    for variant, cells in table.items():
        rows[variant] = {}
        for column, cell in cells.items():
            means = [np.mean([part.scores.mean() for part in parts]) for parts in cell.values()]
            difference, obstacle = (
                (None, None) if variant == baseline else _difference(cell, table[baseline].get(column, {}))
            )
            if obstacle:
                notes.append(f"No difference is given for {variant} on {column}: {obstacle}.")
            elif difference and difference.seeds == 1:
                notes.append("With one seed, an interval covers only the choice of photos, not the luck of training.")
            if difference and difference.seeds < max(len(cell), len(table[baseline][column])):
                notes.append(f"The difference for {variant} on {column} uses only the seeds that both have.")
            spread = float(np.std(means, ddof=1)) if len(means) > 1 else None
            rows[variant][column] = Cell(float(np.mean(means)), spread, len(means), difference)
    return Comparison(columns, rows, list(dict.fromkeys(notes)), runs)


def _difference(ours: BySeed, theirs: BySeed) -> tuple[Difference | None, str | None]:
    seeds = sorted(ours.keys() & theirs.keys())
    if not seeds:
        return None, "the baseline has no run there with the same seed"
    if len({tuple(part.questions for part in side[seed]) for side in (ours, theirs) for seed in seeds}) > 1:
        return None, "the evaluated questions differ"
    parts = ours[seeds[0]]
    weights = np.concatenate([np.full(len(part.scores), 1 / len(part.scores) / len(parts)) for part in parts])
    a, b = (np.array([np.concatenate([part.scores for part in side[s]]) for s in seeds]) for side in (ours, theirs))
    return paired_difference(a - b, np.concatenate([part.images for part in parts]), weights), None


def _warnings(runs: Sequence[FinishedRun]) -> list[str]:
    """What differs between the runs beside their settings, then the notes that their own results carry."""
    values: dict[str, set[str]] = defaultdict(set)
    notes = []
    for run in runs:
        code = {name: value for name, value in run.manifest["code"].items() if name.startswith("compvqa/")}
        facts: dict[str, Any] = {"code": code, "library versions": run.manifest["versions"]}
        facts |= {
            f"data ({name})": value for name, value in run.manifest["data"].items() if not name.startswith("mining")
        }
        facts |= {f"the source of {name}": value for name, value in run.manifest["sources"].items()}
        for split, scores in run.metrics.items():
            facts |= {f"the scorer of {split}": [scores.get("rule"), scores.get("correct")]}
            notes += scores["notes"]
        for name, value in facts.items():
            values[name].add(repr(value))
        if run.manifest.get("earlier_code"):
            notes.append(f"Warning: the code changed while {run.variant}, seed {run.seed}, was training.")
    return [f"Warning: the runs differ in {name}." for name, seen in values.items() if len(seen) > 1] + notes
