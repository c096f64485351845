"""Adds SUPS's image half to a model and a loop that are not compvqa's. Run it in a folder with train.csv."""

import random

import pandas as pd
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.transforms.functional import to_tensor

from compvqa import losses
from compvqa.datamodules import TableDataModule

rows = pd.read_csv("train.csv", dtype=str, keep_default_na=False)
labels, answers = pd.factorize(rows.answer)
photos = {name: to_tensor(Image.open(name).convert("RGB").resize((32, 32))) for name in rows.image.unique()}
words = {word: index for index, word in enumerate(sorted(set(" ".join(rows.question).lower().split())))}
patches, vectors, head = nn.Conv2d(3, 64, 8, stride=8), nn.Embedding(len(words), 64), nn.Linear(64, len(answers))
optimiser = torch.optim.Adam(nn.ModuleList([patches, vectors, head]).parameters(), lr=3e-3)


def encode_images(names: list[str]) -> Tensor:
    return patches(torch.stack([photos[name] for name in names])).flatten(2).mT  # [B, 16, 64]


def task_loss(batch: pd.DataFrame, images: Tensor) -> Tensor:
    asked = [vectors(torch.tensor([words[word] for word in text.lower().split()])).mean(0) for text in batch.question]
    logits = head(torch.stack(asked) * (1 + images.mean(1)))
    return F.cross_entropy(logits, torch.tensor(labels[batch.index]), reduction="none")  # [B]


# compvqa's part: the nearest other photos of each training photo, and the lines marked below.
data = TableDataModule(files={"train": "train.csv", "val": "val.csv"}, preset="tiny")
nearest = {row["image_id"]: row["supports"] for row in data.mined("image_supports").to_pylist()}

for step in range(100):
    batch = rows.sample(32, replace=True)
    images = encode_images(list(batch.image))
    loss = task_loss(batch, images)

    # SUPS: answer also from a mix of three similar photos, which should be nearer than another row's photo.
    supports = encode_images([name for image in batch.image for name in random.sample(nearest[image], 3)])
    supports, mask = supports.unflatten(0, (-1, 3)), torch.ones(images.shape[:2], dtype=torch.bool)
    mixed = losses.reconstruct(images, mask, supports, mask[:, None].expand(-1, 3, -1))
    positive = losses.flat_cosine(images, mask, mixed.states, mixed.mask)
    negative = losses.flat_cosine(images, mask, images.roll(1, 0), mask)
    loss = loss + losses.sups_loss(0, task_loss(batch, mixed.states), losses.contrastive_loss([positive], [negative]))

    optimiser.zero_grad()
    loss.mean().backward()
    optimiser.step()
    if step % 20 == 0:
        print(f"step {step}: loss {loss.mean().item():.2f}")
