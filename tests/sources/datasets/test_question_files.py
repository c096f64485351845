import gzip
import json
import tracemalloc
import zipfile

import pytest

from compvqa.sources.corpus import CorpusSettings
from compvqa.sources.datasets.gqa import read_gqa
from compvqa.sources.errors import UserError
from compvqa.sources.questions.table import build_table
from helpers import dump

OFFICIAL = {
    "07333408": {"imageId": "n1", "question": "Is the café open?", "answer": "None", "isBalanced": True},
    "7333408": {"imageId": "23", "question": "How many?", "answer": "007", "isBalanced": False},
}
EXPECTED = [("07333408", "n1", "Is the café open?", "None"), ("7333408", "23", "How many?", "007")]
TEXT = json.dumps(OFFICIAL, ensure_ascii=False, indent=2)
LINES = "".join(json.dumps({"questionId": key, **record}) + "\r\n\r\n" for key, record in OFFICIAL.items())
LXMERT = [{"question_id": key, "img_id": image, "sent": text, "label": {a: 1.0}} for key, image, text, a in EXPECTED]


def essentials(questions):
    return [(question.id, question.image_id, question.text, question.main_answer) for question in questions]


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(TEXT.encode(), id="plain"),
        pytest.param(TEXT.replace("\n", "\r\n").encode("utf-8-sig"), id="windows"),
        pytest.param(TEXT.encode("utf-16"), id="powershell"),
        pytest.param(gzip.compress(TEXT.encode()), id="gzip"),
        pytest.param(LINES.encode(), id="json-lines"),
        pytest.param(TEXT.replace('"23"', "23").encode(), id="numeric-image-id"),
        pytest.param(json.dumps(LXMERT).encode(), id="lxmert"),
    ],
)
def test_every_form_gives_the_same_table(tmp_path, content):
    (tmp_path / "q.json").write_bytes(content)
    assert essentials(build_table([tmp_path / "q.json"], read_gqa).questions()) == EXPECTED


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TEXT[:-30].encode(), "truncated.*after 1 records"),
        (gzip.compress(TEXT.encode())[:-20], "truncated or damaged"),
        (TEXT.encode("latin-1"), "UTF-8"),
        (TEXT.replace('"07333408"', '"7333408"').encode(), r"ids occur twice \(7333408\)"),
        (TEXT.replace("imageId", "picture").encode(), "key '07333408' has no 'imageId'"),
        (b"<html>Not found</html>", "is not JSON"),
        (b"", "is empty"),
        (b"{}", "holds no questions"),
        (b'{"1": {"imageId": "1", "question": "?", "types": "query"}}', "does not follow GQA's schema"),
    ],
)
def test_bad_files_are_refused_by_name(tmp_path, content, message):
    (tmp_path / "q.json").write_bytes(content)
    with pytest.raises(UserError, match=rf"q\.json.*{message}"):
        build_table([tmp_path / "q.json"], read_gqa)


def test_train_all_needs_each_of_its_ten_chunks(tmp_path):
    for chunk in range(10):
        record = {f"{chunk}": OFFICIAL["7333408"]}
        last = dump(tmp_path / "train_all_questions" / f"train_all_questions_{chunk}.json", record)
    gqa = CorpusSettings(name="gqa", root=str(tmp_path)).data_set
    paths = gqa.find("train_all").paths
    assert list(build_table(paths, read_gqa).stream("id")) == list("0123456789")
    last.unlink()
    assert gqa.find("train_all")[:2] == ([], ["train_all questions: train_all_questions_9.json"])


def test_lxmert_names_and_zipped_files_are_found(tmp_path):
    with zipfile.ZipFile(tmp_path / "valid.zip", "w") as archive:
        archive.writestr("valid.json", json.dumps(LXMERT))
    found = CorpusSettings(name="gqa", root=str(tmp_path)).data_set.find("val")
    assert essentials(read_gqa(found.paths)) == EXPECTED


def test_reading_holds_one_question_at_a_time(tmp_path):
    record = {**OFFICIAL["7333408"], "fullAnswer": "x" * 2000}
    path = dump(tmp_path / "q.json", dict.fromkeys(map(str, range(20_000)), record))
    tracemalloc.start()
    count = sum(1 for _ in read_gqa([path]))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 20_000
    assert peak < path.stat().st_size / 5


def test_official_and_lxmert_testdev_agree(samples):
    folder = samples / "gqa-testdev"
    official = essentials(read_gqa([folder / "testdev_balanced_questions.json.gz"]))
    assert len(official) == 12_578
    assert sorted(official) == sorted(essentials(read_gqa([folder / "lxmert_testdev.json.gz"])))
