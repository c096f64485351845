"""The pairs of CARETS (Jimenez, Russakovsky and Narasimhan, 2022) by its authors' rules: a probe, and a benchmark."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from pydantic import BaseModel

from compvqa.evaluation.benchmarks.benchmark import Answered, Scores
from compvqa.probing.benchmark import JudgedPairs
from compvqa.probing.probe import Pair, Probe, ProbeInputs, Reply
from compvqa.probing.scoring import Judged, figures_by_probe, judge
from compvqa.sources.datasets.gqa import read_gqa
from compvqa.sources.errors import UserError, first_line, some_of
from compvqa.sources.io.files import find_file, read_lines
from compvqa.sources.io.yaml_errors import invalid_yaml
from compvqa.sources.questions.question import Question
from compvqa.sources.questions.table import QuestionTable
from compvqa.sources.settings import Settings, Text, validated

_CONFIGS = ("configs/default.yml", "default.yml")  # in the authors' checkout, or beside the questions
_PARTS_OF_AN_ID = 3  # an original's id, joined by "-"; its partner's id adds a fourth
# By a test's `eval_type`, whether the answers to an original and its partner are consistent.
_RULES: dict[str, Callable[[Reply, Reply], bool]] = {
    "invariance": lambda original, variant: variant.answer == original.answer,
    "directional_expectation": lambda original, variant: variant.answer != original.answer,
    "ontological_invariance": lambda original, variant: variant.answer == original.answer or not original.is_right,
}


class _Test(BaseModel):
    eval_type: str
    files: list[str]


class _Config(BaseModel):
    files_root: str = "."
    tests: dict[str, _Test]


class _Suite(NamedTuple):
    tests: dict[str, _Test]
    files: dict[str, Path | None]  # by the name that a test lists; None for one that is absent


class Carets(Probe):
    """Each test of the folder's `default.yml` is reported as `carets/<test>`."""

    name = "carets"
    by_default = False
    changes_photo = True
    _unpaired = 0

    @classmethod
    def read(cls, paths: Sequence[Path]) -> list[Question] | None:
        """Ids repeat between the files, so each becomes `<file>/<id>`."""
        suite = _suite_in(paths)
        if suite is None:
            return None
        questions = []
        for name, path in suite.files.items():
            for question in read_gqa([path] if path else []):
                question.id = f"{name}/{question.id}"
                questions.append(question)
        return questions

    def obstacle(self, questions: Sequence[Question]) -> str | None:
        if _suite_in(self.inputs.files) is None:
            return (
                f"in place of the questions, it needs CARETS's folder, which holds {' or '.join(_CONFIGS)}. "
                "A run takes that as data.carets_root"
            )
        return None

    def pairs(self, questions: Sequence[Question]) -> Iterator[Pair]:
        by_file: dict[str, dict[str, Question]] = {}
        for question in questions:
            name, _, key = question.id.rpartition("/")
            by_file.setdefault(name, {})[key] = question
        paired = set()
        for title, test in self._suite.tests.items():
            for name in test.files:
                rows = by_file.get(name, {})
                for key, partner in rows.items():
                    original = rows.get("-".join(key.split("-")[:_PARTS_OF_AN_ID]))
                    if original and original is not partner:
                        paired |= {original.id, partner.id}
                        yield Pair(f"{self.name}/{title}", original, partner, name.removesuffix("_test.json"))
        self._unpaired = len(questions) - len(paired)

    def is_consistent(self, pair: Pair, original: Reply, variant: Reply) -> bool:
        test = self._suite.tests[pair.probe.removeprefix(f"{self.name}/")]
        return _RULES[test.eval_type](original, variant)

    def notes(self) -> list[str]:
        notes = [
            f"{self.name}/{title} lacks the pairs of {name}, which default.yml lists and the folder does not hold."
            for title, test in self._suite.tests.items()
            for name in test.files
            if self._suite.files[name] is None
        ]
        if self._unpaired:
            notes.append(f"{self._unpaired} of CARETS's questions have no partner in their file, and are left out.")
        return notes

    def question_files(self) -> list[Path]:
        return list(filter(None, self._suite.files.values()))

    @cached_property
    def _suite(self) -> _Suite:
        return _suite_in(self.inputs.files) or _Suite({}, {})


class CaretsSettings(Settings):
    carets_root: Text | None = None  # CARETS's folder, to score it at the end of a run; its photos are GQA's


class CaretsBenchmark(JudgedPairs):
    """The probe's pairs in a run, as a split of their own on GQA's val photos."""

    name = "carets"
    settings_type = CaretsSettings
    style = "gqa"
    based_on = "val"
    files = {name: [[config] for config in _CONFIGS]}
    headings = {name: "CARETS"}

    @property
    def active(self) -> bool:
        return bool(self.settings.carets_root)

    def other_files(self) -> list[Path]:
        configs = (self.root / name for name in _CONFIGS)
        return [*filter(Path.is_file, configs), *self._probe.question_files()]

    def open_table(self, split: str, paths: Sequence[Path]) -> QuestionTable:
        def distinct_carets_questions(paths: Sequence[Path]) -> Iterator[Question]:
            """An original stands in the files of several tests, and is asked once."""
            yield from {_asked(question): question for question in self._questions}.values()

        return self._converted(self.other_files(), distinct_carets_questions)

    def score(self, answered: Answered) -> Scores:
        return {"split": self.name, **figures_by_probe(self.judged(answered))}

    def judged(self, answered: Answered) -> list[Judged]:
        predictions = answered.predictions(self.name)
        answers = {_asked(question): predictions[question.id] for question in answered.questions(self.name)}
        return [
            judge(self._probe, pair, answers[_asked(pair.original)], answers[_asked(pair.variant)])
            for pair in self._probe.pairs(self._questions)
        ]

    def notes(self, entry: str, answered: Answered, selected_on: str | None) -> list[str]:
        return [*super().notes(entry, answered, selected_on), *self._probe.notes()]

    @classmethod
    def dashboard_keys(cls, config: Mapping[str, Any]) -> list[str]:
        """None, since only its folder knows the tests' names."""
        return []

    @cached_property
    def _probe(self) -> Carets:
        return Carets(ProbeInputs([self.root]))

    @cached_property
    def _questions(self) -> list[Question]:
        return Carets.read([self.root]) or []


def _asked(question: Question) -> tuple[str, str]:
    return question.image_id, question.text


def _suite_in(paths: Sequence[Path]) -> _Suite | None:
    """None unless `paths` is CARETS's folder."""
    if len(paths) != 1:
        return None
    folder = paths[0]
    path = next((folder / name for name in _CONFIGS if (folder / name).is_file()), None)
    if path is None:
        return None
    config = _read_config(path)
    root = folder / config.files_root
    if not root.is_dir():
        root = folder
    files = {name: find_file(root, name) for test in config.tests.values() for name in test.files}
    if not any(files.values()):
        raise UserError(f"{root} holds none of the files that {path} lists ({some_of(files, 2)}). Check `files_root`.")
    return _Suite(config.tests, files)


def _read_config(path: Path) -> _Config:
    text = "\n".join(read_lines(path))
    try:
        config = validated(_Config, yaml.safe_load(text) or {})
    except yaml.MarkedYAMLError as error:
        raise invalid_yaml(path, text.encode(), error) from error
    except (yaml.YAMLError, UserError) as error:
        raise UserError(f"{path} is not a configuration of CARETS: {first_line(error)}") from error
    for title, test in config.tests.items():
        if test.eval_type not in _RULES:
            raise UserError(f"{path}: the `eval_type` of {title} is '{test.eval_type}'. Use {' or '.join(_RULES)}.")
    return config
