"""Carries entries from one cache to another, as a zip file that lists the hash of everything in it."""

import hashlib
import json
import re
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any

from compvqa.sources.atomic import atomic_file
from compvqa.sources.cache.artefacts import check_format
from compvqa.sources.cache.checksums import seal
from compvqa.sources.cache.entries import BOOKKEEPING, ENTRY, Entry
from compvqa.sources.cache.keys import cache_folder
from compvqa.sources.errors import Damaged, UserError, first_line
from compvqa.sources.io.download import check_free_space
from compvqa.sources.progress import progress

FORMAT_VERSION = 1
_INDEX = "compvqa-cache.json"
_ALIAS = re.compile(r"[\w-]+/[0-9a-f]{20}\.alias", re.ASCII)


def export_entries(entries: Sequence[Entry], target: Path) -> None:
    """Damage is refused here, or the export's own hashes would vouch for it."""
    expected = {path: value for entry in entries for path, value in entry.checksums().items()}
    expected |= dict.fromkeys(path for entry in entries for path in entry.aliases())
    size, hashes = sum(path.stat().st_size for path in expected), {}
    check_free_space(target.parent, size, "The export")
    with atomic_file(target) as file, zipfile.ZipFile(file, "w") as archive, _bar("exporting", size) as bar:
        for path, recorded in expected.items():
            name = path.relative_to(cache_folder()).as_posix()
            with path.open("rb") as source, archive.open(name, "w", force_zip64=True) as member:
                hashes[name] = _copy(source, member, bar)
            if recorded not in (None, hashes[name]):
                raise Damaged(f"{path} does not match its checksum. See `compvqa cache verify`.")
        archive.writestr(_INDEX, json.dumps({"format_version": FORMAT_VERSION, "files": hashes}))


def import_entries(source: Path) -> tuple[int, int]:
    """Nothing enters the cache until all has been checked. Returns the entries that were new, and all in the file."""
    cache = cache_folder()
    cache.mkdir(parents=True, exist_ok=True)
    try:
        with zipfile.ZipFile(source) as archive, TemporaryDirectory(prefix=".import-", dir=cache) as work:
            hashes = _listed(archive, source)
            new = {name: value for name, value in hashes.items() if not _is_here(name)}
            size = sum(archive.getinfo(name).file_size for name in new)
            check_free_space(cache, size, "The import")
            with _bar("importing", size) as bar:
                for name, value in new.items():
                    Path(work, name).parent.mkdir(parents=True, exist_ok=True)
                    with archive.open(name) as member, Path(work, name).open("xb") as file:
                        if _copy(member, file, bar) != value:
                            raise Damaged(f"{source} is damaged: {name} does not match its hash. Nothing was imported.")
            _publish(Path(work), new)
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError, NotImplementedError) as error:
        raise Damaged(f"{source} is damaged, or is not from `compvqa cache export` ({first_line(error)}).") from error
    added, every = ({_top(name) for name in names if not _ALIAS.fullmatch(name)} for names in (new, hashes))
    return len(added), len(every)


def _listed(archive: zipfile.ZipFile, source: Path) -> dict[str, str]:
    index = json.loads(archive.read(_INDEX))
    if not (isinstance(index, dict) and isinstance(index.get("files"), dict)):
        raise ValueError("it lists no files")
    check_format(index.get("format_version"), FORMAT_VERSION, source)
    for name in index["files"]:
        parts = name.split("/")
        is_in_an_entry = len(parts) > 2 and ENTRY.fullmatch(_top(name)) and not {"", ".", ".."} & set(parts)
        if parts[0] in BOOKKEEPING or not (is_in_an_entry or _ALIAS.fullmatch(name)):
            raise UserError(f"{source} holds {name!r}, which is no file of a cache. Nothing was imported.")
    return index["files"]


def _top(name: str) -> str:
    return "/".join(name.split("/")[:2])


def _is_here(name: str) -> bool:
    """An artefact is taken whole or not at all. Shards join those that this cache has."""
    entry = Entry(cache_folder() / _top(name))
    return (entry.folder if entry.is_artefact else cache_folder() / name).exists()


def _publish(work: Path, hashes: dict[str, str]) -> None:
    for name in sorted(hashes, key=lambda name: name.endswith(".alias")):  # an alias must find its folder
        is_whole = Entry(work / _top(name)).is_artefact
        moved = _top(name) if is_whole else name
        if (work / moved).exists() and not (target := cache_folder() / moved).exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            if not (is_whole or _ALIAS.fullmatch(name)):
                seal(target, hashes[name])
            (work / moved).rename(target)


def _bar(description: str, size: int) -> Any:
    return progress(None, description, total=size, unit="B", unit_scale=True)


def _copy(source: IO[bytes], target: IO[bytes], bar: Any) -> str:
    hasher = hashlib.sha256()
    while block := source.read(1 << 22):
        hasher.update(block)
        target.write(block)
        bar.update(len(block))
    return hasher.hexdigest()
