"""Answers the evaluation splits, and writes predictions, per-question records and metrics."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from lightning import Callback, Trainer

from compvqa.config import Experiment
from compvqa.datamodules import VqaDataModule
from compvqa.evaluation.splits import by_id, question_scorer, score_all
from compvqa.lightning_modules import VqaModule
from compvqa.sources.atomic import atomic_file, write_json
from compvqa.sources.corpus import Corpus
from compvqa.sources.layouts import LAYOUTS
from compvqa.sources.progress import progress

Metrics = dict[str, dict[str, Any]]
_RECORD = pa.schema(
    [
        *((name, pa.string()) for name in ("id", "image_id", "text", "truth", "prediction")),
        ("score", pa.float64()),
        ("skill", pa.string()),
        ("concepts", pa.list_(pa.string())),
        ("answers", pa.list_(pa.string())),
        ("balanced", pa.bool_()),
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


def answer_splits(trainer: Trainer, module: VqaModule, data: VqaDataModule) -> dict[str, list[str]]:
    """Every rank takes part, and gets every answer."""
    answers = {}
    for split in data.settings.evaluation_splits:
        data.test_split = split
        trainer.test(module, datamodule=data, verbose=False)
        answers[split] = module.answers
    return answers


def write_results(
    folder: Path,
    experiment: Experiment,
    corpus: Corpus,
    answers: Mapping[str, list[str]],
    facts: Mapping[str, Any],
) -> Metrics:
    """`metrics.json` comes last, so it never describes predictions that are not there.

    Args:
        facts: what every split's entry states beside its scores, such as the checkpoint that was used.
    """
    data = experiment.config.data
    for split, predictions in answers.items():
        LAYOUTS[data.name].write_predictions(
            folder / "predictions" / f"{split}.json", by_id(corpus, split, predictions)
        )
        with atomic_file(folder / "records" / f"{split}.parquet") as file:
            pq.write_table(_records(experiment, corpus, split, predictions), file)
    metrics = score_all(corpus, answers, data.vqa_rule)
    for split, scores in metrics.items():
        scores |= {**facts, "notes": _notes(experiment, split)}
    write_json(folder / "metrics.json", metrics)
    return metrics


def _records(experiment: Experiment, corpus: Corpus, split: str, predictions: list[str]) -> pa.Table:
    table, score = corpus.tables[split], question_scorer(corpus, experiment.config.data.vqa_rule)
    scores: list[float | None] = [None] * len(table)
    if not table.artefact.report["unlabelled"]:
        scores = [score(question, answer) for question, answer in zip(table.questions(), predictions, strict=True)]
    columns = {name: table.column(name) for name in ("id", "image_id", "text", "answers", "balanced")}
    columns |= {"truth": table.column("main_answer"), "prediction": predictions, "score": scores}
    columns |= {"skill": [None] * len(table), "concepts": [None] * len(table)}
    return pa.Table.from_pydict(columns, _RECORD)


def _notes(experiment: Experiment, split: str) -> list[str]:
    """What a reader must know before quoting the split's figures."""
    config, pretrained = experiment.config, experiment.backbone_settings.pretrained
    notes = []
    if config.data.toy:
        notes.append("The data is synthetic (the toy world), so these scores say nothing about real data.")
        if split == "sps_word":
            notes.append("The toy paraphraser knows the test synonyms of sps_word, but not those of sps_rare_word.")
    elif config.preset:
        notes.append(f"preset={config.preset} is a small model from random weights: no reproduction of a paper.")
    source = "val" if split.startswith("sps_") else split.removesuffix("_all")
    if pretrained and f"{config.data.name}/{source}" in pretrained.seen:
        notes.append(f"{pretrained.weights} was trained on {source} questions, so the {split} score is inflated.")
    if config.data.shuffle_images:
        notes.append("The images were shuffled among the questions, as a control.")
    return notes
