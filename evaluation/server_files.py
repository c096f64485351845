"""Files for the GQA and VQA evaluation servers, which take days to reject an incomplete one."""

from collections.abc import Sequence
from pathlib import Path

from compvqa.sources.datasets.layouts import LAYOUTS
from compvqa.sources.errors import UserError, some_of
from compvqa.sources.io.predictions import read_predictions
from compvqa.sources.progress import notice, progress

# What each server wants: GQA's submission_all, and all of test2015 even for a test-dev score.
_SERVERS = {"gqa": ("gqa", 4_237_524, "submission_all"), "vqa": ("vqa2", 447_793, "test2015")}


def write_submission(server: str, questions: Sequence[Path], predictions: Sequence[Path], out: Path) -> int:
    """Write exactly one answer per question, or nothing. Returns how many."""
    data_set, expected, wanted = _SERVERS[server]
    if out.resolve() in [path.resolve() for path in (*questions, *predictions)]:
        raise UserError(f"--out would overwrite the input {out}.")
    answers: dict[str, str] = {}
    for path in predictions:
        for key, answer in read_predictions(path).items():
            if answers.setdefault(key, answer) != answer:
                raise UserError(f"{path} answers question {key} differently from an earlier file.")
    ids = [question.id for question in progress(LAYOUTS[data_set].read(questions), "checking", unit=" questions")]
    if missing := [key for key in ids if key not in answers]:
        raise UserError(f"{len(missing)} of {len(ids)} questions have no prediction ({some_of(missing)}).")
    if not ids:
        raise UserError(f"{some_of(questions)} holds no questions.")
    if len(ids) != expected:
        notice(f"Warning: these are {len(ids)} questions, and the server's {wanted} file has {expected}.")
    LAYOUTS[data_set].write_predictions(out, {key: answers[key] for key in ids})
    return len(ids)
