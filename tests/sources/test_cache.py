import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from compvqa.sources.atomic import atomic_file, read_json, write_json
from compvqa.sources.cache import build_once
from compvqa.sources.errors import UserError
from compvqa.sources.shards import run_shards

pytestmark = pytest.mark.usefixtures("cold_cache")


def test_callers_that_start_together_build_once():
    builds = []

    def build(folder):
        builds.append(folder)
        time.sleep(0.2)
        return {"answer": 42}

    with ThreadPoolExecutor(4) as pool:
        artefacts = list(pool.map(lambda _: build_once("thing", {"a": 1}, build), range(4)))
    assert len(builds) == 1
    assert all(artefact.report == {"answer": 42} for artefact in artefacts)


def test_a_failed_build_is_not_published():
    def fail(folder):
        (folder / "half").touch()
        raise OSError(28, "No space left on device")

    with pytest.raises(OSError, match="No space"):
        build_once("thing", {}, fail)
    assert not (build_once("thing", {}, lambda folder: {}).folder / "half").exists()


def test_a_newer_format_is_refused():
    manifest = build_once("thing", {}, lambda folder: {}).folder / "artefact.json"
    write_json(manifest, {**read_json(manifest), "format_version": 99})
    with pytest.raises(UserError, match="Upgrade compvqa"):
        build_once("thing", {}, lambda folder: {})


def test_callers_share_the_shards():
    written = []

    def work(worker):
        def write(index, file):
            written.append((index, worker))
            time.sleep(0.05)
            file.write(b"%d" % index)

        return [path.read_text() for path in run_shards("job", {}, 8, ".txt", write)]

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, "ab")) == [list("01234567")] * 2
    assert sorted(index for index, _ in written) == list(range(8))
    assert {worker for _, worker in written} == {"a", "b"}


def test_a_failed_write_keeps_the_old_file(tmp_path):
    write_json(tmp_path / "out" / "f.json", "old")
    with pytest.raises(ZeroDivisionError), atomic_file(tmp_path / "out" / "f.json") as file:
        file.write(b"%d" % (1 / 0))
    assert [read_json(path) for path in (tmp_path / "out").iterdir()] == ["old"]
