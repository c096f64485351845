"""Loading models from a hub or a folder, with an error that a user can act on."""

from collections.abc import Iterator
from contextlib import contextmanager

from compvqa.sources.errors import UserError, first_line


@contextmanager
def loading_model(name: str, key: str) -> Iterator[None]:
    """Wrap a library's loading call. Each library has its own errors for a wrong name or no network."""
    try:
        yield
    except (OSError, RuntimeError, ValueError) as error:
        raise UserError(
            f"Cannot load the model '{name}' ({first_line(error)[:200]}). Check {key}, which may also name a "
            "local folder. For a machine without network, run `compvqa prepare --download-only` on one that has it."
        ) from error
