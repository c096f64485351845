"""The base of every typed block of settings."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field
from pydantic.fields import FieldInfo

# YAML reads `data.root=2024` as a number; where a name is expected, that is the name.
Text = Annotated[str, BeforeValidator(lambda value: str(value) if type(value) is int else value)]


class Settings(BaseModel):
    """The base of every block of settings. Unknown keys and wrong types are errors: `true` is no count."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    @classmethod
    def known_fields(cls) -> dict[str, FieldInfo]:
        """The keys that this block accepts."""
        return cls.model_fields


def stored_if_set(default: Any, description: str) -> Any:
    """A setting that a config leaves out at its default, so that adding it changes no run folder's name."""
    return Field(default, description=description, exclude_if=lambda value: value == default)
