"""Finds experiment YAMLs and composes them from their parts, a preset and overrides."""

from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from compvqa.sources.errors import UserError, first_line, suggestion
from compvqa.sources.io.files import open_utf8

SHIPPED = Path(str(files("compvqa.experiments")))
_SUFFIXES = (".yaml", ".yml")


def shipped(folder: str = "") -> dict[str, Path]:
    return {path.stem: path for path in sorted((SHIPPED / folder).glob("*.yaml"))}


def headline(path: Path) -> str:
    """The comment that opens a shipped YAML."""
    return path.read_text("utf-8").partition("\n")[0].lstrip("# ")


def find_experiment(name: str) -> Path:
    if name in shipped():
        return shipped()[name]
    if Path(name).expanduser().is_file():
        return Path(name).expanduser()
    if name.endswith(_SUFFIXES):
        raise UserError(f"There is no file {name}.")
    raise UserError(f"Unknown experiment '{name}'. {suggestion(name, shipped())} `compvqa list` shows them all.")


def compose(path: Path, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """Later wins: the file's parts, its own preset, its body, the command line's cluster and preset, the overrides."""
    clusters = [word for word in overrides if word.startswith("cluster=") and word[8:9] != "{" and word[8:] != "null"]
    changes = parse_overrides([word for word in overrides if word not in clusters])
    config = _compose_file(path, ())
    if clusters:
        config = _with_cluster(config, clusters[-1].removeprefix("cluster="), Path())
    if (preset := changes.get("preset")) is not None and preset != config.get("preset"):
        config = _with_preset(config, preset)
    elif "preset" in changes and preset != config.get("preset"):
        raise UserError(f"{path} is built on preset={config.preset}, which an override cannot undo.")
    config = _merge(config, changes, "The overrides")
    config.pop("presets", None)
    try:
        resolved: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key}: {first_line(error)}") from error
    return {"name": path.stem, **resolved}


def compose_values(parts: Sequence[str], preset: str | None, values: Mapping[str, Any]) -> dict[str, Any]:
    """For a script. Later wins: the shipped parts, the preset, the values."""
    config = OmegaConf.create()
    for part in parts:
        config = _merge(config, _compose_file(_find_part(part, Path("The script")), ()), part)
    config = _merge(_with_preset(config, preset) if preset else config, values, "The keywords")
    resolved: Any = OmegaConf.to_container(config)
    return resolved


def parse_overrides(overrides: Sequence[str]) -> DictConfig:
    changes = OmegaConf.create()
    for override in overrides:
        key, equals, value = override.partition("=")
        if not equals or not key:
            raise UserError(f"'{override}' is not an override. Write key=value, with no spaces around '='.")
        try:
            changes.merge_with_dotlist([override])
            if key.endswith(("run_dir", "root")) and value != "null":  # a folder named 007 is not 7
                OmegaConf.update(changes, key, value.strip("'\""))
        except (OmegaConfBaseException, yaml.YAMLError, ValueError) as error:
            raise UserError(f"Cannot read the override '{override}': {first_line(error)}") from error
    return changes


def read_yaml(path: Path) -> DictConfig:
    with open_utf8(path) as stream:
        text = stream.read().decode()
    try:
        content = OmegaConf.create(text)
    except (yaml.YAMLError, OmegaConfBaseException, AssertionError) as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(content, DictConfig):
        raise UserError(f"{path} should hold `key: value` lines.")
    return content


def _compose_file(path: Path, parents: tuple[Path, ...]) -> DictConfig:
    if path.resolve() in parents:
        raise UserError(f"{path} is one of its own parts.")
    body, config = read_yaml(path), OmegaConf.create()
    parts = body.pop("parts", None) or OmegaConf.create([])
    for part in parts if OmegaConf.is_list(parts) else [parts]:
        config = _merge(config, _compose_file(_find_part(str(part), path), (*parents, path.resolve())), part)
    if body.get("preset") not in (None, config.get("preset")):
        config = _with_preset(config, body.preset)
    if isinstance(body.get("cluster"), str):
        config = _with_cluster(config, body.pop("cluster"), path.parent)
    return _merge(config, body, path)


def _with_cluster(config: DictConfig, name: str, folder: Path) -> DictConfig:
    """A cluster is a part like any other, so its file may also set devices, precision or data.root."""
    clusters = shipped("clusters")
    path = clusters.get(name, folder / Path(name).expanduser())
    if not path.is_file():
        raise UserError(f"Unknown cluster '{name}'. {suggestion(name, clusters)} Your own is named by its YAML file.")
    return _merge(_merge(config, {"cluster": {}}, path), _compose_file(path, ()), path)


def _find_part(name: str, user: Path) -> Path:
    """A file beside the YAML that names it, or a shipped part or experiment."""
    if name.endswith(_SUFFIXES):
        if not (user.parent / name).is_file():
            raise UserError(f"{user}: there is no part {user.parent / name}.")
        return user.parent / name
    known = shipped() | shipped("parts")
    if name not in known:
        raise UserError(f"{user}: unknown part '{name}'. {suggestion(name, known)}")
    return known[name]


def _with_preset(config: DictConfig, name: Any) -> DictConfig:
    """A preset's file holds what it changes everywhere; each part adds its own share under `presets`."""
    presets = shipped("presets")
    if not isinstance(name, str) or name not in presets:
        raise UserError(f"Unknown preset '{name}'. {suggestion(str(name), presets)}")
    body = read_yaml(presets[name])
    if "preset" in body:
        config = _with_preset(config, body.pop("preset"))
    config = _merge(config, body, presets[name])
    return _merge(config, (config.get("presets") or {}).get(name) or {}, f"presets.{name}")


def _merge(base: DictConfig, changes: Any, source: object) -> DictConfig:
    try:
        merged = OmegaConf.merge(base, changes)
    except (OmegaConfBaseException, TypeError) as error:
        key = getattr(error, "full_key", None) or "a setting"
        raise UserError(f"{source}: {key} has the wrong shape ({first_line(error)}).") from error
    assert isinstance(merged, DictConfig)
    return merged
