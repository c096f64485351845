"""Loads a spaCy pipeline, fetching the small English one into the cache if it is not installed."""

import shutil
import subprocess
from pathlib import Path
from typing import Any

from compvqa.sources.cache import build_once
from compvqa.sources.errors import UserError
from compvqa.sources.io.download import cached_download, unpack
from compvqa.sources.progress import notice

DEFAULT_MODEL = "en_core_web_sm"
_VERSION = "3.8.0"
_RELEASE = f"{DEFAULT_MODEL}-{_VERSION}"
_WHEEL = f"https://github.com/explosion/spacy-models/releases/download/{_RELEASE}/{_RELEASE}-py3-none-any.whl"


def load_tagger(name: str) -> Any:
    """Only the parts that tag and lemmatise."""
    import spacy

    source: str | Path = name
    if name == DEFAULT_MODEL and not spacy.util.is_package(name):
        source = build_once("spacy", {"model": _RELEASE}, _fetch).folder / DEFAULT_MODEL / _RELEASE
    try:
        return spacy.load(source, exclude=["parser", "ner"])
    except OSError as error:
        raise UserError(f"Cannot load spaCy's '{name}'. Run `python -m spacy download {name}`.") from error


def _fetch(folder: Path) -> dict[str, Any]:
    """From conda-forge where micromamba is at hand, since clusters often mirror it; else from spaCy's release."""
    notice(f"Fetching spaCy's {DEFAULT_MODEL}.")
    if micromamba := shutil.which("micromamba"):
        package, prefix = f"spacy-model-{DEFAULT_MODEL}={_VERSION}", folder / "prefix"
        options = ["--yes", "--no-deps", "--always-copy", "--channel", "conda-forge"]
        command = [micromamba, "create", "--prefix", str(prefix), *options, package]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        if found := next(prefix.glob(f"**/{DEFAULT_MODEL}/{_RELEASE}"), None):
            found.parent.rename(folder / DEFAULT_MODEL)
            return {"source": "conda-forge"}
        said = (done.stderr or done.stdout).strip()
        notice(f"micromamba did not provide {package} (exit status {done.returncode}):\n{said}\nTrying {_WHEEL}.")
    unpack(cached_download(_WHEEL), folder)
    return {"source": _WHEEL}
