"""From YAML files and overrides to plain values: finds an experiment, reads it within limits, and merges its parts.

OmegaConf takes `${key}` for another setting's value, and `???` for a missing one. Text that only looks like those is
`escaped` on its way in, and `unescaped` on a way out that resolves nothing. Imports no torch.
"""

import io
import re
from collections.abc import Iterator, Mapping, Sequence
from importlib.resources import files
from itertools import cycle, repeat
from pathlib import Path
from typing import Any

import yaml
from omegaconf import Container, DictConfig, OmegaConf, grammar_parser
from omegaconf.errors import GrammarParseError, InterpolationResolutionError, OmegaConfBaseException

from compvqa.configuration.keys import with_texts
from compvqa.sources.errors import UserError, first_line, suggestion
from compvqa.sources.io.yaml_errors import invalid_yaml

SHIPPED = Path(str(files("compvqa.experiments")))
_SUFFIXES = (".yaml", ".yml")
MAX_BYTES = 1 << 20
MAX_DEPTH = 20
MAX_VALUES = 10_000
MAX_REFERRING = 20_000  # characters in the texts that hold `${`, which OmegaConf parses slowly
LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # as OmegaConf chooses
# YAML 1.1 reads 010 as 8, and 12:30 as 750.
_OTHER_BASE = re.compile(r"[-+]?(0[0-9_]+|[0-9][0-9_]*(:[0-5]?[0-9])+(\.[0-9_]*)?)")


def shipped(folder: str = "") -> dict[str, Path]:
    return {path.stem: path for path in sorted((SHIPPED / folder).glob("*.yaml"))}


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
    try:
        resolved: Any = OmegaConf.to_container(_merged(path, overrides), resolve=True, throw_on_missing=True)
    except InterpolationResolutionError as error:
        remedy = "${key} stands for another setting. To keep it as text, write \\${."
        raise UserError(f"{error.full_key or path}: {first_line(error)}. {remedy}") from error
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key or path}: {first_line(error)}") from error
    return {"name": path.stem, **resolved}


def _merged(path: Path, overrides: Sequence[str]) -> DictConfig:
    clusters = [word for word in overrides if _names_a_cluster(word)]
    changes = parse_overrides([word for word in overrides if word not in clusters])
    config = _compose_file(path)
    if clusters:
        _add_cluster(config, clusters[-1].removeprefix("cluster="), Path())
    if "preset" in changes and changes.get("preset") != config.get("preset"):
        if changes.get("preset") is None:
            raise UserError(f"{path} is built on preset={config.preset}, which an override cannot undo.")
        _add_preset(config, changes.preset)
    _merge_into(config, changes, "The overrides")
    config.pop("presets", None)
    return config


def _names_a_cluster(override: str) -> bool:
    return override.startswith("cluster=") and override != "cluster=null" and not override.startswith("cluster={")


def compose_values(parts: Sequence[str], preset: str | None, values: Mapping[str, Any]) -> dict[str, Any]:
    """For a script. Later wins: the shipped parts, the preset, the values."""
    config = _compose_parts(parts, Path("The script"), ())
    if preset:
        _add_preset(config, preset)
    _merge_into(config, escaped(dict(values)), "The keywords")
    return unescaped(config)


def overridden(values: Mapping[str, Any], changes: DictConfig) -> dict[str, Any]:
    """Stored settings, with the `changes` that `parse_overrides` gave."""
    config = OmegaConf.create(escaped(dict(values)))
    _merge_into(config, changes, "The overrides")
    return unescaped(config)


def parse_overrides(overrides: Sequence[str], literal: bool = False) -> DictConfig:
    """`literal` is as for `read_yaml`."""
    changes = OmegaConf.create()
    protected = escaped if literal else _escaped_unless_valid
    for override in overrides:
        key, equals, value = override.partition("=")
        if not equals or not key:
            raise UserError(f"'{override}' is not an override. Write key=value, with no spaces around '='.")
        if key.count(".") >= MAX_DEPTH:
            raise UserError(f"The override of {key:.60} nests more than {MAX_DEPTH} levels deep.")
        try:
            if key.endswith(("run_dir", "root")) and value != "null":  # a folder's name is not YAML
                OmegaConf.update(changes, key, protected(value.strip("'\"")))
            else:
                text = _checked(value.encode(), f"The override of {key}", literal).decode()
                changes.merge_with_dotlist([f"{key}={text}"])
        except (OmegaConfBaseException, yaml.YAMLError, ValueError, RecursionError) as error:
            raise UserError(f"Cannot read the override '{override}': {first_line(error)}") from error
    return changes


def _compose_file(path: Path, parents: tuple[Path, ...] = ()) -> DictConfig:
    """`parents` are the files that it is a part of."""
    if path.resolve() in parents:
        raise UserError(f"{path} is one of its own parts.")
    if len(parents) > MAX_DEPTH:
        raise UserError(f"The parts of {parents[0]} nest more than {MAX_DEPTH} levels deep.")
    body = read_yaml(path)
    parts = body.pop("parts", None) or []
    if parts and not OmegaConf.is_list(parts):
        parts = [parts]
    config = _compose_parts(parts, path, (*parents, path.resolve()))
    if body.get("preset") not in (None, config.get("preset")):
        _add_preset(config, body.preset)
    if isinstance(body.get("cluster"), str):
        _add_cluster(config, body.pop("cluster"), path.parent)
    if not config:
        return body
    _merge_into(config, body, path)
    return config


def _compose_parts(names: Sequence[Any], user: Path, parents: tuple[Path, ...]) -> DictConfig:
    if not names:
        return OmegaConf.create()
    config = _compose_file(_find_part(str(names[0]), user), parents)
    for name in names[1:]:
        _merge_into(config, _compose_file(_find_part(str(name), user), parents), name)
    return config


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


def _add_cluster(config: DictConfig, name: str, folder: Path) -> None:
    """A cluster is a part like any other, so its file may also set devices, precision or data.root."""
    clusters = shipped("clusters")
    path = clusters.get(name, folder / Path(name).expanduser())
    if not path.is_file():
        raise UserError(f"Unknown cluster '{name}'. {suggestion(name, clusters)} Your own is named by its YAML file.")
    _merge_into(config, {"cluster": {}}, path)
    _merge_into(config, _compose_file(path), path)


def _add_preset(config: DictConfig, name: Any) -> None:
    """A preset's file holds what it changes everywhere; each part adds its own share under `presets`."""
    presets = shipped("presets")
    if not isinstance(name, str) or name not in presets:
        raise UserError(f"Unknown preset '{name}'. {suggestion(str(name), presets)}")
    body = read_yaml(presets[name])
    if "preset" in body:
        _add_preset(config, body.pop("preset"))
    _merge_into(config, body, presets[name])
    _merge_into(config, share_of_preset(config, name), f"presets.{name}")


def share_of_preset(config: DictConfig, name: str) -> Any:
    shares = config.get("presets") or {}
    if not isinstance(shares, Mapping):
        raise UserError(f"presets holds settings under each preset's name, so it cannot be {shares!r}.")
    return shares.get(name) or {}


def _merge_into(config: DictConfig, changes: Any, source: object) -> None:
    """In place, since `OmegaConf.merge` spends most of its time on a copy of `config`."""
    try:
        config.merge_with(changes)
    except (OmegaConfBaseException, TypeError) as error:
        key = getattr(error, "full_key", None) or "a setting"
        raise UserError(f"{source}: {key} has the wrong shape ({first_line(error)}).") from error


def read_yaml(path: Path, literal: bool = False) -> DictConfig:
    """With `literal`, nothing in it is a reference, and all of its text is `escaped`."""
    try:
        with path.open("rb") as file:
            text = file.read(MAX_BYTES + 1)
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    try:
        text = _checked(text, str(path), literal)
        values = OmegaConf.load(io.BytesIO(text), max_yaml_expanded_nodes=MAX_VALUES)
    except yaml.reader.ReaderError as error:
        raise UserError(f"{path} is not UTF-8 text (at byte {error.position}). Save it as UTF-8.") from error
    except yaml.MarkedYAMLError as error:
        raise invalid_yaml(path, text, error) from error
    except RecursionError as error:  # through a chain of aliases
        raise UserError(f"{path} nests more than {MAX_DEPTH} levels deep.") from error
    except (OmegaConfBaseException, OSError, ValueError) as error:
        raise UserError(f"{path} should hold `key: value` lines ({first_line(error)}).") from error
    if not isinstance(values, DictConfig):
        raise UserError(f"{path} should hold `key: value` lines.")
    return values


def _checked(content: bytes, source: str, literal: bool = False) -> bytes:
    """The YAML, quoted and escaped where OmegaConf would misread it. It is parsed as a stream, which never recurses."""
    if len(content) > MAX_BYTES:
        raise UserError(f"{source} is larger than {MAX_BYTES >> 20} MiB, the limit for YAML.")
    events: list[Any] = []
    open_blocks: list[Iterator[bool]] = [repeat(False)]  # each tells of its members in turn whether it is a key
    keys: dict[int, str] = {}  # the latest at each depth
    values = referring = 0
    is_changed = False
    protected = escaped if literal else _escaped_unless_valid
    for event in yaml.parse(content, LOADER):
        is_key = False
        if isinstance(event, yaml.NodeEvent):
            is_key = next(open_blocks[-1])
            values += 1
        if isinstance(event, yaml.CollectionStartEvent):
            open_blocks.append(cycle([isinstance(event, yaml.MappingStartEvent), False]))
        elif isinstance(event, yaml.CollectionEndEvent):
            open_blocks.pop()
        depth = len(open_blocks) - 1
        if depth > MAX_DEPTH:
            raise UserError(f"{source} nests more than {MAX_DEPTH} levels deep.")
        if values > MAX_VALUES:
            raise UserError(f"{source} holds more than {MAX_VALUES:,} keys and values, the limit for YAML.")
        if isinstance(event, yaml.ScalarEvent):
            if "${" in event.value:
                referring += len(event.value)
            if referring > MAX_REFERRING:
                raise UserError(f"{source} has more than {MAX_REFERRING:,} characters in texts that hold ${{.")
            is_plain = event.implicit[0]
            if is_key:
                keys[depth] = event.value
            elif is_plain and not event.value and keys.get(depth - 1) == "regularisers":
                raise UserError(
                    f"{source}: regularisers.{keys.get(depth)} is empty. Write {{}} to have it, or null to remove it."
                )
            text = event.value if is_key else protected(event.value)
            if text != event.value or (is_plain and _OTHER_BASE.fullmatch(text)):
                event = yaml.ScalarEvent(event.anchor, None, (False, True), text)  # in quotes
                is_changed = True
        events.append(event)
    return yaml.emit(events, width=MAX_BYTES).encode() if is_changed else content


def _escaped_unless_valid(text: str) -> str:
    """What has no reference's form, such as a formula in LaTeX, can only be text."""
    try:
        if "${" in text:
            grammar_parser.parse(text)
    except (GrammarParseError, RecursionError):
        return escaped(text)
    return text


def to_yaml(values: dict[str, Any]) -> str:
    return OmegaConf.to_yaml(escaped(values))


def escaped(values: Any) -> Any:
    """With a backslash before each `${` and a lone `???`. Backslashes that stand before `${` are doubled."""

    def escape(key: str, text: str) -> str:
        if re.fullmatch(r"\\*\?\?\?", text):
            return "\\" + text
        return re.sub(r"(?<!\\)(\\*)\$\{", r"\1\1\\${", text)

    return with_texts(values, escape)


def unescaped(config: Container) -> Any:
    """As plain values. References stay as they were written."""
    values = OmegaConf.to_container(config)
    return with_texts(values, lambda key, text: re.sub(r"(?<!\\)(\\*)\1\\\$\{", r"\1${", text))
