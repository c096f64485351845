"""Private memory and CPU time of preparation, mining and loading, on made-up data of GQA's shape and of a tenth of it.

Each stage runs in a process of its own. It needs Linux, and about 60 GB of disk under TMPDIR.
"""

import json
import multiprocessing
import os
import shutil
import threading
import time
from argparse import ArgumentParser
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from io import BytesIO
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np
from torch.utils.data import DataLoader

from cases.generated import NOUNS, question_texts, write_gqa_root, write_questions
from compvqa.config import Experiment, load_experiment
from compvqa.datamodules import Batch, Loader, Tokeniser
from compvqa.datamodules.device_store import Places
from compvqa.datamodules.serving import PlannedBatches, start_worker
from compvqa.datamodules.tokeniser import word_level_definition
from compvqa.run.assembly import plan_training
from compvqa.run.preparation import Prepared, checked_corpus, mine
from compvqa.sources.corpus import Corpus
from compvqa.sources.io.rendering import text_table
from compvqa.sources.progress import progress

QUESTIONS, IMAGES, ALL_QUESTIONS, PARAPHRASES = 943_000, 72_140, 14_305_356, 24
# Each makes another paraphrase that passes every filter, which is the most work.
ENDINGS = [
    f" in {article} {noun}{adverb}?"
    for article in ("the", "this")
    for noun in ("photo", "picture", "image", "photograph")
    for adverb in ("", " here", " now")
]
SEARCHED, DELIVERED = 128, 200  # targets in a shard; batches
# No encoder is run: random vectors of BERT's width stand in for the texts', and mean features for the photos'.
MINING = """mining={
    question_supports: {source: file}, image_supports: {encoder: {library: mean_features}}, concepts: {source: file},
    ccc_references: {text_encoder: {library: bag_of_words}, image_encoder: {library: mean_features}},
    skill_references: {text_encoder: {library: bag_of_words}}}"""
Stage = Callable[[Path], str | None]  # may return a remark


def private_gb() -> float:
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("RssAnon"))
    return int(line.split()[1]) * 1024 / 1e9


def experiment(root: Path, *overrides: str) -> Experiment:
    data = [f"data.root={root}", "data.evaluate=[val]", "data.features.dtype=float16", "trainer.accelerator=cpu"]
    return load_experiment("gqa_lxmert", [*data, "backbone.pretrained=null", " ".join(MINING.split()), *overrides])


def convert(root: Path) -> None:
    checked_corpus(experiment(root))


def all_questions(root: Path) -> None:
    """The 14-million split, from its ten JSON files. Its table is then deleted, to leave room for mining."""
    shutil.rmtree(checked_corpus(experiment(root, "data.train=train_all")).train.artefact.folder)


def _mine(root: Path, regulariser: str) -> tuple[Experiment, Prepared]:
    chosen = experiment(root, f"regularisers={{{regulariser}}}")
    return chosen, mine(chosen, checked_corpus(chosen))


def question_supports(root: Path) -> None:
    _mine(root, "sups: {modality: question}")


def image_supports(root: Path) -> None:
    _mine(root, "sups: {modality: image}")


def _start_of_search(root: Path, regulariser: str, module: str) -> str:
    """All that precedes the search, and its first two shards. Later ones take the same memory and time."""
    hours = []

    def first_two(kind: str, key: Any, count: int, suffix: str, write: Callable[..., None]) -> None:
        write(0, BytesIO())
        start = time.process_time()
        write(1, BytesIO())
        hours.append(count * (time.process_time() - start) / 3600)
        raise StopIteration

    def vectors(texts: list[str]) -> np.ndarray:
        return np.random.default_rng().random((len(texts), 768), np.float32)

    stand_ins = patch.multiple(f"compvqa.mining.references.{module}", run_shards=first_two, _SHARD_SIZE=SEARCHED)
    with stand_ins, patch("compvqa.mining.encoders.text_encoders._bags_of_words", vectors), suppress(StopIteration):
        _mine(root, regulariser)
    return f"the whole search would take {hours[0]:.2g} CPU hours"


def ccc_references(root: Path) -> str:
    return _start_of_search(root, "grounding: {}", "ccc_references")


def skill_references(root: Path) -> str:
    return _start_of_search(root, "skill: {}", "skill_references")


def _sups_epoch(root: Path) -> tuple[PlannedBatches, Corpus]:
    chosen, prepared = _mine(root, "sups: {}")
    schedule = plan_training(chosen, prepared, None)
    load = Loader(prepared.corpus, "train", Tokeniser(word_level_definition(NOUNS), 20))
    return PlannedBatches(schedule, load, range(schedule.plan.epoch_length)), prepared.corpus


def _from_a_worker(batches: PlannedBatches, send: Callable[[Batch], Any] | None = None) -> Iterable[Any]:
    loader = DataLoader(
        batches, None, num_workers=1, collate_fn=send, worker_init_fn=start_worker, multiprocessing_context="fork"
    )
    return progress(loader, "loading")


def loader_worker(root: Path) -> str:
    """One worker builds a whole epoch of batches with SUPS's draws, and sends only its own size."""
    sizes = list(_from_a_worker(_sups_epoch(root)[0], lambda batch: private_gb()))
    return f"worker: {sizes[len(sizes) // 10]:.2f} GB after a tenth, {sizes[-1]:.2f} at the end, {max(sizes):.2f} peak"


def delivery(root: Path) -> str:
    """How often one worker delivers such a batch, with its features and as under `data.features.on_device`."""
    batches, corpus = _sups_epoch(root)
    batches.positions = batches.positions[:DELIVERED]
    milliseconds = []
    for places in (None, Places.of(corpus.store, corpus.store_rows["train"])):
        batches.load.places = places
        arrivals = [time.perf_counter() for _ in _from_a_worker(batches)]
        milliseconds.append(1000 * np.diff(arrivals).mean())
    return "{:.0f} ms a batch, {:.0f} with the features on the device".format(*milliseconds)


STAGES: tuple[Stage, ...] = (
    convert,
    all_questions,
    question_supports,
    image_supports,
    ccc_references,
    skill_references,
    loader_worker,
    delivery,
)


def measured(stage: Stage, root: Path) -> tuple[float, float, str]:
    """CPU seconds with those of child processes, peak private gigabytes, and the stage's remark."""
    peak = [private_gb()]

    def watch() -> None:
        while not time.sleep(0.05):
            peak[0] = max(peak[0], private_gb())

    threading.Thread(target=watch, daemon=True).start()
    remark = stage(root)
    return sum(os.times()[:4]), peak[0], remark or ""


def write_inputs(stage: Stage, root: Path, scale: float, images: int, paraphrases: int) -> list[Path]:
    """Write what the stage is the first to read, and return the files that no later one needs."""
    questions, images = round(QUESTIONS * scale), round(images * scale)
    if stage is convert:
        write_gqa_root(root, questions, images)
        (root / "concepts.txt").write_text("\n".join(NOUNS))
    if stage is question_supports:
        with (root / "paraphrases.jsonl").open("w") as file:
            for text in question_texts(questions):
                versions = [text.replace("?", ending) for ending in islice(cycle(ENDINGS), paraphrases)]
                print(json.dumps({"question": text, "paraphrases": versions}), file=file)
    if stage is all_questions:
        chunks = [root / f"train_all_questions_{chunk}.json" for chunk in range(10)]
        write_questions(chunks, round(ALL_QUESTIONS * scale), images, "0")
        return chunks
    return []


def in_own_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--scales", type=float, nargs="+", default=[0.1, 1.0], help="as shares of GQA's size")
    parser.add_argument("--images", type=int, default=IMAGES, help="at full size; each takes 0.54 MB of disk")
    parser.add_argument("--paraphrases", type=int, default=PARAPHRASES, help="per question")
    options = parser.parse_args()
    rows = [["stage", "scale", "CPU seconds", "peak private GB", ""]]
    for scale in options.scales:
        with TemporaryDirectory() as folder:
            root = Path(folder, "gqa")
            os.environ["COMPVQA_CACHE"] = f"{folder}/cache"
            for stage in STAGES:
                passing = in_own_process(write_inputs, stage, root, scale, options.images, options.paraphrases)
                rows.append([stage.__name__, scale, *in_own_process(measured, stage, root)])
                print(text_table(rows[-1:]), flush=True)
                for path in passing:
                    path.unlink()
    print(f"\n{text_table(rows)}")


if __name__ == "__main__":
    main()
