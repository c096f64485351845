"""A regulariser with no losses that harms its own run as $SABOTAGE says, so that the command can stay the same."""

import os
import signal
import subprocess

import torch

from compvqa.lightning_modules import Regulariser, Term
from compvqa.mining.references import skill_references
from compvqa.sources.vision import conversion

MOMENT, _, HARM = os.environ.get("SABOTAGE", "").partition(" ")


def strike(rank=0):
    if HARM == "term-last-rank":
        if rank == int(os.environ.get("WORLD_SIZE", 1)) - 1:
            os.kill(os.getpid(), signal.SIGTERM)
    elif rank == 0:
        # From another process, as a scheduler sends it: loader workers obey their own parent.
        name = {"kill": "KILL", "term": "TERM", "warn": "USR1"}[HARM]
        subprocess.run(["bash", "-c", f"kill -{name} -- -{os.getpgrp()}"], start_new_session=True, check=True)


def strike_at_call(owner, name, number):
    original, calls = getattr(owner, name), []

    def wrapper(*arguments):
        calls.append(None)
        if len(calls) == number:
            strike()
        return original(*arguments)

    setattr(owner, name, wrapper)


if "SABOTAGE" in os.environ:  # never in pytest's own process, whose shards others share
    conversion._COMMIT_EVERY, skill_references._SHARD_SIZE = 4, 16
if MOMENT == "conversion":
    strike_at_call(conversion, "_scaled_boxes", 11)
if MOMENT == "mining":
    strike_at_call(skill_references, "_others", 40)
if MOMENT == "checkpoint":
    torch.save = lambda checkpoint, file: (file.write(b"half"), file.flush(), strike())


def nothing(step, load):
    return None


class Saboteur(Regulariser):
    def draws(self, corpus, mined, backbone):
        return nothing

    def losses(self, backbone, heads, drawn, task):
        broken = MOMENT == "nan" and self.step == int(HARM)
        return {"term": Term(task.fused.summary.mean() * (torch.nan if broken else 0))}

    def on_train_batch_start(self, trainer, module, batch, index):
        self.step = batch.task_step
        if batch.samples is not None and f"step{batch.task_step}" == MOMENT:
            strike(trainer.global_rank)

    def on_validation_batch_start(self, trainer, module, *arguments):
        if f"validation{module.task_steps_done}" == MOMENT:
            strike(trainer.global_rank)
