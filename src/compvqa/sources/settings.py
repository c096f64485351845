"""The base of every typed block of settings, and what is wrong with one, worded for the person who typed it."""

import inspect
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from difflib import get_close_matches
from functools import cache
from typing import Annotated, Any, TypeVar, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, field_validator
from pydantic.fields import FieldInfo

from compvqa.migrations import LATER_SETTINGS
from compvqa.sources.errors import UserError, suggestion

S = TypeVar("S", bound=BaseModel)

# YAML reads `data.root=2024` as a number; where a name is expected, that is the name.
Text = Annotated[str, BeforeValidator(lambda value: str(value) if type(value) is int else value)]


class Settings(BaseModel):
    """The base of every block of settings. Unknown keys and wrong types are errors: `true` is no count."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    @classmethod
    def known_fields(cls) -> dict[str, FieldInfo]:
        """The keys that this block accepts."""
        return cls.model_fields

    @field_validator("*", mode="wrap")
    @classmethod
    def _however_it_is_spelt(cls, value: Any, validate: Any) -> Any:
        try:
            return validate(value)
        except ValidationError:
            meant = _as_meant(value)
            if meant is value:
                raise
        return validate(meant)


def _as_meant(value: Any) -> Any:
    """For a value that its setting does not take as it is: `"20"` and `2e1` are 20, and `"true"` is true."""
    if isinstance(value, list):
        return list(map(_as_meant, value))
    if isinstance(value, str):
        for kind in (int, float):
            with suppress(ValueError):
                return _as_meant(kind(value))
        return {"true": True, "false": False}.get(value.lower(), value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def for_hashing(settings: Settings, **options: Any) -> dict[str, Any]:
    """As `model_dump(**options)`, for a run's name or a cache key: less the `LATER_SETTINGS` that change nothing."""
    values = settings.model_dump(**options)
    later = _later_settings(type(settings))
    for name, value in settings:
        if name in later and value == later[name]:
            values.pop(name, None)
        elif name in values and isinstance(value, Settings):
            values[name] = for_hashing(value, mode=options.get("mode", "python"))
    return values


@cache
def _later_settings(kind: type) -> dict[str, Any]:
    """A plug-in's class inherits them, except for those that it declares again."""
    later: dict[str, Any] = {}
    for base in reversed(kind.__mro__):
        later = {name: value for name, value in later.items() if name not in inspect.get_annotations(base)}
        if base.__module__.startswith("compvqa."):
            later |= LATER_SETTINGS.get(base.__name__, {})
    return later


def plain_values(values: Any) -> Any:
    """Keywords as a YAML file would give them: paths as text, tuples as lists, and settings as mappings."""
    if isinstance(values, BaseModel):
        return values.model_dump()
    if isinstance(values, Mapping):
        return {name: plain_values(value) for name, value in values.items()}
    if isinstance(values, list | tuple):
        return list(map(plain_values, values))
    return os.fspath(values) if isinstance(values, os.PathLike) else values


def validated(kind: type[S], values: Any, prefix: str = "") -> S:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        problems = dict.fromkeys(_describe(kind, problem, prefix) for problem in error.errors())
        raise UserError("\n".join(problems)) from error


def _describe(kind: type[BaseModel], problem: Any, prefix: str) -> str:
    path: list[str] = []
    owner: type[BaseModel] | None = kind
    parent = kind
    for part in map(str, problem["loc"]):
        if owner is None:  # the rest is a list index, or the branch of a union that pydantic tried
            break
        path.append(part)
        parent, owner = owner, _nested(owner, part)
    key = ".".join(filter(None, [prefix, *path]))
    if problem["type"] in ("extra_forbidden", "invalid_key"):
        return f"Unknown key '{key}'. {_nearest(kind, parent, path, prefix)}"
    if problem["type"] == "missing":
        return f"{key} must be set."
    if problem["type"] == "value_error":
        text = str(problem["ctx"]["error"])
        return f"{key or 'The config'}: {text}{'' if text.endswith('?') else '.'}"
    if problem["type"] == "model_type":
        return f"{key} is a group of settings, so it cannot be {problem['input']!r}."
    message = f"{key} is {problem['input']!r}, but {problem['msg'].replace('Input should', 'should', 1)}."
    if problem["type"] == "literal_error":
        choices = problem["ctx"]["expected"].replace(" or ", ", ").replace("'", "").split(", ")
        if close := get_close_matches(str(problem["input"]), choices, n=1):
            message += f" Did you mean '{close[0]}'?"
    return message


def _fields(kind: type[BaseModel]) -> dict[str, Any]:
    return kind.known_fields() if issubclass(kind, Settings) else kind.model_fields


def _nested(kind: type[BaseModel], name: str) -> type[BaseModel] | None:
    annotation = _fields(kind)[name].annotation if name in _fields(kind) else None
    options = (annotation, *get_args(annotation))
    return next((option for option in options if isinstance(option, type) and issubclass(option, BaseModel)), None)


def _keys(kind: type[BaseModel], prefix: str) -> Iterator[str]:
    for name in _fields(kind):
        yield prefix + name
        if nested := _nested(kind, name):
            yield from _keys(nested, f"{prefix}{name}.")


def _nearest(root: type[BaseModel], parent: type[BaseModel], path: list[str], prefix: str) -> str:
    """A key of that very name elsewhere, as for `lr`, or else the closest one beside it."""
    start = f"{prefix}." if prefix else ""
    if elsewhere := [key for key in _keys(root, start) if key.rpartition(".")[2] == path[-1]]:
        return f"Did you mean '{elsewhere[0]}'?"
    if close := get_close_matches(path[-1], list(_fields(parent)), n=1, cutoff=0.5):
        return f"Did you mean '{start}{'.'.join([*path[:-1], close[0]])}'?"
    return suggestion(path[-1], _fields(parent))
