import tarfile
from pathlib import Path

import pytest


@pytest.fixture
def unpack(tmp_path, monkeypatch):
    """Works among the folders of one of the archives here, with its cache."""

    def work_in(name):
        with tarfile.open(Path(__file__).with_name(name)) as archive:
            archive.extractall(tmp_path, filter="data")
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("COMPVQA_CACHE", str(tmp_path / "cache"))

    return work_in
