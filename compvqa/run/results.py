"""Answers the evaluation splits, and writes predictions, per-question records and metrics."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from lightning import Callback, Trainer

from compvqa.config import Experiment
from compvqa.datamodules import VqaDataModule
from compvqa.evaluation.metrics.grounding_recall import grounding_cases, grounding_recall
from compvqa.evaluation.splits import question_scorer, score_all
from compvqa.lightning_modules import Backbone, VqaModule
from compvqa.run.examples import sample_examples
from compvqa.run.folder import RunFolder
from compvqa.run.published import published_figures
from compvqa.run.region_ranking import rank_cases
from compvqa.sources.atomic import atomic_file, write_json, write_text
from compvqa.sources.corpus import Corpus
from compvqa.sources.datasets.layouts import LAYOUTS
from compvqa.sources.language.concept_words import ConceptMatcher
from compvqa.sources.progress import progress
from compvqa.sources.questions.holdout import MIN_TEST
from compvqa.sources.questions.skills import skill_of

Metrics = dict[str, dict[str, Any]]
_PHOTO_LIST = "redrawn_photos.txt"
_RECORD = pa.schema(
    [
        *((name, pa.string()) for name in ("id", "image_id", "text", "truth", "prediction")),
        ("score", pa.float64()),
        ("skill", pa.string()),
        ("concepts", pa.list_(pa.string())),
        ("answers", pa.list_(pa.string())),
        ("balanced", pa.bool_()),
        ("rephrasing_of", pa.string()),
    ],
    metadata={"format_version": "1"},
)


class EvaluationProgress(Callback):
    def on_validation_start(self, trainer: Trainer, pl_module: Any) -> None:
        total = sum(trainer.num_test_batches if trainer.testing else trainer.num_val_batches)
        self._bar = progress(None, "evaluating", total=total, leave=False, disable=not trainer.is_global_zero)

    def on_validation_batch_end(self, *arguments: Any, **options: Any) -> None:
        self._bar.update()

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._bar.close()

    on_test_start, on_test_batch_end, on_test_end = (
        on_validation_start,
        on_validation_batch_end,
        on_validation_end,
    )


@dataclass(frozen=True)
class Outputs:
    """What a model gave, per evaluation split."""

    answers: dict[str, list[str]]
    grounding: dict[str, dict[str, Any]] = field(default_factory=dict)  # `recall`, and its `mentions`
    unknown_words: dict[str, float] = field(default_factory=dict)
    examples: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    raw_answers: dict[str, list[str]] = field(default_factory=dict)  # before they were normalised
    notes: list[str] = field(default_factory=list)


def mined_concepts(mining: Mapping[str, Any]) -> list[str] | None:
    return mining.get("concepts", {}).get("concepts")


def run_model(trainer: Trainer, module: VqaModule, data: VqaDataModule, concepts: list[str] | None = None) -> Outputs:
    """Every rank takes part, and gets every answer. The first rank alone measures grounding."""
    answers, grounding, examples = {}, {}, {}
    for split in data.corpus.settings.evaluation_splits:
        data.test_split = split
        trainer.test(module, datamodule=data, verbose=False)
        answers[split] = module.answers
    if trainer.is_global_zero and not data.settings.shuffle_images:
        backbone = module.backbone.to(trainer.strategy.root_device)
        examples = sample_examples(backbone, data.corpus, concepts)
        found = {split: _grounding(backbone, data.corpus, split) for split in data.settings.evaluate}
        grounding = {split: scores for split, scores in found.items() if scores}
    texts = {split: data.corpus.tables[split].distinct_texts() for split in answers if trainer.is_global_zero}
    unknown = {
        split: data.tokeniser.unknown_rate(each, np.bincount(rows).tolist()) for split, (each, rows) in texts.items()
    }
    return Outputs(answers, grounding, unknown, examples)


def _grounding(backbone: Backbone, corpus: Corpus, split: str) -> dict[str, Any] | None:
    if not (cases := grounding_cases(corpus, split)):
        return None
    rankings, table, rows = rank_cases(backbone, corpus, split, cases), corpus.tables[split], [c.row for c in cases]
    mentions = {name: table.values(name, rows) for name in ("id", "image_id", "text")}
    mentions["text"] = [text[slice(*case.span)] for text, case in zip(mentions["text"], cases, strict=True)]
    mentions["rank"] = [int(ranking.argmax()) + 1 if ranking.any() else None for ranking in rankings]
    return {"recall": grounding_recall(rankings, corpus.settings.grounding.k), "mentions": mentions}


def write_results(
    run: RunFolder, experiment: Experiment, corpus: Corpus, outputs: Outputs, facts: Mapping[str, Any]
) -> Metrics:
    """`metrics.json` comes last, so it never describes predictions that are not there.

    Args:
        facts: what every split's entry states beside its scores, such as the checkpoint that was used.
    """
    concepts = mined_concepts(run.manifest().get("mining", {}))
    records = {split: _records(corpus, split, answers, concepts) for split, answers in outputs.answers.items()}
    for split, texts in outputs.raw_answers.items():
        records[split] = records[split].append_column("raw_prediction", [texts])
    if corpus.holdout:
        records["novel"] = records["val"].take(corpus.holdout.novel_rows)
    for split, table in records.items():
        predictions = dict(zip(table["id"].to_pylist(), table["prediction"].to_pylist(), strict=True))
        LAYOUTS[corpus.settings.name].write_predictions(run.path / "predictions" / f"{split}.json", predictions)
        with atomic_file(run.path / "records" / f"{split}.parquet") as file:
            pq.write_table(table, file)
    for split, examples in outputs.examples.items():
        write_json(run.path / "records" / f"{split}.examples.json", examples, None)
    for split, grounding in outputs.grounding.items():
        write_json(run.path / "records" / f"{split}.grounding.json", grounding["mentions"], None)

    metrics = score_all(corpus, outputs.answers)
    for split, scores in metrics.items():
        if split in outputs.grounding:
            scores["grounding_recall"] = outputs.grounding[split]["recall"]
        rates = {"unknown_words": split, "unknown_words_a": f"{split}_a", "unknown_words_b": f"{split}_b"}
        scores |= {key: outputs.unknown_words[name] for key, name in rates.items() if name in outputs.unknown_words}
        notes = _notes(experiment, corpus, split, facts["selected_on"])
        scores |= {"features": corpus.store.extractor, **facts, "notes": outputs.notes + notes}
    if corpus.awaiting_features:
        write_text(run.path / _PHOTO_LIST, "".join(f"{key}.jpg\n" for key in corpus.awaiting_features))
    run.update(published=published_figures(experiment, corpus))
    write_json(run.path / "metrics.json", metrics)
    return metrics


def _records(corpus: Corpus, split: str, predictions: list[str], concepts: list[str] | None) -> pa.Table:
    """Skills are by rule. Concepts are those of the run's mined list, and null in a run that has none."""
    table, score, matcher = corpus.tables[split], question_scorer(corpus), ConceptMatcher(concepts or [])
    columns = {name: table.column(name) for name in ("id", "image_id", "text", "answers", "balanced", "rephrasing_of")}
    columns |= {
        "truth": table.column("main_answer"),
        "prediction": predictions,
        "score": [],
        "skill": [],
        "concepts": [],
    }
    for question, prediction in zip(table.questions(), predictions, strict=True):
        columns["score"].append(None if question.main_answer is None else score(question, prediction))
        columns["skill"].append(skill_of(question.text, question.main_answer))
        columns["concepts"].append(matcher.names_in(question.text) if concepts else None)
    return pa.Table.from_pydict(columns, _RECORD)


def _notes(experiment: Experiment, corpus: Corpus, split: str, selected_on: str | None) -> list[str]:
    """What a reader must know before quoting the split's figures."""
    config, pretrained = experiment.config, experiment.backbone_settings.pretrained
    notes = [note for regulariser in experiment.regularisers for note in regulariser.caveats()]
    if config.data.toy:
        notes.append("The data is synthetic (the toy world), so these scores say nothing about real data.")
        if split == "sps_word":
            notes.append("The toy paraphraser knows the test synonyms of sps_word, but not those of sps_rare_word.")
    elif config.preset and issubclass(experiment.backbone_class, Backbone):
        notes.append(f"preset={config.preset} is a small model from random weights: no reproduction of a paper.")
    if split == "sps" and corpus.awaiting_features:
        notes.append(
            f"The visual-entity pair has no features, so HM is unavailable. Run this run's extractor on the photos "
            f"that {_PHOTO_LIST} lists, and evaluate with data.redrawn_features=[FILE]."
        )
    if split == "rephrasings" and selected_on == "val":
        notes.append("The checkpoint was selected on all of val, which holds the originals of the rephrasings.")
    source = "val" if split.startswith(("sps", "novel", "rephrasings")) else split.removesuffix("_all")
    if config.data.set_aside and split in ("val", "novel"):
        source = config.data.train
        notes.append(f"val is not the official split, but {config.data.set_aside:.0%} of the training images.")
    if pretrained and f"{config.data.name}/{source}" in pretrained.seen:
        notes.append(f"{pretrained.weights} was trained on {source} questions, so the {split} score is inflated.")
    if split == "novel" and pretrained and f"{config.data.name}/train" in pretrained.seen:
        notes.append(f"{pretrained.weights} was trained on the held-out labels, so this split is not novel to it.")
    if corpus.store.extractor.startswith(("timm:", "detector:")):
        notes.append(f"The features were extracted from photos ({corpus.store.extractor}), and are not the papers'.")
    if split == "novel" and corpus.holdout:
        notes.append("val contains novel, so no checkpoint was selected: the last one is reported.")
        if len(corpus.holdout.novel_rows) < MIN_TEST:
            notes.append(f"novel has {len(corpus.holdout.novel_rows)} questions; the paper's minimum is {MIN_TEST}.")
        if not config.data.author_labels:
            notes.append("The hold-out follows compvqa's rules, so it is not the paper's exact split.")
    if config.data.shuffle_images:
        notes.append("The images were shuffled among the questions, as a control.")
    return notes
