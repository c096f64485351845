import io
import shutil
import threading
import zipfile
from hashlib import md5
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from compvqa.sources.errors import UserError
from compvqa.sources.io.download import cached_download, download, unpack
from helpers import SMALL

BODY = bytes(range(256)) * 2000


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, name = self.server, self.path.lstrip("/")
        if name not in server.files:
            self.send_error(404)
            return
        body, start = server.files[name], 0
        tag = f'"{md5(body).hexdigest()}"'
        if server.ranges and "Range" in self.headers and self.headers.get("If-Range", tag) == tag:
            start = int(self.headers["Range"].removeprefix("bytes=").rstrip("-"))
        server.requests.append((name, start))
        self.send_response(416 if start >= len(body) else 206 if start else 200)
        self.send_header("Content-Range", f"bytes */{len(body)}")
        self.send_header("Content-Length", str(len(body[start:])))
        self.send_header("ETag", tag)
        self.end_headers()
        self.wfile.write(body[start:][: server.cut_after])

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.requests, server.ranges, server.cut_after = {"f": BODY}, [], True, None
        server.handle_error = lambda *_: None  # a client that asks only for the size hangs up early
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def zipped(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


@pytest.fixture
def gqa_mirror(server, toy_copy):
    rows = (toy_copy / "toy_regions.tsv").read_text().splitlines(keepends=True)
    testdev = [row for row in rows if row.startswith("3")]
    server.files = {
        "questions1.2.zip": zipped({path.name: path.read_bytes() for path in toy_copy.glob("*_questions.json")}),
        "images.zip": zipped({f"images/{path.name}": path.read_bytes() for path in toy_copy.glob("images/*")}),
        "gqa_testdev_obj36.zip": zipped({"vg_gqa_imgfeat/gqa_testdev_obj36.tsv": "".join(testdev)}),
        "vg_gqa_obj36.zip": zipped({"vg_gqa_imgfeat/vg_gqa_obj36.tsv": "".join(rows)}),
    }
    return server


def test_a_dropped_connection_resumes_where_it_broke(server, tmp_path):
    server.cut_after = 200_000
    download(f"{server.url}/f", tmp_path / "f")
    assert (tmp_path / "f").read_bytes() == BODY
    starts = [start for _, start in server.requests]
    assert len(starts) == 3
    assert starts[0] == 0 < starts[1] < starts[2]


@pytest.mark.parametrize("have", [1000, len(BODY)])
def test_an_earlier_run_is_continued(server, tmp_path, have):
    (tmp_path / "f.part").write_bytes(BODY[:have])
    download(f"{server.url}/f", tmp_path / "f")
    assert (tmp_path / "f").read_bytes() == BODY
    assert server.requests == [("f", have)]


@pytest.mark.parametrize("cause", ["no ranges", "changed file"])
def test_a_part_that_cannot_be_continued_is_replaced(server, tmp_path, cause):
    (tmp_path / "f.part").write_bytes(b"stale")
    if cause == "no ranges":
        server.ranges = False
    else:
        (tmp_path / "f.etag").write_text('"old"')
    download(f"{server.url}/f", tmp_path / "f")
    assert (tmp_path / "f").read_bytes() == BODY


def test_a_dead_link_names_its_source_and_destination(server, tmp_path):
    with pytest.raises(UserError, match=rf"{server.url}/gone.*put it at {tmp_path}/gone"):
        download(f"{server.url}/gone", tmp_path / "gone")


def test_small_files_are_fetched_once(server, cold_cache):
    assert cached_download(f"{server.url}/f") == cached_download(f"{server.url}/f")
    assert len(server.requests) == 1


def test_a_downloaded_root_trains(gqa_mirror, toy_copy, tmp_path, cli):
    root = tmp_path / "gqa"
    status, _, messages = cli("data", "gqa", "--mirror", gqa_mirror.url, f"data.root={root}")
    assert status == 0
    assert messages.index("To download") < messages.index("is ready")
    assert len(list(root.glob("images/*.jpg"))) == 30
    assert "val_balanced_questions.json" in (root / "SHA256SUMS").read_text()

    gqa_mirror.requests.clear()
    assert cli("data", "gqa", f"data.root={root}", "--mirror", gqa_mirror.url)[0] == 0
    assert not gqa_mirror.requests

    real = ["data.toy=null", f"data.root={root}", "data.features.files=[]", "data.features.extractor=null"]
    extra = [f"backbone.tokeniser={toy_copy}/vocab.txt", "trainer.max_steps=1", f"run_dir={tmp_path}/run"]
    assert cli("train", "gqa_lxmert", *SMALL, *real, *extra)[0] == 0


def test_a_full_disk_is_reported_before_anything_is_fetched(gqa_mirror, tmp_path, cli, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    status, _, messages = cli("data", "gqa", f"data.root={tmp_path}/gqa", "--mirror", gqa_mirror.url)
    assert status == 2
    assert "0.0 MB free" in messages
    assert not (tmp_path / "gqa").exists()


def test_a_damaged_archive_does_not_count_as_downloaded(gqa_mirror, tmp_path, cli):
    good = gqa_mirror.files["images.zip"]
    gqa_mirror.files["images.zip"] = good[:20_000] + bytes(100) + good[20_100:]
    command = ("data", "gqa", f"data.root={tmp_path}/gqa", "--mirror", gqa_mirror.url, "--only", "photos")
    for _ in range(2):
        status, _, messages = cli(*command)
        assert status == 2
        assert "images.zip is damaged" in messages
    (tmp_path / "gqa" / "images.zip").write_bytes(good)
    assert cli(*command)[0] == 0
    assert len(list(tmp_path.glob("gqa/images/*.jpg"))) == 30


def test_an_archive_cannot_write_outside_its_folder(tmp_path):
    (tmp_path / "a.zip").write_bytes(zipped({"../outside.txt": "x"}))
    with pytest.raises(UserError, match="outside"):
        unpack(tmp_path / "a.zip", tmp_path / "root")
    assert not (tmp_path / "outside.txt").exists()


@pytest.mark.parametrize("left", ["the archive", "an empty folder"])
def test_packed_or_absent_photos_do_not_count_as_photos(gqa_mirror, tmp_path, cli, left):
    root = tmp_path / "gqa"
    root.mkdir()
    if left == "the archive":
        (root / "images.zip").write_bytes(gqa_mirror.files.pop("images.zip"))
    else:
        (root / "images").mkdir()
    command = ("data", "gqa", f"data.root={root}", "--mirror", gqa_mirror.url, "--only", "photos")
    assert cli(*command)[0] == 0
    assert len(list(root.glob("images/*.jpg"))) == 30
    assert (root / "images.zip").exists() == (left == "the archive")
    assert "already holds" in cli(*command)[2]


def test_a_server_that_is_down_does_not_hold_up_the_other_archives(gqa_mirror, tmp_path, cli):
    root, every = tmp_path / "gqa", dict(gqa_mirror.files)
    del gqa_mirror.files["gqa_testdev_obj36.zip"]
    gqa_mirror.files["vg_gqa_obj36.zip"] = b"<html>Down for maintenance</html>"
    command = ("data", "gqa", f"data.root={root}", "--mirror", gqa_mirror.url)
    status, _, messages = cli(*command)
    assert status == 2 and "is ready" not in messages
    assert "lacks 2 of" in messages and "--only features" in messages and messages.count("Google Drive") == 1
    assert (root / "val_balanced_questions.json").exists() and len(list(root.glob("images/*.jpg"))) == 30

    gqa_mirror.files, gqa_mirror.requests = every, []
    assert cli(*command)[0] == 0
    assert {name for name, _ in gqa_mirror.requests} == {"gqa_testdev_obj36.zip", "vg_gqa_obj36.zip"}
