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
    prepare.add_argument("--download-only", action="store_true")
    command("train", _train, "train, then evaluate; the same command resumes", "NAME|FILE")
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

    download_inputs(experiment)
    if not options.download_only:
        mine(experiment, checked_corpus(experiment))
    print(f"{experiment.config.name} is {'downloaded' if options.download_only else 'prepared'}.")


def _train(options: Namespace) -> int:
    experiment = _experiment(options)
    from compvqa.callbacks.stop_signals import Interrupted
    from compvqa.sources.progress import notice
    from compvqa.training import train

    try:
        _show(train(experiment))
    except Interrupted as stop:
        notice(str(stop))
        return Interrupted.EXIT_STATUS
    return 0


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
