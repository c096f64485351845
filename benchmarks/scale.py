"""Private memory and CPU time of preparation, mining and loading, on made-up data of GQA's shape and of a tenth of it.

Each stage runs in a process of its own. It needs Linux, and about 17 GB of disk under TMPDIR.
"""

import json
import multiprocessing
import os
import threading
import time
from argparse import ArgumentParser
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np
from torch.utils.data import DataLoader

from cases.generated import NOUNS, question_texts, write_gqa_root
from compvqa.config import Experiment, load_experiment
from compvqa.datamodules import Loader, Tokeniser
from compvqa.datamodules.tokeniser import word_level_definition
from compvqa.datamodules.vqa_datamodule import PlannedBatches
from compvqa.evaluation.text_tables import text_table
from compvqa.preparation import checked_corpus, mine, plan_training
from compvqa.sources.questions import Question
from compvqa.sources.table import derived_table

QUESTIONS, IMAGES, ALL_QUESTIONS, SEARCHED = 943_000, 20_000, 14_305_356, 128
# No encoder is run: random vectors of BERT's width stand in for the texts', and mean features for the photos'.
MINING = """mining={
    question_supports: {source: file}, image_supports: {encoder: {library: mean_features}}, concepts: {source: file},
    ccc_references: {text_encoder: {library: bag_of_words}, image_encoder: {library: mean_features}},
    skill_references: {text_encoder: {library: bag_of_words}}}"""


def private_gb(process: int | str = "self") -> float:
    line = next(line for line in Path(f"/proc/{process}/status").read_text().splitlines() if line.startswith("RssAnon"))
    return int(line.split()[1]) * 1024 / 1e9


def experiment(root: Path, *overrides: str) -> Experiment:
    data = [f"data.root={root}", "data.evaluate=[val]", "data.features.dtype=float16"]
    return load_experiment("gqa_lxmert", [*data, "backbone.pretrained=null", " ".join(MINING.split()), *overrides])


def convert(root: Path, scale: float) -> None:
    checked_corpus(experiment(root))


def _mine(root: Path, regulariser: str) -> Any:
    chosen = experiment(root, f"regularisers={{{regulariser}}}")
    return chosen, mine(chosen, checked_corpus(chosen))


def question_supports(root: Path, scale: float) -> None:
    _mine(root, "sups: {modality: question}")


def image_supports(root: Path, scale: float) -> None:
    _mine(root, "sups: {modality: image}")


def _start_of_search(root: Path, regulariser: str, module: str) -> None:
    """All that precedes the search, and its first 128 targets. Later ones take the same memory."""

    def first_only(kind: str, key: Any, count: int, suffix: str, write: Callable[..., None]) -> None:
        write(0, (root / "shard.npz").open("wb"))
        raise StopIteration

    def vectors(texts: list[str]) -> np.ndarray:
        return np.random.default_rng().random((len(texts), 768), np.float32).astype(np.float16)

    stand_ins = patch.multiple(f"compvqa.mining.{module}", run_shards=first_only, _SHARD_SIZE=SEARCHED)
    with stand_ins, patch("compvqa.mining.text_encoders._bags_of_words", vectors), suppress(StopIteration):
        _mine(root, regulariser)


def ccc_references(root: Path, scale: float) -> None:
    _start_of_search(root, "grounding: {}", "ccc_references")


def skill_references(root: Path, scale: float) -> None:
    _start_of_search(root, "skill: {}", "skill_references")


def loader_worker(root: Path, scale: float) -> str:
    """Batches with SUPS's draws from all over an epoch: one step in forty."""
    chosen, prepared = _mine(root, "sups: {}")
    schedule = plan_training(chosen, prepared, None)
    load = Loader(prepared.corpus, "train", Tokeniser(word_level_definition(NOUNS), 20))
    batches = PlannedBatches(schedule, load, range(0, schedule.plan.epoch_length, 40))
    seen = list(
        DataLoader(batches, None, num_workers=1, collate_fn=lambda _: private_gb(), multiprocessing_context="fork")
    )
    return f"worker: {seen[len(seen) // 10]:.2f} GB after a tenth, {seen[-1]:.2f} at the end"


def all_questions(root: Path, scale: float) -> None:
    """The table of the 14-million split. Its JSON is streamed as in `convert`, and is not written out here."""
    rows = range(round(ALL_QUESTIONS * scale))
    questions = (
        Question(id=f"0{row}", image_id=str(row // 190), text=f"Is the {row} near?", main_answer="no") for row in rows
    )
    derived_table({"scale": scale}, [Path("train_all")], lambda paths: questions)


def measured(stage: Callable[[Path, float], str | None], root: Path, scale: float) -> list[Any]:
    peak, start = [0.0], time.process_time()

    def watch() -> None:
        while not time.sleep(0.1):
            peak[0] = max(peak[0], private_gb())

    threading.Thread(target=watch, daemon=True).start()
    remark = stage(root, scale)
    return [stage.__name__, scale, time.process_time() - start, peak[0], remark or ""]


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--paraphrases", type=int, default=24, help="per question")
    options, rows = parser.parse_args(), [["stage", "scale", "CPU seconds", "peak private GB", ""]]
    stages = (
        convert,
        question_supports,
        image_supports,
        ccc_references,
        skill_references,
        loader_worker,
        all_questions,
    )
    context = multiprocessing.get_context("fork")
    for scale in (0.1, 1.0):
        with TemporaryDirectory() as folder:
            root, os.environ["COMPVQA_CACHE"] = Path(folder, "gqa"), f"{folder}/cache"
            with ProcessPoolExecutor(1, context) as pool:
                pool.submit(write_inputs, root, scale, options.paraphrases).result()
            for stage in stages:
                with ProcessPoolExecutor(1, context) as pool:
                    rows.append(pool.submit(measured, stage, root, scale).result())
                print(text_table(rows[-1:]), flush=True)
    print(f"\n{text_table(rows)}")


def write_inputs(root: Path, scale: float, paraphrases: int) -> None:
    write_gqa_root(root, round(QUESTIONS * scale), round(IMAGES * scale))
    (root / "concepts.txt").write_text("\n".join(NOUNS))
    with (root / "paraphrases.jsonl").open("w") as file:
        for text in question_texts(round(QUESTIONS * scale)):
            versions = [text.replace("Is", f"Is {word}", 1) for word in NOUNS[:paraphrases]]
            print(json.dumps({"question": text, "paraphrases": versions}), file=file)


if __name__ == "__main__":
    main()
