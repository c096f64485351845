"""One person mines, and another reuses it."""

import json
import shutil
import subprocess
import sys
import zipfile
from hashlib import sha256

import pytest

from compvqa.sources.cache.watching import before_building
from helpers import SMALL, on_root

ENTRY = "questions/" + "0" * 20


@pytest.fixture
def prepare(cli, cold_cache, toy_copy):
    command = ["prepare", "gqa_lxmert_sups", *SMALL, *on_root(toy_copy)]
    assert cli(*command)[0] == 0
    return command


def listed(cli):
    return {entry["name"] for entry in json.loads(cli("cache", "list", "--json")[1])}


def test_an_import_serves_another_folder_and_nothing_is_built_again(cli, prepare, cold_cache, tmp_path, monkeypatch):
    before = listed(cli)
    assert cli("cache", "export", tmp_path / "lab.zip")[0] == 0
    shutil.rmtree(cold_cache)
    monkeypatch.setenv("COMPVQA_CACHE", str(tmp_path / "elsewhere"))
    assert f"Added {len(before)} of" in cli("cache", "import", tmp_path / "lab.zip")[1]
    assert "Added 0 of" in cli("cache", "import", tmp_path / "lab.zip")[1]
    assert listed(cli) == before and cli("cache", "verify")[0] == 0
    monkeypatch.setattr("compvqa.costs.estimate.before_building", lambda _: before_building(pytest.fail))
    assert cli(*prepare)[0] == 0


@pytest.mark.parametrize("pattern", ["features/*/features.bin", "image_vectors/*/*.npy"])
def test_damage_is_found_and_never_exported(cli, prepare, cold_cache, tmp_path, pattern):
    path = next(cold_cache.glob(pattern))
    path.write_bytes(path.read_bytes()[:-1] + b"!")
    status, output, _ = cli("cache", "verify")
    assert status == 1 and f"{path.parent.name} is damaged" in output
    assert cli("cache", "export", tmp_path / "lab.zip")[0] == 2
    assert not (tmp_path / "lab.zip").exists()
    assert "Removed 1 " in cli(*output.rpartition(": compvqa ")[2].split())[1]
    assert cli(*prepare)[0] == cli("cache", "verify")[0] == 0


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (f"{ENTRY}/b", b"changed"),
        (f"{ENTRY}/../../../outside", b"a"),
        ("../outside", b"a"),
        ("{tmp}/outside", b"a"),
        (f"hashes/{'0' * 20}/b", b"a"),
        (f"{ENTRY}/b", None),
    ],
)
def test_a_wrong_archive_writes_nothing(cli, cold_cache, tmp_path, name, content):
    name = name.format(tmp=tmp_path)
    with zipfile.ZipFile(tmp_path / "lab.zip", "w") as archive:
        archive.writestr(f"{ENTRY}/a", b"a")
        if content:
            archive.writestr(name, content)
        hashes = dict.fromkeys([f"{ENTRY}/a", name], sha256(b"a").hexdigest())
        archive.writestr("compvqa-cache.json", json.dumps({"format_version": 1, "files": hashes}))
    assert cli("cache", "import", tmp_path / "lab.zip")[0] == 2
    assert {path.name for path in tmp_path.rglob("*")} == {"lab.zip", "cache"}


def test_prune_lists_first_and_spares_a_running_job_and_foreign_files(cli, prepare, cold_cache):
    (cold_cache / "thesis/chapters").mkdir(parents=True)
    before, held = listed(cli), next(cold_cache.glob("features/*/"))
    assert "Removed 0" in cli("cache", "prune", "--yes")[1]
    assert held.name in cli("cache", "prune", "--days", "0")[1]
    assert listed(cli) == before
    script = "import sys, pathlib, compvqa.sources.cache as c; c.Artefact.open(pathlib.Path(sys.argv[1])); input('.')"
    with subprocess.Popen(
        [sys.executable, "-P", "-c", script, held], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as job:
        job.stdout.read(1)
        cli("cache", "prune", "--days", "0", "--yes")
        assert listed(cli) == {f"features/{held.name}"}
        job.kill()
    cli("cache", "prune", "--days", "0", "--yes")
    assert not listed(cli) and (cold_cache / "thesis/chapters").exists()
