"""The base of every typed block of settings."""

from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict

# YAML reads `data.root=2024` as a number; where a name is expected, that is the name.
Text = Annotated[str, BeforeValidator(lambda value: str(value) if type(value) is int else value)]


class Settings(BaseModel):
    """Unknown keys and wrong types are errors: `true` is no count, and `2.5` is not rounded."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)
