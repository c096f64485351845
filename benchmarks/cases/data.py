"""Reading and scoring."""

import json
import os
from base64 import b64decode
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import torch

from cases.generated import write_gqa_root, zipf
from cases.timing import Results, interleaved, result
from compvqa.datamodules import DataSettings, Loader, StepPlan, Tokeniser
from compvqa.datamodules.tokeniser import word_level_definition
from compvqa.evaluation.metrics.vqa import comparable, score_vqa
from compvqa.sources.corpus import open_corpus
from compvqa.sources.questions import vqa_text
from compvqa.sources.questions.question import Question

IMAGES, QUESTIONS_PER_IMAGE, VAL_QUESTIONS = 10_000, 13, 214_000


def first_batch() -> Results:
    """From a prepared cache to tensors, with every check of the inputs. Both sides' files are in the page cache."""
    tokeniser = Tokeniser(word_level_definition(["is the"]), 20)
    with TemporaryDirectory() as folder, patch.dict(os.environ, COMPVQA_CACHE=f"{folder}/cache"):
        root = Path(folder, "gqa")
        write_gqa_root(root, IMAGES * QUESTIONS_PER_IMAGE, IMAGES)

        def ours() -> object:
            corpus = open_corpus(DataSettings(name="gqa", root=str(root)), training=True)
            return Loader(corpus, "train", tokeniser).samples(StepPlan(0, corpus.labelled_rows, 32).step(0).rows, True)

        def baseline() -> object:
            questions = list(json.loads((root / "train_balanced_questions.json").read_bytes()).values())[:32]
            with (root / "vg_gqa_obj36.tsv").open("rb") as file:
                rows = (line.split(b"\t") for line in file)
                images = {row[0].decode(): [np.frombuffer(b64decode(cell), "f4") for cell in row[4:]] for row in rows}
            features = torch.tensor(np.stack([images[question["imageId"]][1] for question in questions]))
            return tokeniser([question["question"] for question in questions]), features

        ours()
        return {"first_batch": result(**interleaved({"ours": ours, "baseline": baseline}, 3))}


def vqa_scoring() -> Results:
    """Ten answers each, from 160,000 strings; most agree, as annotators do. Both sides normalise always."""
    rng = np.random.default_rng(0)
    strings = np.array(
        [f"{('', 'a ', 'Two ', 'dark-')[number % 4]}answer{number}" for number in range(160_000)], object
    )
    drawn = zipf(rng, len(strings), (VAL_QUESTIONS, 11), 1.1)
    answers = strings[np.where(rng.random(drawn.shape) < 0.7, drawn[:, :1], drawn)].tolist()
    kinds = {"answer_type": "other", "question_type": "what"}
    questions = [
        Question(id=str(row), image_id="0", text="?", main_answer=each[1], answers=each[1:], **kinds)
        for row, each in enumerate(answers)
    ]
    predictions, scores = {str(row): each[0] for row, each in enumerate(answers)}, {}

    def ours() -> None:
        for function in (comparable, vqa_text.normalised, vqa_text.without_punctuation):
            function.cache_clear()
        scores["ours"] = score_vqa(questions, predictions, rule="normalized")["accuracy"]

    def baseline() -> None:
        normalised, by_type = vqa_text.normalised.__wrapped__, defaultdict(list)
        with patch.object(vqa_text, "without_punctuation", vqa_text.without_punctuation.__wrapped__):
            for question in questions:
                guess = normalised(vqa_text.trimmed(predictions[question.id]))
                truth = [normalised(vqa_text.trimmed(answer)) for answer in question.answers]
                score = vqa_text.leave_one_out_score(truth.count(guess), len(truth))
                for key in (None, question.answer_type, question.question_type):
                    by_type[key].append(score)
        scores["baseline"] = 100 * np.mean(by_type[None])

    seconds = interleaved({"ours": ours, "baseline": baseline}, 3)
    np.testing.assert_allclose(scores["ours"], scores["baseline"])
    return {"vqa_scoring": result(**seconds)}
