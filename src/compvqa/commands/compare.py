"""`compvqa compare`: reads run folders and groups them into variants, or reads probe folders. Imports no torch."""

from argparse import ArgumentParser, Namespace
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from compvqa.configuration.compose import shipped
from compvqa.configuration.keys import essential, flatten
from compvqa.evaluation.reports.code_versions import marking_other_code
from compvqa.evaluation.reports.comparison import Comparison, compare
from compvqa.evaluation.reports.formats import as_text
from compvqa.evaluation.reports.page import as_pdfs, report_files
from compvqa.evaluation.reports.run_records import FinishedRun, marked
from compvqa.evaluation.reports.swept import best_on_val
from compvqa.evaluation.tracking.settings import WandbSettings
from compvqa.evaluation.tracking.summary import log_comparison
from compvqa.migrations import SWEEP_FORMAT
from compvqa.migrations.runs import in_the_same_terms, upgrade_plan
from compvqa.probing.comparison import compare_probed, is_probe_folder
from compvqa.run.folder import check_results, read_config, read_manifest
from compvqa.run.provenance import hashes_here
from compvqa.sources.atomic import atomic_file, check_format, read_json, write_text
from compvqa.sources.cache import digest
from compvqa.sources.errors import UserError

# Runs of one variant may differ in these. What the data is, is told by its fingerprints.
_WITHIN_A_VARIANT = ("name", "seed", "data.holdout", "data.root", "mining")
_SET_BY_A_HOLDOUT = ("checkpoint.report", "mining.concepts")
_MOST_SPELT_OUT = 3


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "runs", type=Path, nargs="+", metavar="RUN", help="runs and sweeps, or folders of `compvqa probe`"
    )
    parser.add_argument("--out", type=Path, metavar="DIR", help="write report.html, .md, .csv and .tex there")


def run(options: Namespace) -> None:
    comparison = _comparison_of(options.runs, options.out)
    print(_reported(comparison, options.out), flush=True)  # before W&B, which may keep it waiting
    log_comparison(comparison, _wandb_folder(options.runs[0], options.out))


def compare_folders(paths: Sequence[Path], out: Path | None, wandb: Sequence[WandbSettings] = ()) -> str:
    """Compare finished runs or probed models, and return the tables as text. It goes to W&B as the runs did.

    Args:
        paths: run folders and the folders of sweeps, or else probe folders.
        out: a folder to write the report to, as HTML, Markdown, CSV and LaTeX, with PDF figures; None writes none.
        wandb: settings that must also allow whatever goes to W&B, beside those that the runs had.
    """
    comparison = _comparison_of(paths, out)
    text = _reported(comparison, out)
    log_comparison(comparison, _wandb_folder(paths[0], out), wandb)
    return text


def best_of_grids(folder: Path, plan: dict[str, Any]) -> tuple[list[str], list[str]]:
    """In a sweep's folder, the name of the best variant of each grid that has one, and a note on each grid."""
    runs = _runs_of([(folder, plan)])
    best, notes = best_on_val(runs)
    return [run.name for run in runs if run.variant in best], notes


def _wandb_folder(first: Path, out: Path | None) -> Path:
    """Where the summary run's files go. They stay out of a run's own `wandb/`."""
    if (first / "sweep.json").exists():
        return first
    return out or first / "comparison"


def _comparison_of(paths: Sequence[Path], out: Path | None) -> Comparison:
    probed = [path for path in paths if is_probe_folder(path) and not (path / "run.json").exists()]
    if probed and (others := [path for path in paths if path not in probed]):
        raise UserError(
            f"{probed[0]} is a probe folder and {others[0]} is not, so they cannot share a table. If that is a run, "
            f"probe it too: compvqa probe QUESTIONS --model {others[0]} --out DIR"
        )
    if out and is_probe_folder(out):
        raise UserError(f"{out} is a probe folder, whose own report.html would be lost. Choose another --out.")
    return compare_probed(probed) if probed else _compare_runs(paths)


def _reported(comparison: Comparison, out: Path | None) -> str:
    if out is None:
        return as_text(comparison)
    for name, text in report_files(comparison).items():
        write_text(out / name, text)
    for name, content in as_pdfs(comparison).items():
        with atomic_file(out / "figures" / name) as file:
            file.write(content)
    return f"{as_text(comparison)}\nThe report is {out / 'report.html'}, with .md, .csv, .tex and figures/ beside it."


def _compare_runs(paths: Sequence[Path]) -> Comparison:
    found = [(path, _plan(path)) for path in paths]
    plans = [plan for _, plan in found if plan]
    runs = _runs_of(found)
    runs = marking_other_code(runs, hashes_here({name for run in runs for code in run.code_versions for name in code}))
    labels = {run.name: run.variant for run in reversed(runs)}  # a label may add to the name
    pairs = (pair for plan in plans for pair in plan["against"].items())
    against = {labels.get(name, name): labels.get(baseline, baseline) for name, baseline in pairs}
    comparison = compare(runs, [name for plan in plans for name in plan["holdouts"]], against)
    comparison.notes.extend(note for plan in plans for note in plan.get("notes", ()))
    expected = sum(len(plan["runs"]) if plan else 1 for _, plan in found)
    if missing := expected - len(runs):
        comparison.notes.insert(0, f"Warning: {missing} of the sweep's runs are not finished, and are left out.")
    return comparison


def _runs_of(found: Sequence[tuple[Path, dict[str, Any] | None]]) -> list[FinishedRun]:
    """Those of some folders, each with its plan if it is a sweep's."""
    paths = [(path, plan) for folder, plan in found for path in _runs_in(folder, plan)]
    runs = []
    for run, (_, plan) in zip(read_runs([path for path, _ in paths]), paths, strict=True):
        if plan:
            run = replace(run, point=plan["points"].get(run.name), best_by=plan.get("best_by", run.best_by))
        runs.append(run)
    return runs


def _plan(folder: Path) -> dict[str, Any] | None:
    if not (folder / "sweep.json").exists():
        return None
    plan = read_json(folder / "sweep.json")
    check_format(plan.get("format_version"), SWEEP_FORMAT, folder / "sweep.json")
    return plan if plan["format_version"] == SWEEP_FORMAT else upgrade_plan(plan)


def _runs_in(path: Path, plan: dict[str, Any] | None) -> list[Path]:
    """The run itself, or those of a sweep's folder in the sweep's order."""
    if plan:
        return [path / name for name in plan["runs"] if (path / name / "metrics.json").exists()]
    if not ((path / "run.json").exists() and (path / "metrics.json").exists()):
        raise UserError(f"{path} is neither a finished run nor a sweep's folder, nor a probe's.")
    return [path]


def read_runs(paths: Sequence[Path]) -> list[FinishedRun]:
    if not paths:
        raise UserError("No run is finished, so there is nothing to compare.")
    runs = []
    for path in paths:
        manifest = read_manifest(path)
        config = read_config(path, manifest)
        check_results(path, manifest)
        settings = essential(dict(flatten(config)))
        metrics = read_json(path / "metrics.json")
        name = _name(config, metrics)
        runs.append(FinishedRun(path, name, name, settings, manifest, metrics))
    return _labelled(runs)


def _name(config: Mapping[str, Any], metrics: Mapping[str, Mapping[str, Any]]) -> str:
    """A shipped experiment that asks any model says less than the model's name, which its results state."""
    model = next(iter(metrics.values()), {}).get("model")
    own = str(model) if model and config["name"] in shipped() else config["name"]
    return config.get("variant") or own


def _labelled(runs: Sequence[FinishedRun]) -> list[FinishedRun]:
    """Runs that share a name, but differ in anything beside the seed, are told apart and so never averaged."""
    runs = in_the_same_terms(runs)
    return [replace(run, variant=_label(run, [other for other in runs if other.name == run.name])) for run in runs]


def _label(run: FinishedRun, namesakes: Sequence[FinishedRun]) -> str:
    departures = [key for key in _departures(run) if key != "name"]
    details = _settings_apart(run, namesakes, departures) + _inputs_apart(run, namesakes, departures)
    marks = list(run.manifest["approximations"])
    if any("overlap" in scores for scores in run.metrics.values()):
        marks.append("overlap")
    if "results" in departures:
        marks.append("evaluated again")
    return marked(f"{run.name} ({', '.join(details)})" if details else run.name, marks)


def _settings_apart(run: FinishedRun, namesakes: Sequence[FinishedRun], departures: Sequence[str]) -> list[str]:
    """Its values of the settings in which its namesakes differ, or a hash of them if there are many."""

    def spelt_out(keys: Sequence[str]) -> list[str]:
        return [f"{key.rpartition('.')[2]}={run.settings.get(key)}" for key in keys]

    differing = sorted({key for other in namesakes for key in _other_settings(run, other)} - set(departures))
    always_shown = spelt_out([key for key in departures if key in run.settings])
    if len(differing) > _MOST_SPELT_OUT:
        return [digest([run.settings.get(key) for key in differing])[:6], *always_shown]
    return [*spelt_out(differing), *always_shown]


def _inputs_apart(run: FinishedRun, namesakes: Sequence[FinishedRun], departures: Sequence[str]) -> list[str]:
    """A hash of the inputs in which it differs where no setting tells it apart."""
    inputs = _inputs(run)
    alike = [other for other in namesakes if not _other_settings(run, other)]
    differing = {key for other in alike for key in _other_inputs(run, other)}
    if not any(key in run.settings for key in departures):
        differing |= inputs.keys() & set(departures)
    if not differing:
        return []
    what = min(differing).removeprefix("file.")
    if len(differing) > 1:
        what += f" and {len(differing) - 1} more"
    return [f"{what}: {digest([inputs[key] for key in sorted(differing)])[:6]}"]


def _departures(run: FinishedRun) -> list[str]:
    """What sets an evaluation apart from its training run's own, even if that is not compared beside it."""
    keys = list(run.manifest.get("differs_in", ()))
    if run.settings.get("data.shuffle_images"):
        keys.append("data.shuffle_images")
    return list(dict.fromkeys(keys))


def _other_settings(first: FinishedRun, second: FinishedRun) -> set[str]:
    ours, theirs = first.settings, second.settings
    keys = {key for key in {*ours, *theirs} if ours.get(key) != theirs.get(key) and key not in _WITHIN_A_VARIANT}
    if bool(first.holdout) != bool(second.holdout):
        return {key for key in keys if not key.startswith(_SET_BY_A_HOLDOUT)}
    return keys


def _inputs(run: FinishedRun) -> dict[str, Any]:
    """The fingerprints of its data and weights, and of the user's own code."""
    own_code = {name: value for name, value in run.manifest["code"].items() if not name.startswith("compvqa/")}
    return {**run.manifest["data"], **own_code}


def _other_inputs(first: FinishedRun, second: FinishedRun) -> set[str]:
    """Mined sets and the answer list follow the hold-out. An input that only one run has is no difference."""
    ours, theirs = _inputs(first), _inputs(second)
    keys = {key for key in ours.keys() & theirs.keys() if ours[key] != theirs[key]}
    return {key for key in keys if first.holdout == second.holdout or not key.startswith(("mining.", "answers"))}
