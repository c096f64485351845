"""A user's own data in miniature: tables that ask for the colour of cards. A healthy run scores 100."""

import csv
from pathlib import Path

import numpy as np
from PIL import Image

from compvqa.config import load_experiment
from compvqa.training import train

COLOURS = ["red", "green", "blue"]
NUMBERS = {"train": range(12), "val": range(12, 18)}
QUESTION = "What colour is the card?"
EXPERIMENT = """
parts: [base]
preset: tiny
backbone: {word_width: 8, width: 16, heads: 1, feed_forward: 16, layers: 2, dropout: 0.0}
data: {name: table, files: {train: train.csv, val: val.csv}, batch_size: 6, features: {from_photos: {grid: 1}}}
optimiser: {lr: 0.02}
trainer: {max_epochs: null, max_steps: 30, val_check_interval: 15, accelerator: cpu}
"""
FEATURES = "data.features={files: [features], extractor: cards}"


def paint(path, colour, number=0):
    """Every BMP has the same size, and one pixel makes each card a photo of its own."""
    photo = Image.new("RGB", (16, 16), colour)
    photo.putpixel((0, 0), (number, number, number))
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    photo.save(path)


def describe(path, colour, number):
    """As `paint`, for a file of region features."""
    features = np.float32([[*(colour == each for each in COLOURS), number / 1000]] * 2)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    np.savez(path, x=features, bbox=np.float32([[0, 0, 8, 8]] * 2), image_w=16, image_h=16)


def write_table(path, rows, header=("image", "question", "answer")):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])


def rows_of(numbers, question=QUESTION):
    return [(f"images/{number}.bmp", question, COLOURS[number % 3]) for number in numbers]


def write_cards(root):
    for split, numbers in NUMBERS.items():
        write_table(root / f"{split}.csv", rows_of(numbers))
        for number in numbers:
            paint(root / f"images/{number}.bmp", COLOURS[number % 3], number)
            describe(root / f"features/{number}.npz", COLOURS[number % 3], number)
    (root / "cards.yaml").write_text(EXPERIMENT)


def experiment(*overrides):
    return load_experiment("cards.yaml", overrides)


def fit(*overrides, run_dir="run", callbacks=()):
    return train(experiment(*overrides, f"run_dir={run_dir}"), callbacks)


def accuracy(run, split="val"):
    return round(run.metrics()[split]["accuracy"], 2)


def notes(run, split="val"):
    return " ".join(run.metrics()[split]["notes"])


def zero_a_block(path, at=0.5, length=64):
    content = bytearray(Path(path).read_bytes())
    start = int(at * len(content))
    content[start : start + length] = bytes(255 * (not byte) for byte in content[start : start + length])
    Path(path).write_bytes(content)
