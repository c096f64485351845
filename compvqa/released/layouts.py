"""Released tables of the built-in data sets and report sections, filled from the plug-ins that now own those facts."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from compvqa.evaluation.benchmarks.rephrasings import REPHRASINGS
from compvqa.evaluation.benchmarks.sps.files import PATTERNS, side_files
from compvqa.evaluation.benchmarks.sps.report import CONSISTENCY, SIDES
from compvqa.evaluation.reports.run_records import ACCURACY, GROUNDING, NOVEL
from compvqa.sources.corpus.settings import CorpusSettings
from compvqa.sources.datasets.gqa import read_gqa
from compvqa.sources.datasets.plugin import Alternatives, find_split
from compvqa.sources.datasets.vqa import read_vqa
from compvqa.sources.errors import UserError, suggestion
from compvqa.sources.questions.table import Reader
from compvqa.sources.registry import data_set_class


@dataclass(frozen=True)
class Layout:
    splits: dict[str, Alternatives]
    sps_files: Alternatives  # with {kind} and {side}
    read: Reader
    write_predictions: Callable[[Path, Mapping[str, str]], None]

    def alternatives(self, split: str) -> Alternatives:
        if (found := side_files(self.sps_files, split) or self.splits.get(split)) is None:
            raise UserError(f"Unknown split '{split}'. {suggestion(split, self.splits)}")
        return found

    def find(self, split: str, root: Path) -> tuple[list[Path], str | None]:
        """The split's files, or else a description of what is missing."""
        found = find_split(split, self.alternatives(split), root)
        return found.paths, next(iter(found.missing), None)


def _layout(name: str) -> Layout:
    settings = CorpusSettings(name=name)
    data_set, added = settings.data_set, (each.files.items() for each in settings.known_benchmarks())
    splits = {**data_set.splits, **{split: names for files in added for split, names in files}}
    return Layout(splits, PATTERNS[data_set.style], read_gqa if name == "gqa" else read_vqa, data_set.write_predictions)


LAYOUTS = {name: _layout(name) for name in ("gqa", "vqa2", "vqacp2", "table")}
CATALOGUE = {name: data_set_class(name).archives for name in ("gqa", "vqa2", "vqacp2")}
SECTIONS = (NOVEL, ACCURACY, CONSISTENCY, SIDES, REPHRASINGS, GROUNDING)
