"""What a run was made with: library versions, git state, and a hash of every source file."""

import hashlib
import inspect
import platform
import subprocess
from collections.abc import Iterable
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

import compvqa
from compvqa.sources.atomic import read_json

SUBPACKAGES = (
    "callbacks",
    "datamodules",
    "evaluation",
    "experiments",
    "lightning_modules",
    "mining",
    "sources",
)
_LIBRARIES = ("torch", "lightning", "transformers", "tokenizers", "timm", "open_clip_torch", "spacy", "numpy")


def package_folders() -> dict[str, Path]:
    """Where each part of the package is: side by side in a checkout, nested in an installed wheel."""
    return {name: Path(import_module(f"compvqa.{name}").__path__[0]) for name in SUBPACKAGES}


def package_files(*suffixes: str) -> dict[str, Path]:
    """The package's files of these kinds, at any depth, by their path below an import root."""
    folders = {f"compvqa/{name}": folder for name, folder in package_folders().items()}
    return {
        f"{name}/{path.relative_to(folder).as_posix()}": path
        for name, folder in {"compvqa": Path(compvqa.__file__).parent, **folders}.items()
        for path in folder.rglob("*")
        if path.suffix in suffixes
    }


def source_files(plugins: Iterable[type]) -> dict[str, Path]:
    """The Python files of the package and of users' plug-ins, by their path below an import root."""
    files = package_files(".py")
    for plugin in plugins:
        top = import_module(plugin.__module__.partition(".")[0])
        if top is compvqa or top.__name__ == "__main__":
            continue
        if not hasattr(top, "__path__"):
            files[f"{top.__name__}.py"] = Path(inspect.getfile(top))
        for folder in map(Path, getattr(top, "__path__", [])):
            files |= {path.relative_to(folder.parent).as_posix(): path for path in folder.rglob("*.py")}
    return dict(sorted(files.items()))


def code_hashes(plugins: Iterable[type]) -> dict[str, str]:
    return {name: hashlib.sha256(path.read_bytes()).hexdigest()[:12] for name, path in source_files(plugins).items()}


def environment() -> dict[str, Any]:
    versions = {"compvqa": compvqa.__version__, "python": platform.python_version()}
    for name in _LIBRARIES:
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return {"versions": versions, "git": _git_state(Path(compvqa.__file__).parents[1])}


def _git_state(folder: Path) -> dict[str, Any] | None:
    def git(*arguments: str) -> str:
        return subprocess.run(["git", *arguments], cwd=folder, capture_output=True, text=True, check=True).stdout

    if (folder / "git.json").exists():  # a queued job's snapshot
        return read_json(folder / "git.json")
    try:
        if (folder / ".git").exists():
            return {"commit": git("rev-parse", "HEAD").strip(), "dirty": bool(git("status", "--porcelain"))}
    except (OSError, subprocess.CalledProcessError):
        pass
    return None
