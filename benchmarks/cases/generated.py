"""Made-up data of the real data's shape."""

import json
import math
from base64 import b64encode
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np

NOUNS = ["".join("bcdfgklmnp"[int(digit)] + "o" for digit in f"{number:03d}") for number in range(400)]
_OTHERS = [noun.replace("o", vowel) for noun in NOUNS for vowel in "aiu"]
_CHUNK = 100_000
_STEPS = [("select", "thing (1234567)", []), ("relate", "other,near,s (2345678)", [0]), ("exist", "?", [1])]
_RECORD = json.dumps(
    {
        "semantic": [{"operation": name, "dependencies": after, "argument": what} for name, what, after in _STEPS],
        "entailed": ["01234567", "01234568", "01234569"],
        "equivalent": ["01234566"],
        "question": "%(text)s",
        "imageId": "%(image)d",
        "isBalanced": True,
        "groups": {"global": None, "local": "13-thing_other"},
        "answer": "%(answer)s",
        "semanticStr": "->".join(f"{name}: {what} {after}" for name, what, after in _STEPS),
        "annotations": {"answer": {}, "question": {"3": "1234567"}, "fullAnswer": {"2": "1234567", "6": "2345678"}},
        "types": {"detailed": "relVerify", "semantic": "rel", "structural": "verify"},
        "fullAnswer": "%(text)s",
    }
)


def zipf(rng: np.random.Generator, kinds: int, size: int | tuple[int, ...], exponent: float = 1.0) -> np.ndarray:
    weights = np.arange(1, kinds + 1) ** -exponent
    return rng.choice(kinds, size, p=weights / weights.sum())


def question_texts(count: int) -> Iterator[str]:
    """Eight words, with one or two concepts. Nearly all are distinct, which is the hardest case."""
    rng = np.random.default_rng(0)
    for start in range(0, count, _CHUNK):
        size = min(_CHUNK, count - start)
        drawn = np.hstack([zipf(rng, len(NOUNS), (size, 2)), rng.integers(len(_OTHERS), size=(size, 4))])
        for first, second, a, b, c, d in drawn.tolist():
            last = NOUNS[second] if d % 3 else _OTHERS[d]
            yield f"Is the {_OTHERS[a]} {NOUNS[first]} {_OTHERS[b]} {_OTHERS[c]} the {last}?"


def write_questions(paths: Sequence[Path], count: int, images: int, prefix: str) -> None:
    """`count` questions in GQA's schema, dealt out over the files."""
    rows = enumerate(question_texts(count))
    for path in paths:
        with path.open("w") as file:
            for place, (row, text) in enumerate(islice(rows, math.ceil(count / len(paths)))):
                record = _RECORD % {"text": text, "image": row * images // count, "answer": _OTHERS[row % 1000]}
                file.write(f'{"," if place else "{"}"{prefix}{row}": {record}')
            file.write("}")


def write_gqa_root(root: Path, questions: int, images: int) -> None:
    """Train and val files, and a TSV of 36 regions of 2,048 features per image."""
    root.mkdir(parents=True, exist_ok=True)
    write_questions([root / "train_balanced_questions.json"], questions, images, "0")
    write_questions([root / "val_balanced_questions.json"], 1000, images, "1")
    rng = np.random.default_rng(0)
    noise = rng.random(36 * 2048 + images, np.float32)
    boxes = b64encode(np.tile(np.float32([10, 10, 200, 200]), 36).tobytes())
    with (root / "vg_gqa_obj36.tsv").open("wb") as file:
        for image in range(images):
            file.write(b"%d\t640\t480\t36\t%s\t%s\n" % (image, boxes, b64encode(noise[image:][: 36 * 2048].tobytes())))
