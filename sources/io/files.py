"""Finding and opening users' files: plain, gzip or zip, with or without a byte-order mark."""

import codecs
import gzip
import io
import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

from compvqa.sources.errors import UserError, some_of
from compvqa.sources.io.limits import ExpansionGuard

_PACKED_SUFFIXES = ("", ".gz", ".zip")


def find_file(root: Path, *names: str) -> Path | None:
    """The first of `names` in `root` or one folder below, as it is or compressed."""
    below = sorted(root.iterdir()) if root.is_dir() else []
    folders = [root, *(path for path in below if os.access(path, os.X_OK) and path.is_dir())]  # not lost+found
    for name in names:
        forms = [name + suffix for suffix in _PACKED_SUFFIXES] + [str(Path(name).with_suffix(".zip"))]
        found = [
            match
            for folder in folders
            if (match := next((folder / form for form in forms if (folder / form).is_file()), None))
        ]
        if len({path.resolve() for path in found}) > 1 and found[0].parent != root:
            raise UserError(f"{root} holds more than one {name}: {some_of(found)}. Name the one to use.")
        if found:
            return found[0]
    return None


def locate(name: str, root: Path, key: str) -> Path:
    """The file that the setting `key` names: in the data root, or else relative to the working folder."""
    path = Path(name).expanduser()
    for candidate in (root / path, path, root / f"{path}.gz"):
        if candidate.exists():
            return candidate
    raise UserError(f"{key}: '{name}' is neither in {root} nor in the working folder.")


class _Utf8(io.RawIOBase):
    """UTF-16 text, as PowerShell and Notepad save it, read as UTF-8 bytes."""

    def __init__(self, source: IO[bytes]) -> None:
        self._text = io.TextIOWrapper(source, "utf-16", newline="")
        self._pending = b""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._pending = self._pending or self._text.read(len(buffer)).encode()
        size = min(len(buffer), len(self._pending))
        buffer[:size], self._pending = self._pending[:size], self._pending[size:]
        return size


@contextmanager
def open_utf8(path: Path) -> Iterator[IO[bytes]]:
    """Yield the file's text as a stream of UTF-8 bytes. The content decides the format, not the suffix."""
    try:
        with ExitStack() as stack:
            stream: Any = stack.enter_context(path.open("rb"))
            magic = stream.peek(4)[:4]
            if magic[:2] == b"\x1f\x8b":
                stream = stack.enter_context(gzip.open(stream))
                stream = ExpansionGuard(stream, path)
            elif magic == b"PK\x03\x04":
                archive = stack.enter_context(zipfile.ZipFile(stream))
                stream = stack.enter_context(archive.open(_only_member(archive, path)))
                stream = ExpansionGuard(stream, path)
            stream = io.BufferedReader(stream, 1 << 20)
            start = stream.peek(3)[:3]
            if start == codecs.BOM_UTF8:
                stream.read(3)
            elif start[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
                stream = io.BufferedReader(_Utf8(stream))
            yield stream
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        if error.filename != str(path):
            raise
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except (EOFError, gzip.BadGzipFile, zipfile.BadZipFile, zlib.error, NotImplementedError) as error:
        raise UserError(f"{path} is truncated or damaged ({error}). Fetch it again.") from error
    except UnicodeError as error:
        raise UserError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from error


def bounded_lines(stream: IO[bytes], path: Path, limit: int) -> Iterator[bytes]:
    for number, line in enumerate(iter(lambda: stream.readline(limit + 1), b""), 1):
        if len(line) > limit:
            raise UserError(f"{path}, line {number} is longer than {limit >> 20} MiB.")
        yield line


def read_lines(path: Path) -> list[str]:
    with open_utf8(path) as stream:
        return stream.read().decode().splitlines()


def _only_member(archive: zipfile.ZipFile, path: Path) -> str:
    if "[Content_Types].xml" in archive.namelist():
        raise UserError(f"{path} is a workbook. Save the sheet as CSV in UTF-8.")
    names = [name for name in archive.namelist() if not name.endswith("/") and "__MACOSX" not in name]
    if len(names) != 1:
        raise UserError(f"{path} should hold one file, but holds {len(names)} ({some_of(names)}). Unzip it.")
    return names[0]
