"""What a run was made with: library versions, git state, and a hash of every source file."""

import hashlib
import platform
import subprocess
from collections.abc import Iterable
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import compvqa
from compvqa.sources.atomic import read_json
from compvqa.sources.own_code import helper_files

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
    """The Python files of the package, of users' plug-ins and of their helpers, by their path below an import root."""
    modules = _users_modules(plugins)
    files = package_files(".py")
    for name in {module.partition(".")[0] for module in modules} - {"__main__"}:
        files |= _python_files(name)
    for name in {module.partition(".")[0] for module in helper_files(modules)}:
        # A copy of only the Python files would hide a package's compiled parts and data.
        if all(path.suffix in (".py", ".pyc") or path.is_dir() for x in _folders(name) for path in x.rglob("*")):
            files |= _python_files(name)
    return dict(sorted(files.items()))


def code_hashes(plugins: Iterable[type]) -> dict[str, str]:
    plugins = list(plugins)
    files = source_files(plugins)
    for name, path in helper_files(_users_modules(plugins)).items():
        files[name.replace(".", "/") + ("/__init__.py" if path.name == "__init__.py" else ".py")] = path
    return {name: hashlib.sha256(path.read_bytes()).hexdigest()[:12] for name, path in files.items()}


def _users_modules(plugins: Iterable[type]) -> set[str]:
    return {plugin.__module__ for plugin in plugins if plugin.__module__.partition(".")[0] != "compvqa"}


def _folders(top: str) -> list[Path]:
    """Those of a package; none for a lone module."""
    spec = find_spec(top)
    return list(map(Path, (spec and spec.submodule_search_locations) or ()))


def _python_files(top: str) -> dict[str, Path]:
    if folders := _folders(top):
        return {path.relative_to(x.parent).as_posix(): path for x in folders for path in x.rglob("*.py")}
    spec = find_spec(top)
    return {f"{top}.py": Path(spec.origin)} if spec and spec.origin else {}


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
