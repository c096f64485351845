"""The `compvqa` command. Each subcommand imports what it needs, so that the light ones start at once."""

import json
import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from compvqa import __version__
from compvqa.sources.errors import UserError

_RULES = ("official", "legacy", "normalized")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options, rest = parser.parse_known_args(arguments)
    if rest and (not hasattr(options, "overrides") or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    options.overrides = getattr(options, "overrides", []) + rest  # overrides may follow a flag
    try:
        return options.run(options) or 0
    except UserError as error:
        print(f"compvqa: {error}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except OSError as error:
        if error.errno is None:
            raise
        place = f" ({error.filename})" if error.filename else ""
        print(
            f"compvqa: {error.strerror}{place}. Put that right, and the same command goes on.",
            file=sys.stderr,
        )
        return 2
    except KeyboardInterrupt:
        print("compvqa: interrupted. The same command goes on from the last saved state.", file=sys.stderr)
        return 130


def _parser() -> ArgumentParser:
    parser = ArgumentParser(prog="compvqa", description="Compositional generalisation in visual question answering.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Callable[[Namespace], int | None], text: str, target: str = "") -> ArgumentParser:
        subparser = commands.add_parser(name, help=text, description=text)
        subparser.set_defaults(run=run)
        if target:
            subparser.add_argument("name", metavar=target)
        if target or name == "demo":
            subparser.add_argument("overrides", nargs="*", default=[], metavar="key=value")
        return subparser

    command("list", _list, "list the shipped experiments")
    command("config", _config, "check an experiment and print its resolved config", "NAME|FILE")
    data = command("data", _data, "download a data set into data.root, resumably", "gqa|vqa2")
    data.add_argument("--only", nargs="+", choices=("questions", "features", "photos"))
    data.add_argument("--mirror", metavar="URL", help="a server that has the same archives under this URL")
    prepare = command("prepare", _prepare, "fetch, convert and mine what an experiment needs", "NAME|FILE")
    network = prepare.add_mutually_exclusive_group()
    network.add_argument("--download-only", action="store_true", help="stop once training would need no network")
    network.add_argument("--no-download", action="store_true", help="fetch no data set")
    prepare.add_argument("--array", type=int, metavar="N", help="share the work among N jobs on the cluster")
    train = command("train", _train, "train, then evaluate; the same command resumes", "NAME|FILE")
    for submits in (prepare, train):
        submits.add_argument("--print-script", action="store_true", help="write and print the job, without submitting")
        submits.add_argument("--here", action="store_true", help="run on this machine even if a cluster is set")
    command("eval", _eval, "evaluate a finished run, or an experiment's initial weights", "RUN|NAME")
    command("holdouts", _holdouts, "count the skills paper's 17 hold-outs in an experiment's data", "NAME|FILE")
    command("demo", _demo, "train a baseline, SUPS and its control on the toy world")
    _add_scorers(command("score", _score, "score anyone's predictions"))
    return parser


def _add_scorers(score: ArgumentParser) -> None:
    benchmarks = score.add_subparsers(dest="benchmark", required=True)
    gqa = benchmarks.add_parser("gqa", help="GQA's official metrics")
    gqa.add_argument("--choices", type=Path, nargs="+", metavar="FILE", help="for validity and plausibility")
    gqa.add_argument("--attentions", type=Path, metavar="FILE", help="for grounding")
    gqa.add_argument("--scenes", type=Path, metavar="FILE", help="scene graphs, for grounding")
    vqa = benchmarks.add_parser("vqa", help="VQA accuracy")
    sps = benchmarks.add_parser("sps", help="accuracy and consistency on a substitution pair")
    for single in (gqa, vqa):
        single.add_argument("--truth", type=Path, nargs="+", required=True, metavar="FILE")
        single.add_argument("--predictions", type=Path, required=True, metavar="FILE")
        single.add_argument("--partial", action="store_true", help="score only the questions that have a prediction")
    for name in ("--truth", "--predictions"):
        sps.add_argument(name, type=Path, nargs=2, required=True, metavar=("A", "B"))
    for with_rule in (vqa, sps):
        with_rule.add_argument("--rule", choices=_RULES, default="official", help="VQA's answer normalisation")
    for each in (gqa, vqa, sps):
        each.add_argument("--json", action="store_true")


def _experiment(options: Namespace) -> Any:
    from compvqa.experiment_files import compose, find_experiment

    values = compose(find_experiment(options.name), options.overrides)  # a wrong name fails before torch loads
    from compvqa.config import check_experiment

    return check_experiment(values)


def _list(options: Namespace) -> None:
    from compvqa.experiment_files import headline, shipped

    width = max(map(len, shipped()))
    for name, path in shipped().items():
        print(f"{name:{width}}  {headline(path)}")


def _config(options: Namespace) -> None:
    print(_experiment(options).to_yaml(), end="")


def _data(options: Namespace) -> None:
    from compvqa.sources.catalogue import fetch_data_set

    root = Path("data", options.name)
    for override in options.overrides:
        if not override.startswith("data.root="):
            raise UserError(f"`compvqa data` takes only data.root=FOLDER, not '{override}'.")
        root = Path(override.removeprefix("data.root=")).expanduser()
    fetch_data_set(options.name, root, options.only, options.mirror)


def _prepare(options: Namespace) -> None:
    experiment = _experiment(options)
    from compvqa.preparation import checked_corpus, download_inputs, mine
    from compvqa.preparation_helpers import preparation_helpers

    if not (options.no_download or options.print_script):
        download_inputs(experiment)
    if options.download_only:
        print(f"{experiment.config.name} is downloaded.")
    elif not _sent_to_cluster(experiment, options, array=options.array or 1):
        with preparation_helpers(experiment):
            mine(experiment, checked_corpus(experiment))
        print(f"{experiment.config.name} is prepared.")


def _train(options: Namespace) -> int:
    experiment = _experiment(options)
    from compvqa.callbacks.stop_signals import Interrupted
    from compvqa.training import train

    try:
        if not _sent_to_cluster(experiment, options):
            _show(train(experiment))
    except Interrupted as stop:
        return _report_stop(stop)
    return 0


def _sent_to_cluster(experiment: Any, options: Namespace, array: int | None = None) -> bool:
    from compvqa.submission import submit, write_job

    if options.print_script:
        print(write_job(experiment, array).read_text(), end="")
    elif (experiment.config.cluster and not options.here) or getattr(options, "array", None):
        print(submit(experiment, array))
    else:
        return False
    return True


def _report_stop(stop: Any) -> int:
    """Only the first rank fails, since launchers kill it as soon as another does; torchrun needs all to."""
    from compvqa.slurm_script import REQUEUE_VARIABLE
    from compvqa.sources.progress import launcher_rank

    if launcher_rank() != 0:
        return stop.EXIT_STATUS if "TORCHELASTIC_RUN_ID" in os.environ else 0
    print(stop, file=sys.stderr)
    if REQUEUE_VARIABLE in os.environ:
        Path(os.environ[REQUEUE_VARIABLE]).touch()
    return stop.EXIT_STATUS


def _eval(options: Namespace) -> None:
    if Path(options.name).is_dir():
        from compvqa.evaluating import evaluate_run

        _show(evaluate_run(Path(options.name), options.overrides))
    else:
        experiment = _experiment(options)
        from compvqa.evaluating import evaluate_initial_weights

        _show(evaluate_initial_weights(experiment))


def _show(run: Any) -> None:
    from compvqa.evaluation.text_tables import describe_metrics
    from compvqa.sources.progress import launcher_rank

    if launcher_rank() == 0:
        print(f"{describe_metrics(run.metrics())}\nResults are in {run.path}")


def _holdouts(options: Namespace) -> None:
    experiment = _experiment(options)
    from compvqa.evaluation.text_tables import text_table
    from compvqa.holdouts import holdout_sizes

    print(text_table(holdout_sizes(experiment.config.data)))


def _demo(options: Namespace) -> None:
    from compvqa.demo import run_demo

    print(run_demo(options.overrides))


def _score(options: Namespace) -> None:
    from compvqa.evaluation.text_tables import describe_scores
    from compvqa.scoring import score_files

    scores = score_files(options)
    print(json.dumps(scores) if options.json else describe_scores(scores))
