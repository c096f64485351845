"""Writes the folders that `test_folders.py` opens. Run it with the release whose folders are to be kept.

Usage: write_folders.py ARCHIVE.tar.xz
"""

import json
import os
import sys
import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path

from lightning import Callback

from compvqa.cli import main
from compvqa.config import load_experiment
from compvqa.sources.toy.scenes import ToySettings
from compvqa.sources.toy.writer import write_toy_world
from compvqa.training import train

SHARED = ["preset=toy", "data.batch_size=8", "trainer.accelerator=cpu", "trainer.log_every_n_steps=2"]
SHARED += ["trainer.max_steps=6", "checkpoint.every_n_steps=2", "optimiser.eps=1e-3", "optimiser.lr=0.03"]
TOY = [*SHARED, "data.toy={train_images: 12, evaluation_images: 4}"]
LXMERT = ["backbone.size={hidden_size: 8, intermediate_size: 8, x_layers: 1}"]
BASE = ["backbone={word_width: 8, width: 8, feed_forward: 8}", "data.answers.min_count=1"]
GQA = [*SHARED, *LXMERT, "data.toy=null", "data.root=gqa"]
VQA = [*SHARED, *BASE, "data.toy=null", "data.root=vqa", "data.sps=[word]"]
NCE = ["regularisers.grounding={}", "regularisers.skill={}", "auxiliary.p_sep=0.5"]
TABLE = ["data.name=table", "data.sps=[]", "data.files={train: train.csv, val: val.csv}", "data.evaluate=[val]"]
RUNS = {
    "sups": ["gqa_lxmert_sups", *GQA, "regularisers.sups.shortcut=frozen", "optimiser.average=0.9"],
    "novel": ["vqa2_base_skills_concepts", *VQA, "auxiliary.p_sep=0.5", "data.holdout=animal"],
    "rephrasings": ["vqa2_base", *VQA, "data.rephrasings=true"],
    "table": ["gqa_lxmert", *GQA, *TABLE],
    "whole": ["gqa_lxmert_sups", *TOY, *LXMERT, *NCE, "optimiser.average=0.9"],
}
SWEEP = ["sweep", "sups_k", *TOY, *LXMERT, "seeds=[0,1]", "only=[baseline,K_q 1,K_q 5]", "data.sps=[word]"]


class Crash(Callback):
    def on_train_batch_start(self, trainer, module, batch, index):
        if batch.task_step == 3:
            raise ZeroDivisionError


def write_roots():
    for folder, layout in (("gqa", "gqa"), ("vqa", "vqa2")):
        write_toy_world(Path(folder), ToySettings(train_images=20, evaluation_images=6), layout)
    testdev = list(json.loads(Path("gqa/testdev_balanced_questions.json").read_text()).items())
    for part, rows in (("head", testdev[:9]), ("tail", testdev[9:])):
        Path(f"gqa/ood_testdev_{part}.json").write_text(json.dumps(dict(rows)))
    for split in ("train", "val"):
        rows = json.loads(Path(f"gqa/{split}_balanced_questions.json").read_text()).values()
        lines = [f'{row["imageId"]},"{row["question"]}",{row["answer"]}\n' for row in rows]
        Path(f"gqa/{split}.csv").write_text("".join(["image,question,answer\n", *lines]))
    for part, prefix in (("questions", "v2_OpenEnded"), ("annotations", "v2")):
        rows = json.loads(Path(f"vqa/{prefix}_mscoco_val2014_{part}.json").read_text())[part][:10]
        copies = [
            {**row, "question_id": row["question_id"] * 10 + n, "rephrasing_of": row["question_id"]}
            for row in rows
            for n in (1, 2, 3)
        ]
        Path(f"vqa/{prefix}_mscoco_valrep2014_humans_og_{part}.json").write_text(json.dumps({part: rows + copies}))


def write_folders():
    write_roots()
    for name, (experiment, *overrides) in RUNS.items():
        train(load_experiment(experiment, [*overrides, f"run_dir=finished/{name}"]))
        assert main(["compare", f"finished/{name}", "--out", f"reports/{name}"]) == 0
    with suppress(ZeroDivisionError):  # in its default folder, which the same command must find again
        train(load_experiment(RUNS["whole"][0], RUNS["whole"][1:]), (Crash(),))
    assert main([*SWEEP, "run_dir=sweep"]) == 0
    Path("commands.json").write_text(json.dumps({"runs": RUNS, "sweep": SWEEP}))


def kept(member):
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return None if member.name.endswith((".lock", ".html", "output.log")) else member


if __name__ == "__main__":
    target = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as folder, tarfile.open(target, "w:xz") as archive:
        os.chdir(folder)
        os.environ |= {"COMPVQA_CACHE": "cache", "WANDB_MODE": "disabled"}
        write_folders()
        archive.add(".", filter=kept)
