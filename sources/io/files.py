"""Finding and opening users' files: plain, gzip or zip, in the encodings that people save them in."""

import gzip
import io
import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, AnyStr

from compvqa.sources.errors import UserError, some_of
from compvqa.sources.io.limits import MAX_LINE_BYTES, ExpansionGuard
from compvqa.sources.progress import notice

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


@contextmanager
def open_utf8(path: Path) -> Iterator[IO[bytes]]:
    """Yield a Unicode file's text as a stream of UTF-8 bytes. The content decides the format, not the suffix."""
    with _unpacked(path) as stream:
        encoding = _encoding(stream.peek(4)[:4], unmarked="utf-8")
        if encoding == "utf-8":
            yield stream
        else:
            import pyarrow as pa

            yield io.BufferedReader(pa.transcoding_input_stream(pa.PythonFile(stream, "r"), encoding, "utf-8"), 1 << 20)


@contextmanager
def open_csv(path: Path, quiet: bool = False) -> Iterator[IO[str]]:
    """Yield a table's text, which may also be in Windows-1252, as Excel saves it."""
    with _unpacked(path) as stream:
        # ASCII lines say nothing. The first other one decides, so later damage to UTF-8 is an error, not a new guess.
        sample = next((line for line in bounded_lines(stream, path, MAX_LINE_BYTES) if not line.isascii()), b"")
    encoding = _encoding(sample, unmarked="cp1252")
    with _unpacked(path) as stream:
        if encoding == "cp1252" and not quiet:  # other code pages look the same, so only the user can tell
            line = sample.decode(encoding).strip()
            notice(f"Reading {path} as Windows-1252. If this line is garbled, save the file as UTF-8: {line!r:.300}")
        yield io.TextIOWrapper(stream, encoding, newline="")


def _encoding(sample: bytes, unmarked: str) -> str:
    """`unmarked` is for bytes that have no byte-order mark and are not UTF-8."""
    import chardet

    allowed = ["utf-8", "utf-8-sig", "utf-16", unmarked]
    found = chardet.detect(
        sample, max_bytes=MAX_LINE_BYTES, include_encodings=allowed, no_match_encoding=unmarked, compat_names=False
    )
    return found["encoding"] or "utf-8"  # None for binary data, which its reader recognises or refuses


@contextmanager
def _unpacked(path: Path) -> Iterator[io.BufferedReader]:
    """The file's bytes, out of their archive. What goes wrong while they are read is put in the user's terms."""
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
            yield io.BufferedReader(stream, 1 << 20)
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        if error.filename != str(path):
            raise
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except (EOFError, gzip.BadGzipFile, zipfile.BadZipFile, zlib.error, NotImplementedError) as error:
        raise UserError(f"{path} is truncated or damaged ({error}). Fetch it again.") from error
    except UnicodeError as error:
        raise UserError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from error


def bounded_lines(stream: IO[AnyStr], path: Path, limit: int) -> Iterator[AnyStr]:
    for number, line in enumerate(iter(lambda: stream.readline(limit + 1), stream.read(0)), 1):
        if len(line) > limit:
            raise UserError(f"{path}, line {number} is longer than {limit >> 20} MiB.")
        yield line


def read_lines(path: Path) -> list[str]:
    with open_utf8(path) as stream:
        return stream.read().decode().splitlines()


def is_workbook(path: Path) -> bool:
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return "xl/workbook.xml" in archive.namelist()
    return False


def _only_member(archive: zipfile.ZipFile, path: Path) -> str:
    if "[Content_Types].xml" in archive.namelist():
        raise UserError(f"{path} is a workbook. Save the sheet as CSV in UTF-8.")
    names = [name for name in archive.namelist() if not name.endswith("/") and "__MACOSX" not in name]
    if len(names) != 1:
        raise UserError(f"{path} should hold one file, but holds {len(names)} ({some_of(names)}). Unzip it.")
    return names[0]
