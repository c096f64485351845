import pytest

from compvqa.sources.errors import UserError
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
