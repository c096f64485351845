"""A probe's variants of the training questions, with the answers that follow from the true ones."""

import ast
import os
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from uuid import uuid4

import pyarrow as pa

from compvqa import probing
from compvqa.mining.step import Mine, MiningSettings, MiningStep
from compvqa.probing import Pair, Probe, ProbeInputs
from compvqa.probing.probe import NO_ANSWER, comparable
from compvqa.probing.selection import probe_classes
from compvqa.sources.cache import Artefact, build_once, digest
from compvqa.sources.cache.hashes import sha256
from compvqa.sources.corpus import Corpus
from compvqa.sources.errors import UserError
from compvqa.sources.fingerprints import helper_files, texts_fingerprint
from compvqa.sources.io.files import locate
from compvqa.sources.language import concept_words
from compvqa.sources.progress import progress
from compvqa.sources.questions import answer_text, holdout, skills
from compvqa.sources.questions.question import Question
from compvqa.sources.settings import Text

_FILE = "variants.arrow"
_SCHEMA = pa.schema(
    {
        "id": pa.string(),
        "image_id": pa.string(),
        "question": pa.large_string(),
        "variant": pa.large_string(),
        "same_answer": pa.bool_(),
        "answers": pa.list_(pa.string()),
        "scores": pa.list_(pa.float32()),
    }
)


class ProbeVariantSettings(MiningSettings):
    probe: Text = "synonym"  # one that changes only the question, by built-in name or import path
    # The training photos' scene graphs, for a probe that reads them; null for those that lie beside the questions.
    scenes: Text | None = None


class ProbeVariants(MiningStep):
    """A probe's variant of each labelled training question that has one, unless that falls under the hold-out."""

    settings_type = ProbeVariantSettings
    settings: ProbeVariantSettings

    def used_classes(self) -> list[type]:
        return [self._kind]

    def taught(self) -> list[str]:
        return [self._kind.name, *self._kind.overlaps]

    def check(self, corpus: Corpus) -> None:
        self._probe(corpus)

    def build(self, mine: Mine) -> Artefact:
        corpus = mine.corpus
        probe = self._probe(corpus)
        key = {
            "questions": corpus.train.artefact.fingerprint,
            "probe": self.settings.probe,
            "code": _code_fingerprint(type(probe)),
            "files": [sha256(Path(path)) for path in probe.data_files()],
        }
        if corpus.holdout:
            key["holdout"] = digest([repr(corpus.holdout.rule), corpus.holdout.train_rows.tolist()])
        made = build_once("probe_variants", key, lambda folder: _write(folder, probe, corpus))
        # A run knows the variants by their content, so an edit that changes none of them does not stop its resuming.
        return replace(made, key={"variants": made.report["content"]})

    def check_mined(self, artefact: Artefact) -> None:
        if not artefact.report["same_answer"] + artefact.report["other_answer"]:
            raise UserError(
                f"The probe {self._kind.name} makes no variant of any training question, so there is nothing to train "
                "on. Choose another."
            )

    def table(self, mine: Mine, artefact: Artefact) -> pa.Table:
        """Each question that has a `variant`, with that one's `answers`, `scores` and `same_answer`."""
        return pa.ipc.open_file(pa.memory_map(str(artefact.folder / _FILE))).read_all()

    @property
    def _kind(self) -> type[Probe]:
        return probe_classes([self.settings.probe], "mining.probe_variants.probe")[0]

    def _probe(self, corpus: Corpus) -> Probe:
        data, named = corpus.settings, self.settings.scenes
        scenes = locate(named, corpus.root, "the probe's `scenes` under mining") if named else None
        return self._kind(ProbeInputs(corpus.files[data.source_of(data.train)], scenes))


def _write(folder: Path, probe: Probe, corpus: Corpus) -> dict[str, Any]:
    hidden = set(corpus.holdout.train_rows.tolist()) if corpus.holdout else set()
    questions = [question for row, question in enumerate(corpus.train.questions()) if row not in hidden]
    if obstacle := probe.obstacle(questions):
        raise UserError(f"The probe {probe.name} cannot apply to the training questions: {obstacle.removesuffix('.')}.")
    counts = Counter[str]()
    lines = []
    for pair in _first_pairs(probe, questions):
        if corpus.holdout and corpus.holdout.rule.covers(pair.variant.text):
            counts["held_out"] += 1
        elif line := _line_of(probe, pair):
            counts["same_answer" if line["same_answer"] else "other_answer"] += 1
            lines.append(line)
    with pa.ipc.new_file(str(folder / _FILE), _SCHEMA) as writer:
        writer.write_table(pa.Table.from_pylist(lines, _SCHEMA))

    summary = f"The probe {probe.name} gives {len(lines)} of {len(questions)} training questions a variant"
    if counts["other_answer"]:
        summary += f", {counts['other_answer']} of them with another answer"
    if counts["held_out"]:
        summary += f". {counts['held_out']} more fall under the hold-out, and are left out"
    return {
        "questions": len(questions),
        **{name: counts[name] for name in ("same_answer", "other_answer", "held_out")},
        "content": texts_fingerprint(map(ascii, lines)),
        "summary": f"{summary}.",
    }


def _first_pairs(probe: Probe, questions: Sequence[Question]) -> Iterator[Pair]:
    """One for each of the questions that has any."""
    waiting = {question.id for question in questions}
    for pair in progress(probe.pairs(questions), f"making {probe.name} variants", unit=" variants"):
        if pair.mirrored or pair.variant.image_id != pair.original.image_id:
            raise UserError(
                f"The probe {probe.name} changes the photo of question {pair.original.id}. "
                "Training takes only a probe that changes the question alone."
            )
        if pair.original.id in waiting:
            waiting.remove(pair.original.id)
            yield pair


def _line_of(probe: Probe, pair: Pair) -> dict[str, Any] | None:
    """None if no answer follows from the true one."""
    original, variant = pair.original, pair.variant
    kind = type(probe)
    judges_otherwise = kind.is_consistent is not Probe.is_consistent and kind.expected is Probe.expected
    if judges_otherwise and variant.id == original.id:  # the variant's answers are mere copies
        raise UserError(
            f"The probe {probe.name} has an `is_consistent` of its own, but no `expected`, so nothing says which "
            "answer a variant should be trained on. Define `expected`, even if it only returns its argument."
        )
    if variant.main_answer in (None, NO_ANSWER):
        return None
    scores: dict[str, float] = {}
    for answer, score in zip(variant.targets, variant.target_scores, strict=True):
        if answer != NO_ANSWER:
            scores[answer] = max(score, scores.get(answer, 0))
    return {
        "id": original.id,
        "image_id": original.image_id,
        "question": original.text,
        "variant": variant.text,
        "same_answer": not judges_otherwise and _truth(variant) == _truth(original),
        "answers": list(scores),
        "scores": list(scores.values()),
    }


def _truth(question: Question) -> list[str]:
    return [comparable(answer) for answer in (question.main_answer or "", *question.targets)]


def _code_fingerprint(kind: type[Probe]) -> str:
    """Of our probes with their lists, and of a user's modules with their helpers and the files that they name."""
    folder = Path(probing.__file__).parent
    files = [*sorted(folder.rglob("*.py")), *sorted(folder.rglob("*.yaml")), Path(__file__)]
    files += [Path(str(module.__file__)) for module in (answer_text, concept_words, holdout, skills)]
    names = [each.__module__ for each in kind.__mro__ if issubclass(each, Probe)]
    own = [name for name in dict.fromkeys(names) if not name.startswith("compvqa.")]
    sources = [Path(getattr(sys.modules.get(name), "__file__", None) or "") for name in own]
    if not all(source.is_file() for source in sources):  # as in a notebook, where an edit leaves no trace
        return uuid4().hex
    for source in (*sources, *helper_files(own).values()):
        files += [source, *_files_named_in(source)]
    return digest(list(map(sha256, files)))


def _files_named_in(source: Path) -> list[Path]:
    """Those that a text in the code names, such as a word list, beside it or in the working folder."""
    nodes = ast.walk(ast.parse(source.read_bytes()))
    texts = {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    paths = (folder / text for text in sorted(texts) for folder in (source.parent, Path()))
    return [path for path in paths if os.path.isfile(path)]  # noqa: PTH113 - pathlib raises for a long text
