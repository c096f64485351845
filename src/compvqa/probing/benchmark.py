"""`data.probes`: probes as a benchmark, which a run scores and reports as it does any other."""

import json
import re
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import PositiveInt, field_validator

from compvqa.evaluation.benchmarks.benchmark import Answered, AnsweredPair, Benchmark, Scores, Shown
from compvqa.evaluation.reports.run_records import Column, FinishedRun
from compvqa.probing.columns import INCONSISTENT, SECTIONS, probe_columns
from compvqa.probing.folder import row_of
from compvqa.probing.probe import Probe, ProbeInputs
from compvqa.probing.report import figures_table
from compvqa.probing.scoring import Judged, figures_by_probe, judge, notes_on_empty_answers
from compvqa.probing.selection import Selection, probe_classes
from compvqa.probing.variants import REWORDED, Variants, variants_of
from compvqa.sources.corpus.prepared import Corpus
from compvqa.sources.corpus.settings import likeliest_test
from compvqa.sources.errors import UserError
from compvqa.sources.io.files import locate
from compvqa.sources.settings import Settings, Text
from compvqa.sources.vision.store import Extract

_RECORDS = "records/{}.jsonl"  # in a run's folder, by the benchmark's name
_KEY = "data.probes"
_FLAG = re.compile("--(scenes|paraphrases) ")  # a probe's notes name its inputs as the command does
# What a run states in every entry of `metrics.json`, and so beside the probes' names.
STATED = """
    blind checkpoint controls features model normalisation notes overlap prompt selected_on self_checks sources split
    step stopped_at unknown_words unknown_words_variants
"""


class ProbeSettings(Settings):
    probes: list[str] = []  # the probes to score at the end of a run, by built-in name or import path
    # The split whose questions they change, one of `evaluate`; null for the test split among those.
    probe_split: Text | None = None
    probe_limit: PositiveInt | None = None  # the most pairs of each probe; every run gets the same ones
    # Scene graphs, for the probes that read them; null for those that lie beside the questions.
    probe_scenes: Text | None = None
    probe_paraphrases: Text | None = None  # a file of rewordings, for the probes that read one

    @field_validator("probes", mode="before")
    @classmethod
    def _as_on_the_command_line(cls, names: Any) -> Any:
        return [name.strip() for name in names.split(",")] if isinstance(names, str) else names

    @field_validator("probes")
    @classmethod
    def _can_be_loaded(cls, names: list[str]) -> list[str]:
        try:
            kinds = probe_classes(names, _KEY)
        except UserError as error:
            raise ValueError(str(error).removeprefix(f"{_KEY}: ").rstrip(".")) from error
        for kind in kinds:
            if kind.name in STATED.split():
                raise ValueError(f"a run's results use the name '{kind.name}' already. Rename {kind.__name__}'s")
        return names


class JudgedPairs(Benchmark):
    """Reports how often the two answers of a pair contradict each other. A subclass says which pairs, in `judged`."""

    sections = SECTIONS
    has_score_command = False  # `compvqa probe --predictions` scores another tool's answers

    @abstractmethod
    def judged(self, answered: Answered) -> list[Judged]:
        """Each pair with the model's two answers."""

    def flattened(self, scores: Scores) -> Scores:
        flat = dict(scores)
        for name, figures in _by_probe(scores).items():
            flat |= {self._flat_name(name, figure): value for figure, value in figures.items()}
            if figures["interval"]:
                flat[self._flat_name(name, "low")], flat[self._flat_name(name, "high")] = figures["interval"]
        return flat

    def notes(self, entry: str, answered: Answered, selected_on: str | None) -> list[str]:
        return notes_on_empty_answers(figures_by_probe(self.judged(answered)))

    def extra_files(self, answered: Answered) -> dict[str, str]:
        lines = (f"{json.dumps(row_of(each, {}))}\n" for each in self.judged(answered))
        return {_RECORDS.format(self.name): "".join(lines)}

    @classmethod
    def owns(cls, entry: str, scores: Mapping[str, Any]) -> bool:
        return entry == cls.name and "split" in scores

    @classmethod
    def columns(cls, run: FinishedRun, entry: str) -> Iterator[Column]:
        flat_names = {
            f"{name} {figure.replace('_', ' ')}": cls._flat_name(name, figure)
            for name, figures in _by_probe(run.metrics[entry]).items()
            for figure in figures
        }
        for section, name, parts in probe_columns(cls._rows_of(run)):
            yield Column(section, name, [run.with_controls(part, entry, flat_names[name]) for part in parts])

    @classmethod
    def pairs(cls, run: FinishedRun) -> Iterator[AnsweredPair]:
        scores = run.metrics.get(cls.name, {})
        if not cls.owns(cls.name, scores):
            return
        for row in cls._rows_of(run):
            photo = Shown(scores["split"], row["image_id"])
            second_photo = Shown(photo.split, row.get("variant_image_id", photo.image_id), row["mirrored"])
            yield AnsweredPair(
                kind=row["probe"],
                photos=(photo, second_photo),
                questions=(row["question"], row["variant_question"]),
                answers=(row["answer"], row["variant_answer"]),
                truth=row["truth"],
                failed=None if row["consistent"] is None else not row["consistent"],
            )

    @classmethod
    def summary(cls, entries: Mapping[str, Mapping[str, Any]]) -> list[str]:
        scores = entries[cls.name]
        by_probe = _by_probe(scores)
        if not by_probe:
            return []
        lines = ["", f"Probes of {scores['split']}, in percent:", figures_table(by_probe)]
        shuffled = scores.get("controls", {}).get("shuffled", {})
        keys = {name: cls._flat_name(name, "inconsistent") for name in by_probe}
        rates = [f"{name} {shuffled[key]:.1f}" for name, key in keys.items() if key in shuffled]
        if rates:
            lines.append(f"Inconsistent with the images shuffled: {', '.join(rates)}.")
        return lines

    @classmethod
    def _flat_name(cls, probe: str, figure: str) -> str:
        """A logger puts the entry's name in front, so a public set's `set/test` does not repeat it."""
        return f"{probe.removeprefix(f'{cls.name}/')}/{figure}"

    @classmethod
    def _rows_of(cls, run: FinishedRun) -> list[dict[str, Any]]:
        return [json.loads(line) for line in (run.path / _RECORDS.format(cls.name)).read_bytes().splitlines()]


class Probes(JudgedPairs):
    """The pairs that `data.probes` make of one split's questions."""

    name = "probes"
    settings_type = ProbeSettings
    plotted = INCONSISTENT

    def check(self) -> None:
        named = self.settings.probe_split
        if self.active and named and named not in self.data.evaluate:
            raise ValueError(f"probe_split is {named}, so that must be in data.evaluate too")
        if self.active and not self.data.evaluate:
            raise ValueError("probes change the questions of a split in data.evaluate, which names none")

    @property
    def _split(self) -> str:
        return self.settings.probe_split or likeliest_test(self.data.evaluate)

    def splits(self) -> list[str]:
        return [self._split]

    def used_classes(self) -> list[type[Probe]]:
        return probe_classes(self.settings.probes, _KEY)

    def derive(self, corpus: Corpus, extract: Extract | None) -> Variants:
        split = self._split
        files = corpus.files[self.data.source_of(split)]
        inputs = ProbeInputs(files, self._named_file("probe_scenes"), self._named_file("probe_paraphrases"))
        questions = list(corpus.tables[split].questions())
        selection = Selection(questions)  # the run's seed plays no part, so that all runs get the same pairs
        for kind in self.used_classes():
            selection.add(kind(inputs), self.settings.probe_limit)
        if extract is None:
            selection.drop_other_photos()
        notes = [_FLAG.sub(r"data.probe_\1=", note) for note in selection.notes]
        return variants_of(split, questions, selection.made, notes, extract)

    def _named_file(self, key: str) -> Path | None:
        name = getattr(self.settings, key)
        return locate(name, self.root, f"data.{key}") if name else None

    def score(self, answered: Answered) -> Scores:
        return {"split": self._split, **figures_by_probe(self.judged(answered))}

    def judged(self, answered: Answered) -> list[Judged]:
        variants = answered.derived[self.name]
        assert isinstance(variants, Variants)
        answers = {split: answered.predictions(split) for split in (variants.source, *variants.tables)}
        return [
            judge(probe, pair, *(answers[split][key] for split, key in places))
            for (probe, pair), places in zip(variants.pairs, variants.places, strict=True)
        ]

    def unknown_words(self, entry: str, rates: Mapping[str, float]) -> dict[str, float]:
        splits = {"unknown_words": self._split, "unknown_words_variants": REWORDED}
        return {figure: rates[split] for figure, split in splits.items() if split in rates}

    @classmethod
    def dashboard_keys(cls, config: Mapping[str, Any]) -> list[str]:
        kinds = probe_classes(config.get(_KEY, []), _KEY)
        return [f"{cls.name}/{kind.name}/{figure}" for kind in kinds for figure in ("inconsistent", "both_right")]


def _by_probe(scores: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The entry, less what the run states in it."""
    return {name: figures for name, figures in scores.items() if isinstance(figures, dict) and "interval" in figures}
