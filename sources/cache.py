"""The cache of prepared and mined artefacts: keyed by their inputs, built once, published atomically."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from compvqa.sources.atomic import read_json, write_json
from compvqa.sources.errors import UserError
from compvqa.sources.progress import notice

FORMAT_VERSION = 1
MANIFEST = "artefact.json"


class Busy(Exception):
    """Another process is building the artefact, and the caller chose not to wait."""


def cache_folder() -> Path:
    return Path(os.environ.get("COMPVQA_CACHE") or user_cache_path("compvqa")).expanduser().absolute()


def digest(value: Any) -> str:
    """A stable name for a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:20]


def check_format(found: object, supported: int, path: Path) -> None:
    if not isinstance(found, int):
        raise UserError(f"{path} has no format version, so compvqa did not write it.")
    if found > supported:
        raise UserError(f"{path} has format {found}; this compvqa reads up to {supported}. Upgrade compvqa.")


@dataclass(frozen=True)
class Artefact:
    """A finished folder in the cache, with the inputs that name it and its builder's report."""

    folder: Path  # where its files are
    key: dict[str, Any]  # the inputs that decide its content
    report: dict[str, Any]  # what its builder returned

    @classmethod
    def open(cls, folder: Path) -> "Artefact":
        """Read a finished folder."""
        manifest = read_json(folder / MANIFEST)
        check_format(manifest.get("format_version"), FORMAT_VERSION, folder)
        return cls(folder, manifest["key"], manifest["report"])

    @property
    def fingerprint(self) -> str:
        """A digest of its key, for use in the key of whatever is built from it."""
        return digest(self.key)

    def array(self, name: str) -> np.ndarray:
        """Map `<name>.npy` into memory, read-only."""
        return np.load(self.folder / f"{name}.npy", mmap_mode="r")


def build_once(
    kind: str,
    key: dict[str, Any],
    build: Callable[[Path], dict[str, Any]],
    *,
    resumable: bool = False,
    wait: bool = True,
) -> Artefact:
    """Return the artefact for `key`, building it unless some process already has.

    Args:
        key: everything that decides the content, as JSON values.
        build: fills the work folder that it is given and returns a report. One process runs it.
        resumable: keep what an interrupted build left in the work folder.
        wait: if False, raise `Busy` where another process is building it.
    """
    folder = cache_folder() / kind / digest(key)
    if (folder / MANIFEST).exists():
        return Artefact.open(folder)
    work = folder.with_suffix(".partial")
    folder.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder.with_suffix(".lock"))
    try:
        lock.acquire(timeout=2 if wait else 0)
    except Timeout as error:
        if not wait:
            raise Busy from error
        notice(f"Waiting for another process to finish {kind} ({folder}).")
        lock.acquire()
    try:
        if not (folder / MANIFEST).exists():
            if not resumable:
                shutil.rmtree(work, ignore_errors=True)
            work.mkdir(exist_ok=True)
            report = build(work)
            write_json(work / MANIFEST, {"format_version": FORMAT_VERSION, "key": key, "report": report})
            _flush(work)
            shutil.rmtree(folder, ignore_errors=True)  # a cleaner of scratch disks may have emptied it
            work.rename(folder)
    finally:
        lock.release()
    return Artefact.open(folder)


def _flush(folder: Path) -> None:
    for path in folder.iterdir():
        if path.is_file():
            with path.open("rb") as file:
                os.fsync(file.fileno())
