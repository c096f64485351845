"""`compvqa build-sps`: substitution pairs from a split's files."""

from argparse import Namespace
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

from compvqa.mining.sps.entities import GLIGEN, entity_pairs, gligen
from compvqa.mining.sps.pairs import write_pairs
from compvqa.mining.sps.referents import ReferentSubstitutions, read_hypernyms
from compvqa.mining.sps.words import WordSubstitutions
from compvqa.sources.datasets.gqa import read_gqa
from compvqa.sources.datasets.vqa import is_vqa_file, read_vqa, read_vqa_truth
from compvqa.sources.errors import UserError
from compvqa.sources.language.concept_words import words_of
from compvqa.sources.language.wordnet import WordNet
from compvqa.sources.progress import notice, progress
from compvqa.sources.questions.question import Question
from compvqa.sources.vision.object_boxes import read_objects
from compvqa.sources.vision.photos import Photos


def _read(paths: Sequence[Path]) -> Iterator[Question]:
    questions = read_vqa(paths) if any(map(is_vqa_file, paths)) else read_gqa(paths)
    return iter(progress(questions, f"reading {paths[0].name}", unit=" questions", unit_scale=True))


def _labelled(paths: Sequence[Path]) -> Iterator[Question]:
    for question in _read(paths):
        if not question.answers:
            raise UserError(f"Question {question.id} has no answer. For VQA, give the annotation file too.")
        yield question


def build_pairs(options: Namespace) -> str:
    questions = _labelled(options.questions)
    if options.kind == "word":
        if not options.vocabulary:
            notice("Without --vocabulary, a synonym is only sure to be new to these questions, not to training.")
        known = {word for question in _texts(options.vocabulary or options.questions) for word in words_of(question)}
        pairs = list(WordSubstitutions(WordNet(options.wordnet), known, options.keep).pairs(questions))
    elif options.kind == "referent":
        overrides = read_hypernyms(options.hypernyms) if options.hypernyms else {}
        pairs = list(
            ReferentSubstitutions(WordNet(options.wordnet), read_objects(options.scenes), overrides).pairs(questions)
        )
    else:
        photos = Photos(options.photos, "Name their folder with --photos.", [options.photos])
        load = cache(lambda: gligen(options.model or GLIGEN, options.steps))
        pairs = entity_pairs(questions, read_objects(options.scenes), photos, load, options.out)
    page = write_pairs(pairs, options.kind, "vqa2" if any(map(is_vqa_file, options.questions)) else "gqa", options.out)
    return f"Wrote {len(pairs)} {options.kind} pairs to {options.out}. Read a sample before using them: {page}"


def _texts(paths: Sequence[Path]) -> Iterator[str]:
    """File by file, since they may belong to several splits."""
    for path in paths:
        yield from (question.text for question in (read_vqa_truth([path]) if is_vqa_file(path) else read_gqa([path])))
