from compvqa.sources.language import spacy_models


def test_micromambas_error_is_shown_before_the_release_is_tried(tmp_path, monkeypatch, capsys):
    (tmp_path / "micromamba").write_text("#!/bin/sh\necho 'the mirror is down' >&2\nexit 3\n")
    (tmp_path / "micromamba").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(spacy_models, "cached_download", lambda url: tmp_path / "wheel")
    monkeypatch.setattr(spacy_models, "unpack", lambda archive, folder: {})
    assert spacy_models._fetch("en_core_web_sm", tmp_path)["source"].endswith(".whl")
    assert "(exit status 3):\nthe mirror is down\n" in capsys.readouterr().err
