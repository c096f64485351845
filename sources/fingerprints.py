"""Content hashes of input files, so that caches and runs follow the data and not its path."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from compvqa.sources.atomic import write_text
from compvqa.sources.cache import cache_folder, digest
from compvqa.sources.errors import UserError
from compvqa.sources.progress import progress

CHECKSUMS = "SHA256SUMS"
_REMEMBER_ABOVE = 8 << 20


def sha256(path: Path) -> str:
    """The file's SHA-256. A large file is read again only when its size or times change."""
    status = path.stat()
    stamp = [str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    memo = cache_folder() / "hashes" / digest(stamp)
    if memo.exists():
        return memo.read_text()
    hasher = hashlib.sha256()
    bar = progress(None, f"hashing {path.name}", total=status.st_size, unit="B", unit_scale=True)
    with path.open("rb") as file, bar:
        while block := file.read(1 << 22):
            hasher.update(block)
            bar.update(len(block))
    if status.st_size > _REMEMBER_ABOVE:
        write_text(memo, hasher.hexdigest())
    return hasher.hexdigest()


def listed_checksums(folder: Path) -> dict[str, str]:
    """Relative path to hash, from a `SHA256SUMS` file in `sha256sum`'s format."""
    if not (folder / CHECKSUMS).is_file():
        return {}
    lines = (line.split(maxsplit=1) for line in (folder / CHECKSUMS).read_text("utf-8-sig").splitlines())
    return {line[1].strip().lstrip("*").removeprefix("./"): line[0].lower() for line in lines if len(line) == 2}


def verified_sha256(path: Path) -> str:
    """The file's hash, checked against a `SHA256SUMS` beside it or one folder up."""
    found = sha256(path)
    for folder in path.absolute().parents[:2]:
        expected = listed_checksums(folder).get(path.absolute().relative_to(folder).as_posix(), found)
        if expected != found:
            raise UserError(
                f"{path} does not match its checksum in {folder / CHECKSUMS}: it is damaged or was changed. "
                "Fetch it again, or remove its line there if the change is intended."
            )
    return found


def model_fingerprint(name: str) -> str:
    """A hub model is known by its name; a local file or folder by its content."""
    path = Path(name.removeprefix("local-dir:")).expanduser()
    if path.is_file():
        return sha256(path)
    if path.is_dir():
        return digest([[file.name, sha256(file)] for file in sorted(path.iterdir()) if file.is_file()])
    return name


def texts_fingerprint(texts: Iterable[str]) -> str:
    hasher = hashlib.sha256()
    for text in texts:
        hasher.update(text.encode() + b"\0")
    return hasher.hexdigest()[:20]


def sizes_fingerprint(paths: Iterable[Path]) -> str:
    """By name and size: reading 20 GB of photos at every start would cost more than it protects."""
    return texts_fingerprint(f"{path.name}:{path.stat().st_size}" for path in paths)
