"""Made-up data of the real data's shape."""

import json
from base64 import b64encode
from collections.abc import Iterator
from pathlib import Path

import numpy as np

NOUNS = ["".join("bcdfgklmnp"[int(digit)] + "o" for digit in f"{number:03d}") for number in range(400)]
_OTHERS = [noun.replace("o", vowel) for noun in NOUNS for vowel in "aiu"]


def zipf(rng: np.random.Generator, kinds: int, size: int | tuple[int, ...], exponent: float = 1.0) -> np.ndarray:
    weights = np.arange(1, kinds + 1) ** -exponent
    return rng.choice(kinds, size, p=weights / weights.sum())


def question_texts(count: int) -> Iterator[str]:
    """Eight words, with one or two concepts. Nearly all are distinct, which is the hardest case."""
    rng = np.random.default_rng(0)
    for nouns, others in zip(
        zipf(rng, len(NOUNS), (count, 2)), rng.integers(len(_OTHERS), size=(count, 4)), strict=True
    ):
        a, b, c, d = (_OTHERS[index] for index in others)
        yield f"Is the {a} {NOUNS[nouns[0]]} {b} {c} the {NOUNS[nouns[1]] if others[3] % 3 else d}?"


def write_gqa_root(root: Path, questions: int, images: int) -> None:
    """Train and val files in GQA's schema, and a TSV of 36 regions of 2,048 features per image."""
    root.mkdir(parents=True, exist_ok=True)
    for split, count in (("train", questions), ("val", 1000)):
        with (root / f"{split}_balanced_questions.json").open("w") as file:
            for row, text in enumerate(question_texts(count)):
                record = {"imageId": str(row * images // count), "question": text, "answer": _OTHERS[row % 1000]}
                record |= {"isBalanced": True, "fullAnswer": text, "semanticStr": text * 8, "entailed": []}
                record["types"] = {"structural": "verify", "semantic": "rel", "detailed": "relVerify"}
                file.write(f'{"," if row else "{"}"{split}{row}": {json.dumps(record)}')
            file.write("}")
    rng = np.random.default_rng(0)
    noise = rng.random(36 * 2048 + images, np.float32)
    boxes = b64encode(np.tile(np.float32([10, 10, 200, 200]), 36).tobytes())
    with (root / "vg_gqa_obj36.tsv").open("wb") as file:
        for image in range(images):
            file.write(b"%d\t640\t480\t36\t%s\t%s\n" % (image, boxes, b64encode(noise[image:][: 36 * 2048].tobytes())))
