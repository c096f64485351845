import io
import json

import pytest

from compvqa.sources.errors import UserError
from compvqa.sources.io import limits
from compvqa.sources.io.json_records import json_records


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'[{"a": 1},\n {"score": NaN}]', 'near .*"score": NaN'),
        (b'[{"a": 1},\n]', r"near .*1\}, \]"),
        (b'[{"a": "caf\xe9"}]', "invalid bytes in UTF8 string, near .*caf"),
        (b'[{"a": ', r"premature EOF\)"),
    ],
)
def test_a_syntax_error_shows_where_it_is(tmp_path, content, cause):
    (tmp_path / "q.json").write_bytes(content)
    with pytest.raises(UserError, match=cause):
        list(json_records(tmp_path / "q.json"))


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        (('[{"a": "', "x" * 3_000_000, '"}]'), "record of more than"),
        (('{"a": [', "0," * 1_500_000, "0]}"), "record of more than"),
        ((("[" + " " * 2000) * 3000, "]" * 3000), "nests more than"),
        (('[{"a": NaN}]',), "bare NaN"),
    ],
    ids=["text", "array", "padded nesting", "NaN"],
)
def test_oversize_json_is_refused_before_it_is_parsed(tmp_path, monkeypatch, parts, message):
    monkeypatch.setattr(limits, "MAX_RECORD_BYTES", 1 << 20)
    (tmp_path / "q.json").write_text("".join(parts))
    with pytest.raises(UserError, match=message):
        list(json_records(tmp_path / "q.json"))


@pytest.mark.parametrize("size", [1, 2, 3, 7, 4096])
def test_brackets_in_texts_count_for_nothing_wherever_a_block_ends(tmp_path, monkeypatch, size):
    monkeypatch.setattr(limits, "MAX_NESTING", 2)
    monkeypatch.setattr(limits, "MAX_RECORD_BYTES", 40)
    content = json.dumps([{"a": '\\"[[{\\'}, {"\\\\": "[[["}] * 9).encode()
    guard = limits.NestingGuard(io.BytesIO(content), tmp_path)
    assert b"".join(iter(lambda: guard.read(size), b"")) == content
