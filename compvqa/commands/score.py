"""`compvqa score`: scores anyone's predictions, with a data set's scorer or a benchmark. Imports no torch."""

import inspect
from argparse import ArgumentParser, Namespace
from typing import Any

from compvqa.evaluation.benchmarks.benchmark import settings_for_scoring
from compvqa.evaluation.metrics.scorer import scorer_class, scorer_of
from compvqa.sources.datasets import DataSet
from compvqa.sources.registry import BENCHMARK_BASE, BENCHMARKS, DATA_SET_BASE, DATA_SETS, data_set_class, load_class


def _data_sets() -> dict[str, str]:
    """Each one's name under `score`, with its `data.name`."""
    return {command: name for name in DATA_SETS if (command := data_set_class(name).command)}


def _plugin(name: str) -> Any:
    built_in = {command: DATA_SETS[each] for command, each in _data_sets().items()} | BENCHMARKS
    return load_class(name, "data set or benchmark", built_in, [DATA_SET_BASE, BENCHMARK_BASE], "score")


def add_arguments(score: ArgumentParser, own: str | None = None) -> None:
    """One subcommand per plug-in. `own` is the import path of a user's."""
    score.epilog = "A data set or benchmark of your own is named by import path."
    subcommands = score.add_subparsers(dest="benchmark", required=True)
    for name in filter(None, [*_data_sets(), *BENCHMARKS, own]):
        kind = _plugin(name)
        if issubclass(kind, DataSet):
            kind = scorer_class(kind) if name != own else type(scorer_of(settings_for_scoring(name).data_set))
        text = (inspect.getdoc(kind) or "").partition("\n")[0]
        parser = subcommands.add_parser(name, help=text.replace("%", "%%"), description=text)
        kind.add_arguments(parser)
        parser.add_argument("--json", action="store_true", help="print one JSON object")


def score_files(options: Namespace) -> dict[str, Any]:
    name = options.benchmark
    if not issubclass(kind := _plugin(name), DataSet):
        return kind.score_files(options)
    return scorer_of(settings_for_scoring(_data_sets().get(name, name)).data_set).score_files(options)
