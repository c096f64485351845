"""Writes the folders that `test_82bff9b.py` opens. Run it with that release.

Usage: PYTHONPATH=tests write_82bff9b.py ARCHIVE.tar.xz
"""

import json
import os
import sys
import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import numpy as np
from lightning import Callback, Trainer
from PIL import Image

import compvqa
from cards import COLOURS, FEATURES, NUMBERS, QUESTION, paint, rows_of, write_cards, write_table
from compvqa.cli import main
from compvqa.config import load_experiment
from compvqa.datamodules import TableDataModule
from compvqa.lightning_modules import VqaModule
from compvqa.mining.supports.translation import Translator
from compvqa.sources.datasets.toy.scenes import ToySettings
from compvqa.sources.datasets.toy.writer import write_toy_world
from compvqa.training import train
from released.write_photo_folders import kept
from small_models import llava, saved

SHORT = ["trainer.max_steps=6", "trainer.val_check_interval=3", "checkpoint.every_n_steps=2", "optimiser.eps=1e-3"]
SHORT += ["trainer.max_epochs=null", "data.num_workers=0"]
GQA = ["preset=toy", "data.toy=null", "data.root=gqa", "data.batch_size=8", "data.sps=[word]", *SHORT]
GQA += ["trainer.accelerator=cpu", "backbone.size={hidden_size: 8, intermediate_size: 8, x_layers: 1}"]
TRANSLATED = "mining.question_supports={source: translator, translator: {languages: [de_DE, fr_XX], shard_size: 16}}"
TABLE = "data: {name: table, files: {train: train.csv, val: val.csv}, batch_size: 6}\ntrainer: {accelerator: cpu}\n"
PIXELS = (
    "{tokeniser: gqa/vocab.txt, pixels: {height: 8, width: 8, patch: 4}, size: {hidden_size: 8, intermediate_size: 8}}"
)
FILES = {
    "lora.yaml": f"parts: [vlm]\nbackbone: {{model: llava}}\noptimiser: {{lr: 0.01}}\n{TABLE}",
    "pixels.yaml": f"parts: [vilt]\npreset: tiny\nbackbone: {PIXELS}\n{TABLE}",
    "concepts.txt": "card\n",
    "archived_labels.py": "def label(text):\n    return text.strip()\n",
    "archived_data.py": """\
from archived_labels import label
from compvqa.evaluation.metrics import ExactMatch
from compvqa.sources.datasets import DataSet, Question


class Cards(DataSet):
    scorer = ExactMatch
    splits = {"train": [["train.csv"]], "val": [["val.csv"]]}

    def read(self, paths):
        for line in paths[0].read_text().splitlines()[1:]:
            image, text, answer = line.split(",")
            key, answer = image[len("images/") : -len(".bmp")], label(answer)
            yield Question(id=key, image_id=key, text=text, main_answer=answer, targets=[answer], target_scores=[1.0])
""",
}
HELD_OUT = ["data.holdout=sofa", "mining.concepts.source=file", "data.files={train: sofa_train.csv, val: sofa_val.csv}"]
PLUGIN = ["data.name=archived_data.Cards", "data.root=.", "data.files.train=train.csv"]
RUNS = {
    "sups": ["gqa_lxmert_sups", *GQA, TRANSLATED],
    "lora": ["lora.yaml", *SHORT],
    "pixels": ["pixels.yaml", *SHORT],
    "deep": ["pixels.yaml", *SHORT, "data.files={train: deep/train.csv, val: deep/val.csv}"],
    "features": ["cards.yaml", FEATURES, *SHORT],
    "holdout": ["cards.yaml", FEATURES, *SHORT, *HELD_OUT],
    "plugin": ["cards.yaml", FEATURES, *SHORT, *PLUGIN],
    "choices": ["cards.yaml", FEATURES, *SHORT, "data.files={train: choices_train.csv, val: choices_val.csv}"],
}
EXPORTED = ("lora", "pixels", "deep")
SWEEP = ["sweep", "sups_k", *GQA, TRANSLATED, "seeds=[0,1]", "only=[baseline,K_q 1]", "run_dir=sweep"]


class Crash(Callback):
    def on_train_batch_start(self, trainer, module, batch, index):
        if batch.task_step == 4:
            raise ZeroDivisionError


def reworded(translator, texts):
    """Stands in for mBART. No later code could make these again, so the cache has to serve them."""
    words = ("here", "now")[: len(translator._settings.languages)]
    return [[text.replace("?", f" {word}?") for word in words] for text in texts]


def write_inputs():
    write_cards(Path())
    write_toy_world(Path("gqa"), ToySettings(train_images=12, evaluation_images=4), "gqa")
    saved("llava", llava)
    for name, text in FILES.items():
        Path(name).write_text(text)
    for split, numbers in NUMBERS.items():
        write_table(f"deep/{split}.csv", [(f"{n}.png", QUESTION, COLOURS[n % 3]) for n in numbers])
        for number in numbers:
            grey = np.full((8, 8), (50_000, 12_500, 3_100)[number % 3] + 300 * number, np.uint16)
            Image.fromarray(grey).save(f"deep/{number}.png")
        by_position = [(f"images/{n}.bmp", QUESTION, n % 3, COLOURS) for n in numbers]
        write_table(f"choices_{split}.csv", by_position, ("image", "question", "answer", "choices"))
        named = (row for noun in ("card", "sofa", "couch") for row in rows_of(numbers, f"What colour is the {noun}?"))
        write_table(f"sofa_{split}.csv", [*named, (f"images/{numbers[0]}.bmp", "What is the sofa made of?", "leather")])
    paint("new.bmp", "red", 99)


def write_script_checkpoint():
    features = {"files": ["features"], "extractor": "cards"}
    data = TableDataModule(files={"train": "train.csv", "val": "val.csv"}, preset="tiny", features=features)
    model = VqaModule.from_data(
        data, {"type": "base", "glove": None, "word_width": 8, "width": 16, "feed_forward": 16, "layers": 2}
    )
    trainer = Trainer(max_epochs=2, logger=False, enable_checkpointing=False, accelerator="cpu")
    trainer.fit(model, data)
    trainer.save_checkpoint("script.ckpt")


def write_folders():
    write_inputs()
    for name, (experiment, *overrides) in RUNS.items():
        train(load_experiment(experiment, [*overrides, f"run_dir=finished/{name}"]))
        with suppress(ZeroDivisionError):  # in its default folder, which the same command must find again
            train(load_experiment(experiment, overrides), (Crash(),))
    assert main(SWEEP) == 0
    write_script_checkpoint()
    for name in EXPORTED:
        assert main(["export", f"finished/{name}", f"exports/{name}"]) == 0
    photos = ["new.bmp", "deep/12.png", "deep/14.png"]
    answers = {name: compvqa.load(f"exports/{name}").predict(photos, QUESTION, top=1) for name in EXPORTED}
    answers["script"] = compvqa.load("script.ckpt").predict([12, 13], QUESTION, top=1)
    assert main(["cache", "export", "cache.zip", "--only", "translations", "question_supports", "image_supports"]) == 0
    Path("commands.json").write_text(json.dumps({"runs": RUNS, "sweep": SWEEP, "photos": photos, "answers": answers}))


def without_logs(member):
    is_a_log = member.name.endswith((".html", "output.log", "__pycache__"))
    return None if is_a_log or member.name.startswith(("./cache/hashes", "./cache/users")) else kept(member)


if __name__ == "__main__":
    target = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as folder, tarfile.open(target, "w:xz") as archive:
        os.chdir(folder)
        os.environ |= {"COMPVQA_CACHE": "cache", "WANDB_MODE": "disabled"}
        with patch.object(Translator, "round_trips", reworded):
            write_folders()
        archive.add(".", filter=without_logs)
