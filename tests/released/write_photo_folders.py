"""Writes the folders that `test_photo_folders.py` opens. Run it with the release whose folders are to be kept.

Usage: PYTHONPATH=tests write_photo_folders.py ARCHIVE.tar.xz
"""

import os
import sys
import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path

from lightning import Callback

from cards import COLOURS, FEATURES, NUMBERS, QUESTION, fit, write_cards, write_table

SUPS = ["regularisers.sups={modality: image, k_v: 2}", "mining.image_supports.encoder.library=mean_features"]
BY_ID = [FEATURES, "data.files={train: train_ids.csv, val: val_ids.csv}"]
RUNS = {"photos": SUPS, "features": BY_ID, "spellings": [*BY_ID, "data.files.train=spellings.csv"]}


class Crash(Callback):
    def on_train_batch_start(self, trainer, module, batch, index):
        if batch.task_step == 20:
            raise ZeroDivisionError


def kept(member):
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return None if member.name.endswith(".lock") else member


if __name__ == "__main__":
    target = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as folder, tarfile.open(target, "w:xz") as archive:
        os.chdir(folder)
        os.environ |= {"COMPVQA_CACHE": "cache", "WANDB_MODE": "disabled"}
        write_cards(Path())
        for split, numbers in NUMBERS.items():  # the release finds features only by their exact id
            write_table(f"{split}_ids.csv", [(number, QUESTION, COLOURS[number % 3]) for number in numbers])
        Path("spellings.csv").write_text(Path("train_ids.csv").read_text().replace("red", "Red", 1))
        for name in ("photos", "features"):
            fit(*RUNS[name], run_dir=name)
        with suppress(ZeroDivisionError):
            fit(*RUNS["spellings"], run_dir="spellings", callbacks=[Crash()])
        archive.add(".", filter=kept)
