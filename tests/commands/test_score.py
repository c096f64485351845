import json

from helpers import dump


def test_a_table_is_scored_as_in_training(cli, tmp_path):
    """Its ids are its rows' numbers. One answer must match exactly, and ten give VQA accuracy."""
    ten = json.dumps(["dog"] * 2 + ["cat"] * 8).replace('"', '""')
    (tmp_path / "val.csv").write_text(f'image,question,answer\na.jpg,Q?,yes\nb.jpg,R?,no\nc.jpg,S?,"{ten}"\n')
    predictions = dump(tmp_path / "p.json", {"1": "yes", "2": "yes", "3": "dog"})
    scores = json.loads(
        cli("score", "table", "--truth", tmp_path / "val.csv", "--predictions", predictions, "--json")[1]
    )
    assert (round(scores["accuracy"], 2), scores["count"]) == (53.33, 3)


def test_a_plugin_that_cannot_be_imported_is_named(cli):
    status, _, error = cli("score", "nowhere.Mine", "--truth", "t", "--predictions", "p")
    assert (status, "cannot import 'nowhere.Mine'" in error) == (2, True)
